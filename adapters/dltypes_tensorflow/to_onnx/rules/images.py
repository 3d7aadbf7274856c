"""Resize, crop and recolour images. Coordinates are in float32, in TensorFlow's own order."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.ir.cleanup import EITHER
from dltypes_tensorflow.to_onnx.region import current, known, onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule, setting
from dltypes_tensorflow.to_onnx.tensors import along, item_at, longs, number, size_of
from dltypes_tensorflow.windows import channels_first, channels_last

# TensorFlow looks a cubic's weights up in a table with this many steps between two pixels.
_CUBIC_STEPS = 1024


def _floats(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


def _scale(op: Op, old: Tensor, new: Tensor) -> Tensor:
    if not op.get_attr("align_corners"):
        return _floats(old) / _floats(new)
    ends = longs(new > 1)
    return _floats(old - ends) / _floats(new - ends)


def _inside(places: Tensor, size: Tensor) -> Tensor:
    return tf.maximum(tf.minimum(longs(places), size - 1), 0)


def _resized(x: Tensor, size: Tensor, **options: Any) -> Tensor:
    first = channels_first(x)
    sizes = tf.concat([tf.gather(tf.shape(first, tf.int64), [0, 1]), longs(size)], 0)
    like = tf.TensorSpec([*first.shape[:2], None, None], x.dtype)
    return channels_last(onnx_op("Resize", first, None, None, sizes, like=like, **options))


def _places(op: Op, old: Tensor, new: Tensor) -> Tensor:
    """Return where each new pixel lies among the old ones."""
    steps, scale = _floats(tf.range(new)), _scale(op, old, new)
    return (steps + 0.5) * scale - 0.5 if op.get_attr("half_pixel_centers") else steps * scale


@rule("ResizeBilinear")
def bilinear(op: Op, x: Tensor, size: Tensor) -> Tensor:
    """ONNX's Resize rounds its weights otherwise, and reads a neighbour whose weight is 0."""
    exact = x = _floats(x)
    # At the same size, TensorFlow copies the image, so that an infinity meets no other.
    kept = (tf.equal(size_of(x, axis), item_at(size, axis - 1)) for axis in (1, 2))
    is_copy = current().translated(tf.logical_and(*kept))
    if known(is_copy):
        return x
    for axis in (2, 1):
        places = _places(op, old := size_of(x, axis), item_at(size, axis - 1))
        ends = tf.floor(places), tf.math.ceil(places)
        low, high = (tf.gather(exact, _inside(end, old), axis=axis) for end in ends)
        exact = low + (high - low) * along(places - ends[0], axis, 4)
        exact = tf.where(is_copy, low, exact) if known(is_copy) is None else exact
    mode = "half_pixel" if op.get_attr("half_pixel_centers") else "asymmetric"
    mode = "align_corners" if op.get_attr("align_corners") else mode
    plain = _resized(x, size, mode="linear", coordinate_transformation_mode=mode)
    forms = channels_first(exact), channels_first(plain)
    return channels_last(onnx_op(EITHER, *forms, like=channels_first(op.outputs[0])))


@rule("ResizeNearestNeighbor")
def nearest(op: Op, x: Tensor, size: Tensor) -> Tensor:
    """At the border of two pixels, rounding decides, so ONNX's Resize serves only to repeat."""
    is_aligned, sizes = op.get_attr("align_corners"), known(size)
    is_fixed = sizes is not None and all(x.shape[1:3])
    if is_fixed and x.dtype == tf.float32 and not is_aligned:
        factors = sizes / np.array(x.shape[1:3])
        if (factors >= 1).all() and (np.log2(factors) % 1 == 0).all():
            options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return _resized(x, size, mode="nearest", **options)
    for axis in (1, 2):
        old, new = size_of(x, axis), item_at(size, axis - 1)
        steps = _floats(tf.range(new))
        centres = steps + 0.5 if op.get_attr("half_pixel_centers") else steps
        places = centres * _scale(op, old, new)
        places = _rounded(places) if is_aligned else tf.floor(places)
        x = tf.gather(x, _inside(places, old), axis=axis)
    return x


def _rounded(x: Tensor) -> Tensor:
    """A half goes up. Adding one first would round twice."""
    return tf.floor(x) + _floats(x - tf.floor(x) >= 0.5)


@rule("ResizeBicubic")
def bicubic(op: Op, x: Tensor, size: Tensor) -> Tensor:
    x, is_centred = _floats(x), op.get_attr("half_pixel_centers")
    a, taps = -0.5 if is_centred else -0.75, np.arange(-1, 3, dtype=np.float32)
    for axis in (1, 2):
        old, new = size_of(x, axis), item_at(size, axis - 1)
        places = tf.expand_dims(_places(op, old, new), 1)
        fraction = tf.round((places - tf.floor(places)) * _CUBIC_STEPS) / _CUBIC_STEPS
        # The table is computed in float64.
        far = tf.cast(tf.abs(taps - fraction), tf.float64)
        inner, outer = ((a + 2) * far - (a + 3)) * far * far + 1, a * (far - 1) * (far - 2) ** 2
        weights, read = _floats(tf.where(far <= 1, inner, outer)), longs(tf.floor(places) + taps)
        if is_centred:  # Pixels beyond the border do not count.
            weights *= _floats(tf.equal(read, _inside(read, old)))
            weights *= 1 / tf.reduce_sum(weights, 1, keepdims=True)
        pixels = tf.gather(x, _inside(read, old), axis=axis)
        x = tf.reduce_sum(pixels * along(weights, axis + 1, 5), axis + 1)
    return x


