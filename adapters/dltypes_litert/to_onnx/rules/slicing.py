"""Ops that take a part of a tensor, or replace one."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.protocols import Array
from dltypes_litert.to_onnx.builder import ints
from dltypes_litert.to_onnx.op import Op, rule

_END = np.iinfo(np.int64).max
_FITS = "the slice must lie within the input"


@rule("SLICE")
def slice_of(op: Op) -> ir.Value:
    """Unlike ONNX's, it fails where it would pass the end. A size of -1 is "to the end"."""
    new, x, starts, sizes = op.new, op.x(), op.longs(1), op.longs(2)
    room = new("Sub", new("Sub", new("Shape", x), starts), new("Max", sizes, ints(0)))
    new.require(room, _FITS)
    if (firsts := op.array(1)) is not None and (counts := op.array(2)) is not None:
        return new("Slice", x, starts, np.where(counts < 0, _END, firsts.astype(np.int64) + counts))
    ends = new("Where", new("Less", sizes, ints(0)), ints(_END), new("Add", starts, sizes))
    return new("Slice", x, starts, ends)


@rule("STRIDED_SLICE")
def strided_slice(op: Op) -> ir.Value:
    new, x, steps = op.new, op.x(), op.integers(3, "strides")

    def is_set(mask: str, entry: int) -> bool:
        return bool(op[f"{mask}_mask"] >> entry & 1)

    def bound(index: int, entry: int) -> ir.Value | Array:
        if (fixed := op.array(index)) is not None:
            return ints(fixed.ravel()[entry])
        return new("Gather", op.longs(index), ints(entry))

    # The entries after an ellipsis count from the last axis, so no rank is needed.
    entries = [entry for entry in range(len(steps)) if not is_set("ellipsis", entry)]
    gap = next((entry for entry in range(len(steps)) if entry not in entries), len(steps))

    def places(chosen: list[int]) -> dict[int, int]:
        return {entry: i if entry < gap else i - len(chosen) for i, entry in enumerate(chosen)}

    added = [entry for entry in entries if is_set("new_axis", entry)]
    axes = places([entry for entry in entries if entry not in added])
    picked = [entry for entry in axes if is_set("shrink_axis", entry)]
    spans = []
    for entry in (entry for entry in axes if entry not in picked):
        step, (from_start, to_end) = steps[entry], (is_set(m, entry) for m in ("begin", "end"))
        if step != 1 or not (from_start and to_end):
            start = ints(0 if step > 0 else -1) if from_start else bound(1, entry)
            end = ints(_END if step > 0 else -_END) if to_end else bound(2, entry)
            end = new("Add", start, end) if op["offset"] and not to_end else end
            spans.append((start, end, ints(axes[entry]), ints(step)))
    if spans:
        columns = zip(*spans, strict=True)
        is_fixed = not any(isinstance(part, ir.Value) for span in spans for part in span)
        x = new("Slice", x, *(np.concatenate(c) if is_fixed else new.joined(*c) for c in columns))
    # From the middle outward, so that no axis is moved by one that has gone.
    for entry in sorted(picked, key=lambda entry: -abs(axes[entry])):
        index = ints(0) if is_set("begin", entry) else bound(1, entry)
        scalar = new.scalar(index) if isinstance(index, ir.Value) else index.reshape(())
        x = new("Gather", x, scalar, axis=axes[entry])
    kept = places([entry for entry in entries if entry not in picked])
    return new("Unsqueeze", x, ints(*(kept[entry] for entry in added))) if added else x


@rule("DYNAMIC_UPDATE_SLICE")
def update_slice(op: Op) -> ir.Value:
    """A start is moved as far as it takes for the update to fit."""
    new, x, update = op.new, op.x(0), op.x(1)
    room = new("Sub", new("Shape", x), new("Shape", update))
    new.require(room, "the update must fit the input")
    starts = new("Min", new("Max", op.longs(2), ints(0)), room)
    is_inside: ir.Value | Array = np.array(True)
    for axis in range(rank := op.rank()):
        size = new.dim(update, axis)
        offsets = new("Range", 0, new.scalar(new.dim(x, axis)), 1)
        offsets = new("Sub", offsets, new("Gather", starts, ints(axis)))
        nearest = new("Min", new("Max", offsets, ints(0)), new("Sub", size, ints(1)))
        update = new("Gather", update, nearest, axis=axis)
        column = ints(-1, *[1] * (rank - axis - 1))
        is_inside = new("And", is_inside, new("Reshape", new("Equal", offsets, nearest), column))
    return new("Where", is_inside, update, x)
