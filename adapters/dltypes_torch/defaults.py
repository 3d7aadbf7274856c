"""The settings of a torch call whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dltypes.promotion import namesakes
from dltypes.protocols.audit import Default

_NORMS = ("layer_norm", "batch_norm", "group_norm")


def default_in(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Default | None:
    """torch's Python functions pass all their settings on by keyword."""
    x = args[0] if args else kwargs.get("input")
    found: tuple[str, namesakes.Setting] | None = None
    if name == "gelu" and kwargs.get("approximate", "none") == "none":
        found = name, namesakes.EXACT
    elif name in ("var", "std"):
        is_stated = {"correction", "unbiased"} & kwargs.keys() or bool in map(type, args[1:3])
        found = None if is_stated else (name, "n - 1")
    elif name == "median" and x is not None:
        middles = result[0] if isinstance(result, tuple) else result
        found = (name, namesakes.LOWER) if x.numel() // max(middles.numel(), 1) % 2 == 0 else None
    elif name == "split" and isinstance(size := args[1] if args[1:] else None, int):
        found = (name, namesakes.SIZE) if len(result) != size else None
    elif name == "leaky_relu" and "negative_slope" in kwargs:
        found = name, kwargs["negative_slope"]
    elif name in _NORMS and "eps" in kwargs:
        found = name, kwargs["eps"]
    elif name == "interpolate" and x is not None:
        found = _resizing(x.shape[2:], result.shape[2:], kwargs)
    return found and Default("torch", *found)


def _resizing(
    old: Sequence[int], new: Sequence[int], kwargs: Mapping[str, Any]
) -> tuple[str, str] | None:
    sizes, mode = list(zip(old, new, strict=True)), kwargs.get("mode")
    if mode == "nearest" and any(after % before for before, after in sizes):
        return "nearest resize", namesakes.FLOOR
    is_plain = mode == "bilinear" and not (kwargs.get("antialias") or kwargs.get("align_corners"))
    shrinks = any(after < before for before, after in sizes)
    return ("bilinear resize", namesakes.SHARP) if is_plain and shrinks else None
