"""The settings of the TensorFlow calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dltypes.promotion.calls import Reader, resizing, split_by_count
from dltypes.promotion.namesakes import EXACT, TANH, Setting


def _resize(given: Mapping[str, Any]) -> tuple[str, Setting] | None:
    if (method := given["method"]) not in ("nearest", "bilinear"):
        return None
    old, new = given["images"].shape[-3:-1], [int(size) for size in given["size"]]
    return resizing(old, new, method == "nearest", given["antialias"])


READERS: dict[Any, Reader] = {
    tf.nn.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    tf.nn.leaky_relu: lambda given: ("leaky_relu", float(given["alpha"])),
    tf.math.reduce_variance: lambda _: ("var", "n"),
    tf.math.reduce_std: lambda _: ("std", "n"),
    tf.split: lambda g: split_by_count(g["value"].shape, g["num_or_size_splits"], g["axis"]),
    tf.image.resize: _resize,
}
