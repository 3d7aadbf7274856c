"""Export a source model to ONNX and verify the result. For a file, this runs in a worker."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from dltypes.converting.hub import prove_export
from dltypes.converting.jobs import (
    UNVERIFIED,
    Job,
    Outcome,
    export_failed,
    has_error,
    opened,
)
from dltypes.converting.onnx_file import OnnxFile
from dltypes.converting.traced_limits import without_needless_limits
from dltypes.core.declare import declare
from dltypes.core.finding import Finding, Trial
from dltypes.core.signature import (
    Signature,
    limits_on_inputs,
    worth_stating,
)
from dltypes.errors import RunError, listing
from dltypes.inference.limits import Limit, undeclared
from dltypes.protocols import SourceModel
from dltypes.symbolic.constraint import Constraint, all_of, describe, simple_bound
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write


def run(job: Job) -> Outcome:
    progress("loading the model")
    try:
        with opened(job) as source:
            return _convert(job, source)
    except RunError as error:
        return export_failed(error)


def _convert(job: Job, source: SourceModel) -> Outcome:
    from dltypes.ir import serialize as writer
    from dltypes.ir.interface import conform
    from dltypes.ir.workarounds import apply_workarounds
    from dltypes.verify.dataflow import dataflow_of
    from dltypes.verify.locating import Side, located
    from dltypes.verify.verification import Result, Verification

    signature = declare(source.signature, job.tracing.declared, job.tracing.require)
    with ExitStack() as stack:
        written = OnnxFile(job.staged, stack, job.run_onnx, False, job.device)
        if job.verify:
            written.started()
        progress("exporting to ONNX")
        model = source.export_onnx()
        if has_error(source.findings):
            return Outcome(tuple(source.findings))
        apply_workarounds(model, job.carries_nan)
        findings = [*source.findings, *conform(model, signature)]

        def save(limits: list[Constraint]) -> None:
            progress("saving it")
            try:
                writer.save(model, job.staged, describe(limits), job.weights_name)
            except OSError as error:
                raise cannot_write(job.destination, error) from None

        save(limits := _limits(signature, ()))
        if not job.verify:
            return Outcome((*findings, UNVERIFIED, *_lost_limits(limits)))
        progress("proving its shapes")
        proof, hidden = prove_export(job.staged, signature)
        dataflow = dataflow_of(job.staged, proof)
        proved = [part for limit in hidden for part in limit.constraints]
        result = Result(written.run, dataflow, proved, graph=written)
        verification = Verification(source, signature, result, job.max_error)
        found = _explained(verification.run(job.data, job.tracing.require), hidden, signature)
        if found and found[0].code == "output-mismatch" and not found[0].node:
            sides = Side("ONNX Runtime", written.tensors), [Side("the source", source.tensors)]
            found = [located(found[0], verification.last_feeds, dataflow, *sides)]
        findings += found
        if source.is_eager and not has_error(findings):
            signature = without_needless_limits(signature, job.tracing, verification.agrees_at)
    trials = tuple(verification.trials)
    if has_error(findings):
        return Outcome(tuple(findings), trials)
    if (remaining := _limits(signature, trials)) != limits:
        save(remaining)
    return Outcome((*findings, *_lost_limits(remaining)), trials, verification.is_compared)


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


def _limits(signature: Signature, trials: tuple[Trial, ...]) -> list[Constraint]:
    """The source's limits, without those that it only assumed and a trial showed needless."""
    assumed = limits_on_inputs(signature, signature.assumed)
    standing = [limit for limit in assumed if all(limit.holds(trial.sizes) for trial in trials)]
    return worth_stating([*limits_on_inputs(signature, signature.constraints), *standing])


def _lost_limits(limits: list[Constraint]) -> list[Finding]:
    # `past >= 0` is recorded to say that the dim may be empty, and rules nothing out.
    limits = [limit for limit in limits if (simple_bound(limit) or ())[1:] != (0, None)]
    message = f"ONNX does not enforce {listing(describe(limits))}; the file's metadata records it"
    return [Finding("lost-limit", message, "keep callers within it")] if limits else []
