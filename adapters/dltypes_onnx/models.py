"""The signatures of a `ModelProto`, an `onnx_ir.Model` and an `InferenceSession`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dltypes.core.signature import Signature
from dltypes.formats.onnx.reader import read_model, signature_of
from dltypes.formats.protobuf import Message
from dltypes.ir.outline import outline
from dltypes.protocols import Tracing
from dltypes_onnx.tensors import read_node_arg


def signatures(model: Any, tracing: Tracing) -> list[Signature] | None:
    if hasattr(model, "get_modelmeta"):
        inputs, outputs = model.get_inputs(), model.get_outputs()
        found = signature_of([*map(read_node_arg, inputs)], [*map(read_node_arg, outputs)])
        return [replace(found, notes=("a session does not tell a scalar from an unknown rank",))]
    data = outline(model)
    return None if data is None else [read_model(Message(data))]
