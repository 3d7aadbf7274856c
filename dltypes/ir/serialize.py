"""Save a graph, with its limits, in little more memory than its weights take."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from dltypes.errors import RunError
from dltypes.formats.onnx.fields import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA
from dltypes.formats.onnx.reader import LIMITS_KEY
from dltypes.formats.protobuf import heading
from dltypes.ir.anonymize import scrub
from dltypes.ir.redeclare import messages_in

# A protobuf cannot pass 2 GiB, and the graph needs room too.
MAX_EMBEDDED_BYTES = 1900 << 20
_MIN_STREAMED_BYTES = 1 << 16


def save(
    model: ir.Model, path: Path, limits: Sequence[str], weights_name: str, apart: bool = False
) -> None:
    model.metadata_props.pop(LIMITS_KEY, None)
    if limits:
        model.metadata_props[LIMITS_KEY] = json.dumps(list(limits))
    save_as_it_is(model, path, weights_name, apart)


def save_as_it_is(model: ir.Model, path: Path, weights_name: str, apart: bool = False) -> None:
    weights = (value.const_value for g in model.graphs() for value in g.initializers.values())
    large = sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_EMBEDDED_BYTES
    if large or apart:
        ir.save(model, path, format="protobuf", external_data=weights_name)
        scrub(proto := onnx.load(path, format="protobuf", load_external_data=False))
        path.write_bytes(proto.SerializeToString())
    else:
        _stream(model, path)


def _stream(model: ir.Model, path: Path) -> None:
    """One large weight at a time: protobuf would make three copies of them all."""
    stored = model.graph.initializers
    large = {
        name: (value, tensor)
        for name, value in stored.items()
        if (tensor := value.const_value) is not None
        and tensor.nbytes >= _MIN_STREAMED_BYTES
        and tensor.dtype != ir.DataType.STRING
    }
    try:
        for name in large:
            del stored[name]
        proto = ir.to_proto(model)
    finally:
        stored.update({name: value for name, (value, _) in large.items()})
    scrub(proto)
    graph, parts = proto.graph.SerializeToString(), []
    proto.ClearField("graph")
    for name, (_, tensor) in large.items():
        about = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        head = about.SerializeToString() + heading(TENSOR_RAW_DATA, tensor.nbytes)
        parts.append((heading(GRAPH_INITIALIZER, len(head) + tensor.nbytes) + head, tensor))
    size = len(graph) + sum(len(head) + tensor.nbytes for head, tensor in parts)
    with path.open("wb") as file:
        file.write(proto.SerializeToString() + heading(MODEL_GRAPH, size) + graph)
        for head, tensor in parts:
            file.write(head)
            file.write(tensor.tobytes())


def load_editable(path: Path) -> tuple[ir.Model, bool]:
    """The model, and whether it has external weights. Those are not read."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if any(graph.sparse_initializer for graph in messages_in(proto, onnx.GraphProto)):
        raise RunError("it has sparse weights, which cannot be rewritten", "store them dense")
    if any(kind.HasField("map_type") for kind in messages_in(proto, onnx.TypeProto)):
        raise RunError("it has a map, which cannot be rewritten", "export it without ZipMap")
    is_apart = any(t.data_location == t.EXTERNAL for t in messages_in(proto, onnx.TensorProto))
    # onnx_ir writes only initializers to an external file.
    for attribute in messages_in(proto, onnx.AttributeProto) if is_apart else ():
        if attribute.t.data_location == attribute.t.EXTERNAL:
            onnx.external_data_helper.load_external_data_for_tensor(attribute.t, str(path.parent))
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model, is_apart


def load(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf")
