"""Convolutions, pools and normalizations."""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweeps.operands import channels, data, weights
from tests.sweeps.tensorflow_cases.table import (
    FLOAT32,
    FLOATS,
    IMAGE,
    NUMBERS,
    SOME,
    USUAL,
    VOLUME,
    by_position,
    case,
    f32,
    finite,
    finite_weights,
    raw,
)

PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
WINDOWS = [
    (1, "SAME", 1),
    (2, "SAME", 1),
    (4, "SAME", 1),
    (2, "VALID", 1),
    (1, "SAME", 2),
    (2, PADS, 1),
]
for strides, padding, dilations in WINDOWS:
    dtypes = (*FLOATS, "int32") if (strides, dilations) == (1, 1) else FLOAT32
    options = {"strides": strides, "padding": padding, "dilations": dilations}
    case("Conv2D", dtypes, partial(tf.nn.conv2d, **options), IMAGE, weights(3, 2, 4, 3))
    options = {
        "strides": [1, strides, strides, 1],
        "padding": padding,
        "dilations": [1, dilations, dilations, 1],
    }
    if dilations == 1:
        case(
            "DepthwiseConv2dNative",
            dtypes,
            partial(tf.compat.v1.nn.depthwise_conv2d_native, **options),
            IMAGE,
            weights(3, 2, 4, 2),
        )
        size = tf.nn.conv2d(np.zeros(IMAGE.shape), np.zeros((3, 2, 4, 3)), **options).shape
        case(
            "Conv2DBackpropInput",
            dtypes,
            partial(tf.nn.conv2d_transpose, output_shape=IMAGE.shape, **options),
            channels(*size),
            weights(3, 2, 4, 3),
        )
        case(
            "MaxPool",
            NUMBERS if strides == 1 else FLOAT32,
            partial(tf.nn.max_pool2d, ksize=[3, 2], strides=strides, padding=padding),
            IMAGE,
        )
    if dilations == 1 and padding != PADS:
        options = {"strides": [1, strides, 1, strides, 1], "padding": padding}
        case("Conv3D", dtypes, partial(tf.nn.conv3d, **options), VOLUME, weights(2, 3, 2, 4, 3))
        size = tf.nn.conv3d(np.zeros(VOLUME.shape), np.zeros((2, 3, 2, 4, 3)), **options).shape
        case(
            "Conv3DBackpropInputV2",
            FLOAT32,
            partial(tf.nn.conv3d_transpose, output_shape=VOLUME.shape, **options),
            channels(*size),
            weights(2, 3, 2, 4, 3),
            defined=finite_weights,
        )
        case(
            "AvgPool",
            dtypes,
            partial(tf.nn.avg_pool2d, ksize=[3, 2], strides=strides, padding=padding),
            IMAGE,
        )
        case("AvgPool3D", FLOAT32, partial(tf.nn.avg_pool3d, ksize=2, **options), VOLUME)
        case("MaxPool3D", FLOAT32, partial(tf.nn.max_pool3d, ksize=2, **options), VOLUME)
        options = {"ksize": [1, 3, 2, 1], "strides": [1, strides, strides, 1], "padding": padding}
        case(
            "MaxPoolV2",
            FLOAT32,
            partial(lambda x, **o: raw.MaxPoolV2(input=x, **o), **options),
            IMAGE,
        )
        case(
            "MaxPoolWithArgmax",
            USUAL,
            partial(tf.nn.max_pool_with_argmax, include_batch_in_index=strides == 2, **options),
            IMAGE,
            defined=finite,
        )
        options = {
            "sizes": [1, 3, 2, 1],
            "strides": options["strides"],
            "rates": [1, 1, strides, 1],
            "padding": padding,
        }
        case("ExtractImagePatches", USUAL, partial(tf.image.extract_patches, **options), IMAGE)
case(
    "Conv2D", FLOAT32, partial(tf.nn.conv2d, strides=1, padding="SAME"), IMAGE, weights(3, 2, 2, 6)
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w: [tf.nn.conv2d(tf.pad(x, PADS), w, 1, p) for p in ("VALID", "SAME", PADS)],
    IMAGE,
    weights(3, 2, 4, 3),
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w: tf.nn.conv2d(x, w, 1, "VALID") + f32([1, 2, 3, 4, 5])[:, None],
    IMAGE,
    weights(3, 2, 4, 5),
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w, b: tf.nn.bias_add(tf.nn.conv1d(x, w, 2, "SAME"), b),
    channels(2, 7, 3),
    weights(3, 3, 4),
    weights(4),
)
case(
    "Conv3D",
    FLOAT32,
    tf.function(partial(tf.nn.conv3d, strides=[1] * 5, padding="SAME"), jit_compile=True),
    VOLUME,
    weights(2, 3, 2, 2, 6),
)

for padding in ("SAME", "VALID"):
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(tf.nn.convolution, padding=padding, dilations=2),
        IMAGE,
        weights(3, 2, 4, 3),
    )
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(tf.nn.convolution, padding=padding, dilations=3),
        channels(2, 8, 3),
        weights(2, 3, 4),
    )
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(
            tf.nn.pool, window_shape=[2, 2], pooling_type="MAX", padding="VALID", dilations=[2, 3]
        ),
        IMAGE,
    )
