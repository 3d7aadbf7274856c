"""Ops that combine or order the elements along an axis."""

from __future__ import annotations

import math

import onnx_ir as ir
import tensorflow as tf

from dltypes_tensorflow.to_onnx.region import current, known, onnx_op, typed
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule
from dltypes_tensorflow.to_onnx.tensors import counting, longs, number, rank_of, size_of


@rule("Max", "Min", "Prod", "Sum")
def reduction(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    """Reduce with the axes as a constant, where they are one."""
    if op.type == "Prod" and x.dtype.is_integer:  # ONNX Runtime's own product does not wrap.
        fixed(axes, "axis")
    return _reduced(op, x, axes)


def _reduced(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    options = {"keepdims": int(op.get_attr("keep_dims")), "noop_with_empty_axes": 1}
    listed = tf.reshape(longs(axes), [-1])
    return onnx_op(f"Reduce{op.type}", x, listed, like=op.outputs[0], **options)


@rule("Mean")
def mean(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    """Integers are summed in 64 bits. The mean of no floats is NaN, which ONNX leaves open."""
    keeps, along = op.get_attr("keep_dims"), known(axes)
    is_fixed = along is not None and all(x.shape[int(axis)] for axis in along.flat)
    if is_fixed and not x.dtype.is_integer:
        return _reduced(op, x, axes)
    axes, shape = tf.reshape(longs(axes), [-1]), tf.shape(x, tf.int64)
    like = tf.TensorSpec(axes.shape, tf.int64)
    count = tf.reduce_prod(onnx_op("Gather", shape, axes, like=like), 0)
    if x.dtype.is_integer:
        wide = tf.uint64 if x.dtype.is_unsigned else tf.int64
        total = tf.reduce_sum(tf.cast(x, wide), axes, keeps)
        return tf.cast(tf.truncatediv(total, tf.cast(tf.maximum(count, 1), wide)), x.dtype)
    return _reduced(op, x, axes) / tf.cast(tf.minimum(count, 1), x.dtype)


@rule("ArgMax", "ArgMin")
def arg_extreme(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    """TensorFlow starts from the farthest finite number at index 0, and so skips a NaN."""
    if x.dtype.is_floating:
        is_max = op.type == "ArgMax"
        counts = x > x.dtype.min if is_max else x < x.dtype.max
        x = tf.where(counts, x, number(-math.inf if is_max else math.inf, x))
    like = tf.TensorSpec(op.outputs[0].shape, tf.int64)
    found = onnx_op(op.type, x, like=like, axis=int(fixed(axis, "axis").item()), keepdims=0)
    return tf.cast(found, op.outputs[0].dtype)


@rule("TopKV2")
def top_k(op: Op, x: Tensor, k: Tensor) -> list[Tensor]:
    """tf2onnx compares in float32."""
    values, indices = op.outputs
    like = [values, tf.TensorSpec(indices.shape, tf.int64)]
    best, places = current().add("TopK", x, tf.reshape(longs(k), [1]), like=like)
    return [best, tf.cast(places, indices.dtype)]


@rule("Cumprod")
def cumulative_product(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    """Multiply factor by factor, so that it overflows where TensorFlow's does."""
    along, rank = int(fixed(axis, "axis")) % rank_of(x), rank_of(x)
    order = [along, *(other for other in range(rank) if other != along)]
    rows = tf.transpose(x, order)
    rows = tf.reverse(rows, [0]) if op.get_attr("reverse") else rows
    ones = tf.ones(tf.concat([[1], tf.shape(rows)[1:]], 0), x.dtype)
    # The row of ones also gives Scan a step where there is no other.
    factors, shape = tf.concat([ones, rows], 0), rows.shape[1:]
    so_far, factor, product, copy = (typed(x.dtype, shape) for _ in range(4))
    new = current().builder
    with new.inside(ir.Graph([so_far, factor], [product, copy], nodes=[], name="body")) as body:
        new.add("Identity", new.add("Mul", [so_far, factor], [product]), [copy])
    like = [tf.TensorSpec(shape, x.dtype), factors]
    _, made = current().add("Scan", ones[0], factors, like=like, body=body, num_scan_inputs=1)
    made = made[:-1] if op.get_attr("exclusive") else made[1:]
    made = tf.reverse(made, [0]) if op.get_attr("reverse") else made
    return tf.transpose(made, [order.index(each) for each in range(rank)])


@rule("Unique", "UniqueWithCounts")
def unique(op: Op, x: Tensor) -> list[Tensor]:
    """Each NaN is a value of its own, and one would upset the order that ONNX Runtime relies on."""

    def distinct(keys: Tensor) -> list[Tensor]:
        like = [tf.TensorSpec([None], dtype) for dtype in (keys.dtype, *[tf.int64] * 3)]
        return current().add("Unique", keys, like=like, sorted=0)[1:]

    if x.dtype.is_floating:
        is_nan = tf.math.is_nan(x)
        _, ids, _ = distinct(tf.cast(tf.where(is_nan, number(0, x), x), tf.float64))
        keys = tf.where(is_nan, size_of(x, 0) + counting(x, 0), ids)
    else:
        keys = x if x.dtype == tf.string else longs(x)
    firsts, *rest = distinct(keys)
    counted = (tf.cast(each, op.get_attr("out_idx")) for each in rest)
    return [tf.gather(x, firsts), *counted][: len(op.outputs)]
