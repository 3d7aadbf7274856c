"""The step that frees an ONNX model's fixed dims. Later steps take its result as the source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from dltypes import formats
from dltypes.converting import rewrite
from dltypes.converting.state import State
from dltypes.converting.verifying_unfrozen import verify_unfrozen
from dltypes.core.finding import Finding, has_error
from dltypes.core.ports import map_specs
from dltypes.core.signature import (
    Signature,
    name_anonymous_dims,
    substitute_symbols,
    without_unused_names,
    worth_stating,
)
from dltypes.core.spec import TensorSpec
from dltypes.errors import UsageError, listing
from dltypes.formats.onnx.fields import MODEL_FUNCTIONS
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.inference.proof import Proof, missing_weights, open_graph, prove_graph
from dltypes.inference.signatures import all_signatures
from dltypes.symbolic.constraint import bounds, describe
from dltypes.symbolic.dim import symbol, symbols_of
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write
from dltypes.unfreezing.constants import Constants
from dltypes.unfreezing.dims import FreedDims, declare_freely, frozen_symbols, readings
from dltypes.unfreezing.edits import Conflict, Plan
from dltypes.unfreezing.planning import plan_edits
from dltypes.unfreezing.tracking import EXPORT_AGAIN


def unfreeze(state: State) -> None:
    job, tracing = state.job, state.job.tracing
    rewrite.refuse_examples(tracing)
    state.stored = name_anonymous_dims(all_signatures(job.source)[0])
    state.report(missing_weights(state.stored))
    wanted, fixed = declare_freely(state.stored, tracing.declared, tracing.require)
    source = _as_plain_file(state)
    progress("inferring its shapes")
    proof = prove_graph(source, substitute_symbols(replace(wanted, constraints=()), fixed))
    assert proof is not None
    state.report(f for f in proof.findings if f.severity == "error" and not _is_mended(f))
    rewrite.require_tensors(proof)
    if not (fixed or frozen_symbols(proof) or tracing.declared):
        raise _nothing_to_free(state.stored)
    failures = []
    for plan in _plans(source, wanted, fixed, proof):
        found = [plan] if isinstance(plan, Finding) else _try(state, source, plan, proof)
        if not has_error(found):
            state.report(found)
            break
        failures.append(found)
    else:
        located = (found for found in reversed(failures) if found[-1].node)
        state.report(next(located, failures[0] if failures else [_no_traced_sizes(proof)]))
    if not job.only_unfreezes:
        freed = replace(tracing, declared=None, require=())
        state.job = replace(job, source=state.graph, tracing=freed)
        state.set_graph(state.graph)


def _is_mended(finding: Finding) -> bool:
    return finding.code == "false-declaration" and finding.witness is not None


def _nothing_to_free(stored: Signature) -> UsageError:
    name, spec = next(iter(stored.inputs.items()), ("x", None))
    example = (
        replace(spec, shape=(symbol("batch"), *spec.shape[1:])) if spec and spec.shape else None
    )
    hint = f"name the dims to free, as in --input '{name}={example or 'float32[batch, 3]'}'"
    return UsageError("--unfreeze has no dim to free", hint)


def _no_traced_sizes(proof: Proof) -> Finding:
    message = f"the size at which {listing(frozen_symbols(proof))} was exported cannot be found"
    hint = "convert the file with --input giving that size, and unfreeze the result"
    return Finding("cannot-unfreeze", message, hint)


def _as_plain_file(state: State) -> Path:
    """With its functions inlined, since each call may need other changes."""
    from dltypes.ir.redeclare import write_as_it_is

    path = state.job.source
    if not isinstance(path, Path):
        write_as_it_is(state.job.source, path := state.folder / "frozen.onnx")
    with open_graph(path) as opened:
        assert opened is not None
        has_functions = opened[0].has(MODEL_FUNCTIONS)
    if has_functions:
        _write_edited(path, None, inlined := state.folder / "inlined.onnx", state.job.destination)
        return inlined
    return path


def _plans(
    source: Path, wanted: Signature, fixed: Mapping[str, int], proof: Proof
) -> Iterator[Plan | Finding]:
    with open_graph(source) as opened, formats.about(source):
        assert opened is not None
        model, constants = read_graph_model(*opened), Constants(*opened)
        for freed in readings(wanted, fixed, proof, model.graph):
            progress(f"following {listing(sorted(freed.names))} through the graph")
            try:
                yield plan_edits(model, freed, constants)
            except Conflict as conflict:
                yield conflict.finding


def _try(state: State, source: Path, plan: Plan, source_proof: Proof) -> list[Finding]:
    """Write, prove and verify the result of one plan."""
    from dltypes.ir.redeclare import write_redeclared

    job, edited = state.job, state.folder / "edited.onnx"
    _write_edited(source, plan, edited, job.destination)
    progress("proving its shapes")
    proof = prove_graph(edited, _with_open_outputs(plan.freed))
    assert proof is not None
    if errors := _still_frozen(proof, plan.freed) or _held_by_an_input(proof, plan.freed):
        return errors
    path, weights_name = state.folder / "unfrozen.onnx", "unfrozen.data"
    if job.only_unfreezes:
        path, weights_name = state.first_file()
    state.signature = proof.signature
    limits = describe(worth_stating([*proof.signature.constraints, *proof.signature.assumed]))
    stated = rewrite.with_own_names(
        without_unused_names(proof.signature), state.stored, job.tracing
    )
    try:
        write_redeclared(edited, stated, limits, path, weights_name)
    except OSError as error:
        raise cannot_write(job.destination, error) from None
    state.set_graph(path, proof)
    doubts = [*proof.findings, *(each.finding for each in proof.limits)]
    found = [*plan.assumptions, *(each for each in doubts if each.severity == "note")]
    if job.verify:
        return [*found, *verify_unfrozen(state, source, plan, source_proof)]
    return found


def _with_open_outputs(freed: FreedDims) -> Signature:
    """Only a name of an output's own, for a size that values decide, is still true of it."""
    signature = freed.signature

    def opened(spec: TensorSpec) -> TensorSpec:
        own = (d if symbols_of(d) - {*signature.symbols} else None for d in spec.shape or ())
        return spec if spec.rank is None else replace(spec, shape=tuple(own))

    return replace(signature, outputs=map_specs(signature.outputs, lambda port: opened(port.spec)))


