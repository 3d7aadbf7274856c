"""The settings of a torch call whose namesakes have other defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dltypes.promotion import namesakes
from dltypes.promotion.calls import per_axis, resizing
from dltypes.promotion.padding import MODES
from dltypes.protocols.audit import Convention, Default, Pad, Window

_NORMS = ("layer_norm", "batch_norm", "group_norm")
_MODES = {own: mode for mode, own in MODES["torch"].items()}
_PARAMETERS = {
    "pad": "input pad mode value",
    "fmod": "input other",
    "conv": "input weight bias stride padding dilation",
    "max_pool": "input kernel_size stride padding dilation ceil_mode",
    "avg_pool": "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
}
_WINDOWS = {f"{op}{n}d": (op, n) for op in ("conv", "max_pool", "avg_pool") for n in (1, 2, 3)}


def default_in(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Convention | None:
    """torch's Python functions pass all their settings on by keyword."""
    op, rank = _WINDOWS.get(name, (name, 0))
    given = dict(zip(_PARAMETERS.get(op, "").split(), args, strict=False), **kwargs)
    if rank:
        return _window(op, rank, given)
    if name == "pad":
        return _pad(given)
    if name == "fmod":
        return Default("torch", name, namesakes.DIVIDEND, [given["input"], given["other"]])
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
        found = _resize(x, result, kwargs)
    return found and Default("torch", *found)


def _resize(x: Any, result: Any, kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
    mode = kwargs.get("mode")
    if mode not in ("nearest", "bilinear") or kwargs.get("align_corners"):
        return None
    smooths = bool(kwargs.get("antialias"))
    return resizing(x.shape[2:], result.shape[2:], mode == "nearest", smooths, namesakes.FLOOR)


def _pad(given: Mapping[str, Any]) -> Pad:
    flat = [int(width) for width in given["pad"]]
    pairs = list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    widths = ((0, 0),) * (given["input"].dim() - len(pairs)) + tuple(pairs)
    return Pad("torch", widths, _MODES[given.get("mode", "constant")], given.get("value") or 0)


def _window(op: str, rank: int, given: Mapping[str, Any]) -> Window | None:
    """A padding of "same" is the other frameworks' too, at the one stride that it allows."""
    padding = given.get("padding", 0)
    if isinstance(padding, str) or given.get("ceil_mode") or given.get("divisor_override"):
        return None
    kernel = given["weight"].shape[2:] if op == "conv" else given["kernel_size"]
    strides = given.get("stride") or (1 if op == "conv" else kernel)
    settings = given["input"].shape[-rank:], kernel, strides, given.get("dilation", 1), padding
    sizes, kernel, strides, dilations, padding = (per_axis(each, rank) for each in settings)
    counts = given.get("count_include_pad", op == "avg_pool")
    return Window("torch", op, sizes, kernel, strides, dilations, padding, counts)
