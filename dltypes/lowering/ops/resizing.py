from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import INT64, Tensor, arange, of_sizes, where


class Axis(NamedTuple):
    """The scale is `up / down`."""

    size: Size
    resized: Size
    up: Size
    down: Size


class Places(NamedTuple):
    """Each new element lies at `base + rest / bottom` among the old ones."""

    base: Tensor
    rest: Tensor
    bottom: Size


def _fraction(scale: float) -> Fraction:
    """Find the simple ratio that a float32 stands for, so that places are computed in integers."""
    ratios = (Fraction(scale).limit_denominator(2**bits) for bits in range(8, 24))
    return next((r for r in ratios if np.float32(r) == np.float32(scale)), Fraction(scale))


def _axes(
    node: Node, x: Tensor, scales: Sequence[float], wanted: Sequence[Size]
) -> dict[int, Axis]:
    places = [*map(x.axis, node.get("axes", range(x.rank)))]
    dims = [x.shape[place] for place in places]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if not wanted:
        pairs = zip(dims, map(_fraction, scales), strict=True)
        axes = [Axis(n, n * s.numerator // s.denominator, *s.as_integer_ratio()) for n, s in pairs]
    elif policy == "stretch":
        axes = [Axis(n, new, new, n) for n, new in zip(dims, wanted, strict=True)]
    elif sizes.is_fixed(*dims, *wanted):
        scale = (min if policy == "not_larger" else max)(map(Fraction, wanted, dims))
        axes = [Axis(n, int(scale * n + Fraction(1, 2)), *scale.as_integer_ratio()) for n in dims]
    else:
        raise Unsupported("keeping the aspect ratio needs fixed sizes")
    return dict(zip(places, axes, strict=True))


def _line(mode: str, axis: Axis) -> tuple[Size, Size, Size]:
    """The new element `i` lies at `(i * slope + offset) / bottom` among the old ones."""
    size, resized, up, down = axis
    if mode == "asymmetric":
        return down, 0, up
    if mode == "half_pixel":
        return 2 * down, down - up, 2 * up
    if mode == "pytorch_half_pixel":
        return 2 * down, (down - up) * sizes.less(1, resized), 2 * up
    if mode == "tf_half_pixel_for_nn":
        return 2 * down, down, 2 * up
    if mode == "half_pixel_symmetric":
        return 2 * down, down + (size - 1) * up - resized * down, 2 * up
    if mode == "align_corners":
        return size - 1, 0, sizes.larger(resized - 1, 1)
    raise Unsupported(f"there is no lowering for its mode `{mode}`")


def _sources(mode: str, axis: Axis) -> Places:
    (slope, offset, bottom), index = _line(mode, axis), arange(axis.resized)
    top = index * slope + offset
    return Places(top // bottom, top % bottom, bottom)


def _cropped(axis: Axis, start: Tensor, end: Tensor) -> tuple[Places, Tensor]:
    """Return the places in a cropped region, and which of them are inside."""
    index, last = arange(axis.resized).cast(start.dtype), axis.size - 1
    spread = start * last + index * (end - start) * last / sizes.larger(axis.resized - 1, 1)
    place = where(of_sizes([axis.resized]) > 1, spread, (start + end) * 0.5 * last)
    base = place.unary("floor")
    return Places(base.cast(INT64), place - base, 1), (place >= 0) & (place <= last)


def _unmoved(places: Places, is_kept: Size, count: Size) -> Places:
    if sizes.is_same(is_kept, 0):
        return places
    base, rest, bottom = places
    flag = of_sizes([is_kept]) > 0
    return Places(where(flag, arange(count), base), where(flag, 0, rest), bottom)


def _keeps_its_size(axis: Axis) -> Size:
    """Tell whether a scale is too close to 1 to add an element."""
    if sizes.is_fixed(axis.up, axis.down) and not axis.down <= axis.up < 2 * axis.down:
        return 0
    return 1 if sizes.is_same(axis.up, axis.down) else sizes.equal(axis.size, axis.resized)


def _nearest(rounding: str, places: Places) -> Tensor:
    base, rest, bottom = places
    if rounding == "floor":
        return base
    if rounding == "ceil":
        return base + (rest > 0).cast(INT64)
    is_past = rest * 2 > bottom if rounding == "round_prefer_floor" else rest * 2 >= bottom
    return base + is_past.cast(INT64)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    squared = distance * distance
    near = (distance * (a + 2) - (a + 3)) * squared + 1
    far = ((distance - 5) * squared + distance * 8 - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _weight(node: Node, distance: Tensor) -> Tensor:
    if node.get("mode") == "cubic":
        return cubic_weight(distance, node.get("cubic_coeff_a", -0.75))
    return (1 - distance).maximum(0)


def _interpolated(node: Node, x: Tensor, place: int, axis: Axis, places: Places) -> Tensor:
    squeeze = 1.0
    if node.get("antialias") and not sizes.is_at_least(axis.up, axis.down):
        if not sizes.is_fixed(axis.up, axis.down):
            raise Unsupported("antialiasing needs a fixed scale")
        squeeze = axis.up / axis.down
    reach = math.ceil((2 if node.get("mode") == "cubic" else 1) / squeeze)
    base, fraction = places.base, places.rest.cast(x.dtype) / places.bottom
    taps = []
    for offset in range(1 - reach, reach + 1):
        weight, index = _weight(node, abs(fraction - offset) * squeeze), base + offset
        if node.get("exclude_outside"):
            weight = where((index >= 0) & (index < axis.size), weight, 0)
        taps.append((weight, index.clip(0, axis.size - 1)))
    total = reduce(Tensor.__add__, (weight for weight, _ in taps))
    parts = (x.take(index, place) * (weight / total).along(place, x.rank) for weight, index in taps)
    return reduce(Tensor.__add__, parts)


@rule("Resize", "Upsample", shaping=(3,), fixed=(1, 2))
def resize(node: Node, x: Tensor, *given: Tensor | None) -> Tensor:
    is_old = node.op == "Upsample" or node.opset < 11
    scales, wanted = [*given[0 if is_old else 1 :], None, None][:2]
    factors = scales.numbers() if scales else node.get("scales", [])
    mode = node.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    is_nearest = node.get("mode", "nearest") == "nearest"
    if not (is_nearest or x.is_float):
        raise Unsupported("ONNX does not say how interpolated integers are rounded")
    result = x if is_nearest else x.widened()
    axes = _axes(node, x, factors, wanted.sizes() if wanted else [])
    is_crop, outside = mode == "tf_crop_and_resize", []
    # ONNX Runtime copies a tensor whose shape stays, and with antialiasing each such axis.
    kept = {place: _keeps_its_size(axis) if factors else 0 for place, axis in axes.items()}
    for order, (place, axis) in enumerate(axes.items()):
        if is_crop:
            if not (region := given[0]):
                raise Unsupported("it crops, and has no `roi`")
            bounds = (region.widened().at(0, k) for k in (order, order + len(axes)))
            places, is_inside = _cropped(axis, *bounds)
            outside.append(~is_inside.along(place, x.rank))
        elif sizes.is_same(axis.up, axis.down) and mode != "tf_half_pixel_for_nn":
            continue
        else:
            is_kept = kept[place] if node.get("antialias") else sizes.product(kept.values())
            places = _unmoved(_sources(mode, axis), is_kept, axis.resized)
        if is_nearest:
            old = "floor" if sizes.is_at_least(axis.up, axis.down) else "ceil"
            rounding = node.get("nearest_mode", old if is_old else "round_prefer_floor")
            result = result.take(_nearest(rounding, places).clip(0, axis.size - 1), place)
        else:
            result = _interpolated(node, result, place, axis, places)
    for mask in outside:
        result = where(mask, node.get("extrapolation_value", 0.0), result)
    return result.cast(x.dtype)
