"""What a rule works with: one TFLite op, whose operands it gets as real numbers.

A quantized tensor is held as its integers, with a DequantizeLinear for each reader. The result of a
convolution is held channels-first too, so a run of ops that take either layout has no Transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.spec import Quantization
from dltypes.formats.tflite.model import Model, Operator, Subgraph
from dltypes.formats.tflite.tensor import Tensor
from dltypes.ir.dtypes import FLOAT32
from dltypes.ir.untranslatable import Refusal
from dltypes.protocols import Array
from dltypes_litert.to_onnx.builder import INT64, QUANTIZED, GraphBuilder
from dltypes_litert.to_onnx.weights import Unsupported, Weight, weight_of

Rule: TypeAlias = "Callable[[Op], ir.Value | Sequence[ir.Value] | None]"
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
_RANGES = {1: (0, None), 2: (-1, 1), 3: (0, 6)}
_TANH = 4
_PRODUCTS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def rule(ops: str) -> Callable[[R], R]:
    """The rule returns its results as real numbers, or None if it has stored them itself."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def scheme_of(tensor: Tensor) -> Quantization | None:
    """Older converters also give a scale to sizes and indices, where it means nothing."""
    return tensor.spec.quantization if tensor.dtype in QUANTIZED else None


def real_dtype(tensor: Tensor) -> DType:
    """What its real numbers, or the parts of its complex ones, are computed in."""
    if scheme_of(tensor) or tensor.blocks:
        return FLOAT32
    return tensor.dtype.element or tensor.dtype


@dataclass
class Activation:
    """A tensor in its stored dtype. A complex one has its two parts along a last axis."""

    value: ir.Value
    first: ir.Value | None = None
    was_made_first: bool = False


@dataclass
class Shared:
    """What all the subgraphs of one translation share."""

    model: Model
    new: GraphBuilder
    # Translates a subgraph into the nodes that are pending.
    inline: Callable[[Scope, Subgraph, Sequence[ir.Value]], list[ir.Value]]
    refusals: list[Refusal] = field(default_factory=list)
    # The ops whose state is meant to last from call to call, and those that only happen to keep it.
    stateful: list[str] = field(default_factory=list)
    recurrent: list[str] = field(default_factory=list)
    variables: dict[object, ir.Value] = field(default_factory=dict)
    count: int = 0


@dataclass
class Scope:
    """One run of a subgraph. `depth` counts the calls above it."""

    shared: Shared
    graph: Subgraph
    depth: int = 0
    is_conditional: bool = False
    held: dict[Tensor, Activation | Weight] = field(default_factory=dict)
    handles: dict[Tensor, object] = field(default_factory=dict)

    def get(self, tensor: Tensor) -> Activation | Weight:
        if tensor not in self.held:
            self.held[tensor] = self._initial(tensor)
        return self.held[tensor]

    def stored(self, tensor: Tensor) -> ir.Value:
        found, new = self.get(tensor), self.shared.new
        if isinstance(found, Activation):
            return found.value
        # The result of a DEQUANTIZE is held as the weight that it reads.
        return new.real(found) if tensor.dtype is FLOAT32 else new.stored(found)

    def _initial(self, tensor: Tensor) -> Activation | Weight:
        if tensor.is_constant:
            return weight_of(tensor, self.graph)
        if not tensor.is_variable and all(tensor.sizes):
            raise Unsupported(f"nothing before it gives `{tensor.name}`")
        # A state starts at 0, and an empty constant has no buffer.
        zero = (scheme.zero_point or (0,))[0] if (scheme := scheme_of(tensor)) else 0
        fill = ir.tensor(np.array([zero]).astype(tensor.dtype.to("numpy")))
        shape = np.array(tensor.sizes, np.int64)
        return Activation(self.shared.new("ConstantOfShape", shape, value=fill))


