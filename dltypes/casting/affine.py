"""The arithmetic of `stored = round(real / scale) + zero_point`, as each runtime carries it out.

The runtimes compute in float32. Here each step is taken in float64 and then rounded to float32,
which gives the same bits, and which no compiler can turn into another formula.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from dltypes.casting.rules import FLOAT32, FLOAT64
from dltypes.core.dtype import DType
from dltypes.protocols.tensors import Kernels

Definition: TypeAlias = Literal["onnx", "torch", "tflite", "xnnpack"]
DEFINITIONS: tuple[Definition, ...] = get_args(Definition)

# Beyond this, a float64 has no bits left for a fraction.
_WHOLE = 1.5 * 2**52
# Far outside every integer type here, and far inside `_WHOLE`.
_FAR = 2.0**40


class Grid(NamedTuple):
    """float64 tensors that broadcast against the values. `reciprocal` was rounded to float32."""

    scale: Any
    reciprocal: Any
    zero_point: Any


class Affine(NamedTuple):
    ops: Kernels
    definition: Definition
    stored: DType
    is_per_axis: bool

    def quantize(self, x: Any, grid: Grid) -> Any:
        """For finite float32 values."""
        x, divides = self.ops.cast(x, FLOAT64), self.definition in ("onnx", "tflite")
        steps = self._clamp(x / grid.scale if divides else x * grid.reciprocal, -_FAR, _FAR)
        if self.stored.kind == "floating":
            codes = self._single(steps)
        elif self.definition == "torch":
            # One of its kernels fuses the product and the sum, and so rounds only once.
            is_fused = self.stored.bits == 8 and not self.is_per_axis
            steps = self._sticky(steps) if is_fused else self._single(steps)
            codes = _to_even(self._single(steps + self._single(grid.zero_point)))
        else:
            rounding = self._away if self.definition == "tflite" else _to_even
            codes = rounding(self._single(steps)) + grid.zero_point
        low, high = float(self.stored.min or 0), float(self.stored.max or 0)
        return self.ops.cast(self._clamp(codes, low, high), self.stored)

    def dequantize(self, codes: Any, grid: Grid) -> Any:
        codes = self.ops.cast(codes, FLOAT64)
        if self.definition == "torch" and self.is_per_axis:
            codes = self._single(codes)
        return self.ops.cast(self._single(codes - grid.zero_point) * grid.scale, FLOAT32)

    def _single(self, x: Any) -> Any:
        return self.ops.cast(self.ops.cast(x, FLOAT32), FLOAT64)

    def _clamp(self, x: Any, low: float, high: float) -> Any:
        return self.ops.where(x < low, low, self.ops.where(x > high, high, x))

    def _away(self, x: Any) -> Any:
        even = _to_even(x)
        return self.ops.where(abs(x - even) == 0.5, self.ops.where(x < 0, x - 0.5, x + 0.5), even)

    def _sticky(self, x: Any) -> Any:
        """With its low bits folded into one, so that adding an integer to it is exact."""
        coarse, trace = _to_even(x * 2.0**30) * 2.0**-30, 2.0**-32
        nudged = self.ops.where(x < coarse, coarse - trace, coarse + trace)
        return self.ops.where(x == coarse, x, nudged)


def _to_even(x: Any) -> Any:
    return (x + _WHOLE) - _WHOLE
