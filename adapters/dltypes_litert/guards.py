"""Keep a NaN or an infinity where a kernel of LiteRT's, or a rewrite of its converter, loses it.

A guard takes the op as a function, and its operands. Those of common ops use only ops that XNNPACK
runs, and none has a constant that float16 weights would change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.protocols import Array
from dltypes_litert.replacements import log

Kernel = Callable[..., Any]
_MAX_XNNPACK_RANK = 6


def _bounded(x: tf.Tensor) -> tf.Tensor:
    """Finite, unless it is NaN. To fuse a relu6, the converter would copy the layer before it."""
    return tf.tanh(x)


def _with_nan_of(marks: Any, result: Any) -> Any:
    """NaN wherever the marks are not finite."""
    return result - (marks - marks)


def _elementwise(kernel: Kernel, *operands: Any) -> Any:
    first, *others = map(_bounded, operands)
    return _with_nan_of(sum(others, first), kernel(*operands))


def _reduction(kernel: Kernel, x: tf.Tensor, axes: Any) -> tf.Tensor:
    return _with_nan_of(kernel(_bounded(x), axes, op="Sum"), kernel(x, axes))


def _max_pool(kernel: Kernel, x: tf.Tensor) -> tf.Tensor:
    return _with_nan_of(kernel(_bounded(x), op="AvgPool"), kernel(x))


def _average_pool(kernel: Kernel, x: tf.Tensor) -> tf.Tensor:
    """XNNPACK gives -inf for NaN. It does so for both signs of x, and the difference is NaN."""
    return kernel(x) * 0.5 - kernel(-x) * 0.5


def _root(x: tf.Tensor) -> tf.Tensor:
    """The relu keeps a division by it from becoming an rsqrt, which is NaN at 0 and at infinity."""
    return tf.nn.relu(tf.sqrt(x))


def _overflowing(kernel: Kernel, *operands: Any) -> Any:
    """It clamps to the largest finite number. That is the only one to overflow by one rounding."""
    result = kernel(*operands)
    larger = result + result / 4096 / 4096
    return tf.where(tf.equal(larger - larger, 0), result, larger)


def _periodic(kernel: Kernel, x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's is wrong far from 0. With this many dims, LiteRT's own kernel runs."""
    lifted = tf.reshape(x, [*[1] * _MAX_XNNPACK_RANK, -1])
    return tf.reshape(kernel(lifted), tf.shape(x))


def _saturating(kernel: Kernel, x: tf.Tensor) -> tf.Tensor:
    """With AVX-512, XNNPACK's sigmoid of a huge number is NaN. It is 0 or 1 long before that."""
    return kernel(tf.minimum(tf.maximum(x, -128), 128))


def _times_zero(kernel: Kernel, x: tf.Tensor, y: Any) -> tf.Tensor:
    """The converter would fold it to 0."""
    return (x - x) + (y - y)


def _instead(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """A guard that needs only the first operand."""

    def guard(kernel: Kernel, x: tf.Tensor, *others: Any) -> tf.Tensor:
        return function(x)

    return guard


_GUARDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Exp", "Maximum", "Minimum"], _elementwise),
    **dict.fromkeys(["Max", "Min"], _reduction),
    **dict.fromkeys(["Sin", "Cos"], _periodic),
    "MaxPool": _max_pool,
    "AvgPool": _average_pool,
    "Pow": _overflowing,
    "Sigmoid": _saturating,
    "Sqrt": _instead(_root),
    "Log": _instead(log),
}
_POWERS: dict[float, Callable[..., Any]] = {
    0.5: _instead(_root),
    -0.5: _instead(lambda x: 1 / _root(x)),
}


def guard_for(op: str, constants: Sequence[Array | None]) -> Callable[..., Any] | None:
    """For an op on floats. `constants` has the values of those operands that are constants."""
    known = [x for x in constants if x is not None]
    if op == "Mul":
        return _times_zero if any(not x.any() for x in known) else None
    if op in ("Maximum", "Minimum") and any(x.ndim == 0 and not np.isnan(x) for x in known):
        return None  # It becomes a clamp, which keeps a NaN, and fuses into the layer before it.
    if op == "Pow" and (power := constants[1]) is not None and power.ndim == 0:
        return _POWERS.get(float(power), _overflowing)
    return _GUARDS.get(op)
