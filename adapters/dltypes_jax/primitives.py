"""The primitives of the ONNX lowering, in JAX."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import from_array_dtype
from dltypes.lowering.primitives import Branch, Flat, Size, Step, Unsupported
from dltypes.lowering.program import Program
from dltypes.protocols import Array

# By default, a GPU rounds float32 operands to TF32.
# It moved in JAX 0.10.
_Undecided: type[Exception] = getattr(jax.errors, "InconclusiveDimensionOperation", None) or (
    jax.core.InconclusiveDimensionOperation
)
_PRECISION = lax.Precision.HIGHEST
_UNARY = {"erf": lax.erf, "sigmoid": jax.nn.sigmoid}
_SCATTERS = {"none": "set", "mul": "multiply"}


def _held(dtype: DType) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype.to("jax"))


def _with_dims(x: jax.Array, dims: Sequence[Size]) -> jax.Array:
    """Restate symbolic dims by other expressions. Where their values are equal, XLA drops it."""
    if tuple(dims) == x.shape:
        return x
    widths = [(0, new - old, 0) for new, old in zip(dims, x.shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _pool(name: str, x: jax.Array, *window: Sequence[int]) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    start, combine = (-jnp.inf, lax.max) if name == "max" else (0.0, lax.add)
    kernel, strides, dilations = ((1, *each, 1) for each in window)
    result = lax.reduce_window(x, start, combine, kernel, strides, "VALID", None, dilations)
    if kernel != strides or set(dilations) != {1}:
        return result
    # JAX does not see that its `(n - 2) // 2 + 1` is the `n // 2` that a graph computes.
    return _with_dims(result, [n // stride for n, stride in zip(x.shape, strides, strict=True)])


def _divide_exactly(a: Any, b: Any) -> Any:
    """XLA multiplies by the reciprocal of a divisor that it sees broadcast, which moves ties."""
    return a / lax.optimization_barrier(jnp.broadcast_to(b, a.shape))


def _whole_power(base: Any, exponent: Any) -> Any:
    """`jnp.power` reads only six bits of the exponent."""
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def step(_: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    return lax.fori_loop(0, 8 * base.itemsize, step, (jnp.ones_like(base), base, exponent))[0]


def _poisoned(is_sound: Any, x: jax.Array) -> jax.Array:
    """Unless it is sound, as far from an answer as its dtype allows, also once it is narrowed."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(is_sound, x, np.array(np.nan, x.dtype))
    if x.dtype == bool:
        return x & is_sound
    is_signed = x.dtype.kind == "i"
    fill = max(np.iinfo(x.dtype).min, -(2**31)) if is_signed else np.iinfo(x.dtype).max
    return jnp.where(is_sound, x, np.array(fill, x.dtype))


