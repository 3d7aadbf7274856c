"""Convert through ONNX to torch, JAX, TensorFlow or a runtime, and compare with the source."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dltypes.converting.hub import Hub, open_hub
from dltypes.converting.jobs import UNVERIFIED, Job, Outcome, export_failed, has_error
from dltypes.converting.making import Maker, Plan, Reloaded
from dltypes.converting.remote import hosted
from dltypes.converting.ties import tied
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.core.finding import Finding
from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, input_domain, worth_stating
from dltypes.core.spec import TensorSpec
from dltypes.errors import RunError, listing
from dltypes.files import read_signatures
from dltypes.protocols import Array, Feeds
from dltypes.protocols.manifest import Target
from dltypes.symbolic.constraint import describe

if TYPE_CHECKING:
    from dltypes.verify.verification import Verification


def run(job: Job, target: Target, load: bool) -> Outcome:
    with ExitStack() as stack:
        folder = stack.enter_context(job.scratch_folder())
        try:
            return _convert(job, target, load, folder, stack)
        except RunError as error:
            return export_failed(error)


def _convert(job: Job, target: Target, load: bool, folder: Path, stack: ExitStack) -> Outcome:
    hub, findings = open_hub(job, folder, stack)
    if hub is None:
        return Outcome(tuple(findings))
    signature, ties = (hub.signature, []) if not target.names_dims else tied(hub.signature)
    file = job.staged if job.destination else None
    plan = Plan(hub.path, signature, hub.dims, target, job.device, file, folder, job.narrowing)
    # A user's own lowerings, and a live result, are in this process.
    local = Maker(plan) if load else None
    with ExitStack() as making:
        made = (
            local or hosted(making, str(target.runtime or target.framework), Maker, plan)
        ).make()
    findings += [*ties, *made.findings]
    if has_error(findings):
        return Outcome(tuple(findings))
    built = local.built if local and not target.runtime else None
    stored = read_signatures(file)[0] if file and target.name != "tvm" else None
    findings += _losses(signature, stored, target) if file else []
    model, params = (built.model, built.params) if built else (None, None)
    is_narrowed = any(finding.code == "narrowed" for finding in findings)
    narrowed = built.narrowed if built and is_narrowed else ()
    described = stored or _in_32_bits(signature, narrowed)
    outcome = Outcome((*findings, UNVERIFIED), (), False, described, model, params, made.precision)
    if not job.verify:
        return outcome
    result = (
        local if local and not file else hosted(stack, f"the {target.name} model", Reloaded, plan)
    )
    verification = _verification(job, hub, signature, result, is_narrowed)
    found = verification.run(job.data, () if job.narrowing else job.tracing.require)
    if found and found[0].code == "output-mismatch" and not job.narrowing:
        maker = local or hosted(stack, str(target.runtime or target.framework), Maker, plan)
        found = [_located(found[0], hub, maker, verification)]
    trials = tuple(verification.trials)
    fidelity = verification.budgeted.fidelity if verification.budgeted else None
    return replace(
        outcome,
        findings=(*findings, *found),
        trials=trials,
        is_compared=verification.is_compared,
        fidelity=fidelity,
    )


def _in_32_bits(signature: Signature, names: Collection[str]) -> Signature:
    """As JAX has it in its default mode."""
    if not names:
        return signature

    def narrowed(port: Port) -> TensorSpec:
        if port.name not in names:
            return port.spec
        dtypes = frozenset(NARROWED_BY_JAX.get(dtype, dtype) for dtype in port.spec.dtypes)
        return replace(port.spec, dtypes=dtypes)

    sides = ("inputs", "outputs", "parameters")
    inputs, outputs, parameters = (map_specs(getattr(signature, side), narrowed) for side in sides)
    return replace(signature, inputs=inputs, outputs=outputs, parameters=parameters)


def _verification(
    job: Job, hub: Hub, signature: Signature, result: Maker | Reloaded, is_narrowed: bool
) -> Verification:
    from dltypes.verify.budgeted import Budgeted
    from dltypes.verify.dataflow import dataflow_of
    from dltypes.verify.verification import Result, Verification

    def run(feeds: Feeds) -> Sequence[Array]:
        return result.call([feeds[name] for name in signature.inputs])

    dataflow = dataflow_of(hub.path, hub.proof)
    converted = Result(run, dataflow, (), is_narrowed, hub.graph)
    budgeted = Budgeted(job.narrowing.budget, signature) if job.narrowing else None
    return Verification(hub.source, signature, converted, job.max_error, budgeted)


def _located(mismatch: Finding, hub: Hub, maker: Maker, verification: Verification) -> Finding:
    from dltypes.verify.locating import Side, located

    def tensors(feeds: Feeds) -> Feeds:
        return maker.tensors([feeds[name] for name in verification.signature.inputs])

    result = Side("the target, run eagerly", tensors)
    references = [Side("the source", hub.source.tensors), Side("ONNX Runtime", hub.graph.tensors)]
    return located(
        mismatch, verification.last_feeds, verification.result.dataflow, result, references
    )


def _losses(wanted: Signature, stored: Signature | None, target: Target) -> list[Finding]:
    """What the file does not say of the signature."""
    findings = []
    limits = worth_stating(input_domain(wanted, with_assumed=False))
    if limits and not target.enforces_limits:
        message = f"a model for {target.name} does not enforce {listing(describe(limits))}"
        findings.append(Finding("lost-limit", message, "keep callers within it"))
    if stored is None:
        return findings
    for own, kept in ((wanted.inputs, stored.inputs), (wanted.outputs, stored.outputs)):
        if lost := [name for name in own if name not in kept]:
            message = f"the file has {listing(n for n in kept if n not in own)} for {listing(lost)}"
            findings.append(Finding("lost-name", message, "use those, or go by position", lost[0]))
    invented = {name for name, text in wanted.provenance.stored_names.items() if text == "?"}
    if lost := [name for name in wanted.symbols if name not in {*stored.symbols, *invented}]:
        message = (
            f"the dims {listing(lost)} stay dynamic, and the file has no place for their names"
        )
        findings.append(Finding("lost-name", message, "keep the names in a contract"))
    return findings
