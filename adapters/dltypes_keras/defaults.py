"""The settings of the Keras calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from dltypes.promotion.calls import (
    Reader,
    median_by_mean,
    pad_reader,
    split_by_count,
    window_reader,
)
from dltypes.promotion.namesakes import EXACT, TANH, Setting
from dltypes.protocols.audit import Convention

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


def _layer(given: Mapping[str, Any]) -> tuple[str, Setting] | Convention | None:
    if op := _WINDOWS.get(type(layer := given["self"])):
        return _window(op)({**layer.get_config(), "inputs": given["args"][0]})
    topic = _NORMS.get(type(layer))
    return (topic, layer.epsilon) if topic else None


def _window(op: str) -> Reader:
    """Keras's settings fall back on its config."""
    read = window_reader("keras", op)
    usual = keras.config.image_data_format
    return lambda given: read({**given, "data_format": given["data_format"] or usual()})


READERS: dict[Any, Reader] = {
    keras.ops.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    keras.ops.leaky_relu: lambda given: ("leaky_relu", float(given["negative_slope"])),
    keras.ops.var: lambda _: ("var", "n"),
    keras.ops.std: lambda _: ("std", "n"),
    keras.ops.median: lambda g: median_by_mean(g["x"].shape, g["axis"]),
    keras.ops.split: lambda g: split_by_count(g["x"].shape, g["indices_or_sections"], g["axis"]),
    keras.ops.pad: pad_reader("keras", "x", "pad_width"),
    keras.ops.conv: _window("conv"),
    keras.ops.depthwise_conv: _window("conv"),
    keras.ops.max_pool: _window("max_pool"),
    keras.ops.average_pool: _window("avg_pool"),
    keras.layers.Layer.__call__: _layer,
}
