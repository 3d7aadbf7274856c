"""Ops that a model or the standard defines as a graph of other ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from dltypes.lowering import sizes
from dltypes.lowering.graph import Graph, Node, domain_name, needed
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.tensor import Tensor


def schema_of(node: Node) -> Any:
    try:
        return onnx.defs.get_schema(node.op, node.opset, node.domain)
    except onnx.defs.SchemaError:
        return None


def local_body(node: Node) -> Graph | None:
    function = node.context.functions.get((node.domain, node.op, node.overload))
    if function is not None and None not in node.expansions:
        node.expansions[None] = _bound(
            node, function, {a.name: a for a in function.attribute_proto}
        )
    return node.expansions.get(None)


def has_standard_body(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_body(node: Node, values: Sequence[Any]) -> Graph:
    types = tuple(_type_of(value).SerializeToString() for value in values)
    if types not in node.expansions:
        schema = schema_of(node)
        if schema.has_function:
            version = _nearest(schema.function_opset_versions, node.opset)
            body = schema.get_function_with_opset_version(version)
        else:
            version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
            call = helper.make_node(node.op, node.inputs, node.outputs, domain=node.domain)
            for name, attribute in node.stored.items():
                call.attribute.append(attribute)
                call.attribute[-1].name = name
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), list(types)
            )
        if not body:
            raise Unsupported("ONNX has no definition of it for these inputs and attributes")
        defaults = {
            name: a.default_value for name, a in schema.attributes.items() if a.default_value.type
        }
        node.expansions[types] = _bound(node, onnx.FunctionProto.FromString(body), defaults)
    return node.expansions[types]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        dims = [size if sizes.is_fixed(size) else None for size in value.shape]
        return helper.make_tensor_type_proto(value.dtype.to("onnx"), dims)
    if value:
        member = helper.make_tensor_type_proto(value[0].dtype.to("onnx"), None)
        return helper.make_sequence_type_proto(member)
    return onnx.TypeProto()


def _bound(node: Node, function: onnx.FunctionProto, defaults: dict[str, Any]) -> Graph:
    opsets = {domain_name(entry.domain): entry.version for entry in function.opset_import}
    context = replace(
        node.context, opsets={**node.context.opsets, **opsets}, arguments=defaults | node.stored
    )
    outputs = [name if node.wants(place) else "" for place, name in enumerate(function.output)]
    return Graph(
        list(function.input), outputs, needed(function.node, [*filter(None, outputs)], context), {}
    )
