"""Ask the model's runtime whether it loads the model, and whether each witness does fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dltypes.core.finding import Finding
from dltypes.core.signature import input_domain
from dltypes.core.sizes import elements_at, nearest_sizes
from dltypes.core.spec import TensorSpec, with_symbols
from dltypes.errors import DLTypesError, SpecError
from dltypes.formats.onnx.outline import nodes_size, without_weights
from dltypes.inference.limits import at_sizes
from dltypes.inference.proof import Proof, open_graph
from dltypes.protocols import registry
from dltypes.protocols.runtimes import DryRun
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker

MAX_GRAPH, MAX_WEIGHTS = 256 << 20, 2 << 30
# Of all the tensors in one run.
MAX_ELEMENTS = 1 << 30
MAX_NODES, MAX_RUNS = 20_000, 8

_INVALID = ("invalid-graph", "mixed-types", "shape-conflict", "stale-cast", "unsupported-dtype")
_FAILURES = ("frozen-dim", "hidden-limit", "hidden-tie", "shape-conflict", "dim-range")


class Outline(NamedTuple):
    """A graph whose large weights are inputs, and the specs of those."""

    model: bytes
    folder: Path | None
    weights: Mapping[str, TensorSpec]

    @property
    def is_too_large(self) -> bool:
        weights = self.weights.values()
        return sum(w.dtype.nbytes(w.sizes or ()) for w in weights if w.dtype) > MAX_WEIGHTS


class Runner(Protocol):
    """Loads a model in its runtime, and runs it on made-up values."""

    runtime: str
    # Whether its errors have the name of the node that failed.
    names_nodes: bool

    @property
    def is_too_large(self) -> bool: ...

    def refusal(self) -> str | None:
        """Why it does not load."""

    def run(self, inputs: Mapping[str, TensorSpec]) -> DryRun | None:
        """None if it could not be tried. Raises DLTypesError if the runtime aborts."""


class OnnxRunner:
    runtime, names_nodes = "ONNX Runtime", True

    def __init__(self, outline: Outline, stack: ExitStack) -> None:
        self._outline, self._worker = outline, stack.enter_context(Worker(self.runtime))

    @property
    def is_too_large(self) -> bool:
        return self._outline.is_too_large

    def refusal(self) -> str | None:
        return self._refusal

    @cached_property
    def _refusal(self) -> str | None:
        return refusal(self._worker, self._outline)

    def run(self, inputs: Mapping[str, TensorSpec]) -> DryRun | None:
        return self._worker.call(dry_run, inputs)


def confirmed(
    findings: Sequence[Finding], runner: Runner, proof: Proof | None, *, has_target: bool
) -> list[Finding]:
    """The findings, marked. With no target, also a warning if the runtime refuses a valid model."""
    findings = [replace(finding, runtime=runner.runtime) for finding in findings]
    if has_target and not any(f.severity == "error" or f.witness for f in findings):
        return findings
    if cause := runner.refusal():
        marked = _after_refusal(findings, cause, runner)
        return [f for f in marked if not (has_target and f.code == "runtime-unsupported")]
    if runner.is_too_large or proof is None:
        return findings
    # ONNX Runtime checks fixed shapes as it loads them.
    has_sizes = bool(proof.signature.symbols) or not runner.names_nodes
    chosen = [i for i, f in enumerate(findings) if has_sizes and f.witness is not None and f.node]
    for index in chosen[:MAX_RUNS]:
        try:
            with suppress(SpecError):  # A dim may be negative at sizes beyond a limit.
                findings[index] = _tried(findings[index], runner, proof)
        except _Aborted as aborted:
            return [*findings, aborted.finding]
    return findings


def is_invalid(findings: Sequence[Finding]) -> bool:
    """Whether the graph is wrong in itself, so that no runtime is to blame for refusing it."""
    return any(finding.code in _INVALID for finding in findings)


def cannot_run(findings: Sequence[Finding]) -> bool:
    return is_invalid(findings) or any(f.code in ("missing-weights", "too-new") for f in findings)


def outline_of(source: Any, proof: Proof, known: Sequence[Finding]) -> Outline | None:
    """None where the runtime cannot be asked, or not quickly."""
    count, _ = proof.analysis.coverage or (0, 0)
    is_incomplete = any(finding.code == "missing-weights" for finding in known)
    if is_incomplete or count > MAX_NODES or not packages.is_usable("onnxruntime"):
        return None
    with open_graph(source) as opened:
        assert opened is not None
        message, folder = opened
        if nodes_size(message) > MAX_GRAPH:
            return None
        model, weights = without_weights(message, folder)
    return Outline(model, folder and folder.absolute(), weights)


def refusal(worker: Worker, outline: Outline, *, as_deployed: bool = False) -> str | None:
    """Why the runtime does not load it with any options, or `as_deployed` with its defaults."""
    progress("loading the graph in ONNX Runtime")
    try:
        return worker.call(_load, outline, as_deployed)
    except DLTypesError as error:
        return error.message


class _Aborted(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def _load(outline: Outline, as_deployed: bool) -> str | None:
    return registry.adapter("onnx").dry_runs().load(*outline, as_deployed)


def dry_run(inputs: Mapping[str, TensorSpec]) -> DryRun | None:
    """None if it could not be tried. So an error that reaches the parent is the worker's end."""
    try:
        return registry.adapter("onnx").dry_runs().run(inputs)
    except Exception:
        return None


