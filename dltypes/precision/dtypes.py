"""The dtype of each tensor, and those that each op takes, ONNX Runtime's own ops included."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx
from onnx import helper

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.formats.onnx.schemas import OpSignature, signature_of, variable_at
from dltypes.precision.net import (
    CONTROL,
    Net,
    Node,
    attribute,
    graphs_of,
    op_of,
    shown,
    stated_dtype,
)
from dltypes.protocols import registry


def signature_at(net: Net, node: Node) -> OpSignature | None:
    opset = net.opsets.get(node.domain, 0)
    return signature_of(node.domain, node.op_type, opset) or registry.runtime().op_signature(
        op_of(node), opset
    )


def find_dtypes(net: Net, known: Mapping[str, DType]) -> None:
    """What the file states is believed only of ops that ONNX does not know."""
    opsets, foreign = net.opsets, set[str]()
    for graph in graphs_of(net.graph):
        stated = {value.name: stated_dtype(value) for value in graph.value_info}
        del graph.value_info[:]
        for node in graph.node:
            if node.domain or not signature_of("", node.op_type, opsets[""]):
                foreign.update(filter(None, node.output))
        net.dtypes |= {
            name: dtype
            for name in foreign.intersection(n for node in graph.node for n in node.output)
            if (dtype := known.get(name) or known.get(shown(name)) or stated.get(name))
        }
    _infer(net, foreign)
    # ONNX's inference stops at a foreign op, and goes on once it is told what that gives.
    while not foreign.isdisjoint(list(_follow_signatures(net))):
        _infer(net, foreign)


def _infer(net: Net, foreign: set[str]) -> None:
    model = net.outline()
    for graph in graphs_of(model.graph):
        graph.value_info.extend(
            helper.make_tensor_value_info(name, net.dtypes[name].to("onnx"), None)
            for node in graph.node
            for name in node.output
            if name in foreign and name in net.dtypes
        )
    for graph in graphs_of(onnx.shape_inference.infer_shapes(model).graph):
        for value in (*graph.value_info, *graph.input, *graph.output):
            if dtype := ONNX_CODES.get(value.type.tensor_type.elem_type):
                net.dtypes[value.name] = dtype
        net.dtypes |= {tensor.name: ONNX_CODES[tensor.data_type] for tensor in graph.initializer}


def _follow_signatures(net: Net) -> Iterator[str]:
    """Fills in the outputs that share a type variable with an input, and yields their names."""
    for node in net.nodes():
        missing = {i: name for i, name in enumerate(node.output) if name and name not in net.dtypes}
        if not missing or op_of(node) in CONTROL or not (signature := signature_at(net, node)):
            continue
        bound = {v: next(iter(own)) for v, own in signature.admitted.items() if len(own) == 1}
        for index, name in enumerate(node.input):
            if name in net.dtypes and (variable := variable_at(signature.inputs, index)):
                bound[variable] = net.dtypes[name]
        for index, name in missing.items():
            dtype = bound.get(variable_at(signature.outputs, index) or "")
            if op_of(node) == "Cast":
                dtype = ONNX_CODES.get(attribute(node, "to"))
            if dtype and "Sequence" not in node.op_type and "Optional" not in node.op_type:
                net.dtypes[name] = dtype
                yield name
