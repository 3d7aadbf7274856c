"""Interval arithmetic on dims: a range that is sure to contain every value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from dltypes.symbolic.dim import Atom, Dim, terms_of

# An end is an exact int, or an infinity.
Interval: TypeAlias = tuple[float, float]

EVERYTHING: Interval = (-math.inf, math.inf)


def interval_of(dim: Dim, ranges: Mapping[str, Interval]) -> Interval:
    result: Interval = (0, 0)
    for monomial, value in terms_of(dim).items():
        term: Interval = (value, value)
        for atom in monomial:
            term = _times(term, interval_of_atom(atom, ranges))
        result = (_plus(result[0], term[0]), _plus(result[1], term[1]))
    return result


def interval_of_atom(atom: Atom, ranges: Mapping[str, Interval]) -> Interval:
    if isinstance(atom, str):
        return ranges.get(atom, EVERYTHING)
    args = [interval_of(arg, ranges) for arg in atom.args]
    if atom.op in ("min", "max"):
        pick = min if atom.op == "min" else max
        return pick(low for low, _ in args), pick(high for _, high in args)
    (low, high), (least, most) = args
    if least < 0 or most < 1:
        return EVERYTHING
    least = max(least, 1)  # Where the divisor is 0 there is no value to contain.
    if atom.op == "%":
        return 0, min(most - 1, high) if low >= 0 else most - 1
    return _floor(low, most if low >= 0 else least), _floor(high, least if high >= 0 else most)


def is_finite(end: float) -> bool:
    return isinstance(end, int)


def _plus(a: float, b: float) -> float:
    # Adding an infinity to an int beyond the range of a float would raise.
    return a + b if is_finite(a) and is_finite(b) else (b if is_finite(a) else a)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [_end_product(x, y) for x in a for y in b]
    return min(corners), max(corners)


def _end_product(a: float, b: float) -> float:
    if is_finite(a) and is_finite(b):
        return a * b
    if a == 0 or b == 0:
        return 0
    return math.inf if (a > 0) == (b > 0) else -math.inf


def _floor(numerator: float, divisor: float) -> float:
    if not is_finite(numerator):
        return numerator
    return numerator // divisor if is_finite(divisor) else -int(numerator < 0)
