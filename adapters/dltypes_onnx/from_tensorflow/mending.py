"""Ops that tf2onnx lacks, gets wrong, or converts only for fixed sizes.

A rule returns the op's result, or None to leave it to tf2onnx.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_onnx.from_tensorflow.refusals import Unsupported
from dltypes_onnx.from_tensorflow.region import Region, known

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _longs(values: Any) -> Any:
    return tf.cast(values, tf.int64) if tf.is_tensor(values) else tf.constant(values, tf.int64)


def _spec(dtype: Any, shape: Any) -> Any:
    return tf.TensorSpec(shape, dtype)


@rule("Erfc")
def erfc(region: Region, op: Any, x: Any) -> Any:
    return 1 - tf.math.erf(x)


@rule("Log1p")
def log1p(region: Region, op: Any, x: Any) -> Any:
    """Scaling by x over the x that survived the sum undoes the sum's rounding."""
    kept = (1 + x) - 1
    is_exact = tf.equal(kept, x)
    scale = _where(region, is_exact, tf.ones_like(x), x / kept)
    return _where(region, tf.equal(kept, 0), x, tf.math.log(1 + x) * scale)


@rule("Expm1")
def expm1(region: Region, op: Any, x: Any) -> Any:
    return _where(region, tf.abs(x) < 0.5, tf.tanh(x / 2) * (tf.exp(x) + 1), tf.exp(x) - 1)


@rule("Xlogy", "Xdivy")
def zero_at_zero(region: Region, op: Any, x: Any, y: Any) -> Any:
    result = x * tf.math.log(y) if op.type == "Xlogy" else x / y
    return _where(region, tf.equal(x, 0), tf.zeros([], x.dtype), result)


@rule("DivNoNan", "MulNoNan")
def no_nan(region: Region, op: Any, x: Any, y: Any) -> Any:
    result = x / y if op.type == "DivNoNan" else x * y
    return _where(region, tf.equal(y, 0), tf.zeros([], x.dtype), result)


def _where(region: Region, condition: Any, a: Any, b: Any) -> Any:
    """tf2onnx multiplies by the mask, which lets a NaN of the other side through."""
    if a.dtype == tf.bool:
        return (condition & a) | (~condition & b)
    return region.op("Where", condition, a, b, like=tf.where(condition, a, b))


@rule("Select", "SelectV2")
def select(region: Region, op: Any, condition: Any, a: Any, b: Any) -> Any:
    if op.type == "Select" and condition.shape.rank == 1 and a.shape.rank:
        condition = tf.reshape(condition, [-1, *[1] * (a.shape.rank - 1)])
    return _where(region, condition, a, b)


@rule("FloorMod", "Mod", "TruncateMod")
def remainder(region: Region, op: Any, x: Any, y: Any) -> Any:
    like = op.outputs[0]
    if op.type != "FloorMod" or x.dtype.is_integer:
        return region.op("Mod", x, y, like=like, fmod=int(op.type != "FloorMod"))
    rest = region.op("Mod", x, y, like=like, fmod=1)
    return _where(region, tf.not_equal(rest, 0) & tf.not_equal(rest < 0, y < 0), rest + y, rest)


@rule("FloorDiv")
def floor_divide(region: Region, op: Any, x: Any, y: Any) -> Any:
    """ONNX divides integers towards 0."""
    if not x.dtype.is_integer:
        return None
    like = op.outputs[0]
    return region.op("Div", x - region.op("Mod", x, y, like=like), y, like=like)


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert")
def bitwise(region: Region, op: Any, *operands: Any) -> Any:
    name = "BitwiseNot" if op.type == "Invert" else op.type
    return region.op(name, *operands, like=op.outputs[0])


@rule("Fill")
def fill(region: Region, op: Any, dims: Any, value: Any) -> Any:
    return region.op("Expand", value, _longs(dims), like=op.outputs[0])


@rule("BroadcastTo")
def broadcast_to(region: Region, op: Any, x: Any, dims: Any) -> Any:
    return region.op("Expand", x, _longs(dims), like=op.outputs[0])


@rule("ZerosLike", "OnesLike")
def filled_like(region: Region, op: Any, x: Any) -> Any:
    value = (tf.zeros if op.type == "ZerosLike" else tf.ones)([], x.dtype)
    return fill(region, op, tf.shape(x), value)


@rule("Reshape")
def reshape(region: Region, op: Any, x: Any, dims: Any) -> Any:
    """To ONNX, a 0 would mean the operand's size."""
    if (sizes := known(dims)) is None or 0 not in sizes:
        return None
    return region.op("Reshape", x, _longs(dims), like=op.outputs[0], allowzero=1)


@rule("ReverseV2")
def reverse(region: Region, op: Any, x: Any, axes: Any) -> Any:
    if (along := known(axes)) is None:
        return None
    back, end = (_longs([n] * along.size) for n in (-1, np.iinfo(np.int64).min))
    return region.op("Slice", x, back, end, _longs(along), back, like=x) if along.size else x


