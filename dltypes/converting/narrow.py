"""Convert with a change of precision: to ONNX as it is, then to the dtype, then to the target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dltypes.converting import from_onnx, narrow_steps, onward
from dltypes.converting.jobs import UNVERIFIED, Job, Outcome, has_error, load_model
from dltypes.core.device import CPU
from dltypes.core.dtype import DTYPES, HALVES
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.files import read_signatures
from dltypes.inference.proof import Proof, prove_file
from dltypes.precision.options import GraphFile, Narrowing, graph_file
from dltypes.protocols import Tracing
from dltypes.protocols.manifest import Target
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.worker import Worker

_PASS_DATA = "pass real inputs with --data, and several dozen at least"


def run(job: Job, target: Target, load: bool, to_onnx: Callable[[Job, bool], Outcome]) -> Outcome:
    with job.scratch_folder() as folder:
        first = to_onnx(_as_it_is(job, folder / "source.onnx"), False)
        # A later step says these of the result itself.
        stale = ("unverified", "float64", *["lost-limit"] * (target.name != "onnx"))
        findings = [finding for finding in first.findings if finding.code not in stale]
        if has_error(findings):
            return Outcome(tuple(findings), first.trials)
        try:
            outcome = _narrow(job, target, load, folder)
        except RunError as error:
            outcome = Outcome((Finding("run-failed", error.message, error.hint or _PASS_DATA),))
    distinct = {(f.code, f.message): f for f in (*findings, *outcome.findings)}
    return replace(outcome, findings=tuple(distinct.values()))


def _as_it_is(job: Job, path: Path) -> Job:
    from dltypes.verify.samples import first_batch

    return replace(
        job,
        staged=path,
        weights_name="source.data",
        data=None if job.data is None else partial(first_batch, job.data),
        verify=job.verify and job.framework != "onnx",
        max_error=None,
        device=CPU,
        narrowing=None,
        run_onnx=narrow_steps.run_faithfully,
        carries_nan=not (job.narrowing and str(job.narrowing.dtype) == "int8"),
    )


def _narrow(job: Job, target: Target, load: bool, folder: Path) -> Outcome:
    source = prove_file(folder / "source.onnx")
    from_onnx.require_tensors(replace(job, verify=True), source)
    wide = graph_file(folder / "source.onnx", source)
    path = job.staged if target.name == "onnx" else folder / "narrow.onnx"
    with Worker("ONNX Runtime") as worker:
        narrowing, findings = _with_samples(job, wide, source.signature, worker)
        narrowing = _with_fair_budget(narrowing, source)
        measured = worker.call(narrow_steps.with_baseline, wide, narrowing)
        if isinstance(measured, Finding):
            return Outcome((measured,))
        narrowing = measured
        found, precision = _write(replace(job, narrowing=narrowing), target, wide, path, worker)
    if has_error(findings := [*findings, *found]):
        return Outcome(tuple(findings))
    result = prove_file(path)
    findings += [f for f in result.findings if f.severity == "error" or f.code == "float64"]
    if has_error(findings):
        return Outcome(tuple(findings))
    judged, is_random = narrowing.held_out or narrowing.calibration, source.analysis.is_random
    last = replace(
        job,
        framework="onnx",
        source=path,
        tracing=Tracing(require=source.signature.assumed),
        data=[_retyped(batch, result.signature) for batch in judged],
        narrowing=narrowing if _is_left_to(target, narrowing) else replace(narrowing, dtype=None),
        run_onnx=partial(narrow_steps.run_source, wide, narrowing.dtype is not None, is_random),
    )
    if target.name == "onnx":
        outcome = _as_onnx(last, result, load, is_measured=precision is not None)
    else:
        outcome = onward.run(last, target, load)
    findings += outcome.findings
    outcome = replace(outcome, findings=tuple(findings), precision=outcome.precision or precision)
    return outcome if has_error(findings) else _with_totals(outcome, job, folder)


def _is_left_to(target: Target, narrowing: Narrowing) -> bool:
    return str(narrowing.dtype) in target.quantizes_to


def _write(job: Job, target: Target, wide: GraphFile, path: Path, worker: Worker) -> Measured:
    """The narrow ONNX file, or a float32 one for a target whose own converter narrows it."""
    assert job.narrowing is not None
    narrowing = now = job.narrowing
    if _is_left_to(target, narrowing):
        now = replace(narrowing, dtype=DTYPES["float32"], verify=False)
    found, precision = worker.call(
        narrow_steps.write, wide, now, path, job.weights_name, job.destination
    )
    if now is not narrowing and narrowing.dtype in HALVES:
        found = [*found, *worker.call(narrow_steps.risks_on_a_gpu, wide, narrowing)]
    if target.name == "onnx" and job.device.kind == "cpu" and not has_error(found):
        found = [*found, *worker.call(narrow_steps.loading, path)]
    return Measured(found, precision)


def _as_onnx(job: Job, result: Proof, load: bool, is_measured: bool) -> Outcome:
    """On the CPU, it was judged as it was written."""
    if job.verify and job.device.kind != "cpu":
        outcome = from_onnx.on_device(job, result)
    else:
        outcome = Outcome(() if job.verify else (UNVERIFIED,), (), is_measured)
    model = load_model(job.source) if load else None
    return replace(outcome, signature=read_signatures(job.source)[0], model=model)


def _with_totals(outcome: Outcome, job: Job, folder: Path) -> Outcome:
    if (precision := outcome.precision) is None:
        return outcome
    precision = replace(
        outcome.fidelity.stated_in(precision) if outcome.fidelity else precision,
        is_generated=job.data is None,
        bytes_before=_size(folder.glob("source.*")),
        bytes_after=_size(job.staged.parent.rglob("*")) or None,
    )
    message = "too few samples were left to judge it on any that calibration had not used"
    few = () if precision.judged else (Finding("few-samples", message, _PASS_DATA),)
    return replace(outcome, findings=(*outcome.findings, *few), precision=precision)


def _with_samples(
    job: Job, wide: GraphFile, signature: Signature, worker: Worker
) -> tuple[Narrowing, list[Finding]]:
    from dltypes.verify.samples import hold_out, split

    assert job.narrowing is not None
    narrowing, findings = replace(job.narrowing, verify=job.verify), []
    is_searched = narrowing.dtype is not None and (narrowing.dtype.bits or 0) < 32
    batches: Sequence[Batch]
    if job.data is not None:
        batches = split(job.data, signature)
    elif is_searched or job.verify:
        batches = worker.call(narrow_steps.generate, wide, signature)
    else:
        return narrowing, []
    if job.data is None and is_searched:
        message = (
            f"what can be {narrowing.dtype} was chosen on generated inputs; "
            "real ones may overflow, or lose more"
        )
        findings.append(Finding("few-samples", message, _PASS_DATA))
    calibration, held_out = hold_out(batches) if is_searched else (batches, [])
    return replace(narrowing, calibration=calibration, held_out=held_out), findings


def _with_fair_budget(narrowing: Narrowing, source: Proof) -> Narrowing:
    """Where 16-bit floats remain, float32's own budget cannot be met."""
    from dltypes.verify.budget import Budget

    outputs = [spec.dtype for spec in source.signature.outputs.values() if not narrowing.cast_io]
    left = {str(dtype) for dtype in (outputs if narrowing.dtype else [source.coarsest_float])}
    half = next((name for name in ("bfloat16", "float16") if name in left), None)
    is_usual = narrowing.budget == Budget.usual("float32")
    return replace(narrowing, budget=Budget.usual(half)) if half and is_usual else narrowing


def _retyped(batch: Any, signature: Signature) -> Any:
    return replace(batch, dtypes={name: spec.dtype for name, spec in signature.inputs.items()})


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
