"""Ops that are told the size of their result."""

from __future__ import annotations

from typing import Any

from dltypes.core.dtype import DTYPES
from dltypes.inference.node import Node, Result
from dltypes.inference.values import Value
from dltypes.symbolic.dim import Dim, symbol, symbols_of
from dltypes.unfreezing.edits import Settings
from dltypes.unfreezing.tracking import Tracking, inputs_of, operand, rule

_SIZES = {"AffineGrid": 1, "Col2Im": 1, "ConstantOfShape": 0, "Tile": 1}
# A max pool this small is a step of a pyramid, though the picture may have shrunk to its size.
_USUAL_WINDOW = 3


def _open(tracking: Tracking, node: Node, item: Any) -> Any:
    """A 1 stays: where that is a batch, the tensor is repeated where it meets the others."""
    return tracking.unknown(node, item) if isinstance(item, int) and item > 1 else item


@rule(" ".join(_SIZES))
def sized(tracking: Tracking, node: Node) -> None:
    if node.stored not in tracking.shape_nodes and (sizes := operand(node, _SIZES[node.op])):
        tracking.set_items(
            node, _SIZES[node.op], [_open(tracking, node, x) for x in node.items(sizes)]
        )


@rule("Expand")
def expand(tracking: Tracking, node: Node) -> None:
    x, shape = inputs_of(node)[:2]
    if node.stored in tracking.shape_nodes or not (x and shape):
        return
    items = node.items(shape)
    own = ((1,) * len(items) + x.shape)[x.rank :] if items else ()

    def wanted(dim: Dim, item: Any) -> Any:
        if dim == 1:
            return _open(tracking, node, item)
        is_copied = isinstance(item, int) and symbols_of(dim) and tracking.facts.old(dim) == item
        return 1 if is_copied else item

    tracking.set_items(node, 1, map(wanted, own, items))


@rule("Range")
def count(tracking: Tracking, node: Node) -> None:
    start, limit, step = (node.scalar(x) for x in node.inputs if x)
    if node.stored in tracking.shape_nodes or not all(
        isinstance(x, int | float) for x in (limit, step)
    ):
        return
    if step != 1 or limit != int(limit) or (isinstance(start, int | float) and limit - start < 2):
        return
    if isinstance(start, int) and len(names := tracking.lengths_of_size(start)) == 1:
        tracking.took(node, start, symbol(names[0]))
        tracking.set_items(node, 0, [symbol(names[0])])
    if isinstance(limit, int):
        tracking.set_items(node, 1, [tracking.unknown(node, limit)])
    elif isinstance(start, float) and start.is_integer():
        # Inference counts in integers as well, and the edit has the operand's own dtype.
        tracking.set_items(node, 1, [tracking.unknown(node, int(limit))])
        for index, number in ((0, start), (2, step)):
            inputs_of(node)[index] = Value(DTYPES["int64"], (), (int(number),))


@rule("Resize")
def resize(tracking: Tracking, node: Node) -> None:
    """A size that no later op settles is taken for the input's, if it equals that."""
    facts, x, sizes = tracking.facts, inputs_of(node)[0], operand(node, 3)
    if not (x and sizes):
        return

    def wanted(axis: int, item: Any) -> Any:
        dim = x.shape[axis]
        if not isinstance(item, int):
            return item
        if facts.has_batch(dim) or (axis < 2 and symbols_of(dim)):
            return dim if facts.old(dim) == item else item
        if item < 2 or (isinstance(dim, int) and axis < 2):
            return item
        same = [name for name in tracking.lengths_of_size(item) if name in facts.freed_in(dim)]
        default = symbol(same[0]) if len(same) == 1 else None
        return tracking.unknown(node, item, default, is_doubtful=bool(facts.freed_in(dim)))

    axes = node.axes(node.get("axes") or range(x.rank), x.rank)
    tracking.set_items(node, 3, map(wanted, axes, node.items(sizes)))


@rule("TopK")
def sort(tracking: Tracking, node: Node) -> None:
    x, k = inputs_of(node)[0], operand(node, 1)
    assert x
    dim = x.shape[node.axis(node.get("axis", -1), x.rank)]
    if k and tracking.facts.freed_in(dim) and (size := node.scalar(k)) == tracking.facts.old(dim):
        tracking.set_items(node, 1, [tracking.unknown(node, size, default=dim)])


@rule("AveragePool MaxPool")
def global_pool(tracking: Tracking, node: Node) -> Result | None:
    facts, x, kernel = tracking.facts, inputs_of(node)[0], node["kernel_shape"]
    assert x
    is_whole = tuple(map(facts.old, x.shape[2:])) == kernel and facts.freed_in(*x.shape[2:])
    is_padded = any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME")
    is_step = node.op == "MaxPool" and max(kernel) <= _USUAL_WINDOW
    if not is_whole or is_padded or is_step or node.output_count > 1:
        return None
    tracking.assume(
        node, f"the window {list(kernel)} was taken to cover its whole input at any size"
    )
    dropped = tuple((name, None) for name in node.attributes)
    tracking.change(node, 0, Settings(dropped, f"Global{node.op}"))
    return (*x.shape[:2], *[1] * len(kernel))


@rule("Loop")
def loop(tracking: Tracking, node: Node) -> None:
    """Its count is settled if its body takes a place of a length at each step."""
    steps = (limit := operand(node, 0)) and node.scalar(limit)
    if isinstance(steps, int) and tracking.lengths_of_size(steps):
        tracking.trip_counts.append(tracking.unknown(node, steps))
        tracking.set_items(node, 0, tracking.trip_counts[-1:])
