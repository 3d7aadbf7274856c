"""A narrow net, and how it was chosen."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dltypes.precision.net import Net
from dltypes.precision.watching import Range
from dltypes.verify.fidelity import Fidelity


@dataclass(frozen=True)
class Choice:
    """`fidelity` is that on the calibration batches, and `share` that of the narrow weights."""

    wide: Net
    net: Net
    fidelity: Fidelity
    share: float
    ranges: Mapping[str, Range]
    # node: why it is wider than was asked
    reasons: Mapping[str, str]
    # node: what it computes in, where its output's dtype does not say
    dtypes: Mapping[str, str]
    masked: Collection[str] = ()
    clamped: Sequence[str] = ()
