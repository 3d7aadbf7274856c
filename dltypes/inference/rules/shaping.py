"""Ops that rearrange a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from dltypes.inference.node import Node, Result, rule
from dltypes.inference.values import (
    Shape,
    Value,
    replaced,
    size_of,
    small_count,
    spread,
    static,
    strides,
)
from dltypes.symbolic.constraint import all_of, any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Dim, Expr, total

_SAME_SIZE = "the number of elements must stay the same"


@rule("Reshape")
def reshape(node: Node, x: Value, shape: Value) -> Result:
    items = node.items(shape)
    dims = [_target_dim(node, x, axis, item) for axis, item in enumerate(items)]
    node.expect(dims.count(None) <= 1, "only one dim can be -1")
    known = [dim for dim in dims if dim is not None]
    if x.dims is None:
        node.unchecked("")
        return tuple(node.unknown_size() if dim is None else dim for dim in dims)
    own, wanted = _without_common_factors(node, x.shape, known)
    if None not in dims:
        node.require(equal(own, wanted), _SAME_SIZE)
        return x.reshaped(known)
    if not node.facts.holds(at_least(wanted, 1)):
        return x.reshaped(_fill_beside_zero(node, x.shape, dims, known))
    node.require(equal(own % wanted, 0), _SAME_SIZE)
    return x.reshaped(own // wanted if dim is None else dim for dim in dims)


def _target_dim(node: Node, x: Value, axis: int, item: Any) -> Dim | None:
    """None for the dim that takes what is left."""
    facts = node.facts
    if not isinstance(item, int | Expr):
        node.depends_on_values()
        return node.data_size()  # It may be 0 or -1, so it need not be the element's value.
    if facts.holds(at_least(item, 1)) or (x.dims and axis < x.rank and x.shape[axis] == item):
        return item
    if facts.decide(at_most(item, -1)):
        node.require(equal(item, -1), "a size cannot be negative")
        return None
    if node.get("allowzero") == 1:
        return node.size(item)
    if not facts.decide(equal(item, 0)):
        node.require(at_least(item, 1), "a size of 0 would copy the input's dim")
        return item
    if x.dims is None:
        return node.unknown_size()
    node.expect(axis < x.rank, f"the 0 at axis {axis} has no dim to copy")
    return x.shape[axis]


def _without_common_factors(node: Node, a: Sequence[Dim], b: Sequence[Dim]) -> tuple[Dim, Dim]:
    """Both products. What cancels keeps them linear, which the solver can decide."""
    facts, left, right = node.facts, [], list(b)
    for dim in a:
        if dim in right and facts.holds(at_least(dim, 1)):
            right.remove(dim)
        else:
            left.append(dim)
    if size_of(left) != size_of(right):
        for dim in [dim for dim in left if isinstance(dim, Expr) and facts.holds(at_least(dim, 1))]:
            twin = next((d for d in right if isinstance(d, Expr) and facts.same(d, dim)), None)
            if twin is not None:
                left.remove(dim)
                right.remove(twin)
    return size_of(left), size_of(right)


def _fill_beside_zero(node: Node, own: Shape, dims: list[Dim | None], known: list[Dim]) -> Shape:
    """Beside a dim of 0, any size would do. With `allowzero`, the dims that are not 0 decide."""
    rest, wanted = size_of(own), size_of(known)
    if node.get("allowzero") and node.facts.decide(equal(wanted, 0)):
        node.require(equal(rest, 0), _SAME_SIZE)
        rest, wanted = (size_of(d for d in s if not node.decide(equal(d, 0))) for s in (own, known))
    node.require(at_least(wanted, 1), "-1 cannot stand beside 0")
    node.require(equal(rest % wanted, 0), _SAME_SIZE)
    return tuple(rest // wanted if dim is None else dim for dim in dims)


@rule("Flatten")
def flatten(node: Node, x: Value) -> Result:
    axis = node.get("axis", 1)
    axis = axis if axis == x.rank else node.axis(axis, x.rank)
    return x.reshaped((size_of(x.shape[:axis]), size_of(x.shape[axis:])))


@rule("Squeeze")
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Result:
    if not (listed := node.integers(axes, "axes")):
        return x.reshaped(dim for dim in x.shape if not node.decide(equal(dim, 1)))
    dropped = node.axes(listed, x.rank)
    for axis in dropped:
        node.match(x.shape[axis], 1, f"axis {axis} must have size 1")
    return x.reshaped(dim for axis, dim in enumerate(x.shape) if axis not in dropped)


@rule("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Result:
    listed = node.integers(axes) or () if axes else node["axes"]
    added, dims = node.axes(listed, x.rank + len(listed)), iter(x.shape)
    node.expect(len(set(added)) == len(added), "it lists an axis twice")
    return x.reshaped(1 if axis in added else next(dims) for axis in range(x.rank + len(added)))


@rule("Transpose")
def transpose(node: Node, x: Value) -> Result:
    order = node.get("perm", range(x.rank)[::-1])
    node.expect(sorted(order) == [*range(x.rank)], f"{list(order)} is no order of {x.rank} axes")
    result = Value(None, tuple(x.shape[axis] for axis in order), extremes=x.bounds())
    if items := x.movable():
        steps, sizes = strides(x.shape), static(x.shape)
        offsets = itertools.product(*(range(0, sizes[i] * steps[i], steps[i]) for i in order))
        result.items = tuple(items[sum(at)] for at in offsets)
    return result


@rule("Concat")
def concat(node: Node, *inputs: Value) -> Result:
    return joined(node, inputs, node["axis"])


def joined(node: Node, inputs: Sequence[Value], axis: int) -> Value:
    rank = inputs[0].rank
    axis = node.axis(axis, rank)
    node.expect(all(x.rank == rank for x in inputs), "its inputs must have one rank")
    shapes = [replaced(x.shape, axis) for x in inputs]
    if len(set(shapes)) > 1:  # ONNX Runtime lets an empty input have any dims that are not fixed.
        fixed = (
            {dim for dim in dims if isinstance(dim, int)} for dims in zip(*shapes, strict=True)
        )
        is_loose = all(len(sizes) < 2 for sizes in fixed)
        pairs = zip(shapes, inputs, strict=True)
        filled = [shape for shape, x in pairs if not (is_loose and _is_empty(node, x))]
        shapes = filled or shapes[:1]
    others = shapes[0]
    for shape in shapes[1:]:
        others = node.match_shapes(others, shape, "the other dims must match")
    shape = (*others[:axis], total(x.shape[axis] for x in inputs), *others[axis:])
    result = Value(inputs[0].dtype, shape)
    if axis == len(shape) - 1 > 0 and result.is_index and all(x.shape[-1] == 1 for x in inputs):
        result.columns = tuple(inputs)
    if small_count(shape) and (inputs[0].is_index or any(x.items for x in inputs)):
        rows = math.prod(static(shape[:axis]))
        parts = [x.contents() or () for x in inputs]
        runs = (
            p[len(p) // rows * row : len(p) // rows * (row + 1)]
            for row in range(rows)
            for p in parts
        )
        items = tuple(itertools.chain(*runs))
        result.items = items if len(items) == small_count(shape) else None
    return result


def _is_empty(node: Node, x: Value) -> bool:
    return any(node.facts.decide(equal(dim, 0)) for dim in x.shape)


@rule("Split")
def split(node: Node, x: Value, lengths: Value | None = None) -> list[Result]:
    axis, count = node.axis(node.get("axis", 0), x.rank), node.output_count
    dim, sizes = x.shape[axis], node.sizes(lengths) if lengths else node.get("split")
    if "num_outputs" in node.attributes and (lengths or node["num_outputs"] != count):
        node.invalid("`num_outputs` must count its outputs, and cannot stand beside lengths")
    if node.opset >= 18 and not lengths and "num_outputs" not in node.attributes:
        # ONNX Runtime minds only if it knows the dim as it loads the model.
        if isinstance(dim, int) and x.is_stored:
            node.invalid("it needs lengths or `num_outputs`")
        if isinstance(dim, int):
            node.unchecked("it has neither lengths nor `num_outputs`")
    if sizes or lengths:
        node.expect(len(sizes) == count, "it needs a length for each output")
        node.match(dim, total(sizes), "the lengths must add up to the dim")
    elif node.get("num_outputs"):
        each = (dim + count - 1) // count
        node.require(at_least(dim - each * (count - 1), 0), f"the dim must give {count} parts")
        sizes = (*[each] * (count - 1), dim - each * (count - 1))
    else:
        node.require(equal(dim % count, 0), f"the dim must divide into {count} equal parts")
        sizes = (dim // count,) * count
    return list(pieces(x, axis, sizes))


def pieces(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    if x.items is None or small_count(tuple(sizes)) is None:
        return [Value(x.dtype, replaced(x.shape, axis, size)) for size in sizes]
    whole = [range(size) for size in static(x.shape)]
    spans = itertools.pairwise([0, *itertools.accumulate(static(sizes))])
    return [
        x.picked(replaced(x.shape, axis, b - a), [*whole[:axis], range(a, b), *whole[axis + 1 :]])
        for a, b in spans
    ]


@rule("Expand")
def expand(node: Node, x: Value, shape: Value) -> Result:
    dims = node.broadcast(x.shape, node.sizes(shape))
    if dims == x.shape:
        return x
    items = spread(x, dims) if small_count(dims) and x.movable() else None
    return Value(None, dims, items, extremes=x.bounds())


@rule("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Result:
    counts = node.sizes(repeats)
    node.expect(len(counts) == x.rank, "it needs a count for each axis")
    dims = tuple(dim * count for dim, count in zip(x.shape, counts, strict=True))
    if not (x.items and small_count(dims)):
        return Value(None, dims, extremes=x.bounds())
    pairs = zip(static(x.shape), static(dims), strict=True)
    return x.picked(dims, [[i % own for i in range(size)] for own, size in pairs])


@rule("Pad")
def pad(
    node: Node,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Result:
    amounts = node.items(pads) if pads else node["pads"]
    padded = node.axes(node.integers(axes) or range(x.rank), x.rank)
    node.expect(len(amounts) == 2 * len(padded), "it needs two pads for each axis")
    node.expect(len(set(padded)) == len(padded), "it lists an axis twice")
    shape, mode = list(x.shape), node.get("mode", "constant")
    if fill and mode == "constant":
        node.match(size_of(fill.shape), 1, "it pads with a single number")
    for axis, *sides in zip(padded, amounts, amounts[len(padded) :], strict=False):
        if sides == [0, 0]:
            continue
        if not all(isinstance(side, int | Expr) for side in sides):
            node.depends_on_values()
            shape[axis] = node.data_size()
            continue
        kept = shape[axis] + total(node.facts.least(side, 0) for side in sides)
        shape[axis] += total(sides)
        node.require(at_least(shape[axis], 0), "it cannot crop more than there is")
        if mode != "constant":
            fits = [at_least(kept, side + 1 if mode == "reflect" else 1) for side in sides]
            needed = "more than the pad" if mode == "reflect" else "data"
            node.require(all_of([*fits, at_least(kept, 1)]), f"`{mode}` padding needs {needed}")
    if x.rank == 1 and x.items is not None and mode == "constant" and small_count(tuple(shape)):
        before, after = amounts
        if isinstance(before, int) and isinstance(after, int) and min(amounts) >= 0 and x.is_index:
            item = node.scalar(fill) if fill else 0
            return Value(None, tuple(shape), (*[item] * before, *x.items, *[item] * after))
    return tuple(shape)


@rule("DepthToSpace")
def depth_to_space(node: Node, x: Value) -> Result:
    (batch, channels, height, width), block = node.ranked(x, 4), node["blocksize"]
    node.require(equal(channels % block**2, 0), "the channels must divide into blocks")
    return (batch, channels // block**2, height * block, width * block)


@rule("SpaceToDepth")
def space_to_depth(node: Node, x: Value) -> Result:
    (batch, channels, *space), block = node.ranked(x, 4), node["blocksize"]
    node.require(all_of(equal(dim % block, 0) for dim in space), "it must divide into blocks")
    return (batch, channels * block**2, *(dim // block for dim in space))


@rule("CenterCropPad")
def center_crop_pad(node: Node, x: Value, shape: Value) -> Result:
    axes = node.axes(node.get("axes", range(x.rank)), x.rank)
    node.expect(len(node.items(shape)) == len(axes), "it needs a size for each axis")
    node.expect(len(set(axes)) == len(axes), "it lists an axis twice")
    for item in node.items(shape):
        if isinstance(item, int):
            node.presume(at_least(item, 0), "a size cannot be negative")
    sizes = dict(zip(axes, node.sizes(shape), strict=True))
    return tuple(sizes.get(axis, dim) for axis, dim in enumerate(x.shape))


@rule("Trilu")
def trilu(node: Node, x: Value, diagonal: Value | None = None) -> Result:
    node.expect(x.rank >= 2, "it needs a matrix")
    return x.shape


def require_lengths(node: Node, lengths: Value, steps: Dim) -> None:
    if (bounds := lengths.bounds()) is not None:
        is_empty = equal(size_of(lengths.shape), 0)
        node.require(any_of([at_least(bounds[0], 0), is_empty]), "a length cannot be negative")
        fits = any_of([at_most(bounds[1], steps), is_empty])
        node.require(fits, "a length must not exceed the sequence")


@rule("ReverseSequence")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Result:
    batch, time = node.get("batch_axis", 1), node.get("time_axis", 0)
    if {batch, time} != {0, 1}:
        node.presume(equal(min(batch, time, 0), 0), "its axes cannot be negative")
        node.invalid("one of `batch_axis` and `time_axis` must be 0, and the other 1")
    node.expect(x.rank >= 2, "it needs an axis for the batch and one for time")
    node.match_shapes(lengths.shape, [x.shape[batch]], "each row needs a length")
    require_lengths(node, lengths, x.shape[time])
    return x.shape
