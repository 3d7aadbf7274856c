"""Integer solutions of linear systems, by Pugh's Omega test. Exact, within a budget of steps."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

# A row maps variable numbers to coefficients, and stands for their sum with the constant.
Row: TypeAlias = dict[int, int]
Solution: TypeAlias = dict[int, int]

CONSTANT = -1
_MAX_DEPTH = 120


class OutOfBudget(Exception):
    """The question was not decided in the steps allowed."""


@dataclass
class Budget:
    steps: int

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfBudget


def solve(
    zeros: Iterable[Row], nonnegatives: Iterable[Row], budget: Budget, depth: int = 0
) -> Solution | None:
    """Values that make each row zero or non-negative, or None. A variable left out is 0."""
    if depth > _MAX_DEPTH:
        raise OutOfBudget
    system = _tighten(zeros, nonnegatives, budget)
    if system is None:
        return None
    equations, inequalities = system
    if equations:
        return _eliminate_equation(equations, inequalities, budget, depth + 1)
    return _eliminate_variable(inequalities, budget, depth + 1) if inequalities else {}


def value_of(row: Row, solution: Solution) -> int:
    return sum(c if v == CONSTANT else c * solution.get(v, 0) for v, c in row.items())


def _combine(a: int, first: Row, b: int, second: Row) -> Row:
    row = {variable: a * value for variable, value in first.items()}
    for variable, value in second.items():
        row[variable] = row.get(variable, 0) + b * value
    return {variable: value for variable, value in row.items() if value}


def _content(row: Row) -> int:
    return math.gcd(*(value for variable, value in row.items() if variable != CONSTANT))


def _tighten(
    zeros: Iterable[Row], nonnegatives: Iterable[Row], budget: Budget
) -> tuple[list[Row], list[Row]] | None:
    """Lowest terms, no repeats, and opposite bounds that meet turned into equations."""
    equations = []
    for row in zeros:
        budget.spend(1)
        divisor, constant = _content(row), row.get(CONSTANT, 0)
        if constant % divisor if divisor else constant:
            return None
        if divisor:
            equations.append({variable: value // divisor for variable, value in row.items()})
    tightest: dict[frozenset[tuple[int, int]], int] = {}
    for row in nonnegatives:
        budget.spend(1)
        divisor, constant = _content(row), row.get(CONSTANT, 0)
        if divisor:
            key = frozenset((v, c // divisor) for v, c in row.items() if v != CONSTANT)
            tightest[key] = min(constant // divisor, tightest.get(key, constant // divisor))
        elif constant < 0:
            return None
    inequalities: list[Row] = []
    for key, constant in tightest.items():
        opposite = tightest.get(frozenset((variable, -value) for variable, value in key))
        if opposite is not None and constant + opposite < 0:
            return None
        pinned = opposite is not None and constant + opposite == 0
        (equations if pinned else inequalities).append({**dict(sorted(key)), CONSTANT: constant})
    return equations, inequalities


def _eliminate_equation(
    equations: list[Row], inequalities: list[Row], budget: Budget, depth: int
) -> Solution | None:
    _, index, variable = min(
        (abs(value), index, variable)
        for index, row in enumerate(equations)
        for variable, value in row.items()
        if variable != CONSTANT
    )
    pivot = equations[index][variable]
    # With a unit pivot this solves for the variable. Otherwise it is a step of Euclid's
    # algorithm: a change of variable that leaves the other coefficients smaller than the pivot.
    replacement = {v: -(c // pivot) for v, c in equations[index].items() if v != variable}
    if abs(pivot) != 1:
        replacement[variable] = 1

    def replaced(row: Row) -> Row:
        if variable not in row:
            return row
        return _combine(1, {**row, variable: 0}, row[variable], replacement)

    solution = solve(map(replaced, equations), map(replaced, inequalities), budget, depth)
    if solution is not None:
        solution[variable] = value_of(replacement, solution)
    return solution


def _eliminate_variable(rows: list[Row], budget: Budget, depth: int) -> Solution | None:
    sides: dict[int, tuple[list[Row], list[Row]]] = {}
    for row in rows:
        for variable, value in row.items():
            if variable != CONSTANT:
                sides.setdefault(variable, ([], []))[value < 0].append(row)

    def is_exact(variable: int) -> bool:
        return any(all(abs(row[variable]) == 1 for row in side) for side in sides[variable])

    variable = min(sides, key=lambda v: (not is_exact(v), len(sides[v][0]) * len(sides[v][1])))
    lower, upper = sides[variable]
    others = [row for row in rows if variable not in row]
    budget.spend(len(lower) * len(upper))

    def shadow(dark: bool) -> Solution | None:
        """Project the variable away. In the dark shadow an integer fits between all its bounds."""
        projected = list(others)
        for below in lower:
            for above in upper:
                a, b = below[variable], -above[variable]
                row = _combine(b, below, a, above)
                row[CONSTANT] = row.get(CONSTANT, 0) - dark * (a - 1) * (b - 1)
                projected.append(row)
        return solve([], projected, budget, depth)

    solution = shadow(dark=True)
    if solution is not None:
        if lower:
            solution[variable] = max(-(value_of(row, solution) // row[variable]) for row in lower)
        else:
            solution[variable] = min(value_of(row, solution) // -row[variable] for row in upper)
        return solution
    if is_exact(variable) or shadow(dark=False) is None:
        return None
    # Any solution outside the dark shadow lies just above one of the lower bounds.
    widest = max(-row[variable] for row in upper)
    for below in lower:
        a = below[variable]
        for offset in range((a * widest - a - widest) // widest + 1):
            solution = solve([_combine(1, below, -offset, {CONSTANT: 1})], rows, budget, depth)
            if solution is not None:
                return solution
    return None
