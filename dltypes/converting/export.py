"""The steps that take another framework's model to ONNX, and settle the limits on its dims."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dltypes.converting.adapting import adopt
from dltypes.converting.exporter import Exporter
from dltypes.converting.pretrained import FRAMEWORK, source_of
from dltypes.converting.state import State
from dltypes.converting.traced_limits import (
    doubtful_limits,
    without_needless_limits,
    without_tautologies,
)
from dltypes.converting.verifying import graph_verification
from dltypes.core.finding import Finding
from dltypes.core.signature import limits_on_inputs, worth_stating
from dltypes.errors import listing
from dltypes.inference.limits import undeclared
from dltypes.symbolic.constraint import Constraint, describe, simple_bound
from dltypes.system.progress import progress


def export(state: State) -> None:
    job = state.job
    progress("loading the model")
    if isinstance(job.source, Path):
        worker = state.workers.source
        state.exporter = worker.host(Exporter, replace(job, data=None))
        state.source_scope.callback(worker.release if job.keeps_source else worker.close)
    else:
        state.exporter = Exporter(job, state.source_scope)
    state.reference = state.exporter.source
    if job.framework == FRAMEWORK:
        state.has_doubtful_dims = source_of(state).has_doubtful_dims()
    signature, findings = state.exporter.export()
    state.signature = without_tautologies(signature)
    state.report(findings)
    if job.adapts:
        adopt(state, state.exporter.adapt(state.signature))
    path, weights_name = state.first_file()
    state.recorded = _limits(state) if job.runs_graph else []
    state.exporter.save(path, weights_name, describe(state.recorded))
    state.set_graph(path)


def adopt_limits(state: State) -> None:
    """A graph that is built in another framework gives that the limits it was proved to have."""
    job, signature, proved = state.job, state.signature, state.graph_limits()
    if job.verify and state.is_eager and doubtful_limits(signature, job.tracing):
        agrees_at = graph_verification(state).agrees_at
        signature = without_needless_limits(signature, job.tracing, agrees_at)
    found = (constraint for limit in proved for constraint in limit.constraints)
    state.signature = replace(signature, constraints=(*signature.constraints, *found))
    state.report(undeclared(proved, signature))


def record_limits(state: State) -> None:
    """Write into the file the limits that are left once it has been verified."""
    if (limits := _limits(state)) != state.recorded:
        state.exporter.save(*state.first_file(), describe(limits))
        state.keep_proof(state.graph)
    state.source_scope.close()
    del state.exporter, state.reference  # They hold the weights.
    # `past >= 0` is recorded to say that the dim may be empty, and rules nothing out.
    limits = [limit for limit in limits if (simple_bound(limit) or ())[1:] != (0, None)]
    if limits and state.job.target.name == "onnx":
        stated = listing(describe(limits))
        message = f"ONNX does not enforce {stated}; the file's metadata records it"
        state.report([Finding("lost-limit", message, "keep callers within it")])


def _limits(state: State) -> list[Constraint]:
    """The source's limits, without those that it only assumed and a trial showed needless."""
    signature, trials = state.signature, state.trials
    assumed = limits_on_inputs(signature, signature.assumed)
    standing = [limit for limit in assumed if all(limit.holds(trial.sizes) for trial in trials)]
    return worth_stating([*limits_on_inputs(signature, signature.constraints), *standing])
