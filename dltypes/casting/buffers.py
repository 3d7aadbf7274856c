"""Host memory in the forms that the frameworks need: aligned, packed, or as text."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.errors import CastError, excerpt
from dltypes.protocols import Array

# JAX copies a buffer that is aligned to less, and TensorFlow aborts on one.
ALIGNMENT = 64


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """Whatever lies at an address. A class for each size would cost more than the exchange."""

    owner: object


def _address_by_interface(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _address_by_layout(array: Array) -> int:
    """Four times as fast. NumPy's C interface fixes the pointer right after the object's head."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


address = _address_by_layout if sys.implementation.name == "cpython" else _address_by_interface


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    native: np.dtype[Any] = dtype.to("numpy")
    return native


def view_at(start: int, shape: Sequence[int], dtype: DType, owner: object) -> Array:
    """A writable view, in C order, that keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, numpy_dtype(dtype))
    memory = _Memory.from_address(start)
    memory.owner = owner
    return np.ndarray(shape, numpy_dtype(dtype), memory)


def unlocked(array: Array) -> Array:
    """A writable view of the same memory, for an array with no negative stride."""
    if array.flags.writeable:
        return array
    if not array.size or array.dtype.hasobject:
        return array.copy()
    memory = _Memory.from_address(address(array))
    memory.owner = array
    return np.ndarray(array.shape, array.dtype, memory, 0, array.strides)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    """In C order and the machine's byte order."""
    if array.dtype.kind in "OSTU":
        return array.copy() if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    result = aligned_empty(array.shape, array.dtype.newbyteorder("="))
    if array.dtype.isnative:
        result[...] = array
    else:
        result.view(array.dtype)[...] = array
        result.byteswap(inplace=True)
    return result


def obstacle(array: Array, alignment: int = 0) -> str | None:
    """Why a framework that needs compact memory cannot share the array, if it cannot."""
    flags = array.flags
    if not array.dtype.isnative:
        return "its byte order is not the machine's"
    if not flags.c_contiguous:
        return "it is not contiguous in C order"
    if not flags.aligned or (alignment and address(array) % alignment):
        return f"it is not aligned to {alignment or array.dtype.alignment} bytes"
    return None


def packed(array: Array, bits: int) -> Array:
    """The low bits of each byte, with the first element lowest, as ONNX and torch pack them."""
    lanes = 8 // bits
    codes = np.zeros(-(-array.size // lanes) * lanes, np.uint8)
    np.bitwise_and(array.view(np.uint8).reshape(-1), (1 << bits) - 1, out=codes[: array.size])
    result = codes[::lanes].copy()
    for lane in range(1, lanes):
        result |= codes[lane::lanes] << lane * bits
    return result


def unpacked(data: Array, bits: int, shape: Sequence[int]) -> Array:
    """One element to a byte."""
    lanes = 8 // bits
    codes = aligned_empty((data.size, lanes), np.dtype(np.uint8))
    for lane in range(lanes):
        codes[:, lane] = data.reshape(-1) >> lane * bits & (1 << bits) - 1
    return codes.reshape(-1)[: math.prod(shape)].reshape(shape)


def as_text(array: Array) -> Array:
    """Bytes are read as UTF-8."""
    return _map_strings(array, lambda data: data.decode(), np.dtypes.StringDType())


def as_bytes(array: Array) -> Array:
    """An array of `bytes` objects. Text is written as UTF-8."""
    return _map_strings(array, lambda data: data, np.dtype(object))


def _map_strings(array: Array, convert: Callable[[bytes], Any], dtype: np.dtype[Any]) -> Array:
    items = []
    for item in array.reshape(-1).tolist():
        try:
            if isinstance(item, str | bytes):
                items.append(convert(item.encode() if isinstance(item, str) else item))
                continue
            cause, hint = "is an object, not a string", "give the array a numeric dtype first"
        except UnicodeError:
            cause = "is not UTF-8 text"
            hint = 'only TensorFlow holds raw bytes, and NumPy with dtype="object"'
        place = list(map(int, np.unravel_index(len(items), array.shape)))
        raise CastError(f"{excerpt(repr(item), 40)} at {place} {cause}", hint)
    return np.array(items, dtype).reshape(array.shape)
