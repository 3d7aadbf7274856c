"""Sizes as the arguments of TensorFlow's ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dltypes.lowering.measured import Measured


def scalar(size: Any) -> Any:
    return size.tensor if isinstance(size, Measured) else tf.constant(size, tf.int64)


def vector(sizes: Sequence[Any]) -> Any:
    """For an op's argument. int32 is what every op, and LiteRT, takes."""
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(list(sizes), tf.int32)
    return tf.stack(
        [size if isinstance(size, int) else tf.cast(size.tensor, tf.int32) for size in sizes]
    )


def fixed(sizes: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in sizes]
