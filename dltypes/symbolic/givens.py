"""Many facts, of which a question touches few."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltypes.symbolic.constraint import Constraint, conjuncts
from dltypes.symbolic.solve import Answer, prove


class Givens:
    """A claim that holds costs only as much as the facts that share a symbol with it."""

    def __init__(self, facts: Iterable[Constraint]) -> None:
        self._all: list[Constraint] = []
        self._about: dict[str, list[Constraint]] = {}
        for fact in facts:
            self.add(fact)

    def __iter__(self) -> Iterator[Constraint]:
        return iter(self._all)

    def add(self, fact: Constraint) -> None:
        for part in conjuncts([fact]):
            self._all.append(part)
            for name in part.symbols:
                self._about.setdefault(name, []).append(part)

    def bearing_on(self, claim: Constraint) -> list[Constraint]:
        """Those that share a symbol with it, or with one another."""
        found: dict[Constraint, None] = {}
        names, seen = sorted(claim.symbols), set(claim.symbols)
        for name in names:
            for fact in self._about.get(name, ()):
                found[fact] = None
                names += sorted(fact.symbols - seen)
                seen |= fact.symbols
        return list(found)

    def prove(self, claim: Constraint) -> Answer:
        """A witness needs a size for every symbol, so only a proof is quick."""
        near = prove(claim, self.bearing_on(claim))
        return near if near.status == "proved" else prove(claim, self._all)