def _after_refusal(findings: Sequence[Finding], cause: str, runner: Runner) -> list[Finding]:
    def is_shown(finding: Finding) -> bool:
        if not runner.names_nodes:
            return finding.code == "shape-conflict"
        return finding.code == "too-new" or bool(finding.node and str(finding.where) in cause)

    marked = [replace(f, confirmed=is_shown(f)) if f.severity == "error" else f for f in findings]
    if is_invalid(marked) or any(finding.confirmed for finding in marked):
        return marked
    hint = "change that node or its dtype, or make sure that your own runtime supports it"
    message = f"the installed {runner.runtime} cannot load it: {cause}"
    refused = Finding("runtime-unsupported", message, hint, confirmed=True, runtime=runner.runtime)
    return [*marked, refused]


def _tried(finding: Finding, runner: Runner, proof: Proof) -> Finding:
    model, witness = proof.signature, finding.witness
    if witness is None or not is_small(proof, witness):
        return finding

    def run(sizes: Mapping[str, int]) -> DryRun | None:
        needed = (item for item in model.inputs.items() if not item[1].optional)
        inputs = {name: with_symbols(spec, sizes) for name, spec in needed}
        try:
            return runner.run(inputs)
        except DLTypesError as error:
            message = f"on inputs of all ones or all zeros, {error.message}"
            hint = error.hint or "keep such inputs from it, and try another version of the runtime"
            raise _Aborted(
                at_sizes(Finding("runtime-aborted", message, hint), model, sizes)
            ) from None

    progress(f"running it in {runner.runtime} at {dict(witness)}")
    if (result := run(witness)) is None:
        return finding
    if finding.code == "false-declaration" and result.error and not proof.is_whole:
        message = f"{finding.message}, unless a limit that was not checked rules that input out"
        return replace(finding, code="graph-unchecked", message=message)
    if finding.code == "false-declaration":
        cases = (case for case in proof.analysis.cases if case.condition.holds(witness))
        inferred = with_symbols(next(cases).outputs[str(finding.where)], witness).sizes
        real = result.shapes.get(str(finding.where))
        if not runner.names_nodes and real not in (None, inferred):  # The translation is at fault.
            message = (
                f"{finding.message} by the ops' definitions, and {runner.runtime} gives {real}"
            )
            return replace(finding, code="graph-unchecked", message=message)
        return replace(finding, confirmed=real is not None and real == inferred)
    if finding.code not in _FAILURES:
        return finding
    # Where a window does not fit, TensorFlow and LiteRT may go on with an empty tensor.
    is_emptied = not runner.names_nodes and any(0 in shape for shape in result.shapes.values())
    if result.error is None and not is_emptied:
        message = f"{finding.message} by the op's definition, yet {runner.runtime} runs this input"
        return replace(finding, code="graph-unchecked", message=message)
    if result.error is None:
        return finding
    if finding.code == "shape-conflict" and not runner.names_nodes:
        return replace(finding, confirmed=True)
    # Made-up values can fail too, so the node must be named or another size must run.
    if f"'{finding.where}'" not in result.error:
        control = nearest_sizes(witness, input_domain(model, with_assumed=False))
        other = run(control) if control is not None and is_small(proof, control) else None
        if other is None or other.error:
            return finding
    return replace(finding, confirmed=True)


def is_small(proof: Proof, sizes: Mapping[str, int]) -> bool:
    """Outside the limits the inferred shapes are not exact, but they are near."""
    inputs = proof.signature.inputs.values()
    tensors = next((case.tensors.values() for case in proof.analysis.cases), ())
    try:
        return elements_at([*inputs, *tensors], sizes) <= MAX_ELEMENTS
    except ZeroDivisionError:
        return False
