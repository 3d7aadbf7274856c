"""The other ops that ONNX defines an op by, where ONNX Runtime would put them in its place."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import onnx

from dltypes.formats.onnx.schemas import opsets_of
from dltypes.formats.protobuf import Message
from dltypes.inference import fallback
from dltypes.inference.node import Node
from dltypes.inference.uses import Survey, Use
from dltypes.inference.values import Unknown


def unfolded(survey: Survey, use: Use) -> list[Use] | None:
    """None if there is no definition that holds at the node's opset."""
    if use.node is None or not _is_defined(use, use.opset):
        return None
    if use.body is None:
        with survey.inside(use), survey.supposing(quiet=True), suppress(Unknown):
            fallback.infer(_without_references(use.node))
    return None if use.body is None else list(use.body.values())


def last_defined(use: Use) -> int | None:
    """Where the op's definition has lapsed, the last opset at which it holds."""
    earlier = (opset for opset in range(use.opset - 1, 0, -1) if _is_defined(use, opset))
    return None if _is_defined(use, use.opset) else next(earlier, None)


def _is_defined(use: Use, opset: int) -> bool:
    try:
        schema = onnx.defs.get_schema(use.op, opset, use.stored.domain)
    except onnx.defs.SchemaError:
        return False
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return True
    written = max((v for v in schema.function_opset_versions if v <= opset), default=None)  # type: ignore[attr-defined]
    if written is None:
        return False
    body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(written))  # type: ignore[attr-defined]
    # A definition lapses when one of the ops in it gets a new version.
    versions = (v for node in body.node for v in opsets_of(node.domain, node.op_type))
    return not any(written < version <= opset for version in versions)


def _without_references(node: Node) -> Node:
    """In a function's body, with the caller's attributes written out."""
    proto = onnx.NodeProto.FromString(node.stored.message.serialized())
    for attribute in [a for a in proto.attribute if a.ref_attr_name]:
        proto.attribute.remove(attribute)
        if isinstance(value := node.get(attribute.name), int | float | str):
            proto.attribute.append(onnx.helper.make_attribute(attribute.name, value))
    message = Message(proto.SerializeToString())
    stored = replace(node.stored, attributes=dict(node.attributes), message=message)
    return Node(node.walk, node.scope, stored, stored.attributes, node.inputs)
