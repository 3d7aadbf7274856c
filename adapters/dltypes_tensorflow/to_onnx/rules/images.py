"""Change the colours of images."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_tensorflow.to_onnx.region import Region
from dltypes_tensorflow.to_onnx.rules.table import number, rule


@rule("AdjustContrastv2")
def contrast(region: Region, op: Any, x: Any, factor: Any) -> Any:
    mean = tf.reduce_mean(x, [-3, -2], keepdims=True)
    return (x - mean) * tf.cast(factor, x.dtype) + mean


def _extremes(x: Any) -> tuple[Any, Any]:
    return tf.reduce_min(x, -1, keepdims=True), tf.reduce_max(x, -1, keepdims=True)


@rule("AdjustSaturation")
def saturation(region: Region, op: Any, x: Any, factor: Any) -> Any:
    low, high = _extremes(x)
    old = tf.where(high > 0, (high - low) / high, number(0, x))
    chroma = tf.clip_by_value(old * tf.cast(factor, x.dtype), 0, 1) * high
    return high - chroma * tf.math.divide_no_nan(high - x, high - low)


@rule("AdjustHue")
def hue(region: Region, op: Any, x: Any, turn: Any) -> Any:
    """In sixths of the circle, on which red lies at 0, green at 2 and blue at 4."""
    low, high = _extremes(x)
    red, green, blue = tf.split(x, 3, -1)
    is_red, is_green = tf.equal(red, high), tf.equal(green, high)
    lean = tf.where(is_red, green - blue, tf.where(is_green, blue - red, red - green))
    base = tf.where(is_red, number(0, x), tf.where(is_green, number(2, x), number(4, x)))
    angle = (base + tf.math.divide_no_nan(lean, high - low)) % 6 + tf.cast(turn, x.dtype) * 6
    opposite = tf.abs((angle - np.array([0, 2, 4], x.dtype.as_numpy_dtype)) % 6 - 3)
    return tf.where(opposite >= 2, high, low + tf.maximum(opposite - 1, 0) * (high - low))
