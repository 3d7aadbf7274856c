"""What a recipe's search is given, and what it finds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from dltypes.precision.calibration import Range
from dltypes.protocols.precision import Batch
from dltypes.verify.fidelity import Fidelity


@dataclass(frozen=True)
class Candidate:
    """`fidelity` is that on the calibration batches, and `share` that of the converted weights."""

    reference: ir.Model
    model: ir.Model
    fidelity: Fidelity
    share: float
    ranges: Mapping[str, Range]
    # node: why it is wider than was asked
    reasons: Mapping[str, str]
    # node: what it computes in, where its output's dtype does not say
    dtypes: Mapping[str, str]
    masked: Collection[str] = ()
    clamped: Sequence[str] = ()
    # What `share` counts, and why it may be 0 though no node has a reason.
    unit: str = "weights"
    obstacle: str = "it has no float weights that are large enough"


class Search(Protocol):
    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        """Find the narrowest model that uses at most the share `aim` of the budget."""
