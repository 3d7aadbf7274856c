"""Resizing, colours and boxes, and rounding and spectra."""

import itertools
from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweeps.operands import EVERY, channels, data, weights
from tests.sweeps.tensorflow_cases.table import (
    FLOAT32,
    FLOATS,
    IMAGE,
    NUMBERS,
    by_position,
    case,
    f32,
    finite,
    i32,
    unsigned_unless_float32,
    without_ties,
)
from tests.sweeps.tensorflow_ops import as_they_are

# Images.

pixels = {
    "ResizeBilinear": as_they_are,
    "ResizeNearestNeighbor": as_they_are,
    "ResizeBicubic": as_they_are,
    "ResizeArea": unsigned_unless_float32,
}

for op, size in itertools.product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
    ([14, 12], [3, 4], [10, 1], [7, 6], [23, 41]),
):
    dtypes = NUMBERS if size == [3, 4] else FLOAT32
    for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})[
        : 2 if op == "ResizeArea" else 3
    ]:
        case(
            op,
            FLOAT32 if options else dtypes,
            by_position(op, size=size, **options),
            IMAGE,
            defined=pixels[op],
        )
    if size == [23, 41]:
        case(op, FLOAT32, by_position(op), IMAGE, i32(size), defined=pixels[op])
for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    nearest = by_position("ResizeNearestNeighbor", **options)
    case(
        "ResizeNearestNeighbor",
        FLOAT32,
        lambda x, f=nearest: [f(x, [n, 1]) for n in range(1, 50, 3)],
        channels(1, 26, 1, 1),
    )
BOXES = f32([[0, 0, 1, 1], [0.1, 0.25, 0.8, 0.75], [0.9, 1.2, -0.2, 0.3], [0.25, 0.5, 0.25, 0.5]])
for method, size in itertools.product(("bilinear", "nearest"), ([3, 5], [1, 2])):
    case(
        "CropAndResize",
        ("float32", "uint8"),
        partial(tf.image.crop_and_resize, crop_size=size, method=method, extrapolation_value=7),
        IMAGE,
        BOXES,
        i32([1, 0, 1, 0]),
    )
case(
    "CropAndResize",
    FLOAT32,
    partial(tf.image.crop_and_resize, crop_size=[2, 2]),
    IMAGE,
    BOXES[:0],
    i32([]),
)
COLOURS = channels(2, 5, 4, 3)
case("AdjustContrastv2", FLOATS, by_position("AdjustContrastv2"), COLOURS, f32(1.7))
for amount in (0.3, 1.0):
    case(
        "AdjustSaturation",
        FLOATS,
        by_position("AdjustSaturation"),
        COLOURS,
        f32(amount * 2),
        defined=finite,
    )
    case("AdjustHue", FLOATS, by_position("AdjustHue"), COLOURS, f32(0.6 - amount), defined=finite)

_CORNERS = np.random.default_rng(0).integers(0, 5, (24, 4)).astype(f32)
for overlap, least in ((0.5, -np.inf), (0.0, 0.0), (0.25, 1.0)):
    limits = i32(9), f32(overlap), f32(least)
    case(
        "NonMaxSuppressionV2",
        FLOAT32,
        lambda x, boxes, *rest: by_position("NonMaxSuppressionV2")(boxes, x, *rest),
        data(24),
        _CORNERS,
        *limits[:2],
    )
    for op, options in (("V3", {}), ("V4", {}), ("V4", {"pad_to_max_output_size": True})):
        suppress = by_position(op := f"NonMaxSuppression{op}", **options)
        case(
            op,
            FLOAT32,
            lambda x, boxes, *rest, f=suppress: f(boxes, x, *rest),
            data(24),
            _CORNERS,
            *limits,
        )
    for options in ({}, {"pad_to_max_output_size": True}):
        suppress = by_position("NonMaxSuppressionV5", **options)
        case(
            "NonMaxSuppressionV5",
            FLOAT32,
            lambda x, boxes, *rest, f=suppress: f(boxes, x, *rest, 0.0),
            data(24),
            _CORNERS,
            *limits,
        )
    for options in ({}, {"pad_per_class": True, "clip_boxes": False}):
        suppress = partial(
            tf.image.combined_non_max_suppression,
            max_output_size_per_class=3,
            max_total_size=8,
            iou_threshold=overlap,
            score_threshold=least,
            **options,
        )
        case(
            "CombinedNonMaxSuppression",
            FLOAT32,
            lambda x, boxes, f=suppress: f(boxes, x),
            weights(2, 12, 2),
            _CORNERS.reshape(2, 12, 1, 4) / 3,
            defined=without_ties,
        )

