"""Ops that take parts of a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.protocols import Array
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import current, known, onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule
from dltypes_tensorflow.to_onnx.tensors import counting, item_at, longs, rank_of, size_of, vector_of

_LIMITS = np.iinfo(np.int64)


@rule("ReverseV2")
def reverse(op: Op, x: Tensor, axes: Tensor) -> Tensor:
    along = fixed(axes, "axis")
    return _reversed(x, along.tolist()) if along.size else x


def _reversed(x: Tensor, axes: list[int]) -> Tensor:
    back, end = (longs([n] * len(axes)) for n in (-1, _LIMITS.min))
    return onnx_op("Slice", x, back, end, longs(axes), back, like=x)


@rule("ReverseSequence")
def reverse_sequences(op: Op, x: Tensor, lengths: Tensor) -> Tensor | None:
    """ONNX takes them only along the first two axes."""
    axes = [op.get_attr("batch_dim"), op.get_attr("seq_dim")]
    if sorted(axes) == [0, 1]:
        return None
    order = [*axes, *(axis for axis in range(rank_of(x)) if axis not in axes)]
    turned = tf.reverse_sequence(tf.transpose(x, order), lengths, seq_axis=1, batch_axis=0)
    return tf.transpose(turned, np.argsort(order))


@rule("Roll")
def roll(op: Op, x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    for place, axis in enumerate(fixed(axes, "axis").ravel().tolist()):
        places = counting(x, axis) - tf.gather(tf.reshape(longs(shifts), [-1]), place)
        x = tf.gather(x, places % tf.maximum(size_of(x, axis), 1), axis=axis)
    return x


@rule("GatherV2")
def gather(op: Op, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor | None:
    """With batch dims, tf2onnx cannot count from the end."""
    along, batch_dims = int(fixed(axis, "axis")), op.get_attr("batch_dims")
    if not batch_dims or min(along, batch_dims) >= 0:
        return None
    return tf.raw_ops.GatherV2(
        params=x,
        indices=indices,
        axis=along % rank_of(x),
        batch_dims=batch_dims + rank_of(indices) if batch_dims < 0 else batch_dims,
    )


@rule("SplitV")
def split(op: Op, x: Tensor, lengths: Tensor, axis: Tensor) -> list[Tensor] | None:
    """tf2onnx works out a length of -1 only where every size is fixed."""
    sizes, along = known(lengths), known(axis)
    if sizes is not None and -1 not in sizes:
        return None
    if along is None:
        raise Unsupported("its axis is not a constant")
    size, lengths = tf.gather(tf.shape(x, tf.int64), int(along) % rank_of(x)), longs(lengths)
    rest = size - tf.reduce_sum(lengths) - 1
    lengths = tf.where(tf.equal(lengths, -1), rest, lengths)
    return current().add("Split", x, lengths, like=op.outputs, axis=int(along))


@rule("Slice")
def slice_(op: Op, x: Tensor, begin: Tensor, size: Tensor) -> Tensor | None:
    if (sizes := known(size)) is not None:
        return None if known(begin) is not None else _slice_from(op, x, begin, sizes)
    ends = tf.where(tf.equal(size, -1), tf.shape(x, size.dtype), begin + size)
    return onnx_op("Slice", x, longs(begin), longs(ends), like=op.outputs[0])


def _slice_from(op: Op, x: Tensor, begin: Tensor, sizes: Array) -> Tensor:
    whole = tf.shape(x, begin.dtype)
    ends = tf.stack([whole[i] if n < 0 else begin[i] + int(n) for i, n in enumerate(sizes)])
    return onnx_op("Slice", x, longs(begin), longs(ends), like=op.outputs[0])


@rule("StridedSlice")
def strided_slice(op: Op, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor | None:
    steps, rank = known(strides), x.shape.rank
    if rank is None and steps is not None and (steps > 0).all():
        return None
    rank, count = rank_of(x), strides.shape[0]
    if count is None:
        raise Unsupported("the number of axes that it slices is not fixed")
    open_begin, open_end, ellipsis, new, shrunk = (
        [op.get_attr(f"{name}_mask") >> i & 1 for i in range(count)]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    cuts, picks, added = [], [], []
    axis = place = 0
    for i in range(count):
        if ellipsis[i]:
            skipped = rank - (count - 1 - sum(new))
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
            if (stride := known(item_at(strides, i))) is None:
                cuts.append(_cut_either_way(x, axis, first, last, item_at(strides, i)))
                axis, place = axis + 1, place + 1
                continue
            if (step := int(stride)) < 0 and first is not None and _may_precede_axis(first):
                # From before the axis, ONNX takes its first element, and TensorFlow none.
                x = _reversed(x, [axis])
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
        x = onnx_op("Slice", x, *bounds, like=tf.TensorSpec(dims, x.dtype))
    for axis, index in reversed(picks):
        del dims[axis]
        x = onnx_op("Gather", x, index, like=tf.TensorSpec(dims, x.dtype), axis=axis)
    return onnx_op("Unsqueeze", x, longs(added), like=op.outputs[0]) if added else x


def _cut_either_way(
    x: Tensor, axis: int, first: Tensor | None, last: Tensor | None, step: Tensor
) -> tuple[Any, ...]:
    """Return the bounds of a slice whose step has a sign that is known only when it runs."""
    first = tf.where(step > 0, longs(0), longs(-1)) if first is None else first
    last = tf.where(step > 0, longs(_LIMITS.max), longs(_LIMITS.min)) if last is None else last
    is_empty = (step < 0) & (first + size_of(x, axis) < 0)
    return first, tf.where(is_empty, longs(0), last), axis, step


def _may_precede_axis(index: Tensor) -> bool:
    return (value := known(index)) is None or bool(value < -1)


def _mirrored(index: Tensor | None) -> Tensor | None:
    """Return the same place on the reversed axis."""
    if index is None:
        return None
    return -1 - index if (value := known(index)) is None else longs(-1 - value)
