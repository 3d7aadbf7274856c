"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from dltypes.ir.dtypes import FLOAT32
from dltypes_litert.to_onnx.builder import INT64, ints
from dltypes_litert.to_onnx.op import Op, rule, to_first
from dltypes_litert.to_onnx.weights import Unsupported

_SAME = 0


def _along(op: Op, option: str, count: int = 2) -> list[int]:
    return [op.stored.options.get(f"{option}_{axis}", 1) for axis in "dhw"[-count:]]


def _kernel(op: Op, axes: slice) -> list[int]:
    sizes = (op.tensor(1).spec.shape or ())[axes]
    if not sizes or not all(isinstance(size, int) for size in sizes):
        raise Unsupported("its kernel has no fixed size")
    return list(op.tensor(1).sizes[axes])


def _reach(op: Op, kernel: Sequence[int]) -> list[int]:
    pairs = zip(kernel, _along(op, "dilation", len(kernel)), strict=True)
    return [(size - 1) * dilation + 1 for size, dilation in pairs]


def _padding(op: Op, kernel: Sequence[int]) -> dict[str, Any] | None:
    """The attributes that pad as it does. None where ONNX Runtime has none that are right."""
    reach, strides = _reach(op, kernel), _along(op, "stride", len(kernel))
    pairs = list(zip(reach, strides, strict=True))
    if op["padding"] != _SAME:
        return {}
    if all(size == 1 or stride == 1 for size, stride in pairs):
        return {"pads": [*((size - 1) // 2 for size in reach), *(size // 2 for size in reach)]}
    is_plain = reach == list(kernel) and all(size >= stride for size, stride in pairs)
    return {"auto_pad": "SAME_UPPER"} if is_plain else None


def _padded(op: Op, x: ir.Value, kernel: Sequence[int], fill: float = 0) -> ir.Value:
    new, strides = op.new, ints(*_along(op, "stride", len(kernel)))
    past_last = new("Add", new("Mod", new("Sub", new.dims(x, 2, None), ints(1)), strides), ints(1))
    total = new("Max", new("Sub", ints(*_reach(op, kernel)), past_last), ints(0))
    before = new("Div", total, ints(2))
    pads = new.joined(ints(0, 0), before, ints(0, 0), new("Sub", total, before))
    return new("Pad", x, pads, op.number(fill))


@rule("CONV_2D CONV_3D DEPTHWISE_CONV_2D")
def convolve(op: Op) -> ir.Value:
    is_volume, sizes = op.op == "CONV_3D", op.tensor(1).sizes
    channels = (op.tensor().spec.shape or (None,))[-1]
    channels = channels if isinstance(channels, int) and channels else None
    if op.op == "DEPTHWISE_CONV_2D":
        order, groups = [3, 0, 1, 2], channels or sizes[3] // max(op["depth_multiplier"], 1)
    elif is_volume:
        order, groups = [4, 3, 0, 1, 2], 1
    else:
        order, groups = to_first(4), max((channels or 0) // sizes[3], 1)
    op.channels_first(len(order))
    kernel = _kernel(op, slice(0, 3) if is_volume else slice(1, 3))
    padding = _padding(op, kernel)
    result = op.new(
        "Conv",
        op.x() if padding is not None else _padded(op, op.x(), kernel),
        op.transposed(1, order),
        op.bias(2),
        kernel_shape=kernel,
        strides=_along(op, "stride", len(kernel)),
        dilations=_along(op, "dilation", len(kernel)),
        group=groups,
        **padding or {},
    )
    return op.activated(result)


@rule("TRANSPOSE_CONV CONV_3D_TRANSPOSE")
def convolve_transposed(op: Op) -> ir.Value:
    """Its input must be what a convolution would make of the shape that it is given."""
    new, is_volume = op.new, op.op != "TRANSPOSE_CONV"
    op.channels_first(5 if is_volume else 4)
    kernel = _kernel(op, slice(0, 3) if is_volume else slice(1, 3))
    x, weights = op.x(2), op.transposed(1, [4, 3, 0, 1, 2] if is_volume else [3, 0, 1, 2])
    count, reach = len(kernel), ints(*_reach(op, kernel))
    strides, dilations = (_along(op, option, count) for option in ("stride", "dilation"))
    wanted = new("Slice", op.longs(0), ints(1), ints(-1))
    least = np.ones_like(reach) if op["padding"] == _SAME else reach
    new.require(room := new("Sub", wanted, least), "the output must be as large as the kernel")
    steps = new("Add", new("Div", room, ints(*strides)), ints(1))
    new.require_equal(new.dims(x, 2, None), steps, "the input must fit the output's shape")
    attributes: dict[str, Any] = {"strides": strides, "dilations": dilations}
    if (fixed := op.array(0)) is not None:
        spare = (fixed[1:-1] - least) // strides * strides + reach - fixed[1:-1]
        before, after = np.maximum(spare, 0) // 2, np.maximum(spare, 0) - np.maximum(spare, 0) // 2
        attributes["pads"] = [*before.tolist(), *after.tolist()]
        attributes["output_padding"] = np.maximum(-spare, 0).tolist()
        return op.activated(new("ConvTranspose", x, weights, op.bias(3), **attributes))
    x = new("ConvTranspose", x, weights, **attributes)
    extra = new("Sub", new.dims(x, 2, None), wanted)
    cut = new("Div", new("Max", extra, ints(0)), ints(2))
    x = new("Pad", x, new.joined(ints(0, 0), new("Neg", cut), ints(0, 0), new("Sub", cut, extra)))
    if bias := op.bias(3):
        x = new("Add", x, new("Reshape", bias, ints(-1, *[1] * count)))
    return op.activated(x)


@rule("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D")
def pool(op: Op) -> ir.Value:
    op.channels_first()
    new, x, kernel = op.new, op.x(), _along(op, "filter")
    padding = _padding(op, kernel)
    attributes = {"kernel_shape": kernel, "strides": _along(op, "stride"), **(padding or {})}
    if op["padding"] != _SAME:
        room = new("Sub", new.dims(x, 2, None), ints(*kernel))
        new.require(room, "the input must be as large as the window")
    if op.op == "MAX_POOL_2D":
        x = _padded(op, x, kernel, -math.inf) if padding is None else x
        return op.activated(new("MaxPool", x, **attributes))
    x = new("Mul", x, x) if op.op == "L2_POOL_2D" else x
    if padding is None:  # The padding does not count.
        ones = new("Expand", op.number(1), new.joined(1, 1, new.dims(x, 2, None)))
        sums = (new("AveragePool", _padded(op, each, kernel), **attributes) for each in (x, ones))
        mean = new("Div", *sums)
    else:
        mean = new("AveragePool", x, **attributes)
    return op.activated(new("Sqrt", mean) if op.op == "L2_POOL_2D" else mean)


@rule("RESIZE_BILINEAR")
def resize_linearly(op: Op) -> ir.Value:
    mode = "half_pixel" if op["half_pixel_centers"] else "asymmetric"
    return _resized(op, "linear", "align_corners" if op["align_corners"] else mode)


def _resized(op: Op, mode: str, coordinates: str, rounding: str | None = None) -> ir.Value:
    op.channels_first()
    x = op.x()
    sizes = op.new.joined(op.new.dims(x, 0, 2), op.longs(1))
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return op.new("Resize", x, None, None, sizes, mode=mode, **attributes)


@rule("RESIZE_NEAREST_NEIGHBOR")
def resize_to_nearest(op: Op) -> ir.Value:
    """Resize divides where LiteRT multiplies, so they agree only where neither rounds."""
    new, is_aligned, sizes = op.new, op["align_corners"], op.array(1)
    own = (op.tensor().spec.shape or ())[1:3]
    if sizes is not None and not is_aligned and len(own) == 2:
        ratios = (
            int(size) / dim if isinstance(dim, int) else 0
            for size, dim in zip(sizes, own, strict=True)
        )
        if all(ratio in (1, 2, 4, 8, 16, 32) for ratio in ratios):
            return _resized(op, "nearest", "asymmetric", "floor")
    op.follow_layout(0)
    x = op.x()
    for place in (0, 1):
        axis = op.axis(place + 1)
        dim, size = new.scalar(new.dim(x, axis)), new("Gather", op.longs(1), place)
        span = new("Sub", dim, 1) if is_aligned else dim
        count = new("Max", new("Sub", size, 1), 1) if is_aligned else size
        scale = new("Div", new.cast(span, FLOAT32), new.cast(count, FLOAT32))
        centres = new.cast(new("Range", 0, size, 1), FLOAT32)
        centres = new("Add", centres, 0.5) if op["half_pixel_centers"] else centres
        places = new("Mul", centres, scale)
        places = new("Floor", new("Add", places, 0.5) if is_aligned else places)
        indices = new("Min", new("Max", new.cast(places, INT64), 0), new("Sub", dim, 1))
        x = new("Gather", x, indices, axis=axis)
    return x
