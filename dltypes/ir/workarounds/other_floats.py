"""Ops that are right in float32, and that ONNX Runtime computes another way in other floats."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.rewriter import Rewrite, rule

_AXIS_AS_INPUT = 20


@rule("Softplus")
def softplus(new: Rewrite) -> ir.Value | None:
    """It falls back on `log(exp(x) + 1)`, which overflows, and is 0 in the lower tail."""
    if new.dtype == ir.DataType.FLOAT16:
        wide = new("Softplus", new("Cast", new.x, to=ir.DataType.FLOAT))
        return new("Cast", wide, to=new.dtype)
    if new.dtype != ir.DataType.DOUBLE:
        return None
    small = new("Exp", new("Neg", new("Abs", new.x)))
    rounded = new("Add", small, 1)
    # The ratio undoes the rounding of that sum.
    kept = new("Sub", rounded, 1)
    logarithm = new("Mul", new("Log", rounded), new("Div", small, kept))
    return new("Add", new("Max", new.x, 0), new("Where", new("Equal", kept, 0), small, logarithm))


@rule("Sign")
def sign(new: Rewrite) -> ir.Value | None:
    """In float16, it takes a NaN for 0."""
    if new.dtype != ir.DataType.FLOAT16:
        return None
    return new("Where", new("IsNaN", new.x), new.x, new.again(new.x))


@rule("DFT")
def inverse_transform(new: Rewrite) -> ir.Value | None:
    """It rounds `1 / n` to float32. The transform of an impulse shows the factor that it took."""
    attributes, stated = new.node.attributes, (*new.node.inputs, None, None)[2]
    if new.dtype != ir.DataType.DOUBLE or not attributes.get_int("inverse"):
        return None
    result = new.again(new.x)
    opsets = new.graph.opset_imports
    axis = attributes.get_int("axis", 1 if opsets.get("", _AXIS_AS_INPUT) < _AXIS_AS_INPUT else -2)
    count = new("Gather", new("Shape", result), np.array(axis) if stated is None else stated)
    factors = new("DFT", np.array([[[1.0, 0.0]]]), count, inverse=1)
    factor = new("ReduceMax", factors, keepdims=0)
    # In two steps, since the runtime drops a division by what is 1 in float32.
    return new("Div", new("Div", result, factor), new("Cast", count, to=new.dtype))
