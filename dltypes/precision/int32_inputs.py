"""Make a model take int32 where it took int64."""

from __future__ import annotations

import onnx_ir as ir

from dltypes.core.dtype import DTYPES
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import dtype_of, set_dtype
from dltypes.ir.nodes import op_of
from dltypes.precision.graph import SHAPE_OPS, clone


def with_int32_inputs(model: ir.Model) -> ir.Model:
    """Each input is cast to int64 again inside, except for the nodes that take it as it is."""
    model = clone(model)
    new = Builder(model.graph)
    for x in (x for x in model.graph.inputs if dtype_of(x) is DTYPES["int64"]):
        set_dtype(x, DTYPES["int32"])
        if uses := [use for use in x.uses() if not _takes_int32(use.node, x)]:
            wide = new.cast(x, DTYPES["int64"])
            for node, index in uses:
                node.replace_input_with(index, wide)
    new.insert_first(model.graph)
    return model


def _takes_int32(node: ir.Node, x: ir.Value) -> bool:
    is_index = op_of(node) in ("Gather", "GatherElements") and node.inputs[0] is not x
    return is_index or op_of(node) in (*SHAPE_OPS, "Cast")
