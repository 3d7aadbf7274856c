"""Ops that select or place elements by their indices, and those that find indices."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.dtypes import FLOAT32
from dltypes.protocols import Array
from dltypes_litert.to_onnx.builder import ints
from dltypes_litert.to_onnx.op import Op, rule
from dltypes_litert.to_onnx.weights import Unsupported, Weight


@rule("GATHER")
def gather(op: Op) -> ir.Value:
    new, indices, axis, batch = op.new, op.longs(1), op["axis"], op["batch_dims"]
    if not batch:
        return _rows(op, 0, indices) if axis == 0 else new("Gather", op.x(), indices, axis=axis)
    x, rank, count = op.x(), op.rank(0), op.rank(1)
    axis, batch = axis % rank, batch + count if batch < 0 else batch
    new.require_equal(new.dims(x, 0, batch), new.dims(indices, 0, batch), "the batches must match")
    x = new("Transpose", x, perm=[*range(batch), axis, *range(batch, axis), *range(axis + 1, rank)])
    x = new("GatherND", x, new("Unsqueeze", indices, ints(-1)), batch_dims=batch)
    passed = count + axis - batch
    tail = range(passed, rank + count - batch - 1)
    return new(
        "Transpose", x, perm=[*range(batch), *range(count, passed), *range(batch, count), *tail]
    )


@rule("EMBEDDING_LOOKUP")
def look_up(op: Op) -> ir.Value:
    return _rows(op, 1, op.longs(0))


def _rows(op: Op, index: int, indices: ir.Value) -> ir.Value:
    """Of a table of bytes, only the rows that are taken are dequantized."""
    new, table = op.new, op.scope.get(op.tensor(index))
    if (
        not isinstance(table, Weight)
        or table.scales is None
        or table.block
        or table.dtype.bits != 8
    ):
        return new("Gather", op.x(index), indices)

    def taken(array: Array) -> ir.Value | Array:
        array = array.astype(np.float32)
        return new("Gather", array, indices) if len(array) > 1 else array[0, ...]

    rows = new.cast(new("Gather", new.stored(table), indices), FLOAT32)
    rows = rows if table.zeros is None else new("Sub", rows, taken(table.zeros))
    return new("Mul", rows, taken(table.scales))


@rule("GATHER_ND")
def gather_nd(op: Op) -> ir.Value:
    return op.new("GatherND", op.x(), op.longs(1))


@rule("SCATTER_ND")
def scatter_nd(op: Op) -> ir.Value:
    zeros = op.new("Expand", op.number(0), op.longs(2))
    return op.new("ScatterND", zeros, op.longs(0), op.x(1), reduction="add")


@rule("SPARSE_TO_DENSE")
def sparse_to_dense(op: Op) -> ir.Value:
    new, indices = op.new, op.longs(0)
    indices = indices if op.rank(0) == 2 else new("Reshape", indices, ints(-1, 1))
    values = new("Expand", op.x(2), new.dim(indices, 0))
    return new("ScatterND", new("Expand", op.x(3), op.longs(1)), indices, values)


@rule(" ".join(f"UNSORTED_SEGMENT_{kind}" for kind in ("MAX", "MIN", "PROD", "SUM")))
@rule("SEGMENT_SUM")
def segments(op: Op) -> ir.Value:
    """A row with a negative id goes into a spare segment, which is dropped."""
    new, x, ids, dtype = op.new, op.x(), op.longs(1), op.dtype
    reduction, start = {
        "SUM": ("add", 0),
        "PROD": ("mul", 1),
        "MAX": ("max", dtype.min),
        "MIN": ("min", dtype.max),
    }[op.op.rpartition("_")[2]]
    count = op.longs(2) if op.has(2) else new("Add", new("ReduceMax", ids), ints(1))
    count = new("Reshape", count, ints(1))
    shape = new.joined(new("Add", count, ints(1)), new.dims(x, op.rank(1), None))
    ids = new("Where", new("Less", ids, 0), new.scalar(count), ids)
    base = new("Expand", op.number(start or 0), shape)
    x = new("ScatterND", base, new("Unsqueeze", ids, ints(-1)), x, reduction=reduction)
    return new("Slice", x, ints(0), count)


@rule("ONE_HOT")
def one_hot(op: Op) -> ir.Value:
    """An index out of range selects nothing, where ONNX's op counts it from the end."""
    new, axis = op.new, op["axis"]
    classes = new("Range", 0, new.scalar(op.longs(1)), 1)
    if axis != -1 and (after := op.rank() - axis):
        classes = new("Unsqueeze", classes, ints(*range(1, after + 1)))
    is_on = new("Equal", new("Unsqueeze", op.longs(0), ints(axis)), classes)
    return new("Where", is_on, op.x(2), op.x(3))


@rule("TOPK_V2")
def top_k(op: Op) -> list[ir.Value]:
    values, indices = op.new.several("TopK", 2, op.x(), op.new("Reshape", op.longs(1), ints(1)))
    return [values, op.as_result(indices, 1)]


@rule("ARG_MAX ARG_MIN")
def arg_extreme(op: Op) -> ir.Value:
    (axis,), x = op.integers(1, "axis"), op.x()
    x = op.new.cast(x, FLOAT32) if op.tensor().dtype.kind == "bool" else x
    return op.as_result(op.new(op.op.title().replace("_", ""), x, axis=axis, keepdims=0))


@rule("WHERE")
def where(op: Op) -> ir.Value:
    return op.new("Transpose", op.new("NonZero", op.x()), perm=[1, 0])


@rule("UNIQUE")
def unique(op: Op) -> list[ir.Value]:
    is_integer = op.dtype.kind == "integer"  # ONNX Runtime has no kernel for most integers.
    x = op.longs(0) if is_integer else op.x()
    values, _, places = op.new.several("Unique", 3, x, sorted=0)
    return [op.as_result(values) if is_integer else values, op.as_result(places, 1)]


@rule("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def suppress(op: Op) -> list[ir.Value]:
    """Its results are padded with zeros to the most that it may select."""
    new, scores = op.new, op.x(1)
    if op.has(5) and ((sigma := op.array(5)) is None or sigma.any()):
        raise Unsupported("it is a soft suppression")
    most, *limits = (new("Reshape", x, ints(1)) for x in (op.longs(2), op.x(3), op.x(4)))
    batches = new("Unsqueeze", op.x(0), ints(0)), new("Unsqueeze", scores, ints(0, 1))
    chosen = new("Gather", new("NonMaxSuppression", *batches, most, *limits), 2, axis=1)
    count = new("Shape", chosen)
    pads = new.joined(0, new("Sub", most, count))
    indices = op.as_result(new("Pad", chosen, pads))
    kept = [new("Pad", new("Gather", scores, chosen), pads)] if op.has(5) else []
    return [indices, *kept, op.as_result(new.scalar(count), -1)]
