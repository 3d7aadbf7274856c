from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dltypes.casting.rules import BFLOAT16, FLOAT32, is_number, meets_subnormals
from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import SPELLINGS

DIRECT_FROM_FLOAT64: frozenset[DType] = frozenset()
# XLA's "excess precision", which is on by default.
SKIPS_ROUNDING = True

# XLA stores integers of one bit, but computes with them as if they were bools.
_NATIVE = {
    dtype: np.dtype(getattr(jnp, dtype.name))
    for dtype in SPELLINGS["jax"]
    if is_number(dtype) and dtype.bits not in (1, 6)
}
# Beyond this many elements, an index needs 64 bits.
_SMALL = 1 << 30
_ROW = 1 << 15

left, right, clip = jnp.left_shift, jnp.right_shift, jnp.clip
any_of, count, largest, truth = jnp.any, jnp.count_nonzero, jnp.max, bool
copy = jnp.copy


def has(dtype: DType) -> bool:
    return dtype in _NATIVE


def can_view(dtype: DType) -> bool:
    return (dtype.bits or 0) >= 8


def flushes(source: DType, target: DType) -> bool:
    return meets_subnormals(source, target) or (source is FLOAT32 and target is BFLOAT16)


def is_traced(x: jax.Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_readable(x: jax.Array) -> bool:
    return not is_traced(x) or x.to_concrete_value() is not None


def _concrete(x: jax.Array) -> jax.Array:
    if not is_traced(x):
        return x
    with jax.core.eval_context():  # `grad` leaves a Python or NumPy argument as it is.
        return jnp.asarray(x.to_concrete_value())


@contextmanager
def computing_on(x: jax.Array) -> Iterator[Any]:
    if is_traced(x):
        yield x
        return
    # NaNs are data here. A concrete array stays concrete even while `jit` traces the caller.
    with (
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.core.eval_context(),
    ):
        yield x


def in_device_memory(x: jax.Array) -> jax.Array:
    """An array that is offloaded to pinned host memory still names its GPU as its device."""
    kind = next(iter(x.devices())).default_memory().kind
    if x.sharding.memory_kind == kind:
        return x
    with computing_on(x):
        return jax.device_put(x, x.sharding.with_memory_kind(kind))


@cache
def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=(0, 1))  # type: ignore[no-any-return]


def cast(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.convert_element_type(x, _NATIVE[dtype])


def view(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(x, _NATIVE[dtype])


def where(condition: jax.Array, a: Any, b: Any) -> jax.Array:
    if isinstance(a, float) and math.isnan(a):
        a = np.array(a, b.dtype)  # A GPU that narrows a NaN sets all of its bits.
    return jnp.where(condition, a, b)


def detach(x: jax.Array) -> jax.Array:
    return jnp.asarray(lax.stop_gradient(x)) if is_traced(x) else x


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _with_gradient(x: jax.Array, result: Any, limit: float) -> jax.Array:
    return result


def _tangent(limit: float, primals: Any, tangents: Any) -> Any:
    (x, result), tangent = primals, tangents[0]
    if limit < math.inf:
        sizes = abs(x if x.dtype.itemsize == 8 else x.astype(np.float32))
        tangent = jnp.where((sizes > limit) & (sizes < math.inf), 0, tangent)
    return _with_gradient(x, result, limit), tangent.astype(result.dtype)


_with_gradient.defjvp(_tangent)


def with_gradient(x: jax.Array, result: Any, limit: float) -> jax.Array:
    return _with_gradient(x, result, limit) if is_traced(x) else result


def parts(x: jax.Array) -> tuple[Any, Any]:
    return x.real, x.imag


def complex_of(real: jax.Array, imaginary: Any = None) -> jax.Array:
    real = lax.convert_element_type(real, real.dtype)  # A weak type would stay weak.
    return lax.complex(real, jnp.zeros_like(real) if imaginary is None else imaginary)


def first(mask: jax.Array) -> Any:
    # By its coordinates, since a sharded array cannot always be flattened.
    shape, dtype = mask.shape, np.int32 if mask.size <= _SMALL else np.int64
    places = (
        lax.broadcasted_iota(dtype, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(mask.ndim)
    )
    return jnp.min(jnp.where(mask, sum(places), mask.size))


def pieces(x: jax.Array) -> Sequence[Any]:
    return [x]  # Fused code has no temporaries.


def join(pieces: Iterator[Any], like: jax.Array) -> jax.Array:
    return next(pieces)


def anywhere(predicate: Callable[..., Any], dtype: DType, *tensors: Any) -> bool:
    tensors = tuple(map(_concrete, tensors))
    first, *others = tensors[0].devices()
    loops = first.platform == "cpu" and not others and _ROW < tensors[0].size <= _SMALL
    return bool(_anywhere(predicate, dtype, loops, *tensors))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _anywhere(predicate: Callable[..., Any], dtype: DType, loops: bool, *tensors: Any) -> Any:
    predicate = partial(predicate, sys.modules[__name__], dtype)
    if not loops:
        return jnp.any(predicate(*tensors))

    # On a CPU, XLA stores a whole mask before it reduces it, and reduces floats fastest.
    def step(row: Any, found: Any) -> Any:
        rows = (lax.dynamic_slice_in_dim(x.reshape(-1), row * _ROW, _ROW) for x in tensors)
        return found + jnp.max(predicate(*rows).astype(np.float32))

    return lax.fori_loop(0, -(-tensors[0].size // _ROW), step, np.float32(0)) > 0


def element(x: jax.Array, index: tuple[int, ...]) -> Any:
    x = _concrete(x)
    for shard in x.addressable_shards:
        spans = [range(size)[part] for size, part in zip(x.shape, shard.index, strict=True)]
        if all(i in span for i, span in zip(index, spans, strict=True)):
            local = tuple(i - span.start for i, span in zip(index, spans, strict=True))
            return np.asarray(shard.data[local])[()]
    return np.asarray(x[index])[()]


def all_finite(x: jax.Array) -> bool:
    if x.dtype == np.float16:  # Its sum overflows too easily.
        return not anywhere(_is_special, DTYPES["float16"], x)
    return math.isfinite(jnp.sum(detach(x)))


def is_between(x: jax.Array, low: float, high: float) -> bool:
    lowest, highest = (value.item() for value in _extremes(detach(x)))
    # A backend's fast `max` may pass over a NaN.
    return low <= lowest and highest <= high and (x.dtype.kind in "iu" or all_finite(x))


@jax.jit
def _extremes(x: jax.Array) -> jax.Array:
    return jnp.min(x), jnp.max(x)


def _is_special(ops: Any, dtype: DType, x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int16) & 0x7C00 == 0x7C00
