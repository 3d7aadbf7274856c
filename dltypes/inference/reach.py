"""Follow the indices that one op finds in the data, as ArgMax does, to the op that uses them."""

from __future__ import annotations

from collections.abc import Sequence

from dltypes.inference.node import Node
from dltypes.inference.values import Reach, Value
from dltypes.symbolic.constraint import at_least
from dltypes.symbolic.dim import Dim, Expr

# Each element of the result is one of the first input's.
_SELECTING = frozenset(
    """Compress Expand Flatten Gather GatherElements GatherND Reshape Slice Split Squeeze Tile
    Unsqueeze""".split()
)


def hand_on(node: Node, source: Value, results: Sequence[object]) -> None:
    """Give a standard op's results the reach that follows from that of its first input."""
    if (reach := source.reach) is None or node.stored.domain:
        return
    start = 0
    for result in results:
        if not isinstance(result, Value) or result is source or result.dims is None:
            continue
        if node.op == "Cast":
            is_wide = result.dtype is not None and result.dtype.name in ("int32", "int64")
            result.reach = reach if is_wide else None
        elif reach.axis is None:
            result.reach = reach if node.op in (*_SELECTING, "Transpose") else _scaled(node, reach)
        elif node.op == "Transpose":
            order = list(node.get("perm", range(source.rank)[::-1]))
            result.reach = Reach(reach.sizes, order.index(reach.axis))
        elif node.op == "Split" and isinstance(count := result.shape[reach.axis], int):
            result.reach = coordinates(reach.sizes[start : start + count], reach.axis)
            start = (start + count) % len(reach.sizes)
        elif node.op in ("Gather", "Slice"):
            pick = _gathered if node.op == "Gather" else _sliced
            result.reach = pick(node, source.rank, result, reach, reach.axis)


def coordinates(sizes: Sequence[Dim], axis: int) -> Reach | None:
    return Reach(tuple(sizes), axis if len(sizes) > 1 else None) if sizes else None


def _scaled(node: Node, reach: Reach) -> Reach | None:
    """After arithmetic with one number, as where a flat index is split into row and column."""
    other = node.inputs[1] if len(node.inputs) == 2 else None
    if other is None or len(other.items or ()) != 1 or not other.items:
        return None
    number, (size,) = other.items[0], reach.sizes
    if not isinstance(number, int | Expr) or not node.facts.holds(at_least(number, 1)):
        return None
    match node.op:
        case "Add":
            return Reach((size + number,))
        case "Mul":
            return Reach(((size - 1) * number + 1,))
        case "Div":
            return Reach((size // number if size % number == 0 else (size - 1) // number + 1,))
        case "Mod":
            return Reach((node.facts.least(size, number),))
    return None


def _gathered(node: Node, rank: int, result: Value, reach: Reach, along: int) -> Reach | None:
    axis, chosen = node.get("axis", 0) % rank, node.inputs[1] and node.inputs[1].items
    if axis != along:
        return Reach(reach.sizes, along + (result.rank - rank if axis < along else 0))
    if not isinstance(chosen, tuple) or not all(isinstance(place, int) for place in chosen):
        return None
    sizes = [reach.sizes[place] for place in chosen]
    return coordinates(sizes, along) if len(sizes) == 1 or result.rank == rank else None


def _sliced(node: Node, rank: int, result: Value, reach: Reach, along: int) -> Reach | None:
    given = (*node.inputs[1:], None, None, None, None)
    if given[0] is None:
        return None
    firsts, count = node.items(given[0]), result.shape[along]
    axes = node.axes(node.integers(given[2]) or range(len(firsts)), rank)
    if along not in axes:
        return reach
    place, steps = axes.index(along), node.integers(given[3])
    if not (isinstance(first := firsts[place], int) and isinstance(count, int)):
        return None
    return coordinates(reach.sizes[first :: steps[place] if steps else 1][:count], along)
