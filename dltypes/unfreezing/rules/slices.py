"""Ops that cut a tensor at fixed places."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dltypes.inference.node import Node
from dltypes.inference.values import Value
from dltypes.symbolic.dim import Dim, from_terms, symbol, symbols_of, terms_of
from dltypes.unfreezing.rules.places import (
    KEEP_THE_LOOP,
    TAKES_ROWS,
    UNROLLED,
    from_either_end,
    note_span,
    require_line,
)
from dltypes.unfreezing.tracking import (
    EXPORT_AGAIN,
    NEWER_OPSET,
    Tracking,
    inputs_of,
    operand,
    rule,
)

_INT32_END, _INT64_END = 2**31 - 1, 2**63 - 1
_MAX_TERMS = 6


@rule("Slice")
def slice_of(tracking: Tracking, node: Node) -> None:
    x, starts, ends = inputs_of(node)[0], operand(node, 1), operand(node, 2)
    if not x or node.stored in tracking.shape_nodes:
        return
    firsts = node.items(starts) if starts else node["starts"]
    lasts = node.items(ends) if ends else node["ends"]
    axes = node.axes(node.integers(operand(node, 3), "axes") or range(len(firsts)), x.rank)
    steps = node.integers(operand(node, 4)) or (1,) * len(firsts)
    endless = _INT32_END if ends and str(ends.dtype) == "int32" else _INT64_END
    bounds = [
        _bounds(tracking, node, x, x.shape[axis], start, end, step, endless)
        if ends or tracking.facts.freed_in(x.shape[axis])
        else (start, end)
        for axis, start, end, step in zip(axes, firsts, lasts, steps, strict=True)
    ]
    if ends:
        tracking.set_items(node, 1, (start for start, _ in bounds))
        tracking.set_items(node, 2, (end for _, end in bounds))
    elif bounds != list(zip(firsts, lasts, strict=True)):
        raise tracking.conflict(node, x.shape, "at this opset its bounds are fixed", NEWER_OPSET)


def _bounds(
    tracking: Tracking,
    node: Node,
    x: Value,
    dim: Dim,
    start: Any,
    end: Any,
    step: int,
    endless: int,
) -> tuple[Any, Any]:
    facts, size = tracking.facts, tracking.facts.old(dim)
    if size is None or not (isinstance(start, int) and isinstance(end, int)):
        return start, end
    if step < 0:
        return -1 if symbols_of(dim) and start == size - 1 else start, end
    if facts.has_batch(dim):
        if start == 0 and end >= size:
            return 0, max(end, endless)
        return _in_rows(tracking, node, dim, (start, min(end, size)))
    is_to_the_end = end == size and bool(facts.freed_in(dim) or facts.open_in(dim))
    if not facts.freed_in(dim):
        if is_to_the_end:
            return start, endless
        return (
            _of_table(tracking, node, x, start, end) if 0 <= start < end <= size else (start, end)
        )
    if start >= 0 and end > 0 and (start or end < size):
        note_span(tracking, node, dim, start, min(end, size))
    first = _joint(tracking, dim, start) or (
        from_either_end(tracking, node, dim, start) if end >= size or end - start == 1 else start
    )
    if is_to_the_end or not 0 <= start < end - 1 < size:
        return first, endless if is_to_the_end else end
    return first, _joint(tracking, dim, end) or tracking.unknown(
        node, end, is_doubtful=2 * end >= size
    )


def _of_table(tracking: Tracking, node: Node, x: Value, start: int, end: int) -> tuple[Dim, Dim]:
    """From an axis of fixed size, as many may be taken as a length has."""
    first: Dim = start
    if not x.from_data and len(names := tracking.lengths_of_size(start)) == 1:
        tracking.took(node, start, first := symbol(names[0]))
    if end - start == 1:
        return first, first + 1
    if x.from_data and not tracking.lengths_of_size(end - start):
        return first, end
    last = tracking.unknown(node, end)
    tracking.check_later(lambda: require_line(tracking, node, (last,)))
    return first, last


def _in_rows(tracking: Tracking, node: Node, dim: Dim, counts: Sequence[int]) -> tuple[Any, ...]:
    """Whole batches may be taken apart again after they were joined."""
    batch, rows = symbol(tracking.freed.batch or ""), tracking.old_batch or 1
    if tracking.facts.factors(dim)[0] == batch or any(n < 0 or n % rows for n in counts):
        raise tracking.conflict(node, (batch,), TAKES_ROWS)
    return tuple(count // rows * batch for count in counts)


def _joint(tracking: Tracking, dim: Dim, size: int) -> Dim | None:
    """In an axis that was joined from several, the one sum of its parts that had this size."""
    parts = [from_terms({m: n}) for m, n in terms_of(tracking.facts.current(dim)).items()]
    if len(parts) > _MAX_TERMS or size < 2:
        return None
    groups = (g for n in range(1, len(parts)) for g in itertools.combinations(parts, n))
    sums = [total for group in groups if tracking.facts.old(total := sum(group)) == size]
    is_sum = all(n > 0 for n in terms_of(tracking.facts.current(dim)).values())
    return sums[0] if is_sum and len(sums) == 1 else None


@rule("Split")
def split(tracking: Tracking, node: Node) -> None:
    facts, x, lengths = tracking.facts, inputs_of(node)[0], operand(node, 1)
    assert x
    dim = x.shape[node.axis(node.get("axis", 0), x.rank)]
    sizes = node.items(lengths) if lengths else node.get("split") or ()
    if not facts.freed_in(dim):
        return
    if node.output_count == facts.old(dim) and len(facts.factors(dim)) == 1:
        raise tracking.conflict(node, (dim,), UNROLLED, KEEP_THE_LOOP)
    if not sizes or not all(isinstance(size, int) for size in sizes):
        if facts.has_batch(dim) and not sizes:
            _in_rows(tracking, node, dim, ())
        return
    if not lengths:
        raise tracking.conflict(node, (dim,), "at this opset its lengths are fixed", NEWER_OPSET)
    parts = _in_rows if facts.has_batch(dim) else _of_length
    tracking.set_items(node, 1, parts(tracking, node, dim, sizes))


def _of_length(tracking: Tracking, node: Node, dim: Dim, sizes: Sequence[int]) -> Sequence[Dim]:
    joints = [_joint(tracking, dim, size) or size for size in sizes]
    if tracking.facts.same(sum(joints), dim):
        return joints
    options = [
        [dim - sum(sizes) + size if i == grows else size for i, size in enumerate(sizes)]
        for grows in range(len(sizes))
        if sizes[grows] > 1
    ]
    if len(set(sizes)) == 1:
        options.insert(0, [dim // len(sizes)] * len(sizes))
    cause = f"the graph does not show which of the parts {list(sizes)} grow with it"
    ambiguity = tracking.refusal(node, (dim,), cause, EXPORT_AGAIN)
    return tracking.choose((dim, tuple(sizes)), options or [[*sizes]], dim, ambiguity)
