"""How two models differ: at their outputs, and along their graphs."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

Cause = Literal["weight", "attribute", "op"]


@dataclass(frozen=True)
class Place:
    """A node, with its module path and its source line where the file has them."""

    node: str
    op: str
    module: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.node}: {self.op}" + (f" in `{self.module}`" if self.module else "")


@dataclass(frozen=True)
class OutputError:
    """The worst over all the runs. `matches` is None for a random output."""

    a: str
    b: str
    max_error: float = 0.0
    relative_error: float = 0.0
    worst_cosine: float | None = None
    matches: bool | None = True


@dataclass(frozen=True)
class LayerError:
    """Two nodes that compute the same tensor. `error` is relative, with each model run by itself.
    `own_error` is what is left of it when both are fed the same inputs at that layer."""

    a: Place
    b: Place
    error: float
    own_error: float
    is_fault: bool = False


@dataclass(frozen=True)
class Fault:
    """A layer that differs on the same inputs, by more than rounding explains."""

    cause: Cause
    a: Place
    b: Place
    detail: str
    own_error: float


@dataclass(frozen=True)
class Differences:
    """`rounding` is the relative error up to which a layer counts as the same in both."""

    a: str
    b: str
    tolerance: str
    outputs: tuple[OutputError, ...] = ()
    faults: tuple[Fault, ...] = ()
    layers: tuple[LayerError, ...] = ()
    rounding: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return dict(_as_json(asdict(self)))


def _as_json(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return [_as_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
