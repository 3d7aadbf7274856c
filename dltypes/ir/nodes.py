"""Read the nodes and values of an `onnx_ir` graph, subgraphs included."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from dltypes.protocols import Array

_GRAPH = ir.AttributeType.GRAPH


def op_of(node: ir.Node) -> str:
    return f"{node.domain}:{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the op requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def known(value: ir.Value | None) -> Array | None:
    """Return the elements of an initializer, or of a Constant node's output."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    # Every walk calls this, and the mapping's own methods are slow.
    return [each.value for each in node.attributes.data.values() if each.type is _GRAPH]


def nodes_of(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes in the order in which they finish: a subgraph's before its holder."""
    for node in graph:
        for subgraph in subgraphs_of(node) if node.attributes.data else ():
            yield from nodes_of(subgraph)
        yield node


def values_of(graph: ir.Graph) -> dict[str, ir.Value]:
    """Return every input, initializer and node output, by name."""
    values = {str(value.name): value for value in graph.inputs} | dict(graph.initializers)
    for node in graph:
        for subgraph in subgraphs_of(node) if node.attributes.data else ():
            values |= values_of(subgraph)
        for value in node.outputs:
            if name := value.name:
                values[name] = value
    return values
