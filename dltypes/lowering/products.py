"""Sums of products of integers, for a target that has such kernels only for floats."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from dltypes.lowering.primitives import target
from dltypes.lowering.tensor import FLOAT64, INT64, Tensor

# float64 holds the sum of 2**31 terms of so many bits exactly.
_TERM_BITS = 22
# The products of pieces are too many beyond that.
_MAX_OPERANDS = 3


def contracted(compute: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """`compute` is linear in each operand. The result wraps around as integers do."""
    dtype, count = operands[0].dtype, len(operands)
    if dtype.eps or target.get().multiplies_integers or not 1 < count <= _MAX_OPERANDS:
        return compute(*operands)
    step = _TERM_BITS // count
    shifts = range(0, dtype.bits or 0, step)
    pieces = [{at: _bits(x.cast(INT64), at, step) for at in shifts} for x in operands]
    terms = (
        compute(*(own[at] for own, at in zip(pieces, places, strict=True)))
        .cast(INT64)
        .binary("bitwise_left_shift", sum(places))
        for places in itertools.product(shifts, repeat=count)
        if sum(places) < shifts.stop
    )
    return sum(terms, next(terms)).cast(dtype)


def _bits(x: Tensor, start: int, count: int) -> Tensor:
    shifted = x.binary("bitwise_right_shift", start)
    return shifted.binary("bitwise_and", (1 << count) - 1).cast(FLOAT64)
