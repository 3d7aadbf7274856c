"""Nodes that need no workaround, since the graph has already taken out what would trip them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.rewriter import RULES, Rewrite, known


def max_pool(new: Rewrite) -> ir.Value | None:
    """Of `Where(x > floor, x, floor)` with a finite floor, which holds neither NaN nor -inf."""
    choice = new.x.producer()
    if choice is None or choice.op_type != "Where" or len(new.node.outputs) > 1:
        return None
    condition, x, floor = choice.inputs
    test, values = condition.producer() if condition else None, known(floor)
    if test is None or test.op_type != "Greater" or test.inputs[0] is not x or values is None:
        return None
    return new.again(new.x) if np.isfinite(values).all() else None


RULES.setdefault("MaxPool", []).insert(0, max_pool)
