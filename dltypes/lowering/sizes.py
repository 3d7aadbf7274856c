"""Arithmetic on sizes that may be symbolic. A condition is a size too, 0 or 1, so that computing
a shape never needs a tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce

from dltypes.lowering.primitives import Size, target


def is_fixed(*sizes: Size) -> bool:
    return all(type(size) is int for size in sizes)


def is_at_least(a: Size, b: Size) -> bool:
    return bool(a >= b) if is_fixed(a, b) else a is b or target.get().is_at_least(a, b)


def is_same(a: Size, b: Size) -> bool:
    return is_at_least(a, b) and is_at_least(b, a)


def smaller(a: Size, b: Size) -> Size:
    return a if is_at_least(b, a) else b if is_at_least(a, b) else target.get().smaller(a, b)


def larger(a: Size, b: Size) -> Size:
    return a if is_at_least(a, b) else b if is_at_least(b, a) else target.get().larger(a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return smaller(larger(size, low), high)


def less(a: Size, b: Size) -> Size:
    return 0 if is_at_least(a, b) else clamp(b - a, 0, 1)


def equal(a: Size, b: Size) -> Size:
    below, above = less(a, b), less(b, a)
    return 0 if any(is_fixed(side) and side for side in (below, above)) else 1 - below - above


def select(condition: Size, a: Size, b: Size) -> Size:
    return (a if condition else b) if is_fixed(condition) else b + condition * (a - b)


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)
