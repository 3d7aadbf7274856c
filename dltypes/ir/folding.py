"""Store each weight in the layout that its op takes, and give a convolution its bias."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
import onnx_ir as ir

from dltypes.protocols import Array

Site = TypeVar("Site")


def fuse(model: ir.Model, sites: dict[ir.Value, Site]) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Add":
            result = _with_bias(node)
        elif (array := _rearranged(node)) is not None:
            result = _stored(node.inputs[0], array)
        else:
            continue
        if result is not None and node.graph is not None:
            sites.pop(result, None)
            if node.outputs[0] in sites:
                sites[result] = sites.pop(node.outputs[0])
            node.outputs[0].replace_all_uses_with(result)
            node.graph.remove(node, safe=True)


def _array(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _own_array(value: ir.Value | None) -> Array | None:
    """Of a weight that nothing else reads."""
    return _array(value) if value is not None and len(value.uses()) == 1 else None


def _stored(value: ir.Value | None, array: Array) -> ir.Value:
    assert value is not None
    value.const_value = ir.Tensor(np.asarray(array, order="C"), name=value.name)
    value.shape = ir.Shape(array.shape)
    return value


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


def _with_bias(add: ir.Node) -> ir.Value | None:
    """The result of the convolution before it, once that adds the bias itself."""
    x, bias = add.inputs
    conv = None if x is None or len(x.uses()) != 1 else x.producer()
    if conv is None or conv.op_type != "Conv" or len(conv.inputs) != 2:
        return None
    if (array := _own_array(bias)) is None or (kernel := _array(conv.inputs[1])) is None:
        return None
    column = (len(kernel), *[1] * (kernel.ndim - 2))
    if array.shape not in (column, (1, *column)) or conv.graph is not add.graph:
        return None
    conv.resize_inputs(3)
    conv.replace_input_with(2, _stored(bias, array.ravel()))
    return x
