from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dltypes.core.dtype import DTYPES, DType
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.indexing import scattered, take_along
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import axes_of, rule
from dltypes.lowering.tensor import (
    BOOL,
    FLOAT64,
    INT64,
    Tensor,
    apply,
    arange,
    concat,
    full,
    fused,
    of_sizes,
    where,
)

# Unique sorts its slices once for each of their elements.
_MAX_SORT_KEYS = 256


def reduced(x: Tensor, name: str, axes: Sequence[int]) -> Tensor:
    if x.dtype is BOOL:
        return reduced(x.cast(DTYPES["uint8"]), name, axes).minimum(1) > 0
    if name in ("max", "min") and any(sizes.is_same(x.shape[axis], 0) for axis in axes):
        chosen = set(map(x.axis, axes))
        shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        return full(shape, lowest(x.dtype) if name == "max" else _highest(x.dtype), x.dtype)
    return x.reduce(name, axes)


def lowest(dtype: DType) -> Any:
    return -math.inf if dtype.eps else dtype.min


def _highest(dtype: DType) -> Any:
    return math.inf if dtype.eps else dtype.max


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.is_float:
        return x.reduce("mean", axes)
    total, count = x.cast(INT64).reduce("sum", axes), sizes.product(x.shape[a] for a in axes)
    return where(total < 0, -(-total // count), total // count).cast(x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = reduced(x, "max", axes)
    shift = where(abs(top) < math.inf, top, 0)
    return (x - shift).unary("exp").reduce("sum", axes).unary("log") + shift


def _in_floats(compute: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[..., Tensor]:
    def widened(x: Tensor, axes: Sequence[int]) -> Tensor:
        return compute(x.widened() if x.is_float else x.cast(FLOAT64), axes).cast(x.dtype)

    return widened


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceProd": lambda x, axes: x.reduce("prod", axes),
    "ReduceMax": lambda x, axes: reduced(x, "max", axes),
    "ReduceMin": lambda x, axes: reduced(x, "min", axes),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: abs(x).reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
    "ReduceL2": _in_floats(lambda x, axes: (x * x).reduce("sum", axes).unary("sqrt")),
    "ReduceLogSum": _in_floats(lambda x, axes: x.reduce("sum", axes).unary("log")),
    "ReduceLogSumExp": _in_floats(log_sum_exp),
}


@rule(*_REDUCTIONS, fixed=(1,))
def reduction(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = axes_of(node, axes) or ([] if node.get("noop_with_empty_axes") else [*range(x.rank)])
    result = _REDUCTIONS[node.op](x, chosen)
    return result if node.get("keepdims", 1) else result.squeeze(*chosen)


def _in_reverse_order(x: Tensor) -> Tensor:
    return -x if x.is_float else ~x


@rule("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor) -> Tensor:
    axis = x.axis(node.get("axis", 0))
    x = x if node.op == "ArgMax" else _in_reverse_order(x)
    if node.get("select_last_index"):
        found = -apply("argmax", [x.flip(axis)], INT64, axis) + (x.shape[axis] - 1)
    else:
        found = apply("argmax", [x], INT64, axis)
    return found.unsqueeze(axis) if node.get("keepdims", 1) else found


@rule("Hardmax")
def hardmax(node: Node, x: Tensor) -> Tensor:
    def one_hot(x: Tensor, axis: int) -> Tensor:
        if sizes.is_same(x.shape[axis], 0):
            return x
        found = apply("argmax", [x], INT64, axis).unsqueeze(axis)
        return found.equals(arange(x.shape[axis]).along(axis, x.rank)).cast(x.dtype)

    return _over_rows(node, x, one_hot)


def softmax_along(x: Tensor, axis: int, *, is_log: bool = False) -> Tensor:
    if (result := fused("logsoftmax" if is_log else "softmax", [x], axis)) is not None:
        return result
    shifted = x.widened() - reduced(x.widened(), "max", [axis])
    total = (powers := shifted.unary("exp")).reduce("sum", [axis])
    return (shifted - total.unary("log") if is_log else powers / total).cast(x.dtype)


@rule("Softmax", "LogSoftmax")
def softmax(node: Node, x: Tensor) -> Tensor:
    return _over_rows(node, x, lambda y, axis: softmax_along(y, axis, is_log=node.op != "Softmax"))


def _over_rows(node: Node, x: Tensor, compute: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Before opset 13, the axis and all that follow it count as one."""
    axis = x.axis(node.get("axis", -1 if node.opset >= 13 else 1))
    if node.opset >= 13 or axis == x.rank - 1:
        return compute(x, axis)
    rows = x.reshape([*x.shape[:axis], sizes.product(x.shape[axis:])])
    return compute(rows, axis).reshape(x.shape)


@rule("CumSum", "CumProd", fixed=(1,))
def cumulative(node: Node, x: Tensor, axis_given: Tensor) -> Tensor:
    axis, name = x.axis(axis_given.numbers()[0]), node.op[3:].lower()
    x = x.flip(axis) if node.get("reverse") else x
    if node.get("exclusive"):
        widths = [(int(place == axis), 0) for place in range(x.rank)]
        x = x.pad(widths, name == "prod").slice(axis, 0, x.shape[axis])
    result = apply("accumulate", [x], x.dtype, name, axis)
    return result.flip(axis) if node.get("reverse") else result


@rule("TopK", shaping=(1,))
def top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis, count = node.get("axis", -1), k.sizes()[0] if k else node["k"]
    keys = (x if node.get("largest", 1) else _in_reverse_order(x)).move(axis, -1)
    indices = apply("top_indices", [keys], INT64, count).move(-1, axis)
    return take_along(x, indices, axis), indices


def _ascending(keys: Tensor) -> Tensor:
    """Return the order of a stable sort."""
    return apply("top_indices", [_in_reverse_order(keys)], INT64, keys.shape[0])


def _inverse(order: Tensor) -> Tensor:
    return scattered(full(order.shape, 0, INT64), order, arange(order.shape[0]))


@rule("Unique", shaping=(0,))
def unique(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    if (axis := node.get("axis")) is None:
        x, axis = x.reshape([sizes.product(x.shape)]), 0
    slices = x.move(axis, 0)
    count, width = slices.shape[0], sizes.product(slices.shape[1:])
    if not sizes.is_fixed(width) or width > _MAX_SORT_KEYS:
        raise Unsupported(f"its slices must have a fixed size of up to {_MAX_SORT_KEYS} elements")
    keys = slices.reshape([count, width])
    keys = keys.widened() if x.is_float else keys.cast(INT64) if x.dtype is BOOL else keys
    order = places = arange(count)
    for column in range(width)[::-1]:
        order = order.take(_ascending(keys.at(1, column).take(order)))
    differs = ~keys.take(order).equals(keys.take(order.take((places - 1).maximum(0))))
    is_first = (differs.cast(INT64).reduce("sum", [1]).squeeze(1) > 0) | places.equals(0)
    starts = apply("nonzero", [is_first], INT64)
    ends = concat([starts, of_sizes([count])], 0).take(arange(starts.shape[0]) + 1)
    groups = apply("accumulate", [is_first.cast(INT64)], INT64, "sum", 0) - 1
    firsts, inverse, counts = order.take(starts), groups.take(_inverse(order)), ends - starts
    if not node.get("sorted", 1):
        met = _ascending(firsts)
        firsts, inverse, counts = firsts.take(met), _inverse(met).take(inverse), counts.take(met)
    return x.take(firsts, axis), firsts, inverse, counts
