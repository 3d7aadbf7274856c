"""Every conversion is the same steps over one `State`. A route skips those that it does not need.

source --export--> graph --prove--> --rewrite--> --recipe--> --build--> --verify--> --commit-->
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path

from dltypes import formats
from dltypes.converting import build, export, recipe, rewrite, verifying
from dltypes.converting.builder import import_builder
from dltypes.converting.exporter import import_source
from dltypes.converting.pinning import with_pins_to_try
from dltypes.converting.precision_options import require_fit
from dltypes.converting.recipe_steps import import_recipes
from dltypes.converting.request import Conversion, Request
from dltypes.converting.sources import check_source
from dltypes.converting.state import Job, Refused, State
from dltypes.converting.targets import find_target
from dltypes.core.device import parse_device
from dltypes.core.finding import ConversionError, Finding, ModelResult, Report, Verdict, has_error
from dltypes.core.signature import symbol_places, worth_stating
from dltypes.errors import RunError, UsageError
from dltypes.files import read_signatures
from dltypes.files.destination import Destination, names_folder
from dltypes.files.model_files import files_of
from dltypes.inference.proof import Proof
from dltypes.protocols import registry
from dltypes.protocols.manifest import Target
from dltypes.symbolic.constraint import describe
from dltypes.system import debug, packages
from dltypes.system.staging import staging_folder
from dltypes.system.worker import in_process
from dltypes.verify.data import data_files

Step = Callable[[State], None]


def steps(job: Job) -> Iterator[Step]:
    from_onnx, to_onnx = job.framework == "onnx", job.target.name == "onnx"

    def verified(step: Step) -> Step:
        return step if job.verify else verifying.report_unverified

    if from_onnx:
        yield rewrite.read
        if job.runs_graph:
            yield rewrite.rewrite
    elif job.runs_graph:
        yield from (export.export, verified(verifying.verify_export), export.record_limits)
    else:
        yield from (export.export, export.adopt_limits)
    if job.narrowing:
        yield recipe.apply_recipe
    if not to_onnx:
        yield from (build.build, verified(verifying.verify_build))
    elif job.narrowing or from_onnx:
        yield verified(verifying.verify_file)
    if to_onnx:
        yield _describe_file
    if job.narrowing:
        yield recipe.summarize_precision


def run(job: Job, proof: Proof | None = None) -> State:
    """Take the job through its steps, as far as the first error."""
    with ExitStack() as stack:
        state = State(job, stack, proof)
        _warm_up(state)
        try:
            with suppress(Refused):
                for step in steps(job):
                    step(state)
        except RunError as error:
            debug.show_traceback(error)
            code, hint = "export-failed", "change what it names"
            if state.workers.source.death:
                code, hint = "run-failed", "check that the model runs in its own framework"
            state.findings.append(Finding(code, error.message, error.hint or hint))
    if job.narrowing:  # The source's graph and the narrow one may show the same.
        state.findings = list({(f.code, f.message): f for f in state.findings}.values())
    return state


def _warm_up(state: State) -> None:
    """A framework takes seconds to import, which a worker can do while earlier steps run."""
    job, workers = state.job, state.workers
    if job.framework != "onnx" and isinstance(job.source, Path):
        workers.source.warm_up(import_source, job.framework)
    if job.target.name != "onnx" and not job.load:
        workers.builder.warm_up(import_builder, job.target)
    if job.narrowing:
        workers.runtime.warm_up(import_recipes)
    elif job.verify and "onnx" in (job.framework, job.target.name):
        workers.runtime.warm_up(registry.runtime)
        if job.framework == job.target.name:
            workers.result.warm_up(registry.runtime)


def _describe_file(state: State) -> None:
    state.result_signature = read_signatures(state.graph)[0]
    if state.job.load:
        from dltypes.ir.serialize import load

        state.model = load(state.graph)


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
    needed = [*registry.adapter(framework).exporters, "onnx", "onnx_ir", *target.packages]
    if request.narrowing or (request.verify and "onnx" in (framework, target.name)):
        needed.append("onnxruntime")
    packages.require(needed, "this conversion")
    device = parse_device(str(request.device or "cpu"))
    if target.name == "onnx" and device.kind != "cpu":
        registry.runtime().require(device)
    turn = in_process if load or file is None else nullcontext()
    path = destination.path if destination else None
    name = path.name if path else f"model{target.suffix}"
    with turn, destination.staging_folder() if destination else staging_folder(None) as folder:
        job = Job(
            framework=framework,
            source=request.source if file is None else Path(file).absolute(),
            tracing=tracing,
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
        )
        state = run(job, request.proof)
        found = with_pins_to_try(state, job, run) if has_error(state.findings) else state.findings
        findings = tuple(replace(finding, file=file) for finding in found)
        if has_error(findings):
            failed = ModelResult(file, "failed", comparisons=state.trials)
            raise ConversionError(Report(findings, (failed,)))
        if destination:
            destination.publish(job.staged)
    verdict: Verdict = "tested" if state.is_compared else "unchecked"
    signature = state.result_signature
    stated = signature.assumed if target.name == "onnx" else worth_stating(signature.constraints)
    limits, places = tuple(describe(stated)), symbol_places(signature)
    result = ModelResult(formats.label(path), verdict, None, limits, places, state.trials)
    result = replace(result, precision=state.precision)
    return Conversion(state.model, signature, Report(findings, (result,)), state.params)


def _destination(request: Request, target: Target, file: str | None) -> Destination | None:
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
