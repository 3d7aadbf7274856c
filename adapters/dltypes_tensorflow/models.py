"""The signatures of a `tf.function`, a concrete function and a loaded SavedModel."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from dltypes.core.ports import Path, Ports, leaves, port_at
from dltypes.core.signature import Signature
from dltypes.errors import LossWarning, RunError, UsageError, failing_as
from dltypes.formats.tensorflow.saved_model import variable_ports
from dltypes.protocols import Tracing
from dltypes_tensorflow.specs import inputs_to_native
from dltypes_tensorflow.tensors import spec_of


def signatures(model: Any, tracing: Tracing) -> list[Signature] | None:
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return [function_signature(model)]
    if served := getattr(model, "signatures", None):
        return [function_signature(function, name) for name, function in served.items()]
    for candidate in (model, getattr(model, "__call__", None)):  # noqa: B004
        if hasattr(candidate, "get_concrete_function"):
            return [function_signature(trace(candidate, tracing))]
    return None


def trace(function: Any, tracing: Tracing) -> Any:
    inputs = tracing.examples
    if (declared := tracing.declared) and function.input_signature is None:
        with warnings.catch_warnings(action="ignore", category=LossWarning):  # They are put back.
            inputs = inputs_to_native(declared, "tensorflow")
        if not all(port.named for port in declared.inputs.entries):
            inputs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs.values()]
    if inputs is None and function.input_signature is None:
        raise UsageError("this tf.function has no input_signature", "pass `inputs=`")
    kwargs = inputs if isinstance(inputs, dict) else {}
    args = (
        () if kwargs or inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    )
    with failing_as(RunError, "TensorFlow cannot trace the function"):
        return function.get_concrete_function(*args, **kwargs)


def function_signature(function: Any, name: str | None = None) -> Signature:
    args, kwargs = function.structured_input_signature
    parameters = list(function.function_type.parameters)
    arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
    variables = ((v.name.removesuffix(":0"), spec_of(v)) for v in function.variables)
    return Signature(
        _ports(leaves(arguments), "input"),
        _ports(leaves(function.structured_outputs), "output"),
        variable_ports((name, spec) for name, spec in variables if spec),
        format="tensorflow",
        name=name,
    )


def _ports(found: Iterable[tuple[Path, Any]], stem: str) -> Ports:
    return Ports(
        # A named tf.TensorSpec gives the input its name in a SavedModel.
        port_at(path, spec, stem, leaf.name if isinstance(leaf, tf.TensorSpec) else None)
        for path, leaf in found
        if (spec := spec_of(leaf))
    )
