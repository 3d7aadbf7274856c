"""The steps that give a graph the layout, the opset and the kernels that the caller asked for.

An exported graph is adapted while it is still in memory, so it is verified only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dltypes.converting.channels import Layout, put_channels_last
from dltypes.converting.state import Job, State
from dltypes.core.finding import Finding, TargetResult, has_error
from dltypes.core.signature import Signature
from dltypes.inference.proof import prove_graph
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write
from dltypes.verify.samples import split
from dltypes.verify.transposed import TransposedData, TransposedModel

if TYPE_CHECKING:
    import onnx_ir as ir


class Adapted(NamedTuple):
    findings: Sequence[Finding]
    layout: Layout
    is_changed: bool = False
    result: TargetResult | None = None


def adapt_model(model: ir.Model, signature: Signature, job: Job) -> tuple[ir.Model, Adapted]:
    """A graph whose precision is yet to change gets its opset now, and its kernels afterwards."""
    layout, findings = Layout({}, {}), list[Finding]()
    if job.channels_last:
        layout, findings = put_channels_last(model.graph, signature, job.channels_last)
    if not job.retargets:
        return model, Adapted(findings, layout)
    from dltypes.converting.retargeting import retarget

    progress(f"writing it for {job.deployment or f'opset {job.opset}'}")
    model, found, is_changed, result = retarget(
        model, layout.applied_to(signature), job.opset, job.deployment, job.narrowing is None
    )
    return model, Adapted([*findings, *found], layout, is_changed, result)


def adopt(state: State, adapted: Adapted) -> None:
    """From here on, the source and its data have the result's layout."""
    state.report(adapted.findings)
    state.target_result, layout = adapted.result, adapted.layout
    if layout.inputs or layout.outputs:
        outputs = {name: layout.outputs.get(name) for name in state.signature.outputs}
        state.reference = TransposedModel(state.reference, layout.inputs, outputs)
        state.source_signature, state.layout = state.signature, layout
        state.signature = layout.applied_to(state.signature)


def transpose_data(state: State) -> None:
    job = state.job
    if job.data is not None and state.layout and state.layout.inputs:
        split(job.data, state.source_signature)  # An error shows the shapes that were saved.
        state.job = replace(job, data=TransposedData(job.data, state.layout.inputs))


def adapt_source(state: State) -> None:
    """For a model that is ONNX already."""
    job, (path, weights_name) = state.job, state.first_file()
    signature = replace(state.declared, outputs=state.signature.outputs)
    adapted = _adapted(state, replace(job, source=None, data=None), signature, path, weights_name)
    adopt(state, adapted)
    if job.narrowing:
        state.set_graph(path)
        return
    state.set_graph(path, prove_graph(path, adapted.layout.applied_to(signature)))
    state.report(f for f in state.proof.findings if f.code == "invalid-graph")


def retarget_narrow_file(state: State) -> None:
    """A recipe may have raised the opset, or brought in dtypes that have no kernels."""
    job = state.job
    final = replace(job, source=None, data=None, narrowing=None, channels_last=())
    adapted = _adapted(state, final, state.signature, job.staged, job.weights_name)
    adopt(state, adapted)
    state.is_rewritten = adapted.is_changed
    state.set_graph(job.staged)


def _adapted(state: State, job: Job, signature: Signature, path: Path, weights: str) -> Adapted:
    return state.workers.runtime.call(_adapt_file, state.graph, signature, job, path, weights)


def _adapt_file(source: Path, signature: Signature, job: Job, path: Path, weights: str) -> Adapted:
    from dltypes.ir.serialize import load_editable, save_as_it_is

    model, is_apart = load_editable(source)
    model, adapted = adapt_model(model, signature, job)
    try:
        if not has_error(adapted.findings):
            save_as_it_is(model, path, weights, apart=is_apart)
    except OSError as error:
        raise cannot_write(job.destination, error) from None
    return adapted
