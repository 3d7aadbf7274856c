"""Ops that combine updates with a tensor, at places that may repeat."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dltypes_onnx.from_tensorflow.mending.rules import counting, longs, rank_of, rule, where
from dltypes_onnx.from_tensorflow.refusals import Unsupported
from dltypes_onnx.from_tensorflow.region import Region


@rule("ScatterNd")
def scatter(region: Region, op: Any, indices: Any, updates: Any, shape: Any) -> Any:
    zeros = region.op("Expand", tf.zeros([], updates.dtype), longs(shape), like=op.outputs[0])
    return _combined(region, zeros, indices, updates, "add")


@rule("TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin")
def scatter_into(region: Region, op: Any, x: Any, indices: Any, updates: Any) -> Any:
    how = op.type.removeprefix("TensorScatter").lower()
    if how == "sub":
        how, updates = "add", tf.zeros([], x.dtype) - updates
    return _combined(region, x, indices, updates, how)


@rule("InvertPermutation")
def invert_permutation(region: Region, op: Any, x: Any) -> Any:
    """tf2onnx gives int64 whatever it is given."""
    return _combined(region, x, tf.expand_dims(x, 1), tf.cast(counting(x, 0), x.dtype), "none")


@rule("DynamicStitch")
def stitch(region: Region, op: Any, *operands: Any) -> Any:
    """tf2onnx takes each index to occur once."""
    ids, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    count = _count_of(tf.concat([tf.reshape(each, [-1]) for each in ids], 0))
    result = _rows_of(region, 0, count, parts[0], ids[0])
    for places, part in zip(ids, parts, strict=True):
        result = _combined(region, result, tf.expand_dims(places, -1), part, "none")
    return result


@rule("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def unsorted_segments(region: Region, op: Any, x: Any, ids: Any, count: Any) -> Any:
    """One more segment takes the items with a negative id, which TensorFlow drops."""
    ids, count = longs(ids), longs(count)
    kind, places = op.type.removeprefix("UnsortedSegment"), where(region, ids < 0, count, ids)
    whole = _segments(region, kind, x, places, count + 1)
    return region.op("Slice", whole, longs([0]), longs([-1]), like=op.outputs[0])


@rule("SegmentMax", "SegmentMin", "SegmentMean")
def sorted_segments(region: Region, op: Any, x: Any, ids: Any) -> Any:
    """An empty segment gives 0, where tf2onnx gives an infinity or NaN."""
    kind, count = op.type.removeprefix("Segment"), _count_of(ids)
    whole = _segments(region, "Sum" if kind == "Mean" else kind, x, ids, count)
    sizes = _segments(region, "Sum", longs(ids) * 0 + 1, ids, count)
    sizes = tf.reshape(sizes, [-1, *[1] * (rank_of(x) - 1)])
    if kind == "Mean":
        return region.op("Div", whole, tf.cast(tf.maximum(sizes, 1), x.dtype), like=whole)
    return where(region, sizes > 0, whole, tf.zeros([], x.dtype))


def _count_of(ids: Any) -> Any:
    return tf.maximum(tf.reduce_max(longs(ids)), -1) + 1


def _segments(region: Region, kind: str, x: Any, ids: Any, count: Any) -> Any:
    if x.dtype.is_complex:
        raise Unsupported("it takes complex numbers")
    start = {"Sum": 0, "Prod": 1, "Max": x.dtype.min, "Min": x.dtype.max}[kind]
    how = {"Sum": "add", "Prod": "mul"}.get(kind, kind.lower())
    first = _rows_of(region, start, count, x, ids)
    return _combined(region, first, tf.expand_dims(ids, -1), x, how)


def _rows_of(region: Region, value: Any, count: Any, x: Any, ids: Any) -> Any:
    """`count` rows of one value, each shaped like the part of `x` that one id stands for."""
    inner = list(range(rank_of(ids), rank_of(x)))
    shape = tf.concat([[count], tf.gather(tf.shape(x, tf.int64), longs(inner))], 0)
    like = tf.TensorSpec([None, *(x.shape[axis] for axis in inner)], x.dtype)
    return region.op("Expand", tf.constant(value, x.dtype), shape, like=like)


def _combined(region: Region, x: Any, indices: Any, updates: Any, how: str) -> Any:
    """ScatterElements: ONNX Runtime's ScatterND writes repeated rows from several threads."""
    if x.dtype in (tf.bool, tf.float16):
        wide, changes = tf.cast(x, tf.float32), tf.cast(updates, tf.float32)
        return tf.cast(_combined(region, wide, indices, changes, how), x.dtype)
    last = rank_of(indices) - 1
    if not (depth := indices.shape[last]):
        raise Unsupported("the number of axes that it indexes is not fixed")

    def as_matrix(tensor: Any, axis: int) -> Any:
        like = tf.TensorSpec([None, None], tensor.dtype)
        return region.op("Flatten", tensor, like=like, axis=axis)

    shape, coordinates = tf.shape(x, tf.int64), as_matrix(longs(indices), last)
    rows = tf.gather(coordinates, [0], axis=1)
    for axis in range(1, depth):
        rows = rows * tf.gather(shape, axis) + tf.gather(coordinates, [axis], axis=1)
    matrix, changes = as_matrix(x, depth), as_matrix(updates, last)
    places = region.op("Expand", rows, tf.shape(changes, tf.int64), like=coordinates)
    result = region.op("ScatterElements", matrix, places, changes, like=matrix, reduction=how)
    return region.op("Reshape", result, shape, like=x, allowzero=1)
