"""Random numbers. tf2onnx gives every node without a seed the same one, and so the same draws."""

from __future__ import annotations

import math
import zlib
from typing import Any

import tensorflow as tf

from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule
from dltypes_tensorflow.to_onnx.tensors import longs, number, rank_of, size_of

# A seed is a float32, which holds whole numbers below this.
_SEEDS = 1 << 24


def _drawn(op: Op, kind: str, shape: Any, dtype: tf.DType) -> Tensor:
    seeds = op.get_attr("seed"), op.get_attr("seed2")
    seed = float(zlib.crc32(str(seeds).encode()) % _SEEDS) if any(seeds) else None
    zeros = tf.fill(shape, tf.zeros([], dtype))
    return onnx_op(f"Random{kind}Like", zeros, like=zeros, seed=seed)


@rule("RandomUniform", "RandomStandardNormal")
def floats(op: Op, shape: Tensor) -> Tensor:
    dtype, kind = op.outputs[0].dtype, "Uniform" if op.type == "RandomUniform" else "Normal"
    if dtype != tf.float16:
        return _drawn(op, kind, shape, dtype)
    wide = _drawn(op, kind, shape, tf.float32)
    # Rounding to the nearest would reach 1.
    return tf.cast(tf.floor(wide * 1024) / 1024 if kind == "Uniform" else wide, dtype)


@rule("RandomUniformInt")
def integers(op: Op, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    span = tf.cast(high, tf.float64) - tf.cast(low, tf.float64)
    if low.dtype == tf.int64:  # Large limits may be closer than float64 resolves.
        span = tf.where(high - low > 0, tf.cast(high - low, tf.float64), span)
    steps = tf.cast(_drawn(op, "Uniform", shape, tf.float64) * span, tf.uint64)
    return low + tf.cast(steps, low.dtype)


@rule("RandomShuffle")
def shuffle(op: Op, x: Tensor) -> Tensor:
    if not rank_of(x):
        return x
    keys = _drawn(op, "Uniform", [size_of(x, 0)], tf.float64)
    return tf.gather(x, tf.math.top_k(keys, tf.size(keys)).indices)


@rule("Multinomial")
def categorical(op: Op, logits: Tensor, count: Tensor) -> Tensor:
    """Invert the cumulative distribution. A logit that is not finite is never drawn."""
    wide = tf.cast(logits, tf.float64)
    bounds = tf.cumsum(tf.nn.softmax(tf.where(wide < math.inf, wide, number(-math.inf, wide))), 1)
    draws = _drawn(op, "Uniform", [size_of(logits, 0), longs(count)], tf.float64)
    is_below = bounds[:, None, :] <= (draws * bounds[:, -1:])[:, :, None]
    return tf.cast(tf.reduce_sum(longs(is_below), 2), op.outputs[0].dtype)
