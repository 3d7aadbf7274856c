"""How each framework writes a padding, and a convolution or a pooling that pads in a given way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from dltypes.protocols.audit import Pad, Window

Widths: TypeAlias = Sequence[tuple[int, int]]

ORDERS = {
    "torch": "its widths from the last axis",
    "onnx": "all the beginnings and then all the ends",
    **dict.fromkeys(("numpy", "jax", "tensorflow", "keras"), "its widths from the first axis"),
}
_NUMPY = {mode: mode for mode in ("constant", "reflect", "symmetric", "edge", "wrap")}
_TENSORFLOW = {mode: mode for mode in ("constant", "reflect", "symmetric")}
# From NumPy's name for a mode to the framework's.
MODES = {
    "numpy": _NUMPY,
    "jax": _NUMPY,
    "torch": {
        "constant": "constant",
        "reflect": "reflect",
        "edge": "replicate",
        "wrap": "circular",
    },
    "tensorflow": _TENSORFLOW,
    "keras": _TENSORFLOW,
    "onnx": {mode: mode for mode in _NUMPY if mode != "symmetric"},
}
# Whether an average pooling counts its padding, by default.
COUNTS_PADDING = {"torch": True, "jax": True, "tensorflow": False, "keras": False, "onnx": False}
_PADS = {"numpy": "np.pad", "jax": "jnp.pad", "tensorflow": "tf.pad", "keras": "keras.ops.pad"}
_GATHERS = {
    "torch": "torch.index_select({x}, {axis}, torch.tensor({indices}))",
    "tensorflow": "tf.gather({x}, {indices}, axis={axis})",
    "keras": "keras.ops.take({x}, {indices}, axis={axis})",
}
_UNPADDED = {
    "torch": {
        "conv": "F.conv{rank}d({x}, w, stride={strides})",
        "max_pool": "F.max_pool{rank}d({x}, {kernel}, {strides})",
        "avg_pool": "F.avg_pool{rank}d({x}, {kernel}, {strides})",
        "ones": "torch.ones_like(x)",
    },
    "tensorflow": {
        "conv": 'tf.nn.convolution({x}, w, {strides}, "VALID")',
        "max_pool": 'tf.nn.max_pool({x}, {kernel}, {strides}, "VALID")',
        "avg_pool": 'tf.nn.avg_pool({x}, {kernel}, {strides}, "VALID")',
        "ones": "tf.ones_like(x)",
    },
    "keras": {
        "conv": "keras.ops.conv({x}, w, {strides})",
        "max_pool": "keras.ops.max_pool({x}, {kernel}, {strides})",
        "avg_pool": "keras.ops.average_pool({x}, {kernel}, {strides})",
        "ones": "keras.ops.ones_like(x)",
    },
}


def same_widths(window: Window) -> list[tuple[int, int]]:
    """SAME pads as little as gives `ceil(size / stride)` results, and puts an odd one last."""
    axes = zip(window.sizes, window.extents, window.strides, strict=True)
    totals = (max(0, (-(-n // step) - 1) * step + extent - n) for n, extent, step in axes)
    return [(total // 2, total - total // 2) for total in totals]


def widths_of(window: Window) -> list[tuple[int, int]]:
    return same_widths(window) if window.padding is None else [(p, p) for p in window.padding]


def pad_call(framework: str, pad: Pad, x: str = "x") -> str:
    widths, mode = tuple(pad.widths), MODES[framework].get(pad.mode)
    if framework == "onnx":
        if mode is None:
            return "a Gather for each axis, of the indices that np.pad gives"
        flat = [*(before for before, _ in widths), *(after for _, after in widths)]
        value = f" and the constant_value {pad.value}" if pad.value else ""
        return f'Pad<mode="{mode}"> with the pads {flat}{value}'
    count = _padded_in_torch(pad) if framework == "torch" else len(widths)
    if mode is None or count is None:
        for axis, pair in enumerate(widths):
            indices = f"np.pad(np.arange(x.shape[{axis}]), {pair}, {pad.mode!r})"
            x = _GATHERS[framework].format(x=x, axis=axis, indices=indices) if any(pair) else x
        return x
    options = "" if mode == "constant" else f", mode={mode!r}"
    if pad.value and mode == "constant":
        value = repr(pad.value) if math.isfinite(pad.value) else f"float('{pad.value}')"
        options = f", {'value' if framework == 'torch' else 'constant_values'}={value}"
    if framework == "torch":
        return f"F.pad({x}, {tuple(w for pair in widths[::-1][:count] for w in pair)}{options})"
    return f"{_PADS[framework]}({x}, {widths}{options})"


def _padded_in_torch(pad: Pad) -> int | None:
    """How many of the last axes get widths. Other modes take up to three, after one or two."""
    rank = len(pad.widths)
    count = rank - next((axis for axis, pair in enumerate(pad.widths) if any(pair)), rank - 1)
    if pad.mode == "constant":
        return count
    count = max(count, rank - 2)
    return count if count <= 3 and count < rank else None


def window_call(framework: str, window: Window) -> str:
    """With channels first in torch and ONNX, and last elsewhere."""
    widths, kernel, strides = tuple(widths_of(window)), window.kernel, window.strides
    is_average = window.op == "avg_pool"
    if framework == "onnx":
        return f"AveragePool<count_include_pad={int(window.counts_padding)}>"
    if framework == "jax":
        if window.op == "conv":
            return f"flax.linen.Conv(features, {kernel}, {strides}, padding={widths})"
        counts = f", count_include_pad={window.counts_padding}" if is_average else ""
        return f"flax.linen.{window.op}(x, {kernel}, {strides}, {widths}{counts})"
    rank, codes, none = len(widths), _UNPADDED[framework], ((0, 0),)
    if framework == "torch" and is_average and all(before == after for before, after in widths):
        given = f"{kernel}, {strides}, {tuple(before for before, _ in widths)}"
        return f"F.avg_pool{rank}d(x, {given}, count_include_pad={window.counts_padding})"
    whole = (*none, *none, *widths) if framework == "torch" else (*none, *widths, *none)
    pad = Pad(framework, whole, "constant", -math.inf if window.op == "max_pool" else 0)

    def call(x: str) -> str:
        padded = pad_call(framework, pad, x)
        return codes[window.op].format(x=padded, rank=rank, kernel=kernel, strides=strides)

    if is_average and not window.counts_padding:
        return f"{call('x')} / {call(codes['ones'])}"
    return call("x")
