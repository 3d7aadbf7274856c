"""A value of the program, and elementwise ONNX ops on it.

Every shape is known as expressions in the inputs' sizes. A broadcast or a known value becomes a
node only when an op needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from dltypes.protocols import Array
from dltypes.symbolic.dim import Dim
from dltypes_stablehlo.builder import SMALL, Builder
from dltypes_stablehlo.folding import COMPARISONS, fold, packed
from dltypes_stablehlo.refusals import Unsupported, for_type

DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[Dim, ...]
Operand: TypeAlias = "Tensor | float"

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_PREDICATES = {*COMPARISONS, "IsNaN", "IsInf"}
# Besides int32 and int64, the types of whole numbers for which ONNX Runtime has each op.
_KERNELS = {
    op: set(dtypes.split())
    for ops, dtypes in {
        "Neg": "int8 int16",
        "Min Max": "int8 uint8 uint32 uint64",
        "Where": "uint8",
        "Pad": "bool int8 uint8 uint32 uint64",
        "MatMul CumSum ReduceSum ReduceMax ReduceMin ArgMax ArgMin TopK": "",
    }.items()
    for op in ops.split()
}


def _operator(op: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, other: apply(op, x, other)


def _bitwise(op: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, other: apply(op if x.dtype == BOOL else f"Bitwise{op}", x, other)


@dataclass(frozen=True, eq=False)
class Tensor:
    """It is `computed`, or `known`, or a broadcast of `base`, or complex with two `parts`."""

    builder: Builder
    dtype: DType
    shape: Shape
    computed: ir.Value | None = None
    known: Array | None = None
    base: Tensor | None = None
    parts: tuple[Tensor, Tensor] | None = None
    # What a rule notes for a later one: a name and its details.
    origin: tuple[Any, ...] = ("",)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def compact(self) -> Tensor:
        return self.base or self

    @property
    def items(self) -> Array | None:
        """Return the elements, if they are known and few."""
        known = self.compact.known
        sizes = [dim for dim in self.shape if isinstance(dim, int)]
        if known is None or len(sizes) < self.rank or np.prod(sizes, dtype=float) > SMALL:
            return None
        return np.broadcast_to(known, sizes) if self.base else known

    @property
    def uniform(self) -> Any:
        """Return the one value of every element, if it is known."""
        known = self.compact.known
        return known.item() if known is not None and known.size == 1 else None

    @property
    def value(self) -> ir.Value:
        builder = self.builder
        if self.computed is not None:
            return self.computed
        if self.parts is not None:
            raise Unsupported("complex numbers in a loop or a branch", for_type("complex").hint)
        if self.base is not None:
            if self.items is not None and not self.is_float:
                return constant(builder, self.items, self.dtype).value
            return emit("Expand", [self.base], self.shape, builder.sizes(self.shape)).value
        assert self.known is not None
        if self.known.dtype != object:
            return builder.constant(self.known)
        value = builder.sizes(self.known.flat) if self.rank else builder.size(self.known.item())
        if self.rank > 1:
            value = builder.node("Reshape", value, builder.sizes(self.shape))
        return cast(Tensor(builder, INT64, self.shape, value), self.dtype).value

    def like(self, other: Operand) -> Tensor:
        if isinstance(other, Tensor):
            return other
        return constant(self.builder, np.array(other).astype(self.dtype))

    def noting(self, *origin: Any) -> Tensor:
        return replace(self, origin=origin)

    __add__, __sub__ = _operator("Add"), _operator("Sub")
    __mul__, __truediv__ = _operator("Mul"), _operator("Div")
    __lt__, __le__, equals = _operator("Less"), _operator("LessOrEqual"), _operator("Equal")
    __and__, __or__, __xor__ = _bitwise("And"), _bitwise("Or"), _bitwise("Xor")

    def __neg__(self) -> Tensor:
        return apply("Neg", self)

    def __abs__(self) -> Tensor:
        return apply("Abs", self)

    def __gt__(self, other: Operand) -> Tensor:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Tensor:
        return self.like(other) <= self

    def __invert__(self) -> Tensor:
        return apply("Not" if self.dtype == BOOL else "BitwiseNot", self)


def constant(builder: Builder, array: Array, dtype: DType | None = None) -> Tensor:
    """`dtype` goes with an array that may hold expressions."""
    if dtype is not None and array.dtype == object:
        array = packed(array.ravel().tolist(), dtype).reshape(array.shape)
    return Tensor(builder, array.dtype if dtype is None else dtype, array.shape, known=array)


def scalar(builder: Builder, dim: Dim, dtype: DType = INT64) -> Tensor:
    return constant(builder, np.array(dim, object), dtype)


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast as NumPy does, from the last axis."""
    if x.shape == tuple(shape):
        return x
    return Tensor(x.builder, x.dtype, tuple(shape), base=x.compact)


