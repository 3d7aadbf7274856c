"""Arithmetic, and choosing among elements."""

from __future__ import annotations

from functools import reduce
from typing import Any

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import Region
from dltypes_tensorflow.to_onnx.rules.table import along, number, rank_of, rule


@rule("Xlogy", "Xdivy")
def zero_at_zero(region: Region, op: Any, x: Any, y: Any) -> Any:
    result = x * tf.math.log(y) if op.type == "Xlogy" else x / y
    return tf.where(tf.equal(x, 0), number(0, x), result)


@rule("DivNoNan", "MulNoNan")
def no_nan(region: Region, op: Any, x: Any, y: Any) -> Any:
    return tf.where(tf.equal(y, 0), number(0, x), x / y if op.type == "DivNoNan" else x * y)


@rule("Select", "SelectV2")
def select(region: Region, op: Any, condition: Any, a: Any, b: Any) -> Any:
    """tf2onnx multiplies by the mask, which lets a NaN of the other side through."""
    if op.type == "Select" and condition.shape.rank == 1:
        condition = along(condition, 0, rank_of(a))
    if a.dtype == tf.bool:
        return (condition & a) | (~condition & b)
    return region.op("Where", condition, a, b, like=op.outputs[0])


@rule("Where")
def places(region: Region, op: Any, x: Any) -> Any:
    return None if x.dtype == tf.bool else tf.where(tf.not_equal(x, 0))


@rule("ClipByValue")
def clip(region: Region, op: Any, x: Any, low: Any, high: Any) -> Any:
    """ONNX's Clip takes only scalars. A bound that is NaN is no bound."""
    x = tf.where(x > high, high, x)
    return tf.where(x < low, low, x)


@rule("Equal", "NotEqual")
def equal(region: Region, op: Any, x: Any, y: Any) -> None:
    if x.dtype == tf.string:  # tf2onnx would read them as numbers.
        raise Unsupported("it compares strings")
    if op.outputs[0].shape.rank == 0 and (x.shape.rank or y.shape.rank):
        raise Unsupported("its operands do not broadcast")


@rule("AsString")
def as_text(region: Region, op: Any, x: Any) -> None:
    if not x.dtype.is_integer or op.get_attr("width") > 0:
        raise Unsupported("ONNX spells only plain integers as TensorFlow does")


@rule("FloorMod", "Mod", "TruncateMod")
def remainder(region: Region, op: Any, x: Any, y: Any) -> Any:
    like = op.outputs[0]
    if x.dtype.is_integer and op.type == "FloorMod":
        return region.op("Mod", x, y, like=like)
    if x.dtype.is_integer:  # ONNX Runtime's `fmod` goes through float64.
        return x - tf.truncatediv(x, y) * y
    rest = region.op("Mod", x, y, like=like, fmod=1)
    if op.type != "FloorMod":
        return rest
    return tf.where(tf.not_equal(rest, 0) & tf.not_equal(rest < 0, y < 0), rest + y, rest)


@rule("FloorDiv")
def floor_divide(region: Region, op: Any, x: Any, y: Any) -> Any:
    """ONNX divides integers towards 0."""
    if not x.dtype.is_integer:
        return tf.floor(x / y)
    if x.dtype.is_unsigned:
        return tf.truncatediv(x, y)
    if {x.name, y.name} <= region.sizes:  # Shape inference follows this form, which may overflow.
        return tf.truncatediv(x - x % y, y)
    is_above = tf.not_equal(x % y, 0) & tf.not_equal(x < 0, y < 0)
    return tf.truncatediv(x, y) - tf.cast(is_above, x.dtype)


@rule("TruncateDiv")
def truncate_divide(region: Region, op: Any, x: Any, y: Any) -> Any:
    """tf2onnx leaves the fraction on a float."""
    if x.dtype.is_integer:
        return None
    quotient = x / y
    return tf.where(quotient < 0, tf.math.ceil(quotient), tf.floor(quotient))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert")
def bitwise(region: Region, op: Any, *operands: Any) -> Any:
    name = "BitwiseNot" if op.type == "Invert" else op.type
    return region.op(name, *operands, like=op.outputs[0])


@rule("LeftShift", "RightShift")
def shift(region: Region, op: Any, x: Any, count: Any) -> Any:
    """ONNX shifts only unsigned numbers. A negative one is shifted right with its bits flipped."""
    bits = 8 * x.dtype.size
    unsigned, count = tf.as_dtype(f"uint{bits}"), tf.maximum(tf.minimum(count, bits - 1), 0)
    keeps_sign = op.type == "RightShift" and not x.dtype.is_unsigned
    sign = tf.cast(x < 0, x.dtype) * -1 if keeps_sign else None
    shifted = region.op(
        "BitShift",
        tf.cast(x if sign is None else tf.bitwise.bitwise_xor(x, sign), unsigned),
        tf.cast(count, unsigned),
        like=tf.TensorSpec(op.outputs[0].shape, unsigned),
        direction=op.type.removesuffix("Shift").upper(),
    )
    result = tf.cast(shifted, x.dtype)
    return result if sign is None else tf.bitwise.bitwise_xor(result, sign)


@rule("AddN")
def add_many(region: Region, op: Any, *terms: Any) -> Any:
    """ONNX's Sum takes only floats."""
    return reduce(tf.add, terms) if terms[0].dtype.is_integer else None


@rule("Round", "Relu", "Relu6")
def of_integers(region: Region, op: Any, x: Any) -> Any:
    if not x.dtype.is_integer:
        return None
    if op.type == "Round":
        return x
    return tf.maximum(x, 0) if op.type == "Relu" else tf.minimum(tf.maximum(x, 0), 6)
