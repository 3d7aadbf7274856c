"""What adapters provide to say whether a runtime will take an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dltypes.core.finding import Finding, Profile
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec

if TYPE_CHECKING:
    from dltypes.formats.onnx_graph import Model


class Support(NamedTuple):
    """The version that was judged against, and what it does not take."""

    version: str
    findings: Sequence[Finding]


class HubTargets(Protocol):
    """The ONNX adapter's package `targets`. A signature has a symbol for every input dim."""

    def installed_kernels(self) -> Any:
        """The installed ONNX Runtime's registry. Call this in a worker process."""

    def refusal(
        self, model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec]
    ) -> str | None:
        """Why it makes no session with its default options. Call this in a worker process."""

    def on_cpu(self, model: Model, signature: Signature, kernels: Any) -> Support:
        """With None for `kernels`, by the stored table."""

    def on_cuda(self, model: Model, signature: Signature) -> Support: ...

    def at_nodes(
        self, model: Model, signature: Signature, refusals: Sequence[Finding]
    ) -> list[Finding]:
        """A converter's findings, with one for each node that they are about."""


class EngineBuilder(Protocol):
    """The TensorRT adapter's module `support`."""

    def judge(self, model: Model, signature: Signature) -> Support: ...

    def command(self, file: str, profile: Profile) -> str | Finding:
        """The shell command that builds the engine, or why there is none."""
