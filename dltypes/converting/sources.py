"""What a model can be converted from."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.annotations.tracing import with_hints
from dltypes.converting.request import Request
from dltypes.core.declare import declare
from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.signature import name_anonymous_dims
from dltypes.core.spec import tensor_spec
from dltypes.errors import UsageError, listing
from dltypes.files import read_signatures
from dltypes.files.detect import identify, is_pretrained_folder, is_torchscript
from dltypes.formats.torch.screen import screen
from dltypes.protocols import Feeds, Tracing, registry
from dltypes.verify.columns import Unreadable
from dltypes.verify.data import sources
from dltypes.verify.samples import as_saved, split

_SOURCES = (
    "dltypes converts ONNX, .pt2, JAX exports, SavedModel, .keras, .tflite and Hugging Face "
    "models, and live models of those frameworks"
)


def with_annotated_inputs(request: Request) -> Request:
    """Real data settles what the annotations leave open, and replaces those that are no use."""
    if not callable(request.source):
        return request
    columns = {} if request.data is None else next(sources(request.data))[1]
    seen = {
        name: tensor_spec(from_array_dtype(column.dtype), column.shape)
        for name, column in columns.items()
        if not isinstance(column, Unreadable)
    }
    tracing = with_hints(request.source, request.tracing, seen, required=request.data is None)
    return replace(request, tracing=tracing)


def is_pretrained(request: Request) -> bool:
    """A live transformers model is traced like any module if the caller says what it takes."""
    source, tracing = request.source, request.tracing
    if (file := formats.label(source)) is not None:
        return is_pretrained_folder(Path(file))
    is_open = tracing.declared is None and tracing.examples is None
    # `data` alone is enough to trace a module whose `forward` is the caller's own.
    home = str(getattr(getattr(type(source), "forward", None), "__module__", ""))
    is_open &= request.data is None or home.partition(".")[0].endswith("transformers")
    is_asked = is_open or tracing.task is not None or tracing.name is not None
    owners = registry.owners(source, "pretrained")
    return is_asked and any(registry.adapter(o).pretrained().is_model(source) for o in owners)


def check_source(request: Request, file: str | None) -> tuple[str, Tracing]:
    """Refuse what can be refused without loading a framework, and name the source's."""
    tracing = request.tracing
    if tracing.task is not None:
        hint = "leave it out, or name a folder with a config.json or an hf://ORG/NAME"
        raise UsageError("only a Hugging Face model has a task", hint)
    if tracing.kwargs and (file is not None or not _takes_kwargs(request.source)):
        raise UsageError(
            "`kwargs` are for a torch module that is yet to be traced", "leave them out"
        )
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
        if request.unfreeze:
            from dltypes.unfreezing.dims import declare_freely

            signature = declare_freely(stored, tracing.declared, tracing.require)[0]
        else:
            signature = declare(stored, tracing.declared, tracing.require)
    if signature.format == "pt2" and not request.trust:
        screen(Path(file))
    if request.data is not None:
        split(request.data, signature)[0].load()
    return adapter.name, tracing


def _takes_kwargs(model: Any) -> bool:
    is_traced = hasattr(model, "graph_signature") or hasattr(model, "inlined_graph")
    return _owner(model) == "torch" and not is_traced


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