for block in ([2, 2], [3, 2], [2]):
    rest = [[0, 0]] * (len(block) - 1)
    case(
        "SpaceToBatchND",
        SOME,
        partial(tf.space_to_batch_nd, block_shape=block, paddings=[[3, 2], *rest]),
        IMAGE,
    )
    case(
        "BatchToSpaceND",
        SOME,
        partial(tf.batch_to_space, block_shape=block, crops=[[1, 2], *rest]),
        data(12, 3, 2, 2),
    )
case("SpaceToDepth", SOME, partial(tf.nn.space_to_depth, block_size=2), channels(2, 4, 6, 3))
case("DepthToSpace", SOME, partial(tf.nn.depth_to_space, block_size=2), channels(2, 3, 2, 12))
case("BiasAdd", NUMBERS, tf.nn.bias_add, data(2, 3, 3), data(3))
case("BiasAdd", FLOAT32, partial(tf.nn.bias_add, data_format="NCHW"), data(2, 3, 3, 3), data(3))
case("BiasAddV1", USUAL, by_position("BiasAddV1"), data(2, 3, 3), data(3))
VECTORS = [weights(4, dtype="float32")] * 4
for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    for options in (
        {"is_training": False},
        {},
        {"exponential_avg_factor": 0.25},
        {"data_format": "NCHW", "is_training": False},
    ):
        normalize = by_position(op, epsilon=1e-3, **options)
        image = channels(2, 4, 3, 4, axis=1) if "data_format" in options else IMAGE
        case(
            op,
            ("float32", "float16"),
            lambda x, a, b, c, d, f=normalize: f(x, a, b, c, abs(d))[0],
            image,
            *VECTORS,
            defined=finite_weights,
        )
        if options.get("is_training", True):
            case(
                op,
                FLOAT32,
                lambda x, a, b, c, d, f=normalize: f(x, a, b, c, abs(d))[1:3],
                image,
                *VECTORS,
            )
for options in ({}, {"depth_radius": 1, "bias": 2.0, "alpha": 0.1, "beta": 0.75}):
    case("LRN", FLOATS, partial(tf.nn.lrn, **options), IMAGE, defined=finite)
for options in ({}, {"use_peephole": True, "cell_clip": -1.0, "forget_bias": 0.5}):
    operands = [
        channels(3, 2),
        channels(3, 4),
        channels(3, 4),
        weights(6, 16),
        *[weights(4)] * 3,
        weights(16),
    ]
    case(
        "LSTMBlockCell",
        FLOAT32,
        by_position("LSTMBlockCell", **options),
        *operands,
        defined=finite_weights,
    )


# Between two windows, an op gets its operands with their channels first.


def between_windows(function):
    def call(x, *others):
        results = tf.nest.flatten(function(tf.nn.avg_pool2d(x, 1, 1, "VALID"), *others))
        return [
            tf.nn.avg_pool2d(y, 1, 1, "VALID") if y.shape.rank == 4 and y.dtype == x.dtype else y
            for y in results
        ]

    return call


CUBE = channels(4, 4, 4, 4, axis=0)
for shape in ((), (4,), (4, 1), (4, 1, 4), (4, 4, 4, 4), (2, 1, 1, 1, 4), (1, 1, 1, 1, 1)):
    case(
        "AvgPool",
        FLOAT32,
        between_windows(lambda x, y: (y - x, tf.where(y > 0, x, y))),
        CUBE,
        weights(*shape),
    )
for function in (
    lambda x: [tf.concat([x, tf.ones_like(x)], axis) for axis in (0, 1, -2, -1)],
    lambda x: [
        tf.pad(x, [[0, 1], [1, 2], [0, 0], [3, 0]], mode) for mode in ("CONSTANT", "SYMMETRIC")
    ],
    lambda x: [
        tf.reduce_max(x, axes, keeps)
        for axes in (-1, [1, 2], [0, 2, 1], [1, -1, 2], 1, [])
        for keeps in (False, True)
    ],
    lambda x: (
        tf.shape(x[:, 1:, 2:]),
        tf.shape(tf.concat([x, x], 1)),
        tf.transpose(x, [0, 3, 1, 2]),
        tf.transpose(x, [1, 0, 3, 2]),
    ),
):
    case("AvgPool", FLOAT32, between_windows(function), CUBE)
KERNEL = np.random.default_rng(0).standard_normal((2, 2, 4, 4)).astype(f32)
for shape in ((4,), (4, 1), (4, 1, 1)):
    bias = np.arange(4, dtype=f32).reshape(shape)
    case(
        "Conv2D",
        FLOAT32,
        lambda x, b=bias: tf.nn.conv2d(x, KERNEL, 1, "SAME") + b,
        channels(4, 4, 4, 4),
    )
    case(
        "Conv2D",
        FLOAT32,
        lambda x, b=bias: (y := tf.nn.conv2d(x, KERNEL, 1, "SAME"), y + b),
        channels(4, 4, 4, 4),
    )
