"""What a model can be converted from."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats, registry
from dltypes.converting.jobs import Request
from dltypes.core.declare import declare
from dltypes.core.errors import UsageError, listing
from dltypes.core.signature import name_anonymous_dims
from dltypes.formats.detect import FORMATS, is_torchscript
from dltypes.formats.pt2_screen import screen
from dltypes.protocols import Tracing

_SOURCES = (
    "dltypes converts ONNX, .pt2, JAX exports, SavedModel and .keras, and live models of those "
    "frameworks"
)
# format: framework
_FRAMEWORKS = {
    "onnx": "onnx",
    "pt2": "torch",
    "jax": "jax",
    "savedmodel": "tensorflow",
    "keras": "keras",
}
# framework: the modules that take its models to ONNX
EXPORTERS = {
    "torch": ("torch", "onnxscript"),
    "jax": ("jax",),
    "tensorflow": ("tensorflow", "tf2onnx"),
    "keras": ("keras", "tensorflow", "tf2onnx"),
}


def check_source(request: Request, file: str | None) -> tuple[str, Tracing]:
    """Refuse what can be refused without loading a framework, and name the source's."""
    from dltypes.verify.data import batches, fit

    tracing = request.tracing
    # A change of precision reads its samples a few at a time, and fits them itself.
    is_needed = request.data is not None and not (request.narrowing and file)
    first = next(batches(request.data)) if is_needed else None
    if file is None:
        return _owner(request.source), replace(tracing, batch=first[1] if first else None)
    if request.destination and Path(request.destination).resolve() == Path(file).resolve():
        raise UsageError(f"{file}: it is both the source and the destination", "name another file")
    if is_torchscript(Path(file)):
        return "torch", tracing
    signatures = formats.read_signatures(file)
    with formats.about(file):
        if signatures[0].format not in _FRAMEWORKS:
            raise UsageError(f"cannot convert {FORMATS[str(signatures[0].format)].title}", _SOURCES)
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
    if first:
        fit(*first, signature)
    return _FRAMEWORKS[str(signature.format)], tracing


def _owner(model: Any) -> str:
    if "onnx" in registry.owners(model, "infer") and hasattr(model, "graph"):
        return "onnx"
    if framework := next(registry.owners(model, "sources"), None):
        return framework
    if callable(model) and "jax" in sys.modules:  # Only JAX's models are plain functions.
        return "jax"
    raise UsageError(f"cannot convert a {type(model).__name__}", _SOURCES)
