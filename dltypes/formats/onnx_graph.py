"""The graph of an ONNX model, without its weights. The field numbers are those of onnx.proto."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.ports import MAX_NESTING
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.blob import damaged
from dltypes.formats.onnx import CONTROL_FLOW_OPS, Declared, read_value
from dltypes.formats.onnx_tensor import (
    EXTERNAL_DATA,
    LOCATION,
    RAW_DATA,
    Tensor,
    dims_of,
    external_bytes,
    is_external,
    read_tensor,
    unpacked,
)
from dltypes.formats.protobuf import Message, encoded

# Bytes. When the graph is tried in a runtime, zeros stand in for a larger weight.
MAX_READ_WEIGHT = 1 << 20

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)|^(\S[^\n(]*\.py)\((\d+)\): ', re.M)


class Reference(NamedTuple):
    """In a function's body, the caller's attribute of this name."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    name: str
    domain: str
    op: str
    overload: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    message: Message

    @property
    def label(self) -> str:
        return self.name or f"{self.op} -> {', '.join(filter(None, self.outputs))}"

    def source_line(self) -> str | None:
        """Where the exporter says that it came from: the innermost frame outside torch."""
        trace = self.message.strings_by_key(9).get("pkg.torch.onnx.stack_trace")
        frames = _FRAME.findall(trace)[::-1] if trace else _FRAME.findall(self.message.text(6))
        places = [f"{a or c}:{b or d}" for a, b, c, d in frames]
        own = (place for place in places if not re.search(r"[\\/]torch[\\/]|^<", place))
        return next(own, None)


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    weights: list[Tensor]
    inputs: list[Declared]
    outputs: list[Declared]
    declared: dict[str, Declared]


@dataclass(eq=False)
class Function:
    body: Graph
    defaults: dict[str, Any]
    opsets: dict[str, int]


@dataclass(eq=False)
class Model:
    ir_version: int
    opsets: dict[str, int]
    graph: Graph
    functions: dict[tuple[str, str, str], Function]


def read_graph_model(model: Message, folder: Path | None) -> Model:
    functions = {
        (_domain(function.text(10)), function.text(1), function.text(13)): read_function(function)
        for function in model.messages(25)
    }
    graph = _graph(model.message(7), folder, 0)
    return Model(model.integer(1), _opsets(model, 8) or {"": 1}, graph, functions)


def read_function(function: Message) -> Function:
    inputs, outputs = ([Declared(name) for name in function.texts(field)] for field in (4, 5))
    nodes = _in_order([_node(node, None, 1) for node in function.messages(7)])
    defaults = {a.text(1): _attribute(a, None, 1) for a in function.messages(11)}
    return Function(Graph(nodes, [], inputs, outputs, {}), defaults, _opsets(function, 9))


def nodes_size(model: Message) -> int:
    """In bytes, with the weights that Constant nodes and subgraphs hold."""
    return model.message(7).data_size(1)


def without_weights(model: Message, folder: Path | None) -> tuple[bytes, dict[str, TensorSpec]]:
    """The model in one piece, with each large weight as an input; and those."""
    graph = model.message(7)
    listed = {value.text(1) for value in graph.messages(11)}
    fields, dropped = [graph.without(5)], {}
    for stored in graph.messages(5):
        dtype, dims = ONNX_CODES.get(stored.integer(2)), dims_of(stored)
        size = dtype.nbytes(dims) if dtype and dtype.bits else 0
        if size > MAX_READ_WEIGHT:
            dropped[stored.text(8)] = tensor_spec(dtype, dims)
            if stored.text(8) not in listed:
                shape = b"".join(encoded(1, encoded(1, dim)) for dim in dims)
                kind = encoded(1, encoded(1, stored.integer(2)) + encoded(2, shape))
                fields.append(encoded(11, encoded(1, stored.data(8)) + encoded(2, kind)))
        elif is_external(stored):
            data = encoded(RAW_DATA, external_bytes(stored, size, folder) or bytes(size))
            fields.append(encoded(5, stored.without(EXTERNAL_DATA, LOCATION) + data))
        else:
            fields.append(encoded(5, stored.serialized()))
    return model.without(7) + encoded(7, b"".join(fields)), dropped


