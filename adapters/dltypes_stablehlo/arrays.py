"""Moving elements around. Each function folds what is known, and emits nothing for a no-op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from dltypes.symbolic.dim import Dim, Expr, product, total
from dltypes_stablehlo.builder import SMALL, Builder
from dltypes_stablehlo.tensor import (
    INT64,
    Shape,
    Tensor,
    apply,
    broadcast,
    carrier,
    cast,
    constant,
    emit,
    scalar,
)

T = TypeVar("T")
_BEFORE_THE_START = -(1 << 63) + 1


def replaced(items: Sequence[T], index: int, *new: T) -> tuple[T, ...]:
    return (*items[:index], *new, *items[index + 1 :])


def others(rank: int, *axes: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def fixed(dims: Sequence[Dim]) -> list[int] | None:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return sizes if len(sizes) == len(dims) else None


def dims_in(x: Tensor) -> list[Dim]:
    """Return the elements of a small integer tensor. Those that are not known get symbols."""
    if x.items is not None:
        return list(x.items.ravel().tolist())
    builder, flat = x.builder, reshape(cast(x, INT64), [product(x.shape)])
    count = flat.shape[0]
    assert isinstance(count, int)
    if x.rank == 0:
        return [_signed(cast(x, INT64))]
    return [_signed(take(flat, scalar(builder, i), 0)) for i in range(count)]


def _signed(x: Tensor) -> Dim:
    """A symbol is never negative, so any other number is the difference of two."""
    above = apply("Max", x, 0)
    return x.builder.new_symbol(above.value) - x.builder.new_symbol((above - x).value)


def moved(op: str, x: Tensor, shape: Sequence[Dim], *more: ir.Value, **attributes: Any) -> Tensor:
    """Emit a data movement op, which ONNX Runtime has for every type."""
    value = x.builder.node(op, x.value, *more, **attributes)
    return Tensor(x.builder, x.dtype, tuple(shape), value)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    builder, shape = x.builder, tuple(shape)
    if x.shape == shape:
        return x
    if x.base is not None and all(dim == 1 for dim in x.base.shape):
        return broadcast(reshape(x.base, ()), shape)
    if x.items is not None and (sizes := fixed(shape)) is not None:
        return constant(builder, x.items.reshape(sizes), x.dtype)
    if _without_ones(x.shape) == _without_ones(shape):
        if x.base is not None:
            own = (d for d, full in zip(_base_shape(x), x.shape, strict=True) if full != 1)
            return _spread(x.base, [1 if dim == 1 else next(own) for dim in shape], shape)
        if (axes := _added_ones(x.shape, shape)) is not None:
            return moved("Unsqueeze", x, shape, builder.sizes(axes))
        if (axes := _added_ones(shape, x.shape)) is not None:
            return moved("Squeeze", x, shape, builder.sizes(axes))
    if sum(isinstance(dim, Expr) for dim in shape) == 1 and 0 not in shape:
        with_rest = [dim if isinstance(dim, int) else -1 for dim in shape]
        return moved("Reshape", x, shape, builder.sizes(with_rest))
    may_be_empty = not all(builder.ordered(1, dim) for dim in shape)
    return moved("Reshape", x, shape, builder.sizes(shape), allowzero=int(may_be_empty))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] for axis in order]
    if (real := [axis for axis in order if x.shape[axis] != 1]) == sorted(real):
        return reshape(x, shape)
    if x.base is not None:
        return broadcast(transpose(reshape(x.base, _base_shape(x)), order), shape)
    if x.items is not None:
        return constant(x.builder, x.items.transpose(order), x.dtype)
    return moved("Transpose", x, shape, perm=list(order))


def arranged(x: Tensor, places: Sequence[int]) -> Tensor:
    """Axis `i` goes to `places[i]`; only the order of the places counts."""
    return transpose(x, sorted(range(x.rank), key=places.__getitem__))


def broadcast_in_dim(x: Tensor, shape: Sequence[Dim], places: Sequence[int]) -> Tensor:
    x = arranged(x, places)
    own = dict(zip(sorted(places), _base_shape(x), strict=True))
    return _spread(x.compact, [own.get(axis, 1) for axis in range(len(shape))], shape)


def iota(builder: Builder, size: Dim) -> Tensor:
    if isinstance(size, int) and size <= SMALL:
        return constant(builder, np.arange(size, dtype=np.int64))
    value = builder.node("Range", *map(builder.size, (0, size, 1)))
    return Tensor(builder, INT64, (size,), value)


def window(x: Tensor, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
    """Slice `size` elements along an axis, all of them in bounds."""
    builder, shape = x.builder, replaced(x.shape, axis, size)
    if shape == x.shape:
        return x
    if x.base is not None and _base_shape(x)[axis] == 1:
        return broadcast(x.base, shape)
    if not all(map(builder.is_size, (start, step))):
        # With a Slice, the result's shape would seem to depend on data.
        offsets = iota(builder, size) * scalar(builder, step)
        return take(x, offsets + scalar(builder, start), axis)
    end = start + (size - 1) * step + 1
    end = end if builder.ordered(1, size) else builder.most(end, 0)
    if x.items is not None and fixed([start, end, step]):
        index = (*[slice(None)] * axis, slice(start, end, step))
        return constant(builder, x.items[index], x.dtype)
    return moved("Slice", x, shape, *(builder.sizes([d]) for d in (start, end, axis, step)))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if x.items is not None and indices.items is not None and indices.items.dtype != object:
        return constant(x.builder, np.asarray(np.take(x.items, indices.items, axis)), x.dtype)
    return moved("Gather", x, replaced(x.shape, axis, *indices.shape), indices.value, axis=axis)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return moved("GatherElements", x, indices.shape, indices.value, axis=axis)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if not rest:
        return first
    arrays = [x.items for x in (first, *rest) if x.items is not None]
    if len(arrays) > len(rest):
        return constant(first.builder, np.concatenate(arrays, axis), first.dtype)
    shape = replaced(first.shape, axis, total(x.shape[axis] for x in parts))
    return moved("Concat", first, shape, *(x.value for x in rest), axis=axis)


def reverse(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not (axes := [axis for axis in axes if _base_shape(x)[axis] != 1]):
        return x
    bounds = ([-1] * len(axes), [_BEFORE_THE_START] * len(axes), axes, [-1] * len(axes))
    return moved("Slice", x, x.shape, *map(x.builder.sizes, bounds))


def pad(x: Tensor, fill: Tensor, lows: Sequence[Dim], highs: Sequence[Dim]) -> Tensor:
    """A negative amount crops."""
    builder, shape = x.builder, [sum(d) for d in zip(x.shape, lows, highs, strict=True)]
    added = [builder.most(amount, 0) for amount in (*lows, *highs)]
    if any(amount != 0 for amount in added):
        grown = tuple(d + added[i] + added[x.rank + i] for i, d in enumerate(x.shape))
        if 0 in x.shape:
            return broadcast(fill, shape)
        wide = cast(x, carrier("Pad", x.dtype))
        padded = emit("Pad", [wide], grown, builder.sizes(added), cast(fill, wide.dtype).value)
        x = cast(padded, x.dtype)
    for axis, size in enumerate(shape):
        x = window(x, axis, added[axis] - lows[axis], size)
    return x


def dilate(x: Tensor, fill: Tensor, gaps: Sequence[Dim]) -> Tensor:
    """Put `gaps[axis]` elements between neighbours."""
    for axis, gap in enumerate(gaps):
        if gap != 0 and (size := x.shape[axis]) not in (0, 1):
            rows, zeros = reshape(x, replaced(x.shape, axis, size, 1)), [0] * (x.rank + 1)
            rows = pad(rows, fill, zeros, replaced(zeros, axis + 1, gap))
            x = reshape(rows, replaced(x.shape, axis, size * (gap + 1)))
            x = window(x, axis, 0, x.builder.most(size * (gap + 1) - gap, 0))
    return x


def clamp_index(index: Tensor, highest: Dim) -> Tensor:
    """Cast an index to int64, and clamp it between 0 and `highest`."""
    if index.dtype == np.uint64:
        index = apply("Min", index, np.iinfo(np.int64).max)
    return apply("Min", apply("Max", cast(index, INT64), 0), scalar(index.builder, highest))


def _base_shape(x: Tensor) -> Shape:
    return (1,) * (x.rank - x.compact.rank) + x.compact.shape


def _spread(base: Tensor, aligned: Sequence[Dim], shape: Sequence[Dim]) -> Tensor:
    lead = next((axis for axis, dim in enumerate(aligned) if dim != 1), len(aligned))
    keeps_rank = len(aligned) == base.rank and tuple(aligned) == base.shape
    return broadcast(base if keeps_rank else reshape(base, aligned[lead:]), shape)


def _without_ones(shape: Shape) -> list[Dim]:
    return [dim for dim in shape if dim != 1]


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    rest, added = list(short), []
    for axis, dim in enumerate(long):
        if rest[:1] == [dim]:
            rest.pop(0)
        else:
            added.append(axis)
    return None if rest else added
