"""Convert a model, and write the result only if it matches its source."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from dltypes import formats, registry, staging
from dltypes.converting import from_onnx, to_onnx
from dltypes.core.constraint import describe
from dltypes.core.declare import declare
from dltypes.core.errors import ConversionError, RunError, UsageError
from dltypes.core.finding import Finding, ModelResult, Report, Verdict
from dltypes.core.signature import Signature, symbol_places
from dltypes.formats.detect import FORMATS
from dltypes.formats.pt2_screen import screen
from dltypes.isolate import Worker
from dltypes.models import tracing_from, with_hints
from dltypes.protocols import Tracing

_ROUTES = "dltypes converts torch models (.pt2, ExportedProgram, nn.Module) and ONNX models to ONNX"
_FRAMEWORKS = {"onnx": "onnx", "pt2": "torch", "jax": "jax"}
_EXPORTERS = {"torch": ("torch", "onnxscript"), "jax": ("jax",)}


@dataclass(frozen=True)
class Conversion:
    """The converted model (for ONNX, a `ModelProto`), its signature, and what was found."""

    model: Any
    signature: Signature
    report: Report


def convert_model(
    source: Any,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str | None = None,
    data: Any = None,
    inputs: Any = None,
    require: str | Iterable[str] = (),
    dynamic_shapes: Any = None,
    params: Any = None,
    signature: str | None = None,
    max_error: float | None = None,
    verify: bool = True,
    force: bool = False,
    trust: bool = False,
) -> Conversion:
    """Convert a `.pt2` file, an `ExportedProgram`, an `nn.Module` or an ONNX model to ONNX.

    `inputs` holds specs, which name the dims, or example tensors; `require` narrows the sizes;
    `data` holds real inputs to compare on. Raises ConversionError, and writes nothing, if the
    result does not match the source.
    """
    tracing = with_hints(source, tracing_from(inputs, require, dynamic_shapes))
    tracing = replace(tracing, params=params, name=signature)
    request = Request(source, destination, to, tracing, data, max_error, verify, force, trust)
    return convert(request, load=True)


@dataclass(frozen=True)
class Request:
    source: Any
    destination: str | os.PathLike[str] | None
    to: str | None
    tracing: Tracing
    data: Any = None
    max_error: float | None = None
    verify: bool = True
    force: bool = False
    trust: bool = False


def convert(request: Request, *, load: bool) -> Conversion:
    """Without `load`, the result's `model` is None and its weights are not read back."""
    destination = None if request.destination is None else Path(request.destination)
    file = formats.label(request.source)
    _check_target(request, destination)
    framework, tracing = _check_source(request, file)
    if destination:
        staging.check_destination(destination, request.force)
    runtime = ("onnxruntime",) if request.verify else ()
    exporter = _EXPORTERS.get(framework, ())
    registry.require((*exporter, "onnx", "onnx_ir", *runtime), "this conversion")
    with staging.staging_folder(destination) as folder:
        final = destination or folder / "model.onnx"
        job = to_onnx.Job(
            framework,
            request.source if file is None else Path(file).absolute(),
            tracing,
            folder / final.name,
            destination,
            staging.unused_name(final.with_name(f"{final.name}.data")),
            request.data,
            request.verify,
            request.max_error,
            request.trust,
        )
        if framework == "onnx":
            outcome = from_onnx.run(job)
        else:
            outcome = to_onnx.run(job) if file is None else _run_in_worker(job)
        findings = tuple(replace(finding, file=file) for finding in outcome.findings)
        if any(finding.severity == "error" for finding in findings):
            failed = ModelResult(file, "failed", comparisons=outcome.trials)
            raise ConversionError(Report(findings, (failed,)))
        signature = formats.read_signatures(job.staged)[0]
        model = registry.hub_writer().load(job.staged) if load else None
        if destination:
            staging.publish(job.staged, destination, request.force)
    verdict: Verdict = "tested" if request.verify else "unchecked"
    limits, places = tuple(describe(signature.assumed)), symbol_places(signature)
    result = ModelResult(formats.label(destination), verdict, None, limits, places, outcome.trials)
    return Conversion(model, signature, Report(findings, (result,)))


def _check_target(request: Request, destination: Path | None) -> None:
    suffix = destination.suffix.lower() if destination else ""
    by_suffix = next((name for name, f in FORMATS.items() if suffix in f.suffixes), None)
    if request.to is None and by_suffix is None:
        raise UsageError(
            "the target format is not clear", "end the name in .onnx, or pass --to onnx"
        )
    if (request.to or by_suffix) != "onnx":
        raise UsageError(f"cannot convert to {request.to or by_suffix}", _ROUTES)
    if by_suffix not in (None, "onnx"):
        raise UsageError(f"{destination}: an ONNX model should not be named {suffix}", "use .onnx")
    limit = request.max_error
    if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
        raise UsageError(f"the allowed error is {limit!r}", "give a number from 0 up")


def _check_source(request: Request, file: str | None) -> tuple[str, Tracing]:
    """Refuse what can be refused without loading a framework, and name the source's."""
    from dltypes.verify.data import batches, fit

    tracing = request.tracing
    first = None if request.data is None else next(batches(request.data))
    if file is None:
        framework = next(registry.owners(request.source, "sources"), None)
        if "onnx" in registry.owners(request.source, "infer") and hasattr(request.source, "graph"):
            framework = "onnx"
        if framework is None and callable(request.source) and "jax" in sys.modules:
            framework = "jax"
        if framework is None:
            raise UsageError(f"cannot convert a {type(request.source).__name__}", _ROUTES)
        return framework, replace(tracing, batch=first[1] if first else None)
    signatures = formats.read_signatures(file)
    with formats.about(file):
        if signatures[0].format not in _FRAMEWORKS:
            raise UsageError(f"cannot convert {FORMATS[str(signatures[0].format)].title}", _ROUTES)
        if signatures[0].format == "pt2" and signatures[0].name is not None:
            raise UsageError("it is a package of named programs", "save one with torch.export.save")
        if tracing.examples is not None or tracing.dynamic_shapes is not None:
            raise UsageError(
                "it is traced already", "give `inputs` as specs, and tensors as `data`"
            )
        signature = declare(signatures[0], tracing.declared, tracing.require)
    if request.destination and Path(request.destination).resolve() == Path(file).resolve():
        raise UsageError(f"{file}: it is both the source and the destination", "name another file")
    if signature.format == "pt2" and not request.trust:
        screen(Path(file))
    if first:
        fit(*first, signature)
    return _FRAMEWORKS[str(signature.format)], tracing


def _run_in_worker(job: to_onnx.Job) -> to_onnx.Outcome:
    try:
        with Worker(job.framework) as worker:
            return worker.call(to_onnx.run, job)
    except RunError as error:
        hint = error.hint or "check that the model runs in its own framework"
        return to_onnx.Outcome((Finding("run-failed", error.message, hint),))
