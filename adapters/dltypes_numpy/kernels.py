from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from dltypes.casting.buffers import numpy_dtype
from dltypes.casting.rules import (
    complex_of_parts,
    is_number,
    layout_of,
    meets_subnormals,
    named,
    scalar_of,
    thread_flushes,
)
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import SPELLINGS
from dltypes.protocols import Array
from dltypes_numpy.dtypes import from_array

DIRECT_FROM_FLOAT64 = named("float16")
SKIPS_ROUNDING = False

# Elements. The temporaries of a piece this small stay in the cache.
_PIECE = 1 << 15

left, right = np.left_shift, np.right_shift
any_of, count, largest, truth = np.any, np.count_nonzero, np.max, bool


def has(dtype: DType) -> bool:
    return is_number(dtype) and dtype in SPELLINGS["numpy"] and scalar_of(dtype).bits != 128


def can_view(dtype: DType) -> bool:
    return (dtype.bits or 0) >= 8


def flushes(source: DType, target: DType) -> bool:
    return meets_subnormals(source, target) and thread_flushes()


def is_readable(x: Any) -> bool:
    return True


@contextmanager
def computing_on(x: Any) -> Iterator[Array]:
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        yield x if x.dtype.isnative else x.byteswap().view(x.dtype.newbyteorder())


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def cast(x: Array, dtype: DType) -> Array:
    try:
        return x.astype(numpy_dtype(dtype))
    except TypeError:  # ml_dtypes has no cast between some pairs of its own types.
        wide = np.complex64 if from_array(x).kind == "complex" else np.float32
        return x.astype(wide).astype(numpy_dtype(dtype))


def view(x: Array, dtype: DType) -> Array:
    return x.view(numpy_dtype(dtype))


def detach(x: Array) -> Array:
    return x


def copy(x: Array) -> Array:
    return x.copy(order="K")


def with_gradient(x: Array, result: Array, limit: float) -> Array:
    return result


def where(condition: Array, a: Any, b: Any) -> Array:
    dtype = (a if hasattr(a, "dtype") else b).dtype
    return np.where(condition, np.asarray(a, dtype), np.asarray(b, dtype))


def clip(x: Array, low: int, high: int) -> Array:
    return np.asarray(np.minimum(np.maximum(x, low), high))


def parts(x: Array) -> tuple[Array, Array]:
    pairs = view(x[..., None], scalar_of(from_array(x)))
    return pairs[..., 0], pairs[..., 1]


def complex_of(real: Array, imaginary: Array | None = None) -> Array:
    pairs = np.stack([real, np.zeros_like(real) if imaginary is None else imaginary], axis=-1)
    return view(np.ascontiguousarray(pairs), complex_of_parts(from_array(real)))[..., 0]


def first(mask: Array) -> Any:
    return mask.argmax()


def pieces(x: Array, size: int = _PIECE) -> Iterator[Array]:
    flat = x.reshape(-1)
    return (flat[start : start + size] for start in range(0, flat.size or 1, size))


def join(pieces: Iterator[Array], like: Array) -> Array:
    head, start = next(pieces), 0
    result = np.empty(like.size, head.dtype)
    for piece in chain([head], pieces):
        result[start : start + piece.size] = piece
        start += piece.size
    return result.reshape(like.shape)


def anywhere(predicate: Callable[..., Any], dtype: DType, *tensors: Array) -> bool:
    groups = zip(*map(pieces, tensors), strict=True)
    return any(predicate(sys.modules[__name__], dtype, *group).any() for group in groups)


def element(x: Array, index: tuple[int, ...]) -> Any:
    return x[index]


def all_finite(x: Array) -> bool:
    dtype = from_array(x)
    layout = layout_of(dtype)
    infinity = (1 << layout.exponent_bits) - 1 << layout.mantissa_bits
    positive, negative = _extreme_codes(x)
    return max(positive, negative) < infinity


def is_between(x: Array, low: float, high: float) -> bool:
    # One quick pass settles ids and the like: none exceeds the union of their bits.
    if x.dtype.kind in "iu" and all(
        0 <= int(np.bitwise_or.reduce(r, None)) <= high for r in _runs(x)
    ):
        return True
    if x.dtype.kind in "iuf" and x.dtype != np.float16:
        return all(low <= run.min().item() and run.max().item() <= high for run in _runs(x))
    sizes = np.array(_extreme_codes(x), np.uint16).view(x.dtype).astype(np.float64).tolist()
    return bool(low <= -sizes[1] and sizes[0] <= high)


def _extreme_codes(x: Array) -> tuple[int, int]:
    """The bits, without the sign, of the largest positive float and the lowest negative one.

    As integers, sizes keep their order with NaN on top, and NumPy reduces those much faster.
    """
    sign_bit = 1 << 8 * x.itemsize - 1
    signed, unsigned = 0, sign_bit
    for run in _runs(x):
        signed = max(signed, int(run.view(f"i{x.itemsize}").max()))
        unsigned = max(unsigned, int(run.view(f"u{x.itemsize}").max()))
    return signed, unsigned - sign_bit


def _runs(x: Array) -> Iterator[Array]:
    """In any order, so that a second pass finds each in the cache."""
    return pieces(x.ravel("K"), 4 * _PIECE) if x.flags.forc else iter([x])
