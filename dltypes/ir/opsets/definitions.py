"""Replace a node with what ONNX itself makes of it: its function, or its form at a later opset."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from dltypes.ir.nodes import nodes_of, subgraphs_of
from dltypes.ir.opsets.change import Change, Results, Unconvertible
from dltypes.ir.opsets.schemas import have_same_form, schema_at

_DOMAIN = "dltypes.definition"


def by_definition(new: Change) -> Results | None:
    """The body of the function that defines the op, if that holds at `new.opset`."""
    if (function := _function(new)) is None:
        return None
    opsets = {entry.domain: entry.version for entry in function.opset_import}
    call, schema = _alone(new), schema_at(new.node.op_type, new.opset)
    node = call.graph.node[0]
    node.domain = function.domain = _DOMAIN
    node.op_type = function.name
    # The body need not compute an optional output that the node does not have.
    for listed in (function.output, node.output):
        listed[:] = [name for name, own in zip(listed, new.node.outputs, strict=False) if own.name]
    stated = set(new.node.attributes)
    defaults = (own.default_value for name, own in schema.attributes.items() if name not in stated)
    node.attribute.extend(default for default in defaults if default.name)
    call.functions.append(function)
    call.opset_import[0].version = written = opsets.pop("", new.opset)
    call.opset_import.add(domain=_DOMAIN, version=1)
    InlinePass()(model := ir.from_proto(call))
    # What a cast has gained is only about new dtypes.
    ops = {each.op_type for each in nodes_of(model.graph)} - {"Cast", "CastLike"}
    if opsets or not all(have_same_form(op, written, new.opset) for op in ops):
        return None
    return _adopted(new, model.graph)


def upgraded(new: Change, opset: int) -> Results:
    """The node at a later opset, by ONNX's version converter."""
    try:
        model = onnx.version_converter.convert_version(_alone(new), opset)
    except Exception as error:  # Its errors have no common class.
        raise Unconvertible("this form") from error
    # It may return what it was given.
    if model.opset_import[0].version != opset:
        raise Unconvertible("this form")
    return _adopted(new, ir.from_proto(model).graph)


def _function(new: Change) -> onnx.FunctionProto | None:
    schema = schema_at(new.node.op_type, new.opset)
    if schema is None or subgraphs_of(new.node):
        return None
    if fixed := [each for each in schema.function_opset_versions if each <= new.opset]:
        return _parsed(schema.get_function_with_opset_version(max(fixed)))
    built = [each for each in schema.context_dependent_function_opset_versions if each <= new.opset]
    node = _alone(new).graph.node[0].SerializeToString()
    types = [_type(new, value).SerializeToString() for value in new.node.inputs]
    build = schema.get_context_dependent_function_with_opset_version
    try:
        body = build(max(built), node, types) if built else None
    except Exception:  # Its errors have no common class.
        return None
    return _parsed(body) if body else None


def _parsed(body: bytes) -> onnx.FunctionProto:
    (function := onnx.FunctionProto()).ParseFromString(body)
    return function


def _type(new: Change, value: ir.Value | None) -> onnx.TypeProto:
    found = None if value is None else new.facts(value)
    if found is None or found.dtype is None or found.is_sequence:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(found.dtype.to("onnx"), found.dims)


def _alone(new: Change) -> onnx.ModelProto:
    """A model of just the node, with one input for each that it has."""
    node = ir.serde.serialize_node(new.node)
    inputs = []
    for index, value in enumerate(new.node.inputs):
        if value is not None:
            node.input[index] = f"dltypes.input{index}"
            inputs.append(onnx.helper.make_value_info(node.input[index], _type(new, value)))
    named = (value for value in new.node.outputs if value.name)
    outputs = [onnx.helper.make_value_info(str(value.name), _type(new, value)) for value in named]
    graph = onnx.helper.make_graph([node], "alone", inputs, outputs)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", new.opset)])


def _adopted(new: Change, graph: ir.Graph) -> Sequence[ir.Value | None]:
    for value in list(graph.initializers.values()):
        value.replace_all_uses_with(new("Constant", value=value.const_value))
        if value.is_graph_input():
            graph.inputs.remove(value)
    for node in nodes_of(graph):
        own = [value for inner in subgraphs_of(node) for value in inner.inputs]
        for value in (value for value in (*own, *node.outputs) if value.name):
            value.name = new.value(node.op_type.lower()).name
            value.shape = None  # ONNX's inference names dims as it likes.
        node.name = next(filter(None, (value.name for value in node.outputs)), None)
        node.metadata_props.update(new.node.metadata_props)
    results = iter(new.inline(graph, [value for value in new.node.inputs if value is not None]))
    return [next(results) if value.name else None for value in new.node.outputs]
