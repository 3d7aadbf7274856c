"""The ops and dtypes that TensorRT lists, and what its parser takes beyond that list."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dltypes.casting.rules import named
from dltypes.core.dtype import DType

# The parser's source has a case for each of these, though the list omits it.
_PARSED_TOO = {
    "Cast": named("int8"),
    "Clip": named("int32 int64"),
    "Constant": named("int8 uint8"),
    "CumSum": named("int32 int64"),
    "Equal": named("bool"),
    "Identity": named("int8 uint8"),
    "NonZero": named("bfloat16 bool int8 int32 int64"),
}
# These only move elements, and the parser does not look at their dtype. The builder decides.
MOVING_OPS = frozenset(
    """Concat Expand Flatten Gather Identity Pad Reshape Scan Scatter ScatterElements ScatterND
    Shape Size Slice Split Squeeze Tile Transpose Unsqueeze""".split()
)


class Operators(NamedTuple):
    version: str
    opsets: range
    dtypes: frozenset[DType]
    ops: Mapping[str, frozenset[DType]]


@cache
def operators() -> Operators:
    text = Path(__file__).with_name("operators.txt").read_text()
    head, *rows = (line for line in text.splitlines() if not line.startswith("#"))
    version, first, last, dtypes = head.split(maxsplit=3)
    listed = (row.partition(" ") for row in rows)
    ops = {op: named(names) | _PARSED_TOO.get(op, frozenset()) for op, _, names in listed}
    return Operators(version, range(int(first), int(last) + 1), named(dtypes), ops)
