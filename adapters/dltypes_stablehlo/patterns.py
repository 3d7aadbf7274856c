"""Recognise what JAX spells with many ops and ONNX with one, by looking back from the last."""

from __future__ import annotations

import math
from typing import NamedTuple

from dltypes.symbolic.dim import Dim
from dltypes_stablehlo.arrays import others
from dltypes_stablehlo.tensor import INT32, INT64, Tensor
from dltypes_stablehlo.walk import Step, Walk

_BROADCASTS = ("broadcast_in_dim", "dynamic_broadcast_in_dim")


class Ramp(NamedTuple):
    """Integers that are `start` at the first element, and rise by `step` along one axis."""

    start: Dim
    step: Dim = 0
    axis: int | None = None


def softmax(walk: Walk, top: Tensor, bottom: Tensor) -> tuple[Tensor, int] | None:
    """Return `x` and the axis, if `top / bottom` is `exp(x - max(x))` over its sum."""
    if not (exponent := walk.operands_of(top, "exponential")):
        return None
    if not (difference := walk.operands_of(exponent[0], "subtract")):
        return None
    x, peak = difference
    axis = _reduced_axis(walk, bottom, top, "add", 0)
    is_shifted = axis == _reduced_axis(walk, peak, x, "maximum", -math.inf)
    return (x, axis) if axis is not None and is_shifted else None


def gelu(walk: Walk, left: Tensor, right: Tensor) -> Tensor | None:
    """Return `x`, if the product is `0.5*x * erfc(-x * sqrt(0.5))`. The erfc arrives as 60 ops."""
    chosen = walk.operands_of(right, "select")
    if not chosen or left.dtype.name not in ("float32", "float16"):
        return None
    if walk.history[right][0].label.rpartition("/")[2] != "erfc":
        return None
    found = chosen[0]
    for name in ("compare", "abs"):
        if not (operands := walk.operands_of(found, name)):
            return None
        found = operands[0]
    negated, x = _scaled(walk, found, math.sqrt(0.5)), _scaled(walk, left, 0.5)
    return x if negated and x and walk.operands_of(negated, "negate") == [x] else None


def ramp(walk: Walk, x: Tensor, depth: int = 8) -> Ramp | None:
    if x.dtype not in (INT32, INT64):
        return None
    if x.uniform is not None:
        return Ramp(x.uniform)
    if x not in walk.history or depth == 0:
        return None
    op, operands = walk.history[x]
    if op.name in ("iota", "dynamic_iota"):
        return Ramp(0, 1, op.attributes["iota_dimension"])
    if op.name in _BROADCASTS and (inner := ramp(walk, operands[0], depth - 1)):
        if inner.axis is None or operands[0].shape[inner.axis] == 1:
            return Ramp(inner.start)
        return inner._replace(axis=op.attributes["broadcast_dimensions"][inner.axis])
    if op.name in ("add", "multiply"):
        a, b = sorted(operands, key=lambda each: each.uniform is not None)
        if b.uniform is not None and (inner := ramp(walk, a, depth - 1)):
            if op.name == "add":
                return inner._replace(start=inner.start + b.uniform)
            return Ramp(inner.start * b.uniform, inner.step * b.uniform, inner.axis)
    return None


def _scaled(walk: Walk, product: Tensor, factor: float) -> Tensor | None:
    operands = walk.operands_of(product, "multiply")
    for x, scale in zip(operands, reversed(operands), strict=True):
        if scale.uniform == scale.like(factor).uniform:
            return x
    return None


def _reduced_axis(walk: Walk, spread: Tensor, x: Tensor, name: str, start: float) -> int | None:
    """Return the one axis along which `spread` is `x` reduced and broadcast back."""
    places = list(range(spread.rank))
    while operands := walk.operands_of(spread, *_BROADCASTS):
        places = [places[i] for i in walk.history[spread][0].attributes["broadcast_dimensions"]]
        spread = operands[0]
    operands = walk.operands_of(spread, "reduce")
    if len(operands) != 2 or operands[0] is not x or operands[1].uniform != start:
        return None
    step = Step(walk, walk.history[spread][0])
    axes, result = step["dimensions"], walk.trees(step.body)[step.body.results[0]]
    fits = len(axes) == 1 and places == others(x.rank, *axes) and result == (name, 0, 1)
    return int(axes[0]) if fits else None
