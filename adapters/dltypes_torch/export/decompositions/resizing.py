"""Resize works out sizes and positions in float32, each in its own way, and torch in another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dltypes.errors import RunError
from dltypes_torch.export.decompositions.table import AS_IT_IS, Tensor, aten, decomposes, surely

# By these factors, the two agree on every nearest neighbour.
_PLAIN_FACTORS = (1 / 8, 1 / 4, 1 / 2, *range(1, 17))
_SMALL_PICTURE = 128


def _sizes(x: Tensor, factors: Sequence[float]) -> list[Any]:
    pairs = zip(x.shape[2:], factors, strict=True)
    return [size * int(by) if by == int(by) else torch.sym_int(size * by) for size, by in pairs]


def _nearest(x: Tensor, sizes: Sequence[Any], factors: Sequence[float | None]) -> Tensor:
    for dim, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        own, places = x.shape[dim], torch.arange(size, device=x.device)
        old, new = (torch.scalar_tensor(each, dtype=torch.int64) for each in (own, size))
        step = 1 / factor if factor else old.float() / new.float()
        nearest = torch.minimum((places.float() * step).long(), old - 1)
        if factor and len(sizes) == 2:  # torch's kernel for small pictures has two short cuts.
            is_small = torch.scalar_tensor(sum(sizes), dtype=torch.int64) <= _SMALL_PICTURE
            nearest = torch.where(is_small & (new == 2 * old), places // 2, nearest)
            nearest = torch.where(is_small & (new == old), places, nearest)
        x = x.index_select(dim, nearest)
    return x


def _is_plain(x: Tensor, sizes: Sequence[Any]) -> bool:
    return all(
        any(surely(size * 8 == own * int(8 * by)) for by in _PLAIN_FACTORS)
        for own, size in zip(x.shape[2:], sizes, strict=True)
    )


@decomposes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def nearest_by(x: Tensor, sizes: Sequence[Any] | None, factors: Sequence[float] | None) -> Tensor:
    if factors is None:
        assert sizes is not None
        return AS_IT_IS if _is_plain(x, sizes) else _nearest(x, sizes, [None] * len(sizes))
    if all(by in _PLAIN_FACTORS for by in factors):
        return AS_IT_IS
    return _nearest(x, _sizes(x, factors), factors)


def _interpolates(by_factors: Any, to_sizes: Any, has_own_factors: bool = True) -> None:
    def decomposition(x: Tensor, sizes: Any, align_corners: bool, factors: Any) -> Tensor:
        """`int(90 * 0.7)` is 62, and 63 in float32."""
        if factors is None:
            return to_sizes(x, sizes, align_corners)
        is_exact = all(float(np.float32(by)) == by for by in factors)
        if is_exact and has_own_factors and x.is_floating_point():
            return AS_IT_IS
        return to_sizes(x, _sizes(x, factors), align_corners, *factors)

    decomposes(by_factors)(decomposition)
    decomposes(to_sizes)(partial(_refuse_if_unlike, to_sizes.__name__))


def _refuse_if_unlike(
    op: str, x: Tensor, _: Any, align_corners: bool, *__: Any, **___: Any
) -> Tensor:
    if not x.is_floating_point():
        message = f"`{op}` of {x.dtype} has no translation to ONNX, which rounds in another way"
        raise RunError(message, "convert the picture to float32 before it is resized")
    if align_corners and "_aa" in op:
        message = f"`{op}` has no translation to ONNX with both `antialias` and `align_corners`"
        raise RunError(message, "leave one of them out")
    return AS_IT_IS


for _op in (aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d):
    _interpolates(_op.vec, _op.default)
for _op in (aten.upsample_linear1d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa):
    _interpolates(_op.vec, _op.default, has_own_factors=False)
