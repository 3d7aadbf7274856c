from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dltypes.core.device import parse_device
from dltypes.core.dtype import DType
from dltypes.promotion.array_api import array_api_op
from dltypes_torch.exchange import find
from dltypes_torch.tensors import from_numpy

_LAYERS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda x: nn.Linear(2, 2)(x),
    "conv": lambda x: nn.Conv1d(2, 2, 1)(x),
    "embedding": lambda table: functional.embedding(torch.tensor([0]), table[0]),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "layer_norm": lambda x: nn.LayerNorm(2)(x),
    "batch_norm": lambda x: nn.BatchNorm1d(2)(x),
    "softmax": lambda x: functional.softmax(x, -1),
    "gelu": functional.gelu,
    "max_pool": lambda x: functional.max_pool1d(x, 2),
    "mse_loss": lambda x: functional.mse_loss(x, x),
    "cross_entropy": lambda x: functional.cross_entropy(x[0], torch.tensor([0, 1])),
}


def enter(mode: str, device: str) -> None:
    if device != "cpu":
        torch.set_default_device(str(find(parse_device(device))))


def tensor(array: Any, weak: bool) -> Any:
    return from_numpy(array, torch.get_default_device())


def function(op: str) -> Callable[..., Any]:
    return _LAYERS.get(op) or array_api_op(torch, op)


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    if mixed is None:
        return function(op)(*operands), False
    with torch.autocast(torch.get_default_device().type, mixed.to("torch")):
        return function(op)(*operands), False
