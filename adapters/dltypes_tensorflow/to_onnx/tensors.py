"""Make the constants, sizes and indices that rules compute with."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import known


def longs(values: Any) -> tf.Tensor:
    return tf.cast(values, tf.int64) if tf.is_tensor(values) else tf.constant(values, tf.int64)


def number(value: float, like: tf.Tensor) -> tf.Tensor:
    return tf.constant(np.array(value).astype(like.dtype.as_numpy_dtype))


def item_at(vector: tf.Tensor, index: int) -> tf.Tensor:
    if (values := known(vector)) is not None:
        return longs(values[index])
    if vector.op.type == "Pack":
        item = vector.op.inputs[index]
        return longs(item if (value := known(item)) is None else value)
    return longs(tf.gather(vector, index))


def vector_of(items: Any) -> tf.Tensor:
    values = [known(item) if tf.is_tensor(item) else item for item in items]
    if any(value is None for value in values):
        return tf.stack([*map(longs, items)])
    return longs(np.array(values))


def rank_of(x: tf.Tensor) -> int:
    if x.shape.rank is None:
        raise Unsupported("the rank of an operand is not known")
    return int(x.shape.rank)


def size_of(x: tf.Tensor, axis: int) -> tf.Tensor:
    size = x.shape[axis := axis % rank_of(x)]
    return tf.gather(tf.shape(x, tf.int64), axis) if size is None else longs(size)


def counting(x: tf.Tensor, axis: int) -> tf.Tensor:
    """Return the indices along an axis."""
    return tf.range(size_of(x, axis))


def along(vector: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """Shape a vector to broadcast along that axis."""
    for _ in range(rank - 1 - axis % rank):
        vector = tf.expand_dims(vector, -1)
    return vector
