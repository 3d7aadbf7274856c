"""Matrix products and convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from dltypes.core.dim import Dim, product
from dltypes_onnx.stablehlo import arrays
from dltypes_onnx.stablehlo.arrays import (
    arranged,
    dims_in,
    fixed,
    others,
    reshape,
    transpose,
    window,
)
from dltypes_onnx.stablehlo.refusals import Unsupported
from dltypes_onnx.stablehlo.rules.elementwise import converted
from dltypes_onnx.stablehlo.rules.windows import window_count
from dltypes_onnx.stablehlo.tensor import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    Tensor,
    broadcast,
    cast,
    emit,
)
from dltypes_onnx.stablehlo.walk import Step, rule


@rule("dot_general")
def dot_general(step: Step, a: Tensor, b: Tensor) -> Tensor:
    a, b = _accumulating(step, a, b)
    a_batch, a_inner = step["lhs_batching_dimensions"], step["lhs_contracting_dimensions"]
    b_batch, b_inner = step["rhs_batching_dimensions"], step["rhs_contracting_dimensions"]
    a_free, b_free = others(a.rank, *a_batch, *a_inner), others(b.rank, *b_batch, *b_inner)
    batch, rows, inner = ([a.shape[i] for i in axes] for axes in (a_batch, a_free, a_inner))
    columns = [b.shape[axis] for axis in b_free]
    shape = (*batch, *rows, *columns)
    if 0 in inner:
        return broadcast(cast(a.like(0), step.dtype), shape)
    # MatMul applies one matrix to any number of leading axes.
    lead = [*batch, product(rows)] if batch or not rows else rows
    a = reshape(transpose(a, [*a_batch, *a_free, *a_inner]), (*lead, product(inner)))
    b = transpose(b, [*b_batch, *b_inner, *b_free])
    b = reshape(b, (*batch, product(inner), product(columns)))
    return converted(reshape(emit("MatMul", [a, b], (*lead, product(columns))), shape), step.dtype)


@rule("convolution", "dynamic_conv")
def convolution(step: Step, x: Tensor, kernel: Tensor, padding: Tensor | None = None) -> Tensor:
    def layout(part: str, *roles: str) -> list[int]:
        leading = [step[f"{part}_{role}_dimension"] for role in roles]
        return [*leading, *step[f"{part}_spatial_dimensions"]]

    x, kernel = _accumulating(step, x, kernel)
    x = transpose(x, layout("input", "batch", "feature"))
    kernel = transpose(kernel, layout("kernel", "output_feature", "input_feature"))
    ones, groups = [1] * (x.rank - 2), step["feature_group_count"]
    flips = step.get("window_reversal", ())
    kernel = arrays.reverse(kernel, [2 + axis for axis, flip in enumerate(flips) if flip])
    if (parts := step["batch_group_count"]) > 1:
        (batch, features, *space), groups = x.shape, parts
        split = reshape(x, (parts, batch // parts, features, *space))
        x = reshape(
            transpose(split, [1, 0, *range(2, split.rank)]),
            (batch // parts, parts * features, *space),
        )
    pads = (
        np.ravel(step.get("padding", [0, 0] * len(ones))).tolist()
        if padding is None
        else dims_in(padding)
    )
    strides, spread, dilations = (
        step.get(name) or ones for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    has_kernel = x.is_float and x.dtype != FLOAT64 and 1 <= len(ones) <= 3
    if has_kernel and spread != ones:
        y = _transposed(x, kernel, groups, pads, strides, spread, dilations)
    else:
        x = arrays.dilate(x, x.like(0), [0, 0, *(factor - 1 for factor in spread)])
        y = (_direct if has_kernel else _by_taps)(x, kernel, groups, pads, strides, dilations)
    return converted(arranged(y, layout("output", "batch", "feature")), step.dtype)


def _accumulating(step: Step, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """In the result's type, unless that is narrower than the operands'."""
    dtype = INT32 if step.dtype == BOOL else step.dtype
    for x in (a, b):
        if x.is_float and (dtype.kind in "iu" or x.dtype.itemsize > dtype.itemsize):
            dtype = x.dtype
        elif x.is_float and x.dtype != dtype and x.dtype.itemsize == dtype.itemsize:
            dtype = FLOAT32
    return cast(a, dtype), cast(b, dtype)


def _spans(kernel: Tensor, dilations: Sequence[int]) -> list[Dim]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], dilations, strict=True)]


def _padded(x: Tensor, pads: Sequence[Dim]) -> Tensor:
    return arrays.pad(x, x.like(0), [0, 0, *pads[::2]], [0, 0, *pads[1::2]])


def _result_space(
    x: Tensor, kernel: Tensor, pads: Sequence[Dim], strides: list[int], dilations: list[int]
) -> list[Dim]:
    return [
        window_count(x.builder, x.shape[2 + i] + pads[2 * i] + pads[2 * i + 1], span, strides[i])
        for i, span in enumerate(_spans(kernel, dilations))
    ]


def _direct(
    x: Tensor,
    kernel: Tensor,
    groups: int,
    pads: list[Dim],
    strides: list[int],
    dilations: list[int],
) -> Tensor:
    shape = (x.shape[0], kernel.shape[0], *_result_space(x, kernel, pads, strides, dilations))
    if (own := fixed(pads)) is None or min(own) < 0:
        x, own = _padded(x, pads), [0] * len(pads)
    sides = own[::2] + own[1::2]
    return emit(
        "Conv", [x, kernel], shape, group=groups, pads=sides, strides=strides, dilations=dilations
    )


def _transposed(
    x: Tensor,
    kernel: Tensor,
    groups: int,
    pads: list[Dim],
    strides: list[int],
    spread: list[int],
    dilations: list[int],
) -> Tensor:
    """ConvTranspose gives the convolution that is padded by the kernel's span less one."""
    (outputs, inputs, *taps), spans = kernel.shape, _spans(kernel, dilations)
    kernel = reshape(
        arrays.reverse(kernel, range(2, x.rank)), (groups, outputs // groups, inputs, *taps)
    )
    kernel = transpose(kernel, [0, 2, 1, *range(3, kernel.rank)])
    kernel = reshape(kernel, (groups * inputs, outputs // groups, *taps))
    extra = [amount - (spans[index // 2] - 1) for index, amount in enumerate(pads)]
    # It crops by itself, as long as that leaves something of every input.
    crops = [
        -e if isinstance(e, int) and isinstance(p, int) and e < 0 <= p else 0
        for e, p in zip(extra, pads, strict=True)
    ]
    full = [(x.shape[2 + i] - 1) * spread[i] + span for i, span in enumerate(spans)]
    space = [size - crops[2 * i] - crops[2 * i + 1] for i, size in enumerate(full)]
    if not all(x.builder.ordered(1, size) for size in space):
        crops, space = [0] * len(crops), full
    y = emit(
        "ConvTranspose",
        [x, kernel],
        (x.shape[0], outputs, *space),
        group=groups,
        pads=crops[::2] + crops[1::2],
        strides=spread,
        dilations=dilations,
    )
    y = _padded(y, [amount + crop for amount, crop in zip(extra, crops, strict=True)])
    for axis, stride in enumerate(strides, 2):
        y = window(y, axis, 0, window_count(x.builder, y.shape[axis], 1, stride), stride)
    return y


def _by_taps(
    x: Tensor,
    kernel: Tensor,
    groups: int,
    pads: list[Dim],
    strides: list[int],
    dilations: list[int],
) -> Tensor:
    """One MatMul over shifted copies, for the types and ranks that ONNX Runtime's Conv lacks."""
    if (taps := fixed(kernel.shape[2:])) is None:
        what = f"a convolution of {x.dtype} whose kernel has a symbolic size"
        raise Unsupported(what, "fix the kernel's size, or convolve in float32")
    space, (outputs, inputs) = _result_space(x, kernel, pads, strides, dilations), kernel.shape[:2]
    x, batch, copies = _padded(x, pads), x.shape[0], []
    for tap in itertools.product(*map(range, taps)):
        part = x
        for i, offset in enumerate(tap):
            part = window(part, 2 + i, offset * dilations[i], space[i], strides[i])
        copies.append(reshape(part, (batch, groups, inputs, 1, product(space))))
    columns = reshape(
        arrays.concat(copies, 3), (batch, groups, inputs * len(copies), product(space))
    )
    weights = reshape(kernel, (groups, outputs // groups, inputs * len(copies)))
    y = emit("MatMul", [weights, columns], (batch, groups, outputs // groups, product(space)))
    return reshape(y, (batch, outputs, *space))
