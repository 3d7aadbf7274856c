"""The table of rules, and what they build with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.protocols import Array
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import known

Rule = Callable[..., Any]
RULES: dict[str, list[Rule]] = {}


def rule(*ops: str, is_first: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            own = RULES.setdefault(op, [])
            own.insert(0 if is_first else len(own), function)
        return function

    return register


def again(op: Any, *inputs: Any, **changes: Any) -> list[Any]:
    """The same op on other operands. The attributes that name their dtypes follow from them."""
    typed = {each.type_attr for each in op.op_def.input_arg}
    attributes = {key: value for key, value in op.node_def.attr.items() if key not in typed}
    attributes |= {key: tf.compat.v1.AttrValue(**value) for key, value in changes.items()}
    return list(op.graph.create_op(op.type, list(inputs), attrs=attributes).outputs)


def setting(op: Any, name: str, default: Any = None) -> Any:
    """An attribute that some versions of the op lack."""
    return op.get_attr(name) if name in op.node_def.attr else default


def fixed(x: Any, what: str) -> Array:
    if (values := known(x)) is None:
        raise Unsupported(f"its {what} is not a constant")
    return values


def longs(values: Any) -> Any:
    return tf.cast(values, tf.int64) if tf.is_tensor(values) else tf.constant(values, tf.int64)


def number(value: float, like: Any) -> Any:
    return tf.constant(np.array(value).astype(like.dtype.as_numpy_dtype))


def item_at(vector: Any, index: int) -> Any:
    if (values := known(vector)) is not None:
        return longs(values[index])
    if vector.op.type == "Pack":
        item = vector.op.inputs[index]
        return longs(item if (value := known(item)) is None else value)
    return longs(tf.gather(vector, index))


def vector_of(items: Any) -> Any:
    values = [known(item) if tf.is_tensor(item) else item for item in items]
    if any(value is None for value in values):
        return tf.stack([*map(longs, items)])
    return longs(np.array(values))


def rank_of(x: Any) -> int:
    if x.shape.rank is None:
        raise Unsupported("the rank of an operand is not known")
    return int(x.shape.rank)


def size_of(x: Any, axis: int) -> Any:
    size = x.shape[axis := axis % rank_of(x)]
    return tf.gather(tf.shape(x, tf.int64), axis) if size is None else longs(size)


def counting(x: Any, axis: int) -> Any:
    """The indices along an axis."""
    return tf.range(size_of(x, axis))


def along(vector: Any, axis: int, rank: int) -> Any:
    """Shaped to broadcast along that axis."""
    for _ in range(rank - 1 - axis % rank):
        vector = tf.expand_dims(vector, -1)
    return vector


def above(x: Any, floor: float) -> Any:
    """With `floor` for a NaN too, as when a kernel starts from that and compares."""
    return tf.where(x > number(floor, x), x, number(floor, x))
