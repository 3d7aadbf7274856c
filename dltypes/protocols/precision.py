"""What the ONNX adapter does for narrow dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.precision import Precision
from dltypes.protocols.models import Runnable
from dltypes.protocols.tensors import Feeds

if TYPE_CHECKING:
    from dltypes.casting.budget import Budget

Progress = Callable[[str], object]


class Batch(Protocol):
    """A few samples, which are read when they are needed."""

    @property
    def label(self) -> str: ...

    @property
    def count(self) -> int: ...

    def load(self) -> Feeds: ...


@dataclass(frozen=True)
class GraphFile:
    """`dtypes` has those of its tensors that ONNX's own inference may not find."""

    path: Path
    dtypes: Mapping[str, DType] = field(default_factory=dict)


@dataclass(frozen=True)
class Narrowing:
    """What a model is to become. Only `calibration` may steer that, and `held_out` judges it."""

    dtype: DType | None
    budget: Budget
    calibration: Sequence[Batch] = ()
    held_out: Sequence[Batch] = ()
    # Globs for the names of nodes and weights that stay as wide as they are.
    keep: Sequence[str] = ()
    cast_io: bool = False
    int32_inputs: bool = False
    verify: bool = True


class Measured(NamedTuple):
    findings: Sequence[Finding]
    precision: Precision | None = None


class HubPrecision(Protocol):
    """The ONNX adapter's package `precision`. Call it in a worker: it runs ONNX Runtime."""

    def load(self, file: GraphFile) -> Any:
        """The `net` that the others take. Raises RunError."""

    def runnable(self, net: Any, widen: bool) -> Runnable:
        """In its own arithmetic, which ONNX Runtime may lack, or with 32 bits in place of 16."""

    def judge(
        self, net: Any, dtype: DType | None, batches: Sequence[Batch], progress: Progress
    ) -> Measured:
        """The model in its own dtypes, or in `dtype`. With no batches, only its constants."""

    def with_baseline(self, net: Any, narrowing: Narrowing, progress: Progress) -> Budget | Finding:
        """Its budget, once the net has run on its samples; or why they can judge nothing."""

    def narrow(
        self, net: Any, narrowing: Narrowing, path: Path, weights_name: str, progress: Progress
    ) -> Measured:
        """Write the narrow model. The file is to be dropped if a finding is an error."""
