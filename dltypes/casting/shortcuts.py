"""The framework's own cast, wherever it can be shown to give the bits of `bitwise`.

Each function returns None where it cannot vouch for that.
"""

from __future__ import annotations

import math
from typing import Any

from dltypes.casting.rules import (
    FLOAT32,
    FLOAT64,
    Casting,
    integer_range,
    largest,
    layout_of,
    named,
    signed_integer,
)
from dltypes.core.dtype import DTYPES, DType
from dltypes.protocols.tensors import Kernels

# Tuples, since the `torch.compile` of 2.8 cannot look a dtype up in a set.
_WIDE_FLOATS = tuple(named("float16 bfloat16 float32 float64"))
_FLOAT8 = tuple(named("float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"))
# Every framework can compare and select these.
_PLAIN_INTEGERS = tuple(named("uint8 int8 int16 int32 int64"))


def after_looking(ops: Kernels, x: Any, source: DType, target: DType, casting: Casting) -> Any:
    """For a tensor whose values can be read: the cast, and a pass or two to check it."""
    if 0 in x.shape:
        return ops.cast(x, target)
    if source.layout is None:
        return _from_integers(ops, x, source, target, casting)
    if target.layout is None:
        return _to_integers(ops, x, source, target, casting)
    if casting == "exact" and not target.holds(source):
        return None
    if (rounded := _rounded(ops, x, source, target)) is None:
        return None
    if target in _FLOAT8 or ops.all_finite(x if _widens(source, target) else rounded):
        return rounded
    if not target.holds(source) and ops.anywhere(_overflows, source, x, rounded):
        return None
    return ops.where(rounded != rounded, math.nan, rounded)


def _widens(source: DType, target: DType) -> bool:
    return source in _WIDE_FLOATS and target.holds(source)


def _rounded(ops: Kernels, x: Any, source: DType, target: DType) -> Any:
    """Right for every value that is in range."""
    is_direct = source is FLOAT64 and target in ops.DIRECT_FROM_FLOAT64
    is_single = is_direct or _rounds_once(source, target)
    if not (is_single or (source is FLOAT64 and _rounds_once(FLOAT32, target))):
        return None
    # Some frameworks saturate these, so the result would tell nothing.
    if target in _FLOAT8 and not ops.is_between(x, -largest(target), largest(target)):
        return None
    if ops.flushes(source, target) and ops.anywhere(_is_tiny, source, x):
        return None
    if is_single:
        return ops.cast(x, target)
    pieces = (ops.fuse(_round_to_odd)(ops, target, piece) for piece in ops.pieces(ops.detach(x)))
    return ops.with_gradient(x, ops.join(pieces, x), math.inf)


def _round_to_odd(ops: Kernels, target: DType, x: Any) -> Any:
    """Keep two bits more than the target has, and set the last if any after it was set.

    float32 holds that value, and it lies on the same side of each tie as the float64.
    """
    tail = (1 << layout_of(FLOAT64).mantissa_bits - layout_of(target).mantissa_bits - 2) - 1
    bits = ops.view(x, DTYPES["int64"])
    odd = bits & tail
    odd += tail
    odd |= bits
    odd &= ~tail
    return ops.cast(ops.view(odd, FLOAT64), target)


def without_looking(ops: Kernels, x: Any, source: DType, target: DType) -> Any:
    """The saturating cast, in ordinary operations that every exporter knows."""
    if source.layout is None:
        is_right = target.holds(source) or (
            source in _PLAIN_INTEGERS and target in (FLOAT32, FLOAT64)
        )
        return ops.cast(x, target) if is_right else None
    if source not in _WIDE_FLOATS:
        return None
    if target in _PLAIN_INTEGERS:
        return _saturate_to_integers(ops, x if source is FLOAT64 else ops.cast(x, FLOAT32), target)
    if target not in _WIDE_FLOATS or not _rounds_once(source, target):
        return None
    if ops.flushes(source, target) or (ops.SKIPS_ROUNDING and not target.holds(source)):
        return None
    if (limit := largest(target)) < largest(source):
        x = x if source is FLOAT64 else ops.cast(x, FLOAT32)
        x = ops.where((x > limit) & (x < math.inf), limit, x)
        x = ops.where((x < -limit) & (x > -math.inf), -limit, x)
    result = ops.cast(x, target)
    return ops.where(result != result, math.nan, result)


def _rounds_once(source: DType, target: DType) -> bool:
    """Casts go through float32, which a float64 must itself be rounded to."""
    if source in _FLOAT8:
        return target in _WIDE_FLOATS and target.holds(source)
    if source is FLOAT64:
        return target is FLOAT32
    return source in _WIDE_FLOATS and (target in _WIDE_FLOATS or target in _FLOAT8)


def _from_integers(ops: Kernels, x: Any, source: DType, target: DType, casting: Casting) -> Any:
    if target.holds(source):
        return ops.cast(x, target)
    if source not in _PLAIN_INTEGERS or (target.layout and target not in _WIDE_FLOATS):
        return None
    if target.layout is None:
        low, high = integer_range(target)
    elif casting != "exact" and target in (FLOAT32, FLOAT64):
        return ops.cast(x, target)
    else:
        exact_in = target if casting == "exact" else FLOAT32
        high = min(2 << layout_of(exact_in).mantissa_bits, int(largest(target)))
        low = -high
    return ops.cast(x, target) if ops.is_between(x, low, high) else None


def _to_integers(ops: Kernels, x: Any, source: DType, target: DType, casting: Casting) -> Any:
    if source not in _WIDE_FLOATS or target not in _PLAIN_INTEGERS:
        return None
    if not ops.is_between(x, *integer_range(target)):
        return None
    result = ops.cast(x, target)
    return (
        result if casting == "saturate" or not ops.anywhere(_differs, source, x, result) else None
    )


def _saturate_to_integers(ops: Kernels, x: Any, target: DType) -> Any:
    low, high = integer_range(target)
    above, below = x >= float(high + 1), x < float(low)
    result = ops.cast(ops.where(above | below | (x != x), 0.0, x), target)
    return ops.where(above, high, ops.where(below, low, result))


def _is_tiny(ops: Kernels, source: DType, x: Any) -> Any:
    """Below float32's normal range. By the bits, since flushing also takes those for zero."""
    layout = layout_of(source)
    normal = layout_of(FLOAT32).min_exponent + layout.bias << layout.mantissa_bits
    size = (
        ops.view(x, signed_integer(source)) & (1 << layout.exponent_bits + layout.mantissa_bits) - 1
    )
    return (size != 0) & (size < normal)


def _overflows(ops: Kernels, source: DType, x: Any, result: Any) -> Any:
    return (abs(result) == math.inf) & (abs(x) != math.inf)


def _differs(ops: Kernels, source: DType, x: Any, truncated: Any) -> Any:
    whole = ops.cast(truncated, source)
    if not ops.flushes(FLOAT32, FLOAT64):
        return x != whole
    # By the bits again. The shift drops the sign of a zero.
    integer = signed_integer(source)
    return ops.left(ops.view(x, integer) ^ ops.view(whole, integer), 1) != 0
