"""Constant folding: store each weight in the layout that its op takes, and fuse Conv with Add."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import store
from dltypes.ir.nodes import operand
from dltypes.protocols import Array


def fold_constants(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yield each node whose work was folded away, with the value that is to take its place."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Add" and _fuse_bias(node):
            yield node, operand(node)
        elif (array := _rearranged(node)) is not None:
            yield node, store(operand(node), np.asarray(array, order="C"))


def _array(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _own_array(value: ir.Value | None) -> Array | None:
    """Return the array of an initializer that has one consumer."""
    return _array(value) if value is not None and len(value.uses()) == 1 else None


def _rearranged(node: ir.Node) -> Array | None:
    if node.op_type not in ("Transpose", "Reshape", "Squeeze", "Unsqueeze"):
        return None
    if (array := _own_array(node.inputs[0])) is None or array.dtype.kind != "f" or not array.size:
        return None
    if node.op_type == "Transpose":
        return array.transpose(node.attributes.get_ints("perm"))
    if len(node.inputs) == 1:
        return array.squeeze()
    if (setting := _array(node.inputs[1])) is None:
        return None
    numbers = tuple(setting.ravel().tolist())
    if node.op_type == "Reshape":
        return array.reshape(numbers)
    return array.squeeze(numbers) if node.op_type == "Squeeze" else np.expand_dims(array, numbers)


def _fuse_bias(add: ir.Node) -> bool:
    """Give the Conv before an Add that constant as its bias, if it has one for each channel."""
    x, bias = operand(add), operand(add, 1)
    conv = x.producer() if len(x.uses()) == 1 else None
    if conv is None or conv.op_type != "Conv" or len(conv.inputs) != 2:
        return False
    if (array := _own_array(bias)) is None or (kernel := _array(conv.inputs[1])) is None:
        return False
    column = (len(kernel), *[1] * (kernel.ndim - 2))
    if array.shape not in (column, (1, *column)) or conv.graph is not add.graph:
        return False
    conv.resize_inputs(3)
    conv.replace_input_with(2, store(bias, array.ravel()))
    return True
