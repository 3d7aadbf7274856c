"""What is known of the sizes while dims are followed through a graph that has one example.

A number that may stand for a freed dim becomes an unknown, and the first op that needs it to equal
something settles it. Every symbol has its traced size, so a question is answered by evaluating it,
with no solver. That is no proof: the rewritten graph is proved afterwards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dltypes.inference.facts import Allowance, Facts
from dltypes.inference.values import size_of
from dltypes.symbolic.constraint import (
    Comparison,
    Constraint,
    Junction,
    at_least,
    equal,
    satisfies,
    substituted,
)
from dltypes.symbolic.dim import (
    Dim,
    Expr,
    calls_in,
    evaluate,
    from_terms,
    substitute,
    symbol,
    symbols_of,
    terms_of,
)
from dltypes.unfreezing.dims import FreedDims

# A multiple of every usual stride, so that an equation such as `2*(h//2) == h` survives it.
_FAR = 720720 << 12
_MAX_TRIES = 256


class TracedFacts(Facts):
    def __init__(self, freed: FreedDims, allowance: Allowance) -> None:
        names = freed.signature.symbols
        super().__init__(names, [at_least(symbol(name), 1) for name in names], allowance)
        self.freed, self.traced = freed, dict(freed.traced)
        self.unknowns: set[str] = set()
        # A merged axis has a symbol of its own, since a product forgets the order of its factors.
        self.merged: dict[str, tuple[Dim, ...]] = {}
        self._merges: dict[tuple[Dim, ...], Dim] = {}

    def unknown(self, size: int) -> Dim:
        made = self.fresh("unknown", lost=False)
        self.traced[str(made)] = size
        self.unknowns.add(str(made))
        return made

    def merge(self, factors: Sequence[Dim]) -> Dim:
        """The size of one axis that holds these, the outermost first."""
        key = tuple(factor for factor in factors if factor != 1)
        if len(key) < 2 or all(isinstance(factor, int) for factor in key):
            return size_of(key)
        if key not in self._merges:
            self._merges[key] = made = self.fresh("merged", lost=False)
            self.merged[str(made)] = key
        return self._merges[key]

    def factors(self, dim: Dim) -> list[Dim]:
        dim = self.current(dim)
        if str(dim) not in self.merged:
            return [dim]
        return [factor for part in self.merged[str(dim)] for factor in self.factors(part)]

    def plain(self, dim: Dim) -> Dim:
        """With products in the place of merged axes, and solutions in that of unknowns."""
        dim = self.current(dim)
        names = symbols_of(dim) & self.merged.keys()
        products = {name: size_of(map(self.plain, self.merged[name])) for name in names}
        return substitute(dim, products)

    def settled(self, dim: Dim) -> Dim:
        """As `plain`, with its traced size for each unknown that is still open."""
        dim = self.plain(dim)
        return substitute(dim, {name: self.traced[name] for name in self.open_in(dim)})

    def old(self, dim: Dim) -> int | None:
        """Its traced size. None where values decide it."""
        dim = self.plain(dim)
        return evaluate(dim, self.traced) if symbols_of(dim) <= self.traced.keys() else None

    def open_in(self, dim: Dim) -> frozenset[str]:
        return symbols_of(self.plain(dim)) & self.unknowns

    def freed_in(self, *dims: Dim) -> frozenset[str]:
        return self.freed.names & {name for dim in dims for name in symbols_of(self.plain(dim))}

    def has_batch(self, *dims: Dim) -> bool:
        return self.freed.batch in self.freed_in(*dims)

    def restated(self, claim: Constraint) -> Constraint:
        return substituted(claim, {name: self.plain(symbol(name)) for name in claim.symbols})

    def is_traced(self, claim: Constraint) -> bool:
        return self.restated(claim).symbols <= self.traced.keys()

    def holds(self, claim: Constraint) -> bool:
        """An equation must hold at other sizes too. A bound need not, but for one on the batch."""
        if isinstance(claim, Junction):
            return (all if claim.word == "and" else any)(map(self.holds, claim.parts))
        difference = self.plain(claim.expr)
        if isinstance(difference, int):
            return satisfies(difference, claim.relation)
        claim = Comparison(difference, claim.relation)
        if not claim.symbols <= self.traced.keys():
            return super().holds(claim)
        sizes = {name: self.traced[name] for name in claim.symbols}
        varied = [name for name in sizes if claim.relation == "==" or name == self.freed.batch]
        others = (sizes | {name: sizes[name] + _FAR} for name in varied if claim.relation != "!=")
        return all(map(claim.holds, (sizes, *others)))

    def decide(self, condition: Constraint) -> bool | None:
        """Only the path that the example took has constants to go by."""
        if self.is_traced(condition):
            return self.restated(condition).holds(self.traced)
        return super().decide(condition)

    def solve(self, claim: Constraint) -> bool:
        """Settle unknowns so that the claim holds, if that can be done."""
        if self.holds(claim):
            return True
        if not self.is_traced(claim) or not self.decide(claim):
            return False
        if isinstance(claim, Junction):
            return (all if claim.word == "and" else any)(map(self.solve, claim.parts))
        if self.old(claim.expr) != 0:  # A bound on the batch, with room to spare.
            return True
        for solution in self._solutions(claim.expr):
            is_sound = all(
                self.old(dim) == self.traced[name] and name not in self.open_in(dim)
                for name, dim in solution.items()
            )
            plain = {name: self.plain(dim) for name, dim in solution.items()}
            if is_sound and self.holds(equal(substitute(self.plain(claim.expr), plain), 0)):
                for name, dim in self.equalities.items():
                    self.equalities[name] = substitute(dim, solution)
                self.equalities |= solution
                return True
        return False

    def _solutions(self, zero: Dim) -> Iterator[dict[str, Dim]]:
        plain = self.plain(zero)
        names = sorted(self.open_in(plain), key=self._order.__getitem__)
        for form in (self.current(zero), plain):
            for name in reversed(names):
                if any(name in symbols_of(arg) for call in calls_in(form) for arg in call.args):
                    continue
                rest = substitute(form, {name: 0})
                slope = substitute(form, {name: 1}) - rest
                if slope != 0 and form == slope * symbol(name) + rest and not self.open_in(slope):
                    yield {name: -rest // slope}
        # Where it is not linear, each unknown is a dim of the same traced size, or stays a number.
        atoms = (from_terms({(atom,): 1}) for monomial in terms_of(plain) for atom in monomial)
        dims = [*map(symbol, filter(symbols_of(plain).__contains__, self.freed.signature.symbols))]
        dims += (dim for dim in atoms if isinstance(dim, Expr) and not self.open_in(dim))
        options: list[list[Dim]] = [
            [*(dim for dim in dict.fromkeys(dims) if self.old(dim) == size), size]
            for size in map(self.traced.__getitem__, names)
        ]
        for picked in itertools.islice(itertools.product(*options), _MAX_TRIES):
            yield dict(zip(names, picked, strict=True))
