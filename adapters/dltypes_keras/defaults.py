"""The settings of the Keras calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from dltypes.promotion.calls import Reader, median_by_mean, split_by_count
from dltypes.promotion.namesakes import EXACT, TANH, Setting

_NORMS = {
    keras.layers.LayerNormalization: "layer_norm",
    keras.layers.BatchNormalization: "batch_norm",
    keras.layers.GroupNormalization: "group_norm",
}


def _layer(given: Mapping[str, Any]) -> tuple[str, Setting] | None:
    topic = _NORMS.get(type(layer := given["self"]))
    return (topic, layer.epsilon) if topic else None


READERS: dict[Any, Reader] = {
    keras.ops.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    keras.ops.leaky_relu: lambda given: ("leaky_relu", float(given["negative_slope"])),
    keras.ops.var: lambda _: ("var", "n"),
    keras.ops.std: lambda _: ("std", "n"),
    keras.ops.median: lambda g: median_by_mean(g["x"].shape, g["axis"]),
    keras.ops.split: lambda g: split_by_count(g["x"].shape, g["indices_or_sections"], g["axis"]),
    keras.layers.Layer.__call__: _layer,
}
