"""Pools with a divisor, with free sizes, or with the places of their maxima."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from dltypes_torch.export.decompositions.ordering import ranking_keys
from dltypes_torch.export.decompositions.table import AS_IT_IS, Tensor, aten, decomposes, surely


def _average_pool(op: Any, rank: int) -> None:
    def decomposition(
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The exporter ignores `divisor_override`."""
        kernel, stride, padding = (
            _per_dim(each, rank) for each in (kernel, stride or kernel, padding)
        )
        if divisor_override is None:
            return op(x, kernel, stride, padding, ceil_mode, count_include_pad)
        sizes = op(x, kernel, stride, padding, ceil_mode).shape[-rank:]
        # With enough zeros all round, every window is whole.
        pads: list[Any] = []
        for size, own, window, step, pad in zip(
            sizes, x.shape[-rank:], kernel, stride, padding, strict=True
        ):
            pads[:0] = [pad, torch.sym_max((size - 1) * step + window - own - pad, 0)]
        means = op(functional.pad(x, pads), kernel, stride, [0] * rank)
        return means * (math.prod(kernel) / divisor_override)

    decomposes(op)(decomposition)


def _per_dim(sizes: Sequence[int] | int, rank: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * rank if len(listed) == 1 else listed


_average_pool(aten.avg_pool2d, 2)
_average_pool(aten.avg_pool3d, 3)


def _windows(size: Any, count: Any, device: Any) -> tuple[Tensor, Tensor]:
    """Where each window of an adaptive pool starts and ends, as columns."""
    numbers = torch.arange(count, device=device)[:, None]
    return numbers * size // count, ((numbers + 1) * size + count - 1) // count


def _gathered_windows(x: Tensor, dim: int, count: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The windows along a dim, in two new last dims. A short one repeats its last element.
    Also their places, and which of those are no repeats."""
    starts, ends = _windows(x.shape[dim], count, x.device)
    places = starts + torch.arange(x.shape[dim] // count + 2, device=x.device)
    within = torch.minimum(places, ends - 1)
    return x.movedim(dim, -1)[..., within], within, places < ends


@decomposes(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """The exporter has it only for fixed sizes."""
    own = x.shape[-len(sizes) :]
    if all(
        isinstance(a, int) and isinstance(b, int) and b and a % b == 0
        for a, b in zip(own, sizes, strict=True)
    ):
        kernel = [a // b for a, b in zip(own, sizes, strict=True)]
        return (aten.avg_pool2d if len(sizes) == 2 else aten.avg_pool3d)(x, kernel)
    for dim, count in enumerate(sizes, -len(sizes)):
        if not surely(x.shape[dim] == count):
            windows, _, counts = _gathered_windows(x, dim, count)
            x = (torch.where(counts, windows, 0).sum(-1) / counts.sum(-1)).movedim(-1, dim)
    return x.clone(memory_format=torch.contiguous_format)


@decomposes(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, sizes: Sequence[Any]) -> Any:
    """From the last dim on, so that the first of equal values wins, as in torch."""
    own = x.shape[-len(sizes) :]
    places = torch.arange(math.prod(own), device=x.device).reshape(own).expand(x.shape)
    for dim, count in reversed(list(enumerate(sizes, -len(sizes)))):
        x, best = _gathered_windows(x, dim, count)[0].max(-1)
        places = _gathered_windows(places, dim, count)[0].gather(-1, best[..., None])[..., 0]
        x, places = x.movedim(-1, dim), places.movedim(-1, dim)
    return tuple(y.clone(memory_format=torch.contiguous_format) for y in (x, places))


def _max_pool_with_indices(op: Any) -> None:
    def decomposition(x: Tensor, *window: Any, **named: Any) -> Any:
        """A window's maximum is its NaN, if it has one."""
        if not x.is_floating_point():
            return AS_IT_IS
        return op(x, *window, **named)[0], op(ranking_keys(x), *window, **named)[1]

    decomposes(op)(decomposition)


for _op in (
    aten.max_pool1d_with_indices,
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
):
    _max_pool_with_indices(_op.default)
