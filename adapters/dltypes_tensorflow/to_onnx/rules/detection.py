"""Choose among boxes, and among the labels of a sequence."""

from __future__ import annotations

import math

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.sparse import compacted
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule
from dltypes_tensorflow.to_onnx.tensors import counting, longs, size_of


@rule("NonMaxSuppressionV2")
def suppress(op: Op, boxes: Tensor, scores: Tensor, count: Tensor, overlap: Tensor) -> Tensor:
    """A score of -inf is never chosen."""
    return tf.image.non_max_suppression(boxes, scores, count, overlap, scores.dtype.min)


@rule("NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5")
def suppress_hard(op: Op, boxes: Tensor, *rest: Tensor) -> None:
    if boxes.dtype != tf.float32:
        raise Unsupported("ONNX takes its boxes only in float32")
    # tf2onnx cuts the sigma to an integer before it checks that.
    if op.type == "NonMaxSuppressionV5" and fixed(rest[-1], "soft_nms_sigma") != 0:
        raise Unsupported("ONNX has no soft suppression")


@rule("CombinedNonMaxSuppression")
def suppress_by_class(op: Op, boxes: Tensor, scores: Tensor, *limits: Tensor) -> list[Tensor]:
    """tf2onnx pads with scores of 0 before it sorts, and so loses the boxes with less."""
    if boxes.shape[2] != 1:
        raise Unsupported("ONNX has only boxes that the classes share")
    each, total, overlap, least = longs(limits[0]), longs(limits[1]), *limits[2:]
    boxes, by_class = boxes[:, :, 0], tf.transpose(scores, [0, 2, 1])
    images, classes, count = (size_of(by_class, axis) for axis in range(3))
    like = tf.TensorSpec([None, 3], tf.int64)
    chosen = onnx_op("NonMaxSuppression", boxes, by_class, each, overlap, least, like=like)
    nothing = tf.fill([images, classes, count], -math.inf)
    kept = tf.tensor_scatter_nd_update(nothing, chosen, tf.gather_nd(by_class, chosen))
    total = tf.minimum(total, each * classes) if op.get_attr("pad_per_class") else total
    rows = tf.concat(
        [tf.reshape(kept, [images, classes * count]), tf.fill([images, total], -math.inf)], 1
    )
    best, places = tf.math.top_k(rows, tf.cast(total, tf.int32), index_type=tf.int64)
    is_real = best > -math.inf
    corners = tf.gather(boxes, places % count, axis=1, batch_dims=1)
    corners = tf.clip_by_value(corners, 0, 1) if op.get_attr("clip_boxes") else corners
    return [
        tf.where(is_real[..., None], corners, 0.0),
        tf.where(is_real, best, 0.0),
        tf.where(is_real, tf.cast(places // count, tf.float32), 0.0),
        tf.reduce_sum(tf.cast(is_real, tf.int32), 1),
    ]


@rule("CTCGreedyDecoder")
def decode(op: Op, logits: Tensor, lengths: Tensor) -> list[Tensor]:
    if (blank := op.get_attr("blank_index")) < 0:
        blank += size_of(logits, 2)
    labels = tf.transpose(tf.argmax(logits, 2))
    is_inside = counting(logits, 0) < tf.expand_dims(longs(lengths), 1)
    is_kept = is_inside & tf.not_equal(labels, blank)
    if op.get_attr("merge_repeated"):
        previous = tf.pad(labels, [[0, 0], [1, 0]], constant_values=-1)[:, :-1]
        is_kept &= tf.not_equal(labels, previous)
    best = tf.where(is_inside, tf.transpose(tf.reduce_max(logits, 2)), tf.zeros([], logits.dtype))
    return [*compacted(labels, is_kept), -tf.reduce_sum(best, 1, keepdims=True)]