@rule("Slice")
def slice_(region: Region, op: Any, x: Any, begin: Any, size: Any) -> Any:
    if (sizes := known(size)) is not None:
        return None if known(begin) is not None else _slice_from(region, op, x, begin, sizes)
    ends = _where(region, tf.equal(size, -1), tf.shape(x, size.dtype), begin + size)
    return region.op("Slice", x, _longs(begin), _longs(ends), like=op.outputs[0])


def _slice_from(region: Region, op: Any, x: Any, begin: Any, sizes: Any) -> Any:
    whole = tf.shape(x, begin.dtype)
    ends = tf.stack([whole[i] if n < 0 else begin[i] + int(n) for i, n in enumerate(sizes)])
    return region.op("Slice", x, _longs(begin), _longs(ends), like=op.outputs[0])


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
            picks.append((axis, _item(begin, i)))
            axis += 1
        else:
            if not (open_begin[i] and open_end[i] and step == 1):
                limits = np.iinfo(np.int64)
                first, last = (0, limits.max) if step > 0 else (-1, limits.min)
                first = _longs(first) if open_begin[i] else _item(begin, i)
                cuts.append((first, _longs(last) if open_end[i] else _item(end, i), axis, step))
            axis, place = axis + 1, place + 1
    dims = x.shape.as_list()
    if cuts:
        dims = [None if any(cut[2] == i for cut in cuts) else n for i, n in enumerate(dims)]
        bounds = [_vector(column) for column in zip(*cuts, strict=True)]
        x = region.op("Slice", x, *bounds, like=_spec(x.dtype, dims))
    for axis, index in reversed(picks):
        del dims[axis]
        x = region.op("Gather", x, index, like=_spec(x.dtype, dims), axis=axis)
    return region.op("Unsqueeze", x, _longs(added), like=op.outputs[0]) if added else x


def _item(vector: Any, index: int) -> Any:
    if (values := known(vector)) is not None:
        return _longs(values[index])
    if vector.op.type == "Pack":
        item = vector.op.inputs[index]
        return _longs(item if (value := known(item)) is None else value)
    return _longs(tf.gather(vector, index))


def _vector(items: Any) -> Any:
    values = [known(item) if tf.is_tensor(item) else item for item in items]
    return tf.stack(items) if any(value is None for value in values) else _longs(np.array(values))


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(region: Region, op: Any, sizes: Any, kernel: Any, x: Any) -> Any:
    """The whole result, cut to the sizes that the op is given when it runs."""
    rank, padding = kernel.shape.rank, op.get_attr("padding")
    if not kernel.shape.is_fully_defined() or padding == b"EXPLICIT":
        raise Unsupported("it needs a kernel of fixed size, and SAME or VALID padding")
    is_last = op.get_attr("data_format").endswith(b"C")
    space = list(range(1, rank - 1) if is_last else range(2, rank))
    strides, dilations = ([op.get_attr(key)[i] for i in space] for key in ("strides", "dilations"))
    window = kernel.shape.as_list()[:-2]
    whole = region.op(
        "ConvTranspose",
        tf.transpose(x, [0, rank - 1, *space]) if is_last else x,
        tf.transpose(kernel, [rank - 1, rank - 2, *range(rank - 2)]),
        like=_spec(x.dtype, [x.shape[0], kernel.shape[-2], *[None] * len(space)]),
        kernel_shape=window,
        strides=strides,
        dilations=dilations,
        output_padding=[stride - 1 for stride in strides],
    )
    starts, ends = [], []
    for axis, size, stride, dilation in zip(space, window, strides, dilations, strict=True):
        wanted = _item(sizes, axis - space[0] if sizes.shape[0] == len(space) else axis)
        start = _longs(0)
        if padding == b"SAME":
            full = (_longs(tf.gather(tf.shape(x), axis)) - 1) * stride + (size - 1) * dilation + 1
            start = region.op("Div", tf.maximum(full - wanted, 0), _longs(2), like=wanted)
        starts.append(start)
        ends.append(start + wanted)
    bounds = _vector(starts), _vector(ends), _longs(list(range(2, rank)))
    cut = region.op("Slice", whole, *bounds, like=whole)
    return tf.transpose(cut, [0, *range(2, rank), 1]) if is_last else cut


@rule("ResizeBilinear", "ResizeNearestNeighbor")
def resize(region: Region, op: Any, x: Any, size: Any) -> Any:
    is_nearest, is_aligned = op.type != "ResizeBilinear", op.get_attr("align_corners")
    mode = "half_pixel" if op.get_attr("half_pixel_centers") else "asymmetric"
    rounds = is_aligned or mode == "half_pixel"
    first = tf.transpose(tf.cast(x, op.outputs[0].dtype), [0, 3, 1, 2])
    result = region.op(
        "Resize",
        first,
        None,
        None,
        tf.concat([tf.gather(tf.shape(first, tf.int64), [0, 1]), _longs(size)], 0),
        like=_spec(first.dtype, [*first.shape[:2], None, None]),
        mode="nearest" if is_nearest else "linear",
        coordinate_transformation_mode="align_corners" if is_aligned else mode,
        nearest_mode="round_prefer_ceil" if rounds else "floor",
    )
    return tf.transpose(result, [0, 2, 3, 1])
