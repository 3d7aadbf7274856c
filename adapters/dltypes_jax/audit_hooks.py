"""Reports `jax.numpy`'s ops to the audit. With `jit` off, they run in Python and on values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.numpy.array_methods import _IndexUpdateRef

from dltypes.core.dtype_names import from_array_dtype
from dltypes.promotion.calls import arguments, array_api_call, code_of, noting_defaults
from dltypes.promotion.ops import OPS
from dltypes.protocols import Array
from dltypes.protocols.audit import Call, Hook, Observer
from dltypes_jax import defaults, updates

PACKAGES = ("jax", "jaxlib", "flax", "optax", "haiku", "equinox", "chex")
PLUMBING = tuple(
    f"jax._src.{name}"
    for name in "core pjit traceback_util numpy.array_methods numpy.ufunc_api".split()
)

_SYNONYMS = {
    "concatenate": "concat",
    "stack": "concat",
    "hstack": "concat",
    "vstack": "concat",
    "dot": "matmul",
    "tensordot": "matmul",
    "outer": "matmul",
    "einsum": "matmul",
    "cumsum": "cumulative_sum",
    "array": "asarray",
    "empty": "zeros",
    "astype": "cast",
    "true_divide": "divide",
    "mod": "remainder",
    "power": "pow",
    "absolute": "abs",
    "invert": "bitwise_invert",
    "bitwise_not": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}
_OPS = {op: op for op, family in OPS.items() if family != "layer"} | _SYNONYMS
_JITTED = type(jax.jit(abs))


def as_received(fn: Any, arguments: Any) -> Any:
    """`jit` would have made JAX arrays of NumPy's, and of numbers that are not static."""
    if not isinstance(fn, _JITTED):
        return arguments
    (args, kwargs), info = arguments, fn._jit_info
    static = {place + len(args) if place < 0 else place for place in info.static_argnums}
    return (
        tuple(x if place in static else _arrays(x) for place, x in enumerate(args)),
        {name: x if name in info.static_argnames else _arrays(x) for name, x in kwargs.items()},
    )


def _arrays(tree: Any) -> Any:
    kinds = np.ndarray | np.generic | int | float | complex
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree)


def values(x: Any, result: Any) -> Array | None:
    array, traces = _unmapped(x)
    if array is None:
        return None
    # Under `vmap`, every operand gets an axis for each of the result's, so that they broadcast.
    wanted = _unmapped(result)[1]
    if not set(traces) <= set(wanted):
        return None
    absent = [place for place, trace in enumerate(wanted) if trace not in traces]
    padding = range(len(wanted), len(wanted) + result.ndim - x.ndim) if wanted else ()
    return np.expand_dims(array, (*absent, *padding))


def _unmapped(x: Any) -> tuple[Array | None, list[int]]:
    """With an axis in front for each `vmap` that maps it, the outermost first."""
    if not isinstance(x, jax.core.Tracer):
        return np.asarray(x), []
    if not hasattr(x, "batch_dim"):
        return _unmapped(x.primal) if hasattr(x, "primal") else (None, [])
    array, traces = _unmapped(x.val)
    if array is None or x.batch_dim is None:
        return array, traces
    return np.moveaxis(array, len(traces) + x.batch_dim, len(traces)), [*traces, id(x._trace)]


@contextmanager
def reporting_to(observer: Observer) -> Iterator[Mapping[CodeType, Hook]]:
    functions = {name: getattr(jnp, name) for name in _OPS}
    hooks: dict[CodeType, Hook] = {
        code_of(function): partial(_function, _OPS[name])
        for name, function in functions.items()
        if not isinstance(function, jnp.ufunc)
    }
    hooks[code_of(jnp.ufunc.__call__)] = _ufunc
    hooks[code_of(jax.lax.convert_element_type)] = partial(_function, "cast")
    hooks[code_of(jax.lax.neg)] = partial(_function, "negative")
    hooks[code_of(jnp.full_like)] = _filling
    for name in updates.METHODS:
        method = getattr(_IndexUpdateRef, name)
        hooks[code_of(method)] = lambda frame: updates.update(observer, _mode(), frame)
    for constant in code_of(jax.value_and_grad).co_consts:
        if isinstance(constant, CodeType) and constant.co_name == "value_and_grad_f":
            hooks[constant] = partial(_gradient, observer)
    with jax.disable_jit():
        yield noting_defaults(hooks, observer, "jax", defaults.readers())


def _mode() -> str:
    is_strict = str(jax.config.jax_numpy_dtype_promotion).lower().endswith("strict")
    return "jax-x64" if jax.config.jax_enable_x64 else "jax-strict" if is_strict else "jax"


def _function(op: str, frame: FrameType) -> Call:
    given = arguments(frame)
    call = array_api_call(_mode(), op, given, frame.f_locals)
    if call.op != "matmul":
        return call
    return Call(call.mode, op, [x for x in given if isinstance(x, jax.Array | np.ndarray)], None)


def _ufunc(frame: FrameType) -> Call | None:
    ufunc, *given = arguments(frame)
    op = _OPS.get(ufunc.__name__)
    return None if op is None else array_api_call(_mode(), op, given, {})


def _filling(frame: FrameType) -> Call:
    return Call(_mode(), "cast", arguments(frame)[1:2])


def _gradient(observer: Observer, frame: FrameType) -> Callable[[Any], None]:
    """Through JAX's own pullback, so that the user's function does not run again."""

    def gradients(scale: float) -> list[Array]:
        pullback, loss = frame.f_locals["vjp_py"], frame.f_locals["ans"]
        found = jax.tree.leaves(pullback(jnp.full_like(loss, scale)))
        arrays = (_unmapped(x)[0] for x in found if x.dtype != jax.dtypes.float0)
        return [array for array in arrays if array is not None]

    def finish(result: Any) -> None:
        if result is not None:
            loss = result[0][0] if frame.f_locals["has_aux"] else result[0]
            observer.backward(gradients, from_array_dtype(jnp.result_type(loss)), frame)

    return finish
