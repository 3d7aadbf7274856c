"""Statements about dims: comparisons, joined by `and` and `or`.

A comparison that would divide by zero does not hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dltypes.symbolic.dim import (
    Call,
    Dim,
    Expr,
    Monomial,
    evaluate,
    from_terms,
    substitute,
    terms_of,
)
from dltypes.symbolic.printing import comparison_text

Relation = Literal[">=", "==", "!="]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`expr >= 0`, `expr == 0` or `expr != 0`."""

    expr: Expr
    relation: Relation

    @property
    def symbols(self) -> frozenset[str]:
        return self.expr.symbols

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return satisfies(evaluate(self.expr, sizes), self.relation)
        except ZeroDivisionError:
            return False

    def __str__(self) -> str:
        return comparison_text(self.expr, self.relation)

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class Junction:
    """All of `parts`, or any of them. With no parts, these are True and False."""

    word: Literal["and", "or"]
    parts: tuple[Constraint, ...]

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(part.symbols for part in self.parts))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        combine = all if self.word == "and" else any
        return combine(part.holds(sizes) for part in self.parts)

    def __str__(self) -> str:
        texts = [_grouped(part) if isinstance(part, Junction) else str(part) for part in self.parts]
        return f" {self.word} ".join(texts) or str(self.word == "and")

    __repr__ = __str__


Constraint: TypeAlias = Comparison | Junction

TRUE = Junction("and", ())
FALSE = Junction("or", ())


def satisfies(value: int, relation: Relation) -> bool:
    return value >= 0 if relation == ">=" else (value == 0) == (relation == "==")


def compare(difference: Dim, relation: Relation) -> Constraint:
    """`difference <relation> 0`, in lowest terms."""
    if isinstance(difference, int):
        return TRUE if satisfies(difference, relation) else FALSE
    values = list(_variable_terms(difference).values())
    divisor = math.gcd(*values)
    if relation != ">=":
        if difference.terms.get((), 0) % divisor:
            return FALSE if relation == "==" else TRUE
        divisor = -divisor if values[0] < 0 else divisor
    reduced = from_terms({m: value // divisor for m, value in difference.terms.items()})
    assert isinstance(reduced, Expr)
    return Comparison(reduced, relation)


def equal(left: Dim, right: Dim) -> Constraint:
    return compare(left - right, "==")


def unequal(left: Dim, right: Dim) -> Constraint:
    return compare(left - right, "!=")


def at_least(left: Dim, right: Dim) -> Constraint:
    return compare(left - right, ">=")


def at_most(left: Dim, right: Dim) -> Constraint:
    return compare(right - left, ">=")


def all_of(parts: Iterable[Constraint]) -> Constraint:
    return join("and", parts)


def any_of(parts: Iterable[Constraint]) -> Constraint:
    return join("or", parts)


def join(word: Literal["and", "or"], parts: Iterable[Constraint]) -> Constraint:
    flat: dict[Constraint, None] = {}
    for part in parts:
        if isinstance(part, Junction) and part.word == word:
            flat.update(dict.fromkeys(part.parts))
        else:
            flat[part] = None
    decisive = FALSE if word == "and" else TRUE
    if decisive in flat:
        return decisive
    return next(iter(flat)) if len(flat) == 1 else Junction(word, tuple(flat))


def conjuncts(constraints: Iterable[Constraint]) -> tuple[Constraint, ...]:
    """The same constraints with every outer `and` opened and no repeats."""
    joined = all_of(constraints)
    return joined.parts if isinstance(joined, Junction) and joined.word == "and" else (joined,)


def comparisons_in(constraint: Constraint) -> Iterator[Comparison]:
    if isinstance(constraint, Comparison):
        yield constraint
    else:
        for part in constraint.parts:
            yield from comparisons_in(part)


def map_comparisons(
    constraint: Constraint, rewrite: Callable[[Comparison], Constraint]
) -> Constraint:
    if isinstance(constraint, Comparison):
        return rewrite(constraint)
    return join(constraint.word, (map_comparisons(part, rewrite) for part in constraint.parts))


def negate(constraint: Constraint) -> Constraint:
    """The opposite, wherever nothing divides by zero."""
    if isinstance(constraint, Junction):
        return join("or" if constraint.word == "and" else "and", map(negate, constraint.parts))
    if constraint.relation == ">=":
        return at_most(constraint.expr, -1)
    return Comparison(constraint.expr, "!=" if constraint.relation == "==" else "==")


def substituted(constraint: Constraint, values: Mapping[str, Dim]) -> Constraint:
    def rewrite(comparison: Comparison) -> Constraint:
        try:
            return compare(substitute(comparison.expr, values), comparison.relation)
        except ZeroDivisionError:
            return FALSE

    return map_comparisons(constraint, rewrite)


def simple_bound(constraint: Constraint) -> tuple[str, int | None, int | None] | None:
    """`(name, lowest, highest)` if the constraint only compares one symbol with a number."""
    if not isinstance(constraint, Comparison) or constraint.relation == "!=":
        return None
    constant = constraint.expr.terms.get((), 0)
    match list(_variable_terms(constraint.expr).items()):
        case [((str(name),), 1)]:
            return name, -constant, -constant if constraint.relation == "==" else None
        case [((str(name),), -1)]:
            return name, None, constant
    return None


def divisor_of(limit: Constraint) -> tuple[str, int] | None:
    """The symbol and the step of a limit such as `h % 16 == 0`."""
    if isinstance(limit, Comparison) and limit.relation == "==":
        match list(limit.expr.terms.items()):
            case [((Call(op="%", args=(Expr(symbol=str(name)), int(step))),), 1)]:
                return name, step
    return None


def bounds(constraints: Iterable[Constraint]) -> dict[str, tuple[int | None, int | None]]:
    """The tightest lowest and highest value that the constraints state outright for each symbol."""
    found: dict[str, tuple[int | None, int | None]] = {}
    for name, low, high in filter(None, map(simple_bound, conjuncts(constraints))):
        old_low, old_high = found.get(name, (None, None))
        found[name] = (
            max((value for value in (low, old_low) if value is not None), default=None),
            min((value for value in (high, old_high) if value is not None), default=None),
        )
    return found


def describe(constraints: Iterable[Constraint]) -> list[str]:
    """The constraints as Python expressions, with each symbol's bounds joined into one range."""
    parts = conjuncts(constraints)
    texts = []
    for name, (low, high) in bounds(parts).items():
        if low is None or high is None:
            texts.append(f"{name} <= {high}" if low is None else f"{name} >= {low}")
        else:
            texts.append(f"{name} == {low}" if low == high else f"{low} <= {name} <= {high}")
    return texts + [str(part) for part in parts if simple_bound(part) is None]


def _grouped(junction: Junction) -> str:
    """As a part of another. A range needs no brackets."""
    if junction.word == "or":
        return f"({junction})"
    is_flat = all(isinstance(part, Comparison) for part in junction.parts)
    texts = describe(junction.parts) if is_flat else []
    return texts[0] if len(texts) == 1 else f"({' and '.join(texts) or junction})"


def _variable_terms(dim: Dim) -> dict[Monomial, int]:
    return {monomial: value for monomial, value in terms_of(dim).items() if monomial}
