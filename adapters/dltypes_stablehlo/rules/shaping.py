"""Ops that make or rearrange a tensor, with fixed sizes or with sizes as operands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dltypes.symbolic.dim import Dim
from dltypes_stablehlo import arrays
from dltypes_stablehlo.arrays import dims_in
from dltypes_stablehlo.builder import SMALL
from dltypes_stablehlo.tensor import Tensor, broadcast, cast, constant, scalar
from dltypes_stablehlo.walk import Step, rule


@rule("constant")
def literal(step: Step) -> Tensor:
    array = step["value"]
    if array.size > 1 and not any(array.strides):
        return broadcast(constant(step.builder, np.array(array.flat[0])), array.shape)
    # A small one is copied, so that it does not keep the whole module in memory.
    return constant(step.builder, array if array.size > SMALL else np.array(array))


@rule("get_dimension_size")
def get_dimension_size(step: Step, x: Tensor) -> Tensor:
    return scalar(step.builder, x.shape[step["dimension"]], step.dtype)


@rule("iota", "dynamic_iota")
def iota(step: Step, sizes: Tensor | None = None) -> Tensor:
    shape, axis = _result_shape(step, sizes), step["iota_dimension"]
    counts = cast(arrays.iota(step.builder, shape[axis]), step.dtype)
    return arrays.broadcast_in_dim(counts, shape, [axis])


@rule("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(step: Step, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    return arrays.broadcast_in_dim(x, _result_shape(step, sizes), step["broadcast_dimensions"])


@rule("reshape", "dynamic_reshape")
def reshape(step: Step, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    return arrays.reshape(x, _result_shape(step, sizes))


@rule("transpose")
def transpose(step: Step, x: Tensor) -> Tensor:
    return arrays.transpose(x, step["permutation"])


@rule("reverse")
def reverse(step: Step, x: Tensor) -> Tensor:
    return arrays.reverse(x, step["dimensions"])


@rule("concatenate")
def concatenate(step: Step, *parts: Tensor) -> Tensor:
    return arrays.concat(parts, step["dimension"])


@rule("slice", "real_dynamic_slice")
def strided_slice(step: Step, x: Tensor, *bounds: Tensor) -> Tensor:
    starts, limits, strides = _lists(step, bounds, "start_indices", "limit_indices", "strides")
    builder, sizes = step.builder, _slice_sizes(step, bounds)
    for axis, (start, limit, stride) in enumerate(zip(starts, limits, strides, strict=True)):
        span = limit - start if sizes is None else sizes[axis]
        size = step.op.types[0].shape[axis] or (span + stride - 1) // stride
        # JAX also writes `dynamic_slice` this way, and XLA then clamps the start.
        start = builder.least(builder.most(start, 0), x.shape[axis] - span)
        x = arrays.window(x, axis, start, size, stride)
    return x


@rule("pad", "dynamic_pad")
def pad(step: Step, x: Tensor, fill: Tensor, *amounts: Tensor) -> Tensor:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    lows, highs, gaps = _lists(step, amounts, *names)
    return arrays.pad(arrays.dilate(x, fill, gaps), fill, lows, highs)


def _result_shape(step: Step, sizes: Tensor | None) -> Sequence[Dim]:
    if sizes is None:
        return step.shape
    pairs = zip(step.op.types[0].shape, dims_in(sizes), strict=True)
    return [dim if size is None else size for size, dim in pairs]


def _lists(step: Step, operands: Sequence[Tensor], *names: str) -> list[list[Dim]]:
    return [dims_in(x) for x in operands] or [step[name] for name in names]


def _slice_sizes(step: Step, bounds: Sequence[Tensor]) -> list[Dim] | None:
    """Where the limits are the starts plus known sizes, the shape does not depend on data."""
    terms = step.walk.operands_of(bounds[1], "add") if bounds else []
    return dims_in(terms[1 - terms.index(bounds[0])]) if terms and bounds[0] in terms else None
