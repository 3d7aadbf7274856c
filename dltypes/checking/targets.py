"""Will a deployment target take the model? A target is asked about its own format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.checking import confirm
from dltypes.checking.as_onnx import Export
from dltypes.core.finding import Finding, Profile, TargetResult
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError
from dltypes.formats.onnx.graph import Model, read_graph_model
from dltypes.inference.proof import Proof, open_graph
from dltypes.protocols import registry
from dltypes.protocols.deployments import deployment_named, table_of
from dltypes.protocols.runtimes import Deployment
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker


@dataclass(frozen=True)
class Question:
    """`signature` and `contract` have a symbol for every input dim. `known` is found already."""

    source: Any
    signature: Signature
    proof: Proof | None
    contract: Signature | None
    known: Sequence[Finding]
    data: Any
    export: Export


@dataclass
class _Graph:
    """The model as ONNX. `file` is what the user would call that."""

    source: Any
    proof: Proof
    file: str
    question: Question

    @cached_property
    def model(self) -> Model:
        with open_graph(self.source) as opened:
            assert opened is not None
            return read_graph_model(*opened)


@dataclass(frozen=True)
class _Answer:
    version: str | None
    findings: Sequence[Finding]
    profile: Profile | None = None
    command: str | None = None


_Judge = Callable[[_Graph, Deployment], _Answer]


def target_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Refuses a target that is not known, or whose packages are not installed."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if is_many else [given]
    deployments = [deployment_named(name) for name in names]
    for name in (each.name for each in deployments if each.release is None):
        packages.require(TARGETS[name][1], f"the target {name}")
    return tuple(dict.fromkeys(map(str, deployments)))


def judge_targets(
    names: Sequence[str], question: Question
) -> tuple[list[Finding], tuple[TargetResult, ...]]:
    findings: list[Finding] = []
    results = []
    as_onnx = cache(lambda: _as_onnx(question))
    for name in names:
        progress(f"holding it to {name}")
        deployment = deployment_named(name)
        if deployment.name == "litert" and question.signature.format == "tflite":
            answer = _in_litert(question)
        else:
            answer = _of_graph(as_onnx(), deployment)
        findings += (replace(finding, target=name) for finding in answer.findings)
        results.append(_result(name, answer, question.known))
    return findings, tuple(results)


def _of_graph(graph: _Graph | Finding, deployment: Deployment) -> _Answer:
    if isinstance(graph, Finding):
        return _Answer(None, [graph])
    answer = TARGETS[deployment.name][0](graph, deployment)
    if not deployment.name.startswith("onnxruntime"):
        return answer
    # What its kernels refuse only when they run, though the specification allows it.
    refused = (f for f in graph.proof.findings if f.code == "runtime-unsupported")
    refused = (replace(finding, code="target-unsupported") for finding in refused)
    return replace(answer, findings=[*answer.findings, *refused])


def _in_litert(question: Question) -> _Answer:
    with Worker("LiteRT") as worker:
        found = worker.call(_litert_refusals, Path(question.source), question.signature)
    return _Answer(packages.version("ai_edge_litert"), found)


def _litert_refusals(path: Path, signature: Signature) -> list[Finding]:
    return registry.adapter("litert").deployments().unsupported(path, signature)


def _result(name: str, answer: _Answer, known: Sequence[Finding]) -> TargetResult:
    codes = {finding.code for finding in answer.findings}
    result = TargetResult(name, "supported", answer.version, answer.profile, answer.command)
    if "target-unsupported" in codes:
        return replace(result, verdict="unsupported")
    # A graph that is wrong in itself runs nowhere, whatever its nodes are.
    is_open = "target-unchecked" in codes or confirm.is_invalid(known)
    return replace(result, verdict="unchecked") if is_open else result


def _as_onnx(question: Question) -> _Graph | Finding:
    file = formats.label(question.source)
    if question.proof:
        return _Graph(question.source, question.proof, file or "model.onnx", question)
    exported = question.export()
    if isinstance(exported, Finding):
        return exported
    stem = Path(Path(file or "model").resolve().name)
    return _Graph(*exported, str(stem.with_suffix(".onnx")), question)


def _installed_kernels() -> Any:
    return registry.adapter("onnx").providers().installed_kernels()


def _onnxruntime_cpu(graph: _Graph, deployment: Deployment) -> _Answer:
    """The registry lists every node. A session has the last word, where one can be made."""
    if deployment.release:
        return _by_table(graph, deployment)
    known, kernels = graph.question.known, None
    with Worker("ONNX Runtime") as worker:
        with suppress(DLTypesError):
            kernels = worker.call(_installed_kernels)
        worker.release()
        version, found = (
            registry.adapter("onnx").providers().on_cpu(graph.model, graph.proof.signature, kernels)
        )
        outline = confirm.outline_of(graph.source, graph.proof, known)
        if outline is None:
            return _Answer(version, found)
        refusal = confirm.refusal(worker, outline, as_deployed=True)
    version = packages.version("onnxruntime") or version
    if refusal is None:  # Its optimiser may have removed a node that has no kernel.
        return _Answer(version, [])
    if any(finding.severity == "error" for finding in found) or confirm.is_invalid(known):
        return _Answer(version, [replace(f, confirmed=f"'{f.where}'" in refusal) for f in found])
    message = f"ONNX Runtime {version} cannot load it: {refusal}"
    hint = "change what the message names, or try another version of the runtime"
    return _Answer(version, [Finding("target-unsupported", message, hint, confirmed=True)])


def _by_table(graph: _Graph, deployment: Deployment) -> _Answer:
    return _Answer(*table_of(deployment).judge(graph.model, graph.proof.signature))


def _tensorrt(graph: _Graph, deployment: Deployment) -> _Answer:
    from dltypes.checking.profile import profile_of

    builder, signature = registry.adapter("tensorrt").engine_builder(), graph.proof.signature
    version, found = table_of(deployment).judge(graph.model, signature)
    profile, remarks = profile_of(signature, graph.question.contract)
    command = None if profile is None else builder.command(graph.file, profile)
    if isinstance(command, Finding):
        remarks, command = [*remarks, command], None
    return _Answer(version, [*found, *remarks], profile, command)


def _by_converter(target: str, module: str, *converter: str) -> _Judge:
    def judge(graph: _Graph, _: Deployment) -> _Answer:
        from dltypes.checking import attribution, converters

        packages.require(converter, f"the target {target}")
        signature, question = graph.proof.signature, graph.question
        found = converters.refusals(
            graph.source, graph.proof, question.contract, question.data, target
        )
        if found:
            found = attribution.at_nodes(graph.model, signature, found)
        return _Answer(packages.version(module), found)

    return judge


# name: what judges it, and the modules that this needs
TARGETS: dict[str, tuple[_Judge, tuple[str, ...]]] = {
    "onnxruntime-cpu": (_onnxruntime_cpu, ("onnxruntime",)),
    "onnxruntime-cuda": (_by_table, ()),
    "tensorrt": (_tensorrt, ()),
    "litert": (
        _by_converter("litert", "ai_edge_litert", "tensorflow", "onnx"),
        ("ai_edge_litert",),
    ),
    "tvm": (_by_converter("tvm", "tvm"), ("tvm", "onnx")),
}
