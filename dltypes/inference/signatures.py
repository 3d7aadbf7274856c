"""The signature of whatever stands for a model: a file, a live model, or specs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.annotations.signatures import annotated_signature
from dltypes.annotations.tracing import with_hints
from dltypes.core.declare import check_limits
from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports, leaves, ports_of
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.errors import UsageError
from dltypes.exchange.specs import as_spec, is_tensor, spec_of
from dltypes.files import hub, read_signatures
from dltypes.files.detect import is_document
from dltypes.formats.contract import read_document
from dltypes.formats.safetensors import weights_signature
from dltypes.protocols import Tracing, registry
from dltypes.symbolic.constraint import Constraint, conjuncts
from dltypes.symbolic.expression import parse_limits


def all_signatures(model: Any, tracing: Tracing | None = None) -> list[Signature]:
    """Every signature of the model, the default one first."""
    if isinstance(model, Signature):
        return [model]
    if isinstance(model, str | os.PathLike):
        with hub.downloaded(model) as file:
            return [read_document(Path(file))] if is_document(Path(file)) else read_signatures(file)
    for owner in registry.owners(model, "models"):
        from dltypes.system.worker import in_process

        with in_process:
            found = (
                registry.adapter(owner)
                .models()
                .signatures(model, with_hints(model, tracing or Tracing()))
            )
        if found:
            return formats.ranked(found)
    if annotated := annotated_signature(model):
        return [annotated]
    if isinstance(model, Mapping) and model and all(is_tensor(leaf) for _, leaf in leaves(model)):
        ports = (Port(path, spec_of(tensor)) for path, tensor in leaves(model))
        return [weights_signature(ports, "state-dict")]
    raise UsageError(
        f"a {type(model).__name__} is not a model that dltypes knows",
        "pass a path, a torch, JAX, TensorFlow, Keras or ONNX model, or a dict of tensors",
    )


def tracing_from(inputs: Any, require: str | Iterable[str], dynamic_shapes: Any) -> Tracing:
    """Sort what a caller passed into what it declares and what it shows by example."""
    limits = _parse_limits(require)
    if isinstance(inputs, Signature):
        declared: Signature | None = inputs
    elif any(isinstance(leaf, str | TensorSpec) for _, leaf in leaves(inputs)) and not any(
        is_tensor(leaf) for _, leaf in leaves(inputs)
    ):
        declared = Signature(ports_of(inputs, "input", as_spec))
    else:
        return Tracing(None, limits, inputs, dynamic_shapes)
    if dynamic_shapes is not None:
        raise UsageError("`dynamic_shapes` goes with example tensors", "name the dims in the specs")
    return Tracing(declared, limits)


def _parse_limits(require: str | Iterable[str]) -> tuple[Constraint, ...]:
    texts = (
        list(require)
        if isinstance(require, Iterable) and not isinstance(require, str)
        else [require]
    )
    if not all(isinstance(text, str) for text in texts):
        raise UsageError("`require` is not text", 'pass limits such as "seq <= 512"')
    return parse_limits(texts)


def from_parts(
    inputs: Any, outputs: Any, require: str | Iterable[str], dynamic_shapes: Any
) -> Signature:
    if inputs is None and outputs is None:
        raise UsageError("there is nothing to describe", "pass a model, or `inputs` and `outputs`")
    made = Signature(_ports(inputs, "input"), _ports(outputs, "output"))
    if dynamic_shapes is not None:
        made = registry.adapter("torch").dynamic_shapes().with_dynamic_shapes(made, dynamic_shapes)
    limits = [*made.constraints, *_parse_limits(require)]
    for _, leaf in leaves([inputs, outputs]):
        for owner in registry.owners(leaf, "spec_limits"):
            limits += registry.adapter(owner).spec_limits().limits_of(leaf)
    made = replace(made, constraints=conjuncts(limits))
    check_limits(made)
    return made


def _ports(tree: Any, stem: str) -> Ports:
    if tree is None:
        return UNKNOWN_PORTS
    ports = ports_of(tree, stem, as_spec)
    # A value info, a tf.TensorSpec or a keras.Input in a list brings its own name.
    names = [getattr(leaf, "name", None) if is_tensor(leaf) else None for _, leaf in leaves(tree)]
    if isinstance(tree, Mapping) or not all(names) or len(set(names)) < len(names):
        return ports
    return Ports(Port((str(n),), port.spec) for n, port in zip(names, ports.entries, strict=True))
