"""Constants that an exporter folded at the traced size: fills, position ids and masks."""

from __future__ import annotations

from collections.abc import Iterable

from dltypes.inference.node import Node
from dltypes.inference.values import Shape
from dltypes.symbolic.dim import Dim, symbol
from dltypes.unfreezing.constants import Constant
from dltypes.unfreezing.edits import Band, Iota, Prefix, Ramp, Stretch
from dltypes.unfreezing.tracking import EXPORT_AGAIN, Tracking, rule

BROADCASTING = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"""
# These take any operand at any size.
_FREE = f"{BROADCASTING} Concat GatherElements ScatterElements"
# These take their first one so.
_FIRST = """Abs Cast CastLike Cos CumSum Expand Flatten Identity Neg Not OneHot Reshape Sin Slice
Squeeze Tile Transpose Trilu Unsqueeze"""
_OTHERS = "Attention Gather GatherND GRU LSTM MatMul RNN RotaryEmbedding ScatterND"


def _open_axes(node: Node, index: int, rank: int) -> Iterable[int]:
    """The axes along which an operand may follow a dim. A layer's weights never do."""
    match node.op, index:
        case ("GatherND" | "ScatterND", 1):
            return range(rank - 1)
        case ("MatMul", _):
            return range(rank - 2)
        case ("GRU" | "LSTM" | "RNN", 5 | 6):
            return [0 if node.get("layout") else 1]
        case ("Gather", 1) | ("ScatterND" | "Attention" | "RotaryEmbedding", _):
            return range(rank)
    return range(
        rank if node.op in _FREE.split() or (node.op in _FIRST.split() and not index) else 0
    )


@rule(f"{_FREE} {_FIRST} {_OTHERS}")
def regular_constants(tracking: Tracking, node: Node) -> None:
    """Each axis along which a constant could go on becomes an unknown, anew for each use."""
    if node.stored in tracking.shape_nodes:
        return
    for index, value in enumerate(node.inputs):
        if not (value and value.dims and value.is_stored and not value.from_data):
            continue
        axes = [axis for axis in _open_axes(node, index, value.rank) if value.dims[axis] != 1]
        if axes and (constant := tracking.constant(node, index)):
            _open(tracking, node, index, constant, axes)


def _open(tracking: Tracking, node: Node, index: int, constant: Constant, axes: list[int]) -> None:
    def could_go_on(axis: int) -> bool:
        size = constant.dims[axis]
        return bool(
            _period(tracking, constant, axis)
            or constant.steps(axis)
            or axis in (constant.band or ())[:2]
            or set(tracking.lengths_of_size(size)) & {*tracking.freed.capped}
        )

    dims = tuple(
        tracking.unknown(node, size) if axis in axes and could_go_on(axis) else size
        for axis, size in enumerate(constant.dims)
    )
    if dims != constant.dims:
        tracking.set_shape(node, index, dims)
        tracking.edit(node, index, Stretch, lambda: _stretch(tracking, node, constant, dims))


def _period(tracking: Tracking, constant: Constant, axis: int) -> int | None:
    """It may be the same all along, or for each row of a batch that was merged with the heads."""
    size, rows = constant.dims[axis], tracking.old_batch or 1
    periods = [1, size // rows] if rows > 1 and size % rows == 0 else [1]
    return next((period for period in periods if constant.repeats(axis, period)), None)


def _stretch(tracking: Tracking, node: Node, constant: Constant, unknowns: Shape) -> Stretch | None:
    facts, dims = tracking.facts, tuple(map(tracking.facts.settled, unknowns))
    if dims == constant.dims:
        return None
    rest = []
    for axis, dim in enumerate(dims):
        if not isinstance(dim, int):
            period = _period(tracking, constant, axis)
            if period == 1 or (period and dim == period * symbol(tracking.freed.batch or "_")):
                constant = constant.head(axis, period)
            else:
                rest.append(axis)
    if not rest:
        return Stretch(dims, constant.dims, None)
    pattern = (
        _counting(tracking, node, constant, rest)
        or _mask(constant, dims, rest)
        or _table(tracking, node, dims, rest)
    )
    if pattern is None:
        own = tuple(dims[axis] for axis in rest)
        cause = f"a weight of shape {[facts.old(dim) for dim in dims]} has that size"
        raise tracking.conflict(node, own, cause, table_hint(tracking, own))
    return Stretch(dims, constant.dims, pattern)


def _counting(
    tracking: Tracking, node: Node, constant: Constant, axes: list[int]
) -> Ramp | Iota | None:
    steps = [step for axis in axes if (step := constant.steps(axis))]
    if len(steps) < len(axes) or not all(step.repeats(axis) for step in steps for axis in axes):
        return None
    long_axes = [axis for axis, size in enumerate(constant.dims) if size > 1]
    if constant.is_iota and len(long_axes) > 1 and axes != long_axes[:1]:
        return Iota()
    first, last = constant.numbers[0], constant.numbers[-1]
    if len(long_axes) == 1 and last == 0:
        return Ramp(tuple(axes), ends_at_zero=True)
    # The new positions of a decoder follow those in its cache.
    if len(long_axes) == 1 and (names := tracking.lengths_of_size(first)):
        if len(names) > 1:
            return None
        tracking.took(node, int(first), symbol(names[0]))
        return Ramp(tuple(axes), shift=symbol(names[0]) - int(first))
    return Ramp(tuple(axes))


def _mask(constant: Constant, dims: Shape, axes: list[int]) -> Band | None:
    if constant.band is None or not {*axes} <= {*constant.band[:2]}:
        return None
    rows, columns, low, high = constant.band
    # With more keys than queries, a causal mask goes by the last of each.
    extra = constant.dims[columns] - constant.dims[rows]
    shift = dims[columns] - dims[rows] - extra if extra and high in (extra, extra - 1) else 0
    return Band(rows, columns, None if low is None else low + shift, high + shift)


def _table(tracking: Tracking, node: Node, dims: Shape, axes: list[int]) -> Prefix | None:
    if not all(str(dims[axis]) in tracking.freed.capped for axis in axes):
        return None
    shape = [tracking.facts.old(dim) for dim in dims]
    tracking.assume(
        node, f"a weight of shape {shape} was taken for a table of positions, and is cut"
    )
    return Prefix(tuple(axes))


def table_hint(tracking: Tracking, dims: Iterable[Dim]) -> str:
    """For a weight that has these dims' size."""
    names = {str(tracking.facts.settled(dim)) for dim in dims}
    if len(names) > 1 or (name := min(names)) not in {*tracking.freed.lengths} - {
        *tracking.freed.capped
    }:
        return EXPORT_AGAIN
    limit = f"--require '{name} <= {tracking.freed.traced[name]}'"
    return f"{EXPORT_AGAIN}; or, if it is a table of positions that may be cut, pass {limit}"
