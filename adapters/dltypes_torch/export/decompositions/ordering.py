"""Sorting and finding extremes. To torch a NaN is the largest of all, and ONNX leaves that open."""

from __future__ import annotations

import math
from typing import Any

import torch

from dltypes_torch.export.decompositions.table import AS_IT_IS, Tensor, aten, decomposes


def _place_of_extreme(find: Any, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """The first NaN counts as both the largest and the smallest."""
    if dim is None:
        place = _place_of_extreme(find, x.reshape(-1), 0, False)
        return place.reshape([1] * x.dim()) if keepdim else place
    if not x.is_floating_point():
        return find(x if x.dtype.itemsize >= 4 else x.int(), dim, keepdim)
    has_nan, first_nan = x.isnan().int().max(dim, keepdim)
    return torch.where(has_nan > 0, first_nan, find(x, dim, keepdim))


@decomposes(aten.argmax)
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of_extreme(torch.argmax, x, dim, keepdim)


@decomposes(aten.argmin)
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of_extreme(torch.argmin, x, dim, keepdim)


@decomposes(aten.max.dim)
def largest(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if not x.is_floating_point() or not x.dim():
        return AS_IT_IS
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@decomposes(aten.min.dim)
def smallest(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if not x.is_floating_point() or not x.dim():
        return AS_IT_IS
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


def ranking_keys(x: Tensor) -> Tensor:
    """What TopK ranks as torch does. Halving makes room at the top for inf, and inf is for NaN."""
    if not x.is_floating_point():
        return x if x.dtype.itemsize >= 4 else x.int()
    half = (x.float() if x.dtype.itemsize < 4 else x) * 0.5
    return torch.where(x.isnan(), math.inf, half.clamp(max=torch.finfo(half.dtype).max))


@decomposes(aten.topk)
def topk(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    places = ranking_keys(x).topk(k, dim, largest).indices
    return x.gather(dim, places), places


@decomposes(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    """TopK is always stable."""
    if not x.dim():
        return topk(x, 1)
    places = aten.sort.default(ranking_keys(x), dim, descending)[1]
    return x.gather(dim, places), places
