"""Kernels that take whole numbers through float64, or saturate where every framework wraps."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir import dataflow
from dltypes.ir.nodes import known
from dltypes.ir.rewriter import Rewrite, rule

_LONG = ir.DataType.INT64
_DIGIT_BITS = 22
_BASE = np.array(1 << _DIGIT_BITS)


def _may_overflow(new: Rewrite) -> bool:
    return new.dtype in (ir.DataType.INT32, _LONG) and not dataflow.is_small(new.x, new.dtype_of)


@rule("ReduceSum")
def total(new: Rewrite) -> ir.Value | None:
    """Sum digit by digit: each digit's sum is exact in float64, and Mul and Add wrap."""
    if not _may_overflow(new):
        return None
    rest = new.x if new.dtype == _LONG else new("Cast", new.x, to=_LONG)
    sums = []
    for _ in range(new.dtype.bitwidth // _DIGIT_BITS):
        higher = new("Div", rest, _BASE)
        sums.append(new.again(new("Sub", rest, new("Mul", higher, _BASE))))
        rest = higher
    result = new.again(rest)
    for lower in reversed(sums):
        result = new("Add", new("Mul", result, _BASE), lower)
    return result if new.dtype == _LONG else new("Cast", result, to=new.dtype)


@rule("ReduceProd")
def product(new: Rewrite) -> ir.Value | None:
    """Multiply one factor at a time, since Mul is exact."""
    attributes, stated = new.node.attributes, (*new.node.inputs, None)[1]
    axes = np.zeros(0, np.int64) if stated is None else known(stated)
    if not _may_overflow(new) or axes is None:
        return None
    if not axes.size and attributes.get_int("noop_with_empty_axes"):
        return None
    result = new.x if axes.size else new("Reshape", new.x, np.array([-1]))
    for axis in axes.ravel().tolist() or [0]:
        result = _product_along(new, result, axis)
    return new("Reshape", result, new("Shape", new.again(new.x)), allowzero=1)


def _product_along(new: Rewrite, x: ir.Value, axis: int) -> ir.Value:
    def step(index: ir.Value, so_far: ir.Value) -> list[ir.Value]:
        factor = new("Gather", x, new("Unsqueeze", index, np.array([0])), axis=axis)
        return [new("Mul", so_far, factor)]

    ones = new("Expand", 1, new("Shape", new("ReduceSum", x, np.array([axis]))))
    return new.loop(new("Gather", new("Shape", x), np.array(axis)), [ones], step)


@rule("Pow")
def power(new: Rewrite) -> ir.Value | None:
    """Raise integers to a power by repeated squaring."""
    exponent = new.node.inputs[1]
    assert exponent is not None
    if not new.dtype.is_integer() or not (new.dtype_of(exponent) or new.dtype).is_integer():
        return None
    values = known(exponent)
    if values is None or values.ndim or values < 1:
        return _any_power(new, new("Cast", exponent, to=new.dtype))
    result = new.x
    for bit in f"{values.item():b}"[1:]:
        result = new("Mul", result, result)
        result = new("Mul", result, new.x) if bit == "1" else result
    return new("Identity", result)


def _any_power(new: Rewrite, exponent: ir.Value) -> ir.Value:
    def step(_: ir.Value, result: ir.Value, square: ir.Value, bits: ir.Value) -> list[ir.Value]:
        factor = new("Add", new("Mul", new("Sub", square, 1), new("Mod", bits, 2)), 1)
        return [new("Mul", result, factor), new("Mul", square, square), new("Div", bits, 2)]

    ones = new("Expand", 1, new("Shape", new("Add", new.x, exponent)))
    count = np.array(new.dtype.bitwidth)
    result = new.loop(count, [ones, new.x, new("Abs", exponent)], step)
    # A negative power leaves a fraction, which is cut to 0, of all but 1 and -1.
    is_whole = new("Or", new("GreaterOrEqual", exponent, 0), new("Equal", new("Abs", new.x), 1))
    return new("Mul", result, new("Cast", is_whole, to=new.dtype))


@rule("Where")
def where(new: Rewrite) -> ir.Value | None:
    """It has no kernel for bools."""
    _, first, second = new.node.inputs
    if new.dtype != ir.DataType.BOOL:
        return None
    return new("Or", new("And", new.x, first), new("And", new("Not", new.x), second))


@rule("Relu")
def relu(new: Rewrite) -> ir.Value | None:
    """It has no kernel for int64."""
    return new("Max", new.x, 0) if new.dtype == _LONG else None
