"""The settings of the TensorFlow calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dltypes.promotion.calls import Reader, pad_reader, resizing, split_by_count, window_reader
from dltypes.promotion.namesakes import EXACT, TANH, Setting


def _resize(given: Mapping[str, Any]) -> tuple[str, Setting] | None:
    if (method := given["method"]) not in ("nearest", "bilinear"):
        return None
    old, new = given["images"].shape[-3:-1], [int(size) for size in given["size"]]
    return resizing(old, new, method == "nearest", given["antialias"])


_WINDOWS = {f"{op}{n}d": op for op in ("conv", "max_pool", "avg_pool") for n in (1, 2, 3)}
_WINDOWS |= {op: op for op in ("max_pool", "avg_pool")}
_WINDOWS |= dict.fromkeys(("convolution", "depthwise_conv2d"), "conv")
READERS: dict[Any, Reader] = {
    **{getattr(tf.nn, name): window_reader("tensorflow", op) for name, op in _WINDOWS.items()},
    tf.pad: pad_reader("tensorflow", "tensor", "paddings"),
    tf.nn.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    tf.nn.leaky_relu: lambda given: ("leaky_relu", float(given["alpha"])),
    tf.math.reduce_variance: lambda _: ("var", "n"),
    tf.math.reduce_std: lambda _: ("std", "n"),
    tf.split: lambda g: split_by_count(g["value"].shape, g["num_or_size_splits"], g["axis"]),
    tf.image.resize: _resize,
}
