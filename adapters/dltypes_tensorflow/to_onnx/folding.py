"""Compute small constants now, because tf2onnx needs axes, pads and orders to be constants."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from dltypes_tensorflow.to_onnx.region import Region, known

_MAX_RESULT = 1024


def folded(region: Region, op: tf.Operation) -> list[tf.Tensor] | None:
    may_measure = op.type in ("Shape", "Rank", "Size", "StridedSlice")
    if may_measure and (value := _from_static_shape(region, op)) is not None:
        return [tf.constant(value, op.outputs[0].dtype)]
    counts = [x.shape.num_elements() for x in op.outputs]
    if not op.inputs or op.op_def.is_stateful or any(n is None or n > _MAX_RESULT for n in counts):
        return None
    arrays = [known(x) for x in op.inputs]
    if any(array is None for array in arrays):
        return None
    try:
        results = _computed(op, arrays)
    except (tf.errors.OpError, TypeError, ValueError, AttributeError):
        return None  # It may be in a branch that never runs.
    return [tf.constant(a, x.dtype) for a, x in zip(results, op.outputs, strict=True)]


def _from_static_shape(region: Region, op: tf.Operation) -> Any:
    x = op.inputs[0]
    if op.type == "Rank":
        return x.shape.rank
    if op.type == "Size":
        return x.shape.num_elements()
    if op.type == "Shape":
        return x.shape.as_list() if x.shape.is_fully_defined() else None
    bounds = [known(bound) for bound in op.inputs[1:]]
    producer = region.producer(x)
    if producer.type != "Shape" or not x.shape.is_fully_defined() or any(b is None for b in bounds):
        return None
    dims = [-1 if size is None else size for size in producer.inputs[0].shape]
    (picked,) = _computed(op, [dims, *bounds])
    return picked if (picked >= 0).all() else None


def _computed(op: tf.Operation, arrays: list[Any]) -> list[Any]:
    definition = op.op_def
    with context.eager_mode(), tf.device("/cpu:0"):
        rest = [tf.constant(a, x.dtype) for a, x in zip(arrays, op.inputs, strict=True)]
        arguments, implied = {}, set()
        for each in definition.input_arg:
            count = op.get_attr(each.number_attr) if each.number_attr else 1
            arguments[each.name], rest = rest[:count] if each.number_attr else rest[0], rest[count:]
            implied |= {each.number_attr, each.type_attr, each.type_list_attr}
        arguments |= {a.name: op.get_attr(a.name) for a in definition.attr if a.name not in implied}
        return [x.numpy() for x in tf.nest.flatten(getattr(tf.raw_ops, op.type)(**arguments))]
