"""Read some rows of a quantized weight's codes, scales or zero points."""

from __future__ import annotations

from functools import cache

import numpy as np

from dltypes.casting import floats
from dltypes.core.dtype import DType
from dltypes.formats.checkpoint import Weight
from dltypes.formats.quantized.packed import TILE, Field
from dltypes.protocols import Array

# This many numbers fill whole words, however many bits each has.
ALIGNED_ROWS = 32


class Matrix:
    """One of a field's matrices. A row-major one stays in the file, and any other is read whole."""

    def __init__(self, field: Field, index: int, rows: int, columns: int) -> None:
        self.field, self._columns = field, columns
        shape, word = field.stored_shape(rows, columns), field.tensor.dtype.nbytes([1])
        self._row_bytes, self._start = shape[1] * word, index * shape[0] * shape[1] * word
        if field.is_flat and field.is_row_major:
            self._row_bytes = field.dtype.nbytes([columns])
        if not field.is_row_major:
            data = field.tensor.read(self._start, shape[0] * self._row_bytes)
            words = np.frombuffer(data, f"u{word}").reshape(shape)
            words = _untiled(words) if field.is_tiled else words
            self._words = words.T if field.is_transposed else words

    def patterns(self, start: int, stop: int) -> Array:
        """The bits of each number in those rows, as an unsigned integer."""
        field = self.field
        if field.is_row_major:
            first, size = self._start + start * self._row_bytes, (stop - start) * self._row_bytes
            data = field.tensor.read(first, min(size, field.tensor.nbytes - first))
            whole = data if len(data) == size else bytes(data).ljust(size, b"\0")
            rows = np.frombuffer(whole, np.uint8).reshape(stop - start, self._row_bytes)
            return _unpacked(rows, field)[:, : self._columns]
        if field.packed_axis == 1:
            return _unpacked(self._words[start:stop], field)[:, : self._columns]
        bits, word = field.dtype.bits or 1, field.filled_bits
        first = start - start % (word // bits if field.pads_words else ALIGNED_ROWS)
        words = self._words[first * bits // word : -(-stop * bits // word)]
        return np.ascontiguousarray(_unpacked(words.T, field)[:, start - first : stop - first].T)

    def values(self, start: int, stop: int) -> Array:
        """In float32, and in memory of their own."""
        field, patterns = self.field, self.patterns(start, stop)
        if field.dtype.kind != "integer":
            return numbers(patterns, field.dtype)
        if field.wraps:
            return np.asarray((patterns + field.bias) & (1 << (field.dtype.bits or 0)) - 1, "f4")
        values = numbers(patterns, field.dtype)
        if field.bias:
            values += field.bias
        return values


def numbers(patterns: Array, dtype: DType) -> Array:
    if dtype.kind == "integer":
        return (patterns.view(f"i{patterns.itemsize}") if dtype.signed else patterns).astype("f4")
    if (dtype.bits or 0) <= 8:
        return every_value(dtype).take(patterns, mode="wrap")
    return floats.decode(patterns, dtype).astype(np.float32)


def whole(tensor: Weight) -> Array:
    """A small tensor, flat and in float32."""
    patterns = np.frombuffer(tensor.read(0, tensor.nbytes), floats.storage(tensor.dtype))
    return numbers(patterns, tensor.dtype)


@cache
def every_value(dtype: DType) -> Array:
    patterns = np.arange(1 << (dtype.bits or 0), dtype=np.uint8)
    return np.asarray(patterns.view(dtype.to("numpy")), np.float32)


def _unpacked(words: Array, field: Field) -> Array:
    """Each row is a stream of bits, whose first number is in the lowest."""
    bits, data = field.dtype.bits or 0, np.ascontiguousarray(words).view(np.uint8)
    if bits >= 8:
        return data.view(f"u{bits // 8}")
    rows, mask = len(data), (1 << bits) - 1
    if field.pads_words:
        shifts = np.arange(0, field.filled_bits, bits, dtype=np.uint32)
        codes = (data.view(np.uint32)[:, :, None] >> shifts & mask).astype(np.uint8)
        return codes.reshape(rows, codes.shape[1] * len(shifts))
    if 8 % bits == 0:
        # A wider integer for each byte, with a number in each of its own bytes.
        wide = data.astype(f"u{8 // bits}")
        spread = wide & mask
        for lane in range(1, 8 // bits):
            spread |= (wide >> lane * bits & mask) << 8 * lane
        result = spread.view(np.uint8)
    else:  # Eight numbers take `bits` bytes.
        runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(rows, -1, bits)
        joined = np.pad(runs, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
        shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
        result = (joined >> shifts).astype(np.uint8).reshape(rows, -1) & mask
    if field.lanes:
        result = result.reshape(-1, len(field.lanes))[:, field.lanes].reshape(rows, -1)
    return np.asarray(result)


def _untiled(stored: Array) -> Array:
    """A tile holds its four columns for rows r, r + 32, r + 64 and r + 96 together."""
    rows, columns = stored.shape
    tiles = stored.reshape(rows // TILE[0], columns // TILE[1], TILE[0] // 4, 4, TILE[1])
    return tiles.transpose(0, 3, 2, 1, 4).reshape(rows, columns)
