"""Gathering, scattering and views."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from dltypes_torch.export.decompositions.table import (
    AS_IT_IS,
    Tensor,
    aten,
    decomposes,
    positions,
    surely,
)


@decomposes(aten.diagonal, aten.diagonal_copy)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask and sums, so any infinity in a column makes a NaN."""
    square = x.movedim((dim1, dim2), (-2, -1))
    (height, width), top, left = square.shape[-2:], max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(height - top, width - left), 0)
    places = torch.arange(length, device=x.device) * (width + 1) + (top * width + left)
    return square.reshape(*square.shape[:-2], height * width).index_select(-1, places)


@decomposes(aten.copy)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The source is broadcast."""
    pairs = zip(x.shape, source.shape, strict=False)
    if x.dim() == source.dim() and all(surely(a == b) for a, b in pairs):
        return AS_IT_IS
    return aten.copy(x, source.expand(x.shape))


@decomposes(aten.narrow.default)
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """From a negative start, the end may come to 0, which is no end."""
    return x.narrow(dim, x.shape[dim] + start, length) if surely(start < 0) else AS_IT_IS


@decomposes(aten.squeeze.dim, aten.squeeze_copy.dim)
def squeeze(x: Tensor, dim: int) -> Tensor:
    """torch leaves a dim alone unless it is 1, and Squeeze insists on 1."""
    if not x.dim() or free_unbacked_symbols(x.shape[dim]) or guard_or_false(x.shape[dim] == 1):
        return AS_IT_IS
    return x.clone()


def _as_large_as(source: Tensor, index: Tensor) -> Tensor:
    """torch reads only as much of the source as there are indices."""
    for dim, size in enumerate(index.shape if source.dim() else ()):
        source = source if surely(source.shape[dim] == size) else source.narrow(dim, 0, size)
    return source


@decomposes(aten.scatter.src)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter(dim, index, _as_large_as(source, index))


@decomposes(aten.scatter_add)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_add(dim, index, _as_large_as(source, index))


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """The exporter takes the last value for a mean, and its extremes lose NaN and infinity."""
    if not x.dim():
        one = (y.reshape(1) for y in (x, index, source))
        flat = scatter_reduce(next(one), 0, *one, reduce, include_self=include_self)
        return flat.reshape(())
    source = _as_large_as(source, index)
    if reduce in ("amax", "amin"):
        # Any of the values that reach a place is a neutral start there.
        start = x if include_self else x.scatter(dim, index, source)
        result = start.scatter_reduce(dim, index, source, reduce)
        if not x.is_floating_point():
            return result
        return result - start.clamp(0, 0).scatter_add(dim, index, source.clamp(0, 0))
    start = x if include_self else x.scatter(dim, index, int(reduce == "prod"))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source))
    rounding = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=rounding)


@decomposes(aten.nonzero)
def nonzero(x: Tensor) -> Tensor:
    """A 0-d tensor has no coordinates."""
    return (x != 0).nonzero() if x.dim() else x.reshape(1).nonzero()[:, :0]


@decomposes(aten._unique2)
def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """Unique has no order for a NaN, and each is a value of its own."""
    if not x.is_floating_point():
        return AS_IT_IS
    values, order = x.flatten().sort()
    is_first = (values != values.roll(1)) | (positions(values, 0) == 0)
    starts = is_first.nonzero()[:, 0]
    inverse = torch.zeros_like(order).scatter(0, order, is_first.cumsum(0) - 1).reshape(x.shape)
    counts = torch.cat([starts, starts.new_full((1,), x.numel())]).diff()
    return (
        values[starts],
        inverse if return_inverse else order[:0],
        counts if return_counts else order[:0],
    )


@decomposes(aten.unsqueeze)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """The exporter has none for complex numbers, in which some models rotate by position."""
    if not x.is_complex():
        return AS_IT_IS
    return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim % (x.dim() + 1)))
