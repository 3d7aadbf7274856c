"""Ops that sample an image: resizing, grids and regions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dltypes.casting.rules import FLOAT32
from dltypes.inference.arithmetic import as_float, fraction
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.values import Shape, Value, size_of, static
from dltypes.symbolic.constraint import FALSE, TRUE, Constraint, all_of, any_of, at_least, equal
from dltypes.symbolic.dim import Dim, Expr


@rule("Resize Upsample")
def resize(node: Node, x: Value, *inputs: Value | None) -> Result:
    is_old = node.op == "Upsample" or node.opset < 11
    region, scales, sizes = (*([None] if is_old else []), *inputs, None, None, None)[:3]
    axes, shape = node.axes(node.get("axes") or range(x.rank), x.rank), list(x.shape)
    node.expect(len(set(axes)) == len(axes), "it lists an axis twice")
    if region and node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        fits = any_of(equal(size_of(region.shape), 2 * rank) for rank in (len(axes), x.rank))
        node.require(fits, "its region needs a start and an end for each axis")
    if sizes and node.items(sizes):
        node.expect(not (scales and node.items(scales)), "it takes scales or sizes, and not both")
        node.expect(len(node.items(sizes)) == len(axes), "it needs a size for each axis")
        own = [shape[axis] for axis in axes]
        is_stretched = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        wanted = node.sizes(sizes) if is_stretched else _keeping_aspect(node, own, sizes)
        for axis, size in zip(axes, wanted, strict=True):
            both = [equal(size, 0), equal(shape[axis], 0)]
            node.require(any_of([at_least(size, 1), both[1]]), "it cannot resize to nothing")
            node.require(any_of([at_least(shape[axis], 1), both[0]]), "it cannot resize nothing")
        kept = {axis: equal(size, shape[axis]) for axis, size in zip(axes, wanted, strict=True)}
        grown = {axis: at_least(size, shape[axis]) for axis, size in zip(axes, wanted, strict=True)}
    else:
        factors = node.items(scales) if scales else node["scales"] if is_old else ()
        node.expect(len(factors) == len(axes), "it needs a scale for each axis")
        wanted = tuple(_scaled(node, shape[axis], factors[i]) for i, axis in enumerate(axes))
        known = {a: s for a, s in zip(axes, factors, strict=True) if isinstance(s, float)}
        node.expect(all(scale > 0 for scale in known.values()), "a scale must be above 0")
        kept = {axis: TRUE if scale == 1 else FALSE for axis, scale in known.items()}
        grown = {axis: TRUE if scale >= 1 else FALSE for axis, scale in known.items()}
        node.expect(node.op == "Resize" or FALSE not in grown.values(), "it cannot shrink")
    _check_mode(node, *([table.get(i, TRUE) for i in range(x.rank)] for table in (kept, grown)))
    return tuple(dict(zip(axes, wanted, strict=True)).get(i, dim) for i, dim in enumerate(shape))


def _check_mode(node: Node, kept: Sequence[Constraint], grown: Sequence[Constraint]) -> None:
    """The lists say of each axis whether it keeps its size, and whether it does not shrink."""
    mode, rank, is_antialiased = node.get("mode", "nearest"), len(kept), node.get("antialias")
    if is_antialiased and mode == "nearest":
        node.unsupported("antialias in nearest mode", "remove `antialias`")
    if node.get("exclude_outside") and mode != "cubic" and not is_antialiased:
        node.unsupported(f"take `exclude_outside` in {mode} mode", "remove it")
    if mode == "nearest" or rank == 2 or (mode, rank) == ("linear", 3):
        return
    layouts = []
    if rank == 4 or (mode, rank) == ("linear", 5):
        layouts.append(all_of(kept[:2]))
    if rank == 4:
        channels_last = [kept[0], kept[3], *(() if mode == "linear" or is_antialiased else grown)]
        layouts.append(all_of(channels_last))
    if not (layouts and node.facts.holds(layouts[0])):
        what = f"resize these axes of a tensor of rank {rank} in {mode} mode"
        hint = "lay it out as batch, channels and space, and resize only the space"
        node.runtime_requires(any_of(layouts), what, hint)


def _scaled(node: Node, dim: Dim, scale: Any) -> Dim:
    if exact := fraction(scale):
        return dim * exact[0] // exact[1]
    if isinstance(scale, float) and isinstance(dim, int):
        return int(as_float(dim * scale, FLOAT32) or 0)
    if isinstance(scale, float):
        node.unchecked("float32 rounds the size that its scale gives")
        return node.facts.fresh("resized", (dim, scale), lost=True)
    return node.data_size((dim, scale))


def _keeping_aspect(node: Node, own: Sequence[Dim], sizes: Value) -> Shape:
    for item in node.items(sizes):
        if isinstance(item, int):
            node.presume(at_least(item, 1), "a size must be above 0")
    wanted = node.sizes(sizes)
    if any(isinstance(dim, Expr) for dim in (*own, *wanted)):
        return tuple(node.data_size() for _ in own)
    pairs = list(zip(static(own), static(wanted), strict=True))
    node.expect(all(dim for dim, _ in pairs), "it cannot resize nothing")
    pick = min if node["keep_aspect_ratio_policy"] == "not_larger" else max
    scale = pick(size / dim for dim, size in pairs)
    return tuple(math.floor(scale * dim + 0.5) for dim, _ in pairs)


@rule("GridSample")
@rule("GridSample", "com.microsoft")
def grid_sample(node: Node, x: Value, grid: Value) -> Result:
    node.expect(x.rank == grid.rank >= 3, "the grid must have the input's rank")
    node.match(grid.shape[-1], x.rank - 2, "each point needs a coordinate for each axis")
    if x.rank not in (4, 5) or (x.rank == 5 and "cubic" in node.get("mode", "")):
        what = f"sample a grid of rank {x.rank} in {node.get('mode', 'linear')} mode"
        node.unsupported(what, "reshape it to an image of rank 4")
    batch = node.match(x.shape[0], grid.shape[0], "each image needs a grid")
    return Value(x.dtype, (batch, x.shape[1], *grid.shape[1:-1]))


@rule("RoiAlign")
def roi_align(node: Node, x: Value, regions: Value, images: Value) -> Result:
    (count,) = node.ranked(images, 1)
    count, _ = node.match_shapes(regions.shape, (count, 4), "each region needs an image")
    require_from_zero(node, images, node.ranked(x, 4)[0])
    return (count, x.shape[1], node.get("output_height", 1), node.get("output_width", 1))


@rule("MaxRoiPool")
def roi_pool(node: Node, x: Value, regions: Value) -> Result:
    return (node.ranked(regions, 2)[0], node.ranked(x, 4)[1], *node["pooled_shape"])