def _still_frozen(proof: Proof, freed: FreedDims) -> list[Finding]:
    found = [*proof.findings, *(limit.finding for limit in proof.limits)]
    error = next((f for f in found if f.severity == "error" and not _is_mended(f)), None)
    if error is None:
        return []
    cause = error.message
    for limit in proof.limits:
        if limit.finding is error:
            cause = f"the graph still only runs at `{' and '.join(describe(limit.constraints))}`"
    message = f"{listing(sorted(freed.names))} cannot be freed: {cause}"
    return [replace(error, code="cannot-unfreeze", message=message, hint=EXPORT_AGAIN)]


def _held_by_an_input(proof: Proof, freed: FreedDims) -> list[Finding]:
    """A dim that cannot grow is most likely in an input that the caller did not declare."""
    inputs = freed.signature.inputs
    for limit in proof.limits:
        for name, (_, high) in bounds(limit.constraints).items():
            size = freed.traced[name]
            holders = [own for own, spec in inputs.items() if size in (spec.shape or ())]
            holders = [own for own in holders if name not in inputs[own].symbols]
            if name in freed.names and high == size and holders:
                message = f"`{name}` cannot be freed: the graph only runs at `{name} <= {size}`"
                hint = f"if {listing(holders)} has that dim too, name it there with --input"
                return [replace(limit.finding, code="cannot-unfreeze", message=message, hint=hint)]
    return []


def _write_edited(source: Path, plan: Plan | None, path: Path, destination: Path | None) -> None:
    """With no plan, its functions are inlined."""
    from onnx_ir.passes.common import InlinePass

    from dltypes.ir.serialize import load_editable, save_as_it_is
    from dltypes.unfreezing.rewriting import apply_plan

    model, is_apart = load_editable(source)
    if plan:
        apply_plan(model, plan)
    else:
        InlinePass()(model)
    try:
        save_as_it_is(model, path, f"{path.stem}.data", apart=is_apart)
    except OSError as error:
        raise cannot_write(destination, error) from None
