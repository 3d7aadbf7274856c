"""The table of decompositions, and what they are written with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Tensor: TypeAlias = Any
Decomposition: TypeAlias = Callable[..., Any]

aten = torch.ops.aten
# What a decomposition returns where the exporter's own way is right.
AS_IT_IS: Any = NotImplemented

_TABLE: dict[Any, Decomposition] = {}
_open: ContextVar[frozenset[Decomposition]] = ContextVar("open", default=frozenset())


def decomposes(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    """Inside its own decomposition, an op has the exporter's translation."""

    def register(function: Decomposition) -> Decomposition:
        _TABLE.update({getattr(op, "default", op): function for op in ops})
        return function

    return register


def with_ours(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    return {**table, **{op: partial(_apply, ours, table.get(op)) for op, ours in _TABLE.items()}}


def _apply(ours: Decomposition, theirs: Decomposition | None, *args: Any, **kwargs: Any) -> Any:
    if ours not in _open.get():
        token = _open.set(_open.get() | {ours})
        try:
            result = ours(*args, **kwargs)
        finally:
            _open.reset(token)
        if result is not AS_IT_IS:
            return result
    return AS_IT_IS if theirs is None else theirs(*args, **kwargs)


def promoted(*operands: Any, to_float: bool = False) -> tuple[list[Tensor], Any]:
    """One or two operands as tensors to compute with, and the dtype of the result."""
    dtype = torch.result_type(operands[0], operands[-1])
    if to_float and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    tensors = [
        x.to(wide) if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=wide)
        for x in operands
    ]
    return tensors, dtype


def formula(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    """For a function of real numbers that takes several ops, and rounds to 16 bits only once."""

    def register(function: Decomposition) -> Decomposition:
        @wraps(function)
        def widened(*operands: Any) -> Tensor:
            if torch.result_type(operands[0], operands[-1]).is_complex:
                return AS_IT_IS
            tensors, dtype = promoted(*operands, to_float=True)
            return function(*tensors).to(dtype)

        decomposes(*ops)(widened)
        return function

    return register


def as_torch_composes(op: Any, *args: Any, **kwargs: Any) -> Any:
    """An op in the simpler ones that torch itself computes it with."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def surely(claim: Any) -> bool:
    """Whether a claim about sizes holds at all of them. `if claim` would add a limit."""
    return bool(statically_known_true(claim))


def positions(x: Tensor, dim: int) -> Tensor:
    """The indices along a dim, shaped to broadcast against the tensor."""
    later = x.dim() - 1 - dim % x.dim()
    return torch.arange(x.shape[dim], device=x.device)[(..., *[None] * later)]
