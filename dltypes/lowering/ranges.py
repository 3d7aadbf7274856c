"""Range analysis: which 64-bit tensors are proved to lose nothing in 32 bits.

It follows the primitives as they are called, so it covers the arithmetic inside a lowering too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.lowering import sizes
from dltypes.lowering.primitives import Size
from dltypes.protocols import Array

if TYPE_CHECKING:
    from dltypes.lowering.tensor import Tensor

# No axis is longer in a framework that indexes in 32 bits.
_LONGEST = 2**31 - 1
_EXACT_IN_FLOAT32 = 2**24
_MOVING = frozenset("broadcast concat flip reshape slice transpose".split())
_NOT_ROUNDING = frozenset("abs ceil floor max maximum min minimum negative round".split())


class Range(NamedTuple):
    """Of integers, with both ends. A float has only `FLOAT32` or `FLOAT64`."""

    low: int
    high: int

    def is_within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high


# The values that a float32 holds exactly, and any.
FLOAT32, FLOAT64 = Range(0, 32), Range(0, 64)


class NeedsAllBits(Exception):
    """A tensor may not fit the 32 bits that it would be computed in."""


def of_dtype(dtype: DType) -> Range:
    if dtype.kind == "floating":
        return FLOAT32 if DTYPES["float32"].holds(dtype) else FLOAT64
    return Range(0, 1) if dtype.kind == "bool" else Range(int(dtype.min or 0), int(dtype.max or 0))


def of_array(array: Array) -> Range:
    if array.dtype.kind in "biu":
        return Range(int(array.min()), int(array.max())) if array.size else Range(0, 0)
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(array.astype(np.float32), array, equal_nan=True)
    return FLOAT32 if is_exact else FLOAT64


def hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


def fits(values: Range, dtype: DType) -> bool:
    return values.is_within(of_dtype(NARROWED_BY_JAX.get(dtype, dtype)))


class RangeAnalysis:
    """Of one run. `given` has the ranges of inputs and weights, by name.

    With `is_narrow`, the target computes in 32 bits, and a tensor that may not fit ends the run.
    """

    def __init__(self, given: Mapping[str, Range], *, is_narrow: bool) -> None:
        self.given, self._is_narrow = given, is_narrow
        # For each output, once the run has ended.
        self.fitting: list[bool] = []
        self._dims: dict[Size, None] = {}

    def range_of(self, x: Tensor) -> Range:
        if x.dtype not in NARROWED_BY_JAX:
            return of_dtype(x.dtype)
        if x.is_constant:
            return of_array(x.data)
        if x.is_host:
            return _cast(hull(map(self._of_size, x.data.flat)), DTYPES["int64"], x.dtype)
        return x.range or of_dtype(x.dtype)

    def fits(self, x: Tensor) -> bool:
        return fits(self.range_of(x), x.dtype)

    def note(self, x: Tensor, values: Range | None) -> None:
        self._dims |= dict.fromkeys(dim for dim in x.shape if not sizes.is_fixed(dim))
        if x.dtype in NARROWED_BY_JAX:
            whole = of_dtype(x.dtype)
            x.range = values if values and values.is_within(whole) else whole
            self._require(self.fits(x))

    def note_result(self, x: Tensor, name: str, operands: Sequence[Tensor], *args: Any) -> None:
        """Note the range of a primitive's result, given its arguments."""
        is_wide = x.dtype in NARROWED_BY_JAX
        self.note(x, self._of_result(x, name, operands, args) if is_wide else None)

    def note_host(self, x: Tensor) -> None:
        """It is handed to the target, which computes a symbolic size in its own width."""
        items = () if x.is_constant else x.data.flat
        is_measured = all(
            abs(n) <= _LONGEST if sizes.is_fixed(n) else n in self._dims for n in items
        )
        self._require(is_measured and self.fits(x))

    def _require(self, is_proved: bool) -> None:
        if self._is_narrow and not is_proved:
            raise NeedsAllBits

    def _of_size(self, size: Size) -> Range:
        if sizes.is_fixed(size):
            return Range(size, size)
        if size in self._dims:
            return Range(0, _LONGEST)
        is_bounded = any(sizes.is_at_least(dim, size) for dim in (_LONGEST, *self._dims))
        if is_bounded and sizes.is_at_least(size, -_LONGEST):
            return Range(0 if sizes.is_at_least(size, 0) else -_LONGEST, _LONGEST)
        return of_dtype(DTYPES["int64"])

    def _of_result(
        self, x: Tensor, name: str, operands: Sequence[Tensor], args: Sequence[Any]
    ) -> Range | None:
        ranges = list(map(self.range_of, operands))
        if name in _MOVING:
            return hull(ranges)
        match name:
            case "take":
                return ranges[0]
            case "where":
                return hull(ranges[1:])
            case "pad" | "pad_or_cut":
                return hull([ranges[0], of_array(np.array(args[1], x.dtype.to("numpy")))])
            case "scatter" if args[0] in ("none", "max", "min"):
                return hull(ranges[::2])
            case "cast":
                return _cast(ranges[0], operands[0].dtype, x.dtype)
            case "arange":
                return Range(0, _most(args[0]) - 1)
            case "argmax":
                return Range(0, _most(operands[0].shape[args[0]]) - 1)
            case "top_indices" | "nonzero":
                return Range(0, _most(operands[0].shape[-1]) - 1)
            case "unary" | "binary" | "reduce" if x.is_float:
                return hull(ranges) if args[0] in _NOT_ROUNDING else None
            case "unary" | "binary":
                return _arithmetic(args[0], ranges[0], ranges[-1])
            case "reduce" | "accumulate" if not x.is_float:
                axes = args[1] if name == "reduce" else args[1:]
                counts = [_most(operands[0].shape[axis]) for axis in axes]
                return _reduced(args[0], ranges[0], math.prod(counts))
        return None


