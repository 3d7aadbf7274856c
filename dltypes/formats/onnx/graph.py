"""The graph of an ONNX model, without its weights."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.core.ports import MAX_NESTING
from dltypes.formats.blob import damaged
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx.reader import CONTROL_FLOW_OPS, Declared, read_value
from dltypes.formats.onnx.tensor import Tensor, dims_of, dtype_of, read_tensor, unpacked
from dltypes.formats.protobuf import Message, encoded

# Bytes. When the graph is tried in a runtime, zeros stand in for a larger weight.
MAX_READ_WEIGHT = 1 << 20

TRACE_KEY = "pkg.torch.onnx.stack_trace"
_SCOPES_KEY = "namespace"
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
        if trace := self.message.strings_by_key(proto.NODE_METADATA).get(TRACE_KEY):
            return innermost_line(trace, is_innermost_last=True)
        return innermost_line(self.message.text(proto.NODE_DOC), is_innermost_last=False)

    def module_path(self) -> str | None:
        """The innermost module that torch's exporter lists. Its last entry is the op."""
        scopes = self.message.strings_by_key(proto.NODE_METADATA).get(_SCOPES_KEY, "").split("/")
        return scopes[-2].partition(":")[0] or None if len(scopes) > 1 else None


def innermost_line(trace: str, is_innermost_last: bool) -> str | None:
    """As `file:line`, leaving out torch's own frames."""
    places = [f"{a or c}:{b or d}" for a, b, c, d in _FRAME.findall(trace)]
    own = [place for place in places if not re.search(r"[\\/]torch[\\/]|^<", place)]
    return own[-1 if is_innermost_last else 0] if own else None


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
    functions = {_key(f): read_function(f) for f in model.messages(proto.MODEL_FUNCTIONS)}
    graph = _graph(model.message(proto.MODEL_GRAPH), folder, 0)
    opsets = _opsets(model, proto.MODEL_OPSET) or {"": 1}
    return Model(model.integer(proto.MODEL_IR_VERSION), opsets, graph, functions)


def read_function(function: Message) -> Function:
    inputs = [Declared(name) for name in function.texts(proto.FUNCTION_INPUT)]
    outputs = [Declared(name) for name in function.texts(proto.FUNCTION_OUTPUT)]
    nodes = _in_order([_node(node, None, 1) for node in function.messages(proto.FUNCTION_NODE)])
    defaults = _attributes(function, proto.FUNCTION_DEFAULT, None, 1)
    opsets = _opsets(function, proto.FUNCTION_OPSET)
    return Function(Graph(nodes, [], inputs, outputs, {}), defaults, opsets)


def _domain(message: Message, field: int) -> str:
    return "" if (name := message.text(field)) == "ai.onnx" else name


def _key(function: Message) -> tuple[str, str, str]:
    name, overload = function.text(proto.FUNCTION_NAME), function.text(proto.FUNCTION_OVERLOAD)
    return _domain(function, proto.FUNCTION_DOMAIN), name, overload


def _opsets(message: Message, field: int) -> dict[str, int]:
    return {
        _domain(entry, proto.OPSET_DOMAIN): entry.integer(proto.OPSET_VERSION)
        for entry in message.messages(field)
    }


def _graph(graph: Message, folder: Path | None, depth: int) -> Graph:
    if depth > MAX_NESTING:
        raise damaged(f"its subgraphs are nested more than {MAX_NESTING} levels deep")
    weights = [read_tensor(tensor, folder) for tensor in graph.messages(proto.GRAPH_INITIALIZER)]
    weights += map(_sparse, graph.messages(proto.GRAPH_SPARSE))
    inputs, outputs, inner = (
        [read_value(value) for value in graph.messages(field)]
        for field in (proto.GRAPH_INPUT, proto.GRAPH_OUTPUT, proto.GRAPH_VALUE_INFO)
    )
    nodes = _in_order([_node(node, folder, depth) for node in graph.messages(proto.GRAPH_NODE)])
    return Graph(nodes, weights, inputs, outputs, {v.name: v for v in (*inner, *outputs)})


def _node(node: Message, folder: Path | None, depth: int) -> Node:
    op = node.text(proto.NODE_OP)
    # It is read again after the file is closed. The attributes of these may hold weights.
    has_weights = op in ("Constant", *CONTROL_FLOW_OPS) and node.size > MAX_READ_WEIGHT
    return Node(
        node.text(proto.NODE_NAME),
        _domain(node, proto.NODE_DOMAIN),
        op,
        node.text(proto.NODE_OVERLOAD),
        node.texts(proto.NODE_INPUT),
        node.texts(proto.NODE_OUTPUT),
        _attributes(node, proto.NODE_ATTRIBUTE, folder, depth),
        Message(node.without(proto.NODE_ATTRIBUTE)) if has_weights else node.in_memory(),
    )


def _attributes(owner: Message, field: int, folder: Path | None, depth: int) -> dict[str, Any]:
    return {
        attribute.text(proto.ATTRIBUTE_NAME): _attribute(attribute, folder, depth)
        for attribute in owner.messages(field)
    }


def _attribute(attribute: Message, folder: Path | None, depth: int) -> Any:
    if attribute.has(proto.ATTRIBUTE_REFERENCE):
        return Reference(attribute.text(proto.ATTRIBUTE_REFERENCE))
    match field := proto.ATTRIBUTE_FIELDS.get(attribute.integer(proto.ATTRIBUTE_KIND), 0):
        case proto.ATTRIBUTE_FLOAT:
            return (unpacked(attribute.data(field), "f") or (0.0,))[-1]
        case proto.ATTRIBUTE_INTEGER:
            return attribute.integer(field)
        case proto.ATTRIBUTE_TEXT:
            return attribute.text(field)
        case proto.ATTRIBUTE_TENSOR:
            return read_tensor(attribute.message(field), folder)
        case proto.ATTRIBUTE_GRAPH:
            return _graph(attribute.message(field), folder, depth + 1)
        case proto.ATTRIBUTE_FLOATS:
            return unpacked(attribute.data(field), "f")
        case proto.ATTRIBUTE_INTEGERS:
            return tuple(attribute.integers(field))
        case proto.ATTRIBUTE_TEXTS:
            return tuple(attribute.texts(field))
        case proto.ATTRIBUTE_SPARSE:
            return _sparse(attribute.message(field))
        case proto.ATTRIBUTE_TYPE:
            return read_value(Message(encoded(proto.VALUE_TYPE, attribute.data(field))))
    return None


def _sparse(sparse: Message) -> Tensor:
    values, dims = sparse.message(proto.SPARSE_VALUES), dims_of(sparse, proto.SPARSE_DIMS)
    return Tensor(values.text(proto.TENSOR_NAME), dtype_of(values), dims, None)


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
