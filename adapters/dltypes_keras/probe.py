"""Keras is imported late: its backend is chosen on import, and the rules are for TensorFlow's."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.errors import UsageError
from dltypes.promotion.array_api import array_api_op
from dltypes.promotion.ops import OPERATORS, OPS
from dltypes.protocols import Array

NAMES = {
    "remainder": "mod",
    "pow": "power",
    "bitwise_right_shift": "right_shift",
    "asarray": "convert_to_tensor",
}
LOGICAL = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_invert": "logical_not",
}


def enter(mode: str, device: str) -> None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import tensorflow as tf

    if device == "cpu":
        tf.config.set_visible_devices([], "GPU")
    elif not tf.config.list_physical_devices("GPU"):
        raise UsageError(f"Keras finds no {device} device")


def tensor(array: Array, weak: bool) -> Any:
    from keras import ops

    return ops.convert_to_tensor(array)


@cache
def function(op: str) -> Callable[..., Any]:
    from keras import ops

    if OPS[op] == "layer":
        return _layers()[op]
    if op == "concat":
        return lambda a, b: ops.concatenate([a, b])
    if op == "where":
        return lambda a, b: ops.where([True, False], a, b)
    if op in LOGICAL:
        on_bools, otherwise = getattr(ops, LOGICAL[op]), getattr(ops, op)
        return lambda *xs: (on_bools if all(map(_is_bool, xs)) else otherwise)(*xs)
    named: Callable[..., Any] | None = getattr(ops, NAMES.get(op, op), None)
    return named if named and (op in NAMES or op in OPERATORS) else array_api_op(ops, op)


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or bool(getattr(value, "dtype", None) == "bool")


def _layers() -> dict[str, Callable[..., Any]]:
    from keras import layers, losses

    return {
        "linear": lambda x: layers.Dense(2)(x),
        "conv": lambda x: layers.Conv1D(2, 1)(x),
        "embedding": lambda _: layers.Embedding(2, 2)(np.array([0])),
        "attention": lambda x: layers.Attention()([x, x]),
        "layer_norm": lambda x: layers.LayerNormalization()(x),
        "batch_norm": lambda x: layers.BatchNormalization()(x),
        "softmax": lambda x: layers.Softmax()(x),
        "gelu": lambda x: layers.Activation("gelu")(x),
        "max_pool": lambda x: layers.MaxPooling1D()(x),
        "mse_loss": lambda x: losses.MeanSquaredError()(x, x),
        "cross_entropy": lambda x: losses.SparseCategoricalCrossentropy()(np.array([0, 1]), x[0]),
    }


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    import keras

    keras.config.set_dtype_policy(f"mixed_{mixed}" if mixed else "float32")
    return function(op)(*operands), False
