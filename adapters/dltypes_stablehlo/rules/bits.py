"""Ops on the bits of a number."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from dltypes_stablehlo.arrays import concat, reshape, take
from dltypes_stablehlo.rules.elementwise import has_sign_bit
from dltypes_stablehlo.tensor import (
    FLOAT64,
    INT64,
    DType,
    Operand,
    Tensor,
    apply,
    cast,
    is_nan,
    scalar,
    where,
)
from dltypes_stablehlo.walk import Step, rule


@rule("and", "or", "xor", elementwise=True)
def logical(step: Step, a: Tensor, b: Tensor) -> Tensor:
    return a & b if step.op.name == "and" else a | b if step.op.name == "or" else a ^ b


@rule("not", elementwise=True)
def invert(step: Step, x: Tensor) -> Tensor:
    return ~x


@rule("shift_left", "shift_right_logical", elementwise=True)
def shift(step: Step, x: Tensor, amount: Tensor) -> Tensor:
    return _shifted(x, amount, "LEFT" if step.op.name == "shift_left" else "RIGHT")


@rule("shift_right_arithmetic", elementwise=True)
def shift_right_arithmetic(step: Step, x: Tensor, amount: Tensor) -> Tensor:
    signed = cast(x, np.dtype(f"int{x.bits}"))
    signs = -cast(signed < 0, signed.dtype)
    return cast(_shifted(signed ^ signs, amount, "RIGHT") ^ signs, x.dtype)


@rule("popcnt", elementwise=True)
def population_count(step: Step, x: Tensor) -> Tensor:
    """Add neighbouring groups of bits, twice as wide each time."""
    counts = cast(x, _unsigned(x.bits))
    for width in _powers_below(x.bits):
        mask = ((1 << x.bits) - 1) // ((1 << width) + 1)
        counts = (counts & mask) + (_shifted(counts, width, "RIGHT") & mask)
    return cast(counts, x.dtype)


@rule("count_leading_zeros", elementwise=True)
def count_leading_zeros(step: Step, x: Tensor) -> Tensor:
    for width in _powers_below(x.bits):
        x |= _shifted(x, width, "RIGHT")
    return population_count(step, ~x)


@rule("bitcast_convert", elementwise=True)
def bitcast_convert(step: Step, x: Tensor) -> Tensor:
    if x.dtype == step.dtype:
        return x
    bits, word = _bits_of(x), _unsigned(8 * step.dtype.itemsize)
    width = 8 * word.itemsize
    if width < x.bits:
        column = reshape(bits, (*x.shape, 1))
        parts = [cast(_shifted(column, at, "RIGHT"), word) for at in range(0, x.bits, width)]
        bits = concat(parts, x.rank)
    elif width > x.bits:
        parts = [take(bits, scalar(x.builder, i), x.rank - 1) for i in range(width // x.bits)]
        bits = cast(parts[0], word)
        for index, part in enumerate(parts[1:], 1):
            bits |= _shifted(cast(part, word), index * x.bits, "LEFT")
    return _from_bits(bits, step.dtype)


@rule("reduce_precision", elementwise=True)
def reduce_precision(step: Step, x: Tensor) -> Tensor:
    own, wide = _layout(x.dtype), cast(x, FLOAT64)
    if step["mantissa_bits"] < own.nmant:
        unit = _two_to(_exponent(abs(wide), own) - step["mantissa_bits"])
        wide = apply("Round", wide / unit) * unit
    if step["exponent_bits"] < own.nexp:
        top = 2 ** (step["exponent_bits"] - 1)
        scale = where(abs(wide) >= 2.0**top, math.inf, cast(abs(wide) >= 2.0 ** (2 - top), FLOAT64))
        wide *= scale
    return cast(wide, x.dtype)


def _shifted(x: Tensor, amount: Operand, direction: str) -> Tensor:
    """Shift logically. A shift by the whole width or more gives 0."""
    word = _unsigned(x.bits)
    count = cast(x.like(amount), word)
    fits = count < x.bits
    wide = _unsigned(32) if x.bits == 16 else word  # Older ONNX Runtimes shift no uint16.
    operands = cast(cast(x, word), wide), cast(where(fits, count, 0), wide)
    moved = cast(apply("BitShift", *operands, direction=direction), word)
    return cast(where(fits, moved, 0), x.dtype)


def _bits_of(x: Tensor) -> Tensor:
    """This opset has no bit cast, so a float is taken apart. Every NaN gives the same bits."""
    word = _unsigned(x.bits)
    if not x.is_float:
        return cast(x, word)
    if x.items is not None:
        return Tensor(x.builder, word, x.shape, known=np.array(x.items).view(word))
    layout, wide = _layout(x.dtype), cast(x, FLOAT64)
    is_finite = abs(wide) < math.inf
    size = where(is_finite, abs(wide), 0)
    exponent = _exponent(size, layout)
    # A normal number's leading 1 carries into the exponent's field.
    digits = cast(size / _two_to(exponent) * 2.0**layout.nmant, INT64)
    bits = cast(exponent - layout.minexp, INT64) * (1 << layout.nmant) + digits
    infinity = ((1 << layout.nexp) - 1) << layout.nmant
    special = where(is_nan(wide), bits.like(infinity | 1 << layout.nmant - 1), infinity)
    sign = _shifted(cast(has_sign_bit(wide), word), x.bits - 1, "LEFT")
    return cast(where(is_finite, bits, special), word) | sign


def _from_bits(bits: Tensor, dtype: DType) -> Tensor:
    if dtype.kind in "iu":
        return cast(bits, dtype)
    layout = _layout(dtype)
    top = (1 << layout.nexp) - 1
    field = cast(_shifted(bits, layout.nmant, "RIGHT") & top, FLOAT64)
    fraction = cast(bits & (1 << layout.nmant) - 1, FLOAT64) * 2.0**-layout.nmant
    scale = _two_to(apply("Max", field, 1) + (layout.minexp - 1))
    special = where(fraction > 0, fraction.like(math.nan), math.inf)
    size = where(field < top, (fraction + cast(field > 0, FLOAT64)) * scale, special)
    sign = cast(_shifted(bits, bits.bits - 1, "RIGHT"), FLOAT64) * -2 + 1
    return cast(size * sign, dtype)


def _exponent(size: Tensor, layout: Any) -> Tensor:
    """Find the power of two at or below a float64, within the layout's normal range."""
    size = apply("Min", apply("Max", size, 2.0**layout.minexp), 2.0 ** (layout.maxexp - 1))
    nearest = apply("Round", apply("Log", size) / math.log(2))
    return nearest - cast(size < _two_to(nearest), FLOAT64)


def _two_to(exponent: Tensor) -> Tensor:
    return apply("Pow", exponent.like(2), exponent)


def _layout(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _unsigned(bits: int) -> DType:
    return np.dtype(f"uint{bits}")


def _powers_below(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(limit.bit_length() - 1)]
