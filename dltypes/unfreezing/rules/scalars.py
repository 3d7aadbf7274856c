"""Single numbers that equal a length. No shape shows whether one stands for it."""

from __future__ import annotations

import math

from dltypes.inference.node import Node
from dltypes.inference.values import Value, size_of, small_count
from dltypes.symbolic.dim import Dim
from dltypes.unfreezing.edits import Numbers
from dltypes.unfreezing.rules.batches import reduced_dims
from dltypes.unfreezing.rules.stretching import BROADCASTING
from dltypes.unfreezing.tracking import Tracking, inputs_of, rule

# Smaller numbers are in every formula.
_SMALLEST = 3
# That of a reciprocal in float16.
_ROUNDING = 1e-3


@rule("ReduceL1 ReduceMean ReduceSum ReduceSumSquare")
def note_sum(tracking: Tracking, node: Node) -> None:
    if (x := inputs_of(node)[0]) and tracking.facts.freed_in(*(dims := reduced_dims(node, x))):
        tracking.sums[node.stored] = size_of(dims)


@rule("Cast Identity Reshape Squeeze Unsqueeze")
def pass_sum_on(tracking: Tracking, node: Node) -> None:
    if (x := inputs_of(node)[0]) and x.producer in tracking.sums:
        tracking.sums[node.stored] = tracking.sums[x.producer]


@rule(BROADCASTING)
def with_a_number(tracking: Tracking, node: Node) -> None:
    if len(node.inputs) != 2 or node.stored in tracking.shape_nodes:
        return
    for index, (value, other) in enumerate(zip(node.inputs, node.inputs[::-1], strict=True)):
        if not (value and other) or (number := _number(tracking, node, index, value)) is None:
            continue
        count = tracking.sums.get(other.producer)
        if count is not None and node.op in ("Div", "Mul"):
            tracking.sums[node.stored] = count
            if _takes_count(tracking, node, index, value, number, count):
                continue
        is_position = other.is_index or not other.from_data or count is not None
        if (
            is_position
            and abs(number) >= _SMALLEST
            and (names := tracking.lengths_of_size(abs(number)))
        ):
            tracking.kept(node, f"{number:g}", names)


def _number(tracking: Tracking, node: Node, index: int, value: Value) -> float | None:
    if small_count(value.dims) != 1 or value.from_data:
        return None
    constant = None if value.items else tracking.constant(node, index)
    number, *_ = value.items or (constant and constant.numbers) or (None,)
    return number if isinstance(number, int | float) else None


def _takes_count(
    tracking: Tracking, node: Node, index: int, value: Value, number: float, count: Dim
) -> bool:
    """A mean divides a sum by the count, and a variance by one less."""
    facts, dtype = tracking.facts, value.dtype
    for dim in (count, count - 1):
        size = facts.old(dim) or 0
        is_reciprocal = math.isclose(number * size, 1, rel_tol=min(_ROUNDING, 0.5 / max(size, 1)))
        if dtype and size >= _SMALLEST - (dim == count) and (number == size or is_reciprocal):
            change = Numbers((facts.settled(dim),), dtype, value.shape, is_reciprocal)
            tracking.took(node, f"{size} in 1/{size}" if is_reciprocal else size, dim)
            tracking.change(node, index, change)
            return True
    return False
