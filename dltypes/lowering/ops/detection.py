"""The ops of object detectors: suppressing boxes, and reading features at fractional places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

from dltypes.lowering import flow, sizes
from dltypes.lowering.flow import Values
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.indexing import checked, take_along
from dltypes.lowering.ops.windows import pads_of, window_of
from dltypes.lowering.primitives import Size
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import (
    BOOL,
    INT32,
    INT64,
    Tensor,
    apply,
    arange,
    concat,
    full,
    of_sizes,
    stack,
    where,
)

# Along one axis: the element that is read, and its weight.
Tap = tuple[Tensor, Tensor]
# With more samples in a bin, RoiAlign becomes a loop.
_MAX_UNROLLED = 16


def _largest(x: Tensor) -> Tensor:
    """Of integers that are not negative. It is 0 if there are none."""
    flat = x.reshape([sizes.product(x.shape)])
    return concat([flat, full([1], 0, x.dtype)], 0).reduce("max", [0]).reshape([])


def _corners(node: Node, boxes: Tensor) -> list[Tensor]:
    """Return the lowest and the highest coordinates, each a pair on the last axis."""
    first, second = boxes.split(2, [2, 2])
    if node.get("center_point_box"):
        return [first - second / 2, first + second / 2]
    return [first.minimum(second), first.maximum(second)]


def _area(sides: Tensor) -> Tensor:
    return sides.at(-1, 0) * sides.at(-1, 1)


@rule("NonMaxSuppression", shaping=(0, 1))
def suppress(node: Node, boxes: Tensor, scores: Tensor, *given: Tensor | None) -> Tensor:
    """Each step keeps the best box that is left of every class, and drops those that overlap it."""
    limit, overlap, least = (x and x.reshape([]) for x in [*given, None, None, None][:3])
    batch, classes, count = scores.shape
    if limit is None or sizes.is_same(sizes.product(scores.shape), 0):
        return full([0, 3], 0, INT64)
    order = apply("top_indices", [scores], INT64, count)
    is_left = take_along(scores, order, 2) > least if least else full(scores.shape, True, BOOL)
    places = order + arange(batch).along(0, 3) * count
    corners = (x.reshape([batch * count, 2]).take(places) for x in _corners(node, boxes))

    def is_on(step: Tensor, is_left: Tensor, limit: Tensor) -> Tensor:
        return (step < limit) & (_largest(is_left.cast(INT32)) > 0)

    def advance(state: Values, captured: Values) -> Values:
        (_, step, is_left, is_kept), (low, high, limit, overlap) = state, captured
        first = apply("argmax", [is_left.cast(INT32)], INT64, 2).unsqueeze(2)
        is_best = arange(is_left.shape[2]).equals(first) & is_left
        best_low, best_high = (
            where(is_best.unsqueeze(3), x, 0).reduce("sum", [2]) for x in (low, high)
        )
        shared = _area((high.minimum(best_high) - low.maximum(best_low)).maximum(0))
        union = _area(high - low) + _area(best_high - best_low) - shared
        is_left = is_left & ~is_best & ~((shared > 0) & (shared / union > overlap))
        return [is_on(step + 1, is_left, limit), step + 1, is_left, is_kept | is_best]

    zero = of_sizes([0], [])
    state = [is_on(zero, is_left, limit), zero, is_left, full(scores.shape, False, BOOL)]
    is_kept = flow.repeat(advance, state, [*corners, limit, overlap or boxes.like(0)])[3]
    total = sizes.product(scores.shape)
    kept = apply("nonzero", [is_kept.reshape([total])], INT64)
    rows = kept // count
    return stack([rows // classes, rows % classes, order.reshape([total]).take(kept)], 1)


def _weighted(
    rows: Tensor, first: Tensor, axes: Sequence[Sequence[Tap]], dims: Sequence[Size]
) -> Iterator[Tensor]:
    """Read each neighbour of a place, times its weight. `first` numbers the image among `rows`."""
    for taps in itertools.product(*axes):
        places = first
        for (index, _), size in zip(taps, dims, strict=True):
            places = places * size + index
        weight = reduce(Tensor.__mul__, (weight for _, weight in taps))
        yield rows.take(places) * weight.unsqueeze(-1)


def _clamped_taps(place: Tensor, size: Size) -> list[Tap]:
    """Up to one element outside, a place reads the edge. Further out it reads 0."""
    is_near = ((place >= -1) & (place <= size)).cast(place.dtype)
    place = place.clip(0, size - 1)
    low = place.unary("floor")
    index = low.cast(INT64).clip(0, size - 1)
    above = (index + 1).minimum(size - 1)
    return [(index, (1 - (place - low)) * is_near), (above, (place - low) * is_near)]


@rule("RoiAlign")
def roi_align(node: Node, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    stated = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    is_centred = node.get("coordinate_transformation_mode", stated) == "half_pixel"
    bins = node.get("output_height", 1), node.get("output_width", 1)
    ratio, is_max = node.get("sampling_ratio", 0), node.get("mode", "avg") == "max"
    corners = rois.widened() * node.get("spatial_scale", 1.0) - (0.5 if is_centred else 0)
    geometry = []
    for column, count in zip((1, 0), bins, strict=True):
        start = corners.at(1, column).along(0, 3)
        length = corners.at(1, column + 2).along(0, 3) - start
        side = (length if is_centred else length.maximum(1)) / count
        geometry += [start, side, side.like(ratio) if ratio else side.unary("ceil").maximum(0)]
    samples = geometry[2].cast(INT64) * geometry[5].cast(INT64)

    def add_sample(state: Values, captured: Values) -> Values:
        (_, step, total), (image, first, samples, last, *geometry) = state, captured
        dims, across = image.shape[1:3], geometry[5].cast(INT64).maximum(1)
        axes = []
        for axis, number in enumerate((step // across, step % across)):
            start, side, count = geometry[3 * axis : 3 * axis + 3]
            edges = start + arange(bins[axis]).cast(side.dtype).along(axis + 1, 3) * side
            place = edges + (number.cast(side.dtype) + 0.5) * side / count.maximum(1)
            axes.append(_clamped_taps(place, dims[axis]))
        rows = image.reshape([sizes.product(image.shape[:3]), image.shape[3]])
        # As in ONNX Runtime, the maximum is over the weighted neighbours, and not over their sums.
        combine = Tensor.maximum if is_max else Tensor.__add__
        value = reduce(combine, _weighted(rows, first, axes, dims))
        new = where(step > 0, combine(total, value), value)
        return [step + 1 < last, step + 1, where((step < samples).unsqueeze(-1), new, total)]

    first, last = checked(images.cast(INT64), x.shape[0]).along(0, 3), _largest(samples)
    total = full([rois.shape[0], *bins, x.shape[1]], 0, corners.dtype)
    state = [last > 0, of_sizes([0], []), total]
    captured = [x.widened().move(1, -1), first, samples, last, *geometry]
    if 0 < ratio**2 <= _MAX_UNROLLED:
        for _ in range(ratio**2):
            state = add_sample(state, captured)
    else:
        state = flow.repeat(add_sample, state, captured)
    total = state[2] if is_max else state[2] / samples.maximum(1).cast(total.dtype).unsqueeze(-1)
    return total.move(-1, 1).cast(x.dtype)


def _zero_padded_taps(place: Tensor, size: Size) -> list[Tap]:
    place = place.clip(-2, size + 1)
    low = place.unary("floor")
    taps = [(low.cast(INT64), 1 - (place - low)), (low.cast(INT64) + 1, place - low)]
    return [(i.clip(0, size - 1), where((i >= 0) & (i < size), weight, 0)) for i, weight in taps]


@rule("DeformConv")
def deformable_conv(
    node: Node, x: Tensor, weights: Tensor, offsets: Tensor, *rest: Tensor | None
) -> Tensor:
    """Sample the input at each tap's own place, and multiply those columns by the kernel."""
    bias, mask = [*rest, None, None][:2]
    (batch, channels, *dims), outputs = x.shape, offsets.shape[2:]
    window, rank = window_of(node, weights.shape[2:]), len(dims)
    groups, parts = node.get("group", 1), node.get("offset_group", 1)
    taps, cells = math.prod(window.kernel), sizes.product(outputs)
    shifts, axes = offsets.widened().reshape([batch, parts, taps, rank, cells]), []
    for axis, (before, _) in enumerate(pads_of(node, dims, window)):
        tap = arange(taps) // math.prod(window.kernel[axis + 1 :]) % window.kernel[axis]
        cell = arange(cells) // sizes.product(outputs[axis + 1 :]) % outputs[axis]
        plain = (tap * window.dilations[axis]).unsqueeze(1) + cell * window.strides[axis] - before
        axes.append(_zero_padded_taps(plain.cast(shifts.dtype) + shifts.at(3, axis), dims[axis]))
    each, area = channels // parts, sizes.product(dims)
    rows = x.widened().reshape([batch * parts, each, area]).move(1, 2)
    rows = rows.reshape([batch * parts * area, each])
    first = arange(batch * parts).reshape([batch, parts, 1, 1])
    columns = reduce(Tensor.__add__, _weighted(rows, first, axes, dims))
    if mask:
        columns = columns * mask.widened().reshape([batch, parts, taps, cells, 1])
    depth = weights.shape[1] * taps
    columns = columns.move(4, 2).reshape([batch, groups, depth, cells])
    kernel = weights.widened().reshape([groups, weights.shape[0] // groups, depth])
    result = (kernel @ columns).reshape([batch, weights.shape[0], *outputs])
    return (result + bias.widened().along(1, x.rank) if bias else result).cast(x.dtype)
