"""Per-channel int8: weight-only quantization, and dynamic quantization with SmoothQuant.

Products are unsigned on both sides. Without VNNI, x86 multiplies unsigned by signed bytes into 16
bits that saturate, so a model with signed weights gives other results on other CPUs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import Builder, bypass, store
from dltypes.ir.dtypes import FLOAT32, dtype_of, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, op_of, operand
from dltypes.precision.graph import clone, readers
from dltypes.precision.weights import constants_of, remove_unused_constants
from dltypes.protocols import Array

# For fewer values, the scales take up what 8 bits save.
_FEWEST_VALUES = 64
_TINY = np.finfo(np.float32).tiny
_PARTS = ("uint8", "scale", "zero_point")


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that can have one scale for each index along `axis`, and the nodes that read it."""

    name: str
    array: Array
    axis: int
    readers: tuple[ir.Node, ...]

    @cached_property
    def is_matmul(self) -> bool:
        return self.array.ndim == 2 and all(self._is_right_factor(node) for node in self.readers)

    @cached_property
    def is_conv(self) -> bool:
        return all(op_of(node) == "Conv" and self._is_second(node) for node in self.readers)

    @property
    def matrix(self) -> Array:
        """Return the array with a column for each output channel."""
        return self.array.T if self.axis == 0 else self.array

    @property
    def activation(self) -> str:
        """Return the name of the tensor that its first reader multiplies it with."""
        return str(operand(self.readers[0]).name)

    def _is_second(self, node: ir.Node) -> bool:
        return [i for i, x in enumerate(node.inputs) if x and x.name == self.name] == [1]

    def _is_right_factor(self, node: ir.Node) -> bool:
        is_plain = op_of(node) == "MatMul" or (
            op_of(node) == "Gemm" and not attribute(node, "transA")
        )
        return is_plain and self._is_second(node) and _axis(node, self.array) == self.axis


def with_transposes_folded(model: ir.Model) -> ir.Model:
    """Store a weight transposed, if it is only read so."""
    model = clone(model)
    single = {x: array for x, array in constants_of(model).items() if len(readers(x)) == 1}
    for node in list(nodes_of(model.graph)):
        if op_of(node) == "Transpose" and (x := operand(node)) in single:
            moved = np.ascontiguousarray(single[x].transpose(attribute(node, "perm")))
            bypass(node, folded := store(ir.Value(name=node.outputs[0].name), moved))
            model.graph.register_initializer(folded)
    remove_unused_constants(model)
    return model


def quantizable_weights(model: ir.Model) -> list[Weight]:
    found = []
    for x, array in constants_of(model).items():
        nodes = tuple(readers(x))
        is_table = array.size >= _FEWEST_VALUES and sum(size > 1 for size in array.shape) >= 2
        if dtype_of(x) is FLOAT32 and is_table and nodes and np.isfinite(array).all():
            axes = (_axis(node, array) for node in nodes if x in node.inputs[:3])
            axis = next((axis for axis in axes if axis is not None), None)
            if axis is None:
                axis = min(
                    (a for a, size in enumerate(array.shape) if size > 1),
                    key=lambda a: _peaks(array, a).mean(),
                )
            if array.size >= 4 * array.shape[axis]:
                found.append(Weight(str(x.name), array, axis, nodes))
    return found


def _axis(node: ir.Node, array: Array) -> int | None:
    """Return the axis of a weight along which each index serves outputs of its own."""
    match op_of(node):
        case "MatMul":
            return array.ndim - 1
        case "Gemm":
            return 0 if attribute(node, "transB") else 1
        case "Gather":
            return int(attribute(node, "axis", 0)) % array.ndim
        case "Conv":
            return 0
        case "LSTM" | "GRU" | "RNN":
            return 1
    return None


def _peaks(array: Array, axis: int) -> Array:
    others = tuple(each for each in range(array.ndim) if each != axis)
    return np.asarray(
        np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    )


