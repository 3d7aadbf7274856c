"""The primitives in NumPy, for constants and shapes. An array of objects holds symbolic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.lowering import sizes
from dltypes.lowering.primitives import Size
from dltypes.protocols import Array

# A larger result is computed in the target, so that it is not stored in the model.
_MAX_ELEMENTS = 4096
# Each symbolic size costs the target nodes of its own, so only what may be a shape stays here.
_MAX_SIZES = 16

_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": sizes.larger,
    "minimum": sizes.smaller,
    "less": sizes.less,
    "equal": sizes.equal,
    "less_equal": lambda a, b: 1 - sizes.less(b, a),
    "logical_and": operator.mul,
    "logical_or": sizes.larger,
    "logical_not": lambda a: 1 - a,
    "negative": lambda a: 0 - a,
    "abs": lambda a: sizes.larger(a, 0 - a),
    "floor": lambda a: a,
    "ceil": lambda a: a,
}
# The dtypes whose arithmetic on sizes neither wraps nor rounds.
_WIDE = ("int32", "int64", "float32", "float64")
_REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class CannotFold(Exception):
    """The target has to compute it."""


def of_sizes(items: Sequence[Size], shape: Sequence[int]) -> Array:
    """`np.array` would ask a symbolic size for its value."""
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def _as_sizes(array: Array) -> Array:
    if array.dtype == object:
        return array
    if array.dtype.name not in ("bool", *_WIDE):
        raise CannotFold
    if array.dtype.kind == "f" and not ((abs(array) <= 2**24) & (array == np.floor(array))).all():
        raise CannotFold
    return of_sizes([int(item) for item in array.flat], array.shape)


def _is_symbolic(*arrays: Array) -> bool:
    return any(array.dtype == object for array in arrays)


def _map(function: Callable[..., Size] | None, *arrays: Array) -> Array:
    if function is None:
        raise CannotFold
    spread = np.broadcast_arrays(*map(_as_sizes, arrays))
    if spread[0].size > _MAX_SIZES:
        raise CannotFold
    items = zip(*(array.flat for array in spread), strict=True)
    return of_sizes([function(*each) for each in items], spread[0].shape)


def _require_small(*shapes: Sequence[Size]) -> None:
    if not all(sizes.is_fixed(*shape) for shape in shapes):
        raise CannotFold
    if math.prod(np.broadcast_shapes(*shapes)) > _MAX_ELEMENTS:
        raise CannotFold


def unary(x: Array, name: str) -> Any:
    if _is_symbolic(x) or not hasattr(np, name):
        return _map(_ON_SIZES.get(name) if _is_symbolic(x) else None, x)
    return getattr(np, name)(x)


def binary(a: Array, b: Array, name: str) -> Any:
    _require_small(a.shape, b.shape)
    return _map(_ON_SIZES.get(name), a, b) if _is_symbolic(a, b) else getattr(np, name)(a, b)


def where(condition: Array, a: Array, b: Array) -> Array:
    _require_small(condition.shape, a.shape, b.shape)
    is_symbolic = _is_symbolic(condition, a, b)
    return _map(sizes.select, condition, a, b) if is_symbolic else np.where(condition, a, b)


def cast(x: Array, dtype: DType) -> Array:
    if not _is_symbolic(x):
        return x.astype(dtype.to("numpy"))
    if dtype.kind == "bool":
        return _map(lambda size: 1 - sizes.equal(size, 0), x)
    if dtype.name not in _WIDE:
        raise CannotFold
    return x


def reshape(x: Array, shape: Sequence[Size]) -> Array:
    if not sizes.is_fixed(*shape):
        raise CannotFold
    return x.reshape(shape)


def broadcast(x: Array, shape: Sequence[Size]) -> Array:
    _require_small(shape)
    return np.broadcast_to(x, shape)


def transpose(x: Array, order: Sequence[int]) -> Array:
    return x.transpose(order)


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate([*map(_as_sizes, parts)] if _is_symbolic(*parts) else parts, axis)


def slice(x: Array, axis: int, start: Size, stop: Size, step: int) -> Array:
    if not sizes.is_fixed(start, stop):
        raise CannotFold
    return x.take(np.arange(start, stop, step), axis)


def flip(x: Array, axis: int) -> Array:
    return np.flip(x, axis)


def pad(x: Array, widths: Sequence[tuple[Size, Size]], value: float) -> Array:
    if _is_symbolic(x) or not all(sizes.is_fixed(*pair) for pair in widths):
        raise CannotFold
    return np.pad(x, widths, constant_values=value)


def take(x: Array, indices: Array, axis: int) -> Array:
    if _is_symbolic(indices):
        raise CannotFold
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    _require_small(shape)
    return x.take(indices.reshape(-1), axis).reshape(shape)


def scatter(x: Array, rows: Array, updates: Array, how: str) -> Array:
    if how != "none" or _is_symbolic(rows):
        raise CannotFold
    x, updates = map(_as_sizes if _is_symbolic(x, updates) else np.asarray, (x, updates))
    result = x.copy()
    result[rows] = updates
    return result


def arange(count: Size) -> Array:
    _require_small([count])
    return np.arange(count, dtype=np.int64)


def nonzero(x: Array) -> Array:
    if _is_symbolic(x):
        raise CannotFold
    return np.flatnonzero(x)


def reduce(x: Array, name: str, axes: Sequence[int]) -> Any:
    if not _is_symbolic(x):
        return getattr(np, name)(x, tuple(axes), keepdims=True)
    if name not in _REDUCERS or len(axes) != x.ndim:
        raise CannotFold
    return of_sizes([functools.reduce(_ON_SIZES[_REDUCERS[name]], x.flat)], [1] * x.ndim)
