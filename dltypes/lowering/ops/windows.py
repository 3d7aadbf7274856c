from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from dltypes.lowering import layout, sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.indexing import scattered, scattered_at
from dltypes.lowering.ops.layers import p_norm
from dltypes.lowering.ops.reductions import lowest
from dltypes.lowering.primitives import Size, Unsupported, target
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import INT64, Tensor, Transposed, apply, arange, full, fused, where


class Window(NamedTuple):
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]


def window_of(node: Node, kernel: Sequence[int]) -> Window:
    ones = [1] * len(kernel)
    return Window(kernel, node.get("strides", ones), node.get("dilations", ones))


def _shared(total: Size, mode: str) -> tuple[Size, Size]:
    halves = total // 2, total - total // 2
    return halves if mode == "SAME_UPPER" else halves[::-1]


def pads_of(node: Node, dims: Sequence[Size], window: Window) -> list[tuple[Size, Size]]:
    mode, rank = node.get("auto_pad", "NOTSET"), len(dims)
    if not mode.startswith("SAME"):
        stated = node.get("pads", [0] * 2 * rank) if mode != "VALID" else [0] * 2 * rank
        return list(zip(stated[:rank], stated[rank:], strict=True))
    axes = zip(dims, window.spans, window.strides, strict=True)
    rests = (span - 1 - (0 if stride == 1 else (size - 1) % stride) for size, span, stride in axes)
    # Where the strides leave elements over, ONNX Runtime skips up to half of them at the start.
    lag, found = int(mode == "SAME_LOWER") + int("Conv" in node.op), []
    for rest, span, stride in zip(rests, window.spans, window.strides, strict=True):
        before, after = _shared(sizes.larger(rest, 0), mode)
        if sizes.is_at_least(stride - lag - 2, span):
            before = before - sizes.larger(0 - rest - lag, 0) // 2
        found.append((before, after))
    return found


def _stored(x: Tensor) -> Tensor:
    """Lay an image out as the target's convolutions and pools take it."""
    return x.move(1, -1) if target.get().is_channels_last else x


def _image(stored: Tensor) -> Tensor:
    if not target.get().is_channels_last:
        return stored
    order = layout.to_first(stored.rank)
    return stored.transpose(*order) if stored.is_host else Transposed(stored, order)


def _convolved(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    pads: Sequence[tuple[Size, Size]],
    window: Window,
    groups: int,
) -> Tensor:
    if not 3 <= x.rank <= 5:
        raise Unsupported("there is a lowering for 1 to 3 spatial dims")
    if x.rank == 5 and not target.get().convolves_volumes:
        total = _by_planes(_image(_stored(x)).pad(pads), weights, window, groups)
        return total + bias.along(1, x.rank) if bias else total
    even = [max(min(pair), 0) if sizes.is_fixed(*pair) else 0 for pair in pads]
    uneven = [(before - n, after - n) for (before, after), n in zip(pads, even, strict=True)]
    x = _stored(_image(_stored(x)).pad(uneven))
    if target.get().is_channels_last:
        weights = weights.transpose(*layout.inverse(layout.outputs_last(x.rank)))
    options = {"strides": window.strides, "pads": even, "dilations": window.dilations}
    operands = [x, weights, bias] if bias else [x, weights]
    return _image(apply("conv", operands, x.dtype, groups=groups, **options))


