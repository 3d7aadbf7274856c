"""What a model can be converted from."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.converting.request import Request
from dltypes.core.declare import declare
from dltypes.core.signature import name_anonymous_dims
from dltypes.errors import UsageError, listing
from dltypes.files import read_signatures
from dltypes.files.detect import identify, is_torchscript
from dltypes.formats.torch.screen import screen
from dltypes.protocols import Feeds, Tracing, registry
from dltypes.verify.data import sources
from dltypes.verify.samples import as_saved, split

_SOURCES = (
    "dltypes converts ONNX, .pt2, JAX exports, SavedModel and .keras, and live models of those "
    "frameworks"
)


def check_source(request: Request, file: str | None) -> tuple[str, Tracing]:
    """Refuse what can be refused without loading a framework, and name the source's."""
    tracing = request.tracing
    if file is None:
        framework = _owner(request.source)
        if request.data is None:
            return framework, tracing
        return framework, replace(tracing, batch=_example(request.data, framework, tracing))
    if is_torchscript(Path(file)):
        return "torch", tracing
    signatures = read_signatures(file)
    with formats.about(file):
        format = identify(Path(file))[0]
        adapter = next(each for each in registry.manifests() if format in each.formats)
        if not adapter.provides("sources") and adapter.name != "onnx":
            raise UsageError(f"cannot convert {format.title}", _SOURCES)
        if signatures[0].format == "pt2" and signatures[0].name is not None:
            raise UsageError("it is a package of named programs", "save one with torch.export.save")
        if tracing.examples is not None or tracing.dynamic_shapes is not None:
            raise UsageError(
                "it is traced already", "give `inputs` as specs, and tensors as `data`"
            )
        if tracing.params is not None:
            raise UsageError("it holds its own weights", "pass `params` only with a JAX function")
        if tracing.name is None and not formats.has_default(signatures):
            names = listing(signatures[0].available)
            raise UsageError(f"it has the signatures {names}", "pick one with --signature")
        stored = name_anonymous_dims(formats.pick(signatures, tracing.name))
        signature = declare(stored, tracing.declared, tracing.require)
    if signature.format == "pt2" and not request.trust:
        screen(Path(file))
    if request.data is not None:
        split(request.data, signature)[0].load()
    return adapter.name, tracing


def _example(data: Any, framework: str, tracing: Tracing) -> Feeds | None:
    """The first batch, which shows the tracer what the caller has not declared."""
    _, columns = next(sources(data))
    if framework not in ("torch", "jax") or tracing.examples is not None:
        return None
    if tracing.declared is None:
        return {name: column[...] for name, column in columns.items()}
    # Inputs that are declared by position get their names from the trace.
    if not columns.keys() >= tracing.declared.inputs.keys():
        return None
    limits = [each for each in tracing.require if each.symbols <= set(tracing.declared.symbols)]
    declared = replace(tracing.declared, constraints=(*tracing.declared.constraints, *limits))
    return as_saved(data, name_anonymous_dims(declared))[0].load()


def _owner(model: Any) -> str:
    if "onnx" in registry.owners(model, "runtime") and hasattr(model, "graph"):
        return "onnx"
    if framework := next(registry.owners(model, "sources"), None):
        return framework
    if callable(model) and "jax" in sys.modules:  # Only JAX's models are plain functions.
        return "jax"
    raise UsageError(f"cannot convert a {type(model).__name__}", _SOURCES)
