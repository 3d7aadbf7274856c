"""Kernels that skip a NaN, lose an infinity or the sign of a zero, or are coarse in a tail."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir import dataflow
from dltypes.ir.nodes import known
from dltypes.ir.rewriter import Rewrite, rule

# In 16 bits, an error of 1e-7 is below what the dtype resolves.
_WIDE = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_DFT_AXIS_AS_INPUT = 20


def _nan_or_zero(new: Rewrite) -> ir.Value:
    return new("Clip", new.x, 0, 0)


@rule("ReduceMax", "ReduceMin", "GlobalMaxPool")
def extreme(new: Rewrite) -> ir.Value | None:
    """They skip a NaN, and a sum does not."""
    if not new.dtype.is_floating_point() or not new.carries_nan:
        return None
    summing = "GlobalAveragePool" if new.node.op_type == "GlobalMaxPool" else "ReduceSum"
    return new("Sub", new.again(new.x), new.again(_nan_or_zero(new), summing))


@rule("MaxPool")
def guarded_max_pool(new: Rewrite) -> ir.Value | None:
    """`Where(x > floor, x, floor)` with a finite floor has no NaN or -inf to work around."""
    choice = new.x.producer()
    if choice is None or choice.op_type != "Where" or len(new.node.outputs) > 1:
        return None
    condition, x, floor = choice.inputs
    test, values = condition.producer() if condition else None, known(floor)
    if test is None or test.op_type != "Greater" or test.inputs[0] is not x or values is None:
        return None
    return new.again(new.x) if np.isfinite(values).all() else None


@rule("MaxPool")
def max_pool(new: Rewrite) -> ir.Value | None:
    """It skips a NaN, and gives the lowest finite number for a window that is all -inf."""
    if not new.dtype.is_floating_point() or not new.carries_nan:
        return None
    if dataflow.is_never_negative(new.x) or new.dtype not in _WIDE:
        pooled = new.again(new.x)
    else:  # Doubled, only the false number overflows.
        pooled = new("Mul", new.again(new("Mul", new.x, 0.5)), 2)
    is_plain = set(new.node.attributes.get_ints("dilations", [1])) == {1}
    if is_plain and new.dtype != ir.DataType.DOUBLE:
        nans = new.again(_nan_or_zero(new), "AveragePool", dilations=None, storage_order=None)
        return new("Sub", pooled, nans)
    found = new.again(new("Cast", new("IsNaN", new.x), to=new.dtype))
    return new("Where", new("Greater", found, 0), np.nan, pooled)


@rule("Clip")
def clip(new: Rewrite) -> ir.Value | None:
    """A bound that is left out is the largest finite number, so an infinity becomes finite."""
    _, low, high = (*new.node.inputs, None, None)[:3]
    if not new.dtype.is_floating_point() or (low is None) == (high is None):
        return None
    return new("Min", new.x, high) if low is None else new("Max", new.x, low)


@rule("LogSoftmax")
def log_softmax(new: Rewrite) -> ir.Value | None:
    """In float64 it stops at -46, and takes a NaN for that too."""
    if new.dtype != ir.DataType.DOUBLE:
        return None
    axis = np.array([new.node.attributes.get_int("axis", -1)])
    shifted = new("Sub", new.x, new("ReduceMax", new.x, axis))
    return new("Sub", shifted, new("Log", new("ReduceSum", new("Exp", shifted), axis)))


@rule("Sigmoid")
def sigmoid(new: Rewrite) -> ir.Value | None:
    """It is 0 below -18. This form cannot overflow, so it suits a later float16 too."""
    if new.dtype not in _WIDE or dataflow.is_only_summed(new.node.outputs[0]):
        return None
    falling = new("Exp", new("Neg", new("Abs", new.x)))
    return new("Div", new("Exp", new("Min", new.x, 0)), new("Add", falling, 1))


@rule("Elu", "Selu", "Celu")
def exponential_unit(new: Rewrite) -> ir.Value | None:
    """`exp(x) - 1` cancels near 0, and `tanh(x / 2) * (exp(x) + 1)` does not."""
    if new.dtype not in _WIDE or dataflow.is_only_summed(new.node.outputs[0]):
        return None
    op, attributes = new.node.op_type, new.node.attributes
    alpha = attributes.get_float("alpha", _SELU_ALPHA if op == "Selu" else 1.0)
    below = new("Min", new.x, 0)
    below = new("Div", below, alpha) if op == "Celu" else below
    rise = new("Mul", new("Tanh", new("Mul", below, 0.5)), new("Add", new("Exp", below), 1))
    result = new("Add", new("Relu", new.x), new("Mul", rise, alpha))
    if op == "Selu":
        return new("Mul", result, attributes.get_float("gamma", _SELU_GAMMA))
    return result


@rule("Where")
def where(new: Rewrite) -> ir.Value | None:
    """It turns a -0 of its first choice into 0, and keeps one of its second."""
    condition, first, second = new.node.inputs
    # The runtime undoes a Not, and swaps the choices.
    while condition and (node := condition.producer()) and node.op_type == "Not":
        condition, first, second = node.inputs[0], second, first
    if not new.dtype.is_floating_point() or not _may_be_minus_zero(first):
        return None
    if not dataflow.sign_of_zero_shows(new.node.outputs[0]):
        return None
    opposite = new("Xor", condition, np.array(True))
    if not _may_be_minus_zero(second):
        return new("Where", opposite, second, first)
    return new("Mul", new("Where", opposite, 1, first), new("Where", condition, 1, second))


def _may_be_minus_zero(value: ir.Value | None) -> bool:
    values = known(value)
    return values is None or bool((np.signbit(values) & (values == 0)).any())


@rule("Softplus")
def softplus(new: Rewrite) -> ir.Value | None:
    """Outside float32 it is `log(exp(x) + 1)`, which overflows, and is 0 in the lower tail."""
    if new.dtype == ir.DataType.FLOAT16:
        wide = new("Softplus", new("Cast", new.x, to=ir.DataType.FLOAT))
        return new("Cast", wide, to=new.dtype)
    if new.dtype != ir.DataType.DOUBLE:
        return None
    small = new("Exp", new("Neg", new("Abs", new.x)))
    rounded = new("Add", small, 1)
    # The ratio undoes the rounding of that sum.
    kept = new("Sub", rounded, 1)
    logarithm = new("Mul", new("Log", rounded), new("Div", small, kept))
    return new("Add", new("Max", new.x, 0), new("Where", new("Equal", kept, 0), small, logarithm))


@rule("Sign")
def sign(new: Rewrite) -> ir.Value | None:
    """In float16, it takes a NaN for 0."""
    if new.dtype != ir.DataType.FLOAT16:
        return None
    return new("Where", new("IsNaN", new.x), new.x, new.again(new.x))


@rule("DFT")
def inverse_transform(new: Rewrite) -> ir.Value | None:
    """It rounds `1 / n` to float32. The transform of an impulse shows the factor that it took."""
    attributes, stated = new.node.attributes, (*new.node.inputs, None, None)[2]
    if new.dtype != ir.DataType.DOUBLE or not attributes.get_int("inverse"):
        return None
    result = new.again(new.x)
    is_old = new.graph.opset_imports.get("", _DFT_AXIS_AS_INPUT) < _DFT_AXIS_AS_INPUT
    axis = attributes.get_int("axis", 1 if is_old else -2)
    count = new("Gather", new("Shape", result), np.array(axis) if stated is None else stated)
    factors = new("DFT", np.array([[[1.0, 0.0]]]), count, inverse=1)
    factor = new("ReduceMax", factors, keepdims=0)
    # In two steps, since the runtime drops a division by what is 1 in float32.
    return new("Div", new("Div", result, factor), new("Cast", count, to=new.dtype))
