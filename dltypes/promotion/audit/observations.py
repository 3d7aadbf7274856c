"""An op that ran, in neutral terms. Its values are read only when a check asks for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.promotion import rules
from dltypes.promotion.operands import Operand, Outcome, Refusal
from dltypes.promotion.ops import OPS, expression
from dltypes.promotion.values import shown
from dltypes.protocols import Array
from dltypes.protocols.audit import Call


class Unreadable(Exception):
    """The values of a tensor that is only being traced, or is not dense."""


@dataclass
class OpEvent:
    call: Call
    operands: tuple[Operand, ...]
    dtype: DType
    result: Any
    read: Callable[[Any], Array]

    @property
    def op(self) -> str:
        return self.call.op

    @property
    def family(self) -> str:
        return OPS.get(self.op, self.op)

    @property
    def framework(self) -> str:
        return self.call.mode.removesuffix("-cuda")

    def __str__(self) -> str:
        if self.op == "cast" and self.call.options is None:
            return expression(self.call.label, *self.operands, f"dtype={self.dtype}")
        if self.op == "cast":
            return f"{self.operands[0]} to {self.dtype}" if self.operands else f"dtype={self.dtype}"
        if self.op == "update":
            return expression(self.call.label, *self.operands)
        if self.family in ("layer", "other"):
            return f"{self.call.label or self.op}({self.operands[0]})"
        distinct = self.operands if len(self.operands) < 3 else dict.fromkeys(self.operands)
        text = expression(self.op if len(distinct) < 3 else "concat", *distinct)
        return f"{text}, in place" if self.call.in_place else text

    @cached_property
    def values(self) -> list[Array]:
        return [self.read(operand) for operand in self.call.operands]

    @cached_property
    def actual(self) -> Array:
        return self.read(self.result)

    @cached_property
    def options(self) -> dict[str, Any]:
        options = dict(self.call.options or {})
        if "condition" in options:
            options["condition"] = self.read(options["condition"]).astype(bool)
        if self.family == "reduction":
            options["axis"] = self._axes[0] if len(self._axes) == 1 else self._axes
        return options

    @cached_property
    def _axes(self) -> tuple[int, ...]:
        """Counted from the end, since the values may have mapped axes in front."""
        rank, axis = len(self.call.operands[0].shape), (self.call.options or {}).get("axis")
        named = range(rank) if axis is None else np.ravel(axis).tolist()
        return tuple(place % rank - rank for place in named if rank)

    @property
    def summed(self) -> int:
        """How many elements go into each result of a reduction."""
        return math.prod(self.call.operands[0].shape[axis] for axis in self._axes)

    def outcome(self, mode: str, mixed: DType | None = None) -> Outcome | Refusal | None:
        """None where the rules do not cover it."""
        return outcome_of(mode, self.op, self.operands, mixed)

    @cached_property
    def own(self) -> Outcome:
        """How the source framework computed it."""
        mixed = self.call.mixed
        found = self.outcome(self.call.mode if mixed else self.framework, mixed)
        return found if isinstance(found, Outcome) else Outcome(self.dtype, self.dtype)

    def example(self, wrong: Array, *results: Array) -> tuple[str, ...]:
        """At the first wrong place: the op on its operands there, and each result."""
        index = np.unravel_index(int(wrong.argmax()), wrong.shape)
        if self.family in ("reduction", "joining"):
            inputs = "these inputs"
        else:
            at = [shown(np.broadcast_to(array, wrong.shape)[index]) for array in self.values]
            inputs = at[0] if self.op in ("cast", "asarray") else f"`{expression(self.op, *at)}`"
        return inputs, *(shown(result[index]) for result in results)


def outcome_of(
    mode: str, op: str, operands: Sequence[Operand], mixed: DType | None = None
) -> Outcome | Refusal | None:
    if op not in OPS:
        return None
    if OPS[op] == "joining":
        operands = [Operand(operand.dtype, weak=operand.weak) for operand in operands]
        while len(operands) > 2:
            first = outcome_of(mode, op, operands[:2], mixed)
            if not isinstance(first, Outcome):
                return first
            operands[:2] = [Operand(first.dtype, weak=first.weak)]
        operands = (operands * 2)[:2]
    elif OPS[op] in ("reduction", "index", "layer"):
        operands = [Operand(operands[0].dtype, weak=operands[0].weak)]
    if rules.uncovered(op, tuple(operands), mixed):
        return None
    return rules.outcome(mode, op, tuple(operands), mixed)
