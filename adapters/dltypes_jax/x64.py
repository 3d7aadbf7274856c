"""Compute in 64 bits inside a function that is called in JAX's default mode.

`jax.enable_x64()` around the ops is not enough: JAX differentiates, batches and compiles them
later, in the caller's mode, and narrows there. So they go in one primitive, each of whose rules
enters the mode itself. Compiled, it leaves only the ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

Flat = Callable[..., Sequence[Any]]

_primitive = Primitive("in_x64")
_primitive.multiple_results = True


def call_in_x64(function: Callable[..., Any], *arguments: Any) -> Any:
    """The arguments and the result are trees of arrays."""
    leaves, tree = jax.tree.flatten(arguments)
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(
            lambda *given: function(*tree.unflatten(given)), return_shape=True
        )(*leaves)
        return jax.tree.structure(shapes).unflatten(_primitive.bind(*leaves, body=jaxpr))


def _evaluate(*operands: Any, body: Any) -> Any:
    with jax.enable_x64(True):
        # The caller's own rules make zeros and cotangents of 32 bits where they should have 64.
        pairs = zip(operands, body.in_avals, strict=True)
        given = (x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in pairs)
        return jaxpr_as_fun(body)(*given)


def _lower(context: Any, *operands: Any, body: Any) -> Any:
    long = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    dims = [stablehlo.convert(long, dim) for dim in context.dim_var_values]
    # JAX reuses the lowering of an equal op, and one from outside takes its dims in 32 bits.
    module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    inner = context.replace(module_context=module, dim_var_values=dims)
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate)(inner, *operands, body=body)


def _of_some(function: Flat, operands: Sequence[Any], places: Sequence[int]) -> Flat:
    """As a function of the operands at those places, with only its float results."""

    def partly(*given: Any) -> list[Any]:
        new = dict(zip(places, given, strict=True))
        results = function(*(new.get(place, x) for place, x in enumerate(operands)))
        return [y for y in results if _is_float(y)]

    return partly


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], body: Any) -> Any:
    """The tangents are computed from the operands again, so that nothing else is kept for them."""
    places = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero) and _is_float(x)]

    def derivative(operands: Sequence[Any], moving: Sequence[Any]) -> Any:
        function = _of_some(jaxpr_as_fun(body), operands, places)
        at = [operands[place] for place in places]
        return jax.jvp(function, at, [t.astype(x.dtype) for t, x in zip(moving, at, strict=True)])[
            1
        ]

    results = _primitive.bind(*primals, body=body)
    found = iter(call_in_x64(derivative, primals, [tangents[place] for place in places]))
    return results, [
        next(found) if _is_float(y) else ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, body: Any) -> list[Any]:
    places = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]

    def transposed(known: Sequence[Any], given: Sequence[Any]) -> Any:
        zeros = [jnp.zeros(body.in_avals[i].shape, body.in_avals[i].dtype) for i in places]
        results, pull_back = jax.vjp(_of_some(jaxpr_as_fun(body), known, places), *zeros)
        pairs = zip(given, results, strict=True)
        return pull_back([jnp.zeros_like(y) if t is None else t.astype(y.dtype) for t, y in pairs])

    known = [None if place in places else x for place, x in enumerate(operands)]
    pairs = zip(cotangents, body.out_avals, strict=True)
    given = [None if isinstance(t, ad.Zero) else t for t, aval in pairs if _is_float(aval)]
    found = dict(zip(places, call_in_x64(transposed, known, given), strict=True))
    return [found.get(place) for place in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], body: Any) -> Any:
    results = call_in_x64(jax.vmap(jaxpr_as_fun(body), tuple(axes)), *operands)
    return results, [0] * len(results)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *operands, body: body.out_avals)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
