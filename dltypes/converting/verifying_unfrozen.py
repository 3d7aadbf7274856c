"""Hold an unfrozen graph to its source, which runs only at the sizes that it was exported at."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dltypes.converting.state import State
from dltypes.core.finding import Finding, has_error
from dltypes.core.signature import Signature
from dltypes.errors import RunError, listing
from dltypes.inference.proof import Proof
from dltypes.protocols import Runnable
from dltypes.symbolic.constraint import Constraint, all_of, equal
from dltypes.symbolic.dim import symbol
from dltypes.system.progress import progress
from dltypes.unfreezing.edits import Plan
from dltypes.unfreezing.parts import InParts
from dltypes.unfreezing.tracking import EXPORT_AGAIN
from dltypes.verify.compare import shape_surprise
from dltypes.verify.data import fit
from dltypes.verify.dataflow import Dataflow, dataflow_of
from dltypes.verify.inputs import InputGenerator
from dltypes.verify.onnx_file import OnnxFile
from dltypes.verify.plan import Planner
from dltypes.verify.samples import Batch, as_saved
from dltypes.verify.verification import Result, Verification


def verify_unfrozen(state: State, path: Path, plan: Plan, source_proof: Proof) -> list[Finding]:
    """At the old sizes, then at other batch sizes. At other lengths it can only be run."""
    job, freed, same_noise = state.job, plan.freed, state.proof.analysis.is_random
    source = state.workers.runtime.host(OnnxFile, path, same_noise=same_noise)
    written = state.workers.result.host(OnnxFile, state.graph, job.device, same_noise)
    # The source's own limits hold for the dims that were dynamic already.
    shared = [c for c in source_proof.signature.constraints if c.symbols.isdisjoint(freed.names)]

    def pinned(names: Iterable[str], others: Iterable[Constraint]) -> Signature:
        pins = {name: freed.traced[name] for name in names}
        kept = (part for part in others if part.symbols.isdisjoint(pins))
        fixed = (equal(symbol(name), size) for name, size in pins.items())
        return replace(state.signature, constraints=(*fixed, *kept), assumed=())

    rounds: list[tuple[Runnable, Signature]] = [(source, pinned(freed.names, shared))]
    if freed.batch:
        limits = [*shared, *state.signature.constraints]
        rounds.append((InParts(source, plan), pinned(freed.lengths, limits)))
    dataflow = dataflow_of(state.graph, state.proof)
    perturbed = state.workers.runtime.host(OnnxFile, state.graph).perturbed
    result, found = Result(written.run, dataflow, graph=perturbed), list[Finding]()
    state.trials = ()
    for reference, signature in rounds:
        # Noise for a whole batch is not that for its parts, so the source must draw its own.
        if same_noise and reference is not source:
            reference = InParts(state.workers.runtime.host(OnnxFile, path), plan)
        verification = Verification(
            reference, signature, result, None if job.narrowing else job.max_error
        )
        is_last = signature is rounds[-1][1]
        found += verification.run(_comparable_data(state, signature) if is_last else None)
        new = (t for t in verification.trials if t not in state.trials)
        state.trials, state.is_compared = (*state.trials, *new), verification.is_compared
        if has_error(found):
            return [_explained(found[-1], plan, is_in_parts=reference is not source)]
    if freed.lengths:
        found += _run_at_other_lengths(state, written, plan, dataflow)
    return list({(f.code, f.message): f for f in found}.values())


def _comparable_data(state: State, signature: Signature) -> list[Batch] | None:
    """The caller's batches that have the old lengths."""
    if state.job.data is None:
        return None
    whole, limits = replace(state.signature, constraints=()), all_of(signature.constraints)
    batches = as_saved(state.job.data, whole)
    return [
        each for each in batches if limits.holds(fit(each.label, each.load(), whole)[1])
    ] or None


def _explained(error: Finding, plan: Plan, is_in_parts: bool) -> Finding:
    if not is_in_parts or error.blames_source:
        return error
    message = (
        f"`{plan.freed.batch}` cannot be freed: beside the source run on each part, {error.message}"
    )
    hint = f"the rows may depend on each other or on their place; {EXPORT_AGAIN}"
    return replace(error, code="cannot-unfreeze", message=message, hint=hint)


def _run_at_other_lengths(
    state: State, written: Runnable, plan: Plan, dataflow: Dataflow
) -> list[Finding]:
    signature, freed = state.signature, plan.freed
    old = {name: freed.traced[name] for name in freed.lengths}
    generator = InputGenerator(signature, written, None, dataflow)
    for case in Planner(signature, {}, dataflow).cases():
        where = ", ".join(f"{name} = {size}" for name, size in case.sizes.items())
        progress(f"running it at {where}")
        try:
            outputs = generator.run_source(case.sizes, allow_nan=True)[1]
            problem = shape_surprise(signature, case.sizes, outputs)
        except RunError as error:
            problem = error.message
        if problem and case.expected:
            message = f"{listing(old)} cannot be freed: at {where}, {problem}"
            return [Finding("cannot-unfreeze", message, EXPORT_AGAIN, witness=dict(case.sizes))]
    sizes = " and ".join(f"{name} = {size}" for name, size in old.items())
    message = f"values were compared only at {sizes}, since the source runs at no other size"
    hint = "if you have the original model, compare the result with it at another size"
    return [Finding("untested-size", message, hint)]