class JaxPrimitives:
    is_channels_last = convolves_volumes = multiplies_integers = True

    def __init__(self, key: Any = None) -> None:
        self._key, self._draws = key, 0
        # For a dim that had to be stated as `max(n, 0)`, that `n`.
        self._plain: dict[Size, Size] = {}
        # Whether all that traced code has required so far holds, and whether it required any.
        self._is_sound: Any = True
        self._has_checks = False
        self.fused: dict[str, Callable[..., Any]] = {
            "require": self._require,
            "relu": jax.nn.relu,
            "divide_exactly": _divide_exactly,
            "pad_or_cut": self._pad_or_cut,
            "max_pool": partial(_pool, "max"),
            "sum_pool": partial(_pool, "sum"),
        }

    def run(self, program: Program, *arguments: Any) -> tuple[Any, ...]:
        """Compiled code cannot raise an error, so where ONNX would, every output is poisoned."""
        results = program.run(self, *arguments)
        if not self._has_checks:
            return results
        return tuple(jax.tree.map(partial(_poisoned, self._is_sound), results))

    def _require(self, x: jax.Array, holds: Any, fault: str) -> jax.Array:
        if self.is_traced(is_sound := jnp.all(holds)):
            self._has_checks = True
            self._note(is_sound)
        elif not is_sound:
            raise Unsupported(fault)
        return x

    def _note(self, is_sound: Any) -> None:
        if self._has_checks:
            self._is_sound = is_sound & self._is_sound

    def _nested(self, is_sound: Any, compute: Callable[[], Any]) -> tuple[Any, Any]:
        """What a branch or a loop's body requires has to leave it as a result."""
        outer, self._is_sound = self._is_sound, is_sound
        try:
            return compute(), self._is_sound
        finally:
            self._is_sound = outer

    def is_at_least(self, a: Size, b: Size) -> bool:
        try:
            return bool(a >= b)
        except _Undecided:
            return False

    def smaller(self, a: Size, b: Size) -> Size:
        return jax.core.min_dim(a, b)

    def larger(self, a: Size, b: Size) -> Size:
        return jax.core.max_dim(a, b)

    def constant(self, array: Array, dtype: DType) -> Any:
        return jnp.asarray(array, _held(dtype))

    def from_size(self, size: Size, dtype: DType) -> Any:
        return jnp.asarray(size).astype(_held(dtype))

    def is_traced(self, x: jax.Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def read(self, x: jax.Array) -> Array | None:
        return None if self.is_traced(x) else np.asarray(x)

    def sizes_in(self, x: jax.Array) -> list[Size] | None:
        return None

    def shape(self, x: jax.Array) -> tuple[Size, ...]:
        return tuple(x.shape)

    def dtype(self, x: jax.Array) -> DType:
        return from_array_dtype(x.dtype)

    def refine(self, x: jax.Array, dims: Sequence[int | None]) -> None:
        """JAX loses no size."""

    def unary(self, x: jax.Array, name: str) -> jax.Array:
        return (_UNARY.get(name) or getattr(jnp, name))(x)

    def _restated(self, x: Any, shape: Sequence[Size], skipped: Collection[int] = ()) -> Any:
        """JAX matches dims by their form, so one that only a limit makes equal takes the other's.

        The shapes are aligned at their ends, from which `skipped` counts too.
        """
        dims = list(x.shape)
        for axis in range(-min(len(dims), len(shape)), 0):
            own, other = dims[axis], shape[axis]
            if axis in skipped or own == other or 1 in (own, other):
                continue
            if self.is_at_least(own, other) and self.is_at_least(other, own):
                dims[axis] = other
            elif any(map(jax.export.is_symbolic_dim, (own, other))):
                cause = f"JAX cannot prove that the dims `{own}` and `{other}` are equal"
                raise Unsupported(f"{cause}; state that with --require, or fix them with --input")
        return _with_dims(x, dims)

    def binary(self, a: Any, b: Any, name: str) -> Any:
        b = self._restated(b, a.shape)
        if name == "pow" and jnp.issubdtype(a.dtype, jnp.integer):
            return _whole_power(a, b)
        return getattr(jnp, name)(a, b)

    def where(self, condition: jax.Array, a: Any, b: Any) -> jax.Array:
        b = self._restated(b, a.shape)
        return jnp.where(self._restated(condition, jnp.broadcast_shapes(a.shape, b.shape)), a, b)

    def cast(self, x: jax.Array, dtype: DType) -> jax.Array:
        return x.astype(_held(dtype))

    def view(self, x: jax.Array, dtype: DType) -> jax.Array:
        return lax.bitcast_convert_type(x, _held(dtype))

    def reshape(self, x: jax.Array, shape: Sequence[Size]) -> jax.Array:
        try:
            return jnp.reshape(x, shape)
        except _Undecided:
            wanted = self._of_equal_size(x.shape, shape)
            if wanted is None:
                cause = f"JAX cannot prove that {x.shape} has as many elements as {tuple(shape)}"
                raise Unsupported(cause) from None
        # JAX cannot tell that `(h - 2) * (w - 2)` is not negative, but can for a remainder.
        largest = int(np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max)
        before, after = ([n % largest for n in dims] for dims in (x.shape, wanted))
        flat = _with_dims(_with_dims(x, before).reshape(-1), [math.prod(after)])
        dims = [self.larger(n, 0) for n in wanted]
        self._plain |= dict(zip(dims, wanted, strict=True))
        return _with_dims(flat.reshape(after), dims)

    def _of_equal_size(self, own: Sequence[Size], shape: Sequence[Size]) -> list[Size] | None:
        """`shape` without its -1, if it certainly has as many elements as `own`."""
        is_open = [isinstance(n, int) and n == -1 for n in shape]
        for forms in ({}, self._plain):
            held: list[Size] = [forms.get(n, n) for n in own]
            dims: list[Size] = [forms.get(n, n) for n in shape]
            if any(is_open):
                rest = math.prod(held) // -math.prod(dims)
                dims = [rest if flag else n for flag, n in zip(is_open, dims, strict=True)]
            if math.prod(dims) == math.prod(held):
                return dims
        return None

    def broadcast(self, x: jax.Array, shape: Sequence[Size]) -> jax.Array:
        try:
            return jnp.broadcast_to(self._restated(x, shape), shape)
        except _Undecided:
            cause = "JAX cannot prove that a size which it computes is not negative"
            raise Unsupported(f"{cause}; fix the dims that it comes from with --input") from None

    def transpose(self, x: jax.Array, order: Sequence[int]) -> jax.Array:
        return jnp.transpose(x, order)

    def concat(self, *parts: Any, axis: int) -> Any:
        first = parts[0]
        return jnp.concatenate(
            [self._restated(x, first.shape, [axis - x.ndim]) for x in parts], axis
        )

    def slice(self, x: jax.Array, axis: int, start: Size, stop: Size, step: int) -> jax.Array:
        bounds = ((start, 0), (stop, start), (x.shape[axis], stop))
        if all(self.is_at_least(*pair) for pair in bounds):
            return lax.slice_in_dim(x, start, stop, step, axis)
        # JAX refuses a slice that it cannot prove to be inside.
        places = jnp.arange(self.larger((stop - start + step - 1) // step, 0)) * step + start
        return self.take(x, places, axis)

    def flip(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.rev(x, [axis])

    def pad(self, x: jax.Array, widths: Sequence[tuple[Size, Size]], value: float) -> jax.Array:
        return lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in widths])

    def _pad_or_cut(
        self, x: jax.Array, widths: Sequence[tuple[Size, Size]], value: float
    ) -> jax.Array:
        """In one op, so that each new dim is a plain sum, whatever the signs of the widths."""
        dims = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
        return self.pad(x, widths, value) if all(self.is_at_least(n, 0) for n in dims) else None

    def take(self, x: jax.Array, indices: Any, axis: int) -> jax.Array:
        size = x.shape[axis]
        if jax.export.is_symbolic_dim(size) and not self.is_at_least(size, 1):
            # JAX gathers only from an axis that it knows not to be empty.
            x = _with_dims(x, [*x.shape[:axis], self.larger(size, 1), *x.shape[axis + 1 :]])
        return jnp.take(x, indices, axis)

    def scatter(self, x: jax.Array, rows: Any, updates: jax.Array, how: str) -> jax.Array:
        return getattr(x.at[rows], _SCATTERS.get(how, how))(updates)

    def arange(self, count: Size) -> Any:
        return lax.iota(jax.dtypes.canonicalize_dtype(np.int64), count)

    def nonzero(self, x: jax.Array) -> jax.Array:
        return jnp.flatnonzero(x)

    def reduce(self, x: jax.Array, name: str, axes: Sequence[int]) -> jax.Array:
        return getattr(jnp, name)(x, tuple(axes), keepdims=True).astype(x.dtype)

    def argmax(self, x: jax.Array, axis: int) -> jax.Array:
        return jnp.argmax(x, axis)

    def accumulate(self, x: jax.Array, name: str, axis: int) -> jax.Array:
        return getattr(lax, f"cum{name}")(x, axis)

    def top_indices(self, x: jax.Array, count: Size) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating):  # XLA ranks zeros and NaNs by their signs.
            x = jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), np.nan, x))
        return lax.top_k(x, count)[1].astype(jax.dtypes.canonicalize_dtype(np.int64))

    def matmul(self, a: Any, b: Any) -> Any:
        b = self._restated(b, (*a.shape[:-2], a.shape[-1], 1))
        return jnp.matmul(a, b, precision=_PRECISION)

    def einsum(self, *operands: Any, equation: str) -> Any:
        return jnp.einsum(equation, *operands, precision=_PRECISION)

    def conv(
        self,
        x: jax.Array,
        weights: jax.Array,
        *bias: Any,
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
        groups: int,
    ) -> jax.Array:
        widths, axes = [(pad, pad) for pad in pads], "DHW"[-len(pads) :]
        names = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        result = lax.conv_general_dilated(
            x, weights, strides, widths, None, dilations, names, groups, precision=_PRECISION
        )
        return result + bias[0] if bias else result

    def random(self, name: str, shape: Sequence[Size], dtype: DType) -> Any:
        self._draws += 1
        key = jax.random.fold_in(jax.random.key(0) if self._key is None else self._key, self._draws)
        return getattr(jax.random, name)(key, tuple(shape), _held(dtype))

    def cond(self, condition: jax.Array, branches: Sequence[Branch], captured: Flat) -> Flat:
        traced = (partial(self._nested, True, partial(branch, captured)) for branch in branches)
        results, is_sound = lax.cond(condition, *traced)
        self._note(is_sound)
        return list(results)

    def scan(self, body: Step, state: Flat, sequences: Flat, captured: Flat) -> tuple[Flat, Flat]:
        def step(held: tuple[Flat, Any], items: Flat) -> tuple[tuple[Flat, Any], Flat]:
            (new, rows), is_sound = self._nested(held[1], partial(body, held[0], items, captured))
            return (new, is_sound), rows

        (last, is_sound), stacked = lax.scan(step, (state, True), sequences)
        self._note(is_sound)
        return last, stacked

    def loop(self, body: Callable[[Flat, Flat], Flat], state: Flat, captured: Flat) -> Flat:
        last, is_sound = lax.while_loop(
            lambda held: held[0][0] & held[1],
            lambda held: self._nested(held[1], partial(body, held[0], captured)),
            (state, True),
        )
        self._note(is_sound)
        return list(last)
