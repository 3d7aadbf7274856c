"""What adapters provide to run an ONNX graph, and to say whether a runtime will take it.

A runtime can abort its process, so whatever loads a graph is called in a worker.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dltypes.core.device import CPU, Device
from dltypes.core.finding import Finding, Profile
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.protocols.tensors import Array, Feeds

if TYPE_CHECKING:
    from dltypes.formats.onnx.graph import Model
    from dltypes.formats.onnx.schemas import OpSignature


class Session(Protocol):
    def run(self, feeds: Feeds) -> dict[str, Array]:
        """Every output, for tensors of any dtype. Raises RunError."""

    def run_plain(self, feeds: Feeds) -> dict[str, Any]:
        """The same for NumPy's own dtypes alone, with no copies, and for sequences and maps."""


class Runtime(Protocol):
    """ONNX Runtime. A model in bytes is a serialized `ModelProto`."""

    def require(self, device: Device) -> None: ...

    def open_file(self, path: Path, device: Device = CPU, seed: int | None = None) -> Session:
        """Raises RunError, with the fix."""

    def open_model(
        self,
        model: bytes,
        folder: Path | None = None,
        optimize: bool = True,
        constants: Feeds | None = None,
    ) -> Session:
        """On the CPU. External weights are in `folder` or in `constants`. Raises RunError."""

    def op_signature(self, op: str, opset: int) -> OpSignature | None:
        """Of one of the runtime's own ops, named as `domain:op`."""

    def quantize_static(
        self,
        model: bytes,
        nodes: Sequence[str],
        op_types: Collection[str],
        ranges: Mapping[str, tuple[float, float]],
    ) -> bytes:
        """Those nodes in QDQ form, with per-channel weights and the calibrated `ranges`."""


class DryRun(NamedTuple):
    error: str | None
    shapes: Mapping[str, tuple[int, ...]]


class DryRuns(Protocol):
    """Loads a graph whose large `weights` are inputs, and runs it on made-up values."""

    def load(
        self,
        model: bytes,
        folder: Path | None,
        weights: Mapping[str, TensorSpec],
        as_deployed: bool = False,
    ) -> str | None:
        """Why it does not load with any options, or `as_deployed` with the default ones."""

    def run(self, inputs: Mapping[str, TensorSpec]) -> DryRun: ...


class Support(NamedTuple):
    """The version that was judged against, and what it does not take."""

    version: str
    findings: Sequence[Finding]


class Deployment(NamedTuple):
    """A deployment target, such as `tensorrt`, and the release of it that was named, if any."""

    name: str
    release: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.release}" if self.release else self.name


class Fit(IntEnum):
    """How well a runtime takes a node. `POOR` is a fallback or a doubt."""

    GOOD = 0
    POOR = 1
    NONE = 2


class Release(Protocol):
    """One release of a runtime, by a stored table. A signature has a symbol for every input dim."""

    @property
    def title(self) -> str: ...

    @property
    def ir_version(self) -> int | None:
        """The newest that it loads, if it has a limit."""

    @property
    def oldest_opset(self) -> int: ...

    def newest_opset(self, domain: str) -> int | None: ...

    def fit(self, use: Any) -> Fit:
        """For the node alone. `use` is an `inference.uses.Use`."""

    def judge(self, model: Model, signature: Signature) -> Support: ...


class EngineBuilder(Protocol):
    """What TensorRT takes."""

    def releases(self) -> Sequence[str]:
        """Oldest first."""

    def release(self, name: str) -> Release: ...

    def command(self, file: str, profile: Profile) -> str | Finding:
        """The shell command that builds the engine, or why there is none."""


class ExecutionProviders(Protocol):
    """Which nodes ONNX Runtime has kernels for."""

    def releases(self) -> Sequence[str]:
        """Oldest first."""

    def release(self, name: str, on_cuda: bool) -> Release: ...

    def installed_kernels(self) -> Any:
        """The installed build's kernel registry."""

    def on_cpu(self, model: Model, signature: Signature, kernels: Any) -> Support:
        """With None for `kernels`, by the newest stored table."""
