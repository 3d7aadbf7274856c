"""What the frameworks' rules are built from: lattices, and tables of missing kernels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from dltypes.core.dtype import DTYPES, DType
from dltypes.promotion.operands import (
    BOOL,
    COMPLEX,
    FLOAT8,
    FLOATS,
    INEXACT,
    INTEGERS,
    UNSIGNED,
    Operand,
    Outcome,
    Refusal,
    is_within,
)
from dltypes.promotion.ops import FAMILIES, OPS

_GROUPS = {
    "integers": INTEGERS,
    "unsigned": UNSIGNED,
    "wide-unsigned": UNSIGNED[1:],
    "floats": FLOATS,
    "float8": FLOAT8,
    "complex": COMPLEX,
    "inexact": INEXACT,
}
ORDERINGS = "less less_equal greater greater_equal"
SHIFTS = "bitwise_left_shift bitwise_right_shift"
SUMS = ("sum", "mean", "cumulative_sum")
STATISTICS = ("mean", "var", "std")


def ops_named(text: str) -> frozenset[str]:
    """From the names of ops and of their families."""
    families: Mapping[str, str] = dict(FAMILIES.items())
    return frozenset(op for word in text.split() for op in families.get(word, word).split())


def all_but(text: str) -> str:
    """The names of all other ops."""
    return " ".join(OPS.keys() - ops_named(text))


def dtypes_named(text: str) -> frozenset[DType]:
    return frozenset(d for word in text.split() for d in _GROUPS.get(word) or [DTYPES[word]])


class Lattice:
    """Each line is a chain of types, every one promoting to the next."""

    def __init__(self, chains: str) -> None:
        self._next: dict[str, set[str]] = {}
        for chain in map(str.split, chains.splitlines()):
            for index, name in enumerate(chain):
                self._next.setdefault(name, set()).update(chain[index + 1 : index + 2])
        self._above = cache(self._reachable)

    def _reachable(self, name: str) -> frozenset[str]:
        return frozenset([name]).union(*map(self._above, self._next[name]))

    def join(self, *names: str) -> str | None:
        """The lowest type above all of them. Of several, the one that is written first."""
        shared = frozenset.intersection(*map(self._above, names))
        higher = {above for name in shared for above in self._above(name) - {name}}
        return next((name for name in self._next if name in shared - higher), None)


class MissingKernels:
    """From dtypes to the ops that do not take them."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._missing = {
            (op, dtype)
            for names, ops in table.items()
            for dtype in dtypes_named(names)
            for op in ops_named(ops)
        }

    def require(self, op: str, dtype: DType) -> None:
        if (op, dtype) in self._missing:
            raise Refusal(f"has no {op} for {dtype}")


def computed_in(op: str, common: DType, *, weak: bool = False) -> Outcome:
    """Most ops return the dtype that they compute in."""
    if OPS[op] == "comparison":
        return Outcome(BOOL, common)
    if op in ("abs", "var", "std") and common.element:
        return Outcome(common.element, common, weak)
    return Outcome(common, common, weak)


def require_range(operand: Operand, dtype: DType) -> None:
    if operand.integer is not None and not is_within(operand.integer, dtype):
        raise Refusal(f"cannot make {dtype} of {operand}")


def require_whole_power(op: str, operands: tuple[Operand, ...], common: DType) -> None:
    if op == "pow" and common.kind == "integer" and (operands[1].integer or 0) < 0:
        raise Refusal("cannot raise an integer to a negative power")


def require_divisor(op: str, operands: tuple[Operand, ...], common: DType) -> None:
    divisor = operands[1].value if operands[1:] else None
    is_division = op in ("divide", "floor_divide", "remainder") and common.kind == "integer"
    if is_division and isinstance(divisor, int) and not wrapped(divisor, common):
        wraps = f", which {divisor} is in {common}" if divisor else ""
        raise Refusal(f"cannot divide an integer by zero{wraps}")


def wrapped(value: int, dtype: DType) -> int:
    """What is left of an integer in an integer dtype."""
    low, count = int(dtype.min or 0), 1 << (dtype.bits or 0)
    return (value - low) % count + low
