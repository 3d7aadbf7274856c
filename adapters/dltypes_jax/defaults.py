"""The settings of the JAX calls whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dltypes.promotion.calls import Reader, median_by_mean, resizing, split_by_count
from dltypes.promotion.namesakes import EXACT, TANH, Setting


def _resize(given: Mapping[str, Any]) -> tuple[str, Setting] | None:
    method = given["method"]
    method = jax.image.ResizeMethod.from_string(method) if isinstance(method, str) else method
    if method.name not in ("NEAREST", "LINEAR"):
        return None
    return resizing(
        given["image"].shape, given["shape"], method.name == "NEAREST", given["antialias"]
    )


def _spread(op: str) -> Reader:
    return lambda given: None if given["ddof"] or given.get("correction") else (op, "n")


READERS: dict[Any, Reader] = {
    jax.nn.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    jax.nn.leaky_relu: lambda given: ("leaky_relu", float(given["negative_slope"])),
    jnp.var: _spread("var"),
    jnp.std: _spread("std"),
    jnp.median: lambda g: median_by_mean(g["a"].shape, g["axis"]),
    jnp.split: lambda g: split_by_count(g["ary"].shape, g["indices_or_sections"], g["axis"]),
    jax.image.resize: _resize,
}
