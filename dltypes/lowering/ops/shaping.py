from __future__ import annotations

import itertools
from collections.abc import Sequence

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import axes_of, integers, rule
from dltypes.lowering.tensor import INT32, INT64, Tensor, arange, concat, full, of_sizes, where

# Exporters write "to the end" as a huge bound.
_FAR = 2**31 - 1


@rule("Shape")
def shape_of(node: Node, x: Tensor) -> Tensor:
    return of_sizes(x.shape[node.get("start", 0) : node.get("end")])


@rule("Size")
def size_of(node: Node, x: Tensor) -> Tensor:
    return of_sizes([sizes.product(x.shape)], [])


@rule("Reshape", shaping=(1,))
def reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    copied = () if node.get("allowzero") else x.shape
    if not shape.is_host and shape.read() is None:
        return x.reshape(_resolved(shape, copied, sizes.product(x.shape)).sizes())
    wanted = shape.sizes()
    for axis, size in enumerate(wanted[: len(copied)]):
        # A symbolic size that was measured is taken not to be the 0 that stands for a copy.
        if sizes.is_fixed(size) and size == 0:
            wanted[axis] = copied[axis]
    return x.reshape(wanted)


def _resolved(shape: Tensor, copied: Sequence[Size], count: Size) -> Tensor:
    """Fill in the 0 and the -1 of a shape that is data. A tracer takes each for a real size."""
    if not sizes.is_fixed(rank := shape.shape[0]):
        raise Unsupported("the rank of its result is not fixed")
    if copied and rank:
        shape = where(shape.equals(0), of_sizes([*copied, *[0] * rank][:rank]), shape)
    others = where(shape.equals(-1), 1, shape).reduce("prod", [0])
    return where(shape.equals(-1), shape.like(count) // others.maximum(1), shape)


@rule("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    return x.reshape([sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@rule("Squeeze", fixed=(1,))
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    named = axes_of(node, axes)
    if named:
        return x.squeeze(*named)
    if not all(sizes.is_fixed(sizes.equal(size, 1)) for size in x.shape):
        raise Unsupported("it names no axes, so its rank depends on whether a dynamic dim is 1")
    return x.squeeze(*(axis for axis, size in enumerate(x.shape) if sizes.is_same(size, 1)))


@rule("Unsqueeze", fixed=(1,))
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.unsqueeze(*axes_of(node, axes) or ())


@rule("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return x.transpose(*map(x.axis, node.get("perm") or range(x.rank)[::-1]))


@rule("Concat")
def join(node: Node, *parts: Tensor) -> Tensor:
    return concat(parts, node["axis"])


@rule("Split", shaping=(1,))
def split(node: Node, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = node.get("axis", 0), len(node.outputs)
    each = sizes.ceil_divide(x.shape[axis], count)
    even = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]
    return tuple(x.split(axis, integers(node, "split", lengths) or even))


@rule("Expand", shaping=(1,))
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    pairs = itertools.zip_longest(x.shape[::-1], shape.sizes()[::-1], fillvalue=1)
    return x.broadcast([_broadcast(own, wanted) for own, wanted in pairs][::-1])


def _broadcast(own: Size, wanted: Size) -> Size:
    if sizes.is_fixed(own):
        return wanted if own == 1 else own
    return own if sizes.is_same(own, wanted) else sizes.select(sizes.equal(wanted, 1), own, wanted)


def tiled(x: Tensor, axis: int, count: Size, *, each: bool = False) -> Tensor:
    """Repeat the whole axis, or each of its elements."""
    if sizes.is_same(count, 1):
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    pair = (size, count) if each else (count, size)
    spread = x.unsqueeze(axis + 1 if each else axis).broadcast([*before, *pair, *after])
    return spread.reshape([*before, size * count, *after])


@rule("Tile", shaping=(1,))
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    for axis, count in enumerate(repeats.sizes()):
        x = tiled(x, axis, count)
    return x


@rule("Slice", shaping=(1, 2), fixed=(3, 4))
def cut(node: Node, x: Tensor, *given: Tensor | None) -> Tensor:
    starts, ends, axes, steps = [*given, None, None, None, None][:4]
    if ends and steps and not ends.is_host and min(steps.numbers(), default=0) < 0:
        is_last = ends.cast(INT64).equals(_FAR) | ends.cast(INT64).equals(2**63 - 1)
        ends = where(is_last & (steps < 0), -_FAR, ends)
    # Arithmetic on the largest integers would overflow.
    starts, ends = (b if b is None or b.is_host else b.clip(-_FAR, _FAR) for b in (starts, ends))
    firsts, lasts = integers(node, "starts", starts) or [], integers(node, "ends", ends) or []
    places = axes_of(node, axes) or range(len(firsts))
    strides = steps.numbers() if steps else [1] * len(firsts)
    for start, end, axis, step in zip(firsts, lasts, places, strides, strict=True):
        size = x.shape[axis]
        if step > 0:
            start, end = _bound(start, size, 0, size), _bound(end, size, 0, size)
        else:
            # ONNX Runtime takes the largest integer for "to the end" in either direction.
            end = -_FAR if sizes.is_fixed(end) and end in (_FAR, 2**63 - 1) else end
            start, end = _bound(end, size, -1, size - 1) + 1, _bound(start, size, 0, size - 1) + 1
        stop, stride = sizes.larger(start, end), min(abs(step), _FAR)
        if step > 0:
            x = x.slice(axis, start, stop, stride)
        else:
            x = x.slice(axis, start, stop).flip(axis).slice(axis, 0, stop - start, stride)
    return x


def _bound(index: Size, size: Size, low: Size, high: Size) -> Size:
    if sizes.is_fixed(index) and abs(index) >= _FAR:
        return high if index > 0 else sizes.smaller(low, high)
    return sizes.clamp(sizes.select(sizes.less(index, 0), index + size, index), low, high)


@rule("Pad", shaping=(1,), fixed=(3,))
def pad(node: Node, x: Tensor, *given: Tensor | None) -> Tensor:
    pads, value, axes = [*given, None, None, None][:3]
    amounts = integers(node, "pads", pads) or []
    places = [*map(x.axis, axes.numbers() if axes else range(x.rank))]
    by_axis = dict(zip(places, zip(amounts, amounts[len(places) :], strict=False), strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if (mode := node.get("mode", "constant")) != "constant":
        return _pad_from_inside(x, widths, mode)
    if value is None or value.is_constant:
        return x.pad(widths, (value.numbers() if value else [node.get("value", 0)])[0])
    is_inside = full(x.shape, 1, INT32).pad(widths) > 0
    return where(is_inside, x.pad(widths), value.reshape([]))


def _pad_from_inside(x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str) -> Tensor:
    x = x.pad([(sizes.smaller(before, 0), sizes.smaller(after, 0)) for before, after in widths])
    for axis, pair in enumerate(widths):
        size, (before, after) = x.shape[axis], (sizes.larger(width, 0) for width in pair)
        if sizes.is_same(before + after, 0):
            continue
        places = arange(before + size + after) - before
        if mode == "reflect":
            places = places % sizes.larger(2 * size - 2, 1)
            places = places.minimum(places.like(2 * size - 2) - places)
        x = x.take(places % size if mode == "wrap" else places.clip(0, size - 1), axis)
    return x


@rule("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), side = x.shape, node["blocksize"]
    depth = channels // side**2
    if node.get("mode", "DCR") == "DCR":
        x = x.reshape([batch, side, side, depth, height, width]).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape([batch, depth, side, side, height, width]).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape([batch, depth, height * side, width * side])


@rule("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), side = x.shape, node["blocksize"]
    x = x.reshape([batch, channels, height // side, side, width // side, side])
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.transpose(*order).reshape([batch, channels * side**2, height // side, width // side])
