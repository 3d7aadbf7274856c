"""An op with no rule: its definition as a function, or else ONNX's own inference."""

from __future__ import annotations

from typing import Any

from dltypes.formats.onnx.graph import read_function
from dltypes.formats.onnx.reader import read_value
from dltypes.formats.protobuf import Message, encoded
from dltypes.inference.node import Node
from dltypes.inference.values import Unknown, Value
from dltypes.symbolic.dim import Dim

_NO_RULE = "dltypes has no rule for it"


def infer(node: Node) -> list[Value]:
    if node.stored.domain and not node.stored.domain.startswith("ai.onnx"):
        raise Unknown(_NO_RULE)
    try:
        import onnx
    except ImportError:
        raise Unknown(f"{_NO_RULE}, and the onnx package is not installed") from None
    try:
        schema = onnx.defs.get_schema(node.op, node.opset, node.stored.domain)
    except onnx.defs.SchemaError:
        raise Unknown(_NO_RULE) from None
    if node.attributes is not node.stored.attributes:  # The file has only references to them.
        raise Unknown(_NO_RULE)
    if body := _function_body(node, schema):
        function = read_function(Message(body))
        defaults = (a.default_value.SerializeToString() for a in schema.attributes.values())
        listed = Message(b"".join(encoded(11, default) for default in defaults if default))
        function.defaults |= read_function(listed).defaults
        return node.walk.call(node, function, blame_caller=True)
    node.unchecked(f"{_NO_RULE}, so only ONNX's own inference was used")
    return _by_onnx(node, schema)


def _type_of(value: Value | None) -> Any:
    import onnx

    if value is None or value.dtype is None or value.length is not None:
        return onnx.TypeProto()
    dims = None if value.dims is None else [d if isinstance(d, int) else str(d) for d in value.dims]
    return onnx.helper.make_tensor_type_proto(value.dtype.to("onnx"), dims)


def _function_body(node: Node, schema: Any) -> bytes | None:
    fixed = [opset for opset in schema.function_opset_versions if opset <= node.opset]
    if fixed:
        return bytes(schema.get_function_with_opset_version(max(fixed)))
    built = [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]
    if not built:
        return None
    types = [_type_of(value).SerializeToString() for value in node.inputs]
    build = schema.get_context_dependent_function_with_opset_version
    try:
        return bytes(build(max(built), node.stored.message.serialized(), types))
    except Exception:  # Its errors have no common class.
        return None


def _by_onnx(node: Node, schema: Any) -> list[Value]:
    import onnx

    proto = onnx.NodeProto.FromString(node.stored.message.serialized())
    inputs = {n: v for n, v in zip(node.stored.inputs, node.inputs, strict=False) if v}
    data = {
        name: onnx.helper.make_tensor(name, value.dtype.to("onnx"), value.shape, value.items)  # type: ignore[arg-type]
        for name, value in inputs.items()
        if value.dtype and value.items and all(type(item) in (int, float) for item in value.items)
    }
    opsets = [onnx.helper.make_opsetid(*entry) for entry in node.scope.opsets.items()]
    types = {name: _type_of(value) for name, value in inputs.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    except Exception:
        return []
    symbolic = {str(dim): dim for value in inputs.values() for dim in value.dims or ()}

    def dim(stored: int | str | None) -> Dim:
        if isinstance(stored, int):
            return stored
        return symbolic[stored] if stored in symbolic else node.unknown_size()

    results = []
    for name in node.stored.outputs:
        kind = found.get(name, onnx.TypeProto()).SerializeToString()
        declared = read_value(Message(encoded(2, kind)))
        is_known = declared.dims is not None and not declared.sequence
        dims = tuple(map(dim, declared.dims or ())) if is_known else None
        results.append(Value(declared.dtype, dims))
    return results
