"""What is asked for, what every route is given, and what it hands back."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from dltypes.core.device import CPU, Device
from dltypes.core.finding import Finding, Trial
from dltypes.core.precision import Precision
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.precision.options import Narrowing
from dltypes.protocols import Array, Feeds, SourceModel, Tracing, registry
from dltypes.system import debug

if TYPE_CHECKING:
    from dltypes.verify.fidelity import Fidelity

UNVERIFIED = Finding(
    "unverified", "the result was not compared with its source", "leave `verify` on"
)


def run_file(
    path: Path, feeds: Feeds, is_random: bool = False, device: Device = CPU
) -> list[Array]:
    session = registry.runtime().open_file(path, device, 0) if is_random else _session(path, device)
    return list(session.run(feeds).values())


@lru_cache(maxsize=1)
def _session(path: Path, device: Device) -> Any:
    return registry.runtime().open_file(path, device)


@dataclass(frozen=True)
class Request:
    source: Any
    destination: str | os.PathLike[str] | None
    to: str | None
    tracing: Tracing
    data: Any = None
    max_error: float | None = None
    verify: bool = True
    force: bool = False
    trust: bool = False
    device: str | None = None
    narrowing: Narrowing | None = None


@dataclass(frozen=True)
class Job:
    framework: str
    source: Any
    tracing: Tracing
    staged: Path
    destination: Path | None
    weights_name: str
    data: Any
    verify: bool
    max_error: float | None
    trust: bool
    device: Device
    # What changes in its precision, and the budget that then stands in for the tolerances.
    narrowing: Narrowing | None = None
    # What stands for an ONNX file in a comparison.
    run_onnx: Callable[..., list[Array]] = run_file
    # Integers cannot, so a graph that will be quantized is spared the nodes that keep a NaN.
    carries_nan: bool = True

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Beside the destination, where there is room for a model."""
        folder = Path(mkdtemp(dir=self.staged.parent.parent))
        try:
            yield folder
        finally:
            if not debug.is_on():
                shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...]
    trials: tuple[Trial, ...] = ()
    # Whether the values of some output were compared.
    is_compared: bool = False
    signature: Signature | None = None
    model: Any = None
    params: Any = None
    precision: Precision | None = None
    # Of the target's own run, where there is a budget.
    fidelity: Fidelity | None = None


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def opened(job: Job) -> AbstractContextManager[SourceModel]:
    adapter = registry.sources(job.framework)
    if isinstance(job.source, Path):
        return adapter.open_file(job.source, job.trust, job.tracing)
    return adapter.open_live(job.source, job.tracing)


def export_failed(error: RunError) -> Outcome:
    debug.show_traceback(error)
    return Outcome((Finding("export-failed", error.message, error.hint or "change what it names"),))


def load_model(path: Path) -> Any:
    from dltypes.ir.serialize import load

    return load(path)
