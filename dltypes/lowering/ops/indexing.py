from __future__ import annotations

from collections.abc import Iterable, Sequence

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import (
    BOOL,
    INT32,
    INT64,
    Tensor,
    apply,
    arange,
    full,
    required,
    stack,
    where,
)


def _from_start(indices: Tensor, size: Size) -> Tensor:
    indices = indices.cast(INT64)
    if indices.is_constant and (indices.data >= 0).all():
        return indices
    # With the minimum, the sum is proved to fit wherever the indices do.
    return where(indices < 0, indices.minimum(0) + size, indices)


def _is_inside(places: Tensor, size: Size) -> Tensor:
    return (places >= 0) & (places < size)


def checked(places: Tensor, size: Size) -> Tensor:
    return required(places, lambda: _is_inside(places, size), "an index is out of range")


def _flat_places(coordinates: Sequence[Tensor], shape: Sequence[Size]) -> Tensor:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=False):
        flat = flat * size + coordinate
    return flat


def _given_places(
    coordinates: Sequence[Tensor], shape: Sequence[Size], given: Iterable[int]
) -> Tensor:
    """The `given` coordinates come from the model. One that is outside its axis would land in
    another row, so its place moves to just past the end."""
    count, flat = sizes.product(shape[: len(coordinates)]), _flat_places(coordinates, shape)
    for axis in given:
        flat = where(_is_inside(coordinates[axis], shape[axis]), flat, count)
    return checked(flat, count)


def _coordinates(indices: Tensor, axis: int) -> list[Tensor]:
    coordinates = [arange(n).along(place, indices.rank) for place, n in enumerate(indices.shape)]
    coordinates[axis] = indices
    return coordinates


def _element_places(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return _given_places(_coordinates(_from_start(indices, x.shape[axis]), axis), x.shape, [axis])


def _rows(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with the indexed axes as one, and the indices into that."""
    if not sizes.is_fixed(indices.shape[-1]):
        raise Unsupported("the number of axes that it indexes is not fixed")
    depth = batch_dims + indices.shape[-1]
    batch = [arange(x.shape[axis]).along(axis, indices.rank - 1) for axis in range(batch_dims)]
    named = [_from_start(indices.at(-1, k), n) for k, n in enumerate(x.shape[batch_dims:depth])]
    flat = x.reshape([sizes.product(x.shape[:depth]), *x.shape[depth:]])
    if not depth:
        return flat, full(indices.shape[:-1], 0, INT64)
    places = _given_places([*batch, *named], x.shape, range(batch_dims, depth))
    return flat, places.broadcast(indices.shape[:-1])


def _flattened(x: Tensor) -> Tensor:
    return x.reshape([sizes.product(x.shape)])


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The indices are inside the axis."""
    return _flattened(x).take(_flat_places(_coordinates(indices.cast(INT64), axis), x.shape))


def rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """The indices come from the model, and none counts from the end."""
    return table.take(_given_places([indices.cast(INT64)], table.shape, [0]))


def scattered_at(flat: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The indices come from the model."""
    return scattered(flat, _given_places([indices], flat.shape, [0]), updates)


@rule("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.get("axis", 0)
    places = checked(_from_start(indices, x.shape[axis]), x.shape[axis])
    if places.is_constant and (places.data < 0).any():
        raise Unsupported("an index is out of range")
    if places.is_host and not places.rank and not x.is_host:
        return x.at(axis, *places.sizes())
    return x.take(places, axis)


@rule("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return _flattened(x).take(_element_places(x, indices, node.get("axis", 0)))


@rule("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    flat, rows = _rows(x, indices, node.get("batch_dims", 0))
    return flat.take(rows)


def scattered(flat: Tensor, rows: Tensor, updates: Tensor, how: str = "none") -> Tensor:
    count = sizes.product(rows.shape)
    if how == "mean":
        return _scattered_mean(flat, rows, updates)
    if how not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"there is no lowering for its reduction `{how}`")
    if flat.dtype is BOOL and how != "none":
        return scattered(flat.cast(INT32), rows, updates.cast(INT32), how) > 0
    operands = flat, rows.reshape([count]), updates.reshape([count, *flat.shape[1:]])
    return apply("scatter", operands, flat.dtype, how)


def _scattered_mean(flat: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """The old element counts as one of the values. Integers are rounded down."""
    wide = flat.widened() if flat.is_float else flat.cast(INT64)
    total = scattered(wide, rows, updates.cast(wide.dtype), "add")
    ones = (full(shape, 1, wide.dtype) for shape in (flat.shape[:1], rows.shape))
    counts = scattered(next(ones), rows, next(ones), "add").unsqueeze(*range(1, flat.rank))
    return (total / counts if flat.is_float else total // counts).cast(flat.dtype)


@rule("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    flat, places = _flattened(x), _element_places(x, indices, node.get("axis", 0))
    return scattered(flat, places, updates, node.get("reduction", "none")).reshape(x.shape)


@rule("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scattered(*_rows(x, indices), updates, node.get("reduction", "none")).reshape(x.shape)


@rule("NonZero", shaping=(0,))
def nonzero(node: Node, x: Tensor) -> Tensor:
    places = apply("nonzero", [~_flattened(x).equals(0)], INT64)
    strides = (sizes.product(x.shape[axis + 1 :]) for axis in range(x.rank))
    rows = [places // stride % size for stride, size in zip(strides, x.shape, strict=True)]
    return stack(rows) if rows else places.unsqueeze(0).slice(0, 0, 0)


@rule("Compress", shaping=(1,))
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    source = x.reshape([-1]) if node.get("axis") is None else x
    axis = node.get("axis", 0)
    return source.take(checked(apply("nonzero", [condition], INT64), source.shape[axis]), axis)


@rule("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = node.get("time_axis", 0), node.get("batch_axis", 1)
    steps, ends = arange(x.shape[time]).along(time, x.rank), lengths.along(batch, x.rank)
    places = where(steps < ends, ends - 1 - steps, where(ends < 0, x.shape[time], steps))
    return _flattened(x).take(_element_places(x, places.broadcast(x.shape), time))


@rule("TensorScatter")
def tensor_scatter(node: Node, cache: Tensor, new: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = cache.axis(node.get("axis", -2))
    places = arange(new.shape[axis]).along(axis, new.rank)
    places = places + starts.along(0, new.rank) if starts else places
    places = places % cache.shape[axis] if node.get("mode") == "circular" else places
    rows = _element_places(cache, places.broadcast(new.shape), axis)
    return scattered(cache.reshape([-1]), rows, new).reshape(cache.shape)