class Op:
    def __init__(self, scope: Scope, stored: Operator, part: int | None = None) -> None:
        """With a `part`, it sees only the real or the imaginary one of a complex operand."""
        self.scope, self.stored, self.new, self._part = scope, stored, scope.shared.new, part
        self.op = stored.op
        # Whether its operands and its results are channels-first.
        self.is_first = False

    def __getitem__(self, option: str) -> Any:
        return self.stored.options[option]

    @property
    def count(self) -> int:
        return len(self.stored.inputs)

    @property
    def dtype(self) -> DType:
        return real_dtype(self.stored.outputs[0])

    def has(self, index: int) -> bool:
        return index < self.count and self.stored.inputs[index] is not None

    def tensor(self, index: int = 0) -> Tensor:
        if index >= self.count or (tensor := self.stored.inputs[index]) is None:
            raise Unsupported(f"it lacks its input {index}")
        return tensor

    def rank(self, index: int = 0) -> int:
        if (rank := self.tensor(index).spec.rank) is None:
            raise Unsupported(f"the rank of `{self.tensor(index).name}` is not known")
        return rank

    def channels_first(self, rank: int = 4) -> None:
        self.is_first, self._rank = True, rank

    def follow_layout(self, *indices: int) -> None:
        """For an op that takes either layout: use the one that these operands were made in."""
        found = [(self.tensor(i), self.scope.get(self.tensor(i))) for i in indices]
        live = [(x, held) for x, held in found if isinstance(held, Activation)]
        is_uniform = all(x.spec.rank == 4 for x, _ in live)
        is_uniform &= all((x.spec.rank or 0) <= 4 for x, _ in found)
        if is_uniform and any(held.was_made_first for _, held in live):
            self.channels_first()

    def axis(self, axis: int) -> int:
        """Where an axis of the TFLite tensor is in the layout that the rule sees."""
        return to_first(self._rank).index(range(self._rank)[axis]) if self.is_first else axis

    def x(self, index: int = 0) -> ir.Value:
        tensor, new = self.tensor(index), self.new
        held = self.scope.get(tensor)
        if isinstance(held, Weight):
            is_moved = self.is_first and bool(held.shape)
            return self.transposed(index, to_first(self._rank) if is_moved else None)
        if self.is_first and held.first is None:
            held.first = new("Transpose", held.value, perm=to_first(self._rank))
        x = held.first if self.is_first and held.first else held.value
        if self._part is not None and tensor.dtype.kind == "complex":
            return new("Gather", x, self._part, axis=-1)
        return self._rescaled("DequantizeLinear", x, tensor)

    def reshaped(self, index: int, shape: ir.Value | Array) -> ir.Value:
        """Its integers are reshaped, so that a runtime can fuse the rest."""
        tensor = self.tensor(index)
        if isinstance(held := self.scope.get(tensor), Weight):
            return self.new("Reshape", self.x(index), shape)
        return self._rescaled("DequantizeLinear", self.new("Reshape", held.value, shape), tensor)

    def transposed(self, index: int, order: Sequence[int] | None = None) -> ir.Value:
        """An operand that is no image, such as a kernel. A constant is stored in that order."""
        tensor, new = self.tensor(index), self.new
        if isinstance(held := self.scope.get(tensor), Activation):
            x = Op(self.scope, self.stored).x(index)
            return x if order is None else new("Transpose", x, perm=order)
        held = held if order is None else held.transposed(order)
        if real_dtype(tensor) is not FLOAT32:
            return new.stored(held)
        is_product = self.op in _PRODUCTS
        is_integer_op = any(scheme_of(x) for x in self.stored.outputs)
        return new.real(held.unsigned() if is_integer_op and is_product else held)

    def bias(self, index: int) -> ir.Value | None:
        """A quantized op's bias has 32 or 64 bits."""
        if not self.has(index) or not all(self.tensor(index).sizes):
            return None
        tensor = self.tensor(index)
        if tensor.dtype.kind != "integer" or self.dtype is not FLOAT32:
            return self.transposed(index)
        if isinstance(held := self.scope.get(tensor), Weight):
            return self.new.real(held)
        scales = (tensor.spec.quantization and tensor.spec.quantization.scale) or (1,)
        return self.new("Mul", self.new.cast(held.value, FLOAT32), np.array(scales, np.float32))

    def biased(self, x: ir.Value, index: int) -> ir.Value:
        return x if (bias := self.bias(index)) is None else self.new("Add", x, bias)

    def array(self, index: int) -> Array | None:
        """The values of a constant."""
        tensor = self.tensor(index)
        if isinstance(held := self.scope.get(tensor), Weight):
            return (held.dequantized() if real_dtype(tensor) is FLOAT32 else held).values()
        is_empty = not tensor.is_variable and tensor.spec.sizes == (0,)
        return np.zeros(0, tensor.dtype.to("numpy")) if is_empty else None

    def integers(self, index: int, what: str) -> list[int]:
        if (array := self.array(index)) is None:
            raise Unsupported(f"it has no fixed {what}")
        return [int(number) for number in array.ravel()]

    def longs(self, index: int) -> ir.Value:
        """Sizes or indices, which ONNX takes in 64 bits."""
        if (array := self.array(index)) is not None:
            return self.new.literal(array.astype(np.int64))
        x = self.scope.stored(self.tensor(index))
        return x if self.tensor(index).dtype is INT64 else self.new.cast(x, INT64)

    def number(self, value: object, dtype: DType | None = None) -> Array:
        return np.array(value, (dtype or self.dtype).to("numpy"))

    def as_result(self, longs: ir.Value, index: int = 0) -> ir.Value:
        dtype = self.stored.outputs[index].dtype
        return longs if dtype is INT64 else self.new.cast(longs, dtype)

    def clipped(self, x: ir.Value, low: float, high: float | None) -> ir.Value:
        if high is None and self.dtype is not DTYPES["int64"]:
            return self.new("Relu", x)
        return self.new("Clip", x, *(self.number(n) for n in (low, high) if n is not None))

    def activated(self, x: ir.Value) -> ir.Value:
        """With the op's fused activation."""
        if (code := self["activation"]) in _RANGES:
            return self.clipped(x, *_RANGES[code])
        if code not in (0, _TANH):
            raise Unsupported(f"it has the fused activation {code}")
        return self.new("Tanh", x) if code else x

    def hold(self, tensor: Tensor, real: ir.Value, shape: ir.Value | None = None) -> None:
        """Store a result, in the tensor's own dtype and layout."""
        value = self._rescaled("QuantizeLinear", real, tensor)
        held = Activation(self.new("Reshape", value, shape, allowzero=1) if shape else value)
        if self.is_first:
            held = Activation(self.new("Transpose", value, perm=to_last(self._rank)), value, True)
        self.scope.held[tensor] = held

    def _rescaled(self, op: str, x: ir.Value, tensor: Tensor) -> ir.Value:
        if (scheme := scheme_of(tensor)) is None:
            return x
        axis = None if scheme.axis is None else self.axis(scheme.axis)
        return self.new.rescaled(op, x, tensor.dtype, scheme, axis)
