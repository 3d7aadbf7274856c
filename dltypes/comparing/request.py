"""What a caller asks of a comparison."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from dltypes.errors import UsageError
from dltypes.protocols import Tracing


@dataclass(frozen=True)
class Request:
    a: Any
    b: Any
    tracing: Tracing
    data: Any = None
    max_error: float | None = None
    min_cosine: float | None = None
    trust: bool = False
    # Whether the layers are wanted even if the outputs match.
    with_layers: bool = False
    # An empty folder for the subgraphs that show the first fault.
    reduce_into: Path | None = None
    # What messages call the two, where that is not their path.
    labels: tuple[str | None, str | None] = (None, None)

    def __post_init__(self) -> None:
        error, cosine = self.max_error, self.min_cosine
        if error is not None and not (isinstance(error, Real) and float(error) >= 0):
            raise UsageError(f"the allowed error is {error!r}", "give a number from 0 up")
        if cosine is not None and not (isinstance(cosine, Real) and 0 < float(cosine) <= 1):
            raise UsageError(f"the least cosine is {cosine!r}", "give a number above 0, up to 1")

    @property
    def has_limits(self) -> bool:
        return self.max_error is not None or self.min_cosine is not None
