"""Ops that index a freed axis, or that look positions up in a table."""

from __future__ import annotations

from dltypes.inference.node import Node
from dltypes.inference.values import Shape, Value, replaced, size_of, small_count
from dltypes.symbolic.dim import Dim, Expr, symbol
from dltypes.unfreezing.edits import RowOffsets
from dltypes.unfreezing.rules.places import TAKES_ROWS, from_either_end, note_span, require_line
from dltypes.unfreezing.tracking import Tracking, inputs_of, rule

_FIXED = "its indices were computed for the old size"


@rule("Gather")
def gather(tracking: Tracking, node: Node) -> None:
    facts, (x, indices) = tracking.facts, inputs_of(node)
    if not (x and indices) or node.stored in tracking.shape_nodes:
        return
    dim = x.shape[node.axis(node.get("axis", 0), x.rank)]
    place = node.scalar(indices) if small_count(indices.dims) == 1 else None
    if not facts.freed_in(dim):
        if not (x.from_data or indices.from_data):
            _from_table(tracking, node, indices, place)
    elif facts.has_batch(dim) and not indices.rank and not indices.from_data:
        if not isinstance(place, Expr):
            raise tracking.conflict(node, (symbol(tracking.freed.batch or ""),), TAKES_ROWS)
    elif place is not None and not facts.has_batch(dim):
        _one_place(tracking, node, dim, place)
    else:
        _check_strides(tracking, node, dim, indices)
        if not _add_row_offsets(tracking, node, dim, indices.shape):
            _cover(tracking, node, dim, indices)
        _require_to_follow(tracking, node, dim, indices.bounds())


def _from_table(tracking: Tracking, node: Node, indices: Value, place: object) -> None:
    # The position of a decoder's one new token is the length of its cache.
    if isinstance(place, int) and len(names := tracking.lengths_of_size(place)) == 1:
        tracking.took(node, place, symbol(names[0]))
        tracking.set_items(node, 1, [symbol(names[0])])
    tracking.check_later(lambda: require_line(tracking, node, indices.dims or ()))


def _one_place(tracking: Tracking, node: Node, dim: Dim, place: object) -> None:
    if isinstance(place, int) and place >= 0:
        note_span(tracking, node, dim, place, place + 1)
        tracking.set_items(node, 1, [from_either_end(tracking, node, dim, place)])
    elif isinstance(place, Expr) and tracking.facts.old(place) is None and tracking.trip_counts:
        tracking.equate(tracking.trip_counts[-1], dim)


def _counted(tracking: Tracking, node: Node) -> frozenset[str]:
    return tracking.counted.get(node.stored.inputs[1], frozenset())


def _check_strides(tracking: Tracking, node: Node, dim: Dim, indices: Value) -> None:
    """An index into merged axes holds the sizes of the inner ones."""
    facts, constant = tracking.facts, tracking.constant(node, 1)
    inner = [factor for factor in facts.factors(dim) if facts.old(factor) != 1][1:]
    is_whole = constant and constant.is_iota and len(constant.numbers) == facts.old(dim)
    if is_whole and inner and tracking.equate(size_of(indices.shape), dim):
        return
    is_own = indices.reach or (indices.from_data and not facts.has_batch(dim))
    if not is_own and facts.freed_in(*inner) - _counted(tracking, node):
        raise tracking.conflict(node, tuple(inner), _FIXED)


