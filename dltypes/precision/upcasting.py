"""Make a model compute in float32 where it used another float dtype."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import HALVES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.errors import RunError
from dltypes.ir.builder import bypass, store
from dltypes.ir.dtypes import FLOAT32, dtype_of, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, op_of, operand, values_of
from dltypes.precision.graph import clone
from dltypes.precision.weights import array_of
from dltypes.protocols import Array

_DTYPE_ATTRIBUTES = frozenset(
    "to dtype output_dtype output_datatype stash_type precision softmax_precision".split()
)


def rounded(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(dtype.to("numpy"), copy=False)


def in_float32(model: ir.Model, dtypes: Collection[DType] = HALVES) -> ir.Model:
    """Return a clone in which float32 takes the place of `dtypes`."""
    upcast(model := clone(model), dtypes)
    return model


def upcast(model: ir.Model, dtypes: Collection[DType] = HALVES) -> None:
    codes = [dtype.to("onnx") for dtype in dtypes]
    for node in nodes_of(model.graph):
        for value in (*node.inputs, *node.outputs) if op_of(node) == "BitCast" else ():
            if (own := dtype_of(value)) in dtypes:
                message = f"`{node.name}` needs the bits of a {own}, so no other dtype can stand in"
                raise RunError(message, "move that BitCast out of the model")
        for key, entry in list(node.attributes.data.items()):
            if key in _DTYPE_ATTRIBUTES and entry.value in codes:
                node.attributes[key] = ir.AttrInt64(key, ir.DataType.FLOAT)
            elif entry.type == ir.AttributeType.TENSOR and entry.value.dtype in codes:
                tensor = ir.Tensor(rounded(entry.value.numpy(), FLOAT32))
                node.attributes[key] = ir.AttrTensor(key, tensor)
    for value in values_of(model.graph).values():
        if value.dtype in codes:
            set_dtype(value, FLOAT32)
            if (array := array_of(value)) is not None:
                store(value, rounded(array, FLOAT32))


def without_no_ops(model: ir.Model) -> ir.Model:
    """Return a clone without the Casts and Identity nodes that change nothing."""
    model, is_changed = clone(model), False
    for node in list(nodes_of(model.graph)):
        is_idle_cast = op_of(node) == "Cast" and (
            ONNX_CODES.get(attribute(node, "to"), False) is dtype_of(node.inputs[0])
        )
        if (is_idle_cast or op_of(node) == "Identity") and not node.outputs[0].is_graph_output():
            bypass(node, operand(node))
            is_changed = True
    return clone(model) if is_changed else model  # A clone lists consumers in graph order again.
