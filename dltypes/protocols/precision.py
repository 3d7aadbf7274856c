"""What passes between a change of precision and a runtime's own quantizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from dltypes.core.finding import Finding
from dltypes.core.precision import Precision
from dltypes.protocols.tensors import Feeds

Progress = Callable[[str], object]


class Batch(Protocol):
    """A few samples, which are read when they are needed."""

    @property
    def label(self) -> str: ...

    @property
    def count(self) -> int: ...

    def load(self) -> Feeds: ...


class Measured(NamedTuple):
    findings: Sequence[Finding]
    precision: Precision | None = None
