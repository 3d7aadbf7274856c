"""Write a node in other ops of the same opset.

These are the ops that ONNX defines by no function, or by one that loses precision or that runtimes
do not fuse again. `definitions.py` has the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.ir.dtypes import FLOAT32, data_type
from dltypes.ir.nodes import known, operand
from dltypes.ir.opsets.change import Change, Results, int64

Expansion: TypeAlias = "Callable[[Change], Results | None]"
EXPANSIONS: dict[str, Expansion] = {}


def expansion(*ops: str) -> Callable[[Expansion], Expansion]:
    """One that returns None does not apply to the node."""

    def register(function: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def _widened(new: Change) -> tuple[ir.Value, DType]:
    """The first input, in float32 at least."""
    dtype = new.type_of(new.x)
    wide = dtype if (dtype.bits or 0) >= 32 else FLOAT32
    return new.as_type(new.x, dtype, wide), wide


@expansion("Gelu")
def _gelu(new: Change) -> Results:
    x, dtype = new.x, new.type_of(new.x)
    if new.get("approximate") == "tanh":
        cube = new("Pow", x, new.number(3, dtype))
        inner = new("Add", x, new("Mul", cube, new.number(0.044715, dtype)))
        curve = new("Tanh", new("Mul", inner, new.number(math.sqrt(2 / math.pi), dtype)))
    else:
        curve = new("Erf", new("Div", x, new.number(math.sqrt(2), dtype)))
    half = new("Mul", x, new.number(0.5, dtype))
    return new("Mul", half, new("Add", curve, new.number(1, dtype)))


def _root_mean_square(new: Change, x: ir.Value, axes: list[int], dtype: DType) -> ir.Value:
    mean = new.reduce("ReduceMean", new("Pow", x, new.number(2, dtype)), axes)
    return new("Sqrt", new("Add", mean, new.number(new.get("epsilon", 1e-5), dtype)))


def _normalized_axes(new: Change) -> list[int]:
    axis = new.get("axis", -1)
    return list(range(axis if axis < 0 else axis - new.rank(new.x), 0))


@expansion("RMSNormalization")
def _rms_normalization(new: Change) -> Results:
    (x, wide), scale = _widened(new), operand(new.node, 1)
    y = new("Div", x, _root_mean_square(new, x, _normalized_axes(new), wide))
    return new("Mul", new.as_type(y, wide, new.type_of(scale)), scale)


@expansion("LayerNormalization")
def _layer_normalization(new: Change) -> Results:
    """ONNX's function takes the mean of the squares less the square of the mean, which cancels."""
    (x, wide), axes = _widened(new), _normalized_axes(new)
    centred = new("Sub", x, mean := new.reduce("ReduceMean", x, axes))
    deviation = _root_mean_square(new, centred, axes, wide)
    y = new.as_type(new("Div", centred, deviation), wide, new.type_of(new.x))
    y = new("Mul", y, new.given(1))
    y = new("Add", y, new.given(2)) if new.given(2) else y
    stash = ONNX_CODES[new.get("stash_type", 1)]
    others = (mean, new("Reciprocal", deviation))
    return [y, *(new.as_type(value, wide, stash) for value in others)]


@expansion("GroupNormalization")
def _group_normalization(new: Change) -> Results:
    (x, wide), groups = _widened(new), new.get("num_groups")
    grouped = new("Reshape", x, int64([0, groups, -1]))
    centred = new("Sub", grouped, new.reduce("ReduceMean", grouped, [2]))
    y = new("Div", centred, _root_mean_square(new, centred, [2], wide))
    y = new.as_type(y, wide, new.type_of(new.x))
    # The scale and the bias are for each group at first, and from opset 21 for each channel.
    is_per_channel = new.opset >= 21
    y = new("Reshape", y, new("Shape", x)) if is_per_channel else y
    column = int64([-1] + [1] * (new.rank(new.x) - 2 if is_per_channel else 1))
    scale, bias = (new("Reshape", new.given(index), column) for index in (1, 2))
    y = new("Add", new("Mul", y, scale), bias)
    return y if is_per_channel else new("Reshape", y, new("Shape", x))


@expansion("Log1p", "Expm1")
def _near_zero(new: Change) -> Results:
    """Kahan's way: the rounding error of `u` cancels between `u - 1` and its logarithm."""
    x, wide = _widened(new)
    one = new.number(1, wide)
    u = new("Add", x, one) if new.node.op_type == "Log1p" else new("Exp", x)
    plain, rounded = new("Log", u), new("Sub", u, one)
    if new.node.op_type == "Expm1":
        plain, rounded = rounded, plain
    near = new("Where", new("Equal", u, one), x, new("Mul", plain, new("Div", x, rounded)))
    y = new("Where", new("Less", new("Abs", x), one), near, plain)
    return new.as_type(y, wide, new.type_of(new.x))


