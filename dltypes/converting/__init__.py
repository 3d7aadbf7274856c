"""Convert a model, and write the result only if it matches its source."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.converting import from_onnx, narrow, onward, to_onnx
from dltypes.converting.jobs import Job, Outcome, Request, has_error, load_model
from dltypes.converting.narrow_options import narrowing_from, require_fit
from dltypes.converting.pinning import with_pins_to_try
from dltypes.converting.sources import check_source
from dltypes.converting.targets import find_target
from dltypes.core.device import parse_device
from dltypes.core.finding import ConversionError, Finding, ModelResult, Report, Verdict
from dltypes.core.signature import Signature, symbol_places, worth_stating
from dltypes.errors import RunError, UsageError
from dltypes.files import read_signatures
from dltypes.files.destination import Destination, names_folder
from dltypes.files.model_files import files_of
from dltypes.inference.signatures import tracing_from, with_hints
from dltypes.protocols import registry
from dltypes.protocols.manifest import Target
from dltypes.symbolic.constraint import describe
from dltypes.system import debug, packages
from dltypes.system.staging import staging_folder
from dltypes.system.worker import Worker, in_process


@dataclass(frozen=True)
class Conversion:
    """The converted model, its signature, and what was found. A JAX function has `params`."""

    model: Any
    signature: Signature
    report: Report
    params: Any = None


def convert_model(
    source: Any,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str | None = None,
    dtype: Any = None,
    device: str | None = None,
    data: Any = None,
    inputs: Any = None,
    require: str | Iterable[str] = (),
    dynamic_shapes: Any = None,
    params: Any = None,
    signature: str | None = None,
    max_error: float | None = None,
    min_cosine: float | None = None,
    keep: str | Iterable[str] = (),
    cast_io: bool = False,
    int32_inputs: bool = False,
    verify: bool = True,
    force: bool = False,
    trust: bool = False,
) -> Conversion:
    """Convert a model of torch, JAX, TensorFlow or ONNX to another of them, or for a runtime.

    `inputs` holds specs, which name the dims, or example tensors; `require` narrows the sizes;
    `data` holds real inputs to compare on. Raises ConversionError, and writes nothing, if the
    result does not match the source. With `dtype`, as much as can be computes in that, within the
    budget of `min_cosine` and `max_error`.
    """
    tracing = with_hints(source, tracing_from(inputs, require, dynamic_shapes))
    tracing = replace(tracing, params=params, name=signature)
    narrowing = narrowing_from(dtype, min_cosine, max_error, keep, cast_io, int32_inputs)
    request = Request(
        source, destination, to, tracing, data, max_error, verify, force, trust, device, narrowing
    )
    return convert(request, load=True)


@debug.timing_steps()
def convert(request: Request, *, load: bool) -> Conversion:
    """Without `load`, the result's `model` is None, and no framework is loaded in this process."""
    file = formats.label(request.source)
    target = find_target(request.to, request.destination)
    limit = request.max_error
    if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
        raise UsageError(f"the allowed error is {limit!r}", "give a number from 0 up")
    if request.narrowing:
        require_fit(request.narrowing, target, request.data is not None)
    destination = _destination(request, target, file)
    framework, tracing = check_source(request, file)
    if destination:
        destination.check()
    is_run = request.narrowing or (request.verify and "onnx" in (framework, target.name))
    runtime = ("onnxruntime",) if is_run else ()
    needed = (
        *registry.manifest(framework).exporters,
        "onnx",
        "onnx_ir",
        *target.packages,
        *runtime,
    )
    packages.require(needed, "this conversion")
    turn = in_process if load or file is None else nullcontext()
    path = destination.path if destination else None
    name = path.name if path else f"model{target.suffix}"
    with turn, destination.staging_folder() if destination else staging_folder(None) as folder:
        job = Job(
            framework,
            request.source if file is None else Path(file).absolute(),
            tracing,
            folder / name,
            path,
            destination.side_name(f"{name}.data") if destination else f"{name}.data",
            _samples(request),
            request.verify,
            request.max_error,
            request.trust,
            parse_device(str(request.device or "cpu")),
            request.narrowing,
        )
        outcome = _route(job, target, load)
        if has_error(outcome.findings):
            outcome = with_pins_to_try(outcome, job, lambda pinned: _route(pinned, target, load))
        findings = tuple(replace(finding, file=file) for finding in outcome.findings)
        if has_error(findings) or outcome.signature is None:
            failed = ModelResult(file, "failed", comparisons=outcome.trials)
            raise ConversionError(Report(findings, (failed,)))
        if destination:
            destination.publish(job.staged)
    verdict: Verdict = "tested" if outcome.is_compared else "unchecked"
    signature = outcome.signature
    stated = signature.assumed if target.name == "onnx" else worth_stating(signature.constraints)
    limits, places = tuple(describe(stated)), symbol_places(signature)
    result = ModelResult(formats.label(path), verdict, None, limits, places, outcome.trials)
    result = replace(result, precision=outcome.precision)
    return Conversion(outcome.model, signature, Report(findings, (result,)), outcome.params)


def _destination(request: Request, target: Target, file: str | None) -> Destination | None:
    from dltypes.verify.data import data_files

    if request.destination is None:
        return None
    path = Path(request.destination)
    reads = [*(files_of(Path(file)) if file else ()), *data_files(request.data)]
    if target.marker:
        folder = path.resolve() if path.name in ("", "..") else path
        return Destination(folder, request.force, reads, target.marker)
    if names_folder(request.destination):
        return Destination(path / f"model{target.suffix}", request.force, reads, in_folder=True)
    return Destination(path, request.force, reads)


def _samples(request: Request) -> Any:
    """A function of the signature, except for a change of precision, which cuts its own batches."""
    from dltypes.verify.samples import as_saved

    if request.data is None or request.narrowing:
        return request.data
    return partial(as_saved, request.data)


def _route(job: Job, target: Target, load: bool) -> Outcome:
    if target.name == "onnx" and job.device.kind != "cpu":
        registry.runtime().require(job.device)
    if job.narrowing:
        return narrow.run(job, target, load, _to_onnx)
    return _to_onnx(job, load) if target.name == "onnx" else onward.run(job, target, load)


def _to_onnx(job: Job, load: bool) -> Outcome:
    if job.framework == "onnx":
        outcome = from_onnx.run(job)
    elif isinstance(job.source, Path):
        outcome = _run_in_worker(job)
    else:
        outcome = to_onnx.run(job)
    if has_error(outcome.findings):
        return outcome
    model = load_model(job.staged) if load else None
    return replace(outcome, signature=read_signatures(job.staged)[0], model=model)


def _run_in_worker(job: Job) -> Outcome:
    try:
        with Worker(job.framework) as worker:
            return worker.call(to_onnx.run, job)
    except RunError as error:
        hint = error.hint or "check that the model runs in its own framework"
        return Outcome((Finding("run-failed", error.message, hint),))
