"""Convolutions, in any layout."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dltypes.symbolic.dim import Dim, product
from dltypes_stablehlo import arrays
from dltypes_stablehlo.arrays import arranged, dims_in, fixed, reshape, transpose, window
from dltypes_stablehlo.refusals import Unsupported
from dltypes_stablehlo.rules.elementwise import converted
from dltypes_stablehlo.rules.products import accumulating
from dltypes_stablehlo.tensor import FLOAT64, Shape, Tensor, broadcast, emit
from dltypes_stablehlo.walk import Step, rule


@dataclass(frozen=True)
class _Geometry:
    """In ONNX's layout. `pads` has every axis's start, and then every axis's end."""

    groups: int
    pads: list[Dim]
    strides: list[int]
    spread: list[int]
    dilations: list[int]
    spans: list[Dim]
    result: Shape


@rule("convolution", "dynamic_conv")
def convolution(step: Step, x: Tensor, kernel: Tensor, padding: Tensor | None = None) -> Tensor:
    def layout(part: str, *roles: str) -> list[int]:
        leading = [step[f"{part}_{role}_dimension"] for role in roles]
        return [*leading, *step[f"{part}_spatial_dimensions"]]

    x, kernel = accumulating(step, x, kernel)
    x = transpose(x, layout("input", "batch", "feature"))
    kernel = transpose(kernel, layout("kernel", "output_feature", "input_feature"))
    flips = step.get("window_reversal", ())
    kernel = arrays.reverse(kernel, [axis for axis, flip in enumerate(flips, 2) if flip])
    if (parts := step["batch_group_count"]) > 1:  # They become groups of features.
        batch, features, *space = x.shape
        x = reshape(x, (parts, batch // parts, features, *space))
        x = transpose(x, [1, 0, *range(2, x.rank)])
        x = reshape(x, (batch // parts, parts * features, *space))
    geometry = _geometry(step, x, kernel, padding)
    if 0 in (*geometry.result, *x.shape, *kernel.shape):
        y = broadcast(x.like(0), geometry.result)
    elif not x.is_float or x.dtype == FLOAT64 or not 3 <= x.rank <= 5:
        y = _by_taps(x, kernel, geometry)
    else:
        y = (_transposed if max(geometry.spread) > 1 else _direct)(x, kernel, geometry)
    return converted(arranged(y, layout("output", "batch", "feature")), step.dtype)


def _geometry(step: Step, x: Tensor, kernel: Tensor, padding: Tensor | None) -> _Geometry:
    rank, names = x.rank - 2, ("window_strides", "lhs_dilation", "rhs_dilation")
    strides, spread, dilations = (step.get(name) or [1] * rank for name in names)
    pairs = dims_in(padding) if padding else np.ravel(step.get("padding", [0, 0] * rank)).tolist()
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], dilations, strict=True)]
    lengths = [
        step.builder.most((n - 1) * gap + 1, 0) for n, gap in zip(x.shape[2:], spread, strict=True)
    ]
    space = [
        step.window_count(length + pairs[2 * i] + pairs[2 * i + 1], spans[i], strides[i])
        for i, length in enumerate(lengths)
    ]
    groups = step["feature_group_count"] * step["batch_group_count"]
    result = (x.shape[0], kernel.shape[0], *space)
    return _Geometry(groups, pairs[::2] + pairs[1::2], strides, spread, dilations, spans, result)


def _padded(x: Tensor, pads: Sequence[Dim]) -> Tensor:
    return arrays.pad(x, x.like(0), [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]])


def _direct(x: Tensor, kernel: Tensor, geometry: _Geometry) -> Tensor:
    if (pads := fixed(geometry.pads)) is None or min(pads) < 0:
        x, pads = _padded(x, geometry.pads), [0] * len(geometry.pads)
    steps = {"strides": geometry.strides, "dilations": geometry.dilations}
    return emit("Conv", [x, kernel], geometry.result, group=geometry.groups, pads=pads, **steps)


def _transposed(x: Tensor, kernel: Tensor, geometry: _Geometry) -> Tensor:
    """ConvTranspose gives the convolution that is padded by the kernel's span less one."""
    (outputs, inputs, *taps), groups, spans = kernel.shape, geometry.groups, geometry.spans
    kernel = arrays.reverse(kernel, range(2, x.rank))
    kernel = reshape(kernel, (groups, outputs // groups, inputs, *taps))
    kernel = transpose(kernel, [0, 2, 1, *range(3, kernel.rank)])
    kernel = reshape(kernel, (groups * inputs, outputs // groups, *taps))
    extra = [amount - (span - 1) for amount, span in zip(geometry.pads, spans * 2, strict=True)]
    crops = [max(-amount, 0) if isinstance(amount, int) else 0 for amount in extra]
    full = [(x.shape[2 + i] - 1) * geometry.spread[i] + span for i, span in enumerate(spans)]
    space = [size - crops[i] - crops[len(full) + i] for i, size in enumerate(full)]
    # It crops by itself, as long as that leaves something.
    if not all(x.builder.ordered(1, size) for size in space):
        crops, space = [0] * len(crops), full
    steps = {"strides": geometry.spread, "dilations": geometry.dilations}
    shape = (x.shape[0], outputs, *space)
    y = emit("ConvTranspose", [x, kernel], shape, group=groups, pads=crops, **steps)
    y = _padded(y, [amount + crop for amount, crop in zip(extra, crops, strict=True)])
    for axis, stride in enumerate(geometry.strides, 2):
        y = window(y, axis, 0, geometry.result[axis], stride)
    return y


def _by_taps(x: Tensor, kernel: Tensor, geometry: _Geometry) -> Tensor:
    """Convolve by one MatMul, for the types and ranks that ONNX Runtime's Conv lacks."""
    if (taps := fixed(kernel.shape[2:])) is None:
        what = f"a convolution of {x.dtype} whose kernel has a symbolic size"
        raise Unsupported(what, "fix the kernel's size, or convolve in float32")
    (batch, outputs, *space), groups, inputs = geometry.result, geometry.groups, kernel.shape[1]
    x = arrays.dilate(x, x.like(0), [0, 0, *(factor - 1 for factor in geometry.spread)])
    x, copies = _padded(x, geometry.pads), []
    for tap in itertools.product(*map(range, taps)):
        part = x
        for i, offset in enumerate(tap):
            start = offset * geometry.dilations[i]
            part = window(part, 2 + i, start, space[i], geometry.strides[i])
        copies.append(reshape(part, (batch, groups, inputs, 1, product(space))))
    depth = inputs * len(copies)
    columns = reshape(arrays.concat(copies, 3), (batch, groups, depth, product(space)))
    weights = reshape(kernel, (groups, outputs // groups, depth))
    y = emit("MatMul", [weights, columns], (batch, groups, outputs // groups, product(space)))
    return reshape(y, geometry.result)
