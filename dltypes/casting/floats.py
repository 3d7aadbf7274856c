"""Cast between float types on their bit patterns, rounding once, to nearest with ties to even.

This uses NumPy's integer and float32 loops alone. They are several times as fast as its own casts
to 16 and 8 bits, and ml_dtypes both takes long to import and rounds a float64 twice.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from dltypes.casting.rules import BFLOAT16, FLOAT32, FLOAT64, Casting, largest, layout_of, nan_code
from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import DLTypesError
from dltypes.protocols import Array

# Between these, squares of float32 values and of their errors neither overflow nor vanish.
_SAFE_PEAKS = (2.0**-20, 2.0**40)


@dataclass(frozen=True)
class Loss:
    """What a cast changed. The two norms are Euclidean, over the finite values."""

    error_norm: float = 0.0
    value_norm: float = 0.0
    underflowed: int = 0
    overflowed: int = 0
    # The values that are not 0 after the cast. Not counted where the target holds every value.
    nonzero: int = 0

    def __add__(self, other: Loss) -> Loss:
        return Loss(
            math.hypot(self.error_norm, other.error_norm),
            math.hypot(self.value_norm, other.value_norm),
            self.underflowed + other.underflowed,
            self.overflowed + other.overflowed,
            self.nonzero + other.nonzero,
        )

    @property
    def relative_error(self) -> float:
        return self.error_norm / self.value_norm if self.value_norm else 0.0


class RefusedValue(DLTypesError):
    """The value at the flat `index` does not survive the cast."""

    def __init__(self, index: int, value: float, overflows: bool) -> None:
        super().__init__(f"{value} at index {index} does not survive the cast")
        self.index = index
        self.value = value
        self.overflows = overflows


def is_castable(dtype: DType) -> bool:
    """The others are parts of block-scaled formats, or differ between platforms."""
    return dtype.layout is not None and dtype.signed and dtype.bits in (8, 16, 32, 64)


def storage(dtype: DType) -> np.dtype[np.unsignedinteger]:
    """The unsigned type that carries the dtype's bit patterns."""
    return np.dtype(f"u{dtype.nbytes([1])}")


def decode(bits: Array, dtype: DType) -> Array:
    """The values, exactly: as float64 for float64, and as float32 for all else."""
    if dtype in (FLOAT32, FLOAT64):
        return bits.view(dtype.name)
    if dtype is BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return _all_values(dtype).take(bits)


def cast(bits: Array, source: DType, target: DType, casting: Casting) -> tuple[Array, Loss]:
    """The target's bit patterns for a flat array of the source's. Raises RefusedValue."""
    values = decode(bits, source)
    with np.errstate(all="ignore"):
        if target in (FLOAT32, FLOAT64) and target.holds(source):
            return values.astype(target.name).view(storage(target)), Loss()
        if casting == "native":
            return _cast_natively(bits, values, source, target)
        patterns = values.view(f"u{values.itemsize}")
        sizes = (patterns & (np.iinfo(patterns.dtype).max >> 1)).view(values.dtype)
        # As integers, sizes are in the same order, with infinity and NaN on top.
        peak = float(sizes.view(patterns.dtype).max(initial=0).view(values.dtype))
        if peak <= largest(target):
            codes, rounded = _round(patterns, sizes, target)
            if casting == "exact":
                _refuse_first(values, rounded != sizes, target)
            return codes, _loss(sizes, rounded, peak)
        return _cast_with_outliers(values, sizes, target, casting)


def _cast_with_outliers(
    values: Array, sizes: Array, target: DType, casting: Casting
) -> tuple[Array, Loss]:
    nan, infinite = np.isnan(values), np.isinf(values)
    clamped = np.where(nan, 0, np.minimum(sizes, largest(target))).astype(values.dtype)
    codes, rounded = _round(values.view(f"u{values.itemsize}"), clamped, target)
    overflowed = _overflows(sizes, target) & ~(infinite & target.has_inf)
    finite = np.where(nan | infinite, rounded, sizes)
    if casting != "saturate":
        _refuse_first(values, overflowed | ((casting == "exact") & (finite != rounded)), target)
    if target.has_inf:
        codes[infinite] += 1  # Infinity is the pattern after the largest value.
    codes[nan] = nan_code(target)
    loss = _loss(finite, rounded, float(finite.max()))
    return codes, loss + Loss(overflowed=int(overflowed.sum()))


def _cast_natively(bits: Array, values: Array, source: DType, target: DType) -> tuple[Array, Loss]:
    codes = bits.view(source.to("numpy")).astype(target.to("numpy")).view(storage(target))
    results = decode(codes, target)
    kept = np.isfinite(values) & np.isfinite(results)
    sizes, rounded = np.abs(values[kept]), np.abs(results[kept]).astype(values.dtype)
    overflowed = ~kept & ~np.isnan(values) & (values != results)
    loss = _loss(sizes, rounded, float(sizes.max(initial=0)))
    return codes, loss + Loss(overflowed=int(overflowed.sum()))


