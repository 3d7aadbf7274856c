"""Read and write the diagonals of matrices. Diagonal d holds the elements with column - row = d."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule, setting
from dltypes_tensorflow.to_onnx.tensors import counting, longs, number, rank_of, size_of


@rule("MatrixBandPart")
def band_part(op: Op, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """tf2onnx multiplies by the mask, so an infinity outside the band becomes NaN."""
    above = counting(x, -1) - tf.expand_dims(counting(x, -2), 1)
    lower, upper = longs(lower), longs(upper)
    is_kept = ((lower < 0) | (above + lower >= 0)) & ((upper < 0) | (above <= upper))
    return tf.where(is_kept, x, tf.zeros([], x.dtype))


class Band(NamedTuple):
    """The diagonals from `high` down to `low` of a matrix, each padded to the longest."""

    low: int
    high: int
    rows: Tensor
    columns: Tensor
    # For the diagonals above the main one, and for those below it.
    align: bytes

    @property
    def longest(self) -> Tensor:
        return tf.minimum(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    def length(self, d: Tensor) -> Tensor:
        return tf.minimum(self.rows + tf.minimum(d, 0), self.columns - tf.maximum(d, 0))

    def start(self, d: Tensor) -> Tensor:
        upper, lower = (side == b"LEFT" for side in self.align.split(b"_"))
        is_left = ((d >= 0) & upper) | ((d <= 0) & lower)
        return tf.where(is_left, longs(0), self.longest - self.length(d))


def _range(k: Tensor | None) -> tuple[int, int]:
    values = [0] if k is None else fixed(k, "range of diagonals").ravel().tolist()
    return values[0], values[-1]


def _band(op: Op, k: Tensor | None, rows: Tensor, columns: Tensor) -> Band:
    return Band(*_range(k), rows, columns, setting(op, "align", b"LEFT_LEFT"))


def _picked(x: Tensor, count: int, places: Tensor) -> Tensor:
    """Gather from the last `count` axes, by places in them once they are flattened."""
    if count == 2:
        lead = tf.shape(x, tf.int64)[:-2]
        flat = tf.reshape(x, tf.concat([lead, [size_of(x, -2) * size_of(x, -1)]], 0))
        x = tf.ensure_shape(flat, [*x.shape[:-2], None])
    return tf.gather(x, places, axis=rank_of(x) - 1)


@rule("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def read(op: Op, x: Tensor, k: Tensor | None = None, padding: Tensor | None = None) -> Tensor:
    band = _band(op, k, size_of(x, -2), size_of(x, -1))
    steps = tf.range(band.longest)
    if band.low == band.high:
        first = max(-band.low, 0) * band.columns + max(band.low, 0)
        return _picked(x, 2, first + steps * (band.columns + 1))
    d = longs(np.arange(band.high, band.low - 1, -1)[:, None])
    steps -= band.start(d)
    is_inside = (steps >= 0) & (steps < band.length(d))
    places = (steps + tf.maximum(-d, 0)) * band.columns + steps + tf.maximum(d, 0)
    return tf.where(is_inside, _picked(x, 2, places * longs(is_inside)), padding)


def _written(band: Band, diagonals: Tensor, elsewhere: Tensor) -> Tensor:
    row, column = tf.expand_dims(tf.range(band.rows), 1), tf.range(band.columns)
    d = column - row
    is_inside = (d >= band.low) & (d <= band.high)
    places = (band.high - d) * band.longest + tf.minimum(row, column) + band.start(d)
    picked = _picked(diagonals, 1 if band.low == band.high else 2, places * longs(is_inside))
    return tf.where(is_inside, picked, elsewhere)


@rule("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def write(op: Op, x: Tensor, diagonals: Tensor, k: Tensor | None = None) -> Tensor:
    return _written(_band(op, k, size_of(x, -2), size_of(x, -1)), diagonals, x)


@rule("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def build(op: Op, diagonals: Tensor, k: Tensor | None = None, *given: Tensor) -> Tensor:
    """A size of -1 is the least that holds the diagonals. With two of them, it is a square."""
    (low, high), length = _range(k), size_of(diagonals, -1)
    *stated, padding = given or (longs(-1), longs(-1), number(0, diagonals))
    least = [length - min(high, 0), length + max(low, 0)]
    is_square = (stated[0] < 0) & (stated[1] < 0)
    rows, columns = (
        tf.where(is_square, tf.maximum(*least), tf.maximum(longs(size), own))
        for size, own in zip(stated, least, strict=True)
    )
    return _written(_band(op, k, rows, columns), diagonals, padding)
