"""Reading a tensor at places that another tensor gives."""

from __future__ import annotations

import itertools
from functools import reduce

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.resizing import cubic_weight
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import INT64, Tensor, arange, where

# Far outside any tensor, and inside int32.
_FAR = 2**30


def _inside(node: Node, index: Tensor, size: Size) -> Tensor:
    if node.get("padding_mode") != "reflection":
        return index.clip(0, size - 1)
    last = 2 * size - (2 if node.get("align_corners") else 1)
    index = index % sizes.larger(last if node.get("align_corners") else last + 1, 1)
    return index.minimum(index.like(last) - index)


def _taps(node: Node, coordinate: Tensor, size: Size) -> list[tuple[Tensor, Tensor]]:
    """Return the elements that are read along one axis, and their weights."""
    if node.get("align_corners"):
        place = (coordinate + 1) / 2 * (size - 1)
    else:
        place = ((coordinate + 1) * size - 1) / 2
    place, mode = place.clip(-_FAR, _FAR), node.get("mode", "linear").removeprefix("bi")
    base = place.unary("round" if mode == "nearest" else "floor")
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        distance, index = abs(place - base - offset), base.cast(INT64) + offset
        if mode == "cubic":
            weight = cubic_weight(distance, -0.75)
        else:
            weight = 1 - distance if mode == "linear" else place.like(1)
        if node.get("padding_mode", "zeros") == "zeros":
            weight = where((index >= 0) & (index < size), weight, 0)
        taps.append((_inside(node, index, size), weight))
    return taps


@rule("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    if not x.is_float:
        raise Unsupported("there is a lowering for floats only")
    wide, dims = x.widened(), x.shape[2:]
    rows = wide.move(1, -1).reshape([sizes.product([x.shape[0], *dims]), x.shape[1]])
    coordinates = (grid.cast(wide.dtype).at(-1, axis) for axis in range(len(dims))[::-1])
    axes = [_taps(node, *pair) for pair in zip(coordinates, dims, strict=True)]
    batch, parts = arange(x.shape[0]).along(0, x.rank - 1), []
    for taps in itertools.product(*axes):
        places = batch
        for (index, _), size in zip(taps, dims, strict=True):
            places = places * size + index
        weight = reduce(Tensor.__mul__, (weight for _, weight in taps))
        parts.append(rows.take(places) * weight.unsqueeze(-1))
    return reduce(Tensor.__add__, parts).move(-1, 1).cast(x.dtype)
