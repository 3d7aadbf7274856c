from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from dltypes_onnx.lowering import sizes
from dltypes_onnx.lowering.graph import Node
from dltypes_onnx.lowering.primitives import Size, Unsupported
from dltypes_onnx.lowering.rules import rule
from dltypes_onnx.lowering.tensor import (
    Tensor,
    arange,
    where,
)


class Axis(NamedTuple):
    """The scale is `up / down`."""

    size: Size
    resized: Size
    up: Size
    down: Size


def _fraction(scale: float) -> Fraction:
    """The simple ratio that a float32 stands for, so that places are computed in integers."""
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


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


def _sources(mode: str, axis: Axis) -> tuple[Tensor, Size]:
    """Where each new element lies among the old ones, as numerators and one denominator."""
    size, resized, up, down = axis
    index = arange(resized)
    centred = (index * 2 + 1) * down
    if mode == "asymmetric":
        return index * down, up
    if mode == "half_pixel":
        return centred - up, 2 * up
    if mode == "pytorch_half_pixel":
        return (centred - up) * sizes.less(1, resized), 2 * up
    if mode == "tf_half_pixel_for_nn":
        return centred, 2 * up
    if mode == "half_pixel_symmetric":
        return centred + ((size - 1) * up - resized * down), 2 * up
    if mode == "align_corners":
        return index * (size - 1), sizes.larger(resized - 1, 1)
    raise Unsupported(f"there is no lowering for its mode `{mode}`")


def _nearest(rounding: str, top: Tensor, bottom: Size) -> Tensor:
    if rounding in ("floor", "ceil"):
        return (top if rounding == "floor" else top + (bottom - 1)) // bottom
    return (top * 2 + (bottom - (rounding == "round_prefer_floor"))) // (2 * bottom)


def _weight(node: Node, distance: Tensor) -> Tensor:
    if node.get("mode") != "cubic":
        return (1 - distance).maximum(0)
    a, squared = node.get("cubic_coeff_a", -0.75), distance * distance
    near = (distance * (a + 2) - (a + 3)) * squared + 1
    far = ((distance - 5) * squared + distance * 8 - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _interpolated(
    node: Node, x: Tensor, place: int, axis: Axis, top: Tensor, bottom: Size
) -> Tensor:
    squeeze = 1.0
    if node.get("antialias") and not sizes.is_at_least(axis.up, axis.down):
        if not sizes.is_fixed(axis.up, axis.down):
            raise Unsupported("antialiasing needs a fixed scale")
        squeeze = axis.up / axis.down
    reach = math.ceil((2 if node.get("mode") == "cubic" else 1) / squeeze)
    base, fraction = top // bottom, (top % bottom).cast(x.dtype) / bottom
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
    for place, axis in _axes(node, x, factors, wanted.sizes() if wanted else []).items():
        top, bottom = _sources(mode, axis)
        if sizes.is_same(axis.up, axis.down) and mode != "tf_half_pixel_for_nn":
            continue
        if is_nearest:
            old = "floor" if sizes.is_at_least(axis.up, axis.down) else "ceil"
            rounding = node.get("nearest_mode", old if is_old else "round_prefer_floor")
            result = result.take(_nearest(rounding, top, bottom).clip(0, axis.size - 1), place)
        else:
            result = _interpolated(node, result, place, axis, top, bottom)
    return result.cast(x.dtype)
