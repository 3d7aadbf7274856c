"""Arithmetic, and choosing among elements."""

from __future__ import annotations

from functools import reduce
from typing import Any

import tensorflow as tf

from dltypes_onnx.from_tensorflow.mending.rules import counting, longs, rule, where
from dltypes_onnx.from_tensorflow.region import Region


@rule("Erfc")
def erfc(region: Region, op: Any, x: Any) -> Any:
    return 1 - tf.math.erf(x)


@rule("Log1p")
def log1p(region: Region, op: Any, x: Any) -> Any:
    """Scaling by x over the x that survived the sum undoes the sum's rounding."""
    kept = (1 + x) - 1
    is_exact = tf.equal(kept, x)
    scale = where(region, is_exact, tf.ones_like(x), x / kept)
    return where(region, tf.equal(kept, 0), x, tf.math.log(1 + x) * scale)


@rule("Expm1")
def expm1(region: Region, op: Any, x: Any) -> Any:
    return where(region, tf.abs(x) < 0.5, tf.tanh(x / 2) * (tf.exp(x) + 1), tf.exp(x) - 1)


@rule("Xlogy", "Xdivy")
def zero_at_zero(region: Region, op: Any, x: Any, y: Any) -> Any:
    result = x * tf.math.log(y) if op.type == "Xlogy" else x / y
    return where(region, tf.equal(x, 0), tf.zeros([], x.dtype), result)


@rule("DivNoNan", "MulNoNan")
def no_nan(region: Region, op: Any, x: Any, y: Any) -> Any:
    result = x / y if op.type == "DivNoNan" else x * y
    return where(region, tf.equal(y, 0), tf.zeros([], x.dtype), result)


@rule("Select", "SelectV2")
def select(region: Region, op: Any, condition: Any, a: Any, b: Any) -> Any:
    if op.type == "Select" and condition.shape.rank == 1 and a.shape.rank:
        condition = tf.reshape(condition, [-1, *[1] * (a.shape.rank - 1)])
    return where(region, condition, a, b)


@rule("FloorMod", "Mod", "TruncateMod")
def remainder(region: Region, op: Any, x: Any, y: Any) -> Any:
    like = op.outputs[0]
    if op.type != "FloorMod" or x.dtype.is_integer:
        return region.op("Mod", x, y, like=like, fmod=int(op.type != "FloorMod"))
    rest = region.op("Mod", x, y, like=like, fmod=1)
    return where(region, tf.not_equal(rest, 0) & tf.not_equal(rest < 0, y < 0), rest + y, rest)


@rule("FloorDiv")
def floor_divide(region: Region, op: Any, x: Any, y: Any) -> Any:
    """ONNX divides integers towards 0."""
    if not x.dtype.is_integer:
        return None
    like = op.outputs[0]
    return region.op("Div", x - region.op("Mod", x, y, like=like), y, like=like)


@rule("TruncateDiv")
def truncate_divide(region: Region, op: Any, x: Any, y: Any) -> Any:
    """tf2onnx leaves the fraction on a float."""
    if x.dtype.is_integer:
        return None
    quotient = x / y
    return where(region, quotient < 0, tf.math.ceil(quotient), tf.floor(quotient))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert")
def bitwise(region: Region, op: Any, *operands: Any) -> Any:
    name = "BitwiseNot" if op.type == "Invert" else op.type
    return region.op(name, *operands, like=op.outputs[0])


@rule("AddN")
def add_many(region: Region, op: Any, *terms: Any) -> Any:
    """ONNX's Sum takes only floats."""
    return reduce(tf.add, terms) if terms[0].dtype.is_integer else None


@rule("ArgMax", "ArgMin")
def arg_extreme(region: Region, op: Any, x: Any, axis: Any) -> Any:
    """ONNX's take no bools."""
    find = tf.argmax if op.type == "ArgMax" else tf.argmin
    return find(tf.cast(x, tf.int32), axis, op.outputs[0].dtype) if x.dtype == tf.bool else None


@rule("SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(region: Region, op: Any, logits: Any, labels: Any) -> Any:
    """The loss and its gradient. tf2onnx takes the logarithm of a softmax that may round to 0."""
    logs, column = tf.nn.log_softmax(logits), tf.expand_dims(longs(labels), 1)
    like = tf.TensorSpec(column.shape, logs.dtype)
    picked = region.op("GatherElements", logs, column, like=like, axis=1)
    is_label = tf.equal(column, counting(logits, 1))
    return [-tf.squeeze(picked, 1), tf.exp(logs) - tf.cast(is_label, logs.dtype)]
