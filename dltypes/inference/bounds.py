"""Bound indices that are computed element by element, by interval arithmetic.

The bounds may be loose. So they can prove that indices fit, and never that they do not.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from dltypes.core.dtype import DType
from dltypes.inference.facts import Facts
from dltypes.inference.node import Node
from dltypes.inference.values import Formula, Value
from dltypes.symbolic.constraint import FALSE, TRUE, at_most
from dltypes.symbolic.dim import Dim, Expr
from dltypes.symbolic.interval import EVERYTHING, Interval

_MAX_TERMS = 96
_MAX_PIECES = 512
# Several times the error of one op in float32, and the least number that is never flushed to 0.
_ROUNDING, _TINY = 2.0**-20, 2.0**-126
_FLOATS = ("float32", "float64")

# Each element is one of the first input's: the one that broadcasts to its place, or any.
_COPYING = frozenset("Expand Identity".split())
_MOVING = frozenset(
    "Flatten Gather GatherElements Reshape Slice Squeeze Tile Transpose Unsqueeze".split()
)
_ROUNDED = frozenset("Add Div Log Mul Sqrt Sub".split())


def _corners(function: Callable[..., float]) -> Callable[..., Interval]:
    """For a function that is monotonic in each of its one or two arguments."""

    def bound(a: Interval, b: Interval | None = None) -> Interval:
        found = [function(x, y) for x in a for y in b] if b else [function(x) for x in a]
        return min(found), max(found)

    return bound


def _quotient(a: Interval, b: Interval) -> Interval:
    if not isinstance(b[0], int):
        return EVERYTHING if b[0] <= _TINY and b[1] >= -_TINY else _corners(operator.truediv)(a, b)
    if b[0] <= 0 <= b[1]:
        raise _Unbounded  # The node may fail, whatever becomes of its result.
    return _corners(lambda x, y: x // y if (x < 0) == (y < 0) else -(-x // y))(a, b)


def _equal(a: Interval, b: Interval) -> Interval:
    return (0, 0) if a[1] < b[0] or b[1] < a[0] else (int(a[0] == a[1] == b[0] == b[1]), 1)


def _hull(*parts: Interval) -> Interval:
    return min(low for low, _ in parts), max(high for _, high in parts)


def _least(*parts: Interval) -> Interval:
    return min(low for low, _ in parts), min(high for _, high in parts)


def _most(*parts: Interval) -> Interval:
    return max(low for low, _ in parts), max(high for _, high in parts)


_OPS: dict[str, Callable[..., Interval]] = {
    "Add": _corners(operator.add),
    "Sub": _corners(operator.sub),
    "Mul": _corners(operator.mul),
    "Div": _quotient,
    "Neg": _corners(operator.neg),
    "Abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "Sign": _corners(lambda x: (x > 0) - (x < 0)),
    "Floor": _corners(math.floor),
    "Ceil": _corners(math.ceil),
    "Log": lambda a: _corners(math.log)(a) if a[0] > _TINY else EVERYTHING,
    "Sqrt": lambda a: _corners(math.sqrt)(a) if a[0] >= 0 else EVERYTHING,
    "Min": _least,
    "Max": _most,
    "Clip": lambda a, low, high: _least(_most(a, low), high),
    "Less": _corners(operator.lt),
    "LessOrEqual": _corners(operator.le),
    "Greater": _corners(operator.gt),
    "GreaterOrEqual": _corners(operator.ge),
    "Equal": _equal,
    "Not": _corners(operator.not_),
    "And": _least,
    "Or": _most,
    "Where": lambda test, a, b: a if test[0] > 0 else _hull(a, b) if test[1] else b,
    "Cast": lambda a: a,
    "Identity": lambda a: a,
}


class _Unbounded(Exception):
    """The formula is too long to follow, or may divide by zero."""


@dataclass(eq=False)
class _Term:
    """One element of a tensor. Without operands, all that is known of it is `known`."""

    value: Value
    op: str = ""
    operands: tuple[_Term, ...] = ()
    known: Interval = EVERYTHING


def formula_of(node: Node) -> Formula:
    """How a standard op computes its output, if it does so element by element."""
    op, inputs = node.op, [x for x in node.inputs if x]
    if op in _COPYING or op in _MOVING or op == "CastLike":
        return Formula("Cast" if op == "CastLike" else op, tuple(inputs[:1]))
    if op == "Clip" and len(inputs) == 2:
        op = "Max" if node.inputs[1] else "Min"
    is_followed = op in _OPS and (op != "Clip" or len(inputs) == 3)
    return Formula(op, tuple(inputs) if is_followed else ())


def are_in_range(facts: Facts, indices: Value, dim: Dim, *, from_zero: bool = False) -> bool:
    """Whether every index is proved to lie from `-dim`, or 0, to `dim - 1`. `dim` is not 0."""
    try:
        terms = _terms(facts, indices)
        rows = max(facts.interval(dim)[0], 1)
        highest = math.inf if _is_clamped(facts, terms[-1], dim - 1) else rows - 1
        return _stays_within(facts, terms, (0 if from_zero else -rows, highest))
    except _Unbounded:
        return False


def _terms(facts: Facts, result: Value) -> list[_Term]:
    """Those that one element of the result is computed from, each after its operands."""
    terms: list[_Term] = []

    def visit(value: Value, aligned: dict[object, _Term], depth: int) -> _Term:
        formula = value.formula
        if (key := formula or value) in aligned:
            return aligned[key]
        if max(depth, len(terms)) > _MAX_TERMS:
            raise _Unbounded
        is_size = value.items and all(isinstance(item, int | Expr) for item in value.items)
        if formula is None or not formula.operands or is_size:
            term = _Term(value, known=_known(facts, value))
        else:
            # Behind a move, the same tensor gives another of its elements.
            behind = {} if formula.op in _MOVING else aligned
            operands = tuple(visit(x, behind, depth + 1) for x in formula.operands)
            term = _Term(value, formula.op if formula.op in _OPS else "Identity", operands)
        aligned[key] = term
        terms.append(term)
        return term

    visit(result, {}, 0)
    return terms


def _known(facts: Facts, value: Value) -> Interval:
    items = [int(item == TRUE) if item in (TRUE, FALSE) else item for item in value.items or ()]
    found = EVERYTHING
    if items and all(isinstance(item, float) and math.isfinite(item) for item in items):
        found = min(items), max(items)
    elif items and all(isinstance(item, int | Expr) for item in items):
        found = _hull(*map(facts.interval, items))
    elif ends := value.bounds():
        found = _hull(*map(facts.interval, ends))
    elif value.reach:
        found = 0, max(max(facts.interval(size)[1] for size in value.reach.sizes) - 1, 0)
    return _stored(found, value.dtype, is_rounded=False)


def _is_clamped(facts: Facts, result: _Term, highest: Dim) -> bool:
    """Whether a size bounds it from above, which no interval of numbers can show."""

    @cache
    def is_below(term: _Term) -> bool:
        match term.op:
            case "Min":
                return any(map(is_below, term.operands))
            case "Identity" | "Max":
                return all(map(is_below, term.operands))
            case "Where":
                return all(map(is_below, term.operands[1:]))
            case "Clip":
                return is_below(term.operands[2])
        ends = None if term.operands else term.value.bounds()
        return ends is not None and facts.holds(at_most(ends[1], highest))

    return isinstance(highest, Expr) and is_below(result)


def _stays_within(facts: Facts, terms: list[_Term], limits: Interval) -> bool:
    """Intervals forget that two uses of an integer agree, so its range is bisected."""

    def fits(found: dict[_Term, Interval]) -> bool:
        low, high = found[terms[-1]]
        return limits[0] <= low and high <= limits[1]

    def fits_in_pieces(base: _Term) -> bool:
        pieces = [whole[base]]
        for _ in range(_MAX_PIECES):
            low, high = piece = pieces.pop()
            if not fits(_evaluate(facts, terms, {base: piece})):
                if low == high:
                    return False
                middle = (low + high) // 2
                pieces += [(low, middle), (middle + 1, high)]
            if not pieces:
                return True
        return False

    whole = _evaluate(facts, terms, {})
    uses = Counter(operand for term in terms for operand in term.operands)
    shared = (term for term in terms if uses[term] > 1 and term.value.is_index)
    return fits(whole) or any(map(fits_in_pieces, shared))


def _evaluate(
    facts: Facts, terms: list[_Term], given: dict[_Term, Interval]
) -> dict[_Term, Interval]:
    facts.allowance.interval_steps -= len(terms)
    if facts.allowance.interval_steps < 0:
        raise _Unbounded
    found = dict(given)
    for term in terms:
        if term not in given:
            found[term] = _apply(term, [found[x] for x in term.operands]) if term.op else term.known
    return found


def _apply(term: _Term, operands: list[Interval]) -> Interval:
    op, dtype = term.op, term.value.dtype
    if op != "Where" and EVERYTHING in operands:  # Even a Min may keep a NaN.
        return _stored(EVERYTHING, dtype, is_rounded=False)
    found = _OPS[op](*operands)
    if op == "Cast" and dtype and dtype.kind == "bool":
        found = _OPS["Not"](_equal(found, (0, 0)))
    is_exact_cast = isinstance(found[0], int) and max(map(abs, found)) <= 1 << 24
    return _stored(found, dtype, is_rounded=not is_exact_cast if op == "Cast" else op in _ROUNDED)


def _stored(exact: Interval, dtype: DType | None, is_rounded: bool) -> Interval:
    """As the dtype holds it. An integer that may overflow is any; so is a float, or it is NaN."""
    low, high = exact
    if dtype is None:
        return EVERYTHING
    if dtype.kind in ("integer", "bool"):
        least, most = (0, 1) if dtype.kind == "bool" else (int(dtype.min or 0), int(dtype.max or 0))
        is_held = least - 1 < low and high < most + 1
        return (int(low), int(high)) if is_held else (least, most)
    if dtype.name not in _FLOATS or not -3e38 < low <= high < 3e38:
        return EVERYTHING
    if is_rounded:
        return low - abs(low) * _ROUNDING - _TINY, high + abs(high) * _ROUNDING + _TINY
    return float(low), float(high)
