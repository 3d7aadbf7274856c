"""Resize and crop images. Coordinates are computed in float32, in TensorFlow's own order."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.ir.cleanup import EITHER
from dltypes_tensorflow.to_onnx.layout import channels_first, channels_last
from dltypes_tensorflow.to_onnx.region import Region, known
from dltypes_tensorflow.to_onnx.rules.table import along, item_at, longs, rule, setting, size_of

# TensorFlow looks a cubic's weights up in a table with this many steps between two pixels.
_CUBIC_STEPS = 1024


def _floats(x: Any) -> Any:
    return tf.cast(x, tf.float32)


def _scale(op: Any, old: Any, new: Any) -> Any:
    if not op.get_attr("align_corners"):
        return _floats(old) / _floats(new)
    ends = longs(new > 1)
    return _floats(old - ends) / _floats(new - ends)


def _inside(places: Any, size: Any) -> Any:
    return tf.maximum(tf.minimum(longs(places), size - 1), 0)


def _resized(region: Region, x: Any, size: Any, **options: Any) -> Any:
    first = channels_first(x)
    sizes = tf.concat([tf.gather(tf.shape(first, tf.int64), [0, 1]), longs(size)], 0)
    like = tf.TensorSpec([*first.shape[:2], None, None], x.dtype)
    return channels_last(region.op("Resize", first, None, None, sizes, like=like, **options))


def _places(op: Any, old: Any, new: Any) -> Any:
    """Where each new pixel lies among the old ones."""
    steps, scale = _floats(tf.range(new)), _scale(op, old, new)
    return (steps + 0.5) * scale - 0.5 if op.get_attr("half_pixel_centers") else steps * scale


@rule("ResizeBilinear")
def bilinear(region: Region, op: Any, x: Any, size: Any) -> Any:
    """ONNX's Resize rounds its weights otherwise, and reads a neighbour whose weight is 0."""
    exact = x = _floats(x)
    # At the same size, TensorFlow copies the image, so that an infinity meets no other.
    kept = (tf.equal(size_of(x, axis), item_at(size, axis - 1)) for axis in (1, 2))
    is_copy = region.translated(tf.logical_and(*kept))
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
    plain = _resized(region, x, size, mode="linear", coordinate_transformation_mode=mode)
    forms = channels_first(exact), channels_first(plain)
    return channels_last(region.op(EITHER, *forms, like=channels_first(op.outputs[0])))


@rule("ResizeNearestNeighbor")
def nearest(region: Region, op: Any, x: Any, size: Any) -> Any:
    """At the border of two pixels, rounding decides, so ONNX's Resize serves only to repeat."""
    is_aligned, sizes = op.get_attr("align_corners"), known(size)
    is_fixed = sizes is not None and all(x.shape[1:3])
    if is_fixed and x.dtype == tf.float32 and not is_aligned:
        factors = sizes / np.array(x.shape[1:3])
        if (factors >= 1).all() and (np.log2(factors) % 1 == 0).all():
            options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return _resized(region, x, size, mode="nearest", **options)
    for axis in (1, 2):
        old, new = size_of(x, axis), item_at(size, axis - 1)
        steps = _floats(tf.range(new))
        places = (steps + 0.5 if op.get_attr("half_pixel_centers") else steps) * _scale(
            op, old, new
        )
        places = _rounded(places) if is_aligned else tf.floor(places)
        x = tf.gather(x, _inside(places, old), axis=axis)
    return x


def _rounded(x: Any) -> Any:
    """A half goes up. Adding one first would round twice."""
    return tf.floor(x) + _floats(x - tf.floor(x) >= 0.5)


@rule("ResizeBicubic")
def bicubic(region: Region, op: Any, x: Any, size: Any) -> Any:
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
def area(region: Region, op: Any, x: Any, size: Any) -> Any:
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
def crop(region: Region, op: Any, x: Any, boxes: Any, images: Any, size: Any) -> Any:
    height, width = size_of(x, 1), size_of(x, 2)
    ys = _crop_places(boxes[:, 0:1], boxes[:, 2:3], height, item_at(size, 0))[:, :, None]
    xs = _crop_places(boxes[:, 1:2], boxes[:, 3:4], width, item_at(size, 1))[:, None, :]
    pixels = tf.reshape(_floats(x), tf.stack([size_of(x, 0) * height * width, size_of(x, 3)]))

    def at(row: Any, column: Any) -> Any:
        rows = along(longs(images), 0, 3) * height + _inside(row, height)
        return tf.gather(pixels, rows * width + _inside(column, width))

    def between(place: Any, low: Any, high: Any) -> Any:
        return low + (high - low) * tf.expand_dims(place - tf.floor(place), -1)

    if setting(op, "method") == b"nearest":
        result = at(_rounded(ys), _rounded(xs))
    else:
        rows = (tf.floor(ys), tf.math.ceil(ys))
        top, bottom = (between(xs, at(y, tf.floor(xs)), at(y, tf.math.ceil(xs))) for y in rows)
        result = between(ys, top, bottom)
    is_outside = (ys < 0) | (ys > _floats(height - 1)) | (xs < 0) | (xs > _floats(width - 1))
    return tf.where(tf.expand_dims(is_outside, -1), op.get_attr("extrapolation_value"), result)


def _crop_places(first: Any, last: Any, old: Any, new: Any) -> Any:
    """For each box, where its samples lie along an axis. A single one lies in the middle."""
    extent = _floats(old - 1)
    step = (last - first) * extent / _floats(tf.maximum(new - 1, 1))
    spread = first * extent + _floats(tf.range(new)) * step
    return tf.where(new > 1, spread, 0.5 * (first + last) * extent)
