"""Ops on images."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes_onnx.from_tensorflow.mending.rules import item_at, longs, rank_of, rule, vector_of
from dltypes_onnx.from_tensorflow.refusals import Unsupported
from dltypes_onnx.from_tensorflow.region import Region, known

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


@rule(*_CONVOLUTIONS)
def convolution(region: Region, op: Any, x: Any, kernel: Any) -> Any:
    """ONNX Runtime cannot work out the pads of a dilated kernel, nor for a stride beyond it."""
    if not (_pads_as_it_runs(op, x) and kernel.shape.is_fully_defined()):
        return None
    space = _space(op)
    strides, dilations = ([op.get_attr(key)[i] for i in space] for key in ("strides", "dilations"))
    spans = [(kernel.shape[i] - 1) * dilation + 1 for i, dilation in enumerate(dilations)]
    if max(dilations) == 1 and all(map(operator.le, strides, spans)):
        return None
    return _unpadded(op, _padded(op, x, spans, 0), kernel)


@rule("BatchToSpaceND")
def dilated_convolution(region: Region, op: Any, y: Any, block: Any, crops: Any) -> Any:
    """TensorFlow dilates a kernel by moving each phase of the input into the batch, and back.

    At dynamic sizes, each such layer nests more remainders in the dims, until no tracer can
    follow them. So it becomes one convolution again. In one dim, it has a height of 1 inside.
    """
    is_flat = y.op.type == "Squeeze" and y.op.get_attr("squeeze_dims") in ([1], [-3])
    conv = y.op.inputs[0].op if is_flat else y.op
    if known(crops) is not None or not _is_plain_convolution(conv):
        return None
    source, rates = conv.inputs[0].op, known(block)
    if is_flat:
        if source.type != "ExpandDims" or known(source.inputs[1]) not in (1, -3):
            return None
        source = source.inputs[0].op
    if source.type != "SpaceToBatchND" or rates is None or y.shape.rank != rates.size + 2:
        return None
    x, own_block, pads = source.inputs
    if (own_rates := known(own_block)) is None or not np.array_equal(own_rates, rates):
        return None
    # What rounds the input up to whole blocks is what the crops take off again.
    x = tf.pad(x, tf.concat([longs([[0, 0]]), longs(pads) - longs(crops), longs([[0, 0]])], 0))
    dilations = [1, *[1] * is_flat, *rates.tolist(), 1]
    x = tf.expand_dims(x, 1) if is_flat else x
    result = _unpadded(conv, x, conv.inputs[1], dilations=dilations)
    return tf.squeeze(result, 1) if is_flat else result


def _is_plain_convolution(op: Any) -> bool:
    if op.type not in _CONVOLUTIONS or not op.get_attr("data_format").endswith(b"C"):
        return False
    steps = {*op.get_attr("strides"), *op.get_attr("dilations")}
    return steps == {1} and op.get_attr("padding") == b"VALID"


@rule("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(region: Region, op: Any, x: Any) -> Any:
    """Where a stride is beyond the kernel, ONNX Runtime works out negative pads."""
    sizes, strides = op.get_attr("ksize"), op.get_attr("strides")
    if not _pads_as_it_runs(op, x) or all(map(operator.le, strides, sizes)):
        return None
    spans = [sizes[axis] for axis in _space(op)]
    if op.type.startswith("Max"):
        return _unpadded(op, _padded(op, x, spans, x.dtype.min))
    ones = region.op("Expand", tf.ones([], x.dtype), tf.shape(x, tf.int64), like=x)
    return _unpadded(op, _padded(op, x, spans, 0)) / _unpadded(op, _padded(op, ones, spans, 0))


def _space(op: Any) -> list[int]:
    layout = op.get_attr("data_format").decode()
    return [axis for axis, letter in enumerate(layout) if letter in "DHW"]


def _pads_as_it_runs(op: Any, x: Any) -> bool:
    """For fixed sizes, tf2onnx writes the pads out."""
    return op.get_attr("padding") == b"SAME" and any(x.shape[axis] is None for axis in _space(op))


def _padded(op: Any, x: Any, spans: list[int], value: Any) -> Any:
    """As SAME pads it."""
    if max(spans) == 1:
        return x
    pads = [(longs(0), longs(0))] * rank_of(x)
    for axis, span in zip(_space(op), spans, strict=True):
        if (stride := op.get_attr("strides")[axis]) == 1 or span == 1:
            pads[axis] = longs((span - 1) // 2), longs(span // 2)
        else:
            last = tf.gather(tf.shape(x, tf.int64), axis) - 1
            total = tf.maximum(span - 1 - (last - tf.truncatediv(last, stride) * stride), 0)
            pads[axis] = (before := tf.truncatediv(total, 2)), total - before
    return tf.pad(x, tf.stack([*map(vector_of, pads)]), constant_values=tf.constant(value, x.dtype))


def _unpadded(op: Any, *inputs: Any, dilations: Sequence[int] = ()) -> Any:
    """The same op, with VALID padding."""
    attributes = {**op.node_def.attr, "padding": tf.compat.v1.AttrValue(s=b"VALID")}
    if dilations:
        attributes["dilations"] = tf.compat.v1.AttrValue(list={"i": dilations})
    return op.graph.create_op(op.type, list(inputs), attrs=attributes).outputs[0]


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(region: Region, op: Any, sizes: Any, kernel: Any, x: Any) -> Any:
    """The whole result, cut to the sizes that the op is given when it runs."""
    rank, padding = kernel.shape.rank, op.get_attr("padding")
    if not kernel.shape.is_fully_defined() or padding == b"EXPLICIT":
        raise Unsupported("it needs a kernel of fixed size, and SAME or VALID padding")
    is_last, space = op.get_attr("data_format").endswith(b"C"), _space(op)
    strides, dilations = ([op.get_attr(key)[i] for i in space] for key in ("strides", "dilations"))
    window = kernel.shape.as_list()[:-2]
    whole = region.op(
        "ConvTranspose",
        tf.transpose(x, [0, rank - 1, *space]) if is_last else x,
        tf.transpose(kernel, [rank - 1, rank - 2, *range(rank - 2)]),
        like=tf.TensorSpec([x.shape[0], kernel.shape[-2], *[None] * len(space)], x.dtype),
        kernel_shape=window,
        strides=strides,
        dilations=dilations,
        output_padding=[stride - 1 for stride in strides],
    )
    starts, ends = [], []
    for axis, size, stride, dilation in zip(space, window, strides, dilations, strict=True):
        wanted = item_at(sizes, axis - space[0] if sizes.shape[0] == len(space) else axis)
        start = longs(0)
        if padding == b"SAME":
            full = (longs(tf.gather(tf.shape(x), axis)) - 1) * stride + (size - 1) * dilation + 1
            start = region.op("Div", tf.maximum(full - wanted, 0), longs(2), like=wanted)
        starts.append(start)
        ends.append(start + wanted)
    bounds = vector_of(starts), vector_of(ends), longs(list(range(2, rank)))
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
        tf.concat([tf.gather(tf.shape(first, tf.int64), [0, 1]), longs(size)], 0),
        like=tf.TensorSpec([*first.shape[:2], None, None], first.dtype),
        mode="nearest" if is_nearest else "linear",
        coordinate_transformation_mode="align_corners" if is_aligned else mode,
        nearest_mode="round_prefer_ceil" if rounds else "floor",
    )
    return tf.transpose(result, [0, 2, 3, 1])


@rule("ExtractImagePatches")
def patches(region: Region, op: Any, x: Any) -> None:
    """At other sizes, tf2onnx writes a Reshape that is not valid."""
    if not x.shape[1:].is_fully_defined():
        raise Unsupported("it needs a fixed height, width and depth")
