"""Ops that take parts of a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_onnx.from_tensorflow.mending.rules import (
    item_at,
    longs,
    rank_of,
    rule,
    vector_of,
    where,
)
from dltypes_onnx.from_tensorflow.refusals import Unsupported
from dltypes_onnx.from_tensorflow.region import Region, known

_LIMITS = np.iinfo(np.int64)


@rule("ReverseV2")
def reverse(region: Region, op: Any, x: Any, axes: Any) -> Any:
    if (along := known(axes)) is None:
        return None
    return _reversed(region, x, along.tolist()) if along.size else x


def _reversed(region: Region, x: Any, axes: list[int]) -> Any:
    back, end = (longs([n] * len(axes)) for n in (-1, _LIMITS.min))
    return region.op("Slice", x, back, end, longs(axes), back, like=x)


@rule("SplitV")
def split(region: Region, op: Any, x: Any, lengths: Any, axis: Any) -> Any:
    """tf2onnx works out a length of -1 only where every size is fixed."""
    sizes, along = known(lengths), known(axis)
    if sizes is not None and -1 not in sizes:
        return None
    if along is None:
        raise Unsupported("its axis is not a constant")
    size, lengths = tf.gather(tf.shape(x, tf.int64), int(along) % rank_of(x)), longs(lengths)
    rest = size - tf.reduce_sum(lengths) - 1
    lengths = where(region, tf.equal(lengths, -1), rest, lengths)
    return region.ops("Split", x, lengths, like=op.outputs, axis=int(along))


@rule("Slice")
def slice_(region: Region, op: Any, x: Any, begin: Any, size: Any) -> Any:
    if (sizes := known(size)) is not None:
        return None if known(begin) is not None else _slice_from(region, op, x, begin, sizes)
    ends = where(region, tf.equal(size, -1), tf.shape(x, size.dtype), begin + size)
    return region.op("Slice", x, longs(begin), longs(ends), like=op.outputs[0])


def _slice_from(region: Region, op: Any, x: Any, begin: Any, sizes: Any) -> Any:
    whole = tf.shape(x, begin.dtype)
    ends = tf.stack([whole[i] if n < 0 else begin[i] + int(n) for i, n in enumerate(sizes)])
    return region.op("Slice", x, longs(begin), longs(ends), like=op.outputs[0])


@rule("StridedSlice")
def strided_slice(region: Region, op: Any, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    steps, rank = known(strides), x.shape.rank
    if steps is None or rank is None:
        return None
    open_begin, open_end, ellipsis, new, shrunk = (
        [op.get_attr(f"{name}_mask") >> i & 1 for i in range(steps.size)]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    cuts, picks, added = [], [], []
    axis = place = 0
    for i, step in enumerate(map(int, steps)):
        if ellipsis[i]:
            skipped = rank - (steps.size - 1 - sum(new))
            axis, place = axis + skipped, place + skipped
        elif new[i]:
            added.append(place)
            place += 1
        elif shrunk[i]:
            picks.append((axis, item_at(begin, i)))
            axis += 1
        else:
            first = None if open_begin[i] else item_at(begin, i)
            last = None if open_end[i] else item_at(end, i)
            if step < 0 and first is not None and _may_precede_axis(first):
                # From before the axis, ONNX takes its first element, and TensorFlow none.
                x = _reversed(region, x, [axis])
                first, last, step = _mirrored(first), _mirrored(last), -step
            if first is not None or last is not None or step != 1:
                start, stop = (0, _LIMITS.max) if step > 0 else (-1, _LIMITS.min)
                first = longs(start) if first is None else first
                cuts.append((first, longs(stop) if last is None else last, axis, step))
            axis, place = axis + 1, place + 1
    dims = x.shape.as_list()
    if cuts:
        dims = [None if any(cut[2] == i for cut in cuts) else n for i, n in enumerate(dims)]
        bounds = [vector_of(column) for column in zip(*cuts, strict=True)]
        x = region.op("Slice", x, *bounds, like=tf.TensorSpec(dims, x.dtype))
    for axis, index in reversed(picks):
        del dims[axis]
        x = region.op("Gather", x, index, like=tf.TensorSpec(dims, x.dtype), axis=axis)
    return region.op("Unsqueeze", x, longs(added), like=op.outputs[0]) if added else x


def _may_precede_axis(index: Any) -> bool:
    return (value := known(index)) is None or bool(value < -1)


def _mirrored(index: Any) -> Any:
    """The same place on the reversed axis."""
    if index is None:
        return None
    return -1 - index if (value := known(index)) is None else longs(-1 - value)
