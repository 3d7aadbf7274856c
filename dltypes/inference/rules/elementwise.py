"""Ops that work element by element, and those that keep their input's shape."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dltypes.core.dtype import DTYPES, DType
from dltypes.inference import arithmetic
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.values import Opaque, Shape, Value, size_of, small_count, spread
from dltypes.symbolic.constraint import Comparison, Junction, any_of, at_least, equal


@rule(
    """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish RegexFullMatch Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Swish Tan Tanh"""
)
def unary(node: Node, x: Value) -> Result:
    return x.shape


@rule("Identity")
def identity(node: Node, x: Value) -> Result:
    return x


@rule("MeanVarianceNormalization")
def standardize(node: Node, x: Value) -> Result:
    if x.dims is not None and node.opset >= 9:
        axes = [axis for axis in node.get("axes", (0, 2, 3)) if -x.rank <= axis < x.rank]
        node.expect(axes, "it has none of the axes to normalise")
    return Value(x.dtype, x.dims)


@rule("ThresholdedRelu LogCumSumExp")
def same_as_first(node: Node, x: Value, *others: Value | None) -> Result:
    return Value(x.dtype, x.dims)


@rule("CumSum CumProd")
def cumulative(node: Node, x: Value, axis: Value) -> Result:
    if isinstance(along := node.scalar(axis), int):
        node.axis(along, x.rank)
    return x.shape


@rule("Softmax LogSoftmax Hardmax LpNormalization")
def along_an_axis(node: Node, x: Value) -> Result:
    node.axis(node.get("axis", -1), x.rank)
    return x.shape


@rule("Dropout")
def dropout(node: Node, x: Value, *settings: Value | None) -> list[Result]:
    return [x.shape, x.shape]


@rule("PRelu")
def prelu(node: Node, x: Value, slope: Value) -> Result:
    return node.broadcast(x.shape, slope.shape)


@rule("BitShift BitwiseAnd BitwiseOr BitwiseXor Mean StringConcat Sum")
def broadcasting(node: Node, *inputs: Value) -> Result:
    return node.broadcast(*(x.shape for x in inputs))


@rule(
    """Abs Add And Ceil Div Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg
    Not Or Pow Reciprocal Relu Round Sqrt Sub Xor"""
)
def computing(node: Node, *inputs: Value) -> Result:
    """These also compute sizes."""
    first, shape = inputs[0], node.broadcast(*(x.shape for x in inputs))
    if first.dtype and small_count(shape) and any(x.items for x in inputs):
        columns = [spread(x, shape) or [None] * (small_count(shape) or 0) for x in inputs]
        found = (
            arithmetic.compute(node, node.op, at, first.dtype) for at in zip(*columns, strict=True)
        )
        return _with_items(node, None, shape, found)
    return _shifted(node, shape, *inputs) if node.op in ("Add", "Sub", "Mul") else shape


def _with_items(node: Node, dtype: DType | None, shape: Shape, items: Iterable[Any]) -> Value:
    from_data = any(x and x.from_data for x in node.inputs)
    return Value(dtype, shape, tuple(Opaque(from_data) if item is None else item for item in items))


def _shifted(node: Node, shape: Shape, a: Value, b: Value) -> Result:
    """Positions that are offset or scaled are still known."""
    if node.op != "Sub" and small_count(a.dims) == 1:
        a, b = b, a
    # Where the two vary along different axes, every pair of their elements occurs.
    axes = zip(reversed(a.shape), reversed(b.shape), strict=False)
    if not (a.is_index and all(1 in dims for dims in axes)):
        return shape
    if not (left := a.bounds()) or not (right := b.bounds()):
        return shape
    if node.op == "Mul":
        is_positive = right[0] == right[1] and node.facts.holds(at_least(right[0], 0))
        extremes = left[0] * right[0], left[1] * right[0]
        return Value(None, shape, extremes=extremes if is_positive else None)
    low, high = (-right[1], -right[0]) if node.op == "Sub" else right
    ramp = (a.ramp[0] + low, a.ramp[1]) if a.ramp and small_count(b.dims) == 1 else None
    return Value(None, shape, ramp=ramp, extremes=(left[0] + low, left[1] + high))


@rule("Clip")
def clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Result:
    if x.items is None or x.dtype is None or node.opset < 11:
        return x.shape
    items: list[Any] = list(x.items)
    for op, limit in (("Max", low), ("Min", high)):
        if limit:
            pairs = ((item, node.scalar(limit)) for item in items)
            items = [arithmetic.compute(node, op, pair, x.dtype) for pair in pairs]
    return _with_items(node, None, x.shape, items)


@rule("Where")
def where(node: Node, condition: Value, a: Value, b: Value) -> Result:
    shape = node.broadcast(condition.shape, a.shape, b.shape)
    if not (small_count(shape) and condition.items and a.movable() and b.movable()):
        return shape

    def pick(test: Any, x: Any, y: Any) -> Any:
        if x == y:
            return x
        answer = node.facts.decide(test) if isinstance(test, Comparison | Junction) else None
        return None if answer is None else x if answer else y

    columns = (spread(value, shape) or () for value in (condition, a, b))
    return _with_items(node, None, shape, map(pick, *columns))


@rule("Cast CastLike")
def cast(node: Node, x: Value, like: Value | None = None) -> Result:
    dtype = like.dtype if like else node.dtype("to")
    if node.get("saturate") == 0 and dtype and not dtype.name.startswith("float8"):
        node.unsupported("take `saturate=0` in a cast to a dtype other than float8", "remove it")
    if dtype is None or x.dims is None:
        return Value(dtype, x.dims, from_data=x.from_data)
    if dtype is x.dtype:
        return x
    result = Value(dtype, x.shape)
    if x.items:
        items = (arithmetic.cast(node, item, dtype) for item in x.items)
        result = _with_items(node, dtype, x.shape, items)
    if dtype.name in ("int32", "int64") and x.dtype and x.dtype.name in ("int32", "int64"):
        result.ramp, result.extremes, result.token = x.ramp, x.extremes, x.token
        pairs = zip(x.contents() or (), result.contents() or (), strict=True)
        result.items = tuple(old if isinstance(old, Opaque) else new for old, new in pairs) or None
    result.from_data = x.from_data
    return result


@rule("BitCast")
def bit_cast(node: Node, x: Value) -> Result:
    dtype = node.dtype("to")
    if dtype and x.dtype and dtype.bits != x.dtype.bits:
        node.invalid(f"{x.dtype} and {dtype} differ in width")
    return Value(dtype, x.dims)


def _check_scales(node: Node, x: Value, *parameters: Value | None) -> None:
    for parameter in filter(None, parameters):
        if node.get("block_size"):
            axis, block = node.axis(node.get("axis", 1), x.rank), node["block_size"]
            blocks = [
                (dim + block - 1) // block if i == axis else dim for i, dim in enumerate(x.shape)
            ]
            node.match_shapes(parameter.shape, blocks, "it needs a scale for each block")
        elif (count := size_of(parameter.shape)) != 1:
            length = x.shape[node.axis(node.get("axis", 1), x.rank)]
            node.require(
                any_of([equal(count, length), equal(count, 1)]), "each index needs a scale"
            )


@rule("QuantizeLinear")
@rule("QuantizeLinear", "com.microsoft")
def quantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Result:
    if x.dims is not None:
        _check_scales(node, x, scale, zero)
    return Value(zero.dtype if zero else node.dtype("output_dtype", DTYPES["uint8"]), x.dims)


@rule("DequantizeLinear")
@rule("DequantizeLinear", "com.microsoft")
def dequantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Result:
    if x.dims is not None:
        _check_scales(node, x, scale, zero)
    return Value(node.dtype("output_dtype", scale.dtype), x.dims)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Value) -> list[Result]:
    return [Value(None, x.dims), (), ()]
