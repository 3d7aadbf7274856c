"""Ops that make a tensor or give it another shape."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dltypes_onnx.from_tensorflow.mending.rules import counting, longs, rank_of, rule, where
from dltypes_onnx.from_tensorflow.region import Region, known


@rule("Fill")
def fill(region: Region, op: Any, dims: Any, value: Any) -> Any:
    return region.op("Expand", value, longs(dims), like=op.outputs[0])


@rule("BroadcastTo")
def broadcast_to(region: Region, op: Any, x: Any, dims: Any) -> Any:
    return region.op("Expand", x, longs(dims), like=op.outputs[0])


@rule("ZerosLike", "OnesLike")
def filled_like(region: Region, op: Any, x: Any) -> Any:
    value = (tf.zeros if op.type == "ZerosLike" else tf.ones)([], x.dtype)
    return fill(region, op, tf.shape(x), value)


@rule("Reshape")
def reshape(region: Region, op: Any, x: Any, dims: Any) -> Any:
    """To ONNX, a 0 would mean the operand's size."""
    if (sizes := known(dims)) is None or 0 not in sizes:
        return None
    return region.op("Reshape", x, longs(dims), like=op.outputs[0], allowzero=1)


@rule("Range")
def count_up(region: Region, op: Any, start: Any, limit: Any, delta: Any) -> Any:
    """ONNX Runtime counts a float32 range's steps in float64, and so may find one more."""
    step = known(delta)
    if start.dtype != tf.float32 or (step is not None and step % 1 == 0):
        return None
    count = longs(tf.math.ceil(tf.abs((limit - start) / delta)))
    return start + tf.cast(tf.range(count), start.dtype) * delta


@rule("OneHot")
def one_hot(region: Region, op: Any, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    """To ONNX, a negative index counts from the end. To TensorFlow, it marks no class."""
    axis, classes = op.get_attr("axis"), tf.range(longs(depth))
    if axis != -1:
        classes = tf.reshape(classes, [-1, *[1] * (rank_of(indices) - axis)])
    return where(region, tf.equal(tf.expand_dims(longs(indices), axis), classes), on, off)


@rule("MatrixBandPart")
def band_part(region: Region, op: Any, x: Any, lower: Any, upper: Any) -> Any:
    """tf2onnx multiplies by the mask, so an infinity outside the band becomes NaN."""
    above = counting(x, -1) - tf.expand_dims(counting(x, -2), 1)
    lower, upper = longs(lower), longs(upper)
    is_kept = ((lower < 0) | (above + lower >= 0)) & ((upper < 0) | (above <= upper))
    return where(region, is_kept, x, tf.zeros([], x.dtype))
