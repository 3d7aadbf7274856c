"""The settings of the JAX calls whose namesakes have other defaults."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dltypes.promotion.calls import (
    Reader,
    median_by_mean,
    pad_by_axis,
    resizing,
    same_window,
    split_by_count,
)
from dltypes.promotion.namesakes import AWAY, DIVIDEND, EXACT, TANH, TO_ZERO, Setting
from dltypes.protocols.audit import Default, Pad, Window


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


def _division(topic: str, setting: str, *names: str) -> Reader:
    return lambda given: Default("jax", topic, setting, [given[name] for name in names])


def _whole_quotient(given: Mapping[str, Any]) -> Default | None:
    is_whole = jnp.issubdtype(jnp.result_type(given["x"]), jnp.integer)
    return Default("jax", "lax.div", TO_ZERO, [given["x"], given["y"]]) if is_whole else None


def _round(given: Mapping[str, Any]) -> Default | None:
    is_away = given["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO
    return Default("jax", "lax.round", AWAY, [given["x"]]) if is_away else None


def _pad(given: Mapping[str, Any]) -> Pad | None:
    options = given["kwargs"]
    if options.get("reflect_type") == "odd":
        return None
    rank, value = jnp.ndim(given["array"]), options.get("constant_values")
    return pad_by_axis("jax", rank, given["pad_width"], given["mode"], value)


def _is_same(given: Mapping[str, Any]) -> bool:
    return isinstance(given["padding"], str) and given["padding"].upper() == "SAME"


def _conv(given: Mapping[str, Any]) -> Window | None:
    if not _is_same(given) or max(given["lhs_dilation"] or [1]) > 1:
        return None
    shapes = given["lhs"].shape, given["rhs"].shape
    layouts = jax.lax.conv_dimension_numbers(*shapes, given["dimension_numbers"])[:2]
    image, kernel = ([s[axis] for axis in axes] for s, axes in zip(shapes, layouts, strict=True))
    strides, dilations = given["window_strides"], given["rhs_dilation"]
    return same_window("jax", "conv", image, True, kernel[2:], strides, dilations)


def _pool(op: str, given: Mapping[str, Any]) -> Window | None:
    if not _is_same(given):
        return None
    kernel = given["window_shape"]
    shape = (1, *given["inputs"].shape[-len(kernel) - 1 :])
    window = same_window("jax", op, shape, False, kernel, given["strides"])
    return window._replace(counts_padding=given.get("count_include_pad", False))


def _epsilon(topic: str) -> Reader:
    return lambda given: (topic, given["self"].epsilon)


def readers() -> dict[Any, Reader]:
    """With those of Flax, if it is in use."""
    found = dict(_READERS)
    for flax in filter(None, map(sys.modules.get, ("flax.linen", "flax.nnx"))):
        found |= {getattr(flax, op): partial(_pool, op) for op in ("max_pool", "avg_pool")}
        for kind in ("Layer", "Batch", "Group"):
            found[getattr(flax, f"{kind}Norm").__call__] = _epsilon(f"{kind.lower()}_norm")
    return found


_READERS: dict[Any, Reader] = {
    jnp.fmod: _division("fmod", DIVIDEND, "x1", "x2"),
    jax.lax.rem: _division("lax.rem", DIVIDEND, "x", "y"),
    jax.lax.div: _whole_quotient,
    jax.lax.round: _round,
    jnp.pad: _pad,
    jax.lax.conv_general_dilated: _conv,
    jax.nn.gelu: lambda given: ("gelu", TANH if given["approximate"] else EXACT),
    jax.nn.leaky_relu: lambda given: ("leaky_relu", float(given["negative_slope"])),
    jnp.var: _spread("var"),
    jnp.std: _spread("std"),
    jnp.median: lambda g: median_by_mean(g["a"].shape, g["axis"]),
    jnp.split: lambda g: split_by_count(g["ary"].shape, g["indices_or_sections"], g["axis"]),
    jax.image.resize: _resize,
}
