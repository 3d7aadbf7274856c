"""Ops that select or place elements by their indices."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Any

from dltypes.inference.analysis import ENDLESS
from dltypes.inference.bounds import are_in_range
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.reach import coordinates
from dltypes.inference.values import (
    Opaque,
    Reach,
    Shape,
    Unknown,
    Value,
    replaced,
    size_of,
    small_count,
    static,
)
from dltypes.symbolic.constraint import FALSE, TRUE, all_of, any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Dim, Expr


@rule("Slice")
def slice_of(node: Node, x: Value, *bounds: Value | None) -> Result:
    starts, ends, axes, steps = (*bounds, None, None, None, None)[:4]
    firsts = node.items(starts) if starts else node["starts"]
    lasts = node.items(ends) if ends else node["ends"]
    sliced = node.axes(node.integers(axes, "axes") or range(len(firsts)), x.rank)
    strides = node.integers(steps) or (1,) * len(firsts)
    node.expect(len(set(sliced)) == len(sliced), "it lists an axis twice")
    node.expect(
        len(firsts) == len(lasts) == len(sliced) == len(strides), "its lists differ in length"
    )
    shape, taken = list(x.shape), {}
    for axis, start, end, step in zip(sliced, firsts, lasts, strides, strict=True):
        node.expect(step != 0, "a step is 0")
        first, shape[axis] = _span(node, x.shape[axis], start, end, step)
        taken[axis] = first, step
    indices = None
    if small_count(tuple(shape)) is not None and x.movable():
        spans = [(*taken.get(axis, (0, 1)), size) for axis, size in enumerate(static(shape))]
        if all(isinstance(first, int) for first, _, _ in spans):
            indices = [range(first, first + size * step, step) for first, step, size in spans]  # type: ignore[arg-type, operator]
    result = x.picked(shape, indices)
    long_axes = [axis for axis, dim in enumerate(x.shape) if dim != 1]
    if x.ramp and len(long_axes) == 1 and (first := taken.get(long_axes[0], (0, 1))[0]) is not None:
        result.ramp = x.ramp[0] + first * x.ramp[1], x.ramp[1] * taken.get(long_axes[0], (0, 1))[1]
    return result


def _span(node: Node, dim: Dim, start: Any, end: Any, step: int) -> tuple[Dim | None, Dim]:
    """The first index, and how many there are."""
    facts, falls = node.facts, step < 0
    first = _position(node, dim, start, 0, dim - falls)
    # ONNX Runtime takes the largest integer for "to the end" in either direction.
    is_endless = falls and isinstance(end, int) and end >= ENDLESS
    last = -1 if is_endless else _position(node, dim, end, -falls, dim - falls)
    if first is None or last is None:
        return None, node.data_size((dim, start, end, step), high=dim)
    span = first - last if falls else last - first
    if last == dim and isinstance(start, int) and -ENDLESS < start < 0 and not falls:
        span = facts.least(dim, -start)
    elif last == dim and isinstance(start, int) and 0 <= start < ENDLESS and not falls:
        span = dim - start
    span = facts.most(span, 0)
    if abs(step) >= ENDLESS:
        return first, facts.least(span, 1)
    return first, span if abs(step) == 1 else (span + abs(step) - 1) // abs(step)


def _position(node: Node, dim: Dim, index: Any, lowest: int, highest: Dim) -> Dim | None:
    facts = node.facts
    if not isinstance(index, int | Expr):
        return None
    if isinstance(index, int) and abs(index) >= ENDLESS:
        return highest if index > 0 else facts.least(lowest, highest)
    from_start = index >= 0 if isinstance(index, int) else facts.decide(at_least(index, 0))
    if from_start is None:
        return None
    return facts.least(index if from_start else facts.most(index + dim, lowest), highest)


def require_in_range(node: Node, indices: Value, dim: Dim, *, from_zero: bool = False) -> None:
    """Which indices a caller sends is its own business, but those made from sizes are known."""
    is_empty = equal(size_of(indices.shape), 0)
    known = [item for item in indices.items or () if isinstance(item, int | Expr)]
    extremes = indices.bounds() or known
    lowest = 0 if from_zero else -dim
    fits = all_of(bound for i in extremes for bound in (at_least(i, lowest), at_most(i, dim - 1)))
    if not node.facts.holds(fits := all_of([fits, at_least(dim, 1)])):
        is_filled = node.facts.holds(at_least(size_of(indices.shape), 1))
        reason = f"an index must be {'at least 0, and ' if from_zero else ''}below {dim}"
        node.require(fits if is_filled else any_of([fits, is_empty]), reason)
    if indices.reach:
        _check_reach(node, indices, reduce(node.facts.most, indices.reach.sizes), dim)
    elif not indices.bounds() and len(known) != small_count(indices.dims):
        _doubt_indices(node, indices, dim, from_zero)


def require_from_zero(node: Node, indices: Value, dim: Dim) -> None:
    """For an op that counts no index from the end."""
    require_in_range(node, indices, dim, from_zero=True)


def _check_reach(node: Node, indices: Value, size: Dim, dim: Dim) -> None:
    """The data may never choose the last places, so an axis that is too short gives no limit."""
    if not node.facts.holds(any_of([at_most(size, dim), equal(size_of(indices.shape), 0)])):
        node.walk.doubt_reach(node, size, dim)


def _doubt_indices(
    node: Node, indices: Value, dim: Dim | None = None, from_zero: bool = False
) -> None:
    """Unless the caller sent them, or their bounds show that they fit `dim`."""
    is_lost = any(isinstance(item, Opaque) and not item.from_data for item in indices.items or ())
    is_from_sizes = is_lost or not indices.from_data
    if not (is_from_sizes or indices.counts):
        return
    if dim is not None and are_in_range(node.facts, indices, dim, from_zero=from_zero):
        return
    if is_from_sizes:
        node.unchecked("its indices are computed from sizes in a way that dltypes cannot follow")
    else:
        node.depends_on_values()


@rule("Gather")
def gather(node: Node, x: Value, indices: Value) -> Result:
    axis = node.axis(node.get("axis", 0), x.rank)
    shape = replaced(x.shape, axis, *indices.shape)
    require_in_range(node, indices, x.shape[axis])
    items = indices.items
    if x.movable() and items and all(isinstance(item, int) for item in items):
        whole = [range(size) for size in static(x.shape)]
        chosen = [item % len(whole[axis]) for item in items]
        return x.picked(shape, [*whole[:axis], chosen, *whole[axis + 1 :]])
    return shape


def _require_within(node: Node, x: Value, indices: Value) -> None:
    axis = node.axis(node.get("axis", 0), x.rank)
    node.expect(indices.rank == x.rank, "the indices must have the rank of the data")
    for own, dim in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        node.require(at_most(own, dim), "the indices must not be larger than the data")
    require_in_range(node, indices, x.shape[axis])


@rule("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value) -> Result:
    _require_within(node, x, indices)
    return indices.shape


@rule("ScatterElements Scatter")
def scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Result:
    node.match_shapes(indices.shape, updates.shape, "each update needs an index")
    _require_within(node, x, indices)
    return x.shape


def _indexed_shape(node: Node, x: Value, indices: Value, batch: int) -> Shape:
    node.expect(indices.rank > batch, "the indices need an axis for their coordinates")
    (depth,) = static(indices.shape[-1:])
    node.expect(batch + depth <= x.rank, "an index has more coordinates than the data has axes")
    lead, batches = indices.shape[:batch], size_of(x.shape[:batch])
    if lead != x.shape[:batch]:  # ONNX Runtime shares the indices out evenly.
        node.presume(at_least(batches, 1), "the batch dims must match")
        node.require(equal(size_of(indices.shape[:-1]) % batches, 0), "the batch dims must match")
    if depth == 1:
        require_in_range(node, indices, x.shape[batch])
    elif indices.columns:
        for column, dim in zip(indices.columns, x.shape[batch:], strict=False):
            require_in_range(node, column, dim)
    elif indices.reach and indices.reach.axis == indices.rank - 1:
        for size, dim in zip(indices.reach.sizes, x.shape[batch:], strict=False):
            _check_reach(node, indices, size, dim)
    elif indices.items:
        for axis in range(depth):
            column = Value(None, indices.shape[:-1], indices.items[axis::depth])
            column.from_data, column.counts = indices.from_data, indices.counts
            require_in_range(node, column, x.shape[batch + axis])
    else:
        filled = all_of(at_least(dim, 1) for dim in x.shape[batch : batch + depth])
        node.require(any_of([filled, equal(size_of(indices.shape), 0)]), "it indexes an empty axis")
        _doubt_indices(node, indices)
    return (*lead, *indices.shape[batch:-1], *x.shape[batch + depth :])


@rule("GatherND")
def gather_nd(node: Node, x: Value, indices: Value) -> Result:
    return _indexed_shape(node, x, indices, node.get("batch_dims", 0))


@rule("ScatterND")
def scatter_nd(node: Node, x: Value, indices: Value, updates: Value) -> Result:
    wanted = _indexed_shape(node, x, indices, 0)
    node.match_shapes(updates.shape, wanted, "the updates must fill what the indices select")
    return x.shape


@rule("TensorScatter")
def tensor_scatter(node: Node, cache: Value, update: Value, starts: Value | None = None) -> Result:
    axis = node.axis(node.get("axis", -2), cache.rank)
    node.expect(axis > 0, "it cannot write along the batch")
    node.expect(update.rank == cache.rank, "the update must have the rank of the cache")
    others = (replaced(x.shape, axis) for x in (cache, update))
    node.match_shapes(next(others), next(others), "the other dims must match")
    node.require(at_most(update.shape[axis], cache.shape[axis]), "the update must fit the cache")
    if starts:
        node.match_shapes(starts.shape, cache.shape[:1], "each row needs a start")
        if bounds := starts.bounds():
            node.require(at_least(bounds[0], 0), "a start cannot be negative")
            if node.get("mode", "linear") == "linear":
                end = bounds[1] + update.shape[axis]
                node.require(at_most(end, cache.shape[axis]), "the update must fit the cache")
    return cache.shape


@rule("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Result:
    axis, count = node.axis(node.get("axis", -1), indices.rank + 1), node.scalar(depth)
    node.match(size_of(values.shape), 2, "it needs a value for off and one for on")
    classes = node.size(int(count) if isinstance(count, float) else count)
    node.require(at_least(classes, 1), "it needs at least one class")
    return (*indices.shape[:axis], classes, *indices.shape[axis:])


@rule("NonZero")
def non_zero(node: Node, x: Value) -> Result:
    if not x.rank:
        raise Unknown("ONNX and ONNX Runtime disagree on its shape for a scalar")
    shape = (x.rank, _count_of_true(node, x, size_of(x.shape)))
    return Value(None, shape, reach=coordinates(x.shape, 0))


def _count_of_true(node: Node, x: Value, high: Dim) -> Dim:
    if x.extremes and node.facts.holds(at_least(x.extremes[0], 1)):
        return high
    if x.items and all(item in (TRUE, FALSE) or type(item) is int for item in x.items):
        return node.facts.least(sum(item not in (FALSE, 0) for item in x.items), high)
    return node.data_size((x.token, high), high=high)


@rule("Compress")
def compress(node: Node, x: Value, condition: Value) -> Result:
    axis = node.get("axis")
    shape, axis = ((size_of(x.shape),), 0) if axis is None else (x.shape, node.axis(axis, x.rank))
    length = size_of(condition.shape)
    count = node.data_size(
        (condition.token, shape[axis]), high=node.facts.least(length, shape[axis])
    )
    return replaced(shape, axis, count)


@rule("Unique")
def unique(node: Node, x: Value) -> list[Result]:
    axis = node.get("axis")
    shape, axis = ((size_of(x.shape),), 0) if axis is None else (x.shape, node.axis(axis, x.rank))
    count = node.data_size(low=node.facts.least(shape[axis], 1), high=shape[axis])
    firsts = Value(None, (count,), reach=Reach((shape[axis],)))
    inverse = Value(None, (shape[axis],), reach=Reach((count,)))
    return [replaced(shape, axis, count), firsts, inverse, (count,)]


@rule("TopK")
def top_k(node: Node, x: Value, k: Value | None = None) -> list[Result]:
    axis = node.axis(node.get("axis", -1), x.rank)
    count = node.size(node.scalar(k)) if k else node["k"]
    node.require(at_most(count, x.shape[axis]), f"it takes the top {count} along axis {axis}")
    shape = replaced(x.shape, axis, count)
    return [shape, Value(None, shape, reach=Reach((x.shape[axis],)))]


@rule("NonMaxSuppression")
def suppress(node: Node, boxes: Value, scores: Value, *settings: Value | None) -> Result:
    batch, classes, count = node.ranked(scores, 3)
    node.match_shapes(boxes.shape, (batch, count, 4), "each box needs its scores")
    reach = Reach((batch, classes, count), 1)
    for setting in filter(None, settings):
        node.presume(equal(size_of(setting.shape), 1), "a setting must be a single number")
    limit = node.scalar(settings[0]) if settings and settings[0] else 0
    if isinstance(limit, int | Expr) and not (isinstance(limit, int) and limit >= ENDLESS):
        count = node.facts.least(count, node.facts.most(limit, 0))
    return Value(None, (node.data_size(high=batch * classes * count), 3), reach=reach)


@rule("StringSplit")
def split_strings(node: Node, x: Value) -> list[Result]:
    return [(*x.shape, node.data_size()), x.shape]


@rule("StringNormalizer")
def normalize_strings(node: Node, x: Value) -> Result:
    return (*x.shape[:-1], node.data_size()) if node.get("stopwords") else x.shape


@rule("TfIdfVectorizer")
def vectorize(node: Node, x: Value) -> Result:
    pool = node.get("pool_strings") or node["pool_int64s"]
    starts, places = node["ngram_counts"], node["ngram_indexes"]
    if not node["min_gram_length"] <= node["max_gram_length"] <= len(starts):
        node.invalid("its n-gram lengths must be in order, and have a start in `ngram_counts`")
    spans = [end - start for start, end in itertools.pairwise([*starts, len(pool)])]
    if any(span < 0 or span % length for length, span in enumerate(spans, 1)):
        node.invalid("`ngram_counts` must divide its pool into whole n-grams")
    used = sum(span // n for n, span in enumerate(spans[: node["max_gram_length"]], 1))
    node.presume(at_most(used, len(places)), "each n-gram needs a place in `ngram_indexes`")
    return (*node.ranked(x, 1, 2)[:-1], max(places) + 1)
