"""Python's own numbers: its floats have 64 bits, and its `//` rounds down."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def restore_python_numbers(model: ir.Model) -> None:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    nodes = [node for graph in graphs for node in graph.all_nodes() if "node" in node.meta]
    exact = {source for node in nodes for source in _floats_behind_a_size(node.meta["node"])}
    for node in nodes:
        source = node.meta["node"]
        if source in exact:
            _compute_in_float64(node)
        elif source.target is operator.floordiv and node.op_type == "Div":
            _round_down(node)
        elif node.op_type in ("Cast", "CastLike") and _has_float64(source):
            _widen_constant(node, 0)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            is_inside = node.meta["node"] in exact or _is_size(node.meta["node"])
            producer = value.producer() if value else None
            is_double = (
                producer is not None
                and producer.op_type != "Constant"
                and producer.meta.get("node") in exact
            )
            if is_inside and not is_double and _has_float(node.meta["node"]):
                _widen_constant(node, index)
            elif is_double and not is_inside:
                _cast_input(node, index, _FLOAT)


def _round_down(node: ir.Node) -> None:
    """As in `-(-n // k)`. Div rounds toward 0, and Mod takes the divisor's sign."""
    a, b = (getattr(x, "meta", {"val": x})["val"] for x in node.meta["node"].args)
    if node.graph is None or (statically_known_true(a >= 0) and statically_known_true(b > 0)):
        return
    rest = ir.node("Mod", node.inputs)
    whole = ir.node("Sub", [node.inputs[0], rest.outputs[0]])
    node.graph.insert_before(node, [rest, whole])
    node.replace_input_with(0, whole.outputs[0])


def _is_size(source: Any) -> bool:
    return isinstance(source.meta.get("val"), torch.SymInt | torch.SymBool)


def _is_python_float(source: Any) -> bool:
    """One that is computed from sizes. A tensor's `item()` has only that tensor's bits."""
    is_item = any(isinstance(x.meta.get("val"), torch.Tensor) for x in source.all_input_nodes)
    return isinstance(source.meta.get("val"), torch.SymFloat) and not is_item


def _has_float(source: Any) -> bool:
    return any(map(_is_python_float, (source, *source.all_input_nodes)))


def _floats_behind_a_size(source: Any) -> Iterator[Any]:
    """`int(100 * 0.29)` is 28, and 29 in float32."""
    pending = [source] if _is_size(source) else []
    while pending:
        floats = list(filter(_is_python_float, pending.pop().all_input_nodes))
        pending += floats
        yield from floats


def _compute_in_float64(node: ir.Node) -> None:
    if node.op_type == "Cast" and node.attributes.get_int("to") == _FLOAT:
        node.attributes["to"] = ir.AttrInt64("to", _DOUBLE)
    for value in node.outputs:
        if value.dtype == _FLOAT and node.op_type != "Constant":
            value.type = ir.TensorType(_DOUBLE)


def _has_float64(source: Any) -> bool:
    values = pytree.tree_leaves([x.meta.get("val") for x in (source, *source.all_input_nodes)])
    return any(getattr(value, "dtype", None) == torch.float64 for value in values)


def _widen_constant(node: ir.Node, index: int) -> None:
    """A float32 constant becomes the argument that it was rounded from."""
    value, source = node.inputs[index], node.meta["node"]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.dtype != _FLOAT or tensor.size != 1 or node.graph is None:
        return
    rounded = tensor.numpy()
    numbers = (x for x in pytree.tree_leaves((source.args, source.kwargs)) if isinstance(x, float))
    with np.errstate(over="ignore"):
        number = next((x for x in numbers if np.float32(x) == rounded), rounded.item())
    constant = ir.node("Constant", [], {"value": ir.tensor(np.full(rounded.shape, number))})
    node.graph.insert_before(node, constant)
    node.replace_input_with(index, constant.outputs[0])


def _cast_input(node: ir.Node, index: int, dtype: ir.DataType) -> None:
    assert node.graph is not None
    cast = ir.node("Cast", [node.inputs[index]], {"to": dtype})
    node.graph.insert_before(node, cast)
    node.replace_input_with(index, cast.outputs[0])
