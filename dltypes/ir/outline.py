"""A live model as the bytes of a file, without those of its large weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.formats.onnx.graph import MAX_READ_WEIGHT

if TYPE_CHECKING:
    import onnx_ir as ir


def outline(model: Any) -> bytes | None:
    """Of a `ModelProto` or an `onnx_ir.Model`. None for anything else, such as a session."""
    if type(model).__name__ == "Model":
        import onnx_ir

        model = onnx_ir.to_proto(model)
    if type(model).__name__ != "ModelProto":
        return None
    copy = _without(model, "graph")
    if model.HasField("graph"):
        copy.graph.CopyFrom(_without(model.graph, "initializer"))
    for tensor in model.graph.initializer:
        dtype = ONNX_CODES.get(tensor.data_type)
        if dtype and dtype.bits and dtype.nbytes(tensor.dims) > MAX_READ_WEIGHT:
            tensor = type(tensor)(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        copy.graph.initializer.append(tensor)
    return bytes(copy.SerializeToString())


def _without(message: Any, name: str) -> Any:
    fields = {field.name: value for field, value in message.ListFields() if field.name != name}
    return type(message)(**fields)


def outline_in_place(model: ir.Model) -> bytes:
    """The same with no copy of the weights. The model changes meanwhile, so it must be ours."""
    import onnx
    import onnx_ir as ir

    held = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.nbytes > MAX_READ_WEIGHT
    }
    try:
        for value, tensor in held.items():
            dims = tensor.shape.numpy()
            empty = onnx.TensorProto(name=value.name, dims=dims, data_type=tensor.dtype)
            value.const_value = ir.serde.TensorProtoTensor(empty)
        return bytes(ir.to_proto(model).SerializeToString())
    finally:
        for value, tensor in held.items():
            value.const_value = tensor
