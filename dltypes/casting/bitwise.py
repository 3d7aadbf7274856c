"""Any real dtype to any other, in integer arithmetic, over any framework's kernels.

The frameworks' own casts round twice, flush subnormals and disagree out of range. Their integer
operations agree, so this gives the same bits in all of them, on every device and under tracing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from dltypes.casting.rules import FLOAT32, integer_range, layout_of, nan_code, signed_integer
from dltypes.core.dtype import DTYPES, DType
from dltypes.protocols.tensors import Kernels


class Number(NamedTuple):
    """Tensors that say: each size is `significand * 2**(exponent - point)`.

    The significand counts as unsigned, and has no bit above bit `point`.
    """

    significand: Any
    exponent: Any
    point: int
    negative: Any
    nan: Any
    infinite: Any

    def resized(self, significand: Any, exponent: Any, point: int) -> Number:
        """The `torch.compile` of 2.8 cannot follow `_replace`."""
        return Number(significand, exponent, point, self.negative, self.nan, self.infinite)


class Outcome(NamedTuple):
    """The saturating cast, and masks of what it changed. `error` is for the values in range."""

    codes: Any
    overflowed: Any
    lost_nan: Any
    truncated: Any
    underflowed: Any
    error: Number


class Caster:
    def __init__(self, ops: Kernels, source: DType, target: DType) -> None:
        self.ops, self.source, self.target = ops, source, target
        self.width = 64 if 64 in (source.bits, target.bits) else 32
        self.lane = DTYPES[f"int{self.width}"]

    def cast(self, x: Any) -> Outcome:
        if self.source.layout is None and self.target.layout is None:
            return self._integer_to_integer(x)
        number = self.read(x)
        return self._to_float(number) if self.target.layout else self._to_integer(number)

    def result(self, outcome: Outcome) -> Any:
        ops, target, codes = self.ops, self.target, outcome.codes
        if target.layout is None:
            return ops.cast(codes, target)
        if ops.can_view(target):
            return ops.view(ops.cast(codes, signed_integer(target)), target)
        # Through float32, from which the framework's own cast has nothing left to round.
        wide, *_ = self._encode(self.normalised(self._decode(codes, target)), FLOAT32)
        return ops.cast(ops.view(ops.cast(wide, DTYPES["int32"]), FLOAT32), target)

    def read(self, x: Any) -> Number:
        ops, source = self.ops, self.source
        if source.layout is None:
            value = ops.cast(x, self.lane)
            never = value != value
            negative = value < 0 if source.signed else never
            point = (source.bits or 1) - 1
            size = ops.where(negative, -value, value)
            return Number(size, value * 0 + point, point, negative, never, never)
        if not ops.can_view(source):
            x, source = ops.cast(x, FLOAT32), FLOAT32
        return self._decode(ops.cast(ops.view(x, signed_integer(source)), self.lane), source)

    def normalised(self, number: Number) -> Number:
        """The same values, with the leading bit of each at `point`."""
        ops, (size, exponent, point, *_) = self.ops, number
        for step in (32, 16, 8, 4, 2, 1):
            if step <= point:
                is_small = ops.right(size, point + 1 - step) == 0
                size = ops.where(is_small, ops.left(size, step), size)
                exponent = ops.where(is_small, exponent - step, exponent)
        return number.resized(size, exponent, point)

    def _decode(self, codes: Any, dtype: DType) -> Number:
        """`codes` are sign-extended."""
        ops, layout = self.ops, layout_of(dtype)
        point = layout.mantissa_bits
        all_ones = (1 << layout.exponent_bits + point) - 1
        size = codes & all_ones
        nan = infinite = size < 0
        negative = codes < 0 if dtype.signed else nan
        if layout.nan == "ieee":
            infinity = all_ones >> point << point
            nan, infinite = size > infinity, size == infinity
        elif layout.nan != "none":
            nan = size == all_ones if layout.nan == "all-ones" else negative & (size == 0)
        # How far the exponent is above the lowest, which the subnormals share.
        steps = ops.right(size, point)
        if layout.has_zero:
            steps = ops.clip(steps - 1, 0, all_ones)
        significand = size - ops.left(steps, point) if layout.has_zero else size * 0 + 1
        return Number(significand, steps + layout.min_exponent, point, negative, nan, infinite)

    def _to_float(self, number: Number) -> Outcome:
        ops, source, target = self.ops, self.source, self.target
        if not (source.layout and ops.can_view(source)) or (
            source.layout.min_exponent > layout_of(target).min_exponent
        ):
            number = self.normalised(number)
        codes, overflowed, underflowed, error = self._encode(number, target)
        never = codes != codes
        lost_nan = never if target.has_nan else number.nan
        return Outcome(codes, overflowed, lost_nan, never, underflowed, error)

    def _encode(self, number: Number, dtype: DType) -> tuple[Any, Any, Any, Number]:
        """Sign-extended codes, the overflowed and underflowed masks, and the error."""
        ops, layout = self.ops, layout_of(dtype)
        size, exponent, point, negative, nan, infinite = number
        digits, lowest = layout.mantissa_bits, layout.min_exponent
        if point <= digits:
            size, point = ops.left(size, digits + 1 - point), digits + 1
        steps = ops.clip(exponent - lowest, 0, 1 << 16)
        deepest = min(point + 2, self.width - 1)
        shift = ops.clip(steps - exponent + (lowest + point - digits), 1, deepest)
        kept = ops.right(size, shift) & (2 << digits) - 1
        rest = size - ops.left(kept, shift)
        half = ops.left(size * 0 + 1, shift - 1)
        rounds_up = rest > half - (kept & 1)
        kept = ops.where(rounds_up, kept + 1, kept)
        vanished = kept == 0
        codes = ops.where(vanished, 0, ops.left(steps, digits) + kept - int(not layout.has_zero))
        sign_bit, top = 1 << layout.exponent_bits + digits, layout.largest_code
        overflowed = (codes > top) | infinite
        codes = ops.where(overflowed, top, codes)
        if dtype.has_inf:
            codes, overflowed = ops.where(infinite, top + 1, codes), overflowed & ~infinite
        if dtype.signed:
            is_signed = negative & ~vanished if layout.nan == "negative-zero" else negative
            codes = ops.where(is_signed, codes + -sign_bit, codes)
        else:
            below = negative & ~vanished if layout.has_zero else negative | vanished
            codes, overflowed = ops.where(below, 0, codes), overflowed | below
        as_nan = -sign_bit if layout.nan == "negative-zero" else nan_code(dtype)
        codes = ops.where(nan, as_nan, codes)
        in_range = ~(overflowed | nan | infinite)
        error = ops.where(in_range, ops.where(rounds_up, half - (rest - half), rest), 0)
        underflowed = in_range & vanished & (size != 0)
        return (
            codes,
            overflowed & ~nan,
            underflowed,
            number.resized(error, number.exponent, point),
        )

    def _to_integer(self, number: Number) -> Outcome:
        ops, (size, exponent, point, negative, nan, infinite) = self.ops, number
        low, high = integer_range(self.target)
        top = high.bit_length()
        dropped = ops.clip(point - exponent, 0, point + 1)
        whole = ops.right(size, dropped)
        fraction = size - ops.left(whole, dropped)
        magnitude = ops.left(whole, ops.clip(exponent - point, 0, self.width - 1))
        if low:
            is_lowest = negative & (exponent == top) & (magnitude == self._wrapped(-low))
            outside = (exponent >= top) & ~is_lowest
        else:
            outside = (exponent >= top) | negative
        overflowed = ((outside & (whole != 0)) | infinite) & ~nan
        value = ops.where(negative, -magnitude, magnitude)
        value = ops.where(overflowed & negative, low, value)
        value = ops.where(overflowed & ~negative, self._wrapped(high), value)
        error = ops.where(overflowed | nan, 0, fraction)
        codes = ops.where(nan, 0, value)
        never = value != value
        return Outcome(
            codes,
            overflowed,
            nan,
            error != 0,
            never,
            number.resized(error, number.exponent, number.point),
        )

    def _integer_to_integer(self, x: Any) -> Outcome:
        ops = self.ops
        low, high = integer_range(self.target)
        value = ops.cast(x, self.lane)
        never = value != value
        too_low = value < low if self.source.signed else never
        too_high = value > high if high == self._wrapped(high) else never
        if not self.source.signed and integer_range(self.source)[1] > high:
            too_high = too_high | (value < 0)  # The largest unsigned values wrap in the lane.
        value = ops.where(too_low, low, ops.where(too_high, self._wrapped(high), value))
        error = Number(value * 0, value * 0, 0, never, never, never)
        return Outcome(value, too_low | too_high, never, never, never, error)

    def _wrapped(self, constant: int) -> int:
        return constant - (constant >> self.width - 1 << self.width)
