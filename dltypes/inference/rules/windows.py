"""Convolution, pooling, resizing, and the other ops that slide a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from dltypes.casting.rules import FLOAT32
from dltypes.inference.arithmetic import as_float, fraction
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.values import Shape, Unknown, Value, replaced, size_of, static
from dltypes.symbolic.constraint import any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Call, Dim, Expr, terms_of

_TOO_SMALL = "the padded input must be as large as the kernel"


def _windows(
    node: Node, space: Shape, kernel: Sequence[Dim]
) -> list[tuple[Dim, Dim, int, int, int]]:
    """For each axis: its size, the kernel's reach, the stride, and the pads before and after."""
    count = len(space)
    node.expect(len(kernel) == count > 0, "the kernel must have the input's rank")
    dilations, strides = (node.get(name) or (1,) * count for name in ("dilations", "strides"))
    pads = (node.get("auto_pad", "NOTSET") == "NOTSET" and node.get("pads")) or (0,) * 2 * count
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(space, reach, strides, pads[:count], pads[count:], strict=True))


def _is_same(node: Node) -> bool:
    return bool(node.get("auto_pad", "").startswith("SAME"))


def _steps(node: Node, room: Dim, stride: int) -> Dim:
    """`room // stride`, taken inside a `max`, so that a stack of layers gives a short form."""
    offset = terms_of(room).get((), 0)
    match list(terms_of(room - offset).items()):
        case [((Call(op="max", args=args),), 1)]:
            return reduce(node.facts.most, ((arg + offset) // stride for arg in args))
    return room // stride


def convolved(node: Node, space: Shape, kernel: Sequence[Dim]) -> Shape:
    dims = []
    for size, reach, stride, before, after in _windows(node, space, kernel):
        room = size - 1 if _is_same(node) else size + before + after - reach
        node.require(at_least(room, 0), _TOO_SMALL)
        dims.append(_steps(node, room, stride) + 1)
    return tuple(dims)


@rule("Conv ConvInteger")
@rule("FusedConv", "com.microsoft")
def conv(node: Node, x: Value, w: Value, bias: Value | None = None, *rest: Value | None) -> Result:
    node.expect(x.rank == w.rank >= 3, "the input must have the rank of the weights")
    node.match(x.shape[1], w.shape[1] * node.get("group", 1), "the channels must fit the weights")
    if bias and node.op != "ConvInteger":
        node.match_shapes(bias.shape, w.shape[:1], "each filter needs a bias")
    shape = (x.shape[0], w.shape[0], *convolved(node, x.shape[2:], w.shape[2:]))
    if node.op == "FusedConv" and rest and rest[0]:
        node.match_shapes(rest[0].shape, shape, "what it adds must match the result")
    return Value(x.dtype, shape)


@rule("QLinearConv")
def quantized_conv(node: Node, *inputs: Value) -> Result:
    return conv(node, inputs[0], inputs[3], *inputs[8:])


@rule("DeformConv")
def deform_conv(node: Node, x: Value, w: Value, offset: Value, *rest: Value | None) -> Result:
    space = convolved(node, x.shape[2:], w.shape[2:])
    taps = node.get("offset_group", 1) * size_of(w.shape[2:])
    node.match_shapes(
        offset.shape, (x.shape[0], taps * len(space), *space), "each tap needs offsets"
    )
    if len(rest) > 1 and rest[1]:
        node.match_shapes(rest[1].shape, (x.shape[0], taps, *space), "each tap needs a mask")
    return conv(node, x, w, *rest[:1])


@rule("ConvTranspose")
def conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Result:
    node.expect(x.rank == w.rank >= 3, "the input must have the rank of the weights")
    node.match(x.shape[1], w.shape[0], "the channels must fit the weights")
    filters = w.shape[1] * node.get("group", 1)
    if bias:
        node.match_shapes(bias.shape, [filters], "each filter needs a bias")
    windows = _windows(node, x.shape[2:], w.shape[2:])
    extras, fixed = node.get("output_padding") or (0,) * len(windows), node.get("output_shape")
    dims = []
    for axis, (size, reach, stride, before, after) in enumerate(windows):
        full = (size - 1) * stride + reach + extras[axis]
        if fixed:
            dim = fixed[axis - len(windows)]
            # The pads make up the difference, and there can be no whole step to spare.
            node.require(at_most(dim, full + stride - 1), f"the input is too small for {dim}")
        else:
            dim = node.facts.least(full, size * stride) if _is_same(node) else full - before - after
        node.require(at_least(dim, 1), "the pads leave nothing")
        dims.append(dim)
    return (x.shape[0], filters, *dims)


def require_filled(node: Node, x: Value) -> None:
    for dim in x.shape[1:]:
        node.require(
            any_of([at_least(dim, 1), equal(x.shape[0], 0)]), "only the batch can be empty"
        )


@rule("AveragePool LpPool MaxPool")
def pool(node: Node, x: Value) -> list[Result]:
    require_filled(node, x)
    dims = []
    if _is_same(node) and max(node.get("dilations") or [1]) > 1:
        raise Unknown("ONNX Runtime leaves the dilation out when it pads to the same size")
    for size, reach, stride, before, after in _windows(node, x.shape[2:], node["kernel_shape"]):
        if _is_same(node) and not node.facts.holds(at_least(reach, (size - 1) % stride + 1)):
            node.unchecked("a stride beyond the kernel can make its pads negative")
        room = size - 1 if _is_same(node) else size + before + after - reach
        if node.get("ceil_mode") and not _is_same(node):
            # A last window that would start in the padding is left out.
            ends = (room + stride - 1, size + before - 1)
            dim = node.facts.least(*(_steps(node, end, stride) for end in ends)) + 1
        else:
            # ONNX Runtime divides towards 0, so a window that overhangs a little still counts.
            overhang = node.facts.least(_steps(node, room + stride - 1, stride), 0)
            dim = node.facts.most(_steps(node, room, stride) + 1, overhang + 1)
        node.require(at_least(dim, 0), _TOO_SMALL)
        node.ordinarily(at_least(room, 0))
        dims.append(dim)
    return [(*x.shape[:2], *dims)] * 2


@rule("MaxUnpool")
def unpool(node: Node, x: Value, indices: Value, shape: Value | None = None) -> Result:
    node.match_shapes(x.shape, indices.shape, "each value needs an index")
    windows = _windows(node, x.shape[2:], node["kernel_shape"])
    dims = ((size - 1) * stride + reach - a - b for size, reach, stride, a, b in windows)
    least = (*x.shape[:2], *dims)
    if not shape:
        return least
    given = node.sizes(shape)
    node.require(at_most(size_of(least), size_of(given)), "the output must hold every window")
    return given


@rule("Col2Im")
def columns_to_image(node: Node, x: Value, image: Value, block: Value) -> Result:
    (batch, rows, count), space, kernel = node.ranked(x, 3), node.sizes(image), node.sizes(block)
    node.match(count, size_of(convolved(node, space, kernel)), "each block needs a column")
    node.require(equal(rows % size_of(kernel), 0), "the rows must divide into blocks")
    return (batch, rows // size_of(kernel), *space)


@rule("Resize Upsample")
def resize(node: Node, x: Value, *inputs: Value | None) -> Result:
    is_old = node.op == "Upsample" or node.opset < 11
    _, scales, sizes = (*([None] if is_old else []), *inputs, None, None, None)[:3]
    axes, shape = node.axes(node.get("axes") or range(x.rank), x.rank), list(x.shape)
    if sizes and node.items(sizes):
        wanted = node.sizes(sizes)
        if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            wanted = _keeping_aspect(node, [shape[axis] for axis in axes], wanted)
        for axis, size in zip(axes, wanted, strict=False):
            both = [equal(size, 0), equal(shape[axis], 0)]
            node.require(any_of([at_least(size, 1), both[1]]), "it cannot resize to nothing")
            node.require(any_of([at_least(shape[axis], 1), both[0]]), "it cannot resize nothing")
    else:
        factors = node.items(scales) if scales else node["scales"]
        node.expect(len(factors) == len(axes), "it needs a scale for each axis")
        wanted = tuple(_scaled(node, shape[axis], factors[i]) for i, axis in enumerate(axes))
    node.expect(len(wanted) == len(axes), "it needs a size for each axis")
    return tuple(dict(zip(axes, wanted, strict=True)).get(i, dim) for i, dim in enumerate(shape))


def _scaled(node: Node, dim: Dim, scale: Any) -> Dim:
    if exact := fraction(scale):
        return dim * exact[0] // exact[1]
    if isinstance(scale, float) and isinstance(dim, int):
        return int(as_float(dim * scale, FLOAT32) or 0)
    if isinstance(scale, float):
        node.unchecked("float32 rounds the size that its scale gives")
        return node.facts.fresh("resized", (dim, scale), lost=True)
    return node.data_size((dim, scale))


def _keeping_aspect(node: Node, own: Sequence[Dim], wanted: Shape) -> Shape:
    if any(isinstance(dim, Expr) for dim in (*own, *wanted)):
        return tuple(node.data_size() for _ in own)
    pairs = list(zip(static(own), static(wanted), strict=True))
    pick = min if node["keep_aspect_ratio_policy"] == "not_larger" else max
    scale = pick(size / dim for dim, size in pairs)
    return tuple(math.floor(scale * dim + 0.5) for dim, _ in pairs)


@rule("GridSample")
@rule("GridSample", "com.microsoft")
def grid_sample(node: Node, x: Value, grid: Value) -> Result:
    node.expect(x.rank == grid.rank >= 3, "the grid must have the input's rank")
    node.match(grid.shape[-1], x.rank - 2, "each point needs a coordinate for each axis")
    batch = node.match(x.shape[0], grid.shape[0], "each image needs a grid")
    return Value(x.dtype, (batch, x.shape[1], *grid.shape[1:-1]))


@rule("RoiAlign")
def roi_align(node: Node, x: Value, regions: Value, images: Value) -> Result:
    (count,) = node.ranked(images, 1)
    count, _ = node.match_shapes(regions.shape, (count, 4), "each region needs an image")
    return (count, node.ranked(x, 4)[1], node.get("output_height", 1), node.get("output_width", 1))


@rule("MaxRoiPool")
def roi_pool(node: Node, x: Value, regions: Value) -> Result:
    return (node.ranked(regions, 2)[0], node.ranked(x, 4)[1], *node["pooled_shape"])


@rule("DFT")
def fourier(node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Result:
    default = node.get("axis", 1) if node.opset < 20 else -2
    along = node.axis((node.integers(axis) or [default])[0], x.rank)
    is_real = node.get("onesided") and node.get("inverse")
    size = 2 * (x.shape[along] - 1) if is_real else x.shape[along]
    size = node.size(node.scalar(length)) if length else size
    node.require(at_least(size, 1), "the signal must not be empty")
    size = size // 2 + 1 if node.get("onesided") and not is_real else size
    return (*replaced(x.shape, along, size)[:-1], 1 if is_real else 2)


@rule("STFT")
def short_time_fourier(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Result:
    batch, samples = node.ranked(x, 2, 3)[:2]
    frame = node.size(node.scalar(length)) if length else window.shape[0] if window else samples
    if window:
        node.match_shapes(window.shape, [frame], "the window must be as long as a frame")
    hop = node.size(node.scalar(step))
    node.require(at_least(hop, 1), "its step is 0")
    node.require(at_least(samples, frame), "the signal must be as long as a frame")
    bins = frame // 2 + 1 if node.get("onesided", 1) else frame
    return (batch, (samples - frame) // hop + 1, bins, 2)
