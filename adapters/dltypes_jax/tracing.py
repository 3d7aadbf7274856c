"""Trace a function or a Flax module with `jax.export`, from specs or from example arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import export

from dltypes.core.finding import Finding
from dltypes.core.ports import Path, Port, Ports, leaves, nest
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.errors import DLTypesError, RunError, UsageError, root_cause
from dltypes.formats.blob import Blob
from dltypes.formats.jax.export import signature_of
from dltypes.protocols import Array, Feeds, Tracing
from dltypes_jax.callables import arguments, as_model, name_inputs
from dltypes_jax.specs import flat_inputs
from dltypes_jax.tensors import spec_of
from dltypes_jax.trees import dotted, jax_leaves, split_path

_TENSORS: tuple[Any, ...] = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@dataclass(frozen=True)
class Traced:
    """`exported` takes the weights and then the inputs, all flat; `call` takes only the inputs."""

    exported: Any
    signature: Signature
    call: Callable[[Sequence[Array]], Sequence[Any]]
    weights: Mapping[str, Any] = field(default_factory=dict)
    samples: Feeds = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    # The weights that a call changes.
    written: Sequence[str] = ()


def trace(source: Any, tracing: Tracing) -> Traced:
    if tracing.dynamic_shapes is not None:
        raise UsageError("`dynamic_shapes` is for torch", "name the dims in specs, in `inputs`")
    model = as_model(source, tracing.params)
    given, rebuild = _inputs(tracing)
    names = name_inputs(model.parameters, rebuild(list(given.values())), list(given))
    arrays = {path: x for path, x in given.items() if isinstance(x, _TENSORS)}
    weights, with_weights = _split(model.params)
    # 32-bit JAX would narrow a 64-bit input. The setting is local to this thread.
    is_wide = jax.config.jax_enable_x64 or any(map(_is_wide, arrays.values()))
    output_paths: list[Path] = []

    def flat(weight_list: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        values = given | dict(zip(arrays, inputs, strict=True))
        args, kwargs = arguments(model.parameters, rebuild(list(values.values())))
        results = dict(jax_leaves(model.function(with_weights(weight_list), *args, **kwargs)))
        output_paths[:] = results
        return list(results.values())

    function: Any = jax.jit(flat)

    def call(inputs: Sequence[Array]) -> Sequence[Any]:
        with jax.enable_x64(is_wide):
            return list(function(list(weights.values()), list(inputs)))

    try:
        with jax.enable_x64(is_wide):
            exported = export.export(function)(
                [_struct(x) for x in weights.values()], [_struct(x) for x in arrays.values()]
            )
    except DLTypesError:
        raise
    except Exception as error:
        raise _cannot_trace(error) from error
    in_specs = [_spec(aval) for aval in exported.in_avals]
    signature = signature_of(
        zip([(0, *names[path]) for path in arrays], in_specs[len(weights) :], strict=True),
        zip(output_paths, map(_spec, exported.out_avals), strict=True),
        Blob.of(exported.mlir_module_serialized),
    )
    if weights:
        ports = Ports(Port((name,), spec) for name, spec in zip(weights, in_specs, strict=False))
        signature = replace(signature, parameters=ports, notes=())
    named = zip(signature.inputs, arrays.values(), strict=True)
    samples = {name: np.asarray(x) for name, x in named if _is_array(x)}
    for path in (path for path in given if path not in arrays):
        message = f"`{dotted(names[path])}` is fixed to {given[path]!r}"
        model.findings.append(Finding("fixed-argument", message, "to vary it, pass an array"))
    return Traced(exported, signature, call, weights, samples, model.findings, tuple(model.written))


def _inputs(tracing: Tracing) -> tuple[dict[Path, Any], Callable[[list[Any]], Any]]:
    """The leaves in the caller's order, and how to nest others as a dict or a list like them."""
    if declared := tracing.declared:
        limited = replace(declared, constraints=(*declared.constraints, *tracing.require))
        ports, structs = declared.inputs.entries, flat_inputs(limited, "jax-x64")
        paths = [split_path(port.path) for port in ports]
        if all(port.named for port in ports):
            tree: Any = nest(zip(paths, structs, strict=True))
        else:
            tree = list(nest(zip(paths, structs, strict=True)).values())
    elif tracing.examples is not None:
        tree = tracing.examples
        is_call = isinstance(tree, Mapping) or type(tree) in (list, tuple)
        tree = dict(tree) if isinstance(tree, Mapping) else list(tree) if is_call else [tree]
    elif tracing.batch is not None:
        tree = nest((split_path((name,)), array) for name, array in tracing.batch.items())
    else:
        raise UsageError(
            "a function has to be traced, and nothing says what it takes",
            'pass inputs={"x": "float32[batch, 4]"}, or example arrays',
        )
    found, structure = dict(jax_leaves(tree)), jax.tree.structure(tree)
    # JAX sorts the keys of a dict, and the model's inputs follow the caller.
    ranks = {path: rank for rank, (path, _) in enumerate(leaves(tree))}
    paths = sorted(found, key=ranks.__getitem__) if ranks.keys() >= found.keys() else list(found)

    def rebuild(values: list[Any]) -> Any:
        by_path = dict(zip(paths, values, strict=True))
        nested = structure.unflatten([by_path[path] for path in found])
        return {key: nested[key] for key in tree} if isinstance(tree, dict) else nested

    return {path: found[path] for path in paths}, rebuild


def _split(params: Any) -> tuple[dict[str, Any], Callable[[Sequence[Any]], Any]]:
    """The arrays by name, and how to put others in their places. Any other leaf stays as it is."""
    found, structure = list(jax_leaves(params)), jax.tree.structure(params)
    places = [index for index, (_, x) in enumerate(found) if _is_array(x)]
    weights: dict[str, Any] = {}
    for path, x in (found[index] for index in places):
        name = dotted(path).removesuffix(".value") or "params"
        while name in weights:
            name += "_"
        # As the function sees it when it is called from here.
        weights[name] = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)

    def with_weights(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return structure.unflatten([new.get(index, x) for index, (_, x) in enumerate(found)])

    return weights, with_weights


def _cannot_trace(error: Exception) -> RunError:
    cause = root_cause(error)
    hint = "make it exportable with jax.export.export, or fix the dims that it cannot vary"
    if "inconclusive" in str(error).lower() or "Cannot divide evenly" in cause:
        hint = 'state what it needs of the dims, as in require=["seq <= 512", "h % 4 == 0"]'
    elif "host_callbacks" in cause or "effects" in cause:
        hint = "ONNX cannot call Python: remove the callback or print"
    return RunError(f"jax.export cannot trace the function: {cause}", hint)


def _is_array(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return is_array and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_wide(x: Any) -> bool:
    return str(x.dtype) in ("int64", "uint64", "float64", "complex128")


def _struct(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _spec(aval: Any) -> TensorSpec:
    found = spec_of(aval)
    assert found is not None
    return found
