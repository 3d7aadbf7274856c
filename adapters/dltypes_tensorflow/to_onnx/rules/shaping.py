"""Ops that make a tensor or give it another shape."""

from __future__ import annotations

import tensorflow as tf

from dltypes_tensorflow.to_onnx.region import known, onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule, setting
from dltypes_tensorflow.to_onnx.tensors import longs, rank_of, size_of


@rule("Fill")
def fill(op: Op, dims: Tensor, value: Tensor) -> Tensor:
    return broadcast_to(op, value, dims)


@rule("BroadcastTo")
def broadcast_to(op: Op, x: Tensor, dims: Tensor) -> Tensor:
    return onnx_op("Expand", x, longs(dims), like=op.outputs[0])


@rule("ZerosLike", "OnesLike")
def filled_like(op: Op, x: Tensor) -> Tensor:
    value = (tf.zeros if op.type == "ZerosLike" else tf.ones)([], x.dtype)
    return fill(op, tf.shape(x), value)


@rule("Reshape")
def reshape(op: Op, x: Tensor, dims: Tensor) -> Tensor:
    """To ONNX, a 0 would mean the operand's size."""
    allows_zero = (sizes := known(dims)) is None or 0 in sizes
    listed = tf.expand_dims(dims, 0) if dims.shape.rank == 0 else dims
    return onnx_op("Reshape", x, longs(listed), like=op.outputs[0], allowzero=int(allows_zero))


@rule("Range")
def count_up(op: Op, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    """ONNX Runtime counts a float32 range's steps in float64, and so may find one more."""
    step = known(delta)
    if start.dtype != tf.float32 or (step is not None and step % 1 == 0):
        return None
    count = longs(tf.math.ceil(tf.abs((limit - start) / delta)))
    return start + tf.cast(tf.range(count), start.dtype) * delta


@rule("OneHot")
def one_hot(op: Op, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    """To ONNX, a negative index counts from the end. To TensorFlow, it marks no class."""
    axis, classes = op.get_attr("axis"), tf.range(longs(depth))
    if axis != -1:
        classes = tf.reshape(classes, [-1, *[1] * (rank_of(indices) - axis)])
    return tf.where(tf.equal(tf.expand_dims(longs(indices), axis), classes), on, off)


@rule("Pad", "PadV2", "MirrorPad")
def pad(op: Op, x: Tensor, pads: Tensor, *value: Tensor) -> Tensor:
    """tf2onnx pads most dtypes in float32."""
    if (amounts := known(pads)) is not None and not amounts.any():
        return x
    if setting(op, "mode") != b"SYMMETRIC":
        mode = "reflect" if op.type == "MirrorPad" else "constant"
        flat = tf.reshape(tf.transpose(longs(pads)), [-1])
        return onnx_op("Pad", x, flat, *value, like=op.outputs[0], mode=mode)
    for axis in range(rank_of(x)):
        if amounts is None or amounts[axis].any():
            size, (before, after) = size_of(x, axis), tf.unstack(longs(pads)[axis], 2)
            places = tf.range(size + before + after) - before
            mirrored = tf.minimum(tf.maximum(places, -1 - places), 2 * size - 1 - places)
            x = tf.gather(x, mirrored, axis=axis)
    return x
