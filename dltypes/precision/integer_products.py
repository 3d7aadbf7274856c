"""Matrix products in 8-bit integers, with SmoothQuant and one activation scale for each row.

A row's scale comes from that row alone, so its result does not depend on the rest of its batch.

Signed weights are the fastest. Without VNNI, x86 sums each two neighbouring products of an unsigned
and a signed byte in 16 bits that saturate. Signed weights are scaled so that this cannot happen,
which costs them up to a bit, and every CPU then gives the same result.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from dltypes.formats.onnx.schemas import CONTRIB
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, operand
from dltypes.precision.quantization import TINY, Weight
from dltypes.precision.weights import remove_unused_constants
from dltypes.protocols import Array

_LARGEST, _MIDDLE = 127, 128
# 255 times this still fits in 16 bits. Rounding may add 1 to it.
_LARGEST_PAIR = 127
_AXES_ARE_AN_INPUT = 18


class IntegerProducts:
    """Rounds each weight once, however many models it goes into.

    `activations` has, for the left factors of MatMuls, the peak of each channel.
    """

    def __init__(self, activations: Mapping[str, Array], weights: Collection[Weight]) -> None:
        private = [weight for weight in weights if weight.is_matmul and len(weight.readers) == 1]
        self._smoothing = smoothquant_factors(activations, private)
        self._rounded: dict[tuple[str, bool], tuple[Array, Array, Array]] = {}

    def factors(self, weight: Weight) -> Array | None:
        """What divides each channel of its activation, and multiplies its own rows."""
        return self._smoothing.get(weight.activation) if len(weight.readers) == 1 else None

    def smoothed(self, weight: Weight) -> Array:
        factors = self.factors(weight)
        return weight.matrix if factors is None else weight.matrix * factors[:, None]

    def apply(
        self, model: ir.Model, weights: Collection[Weight], signed: Collection[Weight], fuses: bool
    ) -> None:
        """With `fuses`, each product is ONNX Runtime's own op, and otherwise in standard ones."""
        new, owners = Builder(model.graph), {n.name: w for w in weights for n in w.readers}
        right = {}
        for weight in weights:
            values, scales, zeros = self._integers(weight, weight in signed)
            parts = {values.dtype.name: values, "scale": scales / _LARGEST, "zero_point": zeros}
            right[weight] = [new.constant(x, f"{weight.name}_{part}") for part, x in parts.items()]
        left: dict[object, tuple[ir.Value, ir.Value]] = {}
        middle, one = np.array(_MIDDLE, np.uint8), np.array(1, np.float32)
        for node in [node for node in nodes_of(model.graph) if node.name in owners]:
            factors = self.factors(weight := owners[node.name])
            if (key := (node.graph, operand(node), factors is None)) not in left:
                left[key] = _by_rows(new, operand(node), factors, model.opset_imports[""])
            (x, peaks), (w, w_scale, w_zero) = left[key], right[weight]
            if fuses:
                result = new("MatMulIntegerToFloat", x, w, one, w_scale, middle, w_zero)
                new.pending[-1].domain = CONTRIB
                model.opset_imports.setdefault(CONTRIB, 1)
                set_dtype(result, FLOAT32)
                new.pending[-1].name = node.name
            else:
                sums = new("MatMulInteger", x, w, middle, w_zero)
                new.pending[-1].name = node.name
                result = new("Mul", new.cast(sums, FLOAT32), w_scale)
            result = scaled(new, new("Mul", result, peaks), attribute(node, "alpha", 1))
            if any(node.inputs[2:]):
                bias = scaled(new, operand(node, 2), attribute(node, "beta", 1))
                result = new("Add", result, bias)
            new.replace(node.outputs[0], result)
        remove_unused_constants(model)

    def _integers(self, weight: Weight, is_signed: bool) -> tuple[Array, Array, Array]:
        if (key := (weight.name, is_signed)) not in self._rounded:
            self._rounded[key] = (_signed if is_signed else _unsigned)(self.smoothed(weight))
        return self._rounded[key]


def _signed(matrix: Array) -> tuple[Array, Array, Array]:
    pairs = np.abs(matrix[1:] + matrix[:-1]).max(0, initial=0)
    scales = np.maximum(np.maximum(np.abs(matrix).max(0) / _LARGEST, pairs / _LARGEST_PAIR), TINY)
    values = np.rint(matrix / scales).astype(np.int8, order="C")
    return values, scales, np.zeros(len(scales), np.int8)


def _unsigned(matrix: Array) -> tuple[Array, Array, Array]:
    low, high = np.minimum(matrix.min(0), 0), np.maximum(matrix.max(0), 0)
    scales = np.maximum((high - low) / 255, TINY)
    zeros = np.rint(-low / scales)
    values = np.clip(np.rint(matrix / scales) + zeros, 0, 255).astype(np.uint8, order="C")
    return values, scales, zeros.astype(np.uint8)


def _by_rows(
    new: Builder, x: ir.Value, factors: Array | None, opset: int
) -> tuple[ir.Value, ir.Value]:
    """Return the bytes of each row as a share of its peak, and those peaks."""
    smooth = (
        x if factors is None else new("Mul", x, new.constant(1 / factors, f"{x.name}_smoothing"))
    )
    sizes = new("Abs", smooth)
    if opset >= _AXES_ARE_AN_INPUT:
        peaks = new("ReduceMax", sizes, np.array([-1]))
    else:
        peaks = new("ReduceMax", sizes, axes=[-1])
    peaks = new("Max", peaks, np.array(TINY, np.float32))
    step, middle = np.array(1 / _LARGEST, np.float32), np.array(_MIDDLE, np.uint8)
    return new("QuantizeLinear", new("Div", smooth, peaks), step, middle), peaks


def scaled(new: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else new("Mul", x, new.constant(np.array(factor, np.float32), "factor"))


def smoothquant_factors(
    activations: Mapping[str, Array], weights: Collection[Weight]
) -> dict[str, Array]:
    """A few channels are often far larger than the rest, and would take all of the 256 steps.

    Each channel is divided by a factor and its weights multiplied by it, which leaves the product
    as it was and shares the difficulty between the two sides.
    """
    rows: dict[str, Array] = {}
    for weight in weights:
        if (name := weight.activation) in activations:
            rows[name] = np.maximum(rows.get(name, 0), np.abs(weight.matrix).max(1))
    factors = {}
    for name, peaks in rows.items():
        observed = activations[name]
        if np.isfinite(observed).all() and observed.any() and peaks.any():
            # A channel that was quiet on the samples may not always be.
            observed, peaks = (np.maximum(x, np.median(x[x > 0]) / 2) for x in (observed, peaks))
            ratio = np.sqrt(observed / peaks)
            factors[name] = (ratio / np.median(ratio)).astype(np.float32)
    return factors
