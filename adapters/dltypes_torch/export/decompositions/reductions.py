"""Sums, means and products, along dims and of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from dltypes.errors import RunError
from dltypes_torch.export.decompositions.table import (
    AS_IT_IS,
    Tensor,
    as_torch_composes,
    aten,
    decomposes,
    positions,
    surely,
)

_MAX_ROWS = 64


def _casts_first(op: Any, place: int | None = None) -> None:
    """`dtype` is the one to compute in. The exporter casts only the result."""

    def decomposition(x: Tensor, *args: Any, dtype: Any = None) -> Tensor:
        if place is not None and len(args) > place:
            args, dtype = args[:place], args[place]
        return AS_IT_IS if dtype in (None, x.dtype) else op(x.to(dtype), *args)

    decomposes(op)(decomposition)


for _op in (aten.softmax.int, aten.log_softmax.int):
    _casts_first(_op, 1)
decomposes(aten.special_softmax)(lambda x, dim, dtype=None: x.softmax(dim, dtype))
decomposes(aten.special_log_softmax)(lambda x, dim, dtype=None: x.log_softmax(dim, dtype))


def _count(x: Tensor, dims: Sequence[int] | None) -> Any:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.dim() else x.numel()


def _may_be_empty(count: Any) -> bool:
    """Where values decide it. A dim of an input that may be 0 is tried by verification."""
    return surely(count == 0) or bool(free_unbacked_symbols(count))


@decomposes(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """That of nothing is NaN, and 0 in ONNX Runtime."""
    if _may_be_empty(count := _count(x, dim)):
        return x.sum(dim, keepdim, dtype=dtype) / count
    return AS_IT_IS if dtype in (None, x.dtype) else x.to(dtype).mean(dim, keepdim)


@decomposes(aten.var.correction)
def variance(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    if x.is_complex():
        return AS_IT_IS
    wide = x.float() if x.dtype.itemsize < 4 else x
    deviations = wide - (wide.mean() if dim is None else wide.mean(dim, True))
    count = torch.scalar_tensor(_count(x, dim), dtype=wide.dtype)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return ((deviations * deviations).sum(dim, keepdim) / freedom).to(x.dtype)


@decomposes(aten.var_mean.correction)
def variance_and_mean(x: Tensor, dim: Sequence[int] | None = None, **options: Any) -> Any:
    return variance(x, dim, **options), x.mean(dim, options.get("keepdim", False))


@decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The maximum of nothing is the lowest integer, which counts as true."""
    dims = [dim] if isinstance(dim, int) else dim
    found = x.bool() if dims == [] else x.bool().sum(dims, keepdim) > 0
    return found.to(x.dtype) if x.dtype == torch.uint8 else found


@decomposes(aten.all.default, aten.all.dim, aten.all.dims)
def all_of(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    found = ~any_of(~x.bool(), dim, keepdim)
    return found.to(x.dtype) if x.dtype == torch.uint8 else found


@decomposes(aten.logcumsumexp)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """One shift for the whole dim would turn all that comes before a large value into -inf."""
    if not x.dim() or x.is_complex():
        return AS_IT_IS
    rows, length = x.movedim(dim, -1), x.shape[dim]
    if not isinstance(length, int):
        places = torch.arange(length, device=x.device)
        earlier = torch.where(places <= places[:, None], rows[..., None, :], -math.inf)
        return earlier.logsumexp(-1).movedim(-1, dim)
    for step in (1 << n for n in range(max(length - 1, 0).bit_length())):
        later = torch.logaddexp(rows[..., step:], rows[..., :-step])
        rows = torch.cat([rows[..., :step], later], -1)
    return rows.movedim(-1, dim).clone()


def _adds_a_product(op: Any, product: Any) -> None:
    def decomposition(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        """With a `beta` of 0 the first operand is not read: it is often `torch.empty`. The
        exporter also rounds the factors to float32, and multiplies integers by floats."""
        if not x.is_floating_point() and not x.is_complex():
            beta, alpha = int(beta), int(alpha)
        if beta == 0:
            return product(a, b) * alpha
        is_exact = x.dtype != torch.float64 or alpha == beta == 1
        return AS_IT_IS if x.is_floating_point() and is_exact else x * beta + product(a, b) * alpha

    decomposes(op)(decomposition)


_adds_a_product(aten.addmm, torch.mm)
_adds_a_product(aten.addmv, torch.mv)
_adds_a_product(aten.baddbmm, torch.bmm)
_adds_a_product(aten.addbmm, lambda a, b: torch.bmm(a, b).sum(0).to(a.dtype))
decomposes(aten.addcmul)(lambda x, a, b, *, value=1: x + value * a * b)
decomposes(aten.addcdiv)(lambda x, a, b, *, value=1: x + value * a / b)


@decomposes(aten.einsum)
def einsum(equation: str, operands: Sequence[Tensor], **_: Any) -> Tensor:
    """Einsum's sums of integers go through float64, and torch's give int64."""
    if operands[0].is_floating_point() or operands[0].is_complex():
        return AS_IT_IS
    return as_torch_composes(aten.einsum.default, equation, operands)


@decomposes(aten.amax)
def amax(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return x.amax(list(dim or range(x.dim())), keepdim) if x.dim() else x.clone()


@decomposes(aten.amin)
def amin(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return x.amin(list(dim or range(x.dim())), keepdim) if x.dim() else x.clone()


@decomposes(aten.logdet)
def logdet(x: Tensor) -> Tensor:
    """By elimination, since the determinant itself soon leaves float32."""
    if x.is_complex() or not x.numel():
        return AS_IT_IS
    if not isinstance(x.shape[-1], int) or x.shape[-1] > _MAX_ROWS:
        message = f"`logdet` has a translation to ONNX only for a fixed size up to {_MAX_ROWS}"
        raise RunError(message, "compute it outside the model")
    total, sign = x.new_zeros(x.shape[:-2]), x.new_ones(x.shape[:-2])
    for _ in range(x.shape[-1]):
        place = x[..., :1].abs().argmax(-2, keepdim=True)
        row = x.take_along_dim(place, -2)
        pivot, rest = (
            row[..., :1],
            torch.where(positions(x, -2) == place, x[..., :1, :], x)[..., 1:, :],
        )
        total = total + pivot.abs().log()[..., 0, 0]
        sign = sign * torch.where(place == 0, pivot, -pivot).sign()[..., 0, 0]
        x = rest[..., 1:] - rest[..., :1] / torch.where(pivot == 0, 1, pivot) * row[..., 1:]
    return total + sign.log()


@decomposes(aten.linalg_vector_norm)
def vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Over all dims, the exporter forgets `keepdim`. It also takes a root in float32."""
    if x.is_complex():
        return AS_IT_IS
    x = x.to(dtype or x.dtype)
    if not x.dim():
        return x.abs() if ord else (x != 0).to(x.dtype)
    dims = list(range(x.dim())) if dim is None or dim == [] else dim
    if x.dtype == torch.float64 and ord not in (0, 1, 2, math.inf, -math.inf):
        return (x.abs() ** ord).sum(dims, keepdim) ** (1 / ord)
    return torch.linalg.vector_norm(x, ord, dims, keepdim)
