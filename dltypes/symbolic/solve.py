"""Decide claims about sizes: proved, refuted with a witness, or unknown. Never a wrong answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Constraint,
    all_of,
    any_of,
    at_most,
    bounds,
    conjuncts,
    equal,
    join,
    negate,
    simple_bound,
)
from dltypes.symbolic.dim import symbol
from dltypes.symbolic.linear import Budget, OutOfBudget
from dltypes.symbolic.search import divisors_in, find_sizes

# Counted in steps, not seconds, so that an answer does not depend on the machine.
DEFAULT_BUDGET = 60_000
_MAX_TRIED, _MAX_INTRICATE = 500, 40


@dataclass(frozen=True)
class Answer:
    """`witness` holds, for a refuted claim, sizes that meet the givens and break the claim."""

    status: Literal["proved", "refuted", "unknown"]
    witness: dict[str, int] = field(default_factory=dict)


def prove(
    claim: Constraint, given: Iterable[Constraint] = (), budget: int = DEFAULT_BUDGET
) -> Answer:
    """Whether the claim holds for all sizes, from 0 up, that meet the givens.

    The witness is the smallest one found, taking the symbols in alphabetical order.
    """
    if claim == TRUE:
        return Answer("proved")
    given = conjuncts(given)
    problem = conjuncts([_fails(claim), *given])
    if FALSE in problem:
        return Answer("proved")
    witness = dict.fromkeys(sorted(claim.symbols | all_of(given).symbols), 0)
    undecided = False
    for group in _independent_groups(problem):
        answer = _refute(tuple(group), budget)
        if answer.status == "proved":
            return Answer("proved")
        undecided |= answer.status == "unknown"
        witness |= answer.witness
    return Answer("unknown") if undecided else Answer("refuted", witness)


# A check asks many questions under the same givens, most of which no one question touches.
@lru_cache(maxsize=4096)
def _refute(group: tuple[Constraint, ...], budget: int) -> Answer:
    try:
        sizes = find_sizes(group, Budget(budget))
    except OutOfBudget:
        return Answer("unknown")
    if sizes is None:
        return Answer("proved")
    return Answer("refuted", _shrink(list(group), sizes, budget // 4))


def smallest_sizes(constraints: Iterable[Constraint]) -> dict[str, int] | None:
    """The smallest sizes that meet the constraints; None if there are none or none were found."""
    answer = prove(FALSE, constraints)
    return answer.witness if answer.status == "refuted" else None


def counterexample(
    claim: Constraint, given: Iterable[Constraint], budget: Budget
) -> dict[str, int] | None:
    """Quicker than `prove`: any sizes that break the claim, or None. Raises OutOfBudget.

    The givens must be possible. Those that share no symbol with the claim are not looked at.
    """
    failing = _fails(claim)
    problem = [failing, *(part for part in given if part.symbols)]
    if not failing.symbols:
        return None if failing == FALSE else {}
    return find_sizes(conjuncts(_independent_groups(problem)[0]), budget)


def is_impossible(constraints: Iterable[Constraint]) -> bool:
    return prove(FALSE, constraints).status == "proved"


def simplify(
    constraints: Iterable[Constraint], given: Iterable[Constraint] = ()
) -> tuple[Constraint, ...]:
    """The constraints without those that the shorter ones and the givens already imply.

    Of very many, the longest are kept untried: each question costs more than the one before.
    """
    given = list(given)
    parts = conjuncts(constraints)
    kept: list[Constraint] = []
    implied, intricate = set(), 0
    for part in sorted(parts, key=lambda part: len(str(part)))[:_MAX_TRIED]:
        if prove(part, [*given, *kept], DEFAULT_BUDGET // 20).status == "proved":
            implied.add(part)
            continue
        kept.append(part)
        intricate += simple_bound(part) is None
        if intricate >= _MAX_INTRICATE:
            break
    return tuple(part for part in parts if part not in implied)


def _fails(claim: Constraint) -> Constraint:
    if isinstance(claim, Comparison):
        return any_of([negate(claim), *(equal(divisor, 0) for divisor in divisors_in(claim))])
    return join("or" if claim.word == "and" else "and", map(_fails, claim.parts))


def _independent_groups(constraints: Sequence[Constraint]) -> list[list[Constraint]]:
    """Split into groups that share no symbol. The first constraint's group comes first."""
    leader: dict[str, str] = {}

    def find(name: str) -> str:
        while leader.setdefault(name, name) != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    for constraint in constraints:
        for name in constraint.symbols:
            leader[find(name)] = find(min(constraint.symbols))
    groups: dict[str, list[Constraint]] = {}
    for constraint in constraints:
        groups.setdefault(find(min(constraint.symbols)), []).append(constraint)
    return list(groups.values())


def _shrink(group: list[Constraint], sizes: dict[str, int], budget: int) -> dict[str, int]:
    stated = bounds(group)
    for name in sorted(sizes):
        low = limit = max(stated.get(name, (0, None))[0] or 0, 0)
        while low < sizes[name]:
            try:
                smaller = find_sizes([*group, at_most(symbol(name), limit)], Budget(budget))
            except OutOfBudget:
                break
            low, sizes = (limit + 1, sizes) if smaller is None else (low, smaller)
            limit = (low + sizes[name]) // 2
        group = [*group, equal(symbol(name), sizes[name])]
    return sizes
