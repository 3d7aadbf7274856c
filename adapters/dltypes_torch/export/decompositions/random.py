"""Random ops whose ONNX namesakes draw from another distribution."""

from __future__ import annotations

from typing import Any

import torch

from dltypes_torch.export.decompositions.table import AS_IT_IS, Tensor, aten, decomposes


@decomposes(aten.bernoulli.default)
def bernoulli(x: Tensor, **_: Any) -> Tensor:
    """ONNX's definition gives 1 with the probability of 0."""
    return (torch.rand_like(x, dtype=torch.float32) < x).to(x.dtype)


@decomposes(aten.native_dropout)
def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """ONNX Runtime removes a Dropout, in training mode too."""
    if train is False or p == 0:
        return AS_IT_IS
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@decomposes(aten.dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return native_dropout(x, p, train)[0] if train and p else AS_IT_IS


@decomposes(aten.multinomial)
def multinomial(x: Tensor, count: Any, replacement: bool = False, **_: Any) -> Tensor:
    """ONNX's always puts back what it drew. A race of exponential clocks does not."""
    if replacement:
        return AS_IT_IS
    return (x / -torch.rand_like(x).clamp(min=1e-30).log()).topk(count).indices
