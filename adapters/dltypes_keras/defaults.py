"""The settings of the Keras calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from dltypes.promotion.calls import Reader, median_by_mean, pad_by_axis, same_window, split_by_count
from dltypes.promotion.namesakes import EXACT, TANH, Setting
from dltypes.protocols.audit import Pad, Window

_NORMS = {
    keras.layers.LayerNormalization: "layer_norm",
    keras.layers.BatchNormalization: "batch_norm",
    keras.layers.GroupNormalization: "group_norm",
}
_WINDOWS = {
    getattr(keras.layers, f"{name}{rank}D"): op
    for name, op in (("Conv", "conv"), ("MaxPooling", "max_pool"), ("AveragePooling", "avg_pool"))
    for rank in (1, 2, 3)
} | {keras.layers.DepthwiseConv2D: "conv", keras.layers.SeparableConv2D: "conv"}


def _layer(given: Mapping[str, Any]) -> tuple[str, Setting] | Window | None:
    if op := _WINDOWS.get(type(layer := given["self"])):
        return _window(op, {**layer.get_config(), "inputs": given["args"][0]})
    topic = _NORMS.get(type(layer))
    return (topic, layer.epsilon) if topic else None


def _window(op: str, given: Mapping[str, Any]) -> Window | None:
    if given["padding"].lower() != "same":
        return None
    kernel = given.get("pool_size") or given.get("kernel_size") or given["kernel"].shape[:-2]
    is_first = (given["data_format"] or keras.config.image_data_format()) == "channels_first"
    strides, dilations = given["strides"] or kernel, given.get("dilation_rate")
    return same_window("keras", op, given["inputs"].shape, is_first, kernel, strides, dilations)


def _pad(given: Mapping[str, Any]) -> Pad:
    rank, widths = len(given["x"].shape), given["pad_width"]
    return pad_by_axis("keras", rank, widths, given["mode"], given["constant_values"])


READERS: dict[Any, Reader] = {
    keras.ops.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    keras.ops.leaky_relu: lambda given: ("leaky_relu", float(given["negative_slope"])),
    keras.ops.var: lambda _: ("var", "n"),
    keras.ops.std: lambda _: ("std", "n"),
    keras.ops.median: lambda g: median_by_mean(g["x"].shape, g["axis"]),
    keras.ops.split: lambda g: split_by_count(g["x"].shape, g["indices_or_sections"], g["axis"]),
    keras.ops.pad: _pad,
    keras.ops.conv: partial(_window, "conv"),
    keras.ops.depthwise_conv: partial(_window, "conv"),
    keras.ops.max_pool: partial(_window, "max_pool"),
    keras.ops.average_pool: partial(_window, "avg_pool"),
    keras.layers.Layer.__call__: _layer,
}