def _by_planes(x: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    """Convolve a padded volume as a sum of 2-D convolutions, one for each plane of the kernel."""
    flat, volume, parts = Window(*(each[1:] for each in window)), _stored(x), []
    room = x.shape[2] - window.spans[0]
    for tap in range(window.kernel[0]):
        start = tap * window.dilations[0]
        planes = volume.slice(1, start, start + room + 1, window.strides[0])
        batch, depth, *image = planes.shape
        images = _image(planes.reshape([batch * depth, *image]))
        parts.append(_convolved(images, weights.at(2, tap), None, [(0, 0)] * 2, flat, groups))
    total = _stored(reduce(Tensor.__add__, parts))
    return _image(total.reshape([batch, depth, *total.shape[1:]]))


@rule("Conv")
def conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    window = window_of(node, weights.shape[2:])
    return _convolved(
        x, weights, bias, pads_of(node, x.shape[2:], window), window, node.get("group", 1)
    )


@rule("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Put zeros between the input's elements, and convolve with the flipped kernel."""
    window, groups = window_of(node, weights.shape[2:]), node.get("group", 1)
    mode, dims, rank = node.get("auto_pad", "NOTSET"), x.shape[2:], x.rank - 2
    extras = node.get("output_padding", [0] * rank)
    wanted = node.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(dims, window.strides, strict=True)]
    pads = []
    for place, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        if wanted:
            excess = stride * (dims[place] - 1) + extras[place] + span - wanted[place]
            before, after = _shared(sizes.larger(excess, 0), mode)
            # As in ONNX Runtime, only a stated shape adds to what the kernel reaches.
            after = after + sizes.smaller(excess, 0) if node.get("output_shape") else after
        else:
            before, after = pads_of(node, dims, window)[place]
        pads.append((span - 1 - before, span - stride - after + extras[place]))
        x, weights = _spread(x, place + 2, stride), weights.flip(place + 2)
    channels, each, *kernel = weights.shape
    grouped = weights.reshape([groups, channels // groups, each, *kernel]).move(1, 2)
    weights = grouped.reshape([groups * each, channels // groups, *kernel])
    return _convolved(x, weights, bias, pads, window._replace(strides=[1] * rank), groups)


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    if stride == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # LiteRT pads up to five dims. JAX cannot always tell that a product of dims is not negative.
    outer, inner = ([sizes.product(dims)] if x.rank > 4 else dims for dims in (before, after))
    rows = x.reshape([*outer, size, 1, *inner]).pad([(0, stride - 1), *[(0, 0)] * len(inner)])
    return rows.reshape([*before, size * stride, *after])


def _overhang(node: Node, dims: Sequence[Size], window: Window) -> list[tuple[Size, Size]]:
    """Return what `ceil_mode`'s last window needs beyond the pads, if it starts before them."""
    found: list[tuple[Size, Size]] = []
    axes = zip(dims, pads_of(node, dims, window), window.spans, window.strides, strict=True)
    for size, (before, after), span, stride in axes:
        room = size + before + after - span
        if not node.get("ceil_mode") or node.get("auto_pad", "").startswith("SAME"):
            found.append((0, 0))
            continue
        last = sizes.smaller(sizes.ceil_divide(room, stride), (size + before - 1) // stride)
        found.append((0, last * stride - room))
    return found


def _views(x: Tensor, window: Window) -> Iterator[Tensor]:
    """Take, for each place in the kernel, the element that every window has there."""
    for offsets in itertools.product(*map(range, window.kernel)):
        view = x
        for place, offset in enumerate(offsets):
            start, room = offset * window.dilations[place], x.shape[place + 2] - window.spans[place]
            view = view.slice(place + 2, start, start + room + 1, window.strides[place])
        yield view


def _pooled(name: str, x: Tensor, window: Window) -> Tensor:
    combine = Tensor.maximum if name == "max" else Tensor.__add__
    stored = fused(f"{name}_pool", [_stored(x)], *window)
    return _image(stored) if stored else reduce(combine, _views(x, window))


def _padded(node: Node, x: Tensor, window: Window, inner: float, outer: float) -> Tensor:
    dims = x.shape[2:]
    pads, overhang = pads_of(node, dims, window), _overhang(node, dims, window)
    if all(sizes.is_same(width, 0) for pair in (*pads, *overhang) for width in pair):
        return x
    return _image(_stored(x)).pad(pads, inner).pad(overhang, outer)


@rule("MaxPool")
def max_pool(node: Node, x: Tensor) -> Any:
    window, low = window_of(node, node["kernel_shape"]), lowest(x.dtype)
    padded = _padded(node, x, window, low, low)
    result = _pooled("max", padded, window)
    if not node.wants(1):
        return result
    order = [0, 1, *range(2, x.rank)[:: -1 if node.get("storage_order") else 1]]
    numbered = arange(sizes.product(x.shape)).reshape([x.shape[axis] for axis in order])
    places = _padded(node, numbered.transpose(*order), window, -1, -1)
    found = full(result.shape, -1, INT64)
    for value, place in zip(_views(padded, window), _views(places, window), strict=True):
        found = where((found < 0) & value.equals(result), place, found)
    return result, found


@rule("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    window, wide = window_of(node, node["kernel_shape"]), x.widened()
    total = _pooled("sum", _padded(node, wide, window, 0, 0), window)
    ones = full([1, 1, *x.shape[2:]], 1, wide.dtype)
    counted = _padded(node, ones, window, node.get("count_include_pad", 0), 0)
    count = math.prod(window.kernel) if counted is ones else _pooled("sum", counted, window)
    return (total / count).cast(x.dtype)


@rule("LpPool")
def lp_pool(node: Node, x: Tensor) -> Tensor:
    window = window_of(node, node["kernel_shape"])
    return p_norm(
        x, node.get("p", 2), lambda y: _pooled("sum", _padded(node, y, window, 0, 0), window)
    )


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    axes = range(2, x.rank)
    if node.op == "GlobalLpPool":
        return p_norm(x, node.get("p", 2), lambda y: y.reduce("sum", axes))
    return x.reduce("max" if node.op == "GlobalMaxPool" else "mean", axes)


@rule("MaxUnpool", shaping=(2,))
def max_unpool(node: Node, x: Tensor, indices: Tensor, stated: Tensor | None = None) -> Tensor:
    window = window_of(node, node["kernel_shape"])
    axes = zip(
        x.shape[2:], window.strides, window.kernel, pads_of(node, x.shape[2:], window), strict=True
    )
    dims = [(size - 1) * stride + k - before - after for size, stride, k, (before, after) in axes]
    shape = stated.sizes() if stated else [*x.shape[:2], *dims]
    return scattered_at(full([sizes.product(shape)], 0, x.dtype), indices, x).reshape(shape)


@rule("Col2Im", shaping=(1,), fixed=(2,))
def columns_to_image(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    window, dims = window_of(node, block.numbers()), image.sizes()
    pads, rank, cells = pads_of(node, dims, window), len(dims), math.prod(window.kernel)
    padded = [size + before + after for size, (before, after) in zip(dims, pads, strict=True)]
    places = full([], 0, INT64)
    for axis, (size, kernel, stride, dilation) in enumerate(zip(padded, *window, strict=True)):
        starts = arange((size - window.spans[axis]) // stride + 1) * stride
        offsets = (arange(kernel) * dilation).along(axis, 2 * rank)
        places = places * size + offsets + starts.along(axis, rank)
    lead = [x.shape[0], x.shape[1] // cells]
    columns = x.reshape([*lead, cells * x.shape[2]]).move(2, 0)
    total = scattered(full([sizes.product(padded), *lead], 0, x.dtype), places, columns, "add")
    return total.move(0, 2).reshape([*lead, *padded]).pad([(0 - a, 0 - b) for a, b in pads])
