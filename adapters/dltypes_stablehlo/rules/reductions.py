"""Reductions. One that ONNX has no op for becomes a Loop over the elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dltypes.symbolic.dim import Dim, product
from dltypes_stablehlo import control_flow, patterns
from dltypes_stablehlo.arrays import others, replaced, reshape, take, transpose
from dltypes_stablehlo.tensor import (
    BOOL,
    INT32,
    INT64,
    DType,
    Tensor,
    apply,
    broadcast,
    carrier,
    cast,
    emit,
    is_nan,
    scalar,
    where,
)
from dltypes_stablehlo.walk import Step, Tree, rule

_ON_NUMBERS = {"add": "Add", "multiply": "Mul", "maximum": "Max", "minimum": "Min"}
_ON_BOOLS = dict.fromkeys(["or", "add", "maximum"], "Max")
_ON_BOOLS |= dict.fromkeys(["and", "multiply", "minimum"], "Min")


@rule("reduce")
def reduce(step: Step, *operands: Tensor) -> list[Tensor]:
    inputs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    x, axes = inputs[0], sorted(step["dimensions"])
    kept = others(x.rank, *axes)
    shape, count = [x.shape[axis] for axis in kept], product(x.shape[axis] for axis in axes)
    if count == 0:
        return [broadcast(start, shape) for start in initial]
    # ONNX Runtime's integer products saturate, where XLA's wrap.
    if (op := combiner(step, x.dtype)) and (x.is_float or op != "Mul"):
        result = reduced(op, x, axes)
        is_neutral = initial[0].uniform == neutral(op, x.dtype)
        return [result] if is_neutral else step.walk.map(step.body, [initial[0], result])
    if len(axes) == 1 and (op := _arg_extreme(step, inputs, initial, axes[0])):
        return [reduced(op, x, axes), cast(_first_extreme(op, x, axes[0]), inputs[1].dtype)]
    rows = [reshape(transpose(each, [*axes, *kept]), (count, *shape)) for each in inputs]

    def combine(number: Dim, state: list[Tensor]) -> list[Tensor]:
        elements = [take(each, scalar(step.builder, number), 0) for each in rows]
        return step.walk.map(step.body, [*state, *elements])

    return control_flow.loop(step.builder, [broadcast(s, shape) for s in initial], combine, count)


def combiner(step: Step, dtype: DType) -> str | None:
    """Return the ONNX op that the body consists of, if it is Add, Mul, Max or Min."""
    body = step.body
    match [step.walk.trees(body)[result] for result in body.results]:
        case [(name, 0, 1)] | [(name, 1, 0)]:
            return (_ON_BOOLS if dtype == BOOL else _ON_NUMBERS).get(name)
    return None


def neutral(op: str, dtype: DType) -> Any:
    if op in ("Add", "Mul"):
        return int(op == "Mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if op == "Min" else np.iinfo(dtype).min
    return op == "Min" if dtype == BOOL else math.inf if op == "Min" else -math.inf


def reduced(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    shape, listed = [x.shape[axis] for axis in others(x.rank, *axes)], x.builder.sizes(axes)
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    if x.dtype == BOOL:
        # Older ONNX Runtimes give no positive number for the least of no integers.
        wanted = x if op == "Max" else apply("Not", x)
        has_any = emit("ReduceMax", [cast(wanted, INT32)], shape, listed, keepdims=0) > 0
        return has_any if op == "Max" else apply("Not", has_any)
    if x.dtype == np.uint64 and op != "Add":
        return cast(reduced(op, in_order(x), axes), x.dtype) ^ 1 << 63
    name = {"Add": "ReduceSum", "Mul": "ReduceProd"}.get(op, f"Reduce{op}")
    return emit(name, [x], shape, listed, keepdims=0)


def in_order(x: Tensor) -> Tensor:
    """Cast to a type that ONNX Runtime can search and sort, and keep the order."""
    return cast(x ^ 1 << 63, INT64) if x.dtype == np.uint64 else cast(x, carrier("TopK", x.dtype))


def _arg_extreme(
    step: Step, inputs: Sequence[Tensor], initial: Sequence[Tensor], axis: int
) -> str | None:
    """Return Max or Min, if this is how JAX writes argmax or argmin."""
    if len(inputs) != 2 or initial[1].uniform != 0:
        return None
    counting = (0, 0, None) if inputs[1].shape[axis] == 1 else (0, 1, axis)
    if patterns.ramp(step.walk, inputs[1]) != counting:
        return None
    trees = step.walk.trees(step.body)
    for op, direction in (("Max", "GT"), ("Min", "LT")):
        wins: Tree = ("or", (direction, 0, 2), ("NE", 0, 0))
        first: Tree = ("or", wins, ("and", ("EQ", 0, 2), ("LT", 1, 3)))
        expected = [("select", wins, 0, 2), ("select", first, 1, 3)]
        if [trees[result] for result in step.body.results] == expected:
            return op if initial[0].uniform == neutral(op, inputs[0].dtype) else None
    return None


def _first_extreme(op: str, x: Tensor, axis: int) -> Tensor:
    """A NaN wins over every number."""
    value = x.builder.node(f"Arg{op}", in_order(x).value, axis=axis, keepdims=0)
    found = Tensor(x.builder, INT64, replaced(x.shape, axis), value)
    if not x.is_float:
        return found
    return where(reduced("Max", is_nan(x), [axis]), _first_extreme("Max", is_nan(x), axis), found)
