"""The real results of Fourier transforms. ONNX has no complex arithmetic, so parts stay apart."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from dltypes.protocols import Array
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, fixed, rule


@rule("ComplexAbs", "Real", "Imag")
def real_result(op: Op, z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    if op.type != "ComplexAbs":
        return real if op.type == "Real" else imaginary
    # Scaled, so that the squares neither overflow nor vanish.
    scale = tf.maximum(tf.abs(real), tf.abs(imaginary))
    size = scale * tf.sqrt(tf.square(real / scale) + tf.square(imaginary / scale))
    return tf.where((scale > 0) & (scale < math.inf), size, scale)


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    op, dtype = z.op, z.dtype.real_dtype
    x = op.inputs[0] if op.inputs else z
    if op.type == "Cast" and not x.dtype.is_complex:
        return tf.cast(x, dtype), tf.zeros_like(x, dtype)
    if op.type == "FFT":
        return _transformed(*_parts(x), x.shape[-1])
    if op.type not in ("RFFT", "RFFT2D"):
        raise Unsupported(f"its operand comes from `{op.type}`, not from a transform of reals")
    *height, length = fixed(op.inputs[1], "length").tolist()
    x = x[..., : height[0], :length] if height else x[..., :length]
    parts = [_times(x, each) for each in _matrices(length, length // 2 + 1)]
    if height:
        real, imaginary = map(tf.linalg.matrix_transpose, parts)
        turned = _transformed(real, imaginary, height[0])
        parts = [*map(tf.linalg.matrix_transpose, turned)]
    return parts[0], parts[1]


def _matrices(length: int, count: int) -> list[Array]:
    """Return the real and imaginary factors for the first `count` frequencies."""
    turns = np.outer(np.arange(length), np.arange(count)) % length / length
    # Rounded, so that a factor of 0 is exactly that.
    return [np.round(wave(-2 * np.pi * turns), 15) for wave in (np.cos, np.sin)]


def _times(x: Tensor, matrix: Array) -> Tensor:
    """The mean goes apart, since its rounding would drown the frequencies that it has none of."""
    if x.shape.rank == 1:
        return _times(x[None], matrix)[0]
    mean, sums = tf.reduce_mean(x, -1, keepdims=True), np.round(matrix.sum(0), 6)
    return (x - mean) @ tf.constant(matrix, x.dtype) + mean * tf.constant(sums, x.dtype)


def _transformed(real: Tensor, imaginary: Tensor, length: int | None) -> tuple[Tensor, Tensor]:
    if length is None:
        raise Unsupported("the length of its transform is not fixed")
    cos, sin = _matrices(length, length)
    return _times(real, cos) - _times(imaginary, sin), _times(real, sin) + _times(imaginary, cos)
