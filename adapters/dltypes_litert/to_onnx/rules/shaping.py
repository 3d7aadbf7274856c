"""Ops that rearrange a tensor, or make one from a shape."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.protocols import Array
from dltypes_litert.to_onnx.builder import ints
from dltypes_litert.to_onnx.op import Op, rule, to_first
from dltypes_litert.to_onnx.weights import Unsupported

_END = np.iinfo(np.int64).max


@rule("RESHAPE")
def reshape(op: Op) -> ir.Value:
    given = op.tensor(1) if op.has(1) else None
    if given and given.dtype.name == "int32" and given.spec.rank in (1, None):
        shape = op.array(1)
    else:  # Older files have it in the options, with [0] for a scalar.
        shape = ints(*([] if op["new_shape"] == [0] else op["new_shape"]))
    if shape is None:
        return op.new("Reshape", op.x(), op.longs(1), allowzero=1)
    return op.new("Reshape", op.x(), shape.astype(np.int64), allowzero=None if shape.all() else 1)


@rule("SHAPE")
def shape_of(op: Op) -> ir.Value:
    op.follow_layout(0)
    dims = op.new("Shape", op.x(), end=-1 if op.tensor().dtype.kind == "complex" else None)
    if op.is_first:
        dims, op.is_first = op.new("Gather", dims, ints(*map(op.axis, range(4)))), False
    return op.as_result(dims)


@rule("RANK")
def rank_of(op: Op) -> ir.Value:
    return op.as_result(op.new("Size", op.new("Shape", op.x())))


@rule("SQUEEZE")
def squeeze(op: Op) -> ir.Value:
    return op.new("Squeeze", op.x(), ints(*op["squeeze_dims"]) if op["squeeze_dims"] else None)


@rule("EXPAND_DIMS")
def expand_dims(op: Op) -> ir.Value:
    return op.new("Unsqueeze", op.x(), ints(*op.integers(1, "axis")))


@rule("TRANSPOSE")
def transpose(op: Op) -> ir.Value:
    order = op.integers(1, "order of axes")
    order = [axis + len(order) if axis < 0 else axis for axis in order]
    return op.new("Transpose", op.x(), perm=order) if order else op.x()


@rule("CONCATENATION")
def concatenate(op: Op) -> ir.Value:
    op.follow_layout(*range(op.count))
    return op.activated(op.new("Concat", *map(op.x, range(op.count)), axis=op.axis(op["axis"])))


@rule("PACK")
def pack(op: Op) -> ir.Value:
    parts = (op.new("Unsqueeze", op.x(index), ints(op["axis"])) for index in range(op.count))
    return op.new("Concat", *parts, axis=op["axis"])


@rule("UNPACK")
def unpack(op: Op) -> list[ir.Value]:
    count = len(op.stored.outputs)
    parts = op.new.several("Split", count, op.x(), ints(*[1] * count), axis=op["axis"])
    return [op.new("Squeeze", part, ints(op["axis"])) for part in parts]


@rule("SPLIT")
def split(op: Op) -> list[ir.Value]:
    op.follow_layout(1)
    new, x, count = op.new, op.x(1), len(op.stored.outputs)
    axis = op.axis(*op.integers(0, "axis"))
    rest = new("Mod", new.dim(x, axis), ints(count))
    new.require(new("Neg", rest), f"the dim must divide into {count} equal parts")
    return new.several("Split", count, x, axis=axis, num_outputs=count)


@rule("SPLIT_V")
def split_unevenly(op: Op) -> list[ir.Value]:
    """One length may be -1, for what is left."""
    op.follow_layout(0)
    new, x, lengths, fixed = op.new, op.x(), op.longs(1), op.array(1)
    axis = op.axis(*op.integers(2, "axis"))
    if fixed is None or fixed.min() < 0:
        left = new("Sub", new.dim(x, axis), new("Add", new("ReduceSum", lengths), ints(1)))
        lengths = new("Where", new("Less", lengths, ints(0)), left, lengths)
    return new.several("Split", len(op.stored.outputs), x, lengths, axis=axis)


def _pads(op: Op) -> ir.Value | Array:
    """All those before, and then all those after."""
    if (rows := op.array(1)) is not None:
        return (rows[to_first(4)] if op.is_first else rows).T.ravel().astype(np.int64)
    new, given = op.new, op.longs(1)
    given = new("Gather", given, ints(*to_first(4))) if op.is_first else given
    pads = new("Reshape", new("Transpose", given, perm=[1, 0]), ints(-1))
    new.require(pads, "a pad cannot be negative")
    return pads


@rule("PAD PADV2")
def pad(op: Op) -> ir.Value:
    op.follow_layout(0)
    fill = op.new.scalar(op.transposed(2)) if op.has(2) else None
    return op.new("Pad", op.x(), _pads(op), fill)


@rule("MIRROR_PAD")
def mirror(op: Op) -> ir.Value:
    op.follow_layout(0)
    new, x, pads = op.new, op.x(), _pads(op)
    if not op["is_symmetric"]:
        return new("Pad", x, pads, mode="reflect")
    if isinstance(pads, ir.Value):
        raise Unsupported("it has no fixed pads")
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T.tolist()):
        if before or after:
            room = new("Sub", new.dim(x, axis), ints(max(before, after)))
            new.require(room, "it cannot mirror more than there is")
            spans = (before - 1, -_END) if before else (0, 0), (-1, -after - 1)
            head, tail = (new("Slice", x, *map(ints, (*span, axis, -1))) for span in spans)
            x = new("Concat", head, x, tail, axis=axis)
    return x


@rule("TILE")
def tile(op: Op) -> ir.Value:
    return op.new("Tile", op.x(), op.longs(1))


@rule("FILL")
def fill(op: Op) -> ir.Value:
    return op.new("Expand", op.x(1), op.longs(0))


@rule("BROADCAST_TO")
def broadcast_to(op: Op) -> ir.Value:
    new, shape = op.new, op.longs(1)
    result = new("Expand", op.x(), shape)
    new.require_equal(new("Shape", result), shape, "the input must broadcast to that shape")
    return result


@rule("BROADCAST_ARGS")
def broadcast_shapes(op: Op) -> ir.Value:
    new = op.new
    return op.as_result(new("Shape", new("Expand", new("Expand", True, op.longs(0)), op.longs(1))))


@rule("RANGE")
def range_of(op: Op) -> ir.Value:
    return op.new("Range", *(op.new.scalar(op.x(index)) for index in range(3)))


@rule("REVERSE_V2")
def reverse(op: Op) -> ir.Value:
    axes = ints(*op.integers(1, "axes"))
    back = np.full_like(axes, -1)
    return op.new("Slice", op.x(), back, np.full_like(axes, -_END), axes, back)


@rule("REVERSE_SEQUENCE")
def reverse_sequences(op: Op) -> ir.Value:
    new, lead = op.new, [op["batch_dim"], op["seq_dim"]]
    order = [*lead, *(axis for axis in range(op.rank()) if axis not in lead)]
    x = new("Transpose", op.x(), perm=order)
    x = new("ReverseSequence", x, op.longs(1), batch_axis=0, time_axis=1)
    return new("Transpose", x, perm=np.argsort(order).tolist())


@rule("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def move_depth(op: Op) -> ir.Value:
    op.channels_first()
    return op.new(op.op.title().replace("_", ""), op.x(), blocksize=op["block_size"])


@rule("SPACE_TO_BATCH_ND")
def space_to_batch(op: Op) -> ir.Value:
    new, blocks = op.new, op.integers(1, "blocks")
    count, pads = len(blocks), new("Reshape", new("Transpose", op.longs(2), perm=[1, 0]), ints(-1))
    x = new("Pad", op.x(), pads, None, ints(*range(1, count + 1)))
    batch, space, rest = new.dim(x, 0), new.dims(x, 1, count + 1), new.dims(x, count + 1, None)
    new.require(new("Neg", new("Mod", space, ints(*blocks))), "it must divide into blocks")
    coarse = new("Div", space, ints(*blocks))
    pairs = (
        part for i, size in enumerate(blocks) for part in (new("Gather", coarse, ints(i)), size)
    )
    x = new("Reshape", x, new.joined(batch, *pairs, rest), allowzero=1)
    inner = range(2, 2 * count + 1, 2)
    x = new("Transpose", x, perm=[*inner, 0, *(axis - 1 for axis in inner), 2 * count + 1])
    rows = new("Mul", batch, ints(int(np.prod(blocks))))
    return new("Reshape", x, new.joined(rows, coarse, rest), allowzero=1)


@rule("BATCH_TO_SPACE_ND")
def batch_to_space(op: Op) -> ir.Value:
    new, x, blocks = op.new, op.x(), op.integers(1, "blocks")
    count, size = len(blocks), ints(int(np.prod(blocks)))
    rows, space, rest = new.dim(x, 0), new.dims(x, 1, count + 1), new.dims(x, count + 1, None)
    new.require(new("Neg", new("Mod", rows, size)), "the batch must divide into blocks")
    batch = new("Div", rows, size)
    x = new("Reshape", x, new.joined(ints(*blocks), batch, space, rest), allowzero=1)
    pairs = (axis for i in range(count) for axis in (count + 1 + i, i))
    x = new("Transpose", x, perm=[count, *pairs, 2 * count + 1])
    x = new("Reshape", x, new.joined(batch, new("Mul", space, ints(*blocks)), rest), allowzero=1)
    crops = new("Reshape", new("Transpose", op.longs(2), perm=[1, 0]), ints(-1))
    return new("Pad", x, new("Neg", crops), None, ints(*range(1, count + 1)))


@rule("MATRIX_DIAG MATRIX_SET_DIAG")
def with_diagonal(op: Op) -> ir.Value:
    new, diagonal = op.new, op.x(op.count - 1)
    base = op.x() if op.count == 2 else None
    rows, columns = (new.dim(base, axis) if base else new.dim(diagonal, -1) for axis in (-2, -1))
    if base:
        wanted = new.joined(new.dims(base, 0, -2), new("Min", rows, columns))
        new.require_equal(new("Shape", diagonal), wanted, "each matrix needs a whole diagonal")
    down, across = (new("Range", 0, new.scalar(size), 1) for size in (rows, columns))
    is_diagonal = new("Equal", new("Unsqueeze", down, ints(-1)), across)
    spare = new.joined(0, new("Sub", rows, new.dim(diagonal, -1)))
    column = new("Unsqueeze", new("Pad", diagonal, spare, None, ints(-1)), ints(-1))
    return new("Where", is_diagonal, column, base or op.number(0))


@rule("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL")
def random(op: Op) -> ir.Value:
    like = op.new("Expand", op.number(0), op.longs(0))
    return op.new("RandomUniformLike" if op.op == "RANDOM_UNIFORM" else "RandomNormalLike", like)
