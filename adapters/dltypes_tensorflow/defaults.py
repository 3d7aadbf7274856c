"""The settings of the TensorFlow calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import tensorflow as tf

from dltypes.promotion.calls import Reader, pad_by_axis, resizing, same_window, split_by_count
from dltypes.promotion.namesakes import EXACT, TANH, Setting
from dltypes.protocols.audit import Pad, Window


def _resize(given: Mapping[str, Any]) -> tuple[str, Setting] | None:
    if (method := given["method"]) not in ("nearest", "bilinear"):
        return None
    old, new = given["images"].shape[-3:-1], [int(size) for size in given["size"]]
    return resizing(old, new, method == "nearest", given["antialias"])


def _pad(given: Mapping[str, Any]) -> Pad:
    widths = given["paddings"]
    return pad_by_axis("tensorflow", len(widths), widths, given["mode"], given["constant_values"])


def _window(op: str, given: Mapping[str, Any]) -> Window | None:
    if not isinstance(given["padding"], str) or given["padding"].upper() != "SAME":
        return None
    x = given["input"] if "input" in given else given["value"]
    weights = given.get("filters", given.get("filter"))
    kernel = given["ksize"] if weights is None else weights.shape[:-2]
    strides, is_first = given.get("strides", given.get("stride")), given["data_format"] or ""
    return same_window(
        "tensorflow",
        op,
        x.shape,
        is_first.startswith("NC"),
        kernel,
        strides,
        given.get("dilations"),
    )


_WINDOWS = {
    "conv": "convolution conv1d conv2d conv3d depthwise_conv2d",
    "max_pool": "max_pool max_pool1d max_pool2d max_pool3d",
    "avg_pool": "avg_pool avg_pool1d avg_pool2d avg_pool3d",
}
READERS: dict[Any, Reader] = {
    **{
        getattr(tf.nn, name): partial(_window, op)
        for op, names in _WINDOWS.items()
        for name in names.split()
    },
    tf.pad: _pad,
    tf.nn.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    tf.nn.leaky_relu: lambda given: ("leaky_relu", float(given["alpha"])),
    tf.math.reduce_variance: lambda _: ("var", "n"),
    tf.math.reduce_std: lambda _: ("std", "n"),
    tf.split: lambda g: split_by_count(g["value"].shape, g["num_or_size_splits"], g["axis"]),
    tf.image.resize: _resize,
}
