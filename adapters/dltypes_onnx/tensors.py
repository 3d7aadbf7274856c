"""Specs of ONNX's values. Either of onnx and onnxruntime may be installed without the other."""

from __future__ import annotations

import re
from typing import Any

from dltypes.core.dtype_names import ONNX_CODES, from_code, parse_dtype
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.onnx.reader import Declared, read_value, signature_of
from dltypes.formats.protobuf import Message


def spec_of(value: Any) -> TensorSpec | None:
    match type(value).__name__:
        case "TensorProto":
            return tensor_spec(from_code(value.data_type, ONNX_CODES, "ONNX"), value.dims)
        case "OrtValue" if value.is_tensor():
            return tensor_spec(from_code(value.element_type(), ONNX_CODES, "ONNX"), value.shape())
        case "ValueInfoProto":
            declared = read_value(Message(value.SerializeToString()))
        case "NodeArg":
            declared = read_node_arg(value)
        case "Value":
            import onnx_ir

            return spec_of(onnx_ir.serde.serialize_value(value))
        case _:
            return None
    return signature_of([declared], alone=True).inputs[declared.name]


def read_node_arg(argument: Any) -> Declared:
    """ONNX Runtime shows an empty shape for a scalar, an unknown rank and a sequence alike."""
    found = re.fullmatch(r"(optional\()?(seq\()?(tensor\(\w+\))\)*", argument.type)
    if found is None:
        return Declared(argument.name)
    dims = argument.shape or None
    return Declared(argument.name, parse_dtype(found[3]), dims, bool(found[1]), bool(found[2]))


def devices() -> list[str]:
    import onnxruntime

    return list(onnxruntime.get_available_providers())
