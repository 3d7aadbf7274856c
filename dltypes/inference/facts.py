"""What is known of the sizes at a point in the graph, and the questions that rules ask of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dltypes.errors import SpecError
from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Constraint,
    at_least,
    at_most,
    comparisons_in,
    conjuncts,
    equal,
    negate,
    simple_bound,
)
from dltypes.symbolic.dim import (
    Atom,
    Dim,
    Expr,
    calls_in,
    map_atoms,
    maximum,
    minimum,
    split_linear,
    substitute,
    symbol,
    symbols_of,
)
from dltypes.symbolic.interval import Interval, interval_of
from dltypes.symbolic.linear import Budget, OutOfBudget
from dltypes.symbolic.solve import counterexample

_STEPS_PER_QUESTION = 8000
_MAX_FACTS = 48
_MAX_SYMBOLS = 8
_MAX_TANGLED = 5
_LARGEST_DIM = (1 << 31) - 1
_ABSENT = object()


@dataclass
class Allowance:
    """The work left for one model, in steps, so that the result does not depend on the machine."""

    solver_steps: int = 1_500_000
    interval_steps: int = 1_000_000
    forks: int = 31
    nodes: int = 0


def is_tangled(claim: Constraint) -> bool:
    """Each step on a `min` or a `max` of many symbols is so slow that the budget means little."""
    calls = (call for part in comparisons_in(claim) for call in calls_in(part.expr))
    return len(claim.symbols) > _MAX_TANGLED and any(len(call.args) > 2 for call in calls)


class Facts:
    """`path` has the first forks and their answers. At later ones, the condition fails."""

    def __init__(
        self,
        inputs: Sequence[str],
        domain: Iterable[Constraint],
        allowance: Allowance,
        path: Sequence[tuple[Constraint, bool]] = (),
    ) -> None:
        self.inputs = frozenset(inputs)
        self.allowance = allowance
        self.path = list(path)
        self.choices: list[Constraint] = []
        # On the inputs' sizes alone.
        self.known: tuple[Constraint, ...] = ()
        self.equalities: dict[str, Dim] = {}
        # The symbols that stand for a size which inference lost track of.
        self.lost: set[str] = set()
        # For a size that an If gives, what it is after each branch.
        self.alternatives: dict[str, tuple[Dim, Dim]] = {}
        self._order = {name: index for index, name in enumerate(inputs)}
        self._about: dict[str, tuple[Constraint, ...]] = {}
        self._ranges: dict[str, Interval] = dict.fromkeys(inputs, (0, math.inf))
        self._proved: dict[Constraint, bool] = {}
        self._unproved: set[Constraint] = set()
        self._made: dict[Hashable, Expr] = {}
        self._undo: list[tuple[dict[Any, Any], Any, Any]] | None = None
        for part in domain:
            self.assume(part)

    def holds(self, claim: Constraint) -> bool:
        """Whether it is proved."""
        if claim is TRUE or claim in self._proved:
            return True
        if claim is FALSE or claim in self._unproved:
            return False
        found = self._by_ranges(claim)
        if found or (found is None and self._search(claim) is False):
            self._set(self._proved, claim, True)
            return True
        self._unproved.add(claim)
        return False

    def same(self, a: Dim, b: Dim) -> bool:
        return a == b or ((isinstance(a, Expr) or isinstance(b, Expr)) and self.holds(equal(a, b)))

    def decide(self, condition: Constraint) -> bool | None:
        """Where the input sizes decide, the graph is gone through once for each answer."""
        if self.holds(condition):
            return True
        if self.holds(negate(condition)):
            return False
        if not condition.symbols <= self.inputs or self._undo is not None:
            return None
        if len(self.choices) == len(self.path):
            if self.allowance.forks <= 0 or not self._both_occur(condition):
                return None
            self.allowance.forks -= 1
            self.path.append((condition, False))
        forked, answer = self.path[len(self.choices)]
        if forked != condition:  # The walk that made the path left this one open too.
            return None
        self.choices.append(condition if answer else negate(condition))
        self.assume(self.choices[-1])
        return answer

    def assume(self, fact: Constraint) -> None:
        self._unproved.clear()
        for part in conjuncts([fact]):
            self._set(self._proved, part, True)
            if is_tangled(part):
                continue
            bound = simple_bound(part)
            if part.symbols <= self.inputs:
                self.known += (part,)
                for name in () if bound else part.symbols:
                    self._set(self._about, name, (*self._about.get(name, ())[:_MAX_FACTS], part))
            else:
                newest = max(part.symbols, key=self._order.__getitem__)
                self._set(self._about, newest, (*self._about.get(newest, ())[:8], part))
            if bound:
                name, low, high = bound
                least, most = self._ranges[name]
                narrowed = max(least, low or 0), most if high is None else min(most, high)
                self._set(self._ranges, name, narrowed)
            if isinstance(part, Comparison) and part.relation == "==":
                self._solve(part.expr)

    def fresh(
        self, stem: str, key: Hashable = None, low: Dim = 0, high: Dim | None = None, *, lost: bool
    ) -> Dim:
        """A new symbol, or the one that was made for the same key."""
        if high == low:
            return low
        if key is not None and key in self._made:
            return self.current(self._made[key])
        name = f"{stem}_{len(self._order) - len(self.inputs)}"
        while name in self._order:
            name += "_"
        self._order[name], self._ranges[name] = len(self._order), (0, math.inf)
        self.lost |= {name} if lost else set()
        made = symbol(name)
        self.assume(at_least(made, low))
        self.assume(TRUE if high is None else at_most(made, high))
        if key is not None:
            self._set(self._made, key, made)
        return made

    def either(self, size: Dim, a: Dim, b: Dim) -> None:
        """Note that a size which an If gives is one of these two."""
        if isinstance(size, Expr) and size.symbol:
            self._set(self.alternatives, size.symbol, (a, b))

    def so_far(self) -> Callable[[object], bool]:
        """Tells a dim that has no later symbols. One made in a loop differs from step to step."""
        count = len(self._order)
        return lambda dim: all(self._order[name] < count for name in symbols_of(dim))

    def current(self, dim: Dim) -> Dim:
        return substitute(dim, self.equalities)

    def interval(self, dim: Dim) -> Interval:
        """A range that is sure to contain it."""
        ranges = ((name, self._ranges[name]) for name in symbols_of(dim))
        return interval_of(dim, {name: (a, min(b, _LARGEST_DIM)) for name, (a, b) in ranges})

    def least(self, a: Dim, b: Dim) -> Dim:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return a if self.holds(at_most(a, b)) else b if self.holds(at_most(b, a)) else minimum(a, b)

    def most(self, a: Dim, b: Dim) -> Dim:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return a if self.holds(at_most(b, a)) else b if self.holds(at_most(a, b)) else maximum(a, b)

    def simplified(self, dim: Dim) -> Dim:
        """In the shortest form that what is known by now allows."""
        dim = self.current(dim)
        if next(calls_in(dim), None) is None:
            return dim
        for name in sorted(symbols_of(dim)):
            if self.same(dim, symbol(name)):
                return symbol(name)
        return map_atoms(dim, self._tidy_atom)

    def is_lost(self, dim: Dim) -> bool:
        return not self.lost.isdisjoint(symbols_of(dim))

    @contextmanager
    def supposing(self) -> Iterator[None]:
        """What is learned inside is forgotten afterwards."""
        outer, known, self._undo = self._undo, self.known, []
        try:
            yield
        finally:
            for table, key, old in reversed(self._undo or ()):
                if old is _ABSENT:
                    del table[key]
                else:
                    table[key] = old
            self._undo, self.known = outer, known
            self._unproved.clear()

    def _set(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if self._undo is not None:
            self._undo.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def _tidy_atom(self, atom: Atom) -> Dim:
        if isinstance(atom, str):
            return symbol(atom)
        first, *rest = (map_atoms(arg, self._tidy_atom) for arg in atom.args)
        if atom.op in ("//", "%"):
            return first // rest[0] if atom.op == "//" else first % rest[0]
        for arg in rest:
            first = (self.least if atom.op == "min" else self.most)(first, arg)
        return first

    def _solve(self, zero: Dim) -> None:
        """From now on, write the newest symbol of an equation in terms of the others."""
        zero = self.current(zero)
        names = sorted(symbols_of(zero), key=self._order.__getitem__, reverse=True)
        for name in names if symbols_of(zero) <= self.inputs else names[:1]:
            match split_linear(zero, name):
                case (1 | -1 as sign, rest) if len(self.equalities) < 1000:
                    solution = {name: -sign * rest}
                    if interval_of(solution[name], self._ranges)[0] < 0 and name != names[-1]:
                        continue  # `total = past + seq` reads better than `seq = total - past`.
                    for other, dim in list(self.equalities.items()):
                        if name in symbols_of(dim):
                            self._set(self.equalities, other, substitute(dim, solution))
                    self._set(self.equalities, name, solution[name])
                    return

    def _by_ranges(self, claim: Constraint) -> bool | None:
        if not isinstance(claim, Comparison):
            answers = {self._by_ranges(part) for part in claim.parts}
            decisive = claim.word == "or"
            return decisive if decisive in answers else None if None in answers else not decisive
        divisors = (call.args[1] for call in calls_in(claim.expr) if call.op in ("//", "%"))
        if any(map(symbols_of, divisors)):
            return None
        low, high = interval_of(claim.expr, self._ranges)
        if claim.relation == ">=":
            return True if low >= 0 else False if high < 0 else None
        is_zero = True if low == high == 0 else False if low > 0 or high < 0 else None
        return is_zero if is_zero is None else is_zero == (claim.relation == "==")

    def _both_occur(self, condition: Constraint) -> bool:
        return bool(self._search(condition) and self._search(negate(condition)))

    def _bearing_on(self, claim: Constraint) -> list[Constraint]:
        """The facts nearest to the claim. Those on far symbols cost much and seldom help."""
        given: dict[Constraint, None] = {}
        names = sorted(claim.symbols)
        for name in names:
            low, high = self._ranges[name]
            given[at_least(symbol(name), int(low))] = None
            if high < math.inf:
                given[at_most(symbol(name), int(high))] = None
            for fact in self._about.get(name, ()):
                added = sorted(fact.symbols.difference(names))
                if len(given) < _MAX_FACTS and (not added or len(names) < _MAX_SYMBOLS):
                    given[fact] = None
                    names += added
        return list(given)

    def _search(self, claim: Constraint) -> bool | None:
        """Whether some sizes break the claim. Leaving facts out cannot prove a false one."""
        if self.allowance.solver_steps <= 0 or is_tangled(claim):
            return None
        given = self._bearing_on(claim)
        budget = Budget(_STEPS_PER_QUESTION)
        try:
            found: bool | None = counterexample(claim, given, budget) is not None
        except (OutOfBudget, SpecError):
            found, budget.steps = None, 0
        self.allowance.solver_steps -= _STEPS_PER_QUESTION - budget.steps + len(given)
        return found
