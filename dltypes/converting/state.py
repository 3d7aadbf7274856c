"""The one value that the steps of a conversion pass on."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from dltypes.core.device import Device
from dltypes.core.finding import Finding, TargetResult, Trial, has_error
from dltypes.core.precision import Precision
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.files import read_signatures
from dltypes.inference.limits import Limit
from dltypes.inference.proof import Proof, prove_file
from dltypes.precision.options import Narrowing
from dltypes.protocols import Runnable, Tracing
from dltypes.protocols.manifest import Target
from dltypes.protocols.precision import Batch
from dltypes.protocols.runtimes import Deployment
from dltypes.symbolic.constraint import Constraint, all_of
from dltypes.system import debug
from dltypes.system.worker import Worker

if TYPE_CHECKING:
    from dltypes.converting.builder import Builder, Plan
    from dltypes.converting.channels import Layout
    from dltypes.converting.exporter import Exporter
    from dltypes.verify.fidelity import Fidelity


@dataclass(frozen=True)
class Job:
    """A request that has been checked. `source` is an absolute path or a live model."""

    framework: str
    source: Any
    tracing: Tracing
    target: Target
    # The result is written to `staged`, and becomes `destination` once it has passed.
    staged: Path
    destination: Path | None
    weights_name: str
    data: Any
    verify: bool
    max_error: float | None
    trust: bool
    device: Device
    # What changes in its precision, and the budget that then stands in for the tolerances.
    narrowing: Narrowing | None
    # Whether the result is wanted as a live model too.
    load: bool
    # Whether the source's worker has another graph to export after this one.
    keeps_source: bool = False
    # The opset to write, and the release of a runtime that must take the file. A recipe may choose
    # its form by that release.
    opset: int | None = None
    deployment: Deployment | None = None
    channels_last: tuple[str, ...] = ()
    unfreeze: bool = False

    @property
    def only_unfreezes(self) -> bool:
        return self.unfreeze and self.target.name == "onnx" and not (self.adapts or self.narrowing)

    @property
    def retargets(self) -> bool:
        return self.opset is not None or self.deployment is not None

    @property
    def adapts(self) -> bool:
        return self.retargets or bool(self.channels_last)

    @property
    def runs_graph(self) -> bool:
        """Whether ONNX Runtime is to run the source's graph, and not another framework alone."""
        return self.target.name == "onnx" or self.narrowing is not None

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """A folder beside the destination, where there is room for a model."""
        folder = Path(mkdtemp(dir=self.staged.parent.parent))
        try:
            yield folder
        finally:
            if not debug.is_on():
                shutil.rmtree(folder, ignore_errors=True)


class Workers:
    """The four child processes that a conversion may use. Each starts when it is first needed."""

    def __init__(self, job: Job, stack: ExitStack, source: Worker | None) -> None:
        target = job.target
        self.source = source or stack.enter_context(Worker(job.framework))
        self.runtime = stack.enter_context(Worker("ONNX Runtime"))
        self.builder = stack.enter_context(Worker(target.runtime or target.framework or ""))
        # A written file is run by a process that did not make it.
        title = "ONNX Runtime" if target.name == "onnx" else f"the {target.name} model"
        self.result = stack.enter_context(Worker(title))


class Refused(Exception):
    """A step has found an error, so the later ones do not run."""


class State:
    # The ONNX graph as it now stands, and its signature.
    graph: Path
    signature: Signature
    # What the result is compared with.
    reference: Runnable
    # Set by the export: what made the graph, and the limits that its file records.
    exporter: Exporter
    recorded: list[Constraint]
    # Set for an ONNX model: its signature as the file has it, and as the caller declared it.
    stored: Signature
    declared: Signature
    # Set where the layout changes: the signature before that.
    source_signature: Signature
    # Set by the recipe: the batches on which the result is judged.
    samples: Sequence[Batch]
    # Set by the build.
    plan: Plan
    builder: Builder
    # The signature of the result, which is what the caller is told.
    result_signature: Signature

    def __init__(
        self, job: Job, stack: ExitStack, proof: Proof | None = None, source: Worker | None = None
    ) -> None:
        self.job, self._proof = job, proof
        self.folder = stack.enter_context(job.scratch_folder())
        self.workers = Workers(job, stack, source)
        # Closing this ends the use of the source model.
        self.source_scope = stack.enter_context(ExitStack())
        self.findings: list[Finding] = []
        self.trials: tuple[Trial, ...] = ()
        # Whether the values of some output were compared.
        self.is_compared = False
        self.precision: Precision | None = None
        # Of the target's own run, where there is a budget.
        self.fidelity: Fidelity | None = None
        # Whether the source would try again with some of its dims fixed.
        self.has_doubtful_dims = False
        self.layout: Layout | None = None
        self.target_result: TargetResult | None = None
        # Whether nodes were replaced after the recipe had judged them.
        self.is_rewritten = False
        self.model: Any = None
        self.params: Any = None

    @property
    def proof(self) -> Proof:
        """The graph is proved when that is first needed, and only once."""
        self._proof = self._proof or prove_file(self.graph)
        return self._proof

    @property
    def known_proof(self) -> Proof | None:
        return self._proof

    @property
    def is_eager(self) -> bool:
        """Whether the reference is a live module's own code, which tracing did not bind."""
        return self.exporter.is_eager()

    def set_graph(self, path: Path, proof: Proof | None = None) -> None:
        self.graph, self._proof = path, proof

    def keep_proof(self, path: Path) -> None:
        """For the same nodes in a new file. The proof holds if the inputs are the same too."""
        proof, stored = self._proof, name_anonymous_dims(read_signatures(path)[0])
        if proof is None or proof.signature.inputs != stored.inputs:
            self.set_graph(path)
        else:
            signature = replace(proof.signature, assumed=stored.assumed)
            self.set_graph(path, replace(proof, signature=signature))

    def graph_limits(self) -> list[Limit]:
        """The limits that the graph was proved to have on the signature's own symbols."""
        symbols = set(self.signature.symbols)
        return [each for each in self.proof.limits if all_of(each.constraints).symbols <= symbols]

    def first_file(self) -> tuple[Path, str]:
        """Where the source's own graph is written, and the name of its external weights."""
        if self.job.target.name == "onnx" and not self.job.narrowing:
            return self.job.staged, self.job.weights_name
        return self.folder / "source.onnx", "source.data"

    def report(self, findings: Iterable[Finding]) -> None:
        """Add the findings, and stop the conversion if one is an error."""
        self.findings += findings
        if has_error(self.findings):
            raise Refused