def _most(size: Size) -> int:
    return max(int(size), 1) if sizes.is_fixed(size) else _LONGEST


def _cast(values: Range, source: DType, dtype: DType) -> Range:
    if source.kind == "floating":
        return values if dtype.kind == "floating" else of_dtype(dtype)
    if dtype.kind == "floating":
        is_exact = values.is_within(Range(-_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32))
        return FLOAT32 if is_exact else FLOAT64
    return values


def _arithmetic(op: str, a: Range, b: Range) -> Range | None:
    """Bound an op's result, without wrapping. A unary op has its operand twice."""
    size, divisor = (max(map(abs, each)) for each in (a, b))
    match op:
        case "negative":
            return Range(-a.high, -a.low)
        case "abs":
            return Range(0, size)
        case "bitwise_invert":
            return Range(~a.high, ~a.low)
        case "add":
            return Range(a.low + b.low, a.high + b.high)
        case "subtract":
            return Range(a.low - b.high, a.high - b.low)
        case "multiply":
            return _spanning(p * q for p, q in itertools.product(a, b))
        case "maximum" | "minimum":
            return Range(*map(max if op == "maximum" else min, a, b))
        case "floor_divide" if b.low > 0 or b.high < 0:
            return _spanning(p // q for p, q in itertools.product(a, b))
        case "floor_divide":
            return Range(-size if min(a.low, b.low) < 0 else 0, size)
        case "remainder":
            return Range(1 - divisor if b.low < 0 else 0, max(b.high - 1, 0))
        case "bitwise_and" if max(a.low, b.low) >= 0:
            return Range(0, min(each.high for each in (a, b) if each.low >= 0))
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            top = 1 << max(max(n, ~n).bit_length() for n in (*a, *b))
            return Range(-top if min(a.low, b.low) < 0 else 0, top - 1)
    return None


def _spanning(numbers: Iterable[int]) -> Range:
    return hull(Range(n, n) for n in numbers)


def _reduced(op: str, each: Range, count: int) -> Range | None:
    if op == "sum":
        return _spanning([0, each.low * count, each.high * count])
    if op == "prod":
        return Range(-1, 1) if each.is_within(Range(-1, 1)) else None
    return each


analysis: ContextVar[RangeAnalysis | None] = ContextVar("analysis", default=None)
