"""Biases, normalizations and losses."""

from __future__ import annotations

import tensorflow as tf

from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule, setting
from dltypes_tensorflow.to_onnx.tensors import along, counting, longs, rank_of, size_of
from dltypes_tensorflow.windows import channels_first, channels_last


@rule("BiasAdd", "BiasAddV1")
def bias_add(op: Op, x: Tensor, bias: Tensor) -> Tensor:
    """With channels first, tf2onnx adds along the last axis unless the bias is a constant."""
    is_first = setting(op, "data_format", b"").startswith(b"NC")
    return x + (along(bias, 1, rank_of(x)) if is_first else bias)


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    op: Op, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor
) -> list[Tensor]:
    is_last, rank = op.get_attr("data_format").endswith(b"C"), rank_of(x)
    wide = tf.cast(channels_first(x) if is_last else x, scale.dtype)
    running = [mean, variance]
    if op.get_attr("is_training"):
        axes, share = [0, *range(2, rank)], op.get_attr("exponential_avg_factor")
        mean, variance = tf.nn.moments(wide, axes)
        count = tf.cast(tf.size(x, tf.int64) // size_of(wide, 1), scale.dtype)
        new = [mean, variance * (count / tf.maximum(count - 1, 1))]
        pairs = zip(running, new, strict=True)
        running = new if share == 1 else [(1 - share) * old + share * own for old, own in pairs]
    operands = wide, scale, offset, mean, variance
    result = onnx_op("BatchNormalization", *operands, like=wide, epsilon=op.get_attr("epsilon"))
    result = tf.cast(channels_last(result) if is_last else result, x.dtype)
    # The rest is scratch space for the gradient.
    scratch = [mean, variance, tf.zeros([], scale.dtype)]
    return [result, *running, *scratch][: len(op.outputs)]


@rule("LRN")
def local_response(op: Op, x: Tensor) -> Tensor:
    """ONNX Runtime's sliding sum keeps the rounding of a large value that has left the window."""
    radius = op.get_attr("depth_radius")
    squares = tf.pad(tf.square(x), [[0, 0]] * 3 + [[radius, radius]])
    views = [squares[..., start : start - 2 * radius or None] for start in range(2 * radius + 1)]
    base = op.get_attr("bias") + op.get_attr("alpha") * tf.add_n(views)
    return x * base ** -op.get_attr("beta")


@rule("LSTMBlockCell")
def lstm_cell(
    op: Op, x: Tensor, memory: Tensor, hidden: Tensor, kernel: Tensor, *vectors: Tensor
) -> list[Tensor]:
    """Without peepholes, tf2onnx multiplies the memory by 0, which makes NaN of an infinity."""
    *peepholes, bias = vectors
    i, c, f, o = tf.split(tf.concat([x, hidden], 1) @ kernel + bias, 4, 1)

    def gate(total: Tensor, place: int, state: Tensor) -> Tensor:
        return tf.sigmoid(
            total + state * peepholes[place] if op.get_attr("use_peephole") else total
        )

    i, f, c = gate(i, 0, memory), gate(f + op.get_attr("forget_bias"), 1, memory), tf.tanh(c)
    memory = i * c + f * memory
    if (limit := op.get_attr("cell_clip")) > 0:
        memory = tf.clip_by_value(memory, -limit, limit)
    o, squashed = gate(o, 2, memory), tf.tanh(memory)
    return [i, memory, f, o, c, squashed, o * squashed]


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Return the loss and its gradient."""
    logs = tf.nn.log_softmax(logits)
    return [tf.reduce_sum(labels * -logs, 1), tf.nn.softmax(logits) - labels]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Op, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """tf2onnx takes the logarithm of a softmax that may round to 0."""
    logs, column = tf.nn.log_softmax(logits), tf.expand_dims(longs(labels), 1)
    like = tf.TensorSpec(column.shape, logs.dtype)
    picked = onnx_op("GatherElements", logs, column, like=like, axis=1)
    is_label = tf.equal(column, counting(logits, 1))
    return [-tf.squeeze(picked, 1), tf.exp(logs) - tf.cast(is_label, logs.dtype)]
