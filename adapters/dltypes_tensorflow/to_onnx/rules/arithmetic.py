"""Arithmetic, and choosing among elements."""

from __future__ import annotations

from functools import reduce

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import current, onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule
from dltypes_tensorflow.to_onnx.tensors import along, number, rank_of


@rule("Xlogy", "Xdivy")
def zero_at_zero(op: Op, x: Tensor, y: Tensor) -> Tensor:
    result = x * tf.math.log(y) if op.type == "Xlogy" else x / y
    return tf.where(tf.equal(x, 0), number(0, x), result)


@rule("DivNoNan", "MulNoNan")
def no_nan(op: Op, x: Tensor, y: Tensor) -> Tensor:
    return tf.where(tf.equal(y, 0), number(0, x), x / y if op.type == "DivNoNan" else x * y)


@rule("Select", "SelectV2")
def select(op: Op, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """tf2onnx multiplies by the mask, which lets a NaN of the other side through."""
    if op.type == "Select" and condition.shape.rank == 1:
        condition = along(condition, 0, rank_of(a))
    if a.dtype == tf.bool:
        return (condition & a) | (~condition & b)
    return onnx_op("Where", condition, a, b, like=op.outputs[0])


@rule("Where")
def places(op: Op, x: Tensor) -> Tensor | None:
    return None if x.dtype == tf.bool else tf.where(tf.not_equal(x, 0))


@rule("ClipByValue")
def clip(op: Op, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """ONNX's Clip takes only scalars. A bound that is NaN is no bound."""
    x = tf.where(x > high, high, x)
    return tf.where(x < low, low, x)


@rule("Equal", "NotEqual")
def equal(op: Op, x: Tensor, y: Tensor) -> None:
    if x.dtype == tf.string:  # tf2onnx would read them as numbers.
        raise Unsupported("it compares strings")
    if op.outputs[0].shape.rank == 0 and (x.shape.rank or y.shape.rank):
        raise Unsupported("its operands do not broadcast")


@rule("AsString")
def as_text(op: Op, x: Tensor) -> None:
    if not x.dtype.is_integer or op.get_attr("width") > 0:
        raise Unsupported("ONNX spells only plain integers as TensorFlow does")


@rule("FloorMod", "Mod", "TruncateMod")
def remainder(op: Op, x: Tensor, y: Tensor) -> Tensor:
    like = op.outputs[0]
    if x.dtype.is_integer and op.type == "FloorMod":
        return onnx_op("Mod", x, y, like=like)
    if x.dtype.is_integer:  # ONNX Runtime's `fmod` goes through float64.
        return x - tf.truncatediv(x, y) * y
    rest = onnx_op("Mod", x, y, like=like, fmod=1)
    if op.type != "FloorMod":
        return rest
    return tf.where(tf.not_equal(rest, 0) & tf.not_equal(rest < 0, y < 0), rest + y, rest)


@rule("FloorDiv")
def floor_divide(op: Op, x: Tensor, y: Tensor) -> Tensor:
    """ONNX divides integers towards 0."""
    if not x.dtype.is_integer:
        return tf.floor(x / y)
    if x.dtype.is_unsigned:
        return tf.truncatediv(x, y)
    if {x.name, y.name} <= current().sizes:  # This form may overflow, but inference follows it.
        return tf.truncatediv(x - x % y, y)
    is_above = tf.not_equal(x % y, 0) & tf.not_equal(x < 0, y < 0)
    return tf.truncatediv(x, y) - tf.cast(is_above, x.dtype)


@rule("TruncateDiv")
def truncate_divide(op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """tf2onnx leaves the fraction on a float."""
    if x.dtype.is_integer:
        return None
    quotient = x / y
    return tf.where(quotient < 0, tf.math.ceil(quotient), tf.floor(quotient))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert")
def bitwise(op: Op, *operands: Tensor) -> Tensor:
    name = "BitwiseNot" if op.type == "Invert" else op.type
    return onnx_op(name, *operands, like=op.outputs[0])


@rule("LeftShift", "RightShift")
def shift(op: Op, x: Tensor, count: Tensor) -> Tensor:
    """ONNX shifts only unsigned numbers. A negative one is shifted right with its bits flipped."""
    bits = 8 * x.dtype.size
    unsigned, count = tf.as_dtype(f"uint{bits}"), tf.maximum(tf.minimum(count, bits - 1), 0)
    keeps_sign = op.type == "RightShift" and not x.dtype.is_unsigned
    sign = tf.cast(x < 0, x.dtype) * -1 if keeps_sign else None
    shifted = onnx_op(
        "BitShift",
        tf.cast(x if sign is None else tf.bitwise.bitwise_xor(x, sign), unsigned),
        tf.cast(count, unsigned),
        like=tf.TensorSpec(op.outputs[0].shape, unsigned),
        direction=op.type.removesuffix("Shift").upper(),
    )
    result = tf.cast(shifted, x.dtype)
    return result if sign is None else tf.bitwise.bitwise_xor(result, sign)


@rule("AddN")
def add_many(op: Op, *terms: Tensor) -> Tensor | None:
    """ONNX's Sum takes only floats."""
    return reduce(tf.add, terms) if terms[0].dtype.is_integer else None


@rule("Round", "Relu", "Relu6")
def of_integers(op: Op, x: Tensor) -> Tensor | None:
    if not x.dtype.is_integer:
        return None
    if op.type == "Round":
        return x
    return tf.maximum(x, 0) if op.type == "Relu" else tf.minimum(tf.maximum(x, 0), 6)
