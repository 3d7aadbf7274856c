"""The table of rules, and what they build with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_onnx.from_tensorflow.refusals import Unsupported
from dltypes_onnx.from_tensorflow.region import Region, known

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

# ONNX Runtime has no Where for these.
_SELECTED_AS = {
    **dict.fromkeys([tf.int8, tf.int16, tf.uint16], tf.int32),
    **dict.fromkeys([tf.uint32, tf.uint64], tf.int64),
}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def longs(values: Any) -> Any:
    return tf.cast(values, tf.int64) if tf.is_tensor(values) else tf.constant(values, tf.int64)


def where(region: Region, condition: Any, a: Any, b: Any) -> Any:
    """tf2onnx multiplies by the mask, which lets a NaN of the other side through."""
    if a.dtype == tf.bool:
        return (condition & a) | (~condition & b)
    if wide := _SELECTED_AS.get(a.dtype):
        return tf.cast(where(region, condition, tf.cast(a, wide), tf.cast(b, wide)), a.dtype)
    return region.op("Where", condition, a, b, like=tf.where(condition, a, b))


def item_at(vector: Any, index: int) -> Any:
    if (values := known(vector)) is not None:
        return longs(values[index])
    if vector.op.type == "Pack":
        item = vector.op.inputs[index]
        return longs(item if (value := known(item)) is None else value)
    return longs(tf.gather(vector, index))


def vector_of(items: Any) -> Any:
    values = [known(item) if tf.is_tensor(item) else item for item in items]
    return tf.stack(items) if any(value is None for value in values) else longs(np.array(values))


def rank_of(x: Any) -> int:
    if x.shape.rank is None:
        raise Unsupported("the rank of an operand is not known")
    return int(x.shape.rank)


def counting(x: Any, axis: int) -> Any:
    """The indices along an axis."""
    return tf.range(tf.gather(tf.shape(x, tf.int64), axis % rank_of(x)))
