"""What the search along two graphs is given, and what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dltypes.comparing.pairing import Link
from dltypes.core.differences import Fault, LayerError
from dltypes.core.dtype import DType
from dltypes.protocols import Array, Feeds


@dataclass(frozen=True)
class Task:
    """Each of the first four has an entry for A and one for B."""

    labels: Sequence[str]
    graphs: Sequence[Path]
    feeds: Sequence[Feeds]
    # In the order of the graph's outputs, which may have other names.
    output_names: Sequence[Sequence[str]]
    inputs: Sequence[Link]
    outputs: Sequence[Link]
    # The places among `outputs` of those whose values are wanted back.
    shown: Sequence[int]
    weight_dtypes: Sequence[DType]
    scratch: Path
    reduce_into: Path | None


@dataclass(frozen=True)
class Outcome:
    faults: tuple[Fault, ...]
    layers: tuple[LayerError, ...]
    # The narrowest dtype, and the relative error that it explains in one layer.
    precision: str
    tolerance: float
    # Whether the search reached the outputs.
    is_whole: bool
    # The shown outputs of A and B, as their graphs give them node by node.
    results: Sequence[tuple[Array, Array]]
    not_reduced: str | None


def run(task: Task) -> Outcome:
    """In the worker, which alone imports what this needs."""
    from dltypes.comparing.layers.search import search

    return search(task)
