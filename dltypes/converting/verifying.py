"""The steps that compare a result with a source that runs at the same sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dltypes.converting.builder import Builder, Reloaded
from dltypes.converting.recipe_steps import SimulatedFile
from dltypes.converting.state import State
from dltypes.converting.traced_limits import without_needless_limits
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.inference.limits import Limit, undeclared
from dltypes.protocols import Array, Feeds
from dltypes.symbolic.constraint import Constraint, all_of
from dltypes.system.progress import progress
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.dataflow import dataflow_of
from dltypes.verify.locating import Side, located
from dltypes.verify.onnx_file import OnnxFile
from dltypes.verify.samples import as_saved, first_batch
from dltypes.verify.verification import Result, Verification


def verify_export(state: State) -> None:
    """Compare the exported graph, in ONNX Runtime, with the source model."""
    job = state.job
    progress("proving its shapes")
    hidden, graph = state.graph_limits(), _graph(state)
    proved = [part for limit in hidden for part in limit.constraints]
    verification = _verification(state, graph.run, graph, proved)
    # A change of precision goes through all the samples itself.
    found = _compare(state, verification, first_batch if job.narrowing else as_saved)
    if state.workers.source.death:  # That is no refusal of one input.
        raise state.workers.source.death
    found = _explained(found, hidden, state.signature)
    if found and not found[0].node:
        source = Side("the source", state.reference.tensors)
        found = _located(found, verification, Side("ONNX Runtime", graph.tensors), source)
    state.report(found)
    if state.is_eager:
        agrees_at = verification.agrees_at
        state.signature = without_needless_limits(state.signature, job.tracing, agrees_at)
        state.trials = tuple(verification.trials)


def verify_file(state: State) -> None:
    """Compare an ONNX file that was rewritten, or run a narrow one in the device's own kernels."""
    job = state.job
    is_simulated = job.narrowing and job.device.kind == "cpu"
    if is_simulated and not state.is_rewritten:  # It was judged as it was written.
        return
    same_noise = state.proof.analysis.is_random and not job.narrowing
    kind = SimulatedFile if is_simulated else OnnxFile
    written = state.workers.result.host(kind, state.graph, job.device, same_noise)
    graph = None if job.narrowing else _graph(state)
    state.report(_compare(state, _verification(state, written.run, graph, is_final=True)))
    state.is_compared = True


def verify_build(state: State) -> None:
    """Compare the target's model with the source. A file is loaded again, as its users will."""
    job, plan, graph = state.job, state.plan, _graph(state)
    result: Builder | Reloaded = state.builder
    if plan.file:
        result = state.workers.result.host(Reloaded, plan)
        result.load()

    def in_order(feeds: Feeds) -> list[Array]:
        return [feeds[name] for name in state.signature.inputs]

    verification = _verification(state, lambda x: result.call(in_order(x)), graph, is_final=True)
    found = _compare(state, verification)
    if not job.narrowing:
        builder = state.builder if job.load else state.workers.result.host(Builder, plan)
        eager = Side("the target, run eagerly", lambda feeds: builder.tensors(in_order(feeds)))
        sides = Side("the source", state.reference.tensors), Side("ONNX Runtime", graph.tensors)
        found = _located(found, verification, eager, *sides)
    state.report(found)


def report_unverified(state: State) -> None:
    message = "the result was not compared with its source"
    state.report([Finding("unverified", message, "leave `verify` on")])


def graph_verification(state: State) -> Verification:
    """For asking whether the graph agrees with the source at some sizes."""
    graph = _graph(state)
    return _verification(state, graph.run, graph)


def _graph(state: State) -> OnnxFile:
    job, host = state.job, state.workers.runtime.host
    if job.narrowing:
        return host(SimulatedFile, state.graph)
    return (
        host(OnnxFile, state.graph, job.device) if job.runs_graph else host(OnnxFile, state.graph)
    )


def _verification(
    state: State,
    run: Callable[[Feeds], Sequence[Array]],
    graph: OnnxFile | None,
    limits: Sequence[Constraint] = (),
    is_final: bool = False,
) -> Verification:
    """A change of precision is held to its budget at the end, and to the tolerances before."""
    job, signature = state.job, state.signature
    budgeted = Budgeted(job.narrowing.budget, signature) if job.narrowing and is_final else None
    may_narrow = any(finding.code == "narrowed" for finding in state.findings)
    perturbed = graph.perturbed if graph else None
    result = Result(run, dataflow_of(state.graph, state.proof), limits, may_narrow, perturbed)
    max_error = None if job.narrowing else job.max_error
    return Verification(state.reference, signature, result, max_error, budgeted)


def _compare(
    state: State, verification: Verification, cut: Callable[[Any, Signature], Any] = as_saved
) -> list[Finding]:
    job = state.job
    if verification.budgeted:
        found = verification.run(state.samples)
        state.fidelity = verification.budgeted.fidelity
    else:
        data = None if job.data is None else partial(cut, job.data)
        found = verification.run(data, job.tracing.require)
    state.trials, state.is_compared = tuple(verification.trials), verification.is_compared
    return found


def _located(
    found: list[Finding], verification: Verification, result: Side, *references: Side
) -> list[Finding]:
    """Give a mismatch the first node at which the two sides part."""
    if not found or found[0].code != "output-mismatch":
        return found
    feeds, dataflow = verification.last_feeds, verification.result.dataflow
    return [located(found[0], feeds, dataflow, result, references)]


def _explained(found: list[Finding], hidden: list[Limit], signature: Signature) -> list[Finding]:
    """A failure beyond a limit gets the limit's node. Otherwise the source shares the limits."""
    if not found or found[0].severity != "error":
        return [*found, *undeclared(hidden, signature)]
    sizes = found[0].witness
    broken = (
        each.finding for each in hidden if sizes and not all_of(each.constraints).holds(sizes)
    )
    cause = next(broken, found[0])
    return [replace(found[0], node=cause.node, source=cause.source)]