def _cover(tracking: Tracking, node: Node, dim: Dim, indices: Value) -> None:
    """Indices that count through an axis, singly or in windows, go on to its end at any size."""
    constant = tracking.constant(node, 1)
    if (
        not constant
        or (axis := next((i for i, n in enumerate(constant.dims) if n > 1), None)) is None
    ):
        bounds, size = indices.bounds(), tracking.facts.old(dim)
        if indices.ramp and bounds and [*map(tracking.facts.old, bounds)] == [0, (size or 0) - 1]:
            tracking.equate(size_of(indices.shape), dim)
    elif (steps := constant.steps(axis)) and len(set(steps.numbers)) == 1 and steps.numbers[0]:
        step = abs(int(steps.numbers[0]))
        last_of_first = max(constant.numbers) - step * (constant.dims[axis] - 1)
        tracking.equate(indices.shape[axis], (dim - 1 - last_of_first) // step + 1)


def _add_row_offsets(
    tracking: Tracking, node: Node, dim: Dim, shape: Shape, column: int | None = None
) -> bool:
    """In a batch of one, the numbers of the rows were folded to a 0."""
    facts, indices = tracking.facts, inputs_of(node)[1]
    if tracking.old_batch != 1 or not facts.has_batch(dim) or not indices:
        return False
    batch = symbol(tracking.freed.batch or "")
    if str(batch) in _counted(tracking, node) or indices.reach or None in map(facts.old, shape):
        return False
    first, *inner = facts.factors(dim)
    rows = shape if column is None else shape[:-1]
    axes = [axis for axis, own in enumerate(rows) if facts.has_batch(own)]
    axes = axes or [axis for axis, own in enumerate(rows) if own == 1]
    if first != batch or not axes or facts.old(rows[axes[0]]) != 1:
        raise tracking.conflict(node, (batch,), TAKES_ROWS)
    axis = tracking.choose((dim, shape), axes, batch)
    dims = replaced(shape, axis, batch)
    tracking.set_shape(node, 1, dims)

    def make() -> RowOffsets:
        return RowOffsets(
            tuple(map(facts.settled, dims)), axis, facts.settled(size_of(inner)), column
        )

    tracking.edit(node, 1, RowOffsets, make)
    return True


def _require_to_follow(
    tracking: Tracking, node: Node, dim: Dim, bounds: tuple[Dim, Dim] | None
) -> None:
    """Fixed indices that reach far into an axis would leave out what it gains."""
    facts, indices = tracking.facts, inputs_of(node)[1]
    if not indices or indices.from_data or indices.dims is None:
        return

    def check() -> None:
        names = facts.freed_in(dim) - facts.freed_in(*indices.shape) - _counted(tracking, node)
        if not names:
            return
        if bounds is None:
            message = f"fixed indices into `{facts.settled(dim)}` stay as they are"
            tracking.assume(node, message)
        elif isinstance(bounds[1], int) and 2 * bounds[1] >= (facts.old(dim) or 0):
            raise tracking.conflict(node, tuple(map(symbol, names)), _FIXED)

    tracking.check_later(check)


@rule("GatherND ScatterND")
def by_coordinates(tracking: Tracking, node: Node) -> None:
    x, indices, constant = *inputs_of(node)[:2], tracking.constant(node, 1)
    if not (x and indices and indices.shape and isinstance(depth := indices.shape[-1], int)):
        return
    dims = x.shape[node.get("batch_dims", 0) :][:depth]
    for column, dim in enumerate(dims):
        _add_row_offsets(tracking, node, dim, indices.shape, column)
    for column, dim in enumerate(dims):
        bounds = indices.columns[column].bounds() if indices.columns else None
        if constant and (numbers := constant.numbers[column::depth]):
            bounds = min(numbers), max(numbers)
        if tracking.facts.freed_in(dim):
            _check_strides(tracking, node, dim, indices)
            if depth == 1:
                _cover(tracking, node, dim, indices)
            _require_to_follow(tracking, node, dim, bounds)


@rule("GatherElements ScatterElements")
def by_elements(tracking: Tracking, node: Node) -> None:
    """ONNX lets the indices be smaller than the data, so only their traced sizes tie the two."""
    x, indices = inputs_of(node)[:2]
    if not (x and indices) or node.stored in tracking.shape_nodes:
        return
    along = node.axis(node.get("axis", 0), x.rank)
    for axis, (dim, own) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if axis != along:
            tracking.equate(dim, own)
    if tracking.facts.freed_in(x.shape[along]):
        _require_to_follow(tracking, node, x.shape[along], indices.bounds())
