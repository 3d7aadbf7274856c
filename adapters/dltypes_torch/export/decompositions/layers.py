"""Losses, normalizing layers and activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from dltypes.errors import RunError
from dltypes_torch.export.decompositions.table import AS_IT_IS, Tensor, aten, decomposes

_MEAN, _SUM = 1, 2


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


@decomposes(aten._softmax_backward_data)
def softmax_gradient(gradient: Tensor, result: Tensor, dim: int, dtype: Any) -> Tensor:
    total = (gradient * result).sum(dim, keepdim=True)
    return (result * (gradient - total)).to(dtype).contiguous()


@decomposes(aten.native_layer_norm)
def layer_norm(x: Tensor, shape: Sequence[Any], weight: Tensor, bias: Tensor, eps: float) -> Any:
    """LayerNormalization returns its statistics in float32 alone."""
    if x.dtype == torch.float32:
        return AS_IT_IS
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return torch.layer_norm(x, shape, weight, bias, eps), mean, (variance + eps).rsqrt()


@decomposes(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval_mode(x: Tensor, *arguments: Any) -> Any:
    """It has no statistics of the batch to return."""
    normalized = aten._native_batch_norm_legit_no_training(x, *arguments)[0]
    return normalized, x.new_empty(0), x.new_empty(0)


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
    return aten._native_batch_norm_legit_no_training(*arguments)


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