def common_shape(*tensors: Tensor) -> Shape:
    columns = zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)
    return tuple(next((dim for dim in dims if dim != 1), 1) for dims in columns)[::-1]


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Apply ONNX's Cast, which wraps integers, and leaves open what a float out of range gives."""
    if x.dtype == dtype:
        return x
    if x.base is not None:
        return broadcast(cast(x.base, dtype), x.shape)
    if (items := x.items) is not None and items.dtype != object:
        with np.errstate(all="ignore"):
            return constant(x.builder, items.astype(dtype))
    if items is not None and dtype in (INT32, INT64):
        return constant(x.builder, items, dtype)
    source = x if items is None else cast(x, INT64)
    value = x.builder.node("Cast", source.value, to=int(ir.DataType.from_numpy(dtype)))
    return Tensor(x.builder, dtype, x.shape, value)


def carrier(op: str, dtype: DType) -> DType:
    """Return the type to compute an op in. uint64 loses its order in it, but not its bits."""
    if dtype.name == "bfloat16":
        return FLOAT32
    if dtype.kind == "f" or op not in _KERNELS or dtype.name in _KERNELS[op]:
        return dtype
    return INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64


def emit(
    op: str, data: Sequence[Tensor], shape: Sequence[Dim], *more: ir.Value, **attributes: Any
) -> Tensor:
    """Emit a node that takes `data`, which is of one type, and then `more`, and gives that type."""
    builder, dtype = data[0].builder, data[0].dtype
    wide = carrier(op, dtype)
    value = builder.node(op, *(cast(x, wide).value for x in data), *more, **attributes)
    return cast(Tensor(builder, wide, tuple(shape), value), dtype)


def apply(op: str, first: Tensor, *others: Operand, **attributes: Any) -> Tensor:
    """Apply an elementwise op, with broadcasting."""
    operands = [first, *map(first.like, others)]
    if others and _is_neutral(op, operands[1]):
        return broadcast(first, common_shape(*operands))
    if len(others) == 1 and op not in ("Sub", "Div") and _is_neutral(op, first):
        return broadcast(operands[1], common_shape(*operands))
    return _elementwise(op, operands, BOOL if op in _PREDICATES else first.dtype, attributes)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    model = a if isinstance(a, Tensor) else b
    assert isinstance(model, Tensor)
    operands = [condition, model.like(a), model.like(b)]
    if condition.uniform is not None:
        return broadcast(operands[1 if condition.uniform else 2], common_shape(*operands))
    return _elementwise("Where", operands, model.dtype, {})


def is_nan(x: Tensor) -> Tensor:
    return apply("IsNaN", x)


def _is_neutral(op: str, x: Tensor) -> bool:
    if x.is_float:  # Adding 0 changes -0.
        neutral = {"Mul": 1, "Div": 1, "Max": -np.inf, "Min": np.inf}
    else:
        neutral = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0, "And": 1, "Or": 0}
    return op in neutral and x.uniform == neutral[op]


def _elementwise(
    op: str, operands: Sequence[Tensor], dtype: DType, attributes: dict[str, Any]
) -> Tensor:
    builder, parts = operands[0].builder, [x.compact for x in operands]
    arrays = [items for x in parts if (items := x.items) is not None]
    if len(arrays) == len(parts) and (folded := fold(builder, op, arrays, dtype)) is not None:
        return broadcast(constant(builder, folded, dtype), common_shape(*operands))
    wide, skipped = carrier(op, parts[-1].dtype), int(op == "Where")
    inputs = (x.value if i < skipped else cast(x, wide).value for i, x in enumerate(parts))
    value = builder.node(op, *inputs, **attributes)
    result = Tensor(builder, BOOL if op in _PREDICATES else wide, common_shape(*parts), value)
    return broadcast(cast(result, dtype), common_shape(*operands))
