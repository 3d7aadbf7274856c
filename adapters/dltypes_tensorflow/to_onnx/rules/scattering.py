"""Ops that combine updates with a tensor, at places that may repeat."""

from __future__ import annotations

import math

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule, setting
from dltypes_tensorflow.to_onnx.tensors import along, counting, longs, number, rank_of, size_of

_AVERAGES = ("Sum", "Mean", "SqrtN")


@rule("ScatterNd")
def scatter(op: Op, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = onnx_op("Expand", tf.zeros([], updates.dtype), longs(shape), like=op.outputs[0])
    return _combined(zeros, indices, updates, "add")


@rule("TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin")
def scatter_into(op: Op, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    how = op.type.removeprefix("TensorScatter").lower()
    if how == "sub":
        how, updates = "add", tf.zeros([], x.dtype) - updates
    if how == "add" or not x.dtype.is_floating:
        return _combined(x, indices, updates, how)
    # A NaN in the tensor stays, and one among the updates is skipped.
    skipped = number(-math.inf if how == "max" else math.inf, x)
    result = _combined(x, indices, tf.where(tf.math.is_nan(updates), skipped, updates), how)
    return tf.where(tf.math.is_nan(x), x, result)


@rule("InvertPermutation")
def invert_permutation(op: Op, x: Tensor) -> Tensor:
    """tf2onnx gives int64 whatever it is given."""
    return _combined(x, tf.expand_dims(x, 1), tf.cast(counting(x, 0), x.dtype), "none")


@rule("DynamicStitch", "ParallelDynamicStitch")
def stitch(op: Op, *operands: Tensor) -> Tensor:
    """tf2onnx takes each index to occur once."""
    ids, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    count = _count_of(tf.concat([tf.reshape(each, [-1]) for each in ids], 0))
    result = _rows_of(0, count, parts[0], ids[0])
    for places, part in zip(ids, parts, strict=True):
        result = _combined(result, tf.expand_dims(places, -1), part, "none")
    return result


@rule("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def unsorted_segments(op: Op, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """One more segment takes the items with a negative id, which TensorFlow drops."""
    ids, count = longs(ids), longs(count)
    kind, places = op.type.removeprefix("UnsortedSegment"), tf.where(ids < 0, count, ids)
    whole = _segments(kind, x, places, count + 1, x.dtype.max if kind in ("Max", "Min") else 0)
    return onnx_op("Slice", whole, longs([0]), longs([-1]), like=op.outputs[0])


@rule("SegmentSum", "SegmentProd", "SegmentMax", "SegmentMin", "SegmentMean")
def sorted_segments(op: Op, x: Tensor, ids: Tensor) -> Tensor:
    """An empty segment gives 0, or 1 for a product. tf2onnx gives an infinity or NaN."""
    kind, count = op.type.removeprefix("Segment"), _count_of(ids)
    if kind in ("Sum", "Prod"):
        return _segments(kind, x, ids, count)
    if kind == "Mean":
        return _averaged(kind, x, ids, count)
    whole = _segments(kind, x, ids, count, math.inf if x.dtype.is_floating else x.dtype.max)
    return tf.where(_sizes(x, ids, count) > 0, whole, number(0, x))


@rule(*(f"SparseSegment{kind}{end}" for kind in _AVERAGES for end in ("", "WithNumSegments")))
def segments_of_rows(op: Op, x: Tensor, rows: Tensor, ids: Tensor, *count: Tensor) -> Tensor:
    kind = op.type.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _averaged(kind, tf.gather(x, rows), ids, longs(*count) if count else _count_of(ids))


@rule("Bincount", "DenseBincount")
def count_values(op: Op, values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """A value from `size` on is dropped. Without any weights, each counts once."""
    ids, size = longs(values), longs(size)
    by_row = op.type == "DenseBincount" and rank_of(values) == 2
    rows = size_of(values, 0) if by_row else 1
    places = ids + along(counting(values, 0), 0, 2) * size if by_row else ids
    places = tf.reshape(tf.where(ids < size, places, longs(-1)), [-1])
    ones, is_binary = tf.ones_like(places, weights.dtype), setting(op, "binary_output")
    amounts = ones if is_binary else tf.concat([tf.reshape(weights, [-1]), ones], 0)[: tf.size(ids)]
    totals = tf.math.unsorted_segment_sum(amounts, places, rows * size)
    totals = tf.minimum(totals, 1) if is_binary else totals
    return tf.reshape(totals, [rows, size]) if by_row else totals


def _sizes(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    return along(_segments("Sum", tf.ones_like(ids, tf.int64), ids, count), 0, rank_of(x))


def _averaged(kind: str, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    total = _segments("Sum", x, ids, count)
    if kind == "Sum":
        return total
    sizes = tf.cast(tf.maximum(_sizes(x, ids, count), 1), x.dtype)
    return tf.raw_ops.Div(x=total, y=tf.sqrt(sizes) if kind == "SqrtN" else sizes)


def _count_of(ids: Tensor) -> Tensor:
    return tf.maximum(tf.reduce_max(longs(ids)), -1) + 1


def _segments(kind: str, x: Tensor, ids: Tensor, count: Tensor, far: float = 0) -> Tensor:
    """A minimum starts from `far`, and a maximum from the other end."""
    if x.dtype.is_complex:
        raise Unsupported("it takes complex numbers")
    lowest = x.dtype.min if x.dtype.is_integer else -far
    start = {"Sum": 0, "Prod": 1, "Max": lowest, "Min": far}[kind]
    how = {"Sum": "add", "Prod": "mul"}.get(kind, kind.lower())
    first = _rows_of(start, count, x, ids)
    result = _combined(first, tf.expand_dims(ids, -1), x, how)
    if kind in ("Max", "Min") and x.dtype.is_floating:  # A scatter may skip a NaN.
        result -= _segments("Sum", tf.where(tf.math.is_nan(x), x, number(0, x)), ids, count)
    return result


def _rows_of(value: float, count: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """Make `count` rows of one value, each shaped like the part of `x` that one id stands for."""
    inner = list(range(rank_of(ids), rank_of(x)))
    shape = tf.concat([[count], tf.gather(tf.shape(x, tf.int64), longs(inner))], 0)
    like = tf.TensorSpec([None, *(x.shape[axis] for axis in inner)], x.dtype)
    return onnx_op("Expand", number(value, x), shape, like=like)


def _combined(x: Tensor, indices: Tensor, updates: Tensor, how: str) -> Tensor:
    """Use ScatterElements: ONNX Runtime's ScatterND writes repeated rows from several threads."""
    if x.dtype in (tf.bool, tf.float16):
        wide, changes = tf.cast(x, tf.float32), tf.cast(updates, tf.float32)
        return tf.cast(_combined(wide, indices, changes, how), x.dtype)
    last = rank_of(indices) - 1
    if not (depth := indices.shape[last]):
        raise Unsupported("the number of axes that it indexes is not fixed")

    def as_matrix(tensor: Tensor, axis: int) -> Tensor:
        like = tf.TensorSpec([None, None], tensor.dtype)
        return onnx_op("Flatten", tensor, like=like, axis=axis)

    shape, coordinates = tf.shape(x, tf.int64), as_matrix(longs(indices), last)
    rows = tf.gather(coordinates, [0], axis=1)
    for axis in range(1, depth):
        rows = rows * tf.gather(shape, axis) + tf.gather(coordinates, [axis], axis=1)
    matrix, changes = as_matrix(x, depth), as_matrix(updates, last)
    places = onnx_op("Expand", rows, tf.shape(changes, tf.int64), like=coordinates)
    result = onnx_op("ScatterElements", matrix, places, changes, like=matrix, reduction=how)
    return onnx_op("Reshape", result, shape, like=x, allowzero=1)
