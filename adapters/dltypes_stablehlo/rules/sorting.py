"""Sorting, through TopK, which keeps equal elements in their order."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dltypes.symbolic.dim import Dim
from dltypes_stablehlo.arrays import dims_in, replaced, take_along
from dltypes_stablehlo.refusals import Unsupported
from dltypes_stablehlo.rules.elementwise import has_sign_bit
from dltypes_stablehlo.rules.reductions import in_order
from dltypes_stablehlo.tensor import FLOAT32, INT32, INT64, Tensor, broadcast, cast, is_nan, where
from dltypes_stablehlo.walk import Step, Tree, rule


@rule("sort")
def sort(step: Step, *operands: Tensor) -> list[Tensor]:
    axis = step.get("dimension", -1) % operands[0].rank
    return _sorted(step, operands, axis, operands[0].shape[axis])


@rule("@stablehlo.dynamic_top_k", "@mhlo.topk")
def top_k_call(step: Step, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    return top_k(x, step["mhlo.attributes"]["k"] if k is None else dims_in(k)[0])


@rule("@ApproxTopK", "@stablehlo.dynamic_approx_top_k")
def approx_top_k(step: Step, x: Tensor, indices: Tensor, *rest: Tensor) -> list[Tensor]:
    """Exact, as it is on a CPU."""
    settings = step["mhlo.backend_config"]
    if not settings["aggregate_to_topk"]:
        raise Unsupported("`approx_top_k` without aggregation", "leave `aggregate_to_topk` on")
    k = settings["top_k"] if step.op.name == "@ApproxTopK" else dims_in(rest[2])[0]
    return _sorted(step, (x, indices), settings["reduction_dim"], k)


def top_k(x: Tensor, k: Dim) -> list[Tensor]:
    key = cast(x, FLOAT32) if x.is_float and x.bits == 16 else x
    if x.is_float:  # Here -0 is less than 0, and a product with a mask has both.
        below_zero = -float(np.finfo(key.dtype).smallest_subnormal)
        key = where(key.equals(0) & has_sign_bit(key), below_zero, key)
    order = _order(key, x.rank - 1, k, descending=True)
    return [take_along(x, order, x.rank - 1), cast(order, INT32)]


def _sorted(step: Step, operands: tuple[Tensor, ...], axis: int, count: Dim) -> list[Tensor]:
    body, walk, shape = step.body, step.walk, operands[0].shape
    if 0 in shape:
        return list(operands)
    trees = walk.trees(body)
    keys = list(_keys(trees[body.results[0]]))
    walk.map(body, [x for x in operands for _ in range(2)])
    values = {tree: walk.values[value] for value, tree in trees.items()}
    order = None
    # Stable sorts, from the least significant key.
    for number, (tree, descending) in reversed(list(enumerate(keys))):
        key, size = broadcast(values[tree], shape), shape[axis] if number else count
        if order is None:
            order = _order(key, axis, size, descending)
        else:
            again = _order(take_along(key, order, axis), axis, size, descending)
            order = take_along(order, again, axis)
    assert order is not None
    return [take_along(x, order, axis) for x in operands]


def _keys(tree: Tree) -> Iterator[tuple[Tree, bool]]:
    """Return the keys of a lexicographic comparator's left side, and whether it descends."""
    match tree:
        case ("LT" | "GT" as direction, left, right) if _right_side(left) == right != left:
            yield left, direction == "GT"
        case ("or", (_, *pair) as first, ("and", ("EQ", *same), rest)) if pair == same:
            yield from _keys(first)
            yield from _keys(rest)
        case _:
            raise Unsupported("`sort` with a comparator of its own", "sort by keys, with lax.sort")


def _right_side(tree: Tree) -> Tree:
    """Apply the same function to the other element. The arguments alternate between the two."""
    if isinstance(tree, int):
        return tree + 1 if tree % 2 == 0 else -1
    if tree[0] in ("outer", "result", "constant"):
        return tree
    return tuple(part if isinstance(part, str) else _right_side(part) for part in tree)


def _order(x: Tensor, axis: int, count: Dim, descending: bool) -> Tensor:
    """Return the positions of the first `count` elements. NaN is the largest."""
    builder, shape = x.builder, replaced(x.shape, axis, count)

    def ranked(key: Tensor) -> tuple[Tensor, Tensor]:
        inputs = [key.value, builder.sizes([count])]
        values, places = builder.nodes("TopK", inputs, 2, axis=axis, largest=int(descending))
        return Tensor(builder, key.dtype, shape, values), Tensor(builder, INT64, shape, places)

    if not x.is_float:
        return ranked(in_order(x))[1]
    # TopK has no place for NaN. So it counts as infinite, and then the infinite are put in order.
    numbers = where(is_nan(x), math.inf, in_order(x))
    kinds, among_infinite = ranked(cast(numbers.equals(math.inf), INT32) + cast(is_nan(x), INT32))
    return where(kinds > 0, among_infinite, ranked(numbers)[1])
