"""An ONNX model's own bytes, with its large weights left out."""

from __future__ import annotations

from pathlib import Path

from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx.graph import MAX_READ_WEIGHT
from dltypes.formats.onnx.tensor import dims_of, dtype_of, external_bytes, is_external, size_of
from dltypes.formats.protobuf import Message, encoded


def nodes_size(model: Message) -> int:
    """In bytes, with the weights that Constant nodes and subgraphs hold."""
    return model.message(proto.MODEL_GRAPH).data_size(proto.GRAPH_NODE)


def without_weights(model: Message, folder: Path | None) -> tuple[bytes, dict[str, TensorSpec]]:
    """The model in one piece, with each large weight as an input; and those."""
    graph = model.message(proto.MODEL_GRAPH)
    listed = {value.text(proto.VALUE_NAME) for value in graph.messages(proto.GRAPH_INPUT)}
    fields, dropped = [graph.without(proto.GRAPH_INITIALIZER)], {}
    for stored in graph.messages(proto.GRAPH_INITIALIZER):
        name, size = stored.text(proto.TENSOR_NAME), size_of(stored)
        if size > MAX_READ_WEIGHT:
            dropped[name] = tensor_spec(dtype_of(stored), dims_of(stored))
            if name not in listed:
                fields.append(encoded(proto.GRAPH_INPUT, _value_info(stored)))
        elif is_external(stored):
            head = stored.without(proto.TENSOR_EXTERNAL_DATA, proto.TENSOR_LOCATION)
            data = external_bytes(stored, size, folder) or bytes(size)
            whole = head + encoded(proto.TENSOR_RAW_DATA, data)
            fields.append(encoded(proto.GRAPH_INITIALIZER, whole))
        else:
            fields.append(encoded(proto.GRAPH_INITIALIZER, stored.serialized()))
    return _with_graph(model, fields), dropped


def without_raw_data(model: Message) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The model without the bytes of its large weights, and where those are in the file."""
    graph, spans = model.message(proto.MODEL_GRAPH), {}
    fields = [graph.without(proto.GRAPH_INITIALIZER)]
    for stored in graph.messages(proto.GRAPH_INITIALIZER):
        if span := stored.span(proto.TENSOR_RAW_DATA):
            spans[stored.text(proto.TENSOR_NAME)] = span
        kept = stored.without(proto.TENSOR_RAW_DATA) if span else stored.serialized()
        fields.append(encoded(proto.GRAPH_INITIALIZER, kept))
    return _with_graph(model, fields), spans


def _with_graph(model: Message, fields: list[bytes]) -> bytes:
    return model.without(proto.MODEL_GRAPH) + encoded(proto.MODEL_GRAPH, b"".join(fields))


def _value_info(stored: Message) -> bytes:
    dims = (encoded(proto.SHAPE_DIM, encoded(proto.DIM_VALUE, dim)) for dim in dims_of(stored))
    element = encoded(proto.TYPE_ELEMENT, stored.integer(proto.TENSOR_DTYPE))
    kind = encoded(proto.TYPE_TENSOR, element + encoded(proto.TYPE_SHAPE, b"".join(dims)))
    name = encoded(proto.VALUE_NAME, stored.data(proto.TENSOR_NAME))
    return name + encoded(proto.VALUE_TYPE, kind)