# Quantization.

for options in (
    {},
    {"min": -1.3, "max": 2.0},
    {"min": 0.5, "max": 3.0},
    {"num_bits": 4},
    {"narrow_range": True},
    {"min": -64.0, "max": 63.5},
):
    case(
        "FakeQuantWithMinMaxArgs", FLOAT32, by_position("FakeQuantWithMinMaxArgs", **options), EVERY
    )
    case(
        "FakeQuantWithMinMaxArgs",
        FLOAT32,
        by_position("FakeQuantWithMinMaxArgs", **options),
        f32(np.arange(-40, 40) / 4),
    )
case(
    "FakeQuantWithMinMaxVars",
    FLOAT32,
    lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.3, 2.0),
    EVERY,
)
case(
    "FakeQuantWithMinMaxVars",
    FLOAT32,
    tf.quantization.fake_quant_with_min_max_vars,
    data(30),
    f32(-1.3),
    f32(2),
)
for options in (
    {},
    {"range_given": False},
    {"signed_input": False},
    {"narrow_range": True},
    {"num_bits": 4},
    {"round_mode": "HALF_UP"},
    {"range_given": False, "axis": 1},
):
    for op in ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"):
        low, high = (
            (f32([0] * 5),) * 2
            if "axis" in options
            else (-1.3 * ("signed_input" not in options), 2.0)
        )
        quantize = by_position(op, **{"range_given": True, **options})
        case(
            op,
            FLOAT32,
            lambda x, f=quantize, low=low, high=high: f(x, low, high),
            channels(6, 5),
            defined=finite,
        )
case(
    "QuantizeAndDequantizeV3",
    FLOAT32,
    lambda x: by_position("QuantizeAndDequantizeV3")(x, -1.3, 2.0, 8),
    data(30),
    defined=finite,
)

# Spectra, of which the magnitudes convert.

for length in (16, 10, 24):
    case(
        "RFFT",
        FLOATS,
        lambda x, n=length: abs(tf.signal.rfft(x, [n])),
        channels(2, 3, 16),
        defined=finite,
    )
case("RFFT", FLOAT32, lambda x: abs(tf.signal.stft(x, 400, 160)), data(2, 900), defined=finite)
case(
    "FFT",
    FLOAT32,
    lambda x: abs(tf.signal.fft(tf.cast(x, tf.complex64))),
    channels(3, 200),
    defined=finite,
)
case(
    "RFFT2D",
    FLOAT32,
    lambda x: [abs(tf.signal.rfft2d(x, n)) for n in ([6, 8], [4, 5])],
    weights(2, 6, 8),
    defined=finite,
)
case("ComplexAbs", FLOAT32, lambda x: abs(tf.cast(x, tf.complex64)), EVERY)
for op, part in (("Real", tf.math.real), ("Imag", tf.math.imag)):
    case(op, FLOAT32, lambda x, f=part: f(tf.signal.rfft(x)), weights(10), defined=finite)
case(
    "FakeQuantWithMinMaxVarsPerChannel",
    FLOAT32,
    by_position("FakeQuantWithMinMaxVarsPerChannel"),
    channels(9, 3),
    f32([-1.3, 0, 0.5]),
    f32([2, 1, 3]),
)
