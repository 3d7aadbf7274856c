"""The changes that free a graph's dims. Their dims are in terms of the inputs' symbols."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.formats.onnx.graph import Node
from dltypes.inference.values import Shape
from dltypes.symbolic.dim import Dim
from dltypes.unfreezing.dims import FreedDims


@dataclass(frozen=True)
class Numbers:
    """A list of sizes, or a single number, gets these elements. None keeps the old one."""

    items: tuple[Dim | None, ...]
    dtype: DType
    dims: Shape
    is_reciprocal: bool = False


@dataclass(frozen=True)
class Ramp:
    """It counts along these axes: from its first element, or towards its last."""

    axes: tuple[int, ...]
    ends_at_zero: bool = False
    # What is added to every element, where the count starts at another dim.
    shift: Dim = 0


@dataclass(frozen=True)
class Iota:
    """It counts from 0 through all its elements."""


@dataclass(frozen=True)
class Band:
    """It has one value where `low <= column - row <= high`, and another elsewhere."""

    rows: int
    columns: int
    low: Dim | None
    high: Dim


@dataclass(frozen=True)
class Prefix:
    """It is the start of a table along these axes."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Stretch:
    """A constant is cut to `kept`, continued by `pattern`, and repeated until it has `dims`."""

    dims: Shape
    kept: tuple[int, ...]
    pattern: Ramp | Iota | Band | Prefix | None


@dataclass(frozen=True)
class Repeat:
    """A tensor that was made for a batch of one is repeated for each row."""

    axis: int
    rank: int


@dataclass(frozen=True)
class RowOffsets:
    """Indices that were made for a batch of one get `dims`, and each row along `axis` its offset.

    They are coordinates if they have a `column`, which is the one for the batch.
    """

    dims: Shape
    axis: int
    stride: Dim
    column: int | None = None


@dataclass(frozen=True)
class Settings:
    """The node gets these attributes, where None drops one, and perhaps another op."""

    attributes: tuple[tuple[str, Any], ...]
    op: str | None = None


Change: TypeAlias = Numbers | Stretch | Repeat | RowOffsets | Settings


class Edit(NamedTuple):
    node: Node
    # Which of its inputs changes.
    place: int
    change: Change


class Rows(NamedTuple):
    """The axis of an output that holds the batch, and the size of what comes before it there."""

    axis: int
    outer: Dim


@dataclass(frozen=True)
class Plan:
    """`rows` has None for an output that is the same for every batch, and lacks one whose shape
    is not known."""

    freed: FreedDims
    edits: tuple[Edit, ...]
    rows: Mapping[str, Rows | None]
    # The warnings for each number whose meaning the graph leaves open.
    assumptions: tuple[Finding, ...]


class Conflict(Exception):
    """The dims cannot be freed, at least with the choices that were made on the way."""

    def __init__(self, finding: Finding, symbols: frozenset[str] = frozenset()) -> None:
        super().__init__(finding.message)
        self.finding, self.symbols = finding, symbols
