"""Fractions of sizes. Exporters write `floor(n * 1.5)` in floats, and its result is a size again.

The target computes the float as usual. Beside it, a tensor carries the exact ratio, for as long as
rounding that gives the same integer as rounding the float. That takes the sizes to be
exact as floats, which in float32 they are up to 2**24.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from dltypes.lowering import sizes
from dltypes.lowering.tensor import INT64, Ratio, Tensor, constant, where

# With a larger one, a product's rounding error could reach the next integer at common sizes.
_MAX_DENOMINATOR = 256


def _of_constant(x: Tensor) -> Ratio | None:
    if x.data.size > 8 or not (np.abs(x.data.astype(np.float64)) < 2**24).all():
        return None
    stored = list(map(Fraction, x.numbers()))
    simple = [value.limit_denominator(_MAX_DENOMINATOR) for value in stored]
    errors = [a / b - 1 if b else abs(a) > 0 for a, b in zip(stored, simple, strict=True)]
    # An error below a quarter of `eps` is rounded away in any product that should be an integer.
    harmless = (x.dtype.eps or 0) / 4
    if not all(-harmless <= error <= 2 * harmless for error in errors):
        return None
    top, bottom = (
        constant(np.array([value.as_integer_ratio()[k] for value in simple], "i8").reshape(x.shape))
        for k in (0, 1)
    )
    return Ratio(top, bottom, any(error > harmless for error in errors))


def _ratio(x: Tensor) -> Ratio | None:
    if not x.is_host:
        return x.ratio
    return _of_constant(x) if x.is_constant else Ratio(x.cast(INT64), constant(np.int64(1)))


def _is_whole(x: Ratio) -> bool:
    return x.bottom.is_constant and bool((x.bottom.data == 1).all())


def _is_exact(x: Ratio) -> bool:
    """Tell whether the float has no rounding error."""
    return x.bottom.is_constant and not (x.bottom.data & (x.bottom.data - 1)).any()


def _is_at_least(x: Tensor, low: int) -> bool:
    return all(sizes.is_at_least(size, low) for size in x.sizes())


def _combined(op: str, a: Ratio, b: Ratio) -> Ratio | None:
    if op == "Div":
        # A divisor of 0 gives an infinity, which no size can stand for.
        is_safe = _is_exact(a) and _is_exact(b) and _is_at_least(b.top, 1)
        return Ratio(a.top * b.bottom, a.bottom * b.top) if is_safe else None
    if op == "Mul":
        is_high = a.is_high or b.is_high
        is_safe = (_is_exact(a) and _is_exact(b)) or any(
            _is_whole(x) and y.top.is_constant and y.bottom.is_constant for x, y in ((a, b), (b, a))
        )
        top = a.top * b.top
        is_safe &= not is_high or _is_at_least(top, 0)
        return Ratio(top, a.bottom * b.bottom, is_high) if is_safe else None
    is_safe = (_is_exact(a) and _is_exact(b)) or any(
        _is_whole(x) and y.is_quotient for x, y in ((a, b), (b, a))
    )
    left, right = a.top * b.bottom, b.top * a.bottom
    top = left + right if op == "Add" else left - right
    return Ratio(top, a.bottom * b.bottom, is_quotient=True) if is_safe else None


def noted(result: Tensor, op: str, a: Tensor, b: Tensor) -> Tensor:
    """Give the result of an Add, Sub, Mul or Div its ratio, if it has one."""
    is_wide = result.is_float and (result.dtype.bits or 0) >= 32
    if is_wide and not result.is_host and all(x.is_host or x.ratio for x in (a, b)):
        left, right = _ratio(a), _ratio(b)
        if left and right and (ratio := _combined(op, left, right)):
            result.ratio = ratio._replace(is_quotient=True) if op == "Div" else ratio
    return result


def rounded(x: Tensor, how: str) -> Tensor | None:
    """Round a ratio to int64 sizes, by `floor`, `ceil` or `trunc`."""
    if x.ratio is None or (how == "ceil" and x.ratio.is_high):
        return None
    top, bottom = x.ratio.top, x.ratio.bottom
    down, up = top // bottom, (top + bottom - 1) // bottom
    return down if how == "floor" else up if how == "ceil" else where(top < 0, up, down)
