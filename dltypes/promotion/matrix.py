"""One op over every pair of dtypes, in short names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dltypes.core.dtype import DType
from dltypes.promotion import rules
from dltypes.promotion.operands import STANDARD, Operand, Outcome, number

REFUSED = "-"
TENSORS = tuple(Operand(dtype) for dtype in STANDARD)
COLUMNS = (*TENSORS, number(2), number(0.5))


def short(dtype: DType | None) -> str:
    if dtype is None:
        return REFUSED
    return re.sub("(?<=[fiuc])(loat|nt|int|omplex)", "", dtype.name)


def heading(operand: Operand) -> str:
    return short(operand.dtype) if operand.is_tensor else str(operand)


def cell(
    mode: str, op: str, operands: Sequence[Operand], mixed: DType | None = None
) -> DType | None:
    result = rules.outcome(mode, op, tuple(operands), mixed)
    return result.dtype if isinstance(result, Outcome) else None


def columns(op: str, mixed: DType | None = None) -> list[Operand]:
    """The second operands of a binary op."""
    return [b for b in COLUMNS if not rules.uncovered(op, (TENSORS[0], b), mixed)]
