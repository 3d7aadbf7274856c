"""Ops that work element by element."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES
from dltypes.formats.tflite.tensor import Tensor
from dltypes.ir.dtypes import FLOAT32
from dltypes_litert.to_onnx.builder import INT64, QUANTIZED, ints
from dltypes_litert.to_onnx.op import Activation, Op, real_dtype, rule
from dltypes_litert.to_onnx.weights import Unsupported, Weight

_NAMESAKES = {
    **{op.upper(): op for op in "Abs Ceil Cos Elu Exp Floor Log Neg Round Sign Sin Sqrt".split()},
    **{op.upper(): op for op in "Add Div Equal Greater Less Mul Pow Sub Tanh".split()},
    "BITWISE_XOR": "BitwiseXor",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "SELECT_V2": "Where",
}
_RELUS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _operands(op: Op) -> list[ir.Value]:
    op.follow_layout(*range(op.count))
    return [op.x(index) for index in range(op.count)]


@rule(" ".join(_NAMESAKES))
def namesake(op: Op) -> ir.Value:
    result = op.new(_NAMESAKES[op.op], *_operands(op))
    return op.activated(result) if "activation" in op.stored.options else result


@rule(" ".join(_RELUS))
def relu(op: Op) -> ir.Value:
    return op.clipped(_operands(op)[0], *_RELUS[op.op])


@rule("LEAKY_RELU")
def leaky_relu(op: Op) -> ir.Value:
    return op.new("LeakyRelu", *_operands(op), alpha=float(op["alpha"]))


@rule("GELU")
def gelu(op: Op) -> ir.Value:
    op.new.use_opset(20)
    return op.new("Gelu", *_operands(op), approximate="tanh" if op["approximate"] else None)


@rule("RSQRT")
def reciprocal_root(op: Op) -> ir.Value:
    return op.new("Reciprocal", op.new("Sqrt", *_operands(op)))


@rule("SQUARE SQUARED_DIFFERENCE")
def square(op: Op) -> ir.Value:
    x = op.new("Sub", *_operands(op)) if op.count == 2 else _operands(op)[0]
    return op.new("Mul", x, x)


@rule("NOT_EQUAL")
def not_equal(op: Op) -> ir.Value:
    return op.new("Not", op.new("Equal", *_operands(op)))


@rule("FLOOR_DIV")
def floor_divide(op: Op) -> ir.Value:
    new, (a, b) = op.new, _operands(op)
    if op.dtype.kind == "floating":
        return new("Floor", new("Div", a, b))
    return new("Div", new("Sub", a, new("Mod", a, b)), b)


@rule("FLOOR_MOD")
def floor_modulo(op: Op) -> ir.Value:
    new, (a, b), zero = op.new, _operands(op), op.number(0)
    if op.dtype.kind != "floating":
        return new("Mod", a, b)
    rest = new("Mod", a, b, fmod=1)
    is_opposite = new("Less", new("Mul", new("Sign", rest), new("Sign", b)), zero)
    return new("Where", is_opposite, new("Add", rest, b), rest)


@rule("RIGHT_SHIFT")
def shift_right(op: Op) -> ir.Value:
    """BitShift has no signed dtypes, so it is a division that rounds down."""
    new, (a, b) = op.new, (op.new.cast(x, INT64) for x in _operands(op))
    count = new("Clip", b, ints(0).reshape(()), ints((op.dtype.bits or 0) - 1).reshape(()))
    power = new("Gather", 1 << np.arange(op.dtype.bits or 0), count)
    return op.as_result(new("Div", new("Sub", a, new("Mod", a, power)), power))


@rule("ATAN2")
def angle(op: Op) -> ir.Value:
    new, (y, x), zero, one = op.new, _operands(op), op.number(0), op.number(1)

    def is_negative(value: ir.Value) -> ir.Value:
        """-0 is too."""
        return new("Or", new("Less", value, zero), new("Less", new("Div", one, value), zero))

    is_flat = new("And", new("Equal", y, zero), new("Equal", x, zero))
    near = new("Where", is_flat, zero, new("Atan", new("Div", y, x)))
    turn = new("Where", is_negative(y), op.number(-math.pi), op.number(math.pi))
    return new("Where", is_negative(x), new("Add", near, turn), near)


@rule("ADD_N")
def add_all(op: Op) -> ir.Value:
    new, (total, *others) = op.new, _operands(op)
    for x in others:
        new.require_equal(new("Shape", total), new("Shape", x), "the shapes must match")
        total = new("Add", total, x)
    return total


@rule("SELECT")
def select(op: Op) -> ir.Value:
    """Its condition has the shape of the choices, or picks whole rows."""
    new, condition, a, b = op.new, op.x(0), op.x(1), op.x(2)
    if op.rank(1) == op.rank(2):
        new.require_equal(new("Shape", a), new("Shape", b), "the choices must have one shape")
    if op.rank(0) == 1 and op.rank(1) > 1:
        condition = new("Unsqueeze", condition, ints(*range(1, op.rank(1))))
    return new("Where", condition, a, b)


@rule("ZEROS_LIKE")
def zeros_like(op: Op) -> ir.Value:
    return op.new("Expand", op.number(0), op.new("Shape", op.x()))


@rule("CAST BITCAST")
def cast(op: Op) -> None:
    """It sees a quantized tensor's integers."""
    source, result = op.tensor(), op.stored.outputs[0]
    is_alike = (source.dtype.kind, source.dtype.bits) == (result.dtype.kind, result.dtype.bits)
    if op.op == "BITCAST" and not (is_alike and source.dtype.kind == "integer"):
        raise Unsupported(f"it reads {source.dtype} as {result.dtype}")
    op.scope.held[result] = Activation(op.new.cast(op.scope.stored(source), result.dtype))


