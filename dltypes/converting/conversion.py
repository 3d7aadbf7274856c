"""Check a request, run the pipeline for each graph, and put the result in place."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path

from dltypes import formats
from dltypes.converting import pipeline, pretrained
from dltypes.converting.form_options import require_onnx_form
from dltypes.converting.pinning import with_pins_to_try
from dltypes.converting.precision_options import require_fit
from dltypes.converting.request import Conversion, Request
from dltypes.converting.sources import check_source, is_pretrained, with_annotated_inputs
from dltypes.converting.state import Job, State
from dltypes.converting.targets import find_target
from dltypes.core.device import parse_device
from dltypes.core.finding import (
    ConversionError,
    Finding,
    ModelResult,
    Report,
    Verdict,
    has_error,
    merge,
)
from dltypes.core.signature import symbol_places, worth_stating
from dltypes.errors import UsageError
from dltypes.files import hub
from dltypes.files.destination import Destination, names_folder
from dltypes.files.model_files import files_of
from dltypes.protocols import registry
from dltypes.protocols.manifest import Target
from dltypes.symbolic.constraint import describe
from dltypes.system import debug, packages
from dltypes.system.staging import staging_folder
from dltypes.system.worker import in_process
from dltypes.verify.data import data_files


def convert(request: Request, *, load: bool) -> Conversion:
    """Without `load`, the result's `model` is None, and no framework is loaded in this process."""
    return joined(convert_graphs(request, load=load))


def joined(conversions: Sequence[Conversion]) -> Conversion:
    """Several graphs have the first one's signature, and their models in a dict by name."""
    if len(conversions) == 1:
        return conversions[0]
    named = {each.report.models[0].signature: each for each in conversions}
    models = {name: each.model for name, each in named.items()}
    params = {name: each.params for name, each in named.items() if each.params is not None}
    report = merge(each.report for each in conversions)
    return Conversion(models, conversions[0].signature, report, params or None)


@debug.timing_steps()
def convert_graphs(request: Request, *, load: bool) -> list[Conversion]:
    """One for each graph. Only an encoder-decoder from Hugging Face has more than one."""
    label = formats.label(request.source)
    target = find_target(request.to, request.destination)
    _check_options(request, target)
    with ExitStack() as stack:
        if address := hub.address_of(request.source):
            # Refuse what can be refused before a long download.
            if not address.path:
                _require_packages(request, target, pretrained.FRAMEWORK)
            if not pretrained.wants_folder(request, target):
                _checked_destination(request, target, None)
            local = stack.enter_context(hub.downloaded(request.source, request.trust))
            request = replace(request, source=local)
        if load or label is None:
            stack.enter_context(in_process)
        request = with_annotated_inputs(request)
        convert = _convert_pretrained if is_pretrained(request) else _convert_one
        return convert(request, target, label, load, stack)


def _check_options(request: Request, target: Target) -> None:
    limit = request.max_error
    if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
        raise UsageError(f"the allowed error is {limit!r}", "give a number from 0 up")
    if request.narrowing:
        runtime = request.deployment.name if request.deployment else None
        require_fit(request.narrowing, target, request.data is not None, runtime)
    require_onnx_form(request, target)


def _convert_one(
    request: Request, target: Target, label: str | None, load: bool, stack: ExitStack
) -> list[Conversion]:
    file = formats.label(request.source)
    framework, tracing = check_source(request, file)
    destination = _checked_destination(request, target, file)
    _require_packages(request, target, framework)
    job = _job(replace(request, tracing=tracing), target, framework, destination, load, stack)
    state = pipeline.run(job, request.proof)
    is_refused = has_error(state.findings)
    found = with_pins_to_try(state, job, pipeline.run) if is_refused else state.findings
    conversion = _conversion(state, found, label)
    if destination:
        destination.publish(job.staged)
    return [conversion]


