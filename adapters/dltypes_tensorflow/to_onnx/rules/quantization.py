"""Round to a grid as TensorFlow does. QuantizeLinear breaks ties otherwise, and loses a NaN."""

from __future__ import annotations

import tensorflow as tf

from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule, setting
from dltypes_tensorflow.to_onnx.tensors import along, number, rank_of


@rule("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(op: Op, x: Tensor, *limits: Tensor) -> Tensor:
    """The range is moved so that 0 lies on the grid."""
    low, high = limits or [number(op.get_attr(key), x) for key in ("min", "max")]
    first, last = float(op.get_attr("narrow_range")), 2.0 ** op.get_attr("num_bits") - 1
    step, inverse = (high - low) / (last - first), (last - first) / (high - low)
    zero = tf.floor(tf.clip_by_value(first - low / step, first, last) + 0.5)
    start, end = (first - zero) * step, (last - zero) * step
    steps = (tf.clip_by_value(x, start, end) - start) * inverse - tf.floor(0.5 - start * inverse)
    result = tf.floor(steps + 0.5) * step
    return tf.where(tf.equal(low, 0) & tf.equal(high, 0), 0.0, result) if limits else result


@rule("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantize_and_back(op: Op, x: Tensor, low: Tensor, high: Tensor, *width: Tensor) -> Tensor:
    """The grid is symmetric about 0, with the finest step that reaches both limits."""
    bits = int(fixed(width[0], "number of bits")) if width else op.get_attr("num_bits")
    first, last = 0.0, 2.0**bits - 1
    if op.get_attr("signed_input"):
        first, last = op.get_attr("narrow_range") - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1
    axis, is_given = op.get_attr("axis"), op.get_attr("range_given")
    if not is_given:
        axes = [other for other in range(rank_of(x)) if other != axis]
        low, high = tf.reduce_min(x, axes), tf.reduce_max(x, axes)
    if axis != -1:
        low, high = (along(limit, axis, rank_of(x)) for limit in (low, high))
    by_low, by_high = (
        tf.where(end * limit > 0, end / limit, number(x.dtype.max, x))
        for end, limit in ((first, low), (last, high))
    )
    step = tf.where(by_low < by_high, low / first, high / last)
    if is_given:
        start = tf.where(by_low < by_high, low, first * step)
        x = tf.clip_by_value(x, start, tf.where(by_low < by_high, last * step, high))
    steps = x * tf.minimum(by_low, by_high)
    is_up = setting(op, "round_mode") == b"HALF_UP"
    return (tf.floor(steps + 0.5) if is_up else tf.round(steps)) * step
