"""The steps for a model that is ONNX already: prove it, and write it with the caller's dims."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes.converting.state import State
from dltypes.core.declare import declare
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
from dltypes.protocols import Tracing
from dltypes.symbolic.constraint import all_of, describe
from dltypes.symbolic.dim import Expr
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write
from dltypes.unfreezing.hints import with_unfreeze_hints
from dltypes.verify.onnx_file import NewerOnnxFile, OnnxFile


def read(state: State) -> None:
    job = state.job
    refuse_examples(job.tracing)
    proof = prove_declared(state, job.source, job.tracing, state.known_proof)
    if job.verify and not job.narrowing:
        require_tensors(proof)
    path = job.source if isinstance(job.source, Path) else state.folder / "live.onnx"
    if path is not job.source and (not job.runs_graph or (job.verify and not job.narrowing)):
        from dltypes.ir.redeclare import write_as_it_is

        write_as_it_is(job.source, path)
    state.set_graph(path, proof)
    # ONNX Runtime can be given the same noise on both sides. Another framework cannot.
    same_noise = job.runs_graph and proof.analysis.is_random
    kind = NewerOnnxFile if job.retargets else OnnxFile
    state.reference = state.workers.runtime.host(kind, path, same_noise=same_noise)


def refuse_examples(tracing: Tracing) -> None:
    if tracing.examples is not None or tracing.dynamic_shapes is not None:
        raise UsageError(
            "an ONNX model is not traced", "give `inputs` as specs, and tensors as `data`"
        )


def prove_declared(state: State, model: Any, tracing: Tracing, known: Proof | None = None) -> Proof:
    """Prove the model for the declared sizes, and report what is wrong with it."""
    state.stored = name_anonymous_dims(all_signatures(model)[0])
    state.report(missing_weights(state.stored))
    state.declared = declare(state.stored, tracing.declared, tracing.require)
    progress("inferring its shapes")
    proof = known or prove_graph(model, state.declared)
    assert proof is not None
    state.signature = proof.signature
    # A conversion mends a false output shape.
    findings = (f for f in proof.findings if f.code != "false-declaration" or f.witness is None)
    found = [*findings, *undeclared(proof.limits, state.declared)]
    state.report(with_unfreeze_hints(found, model, state.declared, proof))
    return proof


def require_tensors(proof: Proof) -> None:
    ports = (*proof.signature.inputs.items(), *proof.signature.outputs.items())
    if others := [name for name, spec in ports if spec.sequence]:
        hint = "call convert_model with verify=False"
        raise UsageError(f"only tensors can be compared, and {listing(others)} is a sequence", hint)


def rewrite(state: State) -> None:
    """Write the model again, with the caller's input dims and the inferred output shapes."""
    from dltypes.ir.redeclare import write_redeclared

    job, declared, (path, weights_name) = state.job, state.declared, state.first_file()
    if job.adapts:  # That step writes the file itself.
        path, weights_name = state.folder / "declared.onnx", "declared.data"
    limits = describe(worth_stating([*declared.constraints, *declared.assumed]))
    signature = with_own_names(without_unused_names(state.signature), state.stored, job.tracing)
    try:
        write_redeclared(job.source, signature, limits, path, weights_name)
    except OSError as error:
        raise cannot_write(job.destination, error) from None
    if not job.narrowing:
        state.set_graph(path, state.proof)
    elif declared.constraints == state.stored.constraints:
        state.keep_proof(path)
    else:  # The file only records the caller's limits, and the recipe may go beyond them.
        state.set_graph(path)


def with_own_names(result: Signature, stored: Signature, tracing: Tracing) -> Signature:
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
