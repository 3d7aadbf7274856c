"""Ops that are right in float32, and that ONNX Runtime computes another way in other floats."""

from __future__ import annotations

import onnx_ir as ir

from dltypes_onnx.workarounds.rewrite import Rewrite, rule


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
