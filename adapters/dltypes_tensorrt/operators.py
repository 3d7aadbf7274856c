"""The ops, dtypes and restrictions that each release of TensorRT lists."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dltypes.casting.rules import named
from dltypes.core.dtype import DType
from dltypes.core.releases import ReleaseTable

TABLE = Path(__file__).with_name("operators.txt")

# The parser's source has a case for each of these, though the list omits it.
_PARSED_TOO = {
    "Cast": named("int8"),
    "Clip": named("int32 int64"),
    "Constant": named("int8 uint8"),
    "ConstantOfShape": named("bool float16 int32 int64"),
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
    # The 64-bit dtypes that it computes in 32 bits.
    narrowed: frozenset[DType]
    ops: Mapping[str, frozenset[DType]]
    restrictions: Mapping[str, tuple[str, ...]]


@cache
def table() -> ReleaseTable:
    return ReleaseTable(TABLE.read_text())


@cache
def operators(release: str) -> Operators:
    rows = {name: rest for name, _, rest in (row.partition(" ") for row in table().rows(release))}
    first, last = map(int, rows.pop("opsets").split())
    dtypes, narrowed = named(rows.pop("dtypes")), named(rows.pop("narrows"))
    ops, restrictions = {}, {}
    for op, row in rows.items():
        names, _, rules = row.partition(";")
        # Some rows list no dtypes.
        ops[op] = ((named(names) or dtypes) | _PARSED_TOO.get(op, frozenset())) & dtypes
        restrictions[op] = tuple(rules.split())
    return Operators(release, range(first, last + 1), dtypes, narrowed, ops, restrictions)
