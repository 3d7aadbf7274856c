"""BERT and ResNet written directly in JAX and in TensorFlow, with the channels last.

Each takes its weights by the names that the transformers library gives them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

HEADS, BERT_EPSILON, RESNET_EPSILON = 12, 1e-12, 1e-5
MASKED = float(np.finfo(np.float32).min)


def weights_of(module):
    """Kernels have their outputs last, as both frameworks keep them."""

    def laid_out(name, x):
        if x.ndim == 4:
            return x.transpose(2, 3, 1, 0)
        return x.T if x.ndim == 2 and not name.startswith("embeddings") else x

    floats = ((name, x.numpy()) for name, x in module.state_dict().items() if x.is_floating_point())
    return {name: np.ascontiguousarray(laid_out(name, x)) for name, x in floats}


class Jax:
    relu, softmax = staticmethod(jax.nn.relu), staticmethod(jax.nn.softmax)
    transpose, shape = staticmethod(jnp.transpose), staticmethod(jnp.shape)
    reshape, where = staticmethod(jnp.reshape), staticmethod(jnp.where)

    def rows(self, table, indices):
        return table[indices]

    def dense(self, x, kernel, bias):
        return x @ kernel + bias

    def gelu(self, x):
        return jax.nn.gelu(x, approximate=False)

    def layer_norm(self, x, scale, bias):
        return jax.nn.standardize(x, epsilon=BERT_EPSILON) * scale + bias

    def conv(self, x, kernel, stride):
        pads, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, pads, None, None, layout)

    def batch_norm(self, x, scale, bias, mean, variance):
        return (x - mean) * (scale * jax.lax.rsqrt(variance + RESNET_EPSILON)) + bias

    def max_pool(self, x):
        pads = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)

    def average(self, x):
        return x.mean((1, 2), keepdims=True)


class TensorFlow:
    relu, softmax = staticmethod(tf.nn.relu), staticmethod(tf.nn.softmax)
    transpose, shape = staticmethod(tf.transpose), staticmethod(tf.shape)
    reshape, where = staticmethod(tf.reshape), staticmethod(tf.where)
    rows, gelu = staticmethod(tf.gather), staticmethod(tf.nn.gelu)

    def dense(self, x, kernel, bias):
        return tf.nn.bias_add(tf.tensordot(x, kernel, 1), bias)

    def layer_norm(self, x, scale, bias):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, bias, scale, BERT_EPSILON)

    def _padded(self, x, width):
        return tf.pad(x, [(0, 0), (width, width), (width, width), (0, 0)]) if width else x

    def conv(self, x, kernel, stride):
        if stride == 1:
            return tf.nn.conv2d(x, kernel, 1, "SAME")
        return tf.nn.conv2d(self._padded(x, kernel.shape[0] // 2), kernel, stride, "VALID")

    def batch_norm(self, x, scale, bias, mean, variance):
        fused = tf.compat.v1.nn.fused_batch_norm
        return fused(x, scale, bias, mean, variance, RESNET_EPSILON, is_training=False)[0]

    def max_pool(self, x):
        """It follows a ReLU, so zeros can pad it."""
        return tf.nn.max_pool2d(self._padded(x, 1), 3, 2, "VALID")

    def average(self, x):
        return tf.reduce_mean(x, (1, 2), keepdims=True)


def bert(ops, weights, input_ids, attention_mask, token_type_ids):
    def layer(function, x, name):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def by_heads(x):
        split = ops.reshape(x, (batch, length, HEADS, width // HEADS))
        return ops.transpose(split, (0, 2, 1, 3))

    words, kinds, places = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "token_type", "position")
    )
    batch, length, width = ops.shape(input_ids)[0], ops.shape(input_ids)[1], words.shape[1]
    x = ops.rows(words, input_ids) + ops.rows(kinds, token_type_ids) + places[:length]
    x = layer(ops.layer_norm, x, "embeddings.LayerNorm")
    mask = ops.reshape(ops.where(attention_mask > 0, 0.0, MASKED), (batch, 1, 1, length))
    for name in sorted({name[:15] for name in weights if name.startswith("encoder")}):
        query, key, value = (
            by_heads(layer(ops.dense, x, f"{name}.attention.self.{part}"))
            for part in ("query", "key", "value")
        )
        scores = query @ ops.transpose(key, (0, 1, 3, 2)) * (width // HEADS) ** -0.5 + mask
        mixed = ops.transpose(ops.softmax(scores) @ value, (0, 2, 1, 3))
        mixed = ops.reshape(mixed, (batch, length, width))
        x = x + layer(ops.dense, mixed, f"{name}.attention.output.dense")
        x = layer(ops.layer_norm, x, f"{name}.attention.output.LayerNorm")
        hidden = ops.gelu(layer(ops.dense, x, f"{name}.intermediate.dense"))
        x = x + layer(ops.dense, hidden, f"{name}.output.dense")
        x = layer(ops.layer_norm, x, f"{name}.output.LayerNorm")
    return (x,)


def resnet(ops, weights, images):
    def unit(x, name, stride):
        parts = ("weight", "bias", "running_mean", "running_var")
        statistics = (weights[f"{name}.normalization.{part}"] for part in parts)
        x = ops.conv(x, weights[f"{name}.convolution.weight"], stride)
        return ops.batch_norm(x, *statistics)

    x = ops.max_pool(ops.relu(unit(images, "embedder.embedder", 2)))
    for name in sorted({name[:25] for name in weights if name.startswith("encoder")}):
        stride = 2 if f"{name}.shortcut.convolution.weight" in weights else 1
        y = unit(ops.relu(unit(x, f"{name}.layer.0", stride)), f"{name}.layer.1", 1)
        x = ops.relu(y + (x if stride == 1 else unit(x, f"{name}.shortcut", stride)))
    return x, ops.average(x)
