"""Any source as an ONNX file, with its signature and a way to run the source itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from dltypes.converting import from_onnx
from dltypes.converting.jobs import Job, has_error, opened, run_file
from dltypes.converting.onnx_file import OnnxFile
from dltypes.converting.remote import hosted
from dltypes.converting.traced_limits import doubtful_limits, without_needless_limits
from dltypes.core.declare import declare
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.inference.limits import Limit, undeclared
from dltypes.inference.proof import Proof, prove_file
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.symbolic.constraint import all_of
from dltypes.system.progress import progress


@dataclass(frozen=True)
class Hub:
    """`signature` has the limits that the graph was proved to have."""

    path: Path
    signature: Signature
    source: Runnable
    proof: Proof
    # The graph itself, in ONNX Runtime.
    graph: OnnxFile

    @property
    def dims(self) -> dict[str, Sequence[int | None]]:
        cases = self.proof.analysis.cases
        return {
            name: [dim if isinstance(dim, int) else None for dim in spec.shape]
            for name, spec in (cases[0].tensors.items() if len(cases) == 1 else ())
            if spec.shape is not None and not spec.sequence
        }


def open_hub(job: Job, folder: Path, stack: ExitStack) -> tuple[Hub | None, list[Finding]]:
    path = folder / "hub.onnx"
    if job.framework == "onnx":
        return _of_onnx(job, path, stack)
    progress("loading the model")
    if isinstance(job.source, Path):
        source = hosted(stack, job.framework, _Exporter, replace(job, data=None))
    else:
        source = _Exporter(job, stack)
    signature, findings = source.export(path)
    if has_error(findings):
        return None, findings
    proof, limits = prove_export(path, signature)
    found = [constraint for limit in limits for constraint in limit.constraints]
    graph = OnnxFile(path, stack, run_file)
    is_eager = isinstance(source, _Exporter) and source.is_eager
    if is_eager and job.verify and doubtful_limits(signature, job.tracing):
        from dltypes.verify.dataflow import dataflow_of
        from dltypes.verify.verification import Result, Verification

        result = Result(graph.run, dataflow_of(path, proof), graph=graph)
        agrees_at = Verification(source, signature, result, job.max_error).agrees_at
        signature = without_needless_limits(signature, job.tracing, agrees_at)
    limited = replace(signature, constraints=(*signature.constraints, *found))
    return Hub(path, limited, source, proof, graph), [*findings, *undeclared(limits, signature)]


def prove_export(path: Path, signature: Signature) -> tuple[Proof, list[Limit]]:
    """With the limits on the signature's symbols, which the exported graph shares."""
    proof = prove_file(path)
    limits, symbols = proof.limits, set(signature.symbols)
    return proof, [limit for limit in limits if all_of(limit.constraints).symbols <= symbols]


def _of_onnx(job: Job, path: Path, stack: ExitStack) -> tuple[Hub | None, list[Finding]]:
    _, _, proof, findings = from_onnx.examine(job)
    if proof is None or has_error(findings):
        return None, findings
    from_onnx.require_tensors(job, proof)
    if isinstance(job.source, Path):
        path = job.source
    else:
        from dltypes.ir.redeclare import write_as_it_is

        write_as_it_is(job.source, path)
    source = OnnxFile(path, stack, job.run_onnx)
    return Hub(
        path, proof.signature, source.started() if job.verify else source, proof, source
    ), findings


class _Exporter:
    """A source that stays open. In a worker, it has no stack and ends with the process."""

    def __init__(self, job: Job, stack: ExitStack | None = None) -> None:
        self._job, self._stack = job, stack or ExitStack()
        self._source = self._stack.enter_context(opened(job))
        self.is_eager = self._source.is_eager

    def export(self, path: Path) -> tuple[Signature, list[Finding]]:
        tracing = self._job.tracing
        stored = name_anonymous_dims(self._source.signature)
        signature = declare(stored, tracing.declared, tracing.require)
        progress("exporting to ONNX")
        model = self._source.export_onnx()
        if not has_error(self._source.findings):
            from dltypes.ir.interface import conform
            from dltypes.ir.serialize import save

            conform(model, signature)
            save(model, path, (), "hub.data", apart=True)
        return signature, list(self._source.findings)

    def samples(self) -> Feeds:
        return self._source.samples()

    def index_limits(self) -> Mapping[str, int]:
        return self._source.index_limits()

    def sorts_unstably(self) -> bool:
        return self._source.sorts_unstably()

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._source.run(feeds)

    def run_exactly(self, feeds: Feeds, /) -> list[Array] | None:
        return self._source.run_exactly(feeds)

    def tensors(self, feeds: Feeds, /) -> Feeds:
        return self._source.tensors(feeds)
