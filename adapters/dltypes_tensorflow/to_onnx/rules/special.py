"""Functions of real numbers whose plain formulas cancel, overflow or miss a case."""

from __future__ import annotations

import math

import tensorflow as tf

from dltypes.ir.cleanup import EITHER
from dltypes.ir.series import erfc_exponent
from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule
from dltypes_tensorflow.to_onnx.tensors import number

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# Below this, TensorFlow's tanh returns its operand.
_TANH_IS_LINEAR = 4e-4


@rule("Erfc")
def erfc(op: Op, x: Tensor) -> Tensor:
    """`1 - erf(x)` is 0 from 4 on."""
    t, terms = 2 / (2 + tf.abs(x)), [number(term, x) for term in erfc_exponent(8 * x.dtype.size)]
    tail = t * tf.exp(tf.math.polyval(terms, 2 * t - 1) - x * x)
    exact = tf.where(x < 0, 2 - tail, tail)
    if x.dtype == tf.float64:
        return exact
    return onnx_op(EITHER, exact, 1 - tf.math.erf(x), like=x)


@rule("Log1p")
def log1p(op: Op, x: Tensor) -> Tensor:
    """Scaling by x over the x that survived the sum undoes the sum's rounding."""
    kept = (1 + x) - 1
    scale = tf.where(tf.equal(kept, x), number(1, x), x / kept)
    return tf.where(tf.equal(kept, 0), x, tf.math.log(1 + x) * scale)


@rule("Expm1")
def expm1(op: Op, x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < 0.5, tf.tanh(x / 2) * (tf.exp(x) + 1), tf.exp(x) - 1)


@rule("Elu", "Selu")
def exponential_unit(op: Op, x: Tensor) -> Tensor:
    """TensorFlow's `exp(x) - 1` is 0 near 0. ONNX holds Selu's constants in float32."""
    exact = tf.where(x < 0, tf.exp(x) - 1, x)
    if op.type == "Selu":
        exact *= tf.where(x < 0, number(_SELU_ALPHA * _SELU_SCALE, x), number(_SELU_SCALE, x))
    if x.dtype == tf.float64:
        return exact
    return onnx_op(EITHER, exact, onnx_op(op.type, x, like=x), like=x)


@rule("Sub")
def tanh_shrink(op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """Near 0, nothing would be left of `x - tanh(x)` but another kernel's rounding."""
    if y.op.type != "Tanh" or y.op.inputs[0] is not x or x.dtype != tf.float32:
        return None
    return x - tf.where(tf.abs(x) < _TANH_IS_LINEAR, x, y)


@rule("Atan2")
def atan2(op: Op, y: Tensor, x: Tensor) -> Tensor:
    """Find the angle in the first quadrant, and mirror it by the signs, which zeros have too."""
    height, width = tf.abs(y), tf.abs(x)
    slope = tf.where(tf.equal(height, width), tf.sign(width), height / width)
    angle = tf.atan(slope)
    angle = tf.where(_has_minus(x), math.pi - angle, angle)
    return angle * tf.where(_has_minus(y), number(-1, y), number(1, y))


def _has_minus(x: Tensor) -> Tensor:
    return x + 1 / x < 0
