"""Ops that make or read the parts of a sparse tensor."""

from __future__ import annotations

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule
from dltypes_tensorflow.to_onnx.tensors import counting, longs, rank_of, size_of


def compacted(x: Tensor, is_kept: Tensor) -> list[Tensor]:
    """Return the parts of a sparse tensor that has each row's kept values at its start."""
    places, counts = tf.where(is_kept), longs(is_kept)
    columns = tf.gather_nd(tf.cumsum(counts, -1, exclusive=True), places)
    width = tf.maximum(tf.reduce_max(tf.reduce_sum(counts, -1)), 0)
    shape = tf.concat([tf.shape(x, tf.int64)[:-1], [width]], 0)
    return [tf.concat([places[:, :-1], columns[:, None]], 1), tf.gather_nd(x, places), shape]


@rule("SparseToDense")
def to_dense(op: Op, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    while rank_of(indices) < 2:
        indices = tf.expand_dims(indices, -1)
    updates = tf.broadcast_to(values, [size_of(indices, 0)])
    return tf.tensor_scatter_nd_update(tf.fill(shape, default), indices, updates)


@rule("SparseFillEmptyRows")
def fill_rows(
    op: Op, indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> list[Tensor]:
    """Keep the entries in the order of the rows. tf2onnx puts the new ones last."""
    rows = indices[:, 0]
    is_empty = tf.equal(tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, shape[0]), 0)
    added = tf.pad(tf.where(is_empty), [[0, 0], [0, tf.size(shape) - 1]])
    every = tf.concat([indices, added], 0)
    order = tf.math.top_k(-every[:, 0], tf.shape(every)[0]).indices
    filled = tf.concat([values, tf.fill([size_of(added, 0)], default)], 0)
    places = longs(tf.math.invert_permutation(order)[: tf.size(rows)])
    return [tf.gather(every, order), tf.gather(filled, order), is_empty, places]


@rule("DenseToDenseSetOperation")
def combine_sets(op: Op, a: Tensor, b: Tensor) -> list[Tensor]:
    if not a.dtype.is_integer:
        raise Unsupported("it compares strings")
    both = tf.concat([a, b], -1)
    members = tf.reverse(tf.math.top_k(both, tf.shape(both)[-1]).values, [-1])
    is_first = tf.equal(counting(both, -1), 0) | tf.not_equal(members, tf.roll(members, 1, -1))
    in_a, in_b = (tf.reduce_any(tf.equal(members[..., None], x[..., None, :]), -1) for x in (a, b))
    wanted = {b"a-b": ~in_b, b"b-a": ~in_a, b"intersection": in_a & in_b, b"union": in_a | in_b}
    return compacted(members, is_first & wanted[op.get_attr("set_operation")])
