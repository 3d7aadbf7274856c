"""Gather and scatter, and slices at computed places. A read is clamped, a write is dropped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from dltypes.symbolic.dim import Dim, product
from dltypes_stablehlo import arrays, control_flow, patterns
from dltypes_stablehlo.arrays import (
    arranged,
    broadcast_in_dim,
    clamp_index,
    dims_in,
    iota,
    others,
    replaced,
    reshape,
    take,
    transpose,
    window,
)
from dltypes_stablehlo.rules.reductions import combiner
from dltypes_stablehlo.tensor import (
    BOOL,
    FLOAT32,
    INT64,
    Shape,
    Tensor,
    broadcast,
    cast,
    is_nan,
    scalar,
    where,
)
from dltypes_stablehlo.walk import Step, rule

_REDUCTIONS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}


@dataclass(frozen=True)
class _Windows:
    """A batch of windows into an operand."""

    batch: Shape
    sizes: Sequence[Dim]
    # For each axis along which they move, where each one starts: clamped, in the batch's shape.
    starts: dict[int, Tensor]
    # Whether each one lay in bounds before that.
    inside: list[Tensor]

    @property
    def axes(self) -> list[int]:
        return sorted(self.starts)

    @property
    def grid(self) -> Shape:
        return (*self.batch, *(self.sizes[axis] for axis in self.axes))

    def coordinates(self) -> list[Tensor]:
        """Return, for each moving axis, every element's position along it, in the shape `grid`."""
        found, lead = [], len(self.batch)
        for number, axis in enumerate(self.axes):
            start = broadcast_in_dim(self.starts[axis], self.grid, range(lead))
            offsets = iota(start.builder, self.sizes[axis])
            found.append(start + broadcast_in_dim(offsets, self.grid, [lead + number]))
        return found


@rule("dynamic_slice")
def dynamic_slice(step: Step, x: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, step["slice_sizes"], strict=True)):
        x = _window_at(x, axis, clamp_index(start, x.shape[axis] - size), size)
    return x