@rule("DEQUANTIZE DENSIFY QUANTIZE")
def requantize(op: Op) -> ir.Value | None:
    source, result, new = op.tensor(), op.stored.outputs[0], op.new
    if op.op != "QUANTIZE" and isinstance(held := op.scope.get(source), Weight):
        op.scope.held[result] = held
        return None
    (x,) = _operands(op)
    x = x if real_dtype(source) is FLOAT32 else new.cast(x, FLOAT32)
    if wide := _wide_scheme(source):
        x = new("Mul", new("Sub", x, wide[1]), wide[0])
    if wide := _wide_scheme(result):
        x = new.cast(new("Add", new("Round", new("Div", x, wide[0])), wide[1]), result.dtype)
    return x


def _wide_scheme(tensor: Tensor) -> tuple[float, float] | None:
    """The scale and the zero point of integers that are too wide for QuantizeLinear."""
    if tensor.dtype.kind != "integer" or tensor.dtype in QUANTIZED:
        return None
    if not (scheme := tensor.spec.quantization) or not scheme.scale or scheme.axis is not None:
        raise Unsupported(f"`{tensor.name}` does not have one scale")
    return scheme.scale[0], float((scheme.zero_point or (0,))[0])


@rule("FAKE_QUANT")
def fake_quantize(op: Op) -> ir.Value:
    """The range is moved a little, so that 0 is one of its steps."""
    new, (x,) = op.new, _operands(op)
    least, most = int(op["narrow_range"]), (1 << min(op["num_bits"], 32)) - 1
    step = float(np.float32(op["max"] - op["min"]) / np.float32(most - least))
    zero = min(max(math.floor(least - op["min"] / step + 0.5), least), most)
    low, high = (least - zero) * step, (most - zero) * step
    steps = new("Mul", new("Sub", new("Clip", x, low, high), low), 1 / step)
    return new("Add", new("Mul", new("Floor", new("Add", steps, 0.5)), step), low)


@rule("BUCKETIZE")
def bucketize(op: Op) -> ir.Value:
    new, wide = op.new, DTYPES["float64"]
    column = new("Unsqueeze", new.cast(op.x(), wide), ints(-1))
    is_past = new("Not", new("Less", column, np.array(op["boundaries"], np.float64)))
    return new("ReduceSum", new.cast(is_past, op.dtype), ints(-1), keepdims=0)


@rule("REAL IMAG")
def complex_part(op: Op) -> ir.Value:
    return op.new("Gather", op.x(), int(op.op == "IMAG"), axis=-1)


@rule("COMPLEX_ABS")
def magnitude(op: Op) -> ir.Value:
    return op.new("ReduceL2", op.x(), ints(-1), keepdims=0)
