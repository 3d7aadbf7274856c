"""Remove what stitching left in a model, and give everything one name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common


def tidy(model: ir.Model, initializers: Sequence[ir.Value]) -> None:
    taken = {str(value.name) for value in model.graph.inputs}

    def register(value: ir.Value) -> None:
        value.name = _unused(str(value.name), taken)
        model.graph.register_initializer(value)

    for value in initializers:
        register(value)
    common.RemoveUnusedNodesPass()(model)
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        graph, result = node.graph, node.outputs[0]
        source = node.inputs[0] if node.inputs else None
        if graph is None or source is None or result.is_graph_output():
            continue
        if node.op_type == "Identity":
            result.replace_all_uses_with(source)
            graph.remove(node, safe=True)
        elif node.op_type == "Transpose" and source.const_value and len(source.uses()) == 1:
            # A kernel is then stored in the layout that its op takes.
            array = source.const_value.numpy().transpose(node.attributes.get_ints("perm"))
            source.const_value = ir.Tensor(np.asarray(array, order="C"), name=source.name)
            source.shape = ir.Shape(array.shape)
            result.replace_all_uses_with(source)
            graph.remove(node, safe=True)
    names: set[str] = set()
    for graph in model.graphs():
        own = () if graph is model.graph else (*graph.inputs, *graph.initializers.values())
        for value in (*own, *(value for node in graph for value in node.outputs)):
            value.name = _unused(value.name or "value", taken)
            # tf2onnx's shapes are at times wrong, and its names for dims mean nothing.
            if value.producer() and not value.is_graph_output():
                value.shape = value.type = None
        for node in graph:
            node.name = _unused(node.name or node.op_type, names)


def _unused(name: str, taken: set[str]) -> str:
    if name in taken:
        name = next(n for i in range(len(taken), 1 << 62) if (n := f"{name}_{i}") not in taken)
    taken.add(name)
    return name