def _convert_pretrained(
    request: Request, target: Target, label: str | None, load: bool, stack: ExitStack
) -> list[Conversion]:
    _require_packages(request, target, pretrained.FRAMEWORK)
    request, worker = pretrained.prepared(request), pretrained.source_worker(stack, request)
    with formats.about(label):
        graphs = pretrained.graphs_of(request, worker)
    names = [f"{tracing.name}{target.suffix}" for tracing in graphs]
    is_folder = pretrained.wants_folder(request, target)
    if request.destination is not None and not is_folder and len(graphs) > 1:
        raise pretrained.needs_folder(label, request, target, names)
    if is_folder:
        destination: Destination | None = pretrained.folder_destination(request, target, names)
    else:
        destination = _checked_destination(request, target, formats.label(request.source))
    whole = _job(request, target, pretrained.FRAMEWORK, destination, load, stack)
    # A single graph that is a folder itself gets the other files beside its own.
    is_inside = len(graphs) > 1 or (is_folder and not target.marker)
    conversions = []
    for tracing, name in zip(graphs, names, strict=True):
        job = replace(whole, tracing=tracing, keeps_source=tracing is not graphs[-1])
        if tracing is not graphs[0]:  # The caller's names are the encoder's, as for `inputs`.
            job = replace(job, channels_last=())
        job = pretrained.inside_folder(job, name) if is_inside else job
        with formats.about(label):
            state = pretrained.with_usual_sizes_if_need_be(
                job, partial(pipeline.run, source=worker)
            )
        conversions.append(_conversion(state, pretrained.with_fixes(state), label, len(graphs) > 1))
        for file in job.staged.parent.iterdir() if is_inside else ():
            whole.staged.mkdir(exist_ok=True)
            file.rename(whole.staged / file.name)
    if is_folder:
        pretrained.copy_settings(whole.source, whole.staged)
    if destination:
        destination.publish(whole.staged)
    return conversions


def _require_packages(request: Request, target: Target, framework: str) -> None:
    if request.unfreeze and framework != "onnx":
        hint = "leave it out, or convert the model to ONNX first and unfreeze that file"
        raise UsageError("--unfreeze takes an ONNX model", hint)
    needed = [*registry.adapter(framework).exporters, "onnx", "onnx_ir", *target.packages]
    if request.verify:
        needed += registry.adapter(framework).runners
    if request.narrowing or (request.verify and "onnx" in (framework, target.name)):
        needed.append("onnxruntime")
    packages.require(needed, "this conversion")


def _job(
    request: Request,
    target: Target,
    framework: str,
    destination: Destination | None,
    load: bool,
    stack: ExitStack,
) -> Job:
    device = parse_device(str(request.device or "cpu"))
    if target.name == "onnx" and device.kind != "cpu":
        registry.runtime().require(device)
    file, path = formats.label(request.source), destination.path if destination else None
    name = path.name if path else f"model{target.suffix}"
    folder = stack.enter_context(
        destination.staging_folder() if destination else staging_folder(None)
    )
    return Job(
        framework=framework,
        source=request.source if file is None else Path(file).absolute(),
        tracing=request.tracing,
        target=target,
        staged=folder / name,
        destination=path,
        weights_name=destination.side_name(f"{name}.data") if destination else f"{name}.data",
        data=request.data,
        verify=request.verify,
        max_error=request.max_error,
        trust=request.trust,
        device=device,
        narrowing=request.narrowing,
        load=load,
        opset=None if request.opset is None else int(request.opset),
        deployment=request.deployment,
        channels_last=request.channels_last,
        unfreeze=request.unfreeze,
    )


def _conversion(
    state: State, found: Sequence[Finding], label: str | None, is_one_of_several: bool = False
) -> Conversion:
    """Raises ConversionError if an error was found."""
    job = state.job
    name = job.tracing.name if is_one_of_several else None
    findings = tuple(
        replace(each, file=label, message=f"{name}: {each.message}" if name else each.message)
        for each in found
    )
    if has_error(findings):
        failed = ModelResult(label, "failed", name, comparisons=state.trials)
        raise ConversionError(Report(findings, (failed,)))
    verdict: Verdict = "tested" if state.is_compared else "unchecked"
    signature = state.result_signature
    is_onnx = job.target.name == "onnx"
    stated = signature.assumed if is_onnx else worth_stating(signature.constraints)
    limits, places = tuple(describe(stated)), symbol_places(signature)
    result = ModelResult(
        formats.label(job.destination), verdict, name, limits, places, state.trials
    )
    targets = (state.target_result,) if state.target_result else ()
    result = replace(result, precision=state.precision, targets=targets)
    return Conversion(state.model, signature, Report(findings, (result,)), state.params)


def _checked_destination(request: Request, target: Target, file: str | None) -> Destination | None:
    if request.destination is None:
        return None
    path = Path(request.destination)
    reads = [*(files_of(Path(file)) if file else ()), *data_files(request.data)]
    if target.marker:
        folder = path.resolve() if path.name in ("", "..") else path
        destination = Destination(folder, request.force, reads, target.marker)
    elif names_folder(request.destination):
        inside = path / f"model{target.suffix}"
        destination = Destination(inside, request.force, reads, in_folder=True)
    else:
        destination = Destination(path, request.force, reads)
    destination.check()
    return destination
