"""The steps that change a graph's precision, within a fidelity budget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes.converting.recipe_steps import WideModel, load_failures
from dltypes.converting.rewrite import prove_declared, require_tensors
from dltypes.converting.state import State
from dltypes.core.dtype import DTYPES, HALVES
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.inference.proof import Proof
from dltypes.precision.options import Narrowing, graph_file
from dltypes.protocols import Tracing
from dltypes.protocols.precision import Batch
from dltypes.verify.budget import Budget
from dltypes.verify.samples import hold_out, split

_PASS_DATA = "pass real inputs with --data, and several dozen at least"


def apply_recipe(state: State) -> None:
    job, source = state.job, state.proof
    assert job.narrowing is not None
    require_tensors(source)
    # What was found so far is about the source. A later step says these of the result itself.
    state.findings = [f for f in state.findings if f.code not in ("float64", "unverified")]
    state.trials, state.is_compared = (), False
    state.workers.runtime.release()
    file, widen = graph_file(state.graph, source), job.narrowing.dtype is not None
    wide = state.workers.runtime.host(WideModel, file, widen, source.analysis.is_random)
    is_last = job.target.name == "onnx" and not job.retargets
    path = job.staged if is_last else state.folder / "narrow.onnx"
    try:
        narrowing = _calibrated(state, wide, _with_fair_budget(job.narrowing, source))
        _write(state, wide, narrowing, path)
    except RunError as error:
        state.report([Finding("run-failed", error.message, error.hint or _PASS_DATA)])
    state.reference = wide
    state.set_graph(path)
    if job.target.name == "onnx":
        state.signature = state.proof.signature
        state.report(
            f for f in state.proof.findings if f.severity == "error" or f.code == "float64"
        )
        state.is_compared = state.precision is not None
    else:
        state.set_graph(
            path, prove_declared(state, path, Tracing(require=source.signature.assumed))
        )
    judged = narrowing.held_out or narrowing.calibration
    state.samples = [_retyped(batch, state.signature) for batch in judged]
    # The build is told of a dtype only if it is the one to apply it.
    left = narrowing.dtype if _is_left_to_target(state) else None
    state.job = replace(job, narrowing=replace(narrowing, dtype=left))


def _is_left_to_target(state: State) -> bool:
    assert state.job.narrowing is not None
    return str(state.job.narrowing.dtype) in state.job.target.quantizes_to


def _calibrated(state: State, wide: WideModel, narrowing: Narrowing) -> Narrowing:
    """With its calibration and held-out samples, and the source's baseline on those."""
    job, signature = state.job, state.proof.signature
    is_searched = narrowing.dtype is not None and (narrowing.dtype.bits or 0) < 32
    batches: Sequence[Batch] = ()
    if job.data is not None:
        batches = split(job.data, signature)
    elif is_searched or job.verify:
        batches = wide.generate(signature)
    calibration, held_out = hold_out(batches) if is_searched else (batches, [])
    sampled = replace(narrowing, calibration=calibration, held_out=held_out, verify=job.verify)
    sampled = replace(sampled, target=job.deployment.name if job.deployment else None)
    if isinstance(measured := wide.with_baseline(sampled), Finding):
        state.report([measured])
        return sampled
    if job.data is None and is_searched:
        message = (
            f"what can be {narrowing.dtype} was chosen on generated inputs; "
            "real ones may overflow, or lose more"
        )
        state.report([Finding("few-samples", message, _PASS_DATA)])
    return measured


def _write(state: State, wide: WideModel, narrowing: Narrowing, path: Path) -> None:
    """Write the narrow ONNX file, or a float32 one for a target whose own converter narrows it."""
    job, is_left = state.job, _is_left_to_target(state)
    now = replace(narrowing, dtype=DTYPES["float32"], verify=False) if is_left else narrowing
    found, state.precision = wide.write(now, path, job.weights_name, job.destination)
    risks = wide.risks_on_a_gpu(narrowing) if is_left and narrowing.dtype in HALVES else []
    state.report([*found, *risks])
    if job.target.name == "onnx" and job.device.kind == "cpu" and not job.deployment:
        state.report(state.workers.runtime.call(load_failures, path))


def summarize_precision(state: State) -> None:
    if (precision := state.precision) is None:
        return
    state.precision = replace(
        state.fidelity.stated_in(precision) if state.fidelity else precision,
        is_generated=state.job.data is None,
        bytes_before=_size(state.folder.glob("source.*")),
        bytes_after=_size(state.job.staged.parent.rglob("*")) or None,
    )
    if not state.precision.judged:
        message = "too few samples were left to judge it on any that calibration had not used"
        state.report([Finding("few-samples", message, _PASS_DATA)])


def _with_fair_budget(narrowing: Narrowing, source: Proof) -> Narrowing:
    """Where 16-bit floats remain, float32's own budget cannot be met."""
    outputs = [spec.dtype for spec in source.signature.outputs.values() if not narrowing.cast_io]
    left = {str(dtype) for dtype in (outputs if narrowing.dtype else [source.coarsest_float])}
    half = next((name for name in ("bfloat16", "float16") if name in left), None)
    is_usual = narrowing.budget == Budget.usual("float32")
    return replace(narrowing, budget=Budget.usual(half)) if half and is_usual else narrowing


def _retyped(batch: Any, signature: Signature) -> Any:
    return replace(batch, dtypes={name: spec.dtype for name, spec in signature.inputs.items()})


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
