"""Pooling, resizing, normalizing and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from dltypes.core.errors import RunError
from dltypes_torch.export.decompositions.table import (
    AS_IT_IS,
    Tensor,
    aten,
    decomposes,
    positions,
    surely,
)

_MEAN, _SUM = 1, 2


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


@decomposes(aten.cross_entropy_loss)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The exporter ignores `label_smoothing`, and takes no probabilities as targets."""
    dim = min(1, x.dim() - 1)
    logs, share = x.log_softmax(dim), label_smoothing / x.shape[dim] if label_smoothing else 0
    weighted = logs if weight is None else logs * weight[(..., *[None] * (x.dim() - 1 - dim))]
    if target.is_floating_point():
        return _reduced(-(weighted * (target * (1 - label_smoothing) + share)).sum(dim), reduction)
    plain = aten.nll_loss_nd(logs, target, weight, reduction, ignore_index)
    if not label_smoothing:
        return plain
    counts = target != ignore_index
    spread = torch.where(counts, -weighted.sum(dim), 0)
    if reduction == _MEAN:
        weights = counts if weight is None else torch.where(counts, weight[target * counts], 0)
        spread = spread.sum() / weights.sum()
    return plain * (1 - label_smoothing) + (spread.sum() if reduction == _SUM else spread) * share


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


@decomposes(aten.multi_margin_loss)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor = None,
    reduction: int = 1,
) -> Tensor:
    """torch's kernel passes over a NaN."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    gaps = margin - rows.gather(1, labels) + rows
    counts = (gaps > 0) & (positions(rows, 1) != labels)
    losses = torch.where(counts, gaps**p * (1 if weight is None else weight[labels]), 0).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


@decomposes(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if training:
        return _by_batch_statistics(x, weight, bias, eps)
    arguments = x, weight, bias, running_mean, running_var, momentum, eps
    return aten._native_batch_norm_legit_no_training(*arguments)[0], x.new_empty(0), x.new_empty(0)


@decomposes(aten._native_batch_norm_legit_functional)
def batch_norm_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """In training mode too, the exporter normalizes by the running statistics."""
    state = running_mean, running_var
    results = batch_norm(x, weight, bias, *state, training, momentum, eps)
    if not training:
        return *results, *(each.clone() for each in state)
    seen = torch.var_mean(x, [0, *range(2, x.dim())])[::-1]
    return *results, *(old + (new - old) * momentum for old, new in zip(state, seen, strict=True))


def _by_batch_statistics(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    result = (x - mean) * scale
    result = result if weight is None else result * weight.reshape(mean.shape)
    result = result if bias is None else result + bias.reshape(mean.shape)
    return result, mean.flatten(), scale.flatten()


@decomposes(
    aten.embedding_bag.default,
    aten.embedding_bag.padding_idx,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
)
def embedding_bag(table: Tensor, *_: Any, **__: Any) -> Any:
    if table.dtype == torch.float64:
        message = "`embedding_bag` in float64 has no translation to ONNX"
        raise RunError(message, "keep its table in float32")
    return AS_IT_IS


@decomposes(aten.gelu)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """ONNX's own definition has its constants in float32."""
    if x.dtype != torch.float64 or approximate != "tanh":
        return AS_IT_IS
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
