from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dltypes.core.device import parse_device
from dltypes.core.dtype import DType
from dltypes.promotion.ops import OPERATORS
from dltypes.protocols import Array
from dltypes_tensorflow.exchange import find

_SPECIAL: dict[str, Callable[..., Any]] = {
    "where": lambda a, b: tf.where([True, False], a, b),
    "concat": lambda a, b: tf.concat([a, b], 0),
    **{op: getattr(tf, f"reduce_{op}") for op in ("sum", "prod", "mean", "max", "min")},
    "var": tf.math.reduce_variance,
    "std": tf.math.reduce_std,
    "cumulative_sum": tf.cumsum,
    "argsort": tf.argsort,
    "nonzero": tf.where,
    "asarray": tf.constant,
    "full": lambda value: tf.fill([2], value),
    "arange": tf.range,
    "zeros": lambda: tf.zeros(2),
    "ones": lambda: tf.ones(2),
    "eye": lambda: tf.eye(2),
    "linspace": lambda: tf.linspace(0.0, 1.0, 2),
}


def enter(mode: str, device: str) -> None:
    if device == "cpu":
        tf.config.set_visible_devices([], "GPU")
    find(parse_device(device))
    tf.debugging.disable_traceback_filtering()
    if mode == "tensorflow-numpy":
        tf.experimental.numpy.experimental_enable_numpy_behavior()


def tensor(array: Array, weak: bool) -> Any:
    return tf.constant(array)


def function(op: str) -> Callable[..., Any]:
    return _SPECIAL.get(op) or (OPERATORS[op][1] if op in OPERATORS else getattr(tf.math, op))


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    return function(op)(*operands), False
