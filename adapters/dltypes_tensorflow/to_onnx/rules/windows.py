"""Convolutions, pools and patches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import current, known, onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, again, fixed, rule, setting
from dltypes_tensorflow.to_onnx.tensors import item_at, longs, number, rank_of, size_of, vector_of
from dltypes_tensorflow.windows import channels_first, channels_last

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


class Window(NamedTuple):
    """Along each spatial axis. `pads` is None for SAME."""

    is_last: bool
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]] | None

    @property
    def axes(self) -> range:
        first = 1 if self.is_last else 2
        return range(first, first + len(self.kernel))

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]


def _window(op: Op, kernel: list[int], strides: list[int] | None = None) -> Window:
    """`kernel` has only the spatial sizes."""
    is_last, rank = _is_last(op), len(kernel) + 2
    space = slice(1, -1) if is_last else slice(2, None)
    stated = setting(op, "explicit_paddings") or [0] * 2 * rank
    pads = list(zip(stated[::2], stated[1::2], strict=True))[space]
    dilations = setting(op, "dilations") or setting(op, "rates") or [1] * rank
    steps = (strides or op.get_attr("strides"))[space]
    is_same = op.get_attr("padding") == b"SAME"
    return Window(is_last, kernel, steps, dilations[space], None if is_same else pads)


def _is_last(op: Op) -> bool:
    return bool(setting(op, "data_format", b"NHWC").endswith(b"C"))


def _pads(window: Window, x: Tensor) -> list[tuple[Any, Any]]:
    """Return the pads as Python's integers, unless they depend on a dynamic size."""
    if window.pads is not None:
        return window.pads
    pads = []
    for axis, span, stride in zip(window.axes, window.spans, window.strides, strict=True):
        if stride == 1 or span == 1 or x.shape[axis] is not None:
            total = max(span - 1 - ((x.shape[axis] or 1) - 1) % stride, 0)
            pads.append((total // 2, total - total // 2))
        else:
            last = size_of(x, axis) - 1
            total = tf.maximum(span - 1 - (last - tf.truncatediv(last, stride) * stride), 0)
            pads.append((before := tf.truncatediv(total, 2), total - before))
    return pads


def _padded(window: Window, x: Tensor, value: float) -> Tensor:
    pads = [(0, 0)] * rank_of(x)
    pads[window.axes.start : window.axes.stop] = _pads(window, x)
    return tf.pad(x, tf.stack([*map(vector_of, pads)]), constant_values=number(value, x))


def _stated_pads(window: Window, x: Tensor) -> dict[str, Any] | None:
    """Return ONNX's attribute. ONNX Runtime cannot work out pads for dilations or long strides."""
    pads = [*zip(*_pads(window, x), strict=True)]
    if all(isinstance(amount, int) for side in pads for amount in side):
        return {"pads": [*pads[0], *pads[1]]}
    fits = all(stride <= span for stride, span in zip(window.strides, window.spans, strict=True))
    return {"auto_pad": "SAME_UPPER"} if fits and max(window.dilations) == 1 else None


def _slid(name: str, op: Op, window: Window, x: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    """Apply ONNX's op of that name. `options` has its pads, or else there are none."""
    like = op.outputs[0]
    if window.is_last:
        x, like = channels_first(x), channels_first(like)
    options |= {"kernel_shape": window.kernel, "strides": window.strides}
    result = onnx_op(name, x, *rest, like=like, **options)
    return channels_last(result) if window.is_last else result


def _kernel_sizes(x: Tensor, kernel: Tensor) -> list[int]:
    if not x.dtype.is_floating:
        raise Unsupported("ONNX convolves only floats")
    if not kernel.shape.is_fully_defined():
        raise Unsupported("it needs a kernel of fixed size")
    return list(kernel.shape)


@rule(*_CONVOLUTIONS)
def convolution(op: Op, x: Tensor, kernel: Tensor) -> Tensor:
    *sizes, each, count = _kernel_sizes(x, kernel)
    window, rank = _window(op, sizes), len(sizes) + 2
    if rank_of(x) != rank:
        raise Unsupported("it needs one batch dim")
    groups = (x.shape[-1 if window.is_last else 1] or each) // each
    if op.type == "DepthwiseConv2dNative":
        kernel, groups = tf.reshape(kernel, [*sizes, 1, each * count]), each
    x, window = _without_zero_pad(x, window)
    if (pads := _stated_pads(window, x)) is None:
        x, pads = _padded(window, x, 0), {}
    kernel = tf.transpose(kernel, [rank - 1, rank - 2, *range(rank - 2)])
    options = {"group": groups, "dilations": window.dilations, **pads}
    return _slid("Conv", op, window, x, kernel, **options)


def _without_zero_pad(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """A Pad before a convolution becomes the convolution's own pads."""
    pad = current().producer(x)
    if pad.type != "Pad" or window.pads is None or (stated := known(pad.inputs[1])) is None:
        return x, window
    if np.delete(stated, window.axes, 0).any():
        return x, window
    pads = (stated[window.axes] + window.pads).tolist()
    return pad.inputs[0], window._replace(pads=[(before, after) for before, after in pads])


@rule("BatchToSpaceND")
def dilated_convolution(op: Op, y: Tensor, block: Tensor, crops: Tensor) -> Tensor | None:
    """TensorFlow dilates a kernel by moving each phase of the input into the batch, and back.

    At dynamic sizes, each such layer nests more remainders in the dims, until no tracer can
    follow them. So it becomes one convolution again. In one dim, it has a height of 1 inside.
    """
    conv = current().producer(y)
    if is_flat := conv.type == "Squeeze" and conv.get_attr("squeeze_dims") in ([1], [-3]):
        conv = current().producer(conv.inputs[0])
    if not _is_plain_convolution(conv):
        return None
    source, rates = current().producer(conv.inputs[0]), known(block)
    if is_flat:
        if source.type != "ExpandDims" or known(source.inputs[1]) not in (1, -3):
            return None
        source = current().producer(source.inputs[0])
    if source.type != "SpaceToBatchND" or rates is None or y.shape.rank != rates.size + 2:
        return None
    x, own_block, pads = source.inputs
    if (own_rates := known(own_block)) is None or not np.array_equal(own_rates, rates):
        return None
    # What rounds the input up to whole blocks is what the crops take off again.
    rest = current().translated(longs(pads) - longs(crops))
    if (amounts := known(rest)) is not None and amounts.min() < 0:
        return None
    x = tf.pad(x, tf.concat([longs([[0, 0]]), rest, longs([[0, 0]])], 0))
    dilations = [1, 1, *rates.tolist(), 1] if is_flat else [1, *rates.tolist(), 1]
    x = tf.expand_dims(x, 1) if is_flat else x
    (result,) = again(conv, x, conv.inputs[1], dilations={"list": {"i": dilations}})
    return tf.squeeze(result, 1) if is_flat else result


def _is_plain_convolution(op: Op) -> bool:
    if op.type not in _CONVOLUTIONS or not _is_last(op):
        return False
    steps = {*op.get_attr("strides"), *op.get_attr("dilations")}
    return steps == {1} and op.get_attr("padding") == b"VALID"


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(op: Op, sizes: Tensor, kernel: Tensor, x: Tensor) -> Tensor:
    """Compute the whole result, and cut it to the sizes that the op is given when it runs."""
    window, rank = _window(op, _kernel_sizes(x, kernel)[:-2]), kernel.shape.rank
    whole = onnx_op(
        "ConvTranspose",
        channels_first(x) if window.is_last else x,
        tf.transpose(kernel, [rank - 1, rank - 2, *range(rank - 2)]),
        like=tf.TensorSpec([x.shape[0], kernel.shape[-2], *[None] * (rank - 2)], x.dtype),
        kernel_shape=window.kernel,
        strides=window.strides,
        dilations=window.dilations,
        output_padding=[stride - 1 for stride in window.strides],
    )
    starts, ends = [], []
    for place, axis in enumerate(window.axes):
        wanted = item_at(sizes, place if sizes.shape[0] == rank - 2 else axis)
        if window.pads is None:
            full = (size_of(x, axis) - 1) * window.strides[place] + window.spans[place]
            starts.append(tf.truncatediv(tf.maximum(full - wanted, 0), 2))
        else:
            starts.append(longs(window.pads[place][0]))
        ends.append(starts[-1] + wanted)
    bounds = vector_of(starts), vector_of(ends), longs(list(range(2, rank)))
    cut = onnx_op("Slice", whole, *bounds, like=whole)
    return channels_last(cut) if window.is_last else cut


def _pool_window(op: Op, *given: Tensor) -> Window:
    sizes, strides = (
        [fixed(x, "window").tolist() for x in given]
        if given
        else [op.get_attr(key) for key in ("ksize", "strides")]
    )
    others = (0, -1) if _is_last(op) else (0, 1)
    if any(sizes[axis] != 1 or strides[axis] != 1 for axis in others):
        raise Unsupported("it pools over the batch or the channels")
    return _window(op, sizes[1:-1] if _is_last(op) else sizes[2:], strides)


@rule("MaxPool", "MaxPoolV2", "MaxPool3D")
def max_pool(op: Op, x: Tensor, *given: Tensor) -> Tensor:
    """TensorFlow skips a NaN. It pads with the lowest finite number, and in 2-D starts from it."""
    window = _pool_window(op, *given)
    if x.dtype.is_integer:
        return tf.reduce_max(_patches(window, x, x.dtype.min), 3)
    is_volume = op.type == "MaxPool3D"
    floor = -math.inf if is_volume else x.dtype.min
    x = tf.where(x > number(floor, x), x, number(floor, x))
    if is_volume or (pads := _stated_pads(window, x)) is None:
        x, pads = _padded(window, x, x.dtype.min), {}
    return _slid("MaxPool", op, window, x, **pads)


@rule("AvgPool", "AvgPool3D")
def average_pool(op: Op, x: Tensor) -> Tensor:
    window = _pool_window(op)
    if (pads := _stated_pads(window, x)) is not None:
        return _slid("AveragePool", op, window, x, **pads)
    total, count = (
        _slid("AveragePool", op, window, _padded(window, each, 0)) for each in (x, tf.ones_like(x))
    )
    return total / count


@rule("MaxPoolWithArgmax")
def max_pool_with_places(op: Op, x: Tensor) -> list[Tensor]:
    """Find the first of equal values, never a pad, by its place in the flat image or batch."""
    window = _pool_window(op)
    places = tf.reshape(tf.range(tf.size(x, tf.int64)), tf.shape(x))
    if not op.get_attr("include_batch_in_index"):
        places = places[:1]
    floor, nowhere = -math.inf if x.dtype.is_floating else x.dtype.min, 1 << 53
    values = _patches(window, x, floor)
    best = tf.reduce_max(values, 3, keepdims=True)
    found = tf.where(tf.equal(values, best), _patches(window, places, nowhere), longs(nowhere))
    return [tf.squeeze(best, 3), tf.cast(tf.reduce_min(found, 3), op.outputs[1].dtype)]


@rule("ExtractImagePatches")
def image_patches(op: Op, x: Tensor) -> Tensor:
    """tf2onnx convolves with an identity, which spreads a NaN over its patch."""
    patches = _patches(_window(op, op.get_attr("ksizes")[1:-1]), x, 0)
    sizes = [size_of(patches, axis) for axis in range(5)]
    return tf.reshape(patches, vector_of([*sizes[:3], sizes[3] * sizes[4]]))


def _patches(window: Window, x: Tensor, pad: float) -> Tensor:
    """Gather patches, with the axes batch, row, column, place in the window, and channel."""
    if not window.is_last:
        raise Unsupported("it needs its channels last")
    x = _padded(window, x, pad)
    for place, axis in enumerate((1, 3)):
        stride, span = window.strides[place], window.spans[place]
        count = tf.truncatediv(tf.maximum(size_of(x, axis) - span + stride, 0), stride)
        starts = tf.expand_dims(tf.range(count) * stride, 1)
        x = tf.gather(x, starts + np.arange(0, span, window.dilations[place]), axis=axis)
    sizes = [size_of(x, axis) for axis in (0, 1, 3, 5)]
    shape = vector_of([*sizes[:3], math.prod(window.kernel), sizes[3]])
    return tf.reshape(tf.transpose(x, [0, 1, 3, 2, 4, 5]), shape)
