"""Write a node's weights, or its whole product, in 8 bits.

Products are unsigned on both sides. Without VNNI, x86 multiplies unsigned by signed bytes into 16
bits that saturate, so a model with signed weights gives other results on other CPUs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dltypes.precision.net import (
    FLOAT32,
    Net,
    Node,
    Wiring,
    Writer,
    attribute,
    op_of,
    rename_inputs,
    rewrite,
    set_nodes,
)
from dltypes.protocols import Array

# For fewer values, the scales take up what 8 bits save.
_FEWEST_VALUES = 64
_TINY = np.finfo(np.float32).tiny


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that can have one scale for each index along `axis`, and the nodes that read it."""

    name: str
    array: Array
    axis: int
    readers: tuple[Node, ...]

    @cached_property
    def is_product(self) -> bool:
        return self.array.ndim == 2 and all(self._is_right_factor(node) for node in self.readers)

    @cached_property
    def is_filter(self) -> bool:
        return all(
            op_of(n) == "Conv" and n.input[0] != self.name == n.input[1] for n in self.readers
        )

    @property
    def matrix(self) -> Array:
        """With a column for each output."""
        return self.array.T if self.axis == 0 else self.array

    def _is_right_factor(self, node: Node) -> bool:
        is_plain = op_of(node) == "Gemm" and not attribute(node, "transA")
        is_second = list(node.input).count(self.name) == 1 and node.input[1:2] == [self.name]
        return (
            (op_of(node) == "MatMul" or is_plain)
            and is_second
            and _axis(node, self.array) == self.axis
        )


def with_weights_folded(net: Net) -> Net:
    """A weight that is only read transposed is stored so."""
    net = net.copy()
    wiring = Wiring(net)
    counts = {name: len(wiring.readers[name]) for name in net.weights}

    def fold(node: Node, _: Writer) -> bool:
        if op_of(node) != "Transpose" or counts.get(node.input[0]) != 1:
            return False
        moved = net.weights[node.input[0]].transpose(attribute(node, "perm"))
        net.weights[node.output[0]] = np.ascontiguousarray(moved)
        return True

    rewrite(net, fold)
    net.drop_unused_weights()
    return net


def weights_of(wiring: Wiring) -> list[Weight]:
    found = []
    for name, array in wiring.net.weights.items():
        readers = tuple(wiring.readers[name])
        is_table = array.size >= _FEWEST_VALUES and sum(size > 1 for size in array.shape) >= 2
        if wiring.net.dtypes[name] is FLOAT32 and is_table and readers and np.isfinite(array).all():
            axes = (_axis(node, array) for node in readers if name in node.input[:3])
            axis = next((axis for axis in axes if axis is not None), None)
            if axis is None:
                axis = min(
                    (a for a, size in enumerate(array.shape) if size > 1),
                    key=lambda a: _peaks(array, a).mean(),
                )
            if array.size >= 4 * array.shape[axis]:
                found.append(Weight(name, array, axis, readers))
    return found


def _axis(node: Node, array: Array) -> int | None:
    """Along which each index serves outputs of its own."""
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


