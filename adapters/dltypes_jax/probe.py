from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dltypes.core.device import parse_device
from dltypes.core.dtype import DType
from dltypes.promotion.array_api import array_api_op
from dltypes.promotion.ops import OPS
from dltypes.protocols import Array
from dltypes_jax.exchange import native

_executed: set[object] = set()


def enter(mode: str, device: str) -> None:
    jax.config.update("jax_enable_x64", mode == "jax-x64")
    jax.config.update("jax_numpy_dtype_promotion", "strict" if mode == "jax-strict" else "standard")
    jax.config.update("jax_traceback_filtering", "off")  # It takes longer than the op.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_default_device", native(parse_device(device)))


def tensor(array: Array, weak: bool) -> Any:
    return jnp.full(array.shape, array.flat[0].item()) if weak else jnp.asarray(array)


@cache
def function(op: str) -> Callable[..., Any]:
    return array_api_op(jnp, op)


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    """Compiling each call would take a quarter of an hour. So the op is traced, and each
    primitive in it is run the first time that it has those types."""
    if OPS[op] in ("reduction", "index"):  # Some have results whose shape depends on values.
        result = function(op)(*operands).block_until_ready()
        return result, result.weak_type
    traced = jax.make_jaxpr(lambda: function(op)(*operands))()
    _execute(traced.jaxpr)
    return traced.out_avals[0].dtype, traced.out_avals[0].weak_type


def _execute(jaxpr: Any) -> None:
    for equation in jaxpr.eqns:
        parameters = jax.tree.leaves(list(equation.params.values()))
        if inner := [getattr(each, "jaxpr", each) for each in parameters if hasattr(each, "eqns")]:
            for part in inner:
                _execute(part)
            continue
        key = equation.primitive, *(v.aval.dtype for v in (*equation.invars, *equation.outvars))
        if key not in _executed:
            ones = [np.ones(v.aval.shape, v.aval.dtype) for v in equation.invars]
            jax.block_until_ready(equation.primitive.bind(*ones, **equation.params))
            _executed.add(key)
