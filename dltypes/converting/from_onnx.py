"""Write an ONNX model again, with the caller's input dims and the inferred output shapes."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from dltypes.converting.jobs import UNVERIFIED, Job, Outcome, has_error, run_file
from dltypes.converting.onnx_file import OnnxFile
from dltypes.core.declare import declare
from dltypes.core.finding import Finding
from dltypes.core.signature import (
    Signature,
    name_anonymous_dims,
    without_unused_names,
    worth_stating,
)
from dltypes.errors import UsageError, listing
from dltypes.inference.limits import undeclared
from dltypes.inference.proof import Proof, missing_weights, prove_graph
from dltypes.inference.signatures import all_signatures
from dltypes.ir.live import as_file
from dltypes.protocols import Tracing
from dltypes.symbolic.constraint import all_of, describe
from dltypes.symbolic.dim import Expr
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write


def examine(job: Job) -> tuple[Signature, Signature, Proof | None, list[Finding]]:
    """The model's signature as stored and as declared, its proof, and what is wrong with it."""
    if job.tracing.examples is not None or job.tracing.dynamic_shapes is not None:
        raise UsageError(
            "an ONNX model is not traced", "give `inputs` as specs, and tensors as `data`"
        )
    stored = name_anonymous_dims(all_signatures(job.source)[0])
    if absent := missing_weights(stored):
        return stored, stored, None, absent
    signature = declare(stored, job.tracing.declared, job.tracing.require)
    progress("inferring its shapes")
    proof = prove_graph(job.source, signature)
    assert proof is not None
    # A false output shape is what this mends.
    findings = [f for f in proof.findings if f.code != "false-declaration" or f.witness is None]
    return stored, signature, proof, [*findings, *undeclared(proof.limits, signature)]


def require_tensors(job: Job, proof: Proof) -> None:
    ports = (*proof.signature.inputs.items(), *proof.signature.outputs.items())
    if job.verify and (others := [name for name, spec in ports if spec.sequence]):
        hint = "call convert_model with verify=False"
        raise UsageError(f"only tensors can be compared, and {listing(others)} is a sequence", hint)


def run(job: Job) -> Outcome:
    stored, signature, proof, findings = examine(job)
    if proof is None or has_error(findings):
        return Outcome(tuple(findings))
    require_tensors(job, proof)
    from dltypes.ir import redeclare as writer

    limits = describe(worth_stating([*signature.constraints, *signature.assumed]))
    try:
        restated = _with_own_names(without_unused_names(proof.signature), stored, job.tracing)
        writer.write_restated(job.source, restated, limits, job.staged, job.weights_name)
    except OSError as error:
        raise cannot_write(job.destination, error) from None
    if not job.verify:
        return Outcome((*findings, UNVERIFIED))
    outcome = _verify(job, proof)
    return replace(outcome, findings=(*findings, *outcome.findings))


def _with_own_names(result: Signature, stored: Signature, tracing: Tracing) -> Signature:
    """A dim such as `batch size` keeps that text, unless it was renamed or is computed with."""
    dims = (
        dim
        for spec in (*result.inputs.values(), *result.outputs.values())
        for dim in spec.shape or ()
    )
    taken = {
        name for dim in dims if isinstance(dim, Expr) and not dim.symbol for name in dim.symbols
    }
    taken |= {
        *(tracing.declared.symbols if tracing.declared else ()),
        *all_of(tracing.require).symbols,
    }
    texts = stored.provenance.stored_names.items()
    kept = {name: text for name, text in texts if name not in taken and text != "?"}
    return replace(result, provenance=replace(result.provenance, stored_names=kept))


def _verify(job: Job, proof: Proof) -> Outcome:
    from dltypes.verify.dataflow import dataflow_of
    from dltypes.verify.verification import Result, Verification

    with ExitStack() as stack:
        path, is_random = as_file(job.source, stack), proof.analysis.is_random
        old = OnnxFile(path, stack, run_file, is_random).started()
        new = OnnxFile(job.staged, stack, run_file, is_random, job.device).started()
        result = Result(new.run, dataflow_of(path, proof), graph=old)
        verification = Verification(old, proof.signature, result, job.max_error)
        findings = verification.run(job.data, job.tracing.require)
    return Outcome(tuple(findings), tuple(verification.trials), True)


def on_device(job: Job, proof: Proof) -> Outcome:
    """Hold a narrow model to its budget in the device's own kernels."""
    from dltypes.verify.budgeted import Budgeted
    from dltypes.verify.dataflow import dataflow_of
    from dltypes.verify.verification import Result, Verification

    assert job.narrowing is not None
    budgeted = Budgeted(job.narrowing.budget, proof.signature)
    with ExitStack() as stack:
        old = OnnxFile(job.source, stack, job.run_onnx).started()
        new = OnnxFile(job.source, stack, run_file, False, job.device).started()
        result = Result(new.run, dataflow_of(job.source, proof))
        verification = Verification(old, proof.signature, result, None, budgeted)
        findings = verification.run(job.data)
    return Outcome(tuple(findings), tuple(verification.trials), True, fidelity=budgeted.fidelity)