@rule("dynamic_update_slice")
def dynamic_update_slice(step: Step, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    axes = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    if not axes or 0 in update.shape:
        return x if axes else update
    clamped = {axis: clamp_index(starts[axis], x.shape[axis] - update.shape[axis]) for axis in axes}
    order = [*axes, *others(x.rank, *axes)]
    indices = _stacked(_Windows((), update.shape, clamped, []).coordinates())
    target, rows = transpose(x, order), transpose(update, order)
    written = arrays.moved("ScatterND", target, target.shape, indices.value, rows.value)
    result = arranged(written, order)
    if axes == [0] and update.shape[0] == 1:
        return result.noting("row", x, update, clamped[0].uniform)
    return result


@rule("gather", "dynamic_gather")
def gather(step: Step, x: Tensor, indices: Tensor, slice_sizes: Tensor | None = None) -> Tensor:
    sizes = step["slice_sizes"] if slice_sizes is None else dims_in(slice_sizes)
    batching = zip(step["operand_batching_dims"], step["start_indices_batching_dims"], strict=True)
    windows = _locate(step, x, indices, sizes, step["start_index_map"], dict(batching))
    batch, axes, lead = windows.batch, windows.axes, len(windows.batch)
    rest = others(x.rank, *axes)
    for axis in rest:
        x = window(x, axis, 0, sizes[axis])
    if sliced := _as_slice(step, x, indices, sizes):
        picked = reshape(sliced, (*batch, *sizes))
    elif not axes or all(dim == 1 for dim in batch):
        for axis in axes:
            x = _window_at(x, axis, reshape(windows.starts[axis], ()), sizes[axis])
        picked = broadcast(x, (*batch, *sizes))
    elif len(axes) == 1:
        (axis,), (places,) = axes, windows.coordinates()
        rows = take(x, reshape(places, batch) if sizes[axis] == 1 else places, axis)
        rows = reshape(rows, (*sizes[:axis], *batch, *sizes[axis:]))
        ends = [lead + each for each in range(x.rank)]
        picked = arranged(rows, [*ends[:axis], *range(lead), *ends[axis:]])
    else:
        shape = (*windows.grid, *(sizes[axis] for axis in rest))
        places = _stacked(windows.coordinates())
        rows = arrays.moved("GatherND", transpose(x, [*axes, *rest]), shape, places.value)
        picked = arranged(rows, [*range(lead), *(lead + axis for axis in (*axes, *rest))])
    kept = others(x.rank, *step["collapsed_slice_dims"], *step["operand_batching_dims"])
    picked = reshape(picked, (*batch, *(sizes[axis] for axis in kept)))
    return arranged(picked, [*others(picked.rank, *step["offset_dims"]), *step["offset_dims"]])


@rule("scatter")
def scatter(step: Step, *operands: Tensor) -> list[Tensor]:
    """The moving axes become the rows of a matrix. One more row takes what is out of bounds."""
    half, builder = len(operands) // 2, step.builder
    targets, indices, updates = operands[:half], operands[half], operands[half + 1 :]
    x, inner = targets[0], step["update_window_dims"]
    if 0 in updates[0].shape or 0 in x.shape:
        return list(targets)
    kept = others(x.rank, *step["inserted_window_dims"], *step["input_batching_dims"])
    extents = {axis: updates[0].shape[place] for axis, place in zip(kept, inner, strict=True)}
    sizes = [extents.get(axis, 1) for axis in range(x.rank)]
    batching = zip(step["input_batching_dims"], step["scatter_indices_batching_dims"], strict=True)
    windows = _locate(
        step, x, indices, sizes, step["scattered_dims_to_operand_dims"], dict(batching)
    )
    zero, lead = broadcast(scalar(builder, 0), windows.batch), len(windows.batch)
    for axis in range(x.rank):
        if sizes[axis] != x.shape[axis]:
            windows.starts.setdefault(axis, zero)
    order = [*windows.axes, *others(x.rank, *windows.axes)]
    height = product(x.shape[axis] for axis in windows.axes)
    width = product(x.shape[axis] for axis in order[len(windows.axes) :])
    rows = broadcast(scalar(builder, 0), windows.grid)
    for axis, places in zip(windows.axes, windows.coordinates(), strict=True):
        rows = rows * scalar(builder, x.shape[axis]) + places
    inside = reduce(Tensor.__and__, windows.inside, zero.equals(0))
    rows = where(broadcast_in_dim(inside, windows.grid, range(lead)), rows, scalar(builder, height))
    rows = reshape(rows, [product(windows.grid)])

    def as_matrix(target: Tensor) -> Tensor:
        matrix = reshape(transpose(target, order), (height, width))
        return matrix if inside.uniform else arrays.pad(matrix, matrix.like(0), [0, 0], [1, 0])

    def as_rows(update: Tensor) -> Tensor:
        update = transpose(update, [*others(update.rank, *inner), *inner])
        update = reshape(update, (*windows.batch, *sizes))
        update = transpose(update, [*range(lead), *(lead + axis for axis in order)])
        return reshape(update, (*rows.shape, width))

    written = _write(step, [*map(as_matrix, targets)], rows, [*map(as_rows, updates)])
    shape = [x.shape[axis] for axis in order]
    return [arranged(reshape(window(each, 0, 0, height), shape), order) for each in written]


def _as_slice(step: Step, x: Tensor, indices: Tensor, sizes: Sequence[Dim]) -> Tensor | None:
    """With symbolic sizes, JAX writes `x[::2]` as a gather. The batch's axes come first."""
    walk, builder, index_map = step.walk, step.builder, step["start_index_map"]
    columns, last = walk.operands_of(indices, "concatenate") or [indices], indices.rank - 1
    if step["index_vector_dim"] != last or step["operand_batching_dims"]:
        return None
    if len(columns) != len(index_map) or any(c.shape != (*indices.shape[:-1], 1) for c in columns):
        return None
    axes: dict[int, int] = {}
    for axis, column in zip(index_map, columns, strict=True):
        if (ramp := patterns.ramp(walk, column)) is None:
            return None
        size, stride = sizes[axis], 1 if ramp.axis is None else ramp.step
        if ramp.axis is not None:
            if size != 1 or ramp.axis in axes or not builder.ordered(1, stride):
                return None
            axes[ramp.axis], size = axis, column.shape[ramp.axis]
        end = ramp.start + (size - 1) * stride + 1
        if not (builder.ordered(0, ramp.start) and builder.ordered(end, x.shape[axis])):
            return None
        x = window(x, axis, ramp.start, size, stride)
    if any(dim != 1 and axis not in axes for axis, dim in enumerate(indices.shape[:-1])):
        return None
    first = [axes[place] for place in sorted(axes)]
    return transpose(x, [*first, *others(x.rank, *first)])


def _write(step: Step, matrices: list[Tensor], rows: Tensor, updates: list[Tensor]) -> list[Tensor]:
    (x, *_), (update, *_), body = matrices, updates, step.body
    places = broadcast_in_dim(rows, update.shape, [0])
    if len(matrices) == 1 and body.results == body.arguments[1:]:
        return [_scattered(x, places, update, "none")]
    op = combiner(step, x.dtype)
    if op is None and [step.walk.trees(body)[r] for r in body.results] == [("subtract", 0, 1)]:
        op, update = "Add", -update
    if op in _REDUCTIONS:
        result = _scattered(x, places, update, _REDUCTIONS[op])
        if x.is_float and op in ("Max", "Min"):  # ONNX Runtime's skip NaN.
            result = where(_scattered(is_nan(x), places, is_nan(update), "max"), math.nan, result)
        return [result]

    def write_one(number: Dim, state: list[Tensor]) -> list[Tensor]:
        row = window(rows, 0, number, 1)
        old, new = [take(x, row, 0) for x in state], [window(x, 0, number, 1) for x in updates]
        pairs = zip(state, step.walk.map(body, [*old, *new]), strict=True)
        return [_scattered(x, broadcast_in_dim(row, y.shape, [0]), y, "none") for x, y in pairs]

    return control_flow.loop(step.builder, matrices, write_one, rows.shape[0])


def _scattered(x: Tensor, places: Tensor, update: Tensor, reduction: str) -> Tensor:
    """Use ScatterElements: ONNX Runtime's ScatterND writes repeated rows from several threads."""
    wide = cast(x, FLOAT32) if x.dtype == BOOL or (x.is_float and x.bits == 16) else x
    inputs = (places.value, cast(update, wide.dtype).value)
    result = arrays.moved("ScatterElements", wide, x.shape, *inputs, reduction=reduction)
    return cast(result, x.dtype)


def _locate(
    step: Step,
    x: Tensor,
    indices: Tensor,
    sizes: Sequence[Dim],
    index_map: Sequence[int],
    batching: dict[int, int],
) -> _Windows:
    builder, vector_axis = step.builder, step["index_vector_dim"]
    batch = replaced(indices.shape, vector_axis)
    windows = _Windows(batch, sizes, {}, [])
    for column, axis in enumerate(index_map):
        start = indices if vector_axis == indices.rank else window(indices, vector_axis, column, 1)
        start = reshape(start, batch)
        clamped = clamp_index(start, x.shape[axis] - sizes[axis])
        windows.inside.append(clamped.equals(cast(start, INT64)))
        if sizes[axis] != x.shape[axis]:
            windows.starts[axis] = clamped
        if isinstance(count := x.shape[axis] - sizes[axis] + 1, int) and len(index_map) == 1:
            limits = step.walk.index_limits
            for name in step.walk.index_inputs.get(indices, ()):
                limits[name] = min(count, limits.get(name, count))
    for axis, place in batching.items():
        counts = iota(builder, x.shape[axis])
        windows.starts[axis] = broadcast_in_dim(counts, batch, [place - (place > vector_axis)])
    return windows


def _window_at(x: Tensor, axis: int, start: Tensor, size: Dim) -> Tensor:
    if size == x.shape[axis] or start.uniform is not None:
        return window(x, axis, start.uniform or 0, size)
    return take(x, iota(x.builder, size) + start, axis)


def _stacked(columns: Sequence[Tensor]) -> Tensor:
    return arrays.concat([reshape(x, (*x.shape, 1)) for x in columns], columns[0].rank)
