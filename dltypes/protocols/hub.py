"""What only the ONNX adapter provides, as the hub."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dltypes.core.constraint import Constraint
from dltypes.core.device import CPU, Device
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.protocols.tensors import Array, Feeds

if TYPE_CHECKING:
    from dltypes.core.analysis import Analysis
    from dltypes.formats.onnx_graph import Model


class HubConforming(Protocol):
    """The ONNX adapter's module `conforming`."""

    def conform(self, model: Any, signature: Signature) -> list[Finding]: ...


class HubWriter(Protocol):
    """The ONNX adapter's module `writing`."""

    def save(
        self, model: Any, path: Path, limits: Sequence[str], weights_name: str, apart: bool = False
    ) -> None:
        """The weights go into a file of their own if they are too large, or with `apart`."""

    def load(self, path: Path) -> Any: ...


class HubRestating(Protocol):
    """The ONNX adapter's module `restating`. A source is a path or a live model."""

    def write_as_it_is(self, source: Any, path: Path) -> None: ...

    def write_restated(
        self,
        source: Any,
        signature: Signature,
        limits: Sequence[str],
        path: Path,
        weights_name: str,
    ) -> None:
        """With the signature's input and output shapes. A bare symbol gets its stored text."""


class HubModels(Protocol):
    """The ONNX adapter's module `models`."""

    def outline(self, model: Any) -> bytes | None:
        """A live model as a file, without the bytes of large weights. None for a session."""


class HubInference(Protocol):
    """The ONNX adapter's package `infer`."""

    def analyse(
        self, model: Model, signature: Signature, domain: Sequence[Constraint]
    ) -> Analysis: ...


class Run(NamedTuple):
    error: str | None
    shapes: Mapping[str, tuple[int, ...]]


class HubTrials(Protocol):
    """The ONNX adapter's module `trials`."""

    def load(
        self, model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec]
    ) -> str | None: ...

    def run(self, inputs: Mapping[str, TensorSpec]) -> Run: ...


class HubRuntime(Protocol):
    """The ONNX adapter's module `runtime`."""

    def run_file(
        self, path: Path, feeds: Feeds, is_random: bool = False, device: Device = CPU
    ) -> list[Array]: ...

    def refusal(self, path: Path) -> str | None:
        """Why it does not load the file on the CPU, if it does not."""

    def require(self, device: Device) -> None: ...


class HubVariants(Protocol):
    """The ONNX adapter's module `variants`."""

    def all_tensors(self, path: Path, feeds: Feeds) -> dict[str, Array]:
        """Every tensor that the main graph makes, in the order of its nodes."""

    def run_with_workarounds(self, path: Path, feeds: Feeds) -> list[Array]: ...

    def run_nudged(self, path: Path, feeds: Feeds, by: float, seed: int) -> list[Array]: ...

    def run_rounded(self, path: Path, feeds: Feeds, by: float) -> list[Array]: ...


class HubWorkarounds(Protocol):
    """The ONNX adapter's package `workarounds`."""

    def apply_workarounds(self, model: Any, carries_nan: bool = True) -> None: ...


class HubLowering(Protocol):
    """The ONNX adapter's package `lowering`."""

    Program: Callable[..., Any]
