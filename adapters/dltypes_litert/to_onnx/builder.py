"""Make the ONNX nodes of one TFLite op after another, and note where each comes from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.spec import Quantization
from dltypes.ir.builder import Builder, unused_name
from dltypes.ir.dtypes import FLOAT32, data_type
from dltypes.protocols import Array
from dltypes.protocols.proofs import Origin
from dltypes_litert.to_onnx.weights import Weight

INT64 = DTYPES["int64"]
# The opset from which DequantizeLinear takes each dtype.
QUANTIZED = {
    **{DTYPES[name]: 13 for name in ("int8", "uint8")},
    **{DTYPES[name]: 21 for name in ("int16", "uint16", "int4", "uint4", "int2")},
}
_BLOCKED = 21


def ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


class GraphBuilder(Builder):
    """`opset` rises as ops need a later one. All of them mean the same from 18 to 21."""

    def __init__(self, graph: ir.Graph, taken: set[str]) -> None:
        super().__init__(graph, taken)
        self.opset = 18
        self.origin = Origin("", "")
        self.origins: dict[str, Origin] = {}
        self._node_names: set[str] = set()
        self._constants: dict[Hashable, ir.Value] = {}
        self._is_in_subgraph = False

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[ir.Graph]:
        outer, self._is_in_subgraph = self._is_in_subgraph, graph is not self.graph
        try:
            with super().inside(graph):
                yield graph
        finally:
            self._is_in_subgraph = outer

    def use_opset(self, opset: int) -> None:
        self.opset = max(self.opset, opset)

    def node_name(self, op: str, output: ir.Value) -> str:
        name = unused_name(f"{self._stem}/{op}", self._node_names, start=len(self._node_names))
        self.origins[name] = self.origin
        return name

    def result(self, op: str, inputs: Sequence[ir.Value | None] = ()) -> ir.Value:
        return self.value(f"{self._stem}/{op}_output")

    def value(self, stem: str) -> ir.Value:
        return ir.Value(name=unused_name(stem or "tensor", self.taken, start=len(self.taken)))

    def literal(self, elements: Array | float) -> ir.Value:
        array = np.asarray(elements, np.float32 if type(elements) is float else None)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.constant(array)
        return self._constants[key]

    def several(
        self, op: str, count: int, *operands: ir.Value | Array | None, **attributes: object
    ) -> list[ir.Value]:
        outputs = [self.result(op) for _ in range(count)]
        return [*self.add(op, [*map(self.input, operands)], outputs, attributes)]

    def cast(self, x: ir.Value | Array, dtype: DType) -> ir.Value:
        return self("Cast", x, to=int(data_type(dtype)))

    def dims(self, x: ir.Value, start: int, end: int | None) -> ir.Value:
        return self("Shape", x, start=start, end=end)

    def dim(self, x: ir.Value, axis: int) -> ir.Value:
        """As a list of one."""
        return self.dims(x, axis, axis + 1 or None)

    def joined(self, *parts: ir.Value | Array | int) -> ir.Value:
        return self("Concat", *(ints(p) if isinstance(p, int) else p for p in parts), axis=0)

    def scalar(self, x: ir.Value | Array) -> ir.Value:
        return self("Reshape", x, ints(), allowzero=1)

    def require(self, amounts: ir.Value, reason: str) -> None:
        """Tell the proof that none of a list is negative. A converted model has no such node."""
        origin, self.origin = self.origin, self.origin._replace(reason=reason)
        self("ConstantOfShape", amounts)
        self.origin = origin

    def require_equal(self, a: ir.Value | Array, b: ir.Value | Array, reason: str) -> None:
        self.require(self.joined(self("Sub", a, b), self("Sub", b, a)), reason)

    def stored(self, weight: Weight) -> ir.Value:
        if weight.key not in self._constants:
            value = self._constants[weight.key] = self.value(weight.name)
            value.const_value = ir.LazyTensor(
                lambda: ir.Tensor(np.asarray(weight.values(), order="C"), name=value.name),
                data_type(weight.dtype),
                ir.Shape(weight.shape),
                name=value.name,
            )
            self.graph.register_initializer(value)
        return self._constants[weight.key]

    def real(self, weight: Weight) -> ir.Value:
        """In float32. It stays as small as it is stored, where DequantizeLinear can say how."""
        scales, shape = weight.scales, weight.shape
        if scales is None:
            stored = self.stored(weight)
            return stored if weight.dtype is FLOAT32 else self.cast(stored, FLOAT32)
        varying = [axis for axis, count in enumerate(scales.shape) if count > 1]
        blocked = [axis for axis, count in enumerate(scales.shape) if count != shape[axis]]
        in_blocks = bool(weight.block) and len(blocked) == 1
        is_bias = weight.dtype.name == "int32" and weight.zeros is None
        is_plain = not weight.block and len(varying) < 2
        has_form = (weight.dtype in QUANTIZED or is_bias) and (in_blocks or is_plain)
        # ONNX Runtime fails to fuse a subgraph's DequantizeLinear of an outer weight.
        if not has_form or self._is_in_subgraph:
            return self.stored(weight.dequantized())
        self.use_opset(_BLOCKED if in_blocks else QUANTIZED.get(weight.dtype, 0))
        axis = next(iter(blocked if in_blocks else varying), None)
        form = scales.shape if in_blocks else [shape[each] for each in varying]
        zeros = np.zeros_like(scales) if weight.zeros is None else weight.zeros
        return self(
            "DequantizeLinear",
            self.stored(weight),
            scales.reshape(form).copy(),
            None if in_blocks and weight.zeros is None else _as(zeros.reshape(form), weight.dtype),
            axis=axis,
            block_size=weight.block if in_blocks else None,
        )

    def rescaled(
        self, op: str, x: ir.Value, dtype: DType, scheme: Quantization, axis: int | None
    ) -> ir.Value:
        """`op` is QuantizeLinear or DequantizeLinear, and `dtype` that of the integers."""
        self.use_opset(QUANTIZED.get(dtype, 0))
        scales = np.array(scheme.scale, np.float32).reshape(() if axis is None else -1)
        zeros = np.broadcast_to(scheme.zero_point or (0,), scales.size).reshape(scales.shape)
        return self(op, x, scales, _as(zeros, dtype), axis=axis)

    @property
    def _stem(self) -> str:
        """A fused op has the names of all its parts."""
        return self.origin.name.partition(";")[0]


def _as(array: Array, dtype: DType) -> Array:
    return array.astype(dtype.to("numpy"), order="C")
