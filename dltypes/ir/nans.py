"""Rules that give NaN the part that it has in NumPy and torch, where ONNX leaves that open."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.rewriter import Rewrite, Rule


def _place_of_extreme(new: Rewrite) -> ir.Value | None:
    """The first NaN is both the largest and the smallest."""
    if not (new.dtype_of(new.x) or ir.DataType.FLOAT).is_floating_point():
        return None
    attributes = new.node.attributes
    nans = new("Cast", new("IsNaN", new.x), to=ir.DataType.INT32)
    axis, keepdims = attributes.get_int("axis", 0), attributes.get_int("keepdims", 1)
    has_nan = new("ReduceMax", nans, np.array([axis]), keepdims=keepdims)
    has_nan = new("Cast", has_nan, to=ir.DataType.BOOL)
    return new("Where", has_nan, new.again(nans, "ArgMax"), new.again(new.x))


def _mean(new: Rewrite) -> ir.Value | None:
    """That of nothing is NaN."""
    if not new.dtype.is_floating_point():
        return None
    has_values = new("Cast", new("Greater", new("Size", new.x), np.array(0)), to=new.dtype)
    return new("Div", new.again(new.x), has_values)


NAN_RULES: dict[str, list[Rule]] = {
    "ArgMax": [_place_of_extreme],
    "ArgMin": [_place_of_extreme],
    "ReduceMean": [_mean],
}
