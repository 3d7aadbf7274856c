"""Make the edits of a plan in an `onnx_ir` model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dltypes.inference.values import Shape, size_of, static
from dltypes.ir.dtypes import data_type
from dltypes.ir.nodes import known, nodes_of, operand
from dltypes.protocols import Array
from dltypes.symbolic.dim import Dim, Expr, symbol
from dltypes.unfreezing.edits import (
    Band,
    Change,
    Iota,
    Numbers,
    Plan,
    Prefix,
    Ramp,
    Repeat,
    RowOffsets,
    Settings,
    Stretch,
)
from dltypes.unfreezing.expressions import Named, Sizes, integers

# Before this, every initializer is an input too.
_IR_WITH_CONSTANTS = 4
_MAX_COORDINATES = 8


def apply_plan(model: ir.Model, plan: Plan) -> None:
    graph, stored = model.graph, set(model.graph.initializers)
    nodes = defaultdict(list)
    for node in nodes_of(graph):
        nodes[node.name or "", *(value.name or "" for value in node.outputs)].append(node)
    editor = _Editor(graph, plan)
    for light, index, change in plan.edits:
        for node in nodes[light.name, *light.outputs]:
            editor.edit(node, index, change)
    editor.sizes.insert_first(graph)
    _declare(model, plan)
    RemoveUnusedNodesPass()(model)
    if model.ir_version < _IR_WITH_CONSTANTS:
        graph.inputs.extend(x for name, x in graph.initializers.items() if name not in stored)


def _declare(model: ir.Model, plan: Plan) -> None:
    """Every size that the file states of a computed tensor was that of the example."""
    signature = plan.freed.signature
    for value in model.graph.inputs:
        if (spec := signature.inputs.get(str(value.name))) and spec.rank is not None:
            dims = (dim if isinstance(dim, int) else str(dim) for dim in spec.shape or ())
            value.shape = ir.Shape(dims)
    inner = (x for own in model.graphs() if own is not model.graph for x in own.inputs)
    made = (value for node in nodes_of(model.graph) for value in node.outputs)
    for value in (*inner, *made):
        value.shape = value.shape and ir.Shape([None] * len(value.shape))


class _Editor:
    def __init__(self, graph: ir.Graph, plan: Plan) -> None:
        self.sizes = Sizes(graph, plan.freed.signature)
        self._new, self._batch = Named(graph, self.sizes.taken), symbol(plan.freed.batch or "")
        self._stretched: dict[tuple[ir.Value, Stretch], ir.Value] = {}
        # Coordinates are built one by one, because a proof then sees the range of each.
        self._columns: dict[ir.Value, list[ir.Value]] = {}

    def edit(self, node: ir.Node, index: int, change: Change) -> None:
        if isinstance(change, Settings):
            node.op_type = change.op or node.op_type
            for name, value in change.attributes:
                node.attributes.pop(name, None)
                if value is not None:
                    node.attributes.add(ir.convenience.convert_attribute(name, value))
            return
        node.resize_inputs(max(len(node.inputs), index + 1))
        if isinstance(change, Numbers):
            result = self._numbers(node.inputs[index], change)
        elif isinstance(change, Repeat):
            counts = (self._batch if axis == change.axis else 1 for axis in range(change.rank))
            result = self._new("Tile", operand(node, index), self.sizes.listed(*counts))
        elif isinstance(change, RowOffsets):
            result = self._with_offsets(operand(node, index), change)
        else:
            if (key := (operand(node, index), change)) not in self._stretched:
                self._stretched[key] = self._stretch(*key)
            result = self._stretched[key]
        node.replace_input_with(index, result)
        if self._new.pending:
            node.prepend(self._new.pending)
            self._new.pending = []

    def _numbers(self, old: ir.Value | None, change: Numbers) -> ir.Value:
        new, sizes, items = self._new, self.sizes, change.items
        if all(isinstance(item, int) for item in items):
            return new.constant(
                np.array(items, change.dtype.to("numpy")).reshape(static(change.dims))
            )
        if None in items:
            wide = new("Cast", old, to=ir.DataType.INT64)
            parts = [
                new("Gather", wide, sizes.listed(place)) if item is None else sizes.listed(item)
                for place, item in enumerate(items)
            ]
            result = new("Concat", *parts, axis=0)
        else:
            result = sizes.listed(*(item for item in items if item is not None))
        if not change.dims:
            result = new("Gather", result, integers(0))
        elif len(change.dims) > 1:
            result = new("Reshape", result, sizes.listed(*change.dims))
        if change.dtype.name != "int64":
            result = new("Cast", result, to=data_type(change.dtype))
        return new("Reciprocal", result) if change.is_reciprocal else result

    def _stretch(self, old: ir.Value, change: Stretch) -> ir.Value:
        sizes, dims, array = self.sizes, change.dims, known(old)
        assert array is not None
        array = np.ascontiguousarray(array[tuple(map(slice, change.kept))])
        made: list[Dim] = [*change.kept]
        match change.pattern:
            case Iota():
                made = [
                    size if size == 1 else dim for size, dim in zip(change.kept, dims, strict=True)
                ]
                counted = sizes("Reshape", sizes.positions(size_of(made)), sizes.listed(*made))
                result = self._cast(counted, array)
            case Ramp(axes=axes) | Prefix(axes=axes):
                made = [dims[axis] if axis in axes else size for axis, size in enumerate(made)]
                result = self._continued(array, change.pattern, tuple(made))
            case Band(rows=rows, columns=columns):
                made = [dim if axis in (rows, columns) else 1 for axis, dim in enumerate(dims)]
                result = self._mask(array, change.pattern, dims)
            case _:
                result = sizes.constant(array)
        counts = [1 if own in (1, dim) else dim // own for own, dim in zip(made, dims, strict=True)]
        if any(isinstance(count, Expr) for count in counts):
            result = sizes("Tile", result, sizes.listed(*counts))
        if any(own == 1 != dim for own, dim in zip(made, dims, strict=True)):
            expanded = sizes("Expand", result, sizes.listed(*dims))
            if result in self._columns:
                expanded = self._joined(sizes, self._columns[result], dims)
            result = expanded
        return result

    def _continued(self, array: Array, pattern: Ramp | Prefix, dims: Shape) -> ir.Value:
        sizes, axes = self.sizes, pattern.axes
        if isinstance(pattern, Prefix):
            starts, ends = sizes.listed(*[0] * len(axes)), sizes.listed(*(dims[a] for a in axes))
            return sizes("Slice", array, starts, ends, sizes.listed(*axes))
        is_last_counted = array.ndim - 1 in axes
        if (
            array.dtype != np.int64
            or is_last_counted
            or not 1 < array.shape[-1] <= _MAX_COORDINATES
        ):
            return self._cast(self._ramp(array.astype(np.int64), pattern, dims), array)
        columns = np.split(array, array.shape[-1], axis=-1)
        return self._joined(sizes, [self._ramp(column, pattern, dims) for column in columns], dims)

    def _ramp(self, array: Array, ramp: Ramp, dims: Shape) -> ir.Value:
        """It may lack an axis along which it does not change."""
        sizes = self.sizes

        def small(part: Array) -> Array:
            own = part[tuple(slice(1 if axis in ramp.axes else None) for axis in range(part.ndim))]
            return own.ravel()[:1].reshape(()) if np.ptp(own) == 0 else np.ascontiguousarray(own)

        terms = []
        for axis in ramp.axes:
            if (step := small(np.diff(array, axis=axis))).any():
                counted = sizes.positions(dims[axis], axis, len(dims))
                if ramp.ends_at_zero:
                    counted = sizes("Sub", sizes.scalar(dims[axis] - 1), counted)
                    step = np.asarray(-step)
                terms.append(
                    counted if not step.ndim and step == 1 else sizes("Mul", counted, step)
                )
        first = small(array)
        if (first.any() and not ramp.ends_at_zero) or not terms:
            terms.append(sizes.constant(first))
        if ramp.shift != 0:
            terms.append(sizes.scalar(ramp.shift))
        total = terms[0]
        for term in terms[1:]:
            total = sizes("Add", total, term)
        fixed = [1 if axis in ramp.axes else size for axis, size in enumerate(array.shape)]
        return sizes("Expand", total, sizes.listed(*fixed)) if max(fixed) > 1 else total

    def _mask(self, array: Array, band: Band, dims: Shape) -> ir.Value:
        sizes = self.sizes
        rows, columns = (sizes.positions(dims[a], a, len(dims)) for a in (band.rows, band.columns))
        diagonal = sizes("Sub", columns, rows)
        inside = sizes("Less", diagonal, sizes.scalar(band.high + 1))
        if band.low is not None:
            inside = sizes("And", inside, sizes("Greater", diagonal, sizes.scalar(band.low - 1)))
        # The upper right corner is never inside.
        corner = tuple(-1 if axis == band.columns else 0 for axis in range(array.ndim))
        off = np.asarray(array[corner])
        if array.dtype == bool:
            return sizes("Not", inside) if off else inside
        return sizes("Where", inside, np.asarray(array[array != off][0]), off)

    def _with_offsets(self, old: ir.Value, change: RowOffsets) -> ir.Value:
        new, sizes, dims = self._new, self.sizes, change.dims
        offsets = sizes.positions(self._batch, change.axis, len(dims))
        if change.column is None:
            if change.stride != 1:
                offsets = sizes("Mul", offsets, sizes.scalar(change.stride))
            return new("Add", new("Cast", old, to=ir.DataType.INT64), offsets)
        if old in self._columns:
            columns = [*self._columns[old]]
        elif (array := known(old)) is not None:
            columns = [new.constant(part.copy()) for part in np.split(array, array.shape[-1], -1)]
        else:
            places = (sizes.listed(place) for place in range(int(str(dims[-1]))))
            columns = [new("Gather", old, place, axis=len(dims) - 1) for place in places]
        if change.stride != 1:
            scaled = sizes("Mul", offsets, sizes.scalar(change.stride))
            offsets = new("Add", columns[change.column], scaled)
        columns[change.column] = offsets
        return self._joined(new, columns, dims)

    def _joined(self, new: Named, columns: Sequence[ir.Value], dims: Shape) -> ir.Value:
        shape = self.sizes.listed(*dims[:-1], 1)
        whole = [new("Expand", column, shape) for column in columns]
        self._columns[result := new("Concat", *whole, axis=len(dims) - 1)] = [*columns]
        return result

    def _cast(self, value: ir.Value, like: Array) -> ir.Value:
        if like.dtype == np.int64:
            return value
        return self.sizes("Cast", value, to=ir.DataType.from_numpy(like.dtype))