@rule("ResizeArea")
def area(op: Op, x: Tensor, size: Tensor) -> Tensor:
    """Each pixel counts by how much of it is covered. tf2onnx takes the nearest one."""
    x = _floats(x)
    for axis in (2, 1):
        old, new = size_of(x, axis), item_at(size, axis - 1)
        steps, scale = tf.expand_dims(_floats(tf.range(new)), 1), _scale(op, old, new)
        start, end = steps * scale, (steps + 1) * scale
        read = tf.floor(start) + _floats(tf.range(tf.truncatediv(old, tf.maximum(new - 1, 1)) + 2))
        covered = along(tf.minimum(read + 1, end) - tf.maximum(read, start), axis + 1, 5)
        pixels = tf.gather(x, _inside(read, old), axis=axis)
        x = tf.reduce_sum(tf.where(covered > 0, pixels * covered, 0.0), axis + 1) / scale
    return x


@rule("CropAndResize")
def crop(op: Op, x: Tensor, boxes: Tensor, images: Tensor, size: Tensor) -> Tensor:
    height, width = size_of(x, 1), size_of(x, 2)
    ys = _crop_places(boxes[:, 0:1], boxes[:, 2:3], height, item_at(size, 0))[:, :, None]
    xs = _crop_places(boxes[:, 1:2], boxes[:, 3:4], width, item_at(size, 1))[:, None, :]
    pixels = tf.reshape(_floats(x), tf.stack([size_of(x, 0) * height * width, size_of(x, 3)]))

    def at(row: Tensor, column: Tensor) -> Tensor:
        rows = along(longs(images), 0, 3) * height + _inside(row, height)
        return tf.gather(pixels, rows * width + _inside(column, width))

    def between(place: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return low + (high - low) * tf.expand_dims(place - tf.floor(place), -1)

    if setting(op, "method") == b"nearest":
        result = at(_rounded(ys), _rounded(xs))
    else:
        rows = (tf.floor(ys), tf.math.ceil(ys))
        top, bottom = (between(xs, at(y, tf.floor(xs)), at(y, tf.math.ceil(xs))) for y in rows)
        result = between(ys, top, bottom)
    is_outside = (ys < 0) | (ys > _floats(height - 1)) | (xs < 0) | (xs > _floats(width - 1))
    return tf.where(tf.expand_dims(is_outside, -1), op.get_attr("extrapolation_value"), result)


def _crop_places(first: Tensor, last: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Return where each box's samples lie along an axis. A single one lies in the middle."""
    extent = _floats(old - 1)
    step = (last - first) * extent / _floats(tf.maximum(new - 1, 1))
    spread = first * extent + _floats(tf.range(new)) * step
    return tf.where(new > 1, spread, 0.5 * (first + last) * extent)


@rule("AdjustContrastv2")
def contrast(op: Op, x: Tensor, factor: Tensor) -> Tensor:
    mean = tf.reduce_mean(x, [-3, -2], keepdims=True)
    return (x - mean) * tf.cast(factor, x.dtype) + mean


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    return tf.reduce_min(x, -1, keepdims=True), tf.reduce_max(x, -1, keepdims=True)


@rule("AdjustSaturation")
def saturation(op: Op, x: Tensor, factor: Tensor) -> Tensor:
    low, high = _extremes(x)
    old = tf.where(high > 0, (high - low) / high, number(0, x))
    chroma = tf.clip_by_value(old * tf.cast(factor, x.dtype), 0, 1) * high
    return high - chroma * tf.math.divide_no_nan(high - x, high - low)


@rule("AdjustHue")
def hue(op: Op, x: Tensor, turn: Tensor) -> Tensor:
    """Turn the hue, in sixths of a circle on which red lies at 0, green at 2 and blue at 4."""
    low, high = _extremes(x)
    red, green, blue = tf.split(x, 3, -1)
    is_red, is_green = tf.equal(red, high), tf.equal(green, high)
    lean = tf.where(is_red, green - blue, tf.where(is_green, blue - red, red - green))
    base = tf.where(is_red, number(0, x), tf.where(is_green, number(2, x), number(4, x)))
    angle = (base + tf.math.divide_no_nan(lean, high - low)) % 6 + tf.cast(turn, x.dtype) * 6
    opposite = tf.abs((angle - np.array([0, 2, 4], x.dtype.as_numpy_dtype)) % 6 - 3)
    return tf.where(opposite >= 2, high, low + tf.maximum(opposite - 1, 0) * (high - low))
