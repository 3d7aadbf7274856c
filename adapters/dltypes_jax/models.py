"""The signatures of a `jax.export.Exported`, and of a jitted function given its inputs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from jax import export

from dltypes.core.ports import Path
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.errors import RunError, UsageError, failing_as
from dltypes.formats.blob import Blob
from dltypes.formats.jax.export import signature_of
from dltypes.protocols import Tracing
from dltypes_jax.specs import inputs_to_native
from dltypes_jax.tensors import spec_of


def signatures(model: Any, tracing: Tracing) -> list[Signature] | None:
    if isinstance(model, jax.stages.Wrapped):
        model = _export(model, tracing)
    return [exported_signature(model)] if isinstance(model, export.Exported) else None


def exported_signature(model: Any) -> Signature:
    inputs, outputs = (
        _leaves(model.in_tree, model.in_avals),
        _leaves(model.out_tree, model.out_avals),
    )
    return signature_of(inputs, outputs, Blob.of(model.mlir_module_serialized), model.fun_name)


def _export(function: Any, tracing: Tracing) -> Any:
    inputs = tracing.examples
    if declared := tracing.declared:
        limited = replace(declared, constraints=(*declared.constraints, *tracing.require))
        inputs = inputs_to_native(limited, "jax")
        if not all(port.named for port in declared.inputs.entries):
            inputs = list(inputs.values())
    if inputs is None:
        raise UsageError("a jitted function has no types until it is traced", "pass `inputs=`")
    args = (
        () if isinstance(inputs, dict) else inputs if isinstance(inputs, list | tuple) else [inputs]
    )
    with failing_as(RunError, "jax.export cannot trace the function"):
        return export.export(function)(*args, **(inputs if isinstance(inputs, dict) else {}))


def _leaves(tree: Any, avals: Any) -> Iterator[tuple[Path, TensorSpec]]:
    for path, aval in zip(_paths(tree, ()), avals, strict=True):
        if spec := spec_of(aval):
            yield path, spec


def _paths(tree: Any, path: Path) -> Iterator[Path]:
    """Only a dict has keys, as in the serialized form."""
    node = tree.node_data()
    if node is None:
        yield path
    for index, child in enumerate(tree.children()):
        is_keyed = node[0] in (dict, OrderedDict)
        yield from _paths(child, (*path, str(node[1][index]) if is_keyed else index))
