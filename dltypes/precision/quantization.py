"""Find the weights that can have a scale for each channel, and store them in int8."""

from __future__ import annotations

from collections.abc import Collection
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
TINY = np.finfo(np.float32).tiny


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

    @cached_property
    def is_table(self) -> bool:
        return all(op_of(n) == "Gather" and _axis(n, self.array) == self.axis for n in self.readers)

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


class Int8Weights:
    """Rounds each weight once, however many models it goes into."""

    def __init__(self) -> None:
        self._rounded: dict[str, tuple[Array, Array]] = {}

    def apply(self, model: ir.Model, weights: Collection[Weight], folds: bool = False) -> None:
        """Store weights in int8. Of an embedding table, only the rows read are dequantized.

        With `folds`, they are in ops that a runtime computes once, as it loads the model.
        """
        new = Builder(model.graph)
        start = Builder(model.graph, new.taken)
        for weight in weights:
            name, axis, x = weight.name, weight.axis, model.graph.initializers[weight.name]
            if name not in self._rounded:
                self._rounded[name] = symmetric_int8(weight.array, axis)
            values, scale = self._rounded[name]
            packed = new.constant(values, f"{name}_int8")
            if weight.is_table:
                tables = packed, new.constant(scale, f"{name}_scale")
                for node in readers(x):
                    along = attribute(node, "axis", 0)
                    rows, scales = (new("Gather", t, node.inputs[1], axis=along) for t in tables)
                    result = new("Mul", new.cast(rows, FLOAT32), scales)
                    new.pending[-1].name = node.name
                    new.replace(node.outputs[0], result)
                continue
            if folds:
                result = start(
                    "Mul", start.cast(packed, FLOAT32), new.constant(scale, f"{name}_scale")
                )
            else:
                result = dequantized(start, packed, scale, axis)
            set_dtype(result, FLOAT32)
            x.replace_all_uses_with(result)
        start.insert_first(model.graph)
        remove_unused_constants(model)


def symmetric_int8(array: Array, axis: int) -> tuple[Array, Array]:
    """Return the values and their scales, which have the array's rank."""
    scale = np.maximum(_peaks(array, axis) / 127, TINY)
    return np.rint(array / scale).astype(np.int8, order="C"), scale


def dequantized(new: Builder, packed: ir.Value, scale: Array, axis: int) -> ir.Value:
    stem = str(packed.name).removesuffix("_int8")
    zeros = new.constant(np.zeros(scale.size, np.int8), f"{stem}_zero_point")
    scales = new.constant(scale.ravel(), f"{stem}_scale")
    return new("DequantizeLinear", packed, scales, zeros, axis=axis)
