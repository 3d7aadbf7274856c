"""Every conversion is the same steps over one `State`. A route skips those that it does not need.

source --export--> graph --prove--> --rewrite--> --recipe--> --build--> --verify--> --commit-->
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from dltypes.converting import adapting, build, export, pretrained, recipe, rewrite, verifying
from dltypes.converting.builder import import_builder
from dltypes.converting.exporter import import_source
from dltypes.converting.recipe_steps import import_recipes
from dltypes.converting.recording import record_behaviour
from dltypes.converting.state import Job, Refused, State
from dltypes.core.finding import Finding
from dltypes.errors import RunError
from dltypes.files import read_signatures
from dltypes.inference.proof import Proof
from dltypes.protocols import registry
from dltypes.system import debug
from dltypes.system.worker import Worker

Step = Callable[[State], None]


def steps(job: Job) -> Iterator[Step]:
    from_onnx, to_onnx = job.framework == "onnx", job.target.name == "onnx"

    def verified(step: Step) -> Step:
        return step if job.verify else verifying.report_unverified

    if job.unfreeze:
        from dltypes.converting.unfreeze import unfreeze

        yield unfreeze
    if job.only_unfreezes:
        yield from (() if job.verify else (verifying.report_unverified,))
        yield _describe_file
        return
    if from_onnx:
        yield rewrite.read
        if job.runs_graph:
            yield rewrite.rewrite
        if job.adapts:
            yield adapting.adapt_source
    else:
        yield export.export
    if job.framework == pretrained.FRAMEWORK:
        yield pretrained.complete_data
    if job.channels_last:
        yield adapting.transpose_data
    if not from_onnx and job.runs_graph:
        yield from (verified(verifying.verify_export), export.record_limits)
    elif not from_onnx:
        yield export.adopt_limits
    if job.narrowing:
        yield recipe.apply_recipe
        if job.retargets:
            yield adapting.retarget_narrow_file
    if not to_onnx:
        yield from (build.build, verified(verifying.verify_build))
    elif job.narrowing or from_onnx:
        yield verified(verifying.verify_file)
    has_clauses = job.framework == pretrained.FRAMEWORK or (from_onnx and job.narrowing)
    if to_onnx and job.verify and has_clauses:
        yield record_behaviour
    if to_onnx:
        yield _describe_file
    if job.narrowing:
        yield recipe.summarize_precision


def run(job: Job, proof: Proof | None = None, source: Worker | None = None) -> State:
    """Take the job through its steps, as far as the first error. `source` is a worker to reuse."""
    with ExitStack() as stack:
        state = State(job, stack, proof, source)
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