class Packer:
    """Rounds each weight once, however many nets it goes into.

    `activations` has, for the left factors, the peak of each channel.
    """

    def __init__(self, activations: Mapping[str, Array], weights: Collection[Weight]) -> None:
        self._stored: dict[str, tuple[Array, Array]] = {}
        self._factors: dict[str, tuple[Array, Array, Array]] = {}
        self._evening = _evening(
            activations, [w for w in weights if w.is_product and len(w.readers) == 1]
        )

    def store(self, net: Net, weights: Collection[Weight]) -> None:
        """The nodes still compute in float32. A table is widened only at the rows that are read."""
        start, tables, names = Writer(net), {}, {}
        for weight in weights:
            if weight.name not in self._stored:
                scale = np.maximum(_peaks(weight.array, weight.axis) / 127, _TINY)
                self._stored[weight.name] = np.rint(weight.array / scale).astype(np.int8), scale
            values, scale = self._stored[weight.name]
            packed = net.constant(f"{weight.name}_int8", values)
            if all(
                op_of(n) == "Gather" and _axis(n, values) == weight.axis for n in weight.readers
            ):
                tables[weight.name] = packed, net.constant(f"{weight.name}_scale", scale)
            else:
                zeros = net.constant(f"{weight.name}_zero_point", np.zeros(scale.size, np.int8))
                scales = net.constant(f"{weight.name}_scale", scale.ravel())
                names[weight.name] = start.add(
                    "DequantizeLinear", [packed, scales, zeros], axis=weight.axis
                )
                net.dtypes[names[weight.name]] = FLOAT32

        def read(node: Node, writer: Writer) -> bool:
            rename_inputs(node, names)
            if op_of(node) != "Gather" or node.input[0] not in tables:
                return False
            axis = attribute(node, "axis", 0)
            rows, scales = (
                writer.add("Gather", [t, node.input[1]], axis=axis) for t in tables[node.input[0]]
            )
            writer.add("Mul", [writer.cast(rows, FLOAT32), scales], node.output[0])
            writer.nodes[-1].name = node.name
            return True

        rewrite(net, read)
        set_nodes(net.graph, [*start.nodes, *net.graph.node])
        net.drop_unused_weights()

    def multiply(self, net: Net, weights: Collection[Weight]) -> None:
        """In the form that ONNX Runtime's `quantize_dynamic` writes, and that the runtime fuses."""
        owners = {node.name: weight for weight in weights for node in weight.readers}
        factors = {
            w.name: [
                net.constant(f"{w.name}_{part}", array)
                for part, array in zip(
                    ("uint8", "scale", "zero_point"), self._factor(w), strict=True
                )
            ]
            for w in weights
        }
        quantized: dict[tuple[Writer, str, bool], list[str]] = {}

        def left_factor(name: str, is_evened: bool, writer: Writer) -> list[str]:
            if (writer, name, is_evened) not in quantized:
                source = name
                if is_evened:
                    source = writer.add(
                        "Mul", [name, net.constant(f"{name}_evening", 1 / self._evening[name])]
                    )
                parts = [writer.add("DynamicQuantizeLinear", [source])]
                parts += [net.fresh(f"{name}_{part}") for part in ("scale", "zero_point")]
                writer.nodes[-1].output.extend(parts[1:])
                quantized[writer, name, is_evened] = parts
            return quantized[writer, name, is_evened]

        def product(node: Node, writer: Writer) -> bool:
            if (weight := owners.get(node.name)) is None:
                return False
            x, x_scale, x_zero = left_factor(node.input[0], self._is_evened(weight), writer)
            w, w_scale, w_zero = factors[weight.name]
            sums = writer.add("MatMulInteger", [x, w, x_zero, w_zero])
            writer.nodes[-1].name = node.name
            result = writer.add(
                "Mul", [writer.cast(sums, FLOAT32), writer.add("Mul", [x_scale, w_scale])]
            )
            result = _scaled(result, attribute(node, "alpha", 1), writer)
            if any(node.input[2:]):
                writer.add(
                    "Add", [result, _scaled(node.input[2], attribute(node, "beta", 1), writer)]
                )
            writer.nodes[-1].output[0] = node.output[0]
            return True

        rewrite(net, product)
        net.drop_unused_weights()

    def _is_evened(self, weight: Weight) -> bool:
        return len(weight.readers) == 1 and weight.readers[0].input[0] in self._evening

    def _factor(self, weight: Weight) -> tuple[Array, Array, Array]:
        if weight.name not in self._factors:
            matrix = weight.matrix
            if self._is_evened(weight):
                matrix = matrix * self._evening[weight.readers[0].input[0]][:, None]
            low, high = np.minimum(matrix.min(0), 0), np.maximum(matrix.max(0), 0)
            scale = np.maximum((high - low) / 255, _TINY)
            zero = np.rint(-low / scale)
            values = np.clip(np.rint(matrix / scale) + zero, 0, 255).astype(np.uint8, order="C")
            self._factors[weight.name] = values, scale, zero.astype(np.uint8)
        return self._factors[weight.name]


def _scaled(name: str, factor: float, writer: Writer) -> str:
    if factor == 1:
        return name
    return writer.add("Mul", [name, writer.net.constant("factor", np.array(factor, np.float32))])


def _evening(activations: Mapping[str, Array], weights: Collection[Weight]) -> dict[str, Array]:
    """A few channels are often far larger than the rest, and would take all of the 256 steps.

    Each channel is divided by a factor and its weights multiplied by it, which leaves the product
    as it was and shares the difficulty between the two sides (the idea of SmoothQuant).
    """
    rows: dict[str, Array] = {}
    for weight in weights:
        if (name := weight.readers[0].input[0]) in activations:
            rows[name] = np.maximum(rows.get(name, 0), np.abs(weight.matrix).max(1))
    factors = {}
    for name, peaks in rows.items():
        seen = activations[name]
        if np.isfinite(seen).all() and seen.any() and peaks.any():
            # A channel that was quiet on the samples may not always be.
            seen, peaks = (np.maximum(x, np.median(x[x > 0]) / 2) for x in (seen, peaks))
            ratio = np.sqrt(seen / peaks)
            factors[name] = (ratio / np.median(ratio)).astype(np.float32)
    return factors
