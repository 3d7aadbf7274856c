"""Moving the channels, and convolutions and pooling with the channels last and no padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from dltypes.lowering.layout import to_first, to_last


def channels_first(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, to_first(x.shape.rank))


def channels_last(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, to_last(x.shape.rank))


def max_pool(x: Any, kernel: Sequence[int], strides: Sequence[int]) -> Any:
    return tf.nn.max_pool(x, kernel, strides, "VALID")


def sum_pool(x: Any, kernel: Sequence[int], strides: Sequence[int]) -> Any:
    return tf.nn.avg_pool(x, kernel, strides, "VALID") * math.prod(kernel)


def exact_max_pool(x: Any, kernel: Sequence[int], strides: Sequence[int]) -> Any:
    """The kernel skips a NaN, and gives the lowest finite number for a window that is all -inf."""
    pooled, lowest = max_pool(x, kernel, strides), x.dtype.min

    def corrected() -> Any:
        # 0 for -inf, NaN for NaN, and positive for any other number.
        marks = tf.nn.relu(tf.stop_gradient(x) * 0.5 - lowest)
        shares = tf.nn.avg_pool(marks, kernel, strides, "VALID")
        return tf.where(shares > 0, pooled, tf.math.log(shares))

    # The correction takes several passes, so it runs only where there is a NaN or such a window.
    is_right = (tf.nn.l2_loss(x) >= 0) & (tf.reduce_min(pooled) > lowest)
    return tf.cond(is_right, lambda: pooled, corrected)


def convolved(
    x: Any, kernel: Any, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Any:
    if len(strides) == 1:
        return convolved(x[:, None], kernel[None], [*strides] * 2, [1, *dilations], groups)[:, 0]
    if set(dilations) != {1}:
        # TensorFlow has no gradient on the CPU for a dilated kernel, and zeros between its taps
        # would spread a NaN. LiteRT's converter makes one dilated convolution of this form.
        ones = [1] * len(strides)
        dense = tf.nn.with_space_to_batch(
            x, dilations, "VALID", lambda blocks, *_: convolved(blocks, kernel, ones, ones, groups)
        )
        steps = [slice(None, None, stride) for stride in strides]
        return dense if set(strides) == {1} else dense[:, *steps]
    convolve = partial(
        tf.nn.conv2d if len(strides) == 2 else tf.nn.conv3d,
        strides=[1, *strides, 1],
        padding="VALID",
    )
    if groups == 1:
        return convolve(x, kernel)
    if len(strides) == 2 and kernel.shape[2] == 1 and strides[0] == strides[1]:
        each = tf.reshape(kernel, [*kernel.shape[:2], groups, -1])
        return tf.nn.depthwise_conv2d(x, each, [1, *strides, 1], "VALID")
    return tf.concat([*map(convolve, tf.split(x, groups, -1), tf.split(kernel, groups, -1))], -1)
