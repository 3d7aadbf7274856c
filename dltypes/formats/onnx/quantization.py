"""The scales and zero points of an ONNX graph's tensors, which only its nodes state."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.core.spec import Quantization, TensorSpec
from dltypes.errors import SpecError
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx.tensor import dims_of, dtype_of, read_values, unpacked
from dltypes.formats.protobuf import Message

# In all, which keeps `inspect` fast. A node that has fewer counts for `_LEAST_SCALES`.
MAX_SCALES, _LEAST_SCALES = 1 << 22, 100


class _Slot(NamedTuple):
    """Which input is quantized, or None for the output. The zero point follows the scale."""

    tensor: int | None
    scale: int
    axis: int = 1


_UNARY = _Slot(0, 1), _Slot(None, 3)
_BINARY = _Slot(0, 1), _Slot(3, 4), _Slot(None, 6)
_SLOTS = {
    "QuantizeLinear": (_Slot(None, 1),),
    "DequantizeLinear": (_Slot(0, 1),),
    "QLinearConv": (_Slot(0, 1), _Slot(3, 4, 0), _Slot(None, 6)),
    "QLinearMatMul": (_Slot(0, 1, -2), _Slot(3, 4, -1), _Slot(None, 6, -2)),
    # ONNX Runtime's own.
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _BINARY),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), _UNARY),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _UNARY),
}
# These move the elements of their first input and change none.
_MOVES = frozenset("Identity Reshape Transpose Flatten Squeeze Unsqueeze Gather".split())
OPS = frozenset({*_SLOTS, *_MOVES, "Constant"})


class Scales:
    """`nodes` has those of the main graph whose op is in OPS, each with its op."""

    def __init__(
        self, nodes: list[tuple[str, Message]], weights: Mapping[str, Message], folder: Path | None
    ) -> None:
        self._weights, self._folder = weights, folder
        self._constants: dict[str, Message] = {}
        # By the tensor that a value was first made as: the name there, the node and its slot.
        self._uses: dict[str, list[tuple[str, Message, _Slot]]] = {}
        self._read: dict[str, tuple[Any, ...] | None] = {}
        self._left = MAX_SCALES
        self._roots: dict[str, tuple[str, bool]] = {}
        if any(op in _SLOTS for op, _ in nodes):
            self._index(nodes)

    def _index(self, nodes: Iterable[tuple[str, Message]]) -> None:
        for op, node in nodes:
            inputs, made = node.texts(proto.NODE_INPUT), [*node.texts(proto.NODE_OUTPUT), ""][0]
            if op == "Constant":
                self._constants[made] = node
            elif op in _MOVES and inputs:
                root, is_same = self._root(inputs[0])
                self._roots[made] = root, is_same and op == "Identity"
            for slot in _SLOTS.get(op, ()):
                if slot.scale < len(inputs):
                    name = made if slot.tensor is None else inputs[slot.tensor]
                    self._uses.setdefault(self._root(name)[0], []).append((name, node, slot))

    def _root(self, name: str) -> tuple[str, bool]:
        """The tensor whose elements it has, and whether they are still in the same places."""
        return self._roots.get(name, (name, True))

    def attached(self, name: str, spec: TensorSpec) -> TensorSpec:
        """With its quantization, if that is constant and all the nodes that touch it agree."""
        root, is_same = self._root(name)
        if root not in self._uses or spec.sequence:
            return spec
        found = set(self._stated(root, is_same, spec))
        return replace(spec, quantization=found.pop()) if len(found) == 1 else spec

    def _stated(self, root: str, is_same: bool, spec: TensorSpec) -> Iterator[Quantization | None]:
        for name, node, slot in self._uses[root]:
            if self._left <= 0:
                yield None
                return
            found = self._of_node(node, slot, spec)
            moved = not (is_same and self._root(name)[1])
            yield None if found and found.axis is not None and moved else found

    def _of_node(self, node: Message, slot: _Slot, spec: TensorSpec) -> Quantization | None:
        settings = {
            attribute.text(proto.ATTRIBUTE_NAME): attribute.integer(proto.ATTRIBUTE_INTEGER)
            for attribute in node.messages(proto.NODE_ATTRIBUTE)
        }
        scale_name, zero_name = [*node.texts(proto.NODE_INPUT), ""][slot.scale : slot.scale + 2]
        scale, zeros = self._values(scale_name), self._values(zero_name) if zero_name else (0,)
        self._left -= max(len(scale or ()), len(zeros or ()), _LEAST_SCALES)
        is_blocked = settings.get("block_size")
        if not scale or not zeros or is_blocked or not all(type(zero) is int for zero in zeros):
            return None
        if spec.dtype and spec.dtype.kind == "floating" and any(zeros):
            return None
        axis = None
        if (count := max(len(scale), len(zeros))) > 1:
            axis = settings.get("axis", slot.axis)
            if spec.rank is not None and spec.shape is not None:
                if not -spec.rank <= axis < spec.rank:
                    return None
                axis %= spec.rank
                if isinstance(spec.shape[axis], int) and spec.shape[axis] != count:
                    return None
        try:
            return Quantization(scale, zeros, axis)
        except SpecError:  # ONNX allows a scale of 0 or below, and a spec does not.
            return None

    def _values(self, name: str) -> tuple[Any, ...] | None:
        root, is_same = self._root(name)
        name = root if is_same else name
        if name not in self._read:
            self._read[name] = self._read_values(name)
        return self._read[name]

    def _read_values(self, name: str) -> tuple[Any, ...] | None:
        stored = self._weights.get(name)
        if name in self._constants:
            (value, *_) = (*self._constants[name].messages(proto.NODE_ATTRIBUTE), Message(b""))
            if value.text(proto.ATTRIBUTE_NAME) == "value_float":
                return unpacked(value.data(proto.ATTRIBUTE_FLOAT), "f")
            stored = value.message(proto.ATTRIBUTE_TENSOR)
        if stored is None or not (dtype := dtype_of(stored)) or not dtype.bits:
            return None
        dims = dims_of(stored)
        if len(dims) > 1 or math.prod(dims) > self._left:
            return None
        return read_values(stored, dtype, math.prod(dims), self._folder)
