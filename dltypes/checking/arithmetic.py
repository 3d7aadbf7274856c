"""Judge a model in float16 or bfloat16, as a device that has those types would run it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dltypes import precision as recipes
from dltypes.checking.as_onnx import RUNNERS, Export, as_file
from dltypes.checking.confirm import cannot_run
from dltypes.core.dtype import HALVES, DType
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.signature_json import parameter_totals
from dltypes.errors import RunError, UsageError
from dltypes.exchange import specs
from dltypes.inference.proof import Proof
from dltypes.precision.options import GraphFile, graph_file
from dltypes.protocols.precision import Batch, Measured
from dltypes.system import packages
from dltypes.system.worker import Worker

if TYPE_CHECKING:
    from dltypes.precision.loaded import LoadedModel

# The most weights that `check` reads, and runs, unless it is asked to.
MAX_READ, MAX_RUN = 2 << 30, 256 << 20
_GENERATED_BATCHES = 4
_PASS_DATA = "pass real inputs with --data"


def judge_arithmetic(
    source: Any,
    model: Signature,
    proof: Proof | None,
    known: Sequence[Finding],
    data: Any,
    dtype: Any,
    export: Export,
) -> Measured:
    is_asked = data is not None or dtype is not None
    narrow = None if dtype is None else specs.dtype(dtype)
    if narrow is not None and narrow not in HALVES:
        hint = f"`dltypes convert --dtype {narrow}` judges its own result"
        raise UsageError(f"`check` tries a model in float16 or bfloat16, not in {narrow}", hint)
    if not is_asked and not (proof and _is_narrow(proof)):
        return Measured(())
    if cannot_run(known):
        note = _unchecked("it is not a model that runs", "mend that first")
        return note if is_asked else Measured(())
    size = (parameter_totals(model) or {}).get("bytes") or 0
    if is_asked:
        packages.require(RUNNERS, "running a model")
    elif absent := [module for module in RUNNERS if not packages.is_usable(module)]:
        return _unchecked("that takes ONNX Runtime", packages.missing(absent, "it").hint)
    elif size > MAX_READ:
        return _unchecked(f"its weights are over {MAX_READ >> 30} GiB", _PASS_DATA)
    with ExitStack() as stack:
        found = export() if proof is None else (as_file(source, stack), proof)
        if isinstance(found, Finding):
            return _unchecked(found.message, found.hint)
        path, proof = found
        may_run = is_asked or size <= MAX_RUN
        measured = _judge(graph_file(path, proof), proof.signature, data, narrow, may_run)
    if may_run:
        return measured
    message = f"only its constants were checked: its weights are over {MAX_RUN >> 20} MiB"
    return Measured([*measured.findings, Finding("precision-unchecked", message, _PASS_DATA)])


def _is_narrow(proof: Proof) -> bool:
    stored = (spec.dtype for spec in proof.signature.parameters.values())
    return any(dtype in HALVES for dtype in (proof.coarsest_float, *stored))


def _judge(
    file: GraphFile, model: Signature, data: Any, dtype: DType | None, may_run: bool
) -> Measured:
    from dltypes.verify.samples import split

    batches = None if data is None else split(data, model)
    try:
        with Worker("ONNX Runtime") as worker:
            return worker.call(_judge_there, file, model, batches if may_run else [], dtype)
    except RunError as error:
        if data is None:
            return _unchecked(error.message, error.hint or _PASS_DATA)
        return Measured([Finding("run-failed", error.message, error.hint or "change the data")])


def _judge_there(
    file: GraphFile, model: Signature, batches: Sequence[Batch] | None, dtype: DType | None
) -> Measured:
    """Only a model that fails on the user's own data is at fault."""
    of_constants = list[Finding]()
    try:
        loaded = recipes.load(file)
    except RunError as error:
        return _unchecked(error.message, error.hint)
    try:
        if batches is None:
            return _on_generated(loaded, model, dtype)
        return loaded.judge(dtype, batches)
    except RunError as error:
        with suppress(RunError):  # It has the cause that is reported below.
            of_constants += loaded.judge(dtype, ()).findings
        is_asked = batches is not None or dtype is not None
        note = _unchecked(error.message, error.hint or _PASS_DATA).findings if is_asked else ()
        return Measured([*of_constants, *note])


def _on_generated(loaded: LoadedModel, model: Signature, dtype: DType | None) -> Measured:
    from dltypes.verify.generated import generated

    made = generated(model, loaded.runnable(widen=True), _GENERATED_BATCHES)
    findings, precision = loaded.judge(dtype, made)
    if precision is None:
        raise RunError(findings[-1].message, _PASS_DATA)
    faults = ["precision-overflow", "precision-nan", "precision-collapse", "budget-missed"]
    ignored = ["precision-loss", "not-finite", "no-reference"]
    if dtype is None:
        ignored.append("budget-missed")
    # Real inputs may be nothing like these. Unless a verdict was asked for, they show only a risk.
    findings = [
        replace(
            f,
            code="precision-risk" if dtype is None else f.code,
            hint=f"{_PASS_DATA}; if it stays, {f.hint}",
        )
        if f.code in faults
        else f
        for f in findings
        if f.code not in ignored
    ]
    if dtype is not None:
        message = f"it was run in {dtype} only on generated inputs, which say little of real ones"
        findings.append(Finding("precision-unchecked", message, _PASS_DATA))
    return Measured(findings, replace(precision, is_generated=True))


def _unchecked(cause: str, hint: str) -> Measured:
    return Measured(
        [Finding("precision-unchecked", f"its arithmetic was not checked: {cause}", hint)]
    )
