"""What adapters provide to run an ONNX graph, and to say whether a runtime will take it.

A runtime can abort its process, so whatever loads a graph is called in a worker.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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


class EngineBuilder(Protocol):
    """What TensorRT takes."""

    def judge(self, model: Model, signature: Signature) -> Support: ...

    def command(self, file: str, profile: Profile) -> str | Finding:
        """The shell command that builds the engine, or why there is none."""


class ExecutionProviders(Protocol):
    """Which nodes ONNX Runtime has kernels for. A signature has a symbol for every input dim."""

    def installed_kernels(self) -> Any:
        """The installed build's kernel registry."""

    def on_cpu(self, model: Model, signature: Signature, kernels: Any) -> Support:
        """With None for `kernels`, by the stored table."""

    def on_cuda(self, model: Model, signature: Signature) -> Support: ...
