"""Ops that reduce along axes, and the losses."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from dltypes.inference import arithmetic
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_in_range
from dltypes.inference.rules.windows import check_pooled
from dltypes.inference.values import Reach, Shape, Value, replaced, size_of, small_count
from dltypes.symbolic.constraint import any_of, at_least, at_most, equal

_FOLDS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}


def _reduced(node: Node, shape: Shape, axes: list[int]) -> Shape:
    if node.get("keepdims", 1) == 1:
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


@rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def reduction(node: Node, x: Value, axes: Value | None = None) -> Result:
    listed = node.integers(axes, "axes")
    if not listed and node.get("noop_with_empty_axes") == 1:
        return x.shape
    if x.dims is None and not listed and not node.get("keepdims", 1):
        node.unchecked("")
        return ()
    shape = _reduced(node, x.shape, node.axes(listed or range(x.rank), x.rank))
    if node.op not in _FOLDS or small_count(shape) != 1 or (dtype := x.dtype) is None:
        return shape
    op, found = _FOLDS[node.op], None
    if x.items:
        found = reduce(lambda a, b: arithmetic.compute(node, op, (a, b), dtype), x.items)
    elif op in ("Min", "Max") and (bounds := x.bounds()) and _is_filled(node, x):
        found = bounds[op == "Max"]
    return shape if found is None else Value(None, shape, (found,))


def _is_filled(node: Node, x: Value) -> bool:
    return all(node.facts.holds(at_least(dim, 1)) for dim in x.shape)


@rule("ArgMax ArgMin")
def arg_extreme(node: Node, x: Value) -> Result:
    axis = node.axis(node.get("axis", 0), x.rank)
    shape = _reduced(node, x.shape, [axis])
    is_filled = any_of([at_least(x.shape[axis], 1), equal(size_of(shape), 0)])
    node.require(is_filled, "the axis must not be empty")
    return Value(None, shape, reach=Reach((x.shape[axis],)))


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(node: Node, x: Value) -> Result:
    check_pooled(node, x)
    return (*x.shape[:2], *[1] * (x.rank - 2))


@rule("Det")
def determinant(node: Node, x: Value) -> Result:
    node.expect(x.rank >= 2, "it needs a matrix")
    node.match(x.shape[-2], x.shape[-1], "the matrix must be square")
    return x.shape[:-2]


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(node: Node, scores: Value, labels: Value, weights: Value | None = None) -> list[Result]:
    node.expect(scores.rank >= 2, "its scores need an axis of classes")
    rows, classes = replaced(scores.shape, 1), scores.shape[1]
    if node.op == "SoftmaxCrossEntropyLoss":
        node.presume(at_least(size_of(scores.shape), 1), "its scores cannot be empty")
    node.expect(labels.rank == len(rows), "each row needs a label")
    for own, dim in zip(labels.shape, rows, strict=True):
        node.require(at_most(own, dim), "each label needs a row")
    if (ignored := node.get("ignore_index")) is not None and labels.items:
        labels = replace(labels, ramp=None, extremes=None)
        labels.items = tuple(0 if item == ignored else item for item in labels.items or ())
    if ignored is None or labels.items:
        require_in_range(node, labels, classes)
    node.presume_shape(labels.shape, rows, "each row needs a label")
    if weights:
        node.presume_shape(weights.shape, [classes], "each class needs a weight")
    return [labels.shape if node.get("reduction") == "none" else (), scores.shape]
