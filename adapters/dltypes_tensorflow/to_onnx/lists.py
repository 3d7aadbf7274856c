"""A TensorArray, as one tensor with its items along the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.values import Call, Opaque


@dataclass(frozen=True, eq=False)
class Filled(Opaque):
    items: tf.Tensor


@dataclass(frozen=True, eq=False)
class Reserved(Opaque):
    """Nothing is written yet, so the shape of an item may be unknown."""

    length: tf.Tensor


@dataclass(frozen=True, eq=False)
class Growing(Opaque):
    """A reserved list inside a loop's body, with the index and the item that this step writes."""

    place: int
    written: tuple[tf.Tensor, tf.Tensor] | None = None


def with_item(items: tf.Tensor, index: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    at = tf.reshape(tf.cast(index, tf.int64), [1, 1])
    return onnx_op("ScatterND", items, at, tf.expand_dims(item, 0), like=items)


def zeros_for(length: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros(tf.concat([[length], tf.shape(item)], 0), item.dtype)
    zeros.set_shape(tf.TensorShape([tf.get_static_value(length)]).concatenate(item.shape))
    return zeros


def _items(held: Any) -> tf.Tensor:
    if not isinstance(held, Filled):
        raise Unsupported("the list is read before it is filled")
    return held.items


def _set_item(call: Call, held: Any, index: tf.Tensor, item: Any) -> Sequence[Any]:
    if call.node.attr["resize_if_index_out_of_bounds"].b or not tf.is_tensor(item):
        raise Unsupported("the list has no fixed size, or holds no tensors")
    if isinstance(held, Growing):
        if held.written:
            raise Unsupported("one step writes two items")
        return [replace(held, written=(index, item))]
    items = zeros_for(held.length, item) if isinstance(held, Reserved) else _items(held)
    return [Filled(with_item(items, index, item))]


def _length(call: Call, held: Any) -> Sequence[Any]:
    return [held.length if isinstance(held, Reserved) else tf.shape(_items(held))[0]]


RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "TensorListFromTensor": lambda call, items, shape: [Filled(items)],
    "TensorListReserve": lambda call, shape, length: [Reserved(length)],
    "TensorListStack": lambda call, held, shape: [_items(held)],
    "TensorListGetItem": lambda call, held, at, shape: [tf.gather(_items(held), at)],
    "TensorListGather": lambda call, held, at, shape: [tf.gather(_items(held), at)],
    "TensorListSetItem": _set_item,
    "TensorListLength": _length,
}
