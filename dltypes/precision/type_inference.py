"""Infer the dtype of each tensor, past ONNX Runtime's own ops too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.formats.onnx.schemas import OpSignature, signature_of, variable_at
from dltypes.ir.cleanup import clear_value_info
from dltypes.ir.dtypes import dtype_of, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, op_of, values_of
from dltypes.precision.graph import CONTROL_FLOW, original_name
from dltypes.precision.weights import without_weights
from dltypes.protocols import registry


def signature_at(model: ir.Model, node: ir.Node) -> OpSignature | None:
    opset = model.opset_imports.get(node.domain, 0)
    return signature_of(node.domain, node.op_type, opset) or registry.runtime().op_signature(
        op_of(node), opset
    )


def infer_dtypes(model: ir.Model, known: Mapping[str, DType]) -> None:
    """`known`, and then what the file states, are believed only of ops that ONNX does not know."""
    custom = set[str]()
    for node in nodes_of(model.graph):
        if node.domain or not signature_of("", node.op_type, model.opset_imports[""]):
            for value in (value for value in node.outputs if value.name):
                custom.add(name := str(value.name))
                if dtype := known.get(name) or known.get(original_name(value)):
                    set_dtype(value, dtype)
    clear_value_info(model, custom)
    # ONNX's inference stops at a custom op, and goes on once it is told what that gives.
    while True:
        values = values_of(model.graph)
        inferred = onnx.shape_inference.infer_shapes(without_weights(model, typed=custom))
        for graph in graphs_in(inferred.graph):
            for info in (*graph.value_info, *graph.input, *graph.output):
                if info.name and (dtype := ONNX_CODES.get(info.type.tensor_type.elem_type)):
                    set_dtype(values[info.name], dtype)
        if custom.isdisjoint(list(_follow_signatures(model))):
            return


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for entry in (entry for node in graph.node for entry in node.attribute if entry.HasField("g")):
        yield from graphs_in(entry.g)


def _follow_signatures(model: ir.Model) -> Iterator[str]:
    """Fill in the outputs that share a type variable with an input, and yield their names."""
    for node in nodes_of(model.graph):
        missing = {i: x for i, x in enumerate(node.outputs) if x.name and x.type is None}
        if not missing or op_of(node) in CONTROL_FLOW or not (known := signature_at(model, node)):
            continue
        bound = {v: next(iter(own)) for v, own in known.admitted.items() if len(own) == 1}
        for index, x in enumerate(node.inputs):
            if (dtype := dtype_of(x)) and (variable := variable_at(known.inputs, index)):
                bound[variable] = dtype
        for index, value in missing.items():
            dtype = bound.get(variable_at(known.outputs, index) or "")
            if op_of(node) == "Cast":
                dtype = ONNX_CODES.get(attribute(node, "to"))
            if dtype and "Sequence" not in node.op_type and "Optional" not in node.op_type:
                set_dtype(value, dtype)
                yield str(value.name)