class Quantizer:
    """Rounds each weight once, however many models it goes into.

    `activations` has, for the left factors of MatMuls, the peak of each channel.
    """

    def __init__(self, activations: Mapping[str, Array], weights: Collection[Weight]) -> None:
        self._symmetric: dict[str, tuple[Array, Array]] = {}
        self._asymmetric: dict[str, tuple[Array, Array, Array]] = {}
        private = [weight for weight in weights if weight.is_matmul and len(weight.readers) == 1]
        self._smoothing = _smoothquant_factors(activations, private)

    def weight_only(self, model: ir.Model, weights: Collection[Weight]) -> None:
        """Store weights in int8. Of an embedding table, only the rows read are dequantized."""
        new = Builder(model.graph)
        start = Builder(model.graph, new.taken)
        for weight in weights:
            name, axis, x = weight.name, weight.axis, model.graph.initializers[weight.name]
            values, scale = self._int8(weight)
            packed = new.constant(values, f"{name}_int8")
            if all(op_of(n) == "Gather" and _axis(n, values) == axis for n in weight.readers):
                tables = packed, new.constant(scale, f"{name}_scale")
                for node in readers(x):
                    along = attribute(node, "axis", 0)
                    rows, scales = (new("Gather", t, node.inputs[1], axis=along) for t in tables)
                    result = new("Mul", new.cast(rows, FLOAT32), scales)
                    new.pending[-1].name = node.name
                    new.replace(node.outputs[0], result)
            else:
                zeros = new.constant(np.zeros(scale.size, np.int8), f"{name}_zero_point")
                scales = new.constant(scale.ravel(), f"{name}_scale")
                result = start("DequantizeLinear", packed, scales, zeros, axis=axis)
                set_dtype(result, FLOAT32)
                x.replace_all_uses_with(result)
        start.insert_first(model.graph)
        remove_unused_constants(model)

    def dynamic(self, model: ir.Model, weights: Collection[Weight]) -> None:
        """Multiply in integers, in the form of `quantize_dynamic`, which ONNX Runtime fuses."""
        new, owners = Builder(model.graph), {n.name: w for w in weights for n in w.readers}
        right = {
            weight: [
                new.constant(array, f"{weight.name}_{part}")
                for part, array in zip(_PARTS, self._uint8(weight), strict=True)
            ]
            for weight in weights
        }
        left: dict[object, Sequence[ir.Value]] = {}
        for node in [node for node in nodes_of(model.graph) if node.name in owners]:
            factors = self._factors(weight := owners[node.name])
            if (key := (node.graph, operand(node), factors is None)) not in left:
                left[key] = _quantize_activation(new, operand(node), factors)
            (x, x_scale, x_zero), (w, w_scale, w_zero) = left[key], right[weight]
            sums = new("MatMulInteger", x, w, x_zero, w_zero)
            new.pending[-1].name = node.name
            result = new("Mul", new.cast(sums, FLOAT32), new("Mul", x_scale, w_scale))
            result = _scaled(new, result, attribute(node, "alpha", 1))
            if any(node.inputs[2:]):
                bias = _scaled(new, operand(node, 2), attribute(node, "beta", 1))
                result = new("Add", result, bias)
            new.replace(node.outputs[0], result)
        remove_unused_constants(model)

    def _factors(self, weight: Weight) -> Array | None:
        return self._smoothing.get(weight.activation) if len(weight.readers) == 1 else None

    def _int8(self, weight: Weight) -> tuple[Array, Array]:
        if weight.name not in self._symmetric:
            scale = np.maximum(_peaks(weight.array, weight.axis) / 127, _TINY)
            self._symmetric[weight.name] = np.rint(weight.array / scale).astype(np.int8), scale
        return self._symmetric[weight.name]

    def _uint8(self, weight: Weight) -> tuple[Array, Array, Array]:
        if weight.name not in self._asymmetric:
            factors = self._factors(weight)
            matrix = weight.matrix if factors is None else weight.matrix * factors[:, None]
            low, high = np.minimum(matrix.min(0), 0), np.maximum(matrix.max(0), 0)
            scale = np.maximum((high - low) / 255, _TINY)
            zero = np.rint(-low / scale)
            values = np.clip(np.rint(matrix / scale) + zero, 0, 255).astype(np.uint8, order="C")
            self._asymmetric[weight.name] = values, scale, zero.astype(np.uint8)
        return self._asymmetric[weight.name]


def _quantize_activation(new: Builder, x: ir.Value, factors: Array | None) -> Sequence[ir.Value]:
    smooth = x if factors is None else new("Mul", x, new.constant(1 / factors, f"{x.name}_evening"))
    outputs = [new.result("DynamicQuantizeLinear", [smooth])]
    outputs += [new.value(f"{x.name}_{part}") for part in _PARTS[1:]]
    return new.add("DynamicQuantizeLinear", [smooth], outputs)


def _scaled(new: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else new("Mul", x, new.constant(np.array(factor, np.float32), "factor"))


def _smoothquant_factors(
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
