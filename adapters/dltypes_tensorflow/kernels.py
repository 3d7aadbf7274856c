from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor, is_auto_dtype_conversion_enabled
from tensorflow.python.framework.weak_tensor import WeakTensor

from dltypes.casting.rules import meets_subnormals, named
from dltypes.core.dtype import DType
from dltypes.errors import ExchangeError
from dltypes_tensorflow.dtypes import to_native

DIRECT_FROM_FLOAT64: frozenset[DType] = frozenset()
# Grappler, and XLA under `jit_compile`, may merge a cast with the next one.
SKIPS_ROUNDING = True

_NATIVE = {
    dtype: to_native(dtype)
    for dtype in named(
        """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
        complex64 complex128 float8_e4m3fn float8_e5m2"""
    )
}
# Elements. Each operation costs tens of microseconds, whatever its size.
_CPU_PIECE, _GPU_PIECE = 1 << 19, 1 << 24

left, right = tf.bitwise.left_shift, tf.bitwise.right_shift
any_of, count, largest, truth = tf.reduce_any, tf.math.count_nonzero, tf.reduce_max, bool


def has(dtype: DType) -> bool:
    return dtype in _NATIVE


def can_view(dtype: DType) -> bool:
    return dtype.kind == "integer" or (dtype.bits or 0) > 8


def flushes(source: DType, target: DType) -> bool:
    return meets_subnormals(source, target)


def is_readable(x: tf.Tensor) -> bool:
    if type(x) is EagerTensor:
        return True
    if isinstance(x, WeakTensor):
        return is_readable(x.tensor)
    return isinstance(x, tf.Variable) and tf.executing_eagerly()


@contextmanager
def computing_on(x: tf.Tensor) -> Iterator[Any]:
    try:
        if not is_readable(x):
            yield tf.convert_to_tensor(x)
            return
        # An eager tensor stays eager while a function is traced, and TensorFlow would otherwise
        # run each operation on its favourite device.
        with nullcontext() if tf.executing_eagerly() else tf.init_scope(), tf.device(_place(x)):
            yield tf.convert_to_tensor(x)
    except OverflowError as error:
        if not is_auto_dtype_conversion_enabled():
            raise
        raise ExchangeError(
            "this needs 64-bit constants, which TensorFlow's `dtype_conversion_mode` refuses",
            'leave that at "legacy", or convert the tensor to NumPy first',
        ) from error


def _place(x: tf.Tensor) -> Any:
    """A GPU's op may leave its result in host memory, and that is then a CPU tensor."""
    return x.backing_device if type(x) is EagerTensor and "GPU" in x.device else x.device


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def cast(x: tf.Tensor, dtype: DType) -> tf.Tensor:
    native = _NATIVE[dtype]
    # Its float8 types are cast only to and from floats.
    if not x.dtype.is_floating and native.is_floating and native.size == 1:
        x = tf.cast(x, tf.float32)
    return tf.cast(x, native)


def view(x: tf.Tensor, dtype: DType) -> tf.Tensor:
    return tf.bitcast(x, _NATIVE[dtype])


def detach(x: tf.Tensor) -> tf.Tensor:
    """What is computed from it is made of integers, which carry no gradient."""
    return x


def copy(x: tf.Tensor) -> tf.Tensor:
    result = tf.raw_ops.DeepCopy(x=tf.stop_gradient(x))
    return (
        with_gradient(x, result, math.inf) if x.dtype.is_floating or x.dtype.is_complex else result
    )


def with_gradient(x: tf.Tensor, result: Any, limit: float) -> tf.Tensor:
    def attached(x: tf.Tensor, result: Any) -> tf.Tensor:
        def gradient(upstream: Any) -> Any:
            upstream = tf.cast(upstream, x.dtype)
            if limit < math.inf:
                sizes = abs(x if x.dtype.size == 8 else tf.cast(x, tf.float32))
                upstream = upstream * tf.cast((sizes <= limit) | (sizes == math.inf), x.dtype)
            return upstream, None

        return result, gradient

    return tf.custom_gradient(attached)(x, result)


def where(condition: tf.Tensor, a: Any, b: Any) -> tf.Tensor:
    dtype = (a if tf.is_tensor(a) else b).dtype
    a, b = (value if tf.is_tensor(value) else tf.constant(value, dtype) for value in (a, b))
    return tf.where(condition, a, b)


def clip(x: tf.Tensor, low: int, high: int) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, low), high)


def parts(x: tf.Tensor) -> tuple[Any, Any]:
    return tf.math.real(x), tf.math.imag(x)


def complex_of(real: tf.Tensor, imaginary: Any = None) -> tf.Tensor:
    return tf.complex(real, tf.zeros_like(real) if imaginary is None else imaginary)


def first(mask: tf.Tensor) -> Any:
    places = tf.range(tf.size(mask, tf.int64))
    return tf.reduce_min(tf.where(tf.reshape(mask, [-1]), places, tf.int64.max))


def pieces(x: tf.Tensor) -> Iterator[Any]:
    flat, size = tf.reshape(x, [-1]), _CPU_PIECE if "CPU" in x.device else _GPU_PIECE
    if flat.shape[0] <= size:
        return iter([flat])
    return (flat[start : start + size] for start in range(0, flat.shape[0], size))


def join(pieces: Iterator[Any], like: tf.Tensor) -> tf.Tensor:
    head, *rest = pieces
    return tf.reshape(tf.concat([head, *rest], 0) if rest else head, like.shape)


def anywhere(predicate: Callable[..., Any], dtype: DType, *tensors: Any) -> bool:
    groups = zip(*map(pieces, tensors), strict=True)
    return any(any_of(predicate(sys.modules[__name__], dtype, *group)) for group in groups)


def element(x: tf.Tensor, index: tuple[int, ...]) -> Any:
    if x.dtype.is_floating and x.dtype.size == 1:
        x = tf.cast(x, tf.float32)
    return tf.gather_nd(x, [index])[0].numpy() if index else x.numpy()


def all_finite(x: tf.Tensor) -> bool:
    if x.dtype == tf.float16:  # Its sum overflows too easily.
        return is_between(x, x.dtype.min, x.dtype.max)
    return math.isfinite(tf.reduce_sum(x).numpy())


def is_between(x: tf.Tensor, low: float, high: float) -> bool:
    if not x.dtype.is_floating:
        return bool(low <= int(tf.reduce_min(x)) and int(tf.reduce_max(x)) <= high)
    # As integers, sizes keep their order with NaN on top. A reduction of floats may miss a NaN.
    bits = 8 * x.dtype.size
    signed, unsigned = (
        int(tf.reduce_max(tf.bitcast(x, f"{kind}{bits}"))) for kind in ("int", "uint")
    )
    codes = np.array([max(signed, 0), max(unsigned - (1 << bits - 1), 0)], f"int{bits}")
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        highest, lowest = codes.view(x.dtype.as_numpy_dtype).astype(np.float64).tolist()
    return bool(low <= -lowest and highest <= high)