@expansion("Gemm")
def _gemm(new: Change) -> Results | None:
    a, b, dtype, rank = new.x, operand(new.node, 1), new.type_of(new.x), new.rank(new.x)
    factors = new.get("alpha", 1.0), new.get("beta", 1.0)
    if dtype.kind != "floating" and any(factor % 1 for factor in factors):
        return None
    if new.get("transA") and rank > 1:
        a = new("Transpose", a, perm=[*range(rank - 2), rank - 1, rank - 2])
    terms = new("MatMul", a, new("Transpose", b) if new.get("transB") else b), new.given(2)
    scaled = [
        term if factor == 1 else new("Mul", term, new.number(factor, dtype))
        for term, factor in zip(terms, factors, strict=True)
        if term is not None and (factor or term is terms[0])
    ]
    return reduce(lambda x, y: new("Add", x, y), scaled)


@expansion("CastLike")
def _cast_like(new: Change) -> Results:
    attributes = dict(new.node.attributes)
    return new("Cast", new.x, to=data_type(new.type_of(operand(new.node, 1))), **attributes)


@expansion("ConstantOfShape")
def _cast_afterwards(new: Change) -> Results | None:
    dtype = new.type_of(new.node.outputs[0])
    if (dtype.bits or 0) >= 32:
        return None
    value = ir.tensor(new.get("value").numpy().astype(np.float32))
    return new.cast(new.repeat(new.x, value=value)[0], dtype)


@expansion("BitwiseNot")
def _bitwise_not(new: Change) -> Results:
    return new("Sub", new.number(-1, new.type_of(new.x)), new.x)


@expansion("Clip", "Max", "Min", "Relu")
def _by_comparison(new: Change) -> Results | None:
    """For integers, which have no NaN."""
    op, x, dtype = new.node.op_type, new.x, new.type_of(new.x)
    if dtype.kind != "integer":
        return None
    others = [new.number(0, dtype)] if op == "Relu" else new.node.inputs[1:]
    for index, other in enumerate(others):
        is_upper = op == "Min" or (op == "Clip" and index == 1)
        if other is not None:
            x = new("Where", new("Greater" if is_upper else "Less", x, other), other, x)
    return x


@expansion("Trilu")
def _trilu(new: Change) -> Results:
    rows, columns = (new("Range", int64(0), new.size(new.x, axis), int64(1)) for axis in (-2, -1))
    diagonals = new("Sub", columns, new.with_axes("Unsqueeze", rows, [1]))
    k = new("Reshape", new.given(1) or int64(0), int64([]))
    is_cut = new("Less" if new.get("upper", 1) else "Greater", diagonals, k)
    if (dtype := new.type_of(new.x)).kind == "bool":
        return new("And", new("Not", is_cut), new.x)
    return new("Where", is_cut, new.number(0, dtype), new.x)


@expansion("Pad")
def _wrap(new: Change) -> Results | None:
    if new.get("mode") != "wrap":
        return None
    x, pads = new.x, operand(new.node, 1)
    axes, fixed = new.integers(3, "axes") or range(new.rank(x)), known(pads)
    for index, axis in enumerate(axes):
        ends = [index, index + len(axes)]
        if fixed is not None and not fixed[ends].any():
            continue
        size, (before, after) = new.size(x, axis), (new("Gather", pads, int64(e)) for e in ends)
        # A negative pad crops first, and what is left then repeats.
        first, last = (new("Min", pad, int64(0)) for pad in (before, after))
        left = new("Add", size, new("Add", first, last))
        start, stop = new("Sub", first, before), new("Add", left, new("Sub", after, last))
        places = new("Sub", new("Mod", new("Range", start, stop, int64(1)), left), first)
        x = new("Gather", x, places, axis=axis)
    return x


@expansion("GRU", "LSTM", "RNN")
def _time_first(new: Change) -> Results | None:
    if not new.get("layout"):
        return None
    # The input, and the two initial states.
    inputs = [
        new("Transpose", value, perm=[1, 0, 2]) if value and index in (0, 5, 6) else value
        for index, value in enumerate(new.node.inputs)
    ]
    return [
        new("Transpose", value, perm=[1, 0, 2] if index else [2, 0, 1, 3]) if value.name else None
        for index, value in enumerate(new.repeat(*inputs, layout=None))
    ]
