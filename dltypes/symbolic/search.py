"""Find sizes that satisfy constraints, or show that there are none.

Each `//`, `%`, `min` and `max` becomes a new variable with constraints that define it, and each
product of variables is treated as one more unknown. That leaves linear problems, split by case at
every `or`. A solution that gets a product wrong is cut off and the search goes on; where that leads
nowhere, the range of a factor is split instead. The linear problems admit all that the real one
does, so "none" is a proof; sizes are returned only after the real constraints hold on them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from dltypes.errors import SpecError
from dltypes.symbolic import linear
from dltypes.symbolic.constraint import (
    Comparison,
    Constraint,
    Junction,
    all_of,
    any_of,
    at_least,
    at_most,
    bounds,
    compare,
    comparisons_in,
    conjuncts,
    equal,
    map_comparisons,
    satisfies,
    substituted,
    unequal,
)
from dltypes.symbolic.dim import (
    Atom,
    Call,
    Dim,
    Monomial,
    calls_in,
    evaluate,
    from_terms,
    map_atoms,
    split_linear,
    substitute,
    symbol,
)
from dltypes.symbolic.interval import Interval, interval_of, interval_of_atom, is_finite
from dltypes.symbolic.linear import Budget, OutOfBudget

_MAX_CUTS = 6
_MAX_CASES = 100
# A linear problem that is nearly exact costs far more steps than an exact one.
_TRIED_SINGLY = 64


def find_sizes(constraints: Sequence[Constraint], budget: Budget) -> dict[str, int] | None:
    """Sizes from 0 up that satisfy all the constraints, or None. Raises OutOfBudget."""
    names = sorted(all_of(constraints).symbols)
    stated = bounds([*constraints, *(at_least(symbol(name), 0) for name in names)])
    ranges: dict[str, Interval] = {
        name: (low or 0, math.inf if high is None else high) for name, (low, high) in stated.items()
    }
    if any(low > high for low, high in ranges.values()):
        return None
    reserve = budget.steps // 3
    budget.steps -= reserve
    try:
        found = _Search(constraints, names, ranges, budget).run()
    except (OutOfBudget, SpecError):  # SpecError: a derived expression outgrew the size limit.
        budget.steps = reserve
        return _enumerate(constraints, names, ranges, budget)
    budget.steps += reserve
    return found


def divisors_in(comparison: Comparison) -> list[Dim]:
    return [call.args[1] for call in calls_in(comparison.expr) if call.op in ("//", "%")]


def _enumerate(
    constraints: Sequence[Constraint], names: list[str], ranges: dict[str, Interval], budget: Budget
) -> dict[str, int] | None:
    """Try the corner of small sizes; this decides the question if the corner is all there is."""
    points = budget.steps // len(constraints)
    axes = {}
    for done, name in enumerate(sorted(names, key=lambda n: ranges[n][1] - ranges[n][0])):
        low, high = ranges[name]
        share = max(1, int(points ** (1 / (len(names) - done))))
        axes[name] = range(int(low), int(min(high + 1, low + share)))
        points //= len(axes[name])
    for values in itertools.product(*axes.values()):
        budget.spend(len(constraints))
        sizes = dict(zip(axes, values, strict=True))
        if all(constraint.holds(sizes) for constraint in constraints):
            return sizes
    if any(axis[-1] < ranges[name][1] for name, axis in axes.items()):
        raise OutOfBudget
    return None


class _Search:
    def __init__(
        self,
        constraints: Sequence[Constraint],
        names: list[str],
        ranges: dict[str, Interval],
        budget: Budget,
    ) -> None:
        self.original = constraints
        self.ranges = dict(ranges)
        self.budget = budget
        self.size_of: dict[str, Dim] = {name: symbol(name) for name in names}
        self.stand_ins: dict[tuple[str, tuple[Dim, ...]], Dim] = {}
        self.facts: list[Constraint] = [at_least(symbol(name), 0) for name in names]
        self.variables: dict[Monomial, int] = {(): linear.CONSTANT}
        self.gave_up = False

    def run(self) -> dict[str, int] | None:
        goals = [map_comparisons(constraint, self._purify) for constraint in self.original]
        problem = self._solve_equations(conjuncts([*goals, *self.facts]))
        envelopes = _product_envelopes(problem, self.ranges)
        found = self._branch([*problem, *envelopes], cases=0, cuts=0)
        return self._split(problem, self.ranges) if found is None and self.gave_up else found

    def _split(
        self, problem: Sequence[Constraint], ranges: dict[str, Interval]
    ) -> dict[str, int] | None:
        """The narrower a factor's range, the closer its envelopes. At one size they are exact."""
        factors = {str(atom) for monomial in _products(problem) for atom in monomial}
        widths = {
            name: high - low
            for name, (low, high) in ranges.items()
            if name in factors and is_finite(low) and is_finite(high) and low < high
        }
        if not widths:
            raise OutOfBudget
        name = min(widths, key=widths.__getitem__)
        for least, most in _pieces(*map(int, ranges[name])):
            narrower = ranges | {name: (least, most)}
            inside = [*problem, at_least(symbol(name), least), at_most(symbol(name), most)]
            self.gave_up = False
            found = self._branch([*inside, *_product_envelopes(problem, narrower)], 0, _MAX_CUTS)
            if found is None and self.gave_up:
                found = self._split(inside, narrower)
            if found is not None:
                return found
        return None

    def _purify(self, comparison: Comparison) -> Constraint:
        """The comparison over plain variables, false where it would divide by zero."""
        defined = [unequal(map_atoms(d, self._variable_for), 0) for d in divisors_in(comparison)]
        plain = compare(map_atoms(comparison.expr, self._variable_for), comparison.relation)
        return all_of([plain, *defined])

    def _variable_for(self, atom: Atom) -> Dim:
        if isinstance(atom, str):
            return symbol(atom)
        args = [map_atoms(arg, self._variable_for) for arg in atom.args]
        if atom.op == "%":
            return args[0] - args[1] * self._variable_for(Call(f"{atom} quotient", "//", atom.args))
        key = (atom.op, atom.args)
        if key not in self.stand_ins:
            name = f"#{len(self.stand_ins)}"
            self.stand_ins[key] = value = symbol(name)
            self.ranges[name] = low, high = interval_of_atom(atom, self.ranges)
            self.facts += [at_least(value, int(low))] if is_finite(low) else []
            self.facts += [at_most(value, int(high))] if is_finite(high) else []
            self.facts.append(_definition(value, atom.op, args))
        return self.stand_ins[key]

    def _solve_equations(self, problem: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
        """Use `a == b` inside products, where the linear solver cannot see it."""
        while solved := _solvable_factor(problem):
            self.budget.spend(len(problem))
            problem = conjuncts(substituted(part, solved) for part in problem)
            self.size_of = {name: substitute(dim, solved) for name, dim in self.size_of.items()}
        return problem

    def _branch(
        self, problem: Sequence[Constraint], cases: int, cuts: int
    ) -> dict[str, int] | None:
        problem = conjuncts(problem)
        rows = [(p.relation, self._row(p)) for p in problem if isinstance(p, Comparison)]
        solution = linear.solve(
            (row for relation, row in rows if relation == "=="),
            (row for relation, row in rows if relation == ">="),
            self.budget,
        )
        if solution is None:
            return None
        if (sizes := self._real_sizes(solution)) is not None:
            return sizes
        broken = next((part for part in problem if not self._holds(part, solution)), None)
        if broken is None:
            broken, cuts = self._cut(problem, solution), cuts + 1
        if broken is None or cuts > _MAX_CUTS or cases > _MAX_CASES:
            self.gave_up = True
            return None
        rest = [part for part in problem if part != broken]
        for case in _cases(broken):
            if (found := self._branch([*rest, case], cases + 1, cuts)) is not None:
                return found
        return None

    def _row(self, comparison: Comparison) -> linear.Row:
        return {
            self.variables.setdefault(monomial, len(self.variables)): value
            for monomial, value in comparison.expr.terms.items()
        }

    def _value(self, monomial: Monomial, solution: linear.Solution) -> int:
        return solution.get(self.variables.setdefault(monomial, len(self.variables)), 0)

    def _holds(self, constraint: Constraint, solution: linear.Solution) -> bool:
        if isinstance(constraint, Comparison):
            return satisfies(linear.value_of(self._row(constraint), solution), constraint.relation)
        combine = all if constraint.word == "and" else any
        return combine(self._holds(part, solution) for part in constraint.parts)

    def _real_sizes(self, solution: linear.Solution) -> dict[str, int] | None:
        self.budget.spend(len(self.original))
        values = {name: self._value((name,), solution) for name in self.ranges}
        sizes = {name: evaluate(dim, values) for name, dim in self.size_of.items()}
        valid = all(size >= 0 for size in sizes.values())
        return sizes if valid and all(part.holds(sizes) for part in self.original) else None

    def _cut(self, problem: Sequence[Constraint], solution: linear.Solution) -> Constraint | None:
        """Cases that cover all real sizes, and exclude this solution's wrong product."""
        for monomial in _products(problem):
            a, b = self._value(monomial[:1], solution), self._value(monomial[1:], solution)
            if self._value(monomial, solution) != a * b:
                x, y = _factors(monomial)
                quadrants = itertools.product((x - a - 1, a - 1 - x), (y - b - 1, b - 1 - y))
                return any_of(
                    [
                        all_of([equal(x, a), equal(x * y, a * y)]),
                        all_of([equal(y, b), equal(x * y, b * x)]),
                        *(all_of(at_least(d, 0) for d in (p, q, p * q)) for p, q in quadrants),
                    ]
                )
        return None


def _definition(value: Dim, op: str, args: list[Dim]) -> Constraint:
    if op != "//":
        beyond = at_most if op == "min" else at_least
        reached = any_of(beyond(arg, value) for arg in args)
        return all_of([*(beyond(value, arg) for arg in args), reached])
    numerator, divisor = args
    remainder = numerator - divisor * value
    return any_of(
        [
            all_of([at_least(divisor, 1), at_least(remainder, 0), at_most(remainder, divisor - 1)]),
            all_of([at_most(divisor, -1), at_most(remainder, 0), at_least(remainder, divisor + 1)]),
            equal(divisor, 0),
        ]
    )


def _cases(constraint: Constraint) -> tuple[Constraint, ...]:
    if isinstance(constraint, Junction):
        return constraint.parts
    return at_most(constraint.expr, -1), at_least(constraint.expr, 1)


def _products(problem: Sequence[Constraint]) -> list[Monomial]:
    found = (
        m for part in problem for c in comparisons_in(part) for m in c.expr.terms if len(m) > 1
    )
    return sorted(dict.fromkeys(found), key=len)


def _pieces(low: int, high: int) -> list[tuple[int, int]]:
    if high - low < _TRIED_SINGLY:
        return [(size, size) for size in range(low, high + 1)]
    middle = (low + high) // 2
    return [(low, middle), (middle + 1, high)]


def _product_envelopes(
    problem: Sequence[Constraint], ranges: dict[str, Interval]
) -> list[Constraint]:
    """For each product, what follows from the ranges of its factors."""

    def distances(dim: Dim) -> list[Dim]:
        low, high = interval_of(dim, ranges)
        return [sign * (dim - int(end)) for sign, end in ((1, low), (-1, high)) if is_finite(end)]

    envelopes = []
    tails = (m[start:] for m in _products(problem) for start in range(len(m) - 1))
    for monomial in dict.fromkeys(tails):
        first, second = map(distances, _factors(monomial))
        envelopes += [at_least(a * b, 0) for a in first for b in second]
    return envelopes


def _factors(monomial: Monomial) -> tuple[Dim, Dim]:
    return from_terms({monomial[:1]: 1}), from_terms({monomial[1:]: 1})


def _solvable_factor(problem: Sequence[Constraint]) -> dict[str, Dim]:
    factors = {atom for monomial in _products(problem) for atom in monomial}
    for part in problem:
        if isinstance(part, Comparison) and part.relation == "==":
            for name in sorted(part.symbols & factors):
                match split_linear(part.expr, name):
                    case (1 | -1 as sign, rest):
                        return {name: -sign * rest}
    return {}