def without_raw_data(model: Message) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The model without the bytes of its large weights, and where those are in the file."""
    graph, spans = model.message(7), {}
    fields = [graph.without(5)]
    for stored in graph.messages(5):
        if span := stored.span(RAW_DATA):
            spans[stored.text(8)] = span
        fields.append(encoded(5, stored.without(RAW_DATA) if span else stored.serialized()))
    return model.without(7) + encoded(7, b"".join(fields)), spans


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(message: Message, field: int) -> dict[str, int]:
    return {_domain(entry.text(1)): entry.integer(2) for entry in message.messages(field)}


def _graph(graph: Message, folder: Path | None, depth: int) -> Graph:
    if depth > MAX_NESTING:
        raise damaged(f"its subgraphs are nested more than {MAX_NESTING} levels deep")
    weights = [read_tensor(tensor, folder) for tensor in graph.messages(5)]
    weights += map(_sparse, graph.messages(15))
    inputs, outputs, inner = ([*map(read_value, graph.messages(field))] for field in (11, 12, 13))
    nodes = _in_order([_node(node, folder, depth) for node in graph.messages(1)])
    return Graph(nodes, weights, inputs, outputs, {v.name: v for v in (*inner, *outputs)})


def _node(node: Message, folder: Path | None, depth: int) -> Node:
    attributes = {a.text(1): _attribute(a, folder, depth) for a in node.messages(5)}
    names = node.text(3), _domain(node.text(7)), node.text(4), node.text(8)
    # It is read again after the file is closed. The attributes of these may hold weights.
    has_weights = names[2] in ("Constant", *CONTROL_FLOW_OPS) and node.size > MAX_READ_WEIGHT
    kept = Message(node.without(5)) if has_weights else node.in_memory()
    return Node(*names, node.texts(1), node.texts(2), attributes, kept)


def _attribute(attribute: Message, folder: Path | None, depth: int) -> Any:
    if attribute.has(21):
        return Reference(attribute.text(21))
    match attribute.integer(20):
        case 1:
            return (unpacked(attribute.data(2), "f") or (0.0,))[-1]
        case 2:
            return attribute.integer(3)
        case 3:
            return attribute.text(4)
        case 4:
            return read_tensor(attribute.message(5), folder)
        case 5:
            return _graph(attribute.message(6), folder, depth + 1)
        case 6:
            return unpacked(attribute.data(7), "f")
        case 7:
            return tuple(attribute.integers(8))
        case 8:
            return tuple(attribute.texts(9))
        case 11:
            return _sparse(attribute.message(22))
        case 13:
            return read_value(Message(encoded(2, attribute.data(14))))
    return None


def _sparse(sparse: Message) -> Tensor:
    values = sparse.message(1)
    return Tensor(values.text(8), ONNX_CODES.get(values.integer(2)), dims_of(sparse, 3), None)


def names_read(node: Node) -> list[str]:
    """Its inputs, and all that its subgraphs read."""
    names = list(node.inputs)
    for graph in node.attributes.values():
        if isinstance(graph, Graph):
            names += (name for inner in graph.nodes for name in names_read(inner))
            names += (output.name for output in graph.outputs)
    return names


def _in_order(nodes: list[Node]) -> list[Node]:
    """Each after those that it reads from. The format demands that, but runtimes do not."""
    makers = {name: node for node in nodes for name in node.outputs if name}
    ordered: dict[Node, None] = {}
    started = set()
    stack = nodes[::-1]
    while stack:
        node = stack[-1]
        if node in started:
            ordered[stack.pop()] = None
            continue
        started.add(node)
        stack += (m for n in names_read(node) if (m := makers.get(n)) and m not in started)
    return list(ordered)
