"""Gradients that float16 rounds to zero, and the loss scales that keep them."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from dltypes.core.dtype import DType
from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.operands import FLOAT16
from dltypes.protocols import Array
from dltypes.protocols.audit import Gradients

_LARGEST_POWER = 40
# A few elements always cancel to almost nothing. A finding needs this share of all of them, or of
# one weight matrix.
_SHARE_OF_ALL, _SHARE_OF_ONE = 0.01, 0.1


def underflow(gradients: Gradients, loss: DType) -> Remark | None:
    """Takes the largest scale that does not overflow as the truth."""
    powers = range(16 if loss is FLOAT16 else _LARGEST_POWER + 1)

    def overflows(power: int) -> bool:
        return not all(np.isfinite(array).all() for array in gradients(2.0**power))

    highest = bisect_left(powers, True, key=overflows) - 1
    if highest < 1:
        return None
    present = [array != 0 for array in gradients(2.0**highest)]

    def lost_at(power: int) -> list[Array]:
        pairs = zip(present, gradients(2.0**power), strict=True)
        return [is_present & (array == 0) for is_present, array in pairs]

    def is_harmful(lost: list[Array], leeway: float = 1) -> bool:
        counts = [(a.ndim, int(a.sum()), int(b.sum())) for a, b in zip(lost, present, strict=True)]
        gone, total = (sum(row[i] for row in counts) for i in (1, 2))
        in_one = any(rank > 1 and n > leeway * _SHARE_OF_ONE * of for rank, n, of in counts)
        return in_one or gone > leeway * _SHARE_OF_ALL * total

    lost = lost_at(0)
    if not is_harmful(lost):
        return None
    lowest = bisect_left(range(highest), True, key=lambda p: not is_harmful(lost_at(p), 0.1))
    gone, total = (sum(int(mask.sum()) for mask in masks) for masks in (lost, present))
    return Remark(
        "gradient-underflow",
        f"in float16, {gone:,} of {total:,} gradient elements underflow to 0",
        f"scale the loss by {2 ** ((lowest + highest) // 2)} and the gradients back: scales from "
        f"2**{lowest} to 2**{highest} keep them here. bfloat16 needs no scale",
    )
