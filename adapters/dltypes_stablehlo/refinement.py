"""Choose between a cheap and an exact form of an op, by what reads its result."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dltypes.ir import dataflow
from dltypes.ir.nodes import known
from dltypes.ir.rewriter import Rewrite
from dltypes_stablehlo.walk import Walk


def refine(model: ir.Model, walk: Walk) -> None:
    """Choose a form for each GELU, Max and Min, and remove the nodes that nothing reads."""
    RemoveUnusedNodesPass()(model)

    def rewrite(value: ir.Value, dtype: np.dtype[np.generic]) -> Rewrite:
        node = value.producer()
        assert node is not None
        return Rewrite(node, lambda _: ir.DataType.from_numpy(dtype), walk.builder.taken)

    # Gelu goes through erf, and so is 0 in the lower tail, where JAX's erfc is not.
    for value, x in walk.gelus.items():
        if value.uses() and dataflow.is_only_summed(value):
            new = rewrite(value, x.dtype)
            new.commit(new("Gelu", x.value))
    signed: set[ir.Value] = set()
    for value in reversed(walk.extremes):
        if _reaches(value, signed) or dataflow.sign_of_zero_shows(value):
            signed.add(value)
    for value in filter(signed.__contains__, walk.extremes):
        if result := _order_zeros(new := rewrite(value, walk.extremes[value])):
            new.commit(result)
    RemoveUnusedNodesPass()(model)


def _reaches(value: ir.Value, ends: set[ir.Value]) -> bool:
    """Tell whether it is read by one of `ends`, directly or through the casts of bfloat16."""
    results = ((node.op_type, node.outputs[0]) for node in value.consumers())
    return any(y in ends or (op == "Cast" and _reaches(y, ends)) for op, y in results)


def _order_zeros(new: Rewrite) -> ir.Value | None:
    """To XLA, -0 is less than 0. Max and Min may give either."""
    a, b = new.node.inputs
    if any(values is not None and values.all() for values in (known(a), known(b))):
        return None
    # A sum of zeros is -0 only if both are.
    total = new("Add", a, b)
    if new.node.op_type == "Min":
        total = new("Neg", new("Sub", new("Neg", a), b))
    # ONNX Runtime's Where keeps a -0 only in its second choice.
    are_zeros = new("And", new("Equal", a, 0), new("Equal", b, 0))
    of_zeros = new("Where", new("Xor", are_zeros, np.array(True)), 1, total)
    return new("Mul", of_zeros, new("Where", are_zeros, 1, new.again(new.x)))