def _round(patterns: Array, sizes: Array, target: DType) -> tuple[Array, Array]:
    """The codes of `sizes`, which are in range, with the signs of `patterns`; and their values."""
    wide, narrow = layout_of(DTYPES[sizes.dtype.name]), layout_of(target)
    shift = wide.mantissa_bits - narrow.mantissa_bits
    unsigned = sizes.view(patterns.dtype)
    if wide.bias == narrow.bias:  # The same exponents: only the mantissa is cut.
        work = unsigned >> shift
        work &= 1
        work += (1 << shift - 1) - 1
        work += unsigned
        work >>= shift
        codes = work.astype(storage(target))
        work <<= shift
        rounded = work.view(sizes.dtype)
    else:
        # Adding a number whose last place is the target's own makes the hardware do the rounding.
        # With the target's exponent field in that number's low bits, the sum ends in the code.
        lowest = narrow.min_exponent + wide.bias << wide.mantissa_bits
        addend = unsigned & (1 << wide.exponent_bits) - 1 << wide.mantissa_bits
        np.maximum(addend, _filled(lowest, addend.dtype, addend.size), out=addend)
        work = addend >> shift
        addend += work
        addend += ((shift << wide.mantissa_bits) - (lowest >> shift)) % (1 << 8 * addend.itemsize)
        rounded = np.add(sizes, addend.view(sizes.dtype), out=work.view(sizes.dtype))
        codes = work.astype(storage(target))
        rounded -= addend.view(sizes.dtype)
    signs = np.signbit(patterns.view(sizes.dtype)).astype(codes.dtype)
    if narrow.nan == "negative-zero":
        signs &= codes != 0
    signs <<= 8 * codes.itemsize - 1
    codes |= signs
    return codes, rounded


def _loss(sizes: Array, rounded: Array, peak: float) -> Loss:
    """This overwrites `rounded`."""
    unsigned = f"u{sizes.itemsize}"
    nonzero = int(np.count_nonzero(rounded.view(unsigned)))
    underflowed = 0
    if nonzero < sizes.size:
        underflowed = int(np.count_nonzero(sizes.view(unsigned))) - nonzero
    errors = np.subtract(sizes, rounded, out=rounded)
    if _SAFE_PEAKS[0] <= peak <= _SAFE_PEAKS[1] or not peak:
        return Loss(_norm(errors), _norm(sizes), underflowed, 0, nonzero)
    # Capped, so that sums over many chunks stay finite.
    norms = (_norm(part.astype(np.float64) / peak) for part in (errors, sizes))
    error_norm, value_norm = (norm * min(peak, 1e290) for norm in norms)
    return Loss(error_norm, value_norm, underflowed, 0, nonzero)


def _norm(x: Array) -> float:
    """Without BLAS, whose own threads would spin on the cores that the cast is using."""
    return math.sqrt(np.einsum("i,i", x, x))


def _overflows(sizes: Array, target: DType) -> Array:
    """Whether rounding with no upper limit would give more than the largest value."""
    significand, exponent = layout_of(target).largest
    midpoint = np.float64(math.ldexp(2 * significand + 1, exponent - 1))
    return np.asarray(sizes >= midpoint if significand % 2 else sizes > midpoint)


def _refuse_first(values: Array, refused: Array, target: DType) -> None:
    if refused.any():
        index = int(refused.argmax())
        overflows = bool(_overflows(np.abs(values[index : index + 1]), target)[0])
        raise RefusedValue(index, float(str(values[index])), overflows)


def _filled(value: int, dtype: np.dtype[np.integer], size: int) -> Array:
    # NumPy's `maximum` is three times as fast against an array as against a number.
    return _constant(value, dtype, 1 << (size - 1).bit_length())[:size]


@cache
def _constant(value: int, dtype: np.dtype[np.integer], size: int) -> Array:
    return np.full(size, value, dtype)


@cache
def _all_values(dtype: DType) -> Array:
    """The value of each bit pattern of a type of 8 or 16 bits."""
    layout = layout_of(dtype)
    exponents, mantissas = np.divmod(
        np.arange(1 << layout.exponent_bits + layout.mantissa_bits), 1 << layout.mantissa_bits
    )
    significands = mantissas + (np.minimum(exponents, 1) << layout.mantissa_bits)
    sizes = np.ldexp(significands, np.maximum(exponents - 1, 0) + layout.subnormal_exponent)
    beyond = sizes > largest(dtype)
    sizes[beyond] = np.where(dtype.has_inf & (mantissas[beyond] == 0), np.inf, np.nan)
    values: Array = np.concatenate([sizes, -sizes]).astype(np.float32)
    values[nan_code(dtype)] = np.nan
    return values
