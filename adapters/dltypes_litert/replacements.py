"""Builtin ops in the place of those that LiteRT lacks, or that its converter expands wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

# Abramowitz and Stegun, 7.1.26. The error is below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
# Near 0, where that error would be large beside the value.
_ERF_SERIES = [
    (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(7)
]


def _erf(x: tf.Tensor) -> tf.Tensor:
    size = tf.abs(x)
    far = 1 - tf.math.polyval([*_ERF_TERMS], 1 / (1 + _ERF_SCALE * size)) * tf.exp(-x * x)
    near = x * tf.math.polyval(_ERF_SERIES[::-1], x * x)
    return tf.where(size < 0.5, near, tf.where(x < 0, -far, far))


def _floor_divide(x: tf.Tensor, y: Any) -> tf.Tensor:
    """Exact for int64: each round takes some 22 more bits of the quotient from a float32."""

    def estimate(rest: Any) -> Any:
        quotient = tf.round(tf.cast(rest, tf.float32) / tf.cast(y, tf.float32))
        return tf.cast(tf.clip_by_value(quotient, -(2.0**63), 2.0**63 - 2.0**39), tf.int64)

    first = estimate(x)
    rest = x - first * y
    rest -= rest % y  # Of x itself, this could overflow.
    second = estimate(rest)
    return first + second + estimate(rest - second * y)


def log(x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's is near 88 for an infinity or a NaN. Their root is their logarithm."""
    return tf.where(tf.equal(x - x, 0), tf.math.log(x), tf.sqrt(x))


def _log1p(x: tf.Tensor) -> tf.Tensor:
    """Near 0 it is the series of `2 * atanh(x / (2 + x))`."""
    ratio = x / (2 + x)
    near = ratio * tf.math.polyval([2 / 7, 2 / 5, 2 / 3, 2.0], ratio * ratio)
    return tf.where(tf.abs(x) < 0.25, near, log(1 + x))


def _expm1(x: tf.Tensor) -> tf.Tensor:
    """A NaN takes the branch with `tanh`, which keeps it."""
    return tf.where(tf.abs(x) >= 0.5, tf.exp(x) - 1, tf.tanh(x / 2) * (tf.exp(x) + 1))


def _scatter_update(x: tf.Tensor, rows: Any, updates: tf.Tensor) -> tf.Tensor:
    """The converter multiplies by a mask, which keeps a NaN, and adds up what goes to one row."""
    count, numbers = tf.shape(x)[0], tf.range(tf.shape(updates)[0])
    last = tf.math.unsorted_segment_max(numbers + count, tf.cast(rows[:, 0], tf.int32), count)
    return tf.gather(tf.concat([x, updates], 0), tf.maximum(last, tf.range(count)))


def _scatter_add(x: tf.Tensor, rows: Any, updates: tf.Tensor) -> tf.Tensor:
    """The converter's mask turns an infinity into NaN."""
    return x + tf.scatter_nd(tf.cast(rows, tf.int32), updates, tf.shape(x))


def _in_int32(order: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """LiteRT takes a short integer for a quantized one, and ends the process without its scale."""

    def widened(x: tf.Tensor, y: Any) -> tf.Tensor:
        result = order(tf.cast(x, tf.int32), tf.cast(y, tf.int32))
        return result if result.dtype == tf.bool else tf.cast(result, x.dtype)

    return widened


_ORDERINGS = {
    "Equal": tf.equal,
    "Less": tf.less,
    "LessEqual": tf.less_equal,
    "Maximum": tf.maximum,
    "Minimum": tf.minimum,
    # The lowering keeps the axes that it reduces.
    "Max": partial(tf.reduce_max, keepdims=True),
    "Min": partial(tf.reduce_min, keepdims=True),
}
_SHORT = (tf.int8, tf.uint8, tf.int16, tf.uint16)
_SUMMED = (tf.float32, tf.int32, tf.int64)

# By the op, and the dtype of its first operand.
REPLACEMENTS: dict[tuple[str, Any], Callable[..., Any]] = {
    ("Erf", tf.float32): _erf,
    ("Erfc", tf.float32): lambda x: 1 - _erf(x),
    ("Expm1", tf.float32): _expm1,
    ("Log1p", tf.float32): _log1p,
    ("IsNan", tf.float32): lambda x: tf.not_equal(x, x),
    ("FloorDiv", tf.int64): _floor_divide,
    ("Abs", tf.int64): lambda x: tf.maximum(x, -x),
    **{("Invert", dtype): lambda x: -1 - x for dtype in (tf.int32, tf.int64)},
    **{("TensorScatterUpdate", dtype): _scatter_update for dtype in (*_SUMMED, tf.bool, *_SHORT)},
    **{("TensorScatterAdd", dtype): _scatter_add for dtype in _SUMMED},
    **{(op, dtype): _in_int32(f) for op, f in _ORDERINGS.items() for dtype in _SHORT},
}
