"""Keras's activations and layers."""

from functools import cache, partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.sweeps.operands import EVERY, channels, data, mask, weights
from tests.sweeps.tensorflow_cases.table import (
    FLOAT32,
    IMAGE,
    case,
    f32,
    without_nan,
)
from tests.sweeps.tensorflow_ops import as_they_are

for name in sorted({f.__name__ for f in keras.src.activations.ALL_OBJECTS} - {"threshold"}):
    is_elementwise = name not in ("softmax", "log_softmax", "sparsemax", "glu")
    case(
        f"keras.{name}",
        FLOAT32,
        keras.activations.get(name),
        EVERY if is_elementwise else channels(8, 6),
        defined=without_nan if name == "sparsemax" else as_they_are,
    )
case("keras.gelu", FLOAT32, partial(keras.activations.gelu, approximate=True), EVERY)
case("keras.threshold", FLOAT32, lambda x: keras.activations.threshold(x, 1.0, -2.0), EVERY)
case(
    "keras.relu",
    FLOAT32,
    partial(keras.activations.relu, negative_slope=0.1, max_value=5, threshold=1),
    EVERY,
)
case("keras.elu", FLOAT32, partial(keras.activations.elu, alpha=0.5), EVERY)


def built(make, *shapes):
    """A layer that is built once it is called, with weights that differ from each other."""

    @cache
    def layer():
        with tf.init_scope():
            made, random = make(), np.random.default_rng(0)
            made(*(np.zeros(shape, f32) for shape in shapes))
            for weight in made.weights:
                values = random.standard_normal(weight.shape) / 2
                weight.assign(abs(values) if "variance" in weight.name else values)
        return made

    return lambda *tensors, **options: layer()(*tensors, **options)


# Some rows of a mask are wholly masked.
ROWS = channels(3, 5, 4)
for name, make in {
    "MultiHeadAttention": lambda: layers.MultiHeadAttention(2, 3),
    "GroupQueryAttention": lambda: layers.GroupQueryAttention(3, 4, 2),
}.items():
    attend = built(make, ROWS.shape, ROWS.shape)
    for options in ({}, {"use_causal_mask": True}, {"return_attention_scores": True}):
        case(
            f"keras.{name}",
            FLOAT32,
            lambda x, kept, f=attend, o=options: f(x, x, attention_mask=kept, **o),
            ROWS,
            mask(3, 5, 5),
        )
for make in (layers.Attention, layers.AdditiveAttention):
    attend = make(use_scale=False)
    case(
        f"keras.{make.__name__}",
        FLOAT32,
        lambda x, a, b, f=attend: f([x, x], mask=[a, b]),
        ROWS,
        mask(3, 5),
        mask(3, 5),
    )
HEADS = weights(2, 5, 2, 3)
case(
    "keras.dot_product_attention",
    FLOAT32,
    lambda q, k, v, kept: keras.ops.dot_product_attention(q, k, v, mask=kept),
    HEADS,
    HEADS,
    HEADS,
    mask(2, 2, 5, 5),
)
case(
    "keras.Softmax", FLOAT32, lambda x, kept: layers.Softmax()(x, mask=kept), data(8, 5), mask(8, 5)
)
for name in ("LSTM", "GRU", "SimpleRNN"):
    recur = built(partial(getattr(layers, name), 3, return_sequences=True), ROWS.shape)
    case(f"keras.{name}", FLOAT32, lambda x, kept, f=recur: f(x, mask=kept), ROWS, mask(3, 5))
for make in (
    layers.BatchNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
    layers.UnitNormalization,
    partial(layers.GroupNormalization, 2),
    partial(layers.PReLU, shared_axes=[1, 2]),
    partial(layers.SeparableConv2D, 3, 2, padding="same", activation="gelu"),
    partial(layers.Conv2D, 4, 2, groups=2),
    partial(layers.UpSampling2D, 3, interpolation="bilinear"),
    partial(layers.Resizing, 5, 9, "nearest"),
    layers.GlobalMaxPooling2D,
    layers.GlobalAveragePooling2D,
):
    case(f"keras.{getattr(make, 'func', make).__name__}", FLOAT32, built(make, IMAGE.shape), IMAGE)
