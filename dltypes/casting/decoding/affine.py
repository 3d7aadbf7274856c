"""Decode any weight that is described as codes, scales, zero points and offsets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dltypes.casting import floats
from dltypes.casting.decoding.fields import ALIGNED_ROWS, Matrix, every_value, whole
from dltypes.casting.rules import BFLOAT16, FLOAT32, FLOAT64, largest
from dltypes.core.dtype import DType
from dltypes.formats.quantized.packed import Misfit, Packed
from dltypes.protocols import Array

# A table for each block pays once a block has this many times its entries.
_TABLE_GAIN = 16


class Rows:
    """Some rows of one matrix. `start` is the flat index of their first element."""

    def __init__(self, source: _Source, first: int, last: int) -> None:
        self._source, self._first, self._last = source, first, last
        _, rows, columns = (packed := source.packed).matrices
        self.start = (source.index * rows + first) * columns
        self._count = min((last - first) * columns, math.prod(packed.shape) - self.start)
        self._blocks = first // packed.block[0], (last - 1) // packed.block[0] + 1

    def values(self, target: DType) -> Array:
        """Flat. They are exact, unless the target is float32 and they are rounded to it."""
        source, scales = self._source, self.scales()
        if target is FLOAT32 or (source.is_exact and target.bits != 64):
            try:
                with np.errstate(over="raise", invalid="ignore"):
                    return self._computed(self.codes(), scales)
            except FloatingPointError:
                pass
        with np.errstate(all="ignore"):
            return self._computed(self.codes().astype(np.float64), scales)

    def looked_up(self, target: DType) -> Array | None:
        """The target's bits, from a table of what each float8 code becomes in each block.

        None where that would not pay, or where a value may be out of range.
        """
        source, (height, width) = self._source, self._source.packed.block
        rows, columns = self._last - self._first, source.packed.matrices.columns
        is_worth = min(height, rows) * min(width, columns) >= _TABLE_GAIN * 256
        if not (source.is_scaled_float8 and is_worth and target in (BFLOAT16, FLOAT32)):
            return None
        scales, codes = self.scales().astype(np.float64), every_value(source.codes.field.dtype)
        if not np.abs(scales).max() * np.abs(codes[np.isfinite(codes)]).max() < largest(target):
            return None
        with np.errstate(invalid="ignore"):
            exact = (scales[..., None] * codes).ravel()
        tables, _ = floats.cast(exact.view(np.uint64), FLOAT64, target, "saturate")
        tables = tables.reshape(len(scales), -1)
        patterns = source.codes.patterns(self._first, self._last)
        result = np.empty(patterns.shape, tables.dtype)
        step = max(1, (1 << 16) // columns)  # So that the indices stay in the cache.
        for block, table in enumerate(tables, self._blocks[0]):
            end = min((block + 1) * height - self._first, rows)
            for row in range(max(block * height - self._first, 0), end, step):
                part = slice(row, min(row + step, end))
                table.take(patterns[part] + source.table_starts, out=result[part], mode="wrap")
        return result.ravel()

    def scales(self) -> Array:
        """One row for each row of blocks. The libraries compute these in float32."""
        source, packed = self._source, self._source.packed
        with np.errstate(all="ignore"):
            if nested := packed.nested:
                outer = source.outer_scales[np.arange(*self._blocks) // nested.block, None]
                codes = source.scale_codebook.take(source.scales.patterns(*self._blocks))
                return np.asarray(codes * outer + np.float32(nested.offset))
            scales = source.scales.values(*self._blocks)
            if source.global_scale is not None:
                (np.divide if packed.divides else np.multiply)(
                    scales, source.global_scale, out=scales
                )
        return scales

    def offsets(self) -> Array | None:
        return self._source.offsets.values(*self._blocks) if self._source.offsets else None

    def zeros(self) -> Array | None:
        return self._source.zeros.values(*self._blocks) if self._source.zeros else None

    def codes(self) -> Array:
        source = self._source
        if source.codebook is None:
            return source.codes.values(self._first, self._last)
        return source.codebook.take(source.codes.patterns(self._first, self._last), mode="wrap")

    def varies_in(self, blocks: Array) -> bool:
        """Whether some block of those that are marked has different codes."""
        codes = self.codes()
        numbers = np.arange(blocks.size, dtype=np.float64).reshape(blocks.shape)
        owners = np.zeros(codes.shape)
        self._apply(np.add, owners, np.where(blocks, numbers, -1))
        is_marked = owners >= 0
        pairs = np.unique(np.stack([owners[is_marked], codes[is_marked]]), axis=1)
        return len(pairs[0]) > len(np.unique(pairs[0]))

    def _computed(self, x: Array, scales: Array) -> Array:
        if (zeros := self.zeros()) is not None:
            self._apply(np.subtract, x, zeros)
        self._apply(np.multiply, x, scales)
        if (offsets := self.offsets()) is not None:
            self._apply(np.add, x, offsets)
        return x.ravel()[: self._count]

    def _apply(self, operation: Any, x: Array, grid: Array) -> None:
        """In place, with each block's own number."""
        source, (height, width) = self._source, self._source.packed.block
        if height > 1:
            grid = grid[np.arange(self._first, self._last) // height - self._blocks[0]]
        if source.groups is not None:
            grid = grid.take(source.groups, axis=1)
        elif 1 < grid.shape[1] < x.shape[1]:
            grid = grid.repeat(width, axis=1)[:, : x.shape[1]]
        operation(x, grid, out=x)


class _Source:
    """One matrix of a weight, and the small tensors that all its rows share."""

    def __init__(self, packed: Packed, index: int) -> None:
        self.packed, self.index, (_, rows, columns) = packed, index, packed.matrices
        self.codes = Matrix(packed.codes, index, rows, columns)
        self.scales = Matrix(packed.scales, index, *packed.grid)
        self.zeros, self.offsets = (
            field and Matrix(field, index, *packed.grid) for field in (packed.zeros, packed.offsets)
        )
        self.codebook = whole(packed.codebook) if packed.codebook else None
        if nested := packed.nested:
            self.scale_codebook, self.outer_scales = whole(nested.codebook), whole(nested.scales)
        self.global_scale = None
        if packed.global_scale:
            self.global_scale = (each := whole(packed.global_scale))[index % len(each)]
        self.groups = self._groups()
        is_plain = not (packed.offsets or packed.codebook or packed.nested or packed.global_scale)
        # Codes have at most 9 bits, and such a scale at most 11, so float32 holds each product.
        self.is_exact = (
            is_plain
            and (packed.scales.dtype.bits or 0) <= 16
            and (packed.codes.dtype.bits or 0) <= 8
        )
        is_float8 = packed.codes.dtype.kind == "floating" and packed.codes.dtype.bits == 8
        self.is_scaled_float8 = is_plain and is_float8 and not packed.zeros and self.groups is None
        if self.is_scaled_float8:
            starts = np.arange(columns) // packed.block[1] * 256
            self.table_starts = starts.astype(np.min_scalar_type(starts[-1] + 256))

    def _groups(self) -> Array | None:
        """None where they are in order."""
        packed = self.packed
        if packed.groups is None:
            return None
        groups = whole(packed.groups).astype(np.intp)
        # compressed-tensors fills the index with -1 until the columns are reordered.
        if (groups == -1).all() or (groups == np.arange(len(groups)) // packed.block[1]).all():
            return None
        if groups.min() < 0 or groups.max() >= packed.grid[1]:
            message = (
                f"`{packed.groups.name}` names a group beyond the {packed.grid[1]:,} there are"
            )
            raise Misfit("bad-scale", packed.name, message)
        return groups


def pieces(packed: Packed, elements: int) -> Iterator[Rows]:
    """In order, with about that many elements in each."""
    number, rows, columns = packed.matrices
    step = max(1, elements // max(columns, 1))
    if not packed.codes.is_row_major:
        step = -(-step // ALIGNED_ROWS) * ALIGNED_ROWS
    if (
        step < packed.block[0] < rows and step * 8 >= packed.block[0]
    ):  # A table serves a whole block.
        step = packed.block[0]
    for index in range(number if math.prod(packed.shape) else 0):
        source = _Source(packed, index)
        for first in range(0, rows, step):
            yield Rows(source, first, min(first + step, rows))
