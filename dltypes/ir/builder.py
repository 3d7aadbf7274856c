"""Make ONNX nodes, constants and subgraphs with unused names, and put them into a graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.ir.dtypes import data_type
from dltypes.ir.nodes import nodes_of, values_of
from dltypes.protocols import Array

Operand: TypeAlias = "ir.Value | Array | float | None"


def unused_name(stem: str, taken: set[str], separator: str = "_", start: int = 1) -> str:
    """Return `stem`, with a number after it if it is taken, and add the result to `taken`."""
    name, numbers = stem, itertools.count(start)
    while name in taken:
        name = f"{stem}{separator}{next(numbers)}"
    taken.add(name)
    return name


def store(value: ir.Value, array: Array) -> ir.Value:
    """Make `value` a constant that shares the array's memory."""
    value.const_value = tensor = ir.Tensor(np.asarray(array), name=value.name)
    value.type, value.shape = ir.TensorType(tensor.dtype), tensor.shape
    return value


def bypass(node: ir.Node, source: ir.Value) -> None:
    """Remove a node, and let its consumers read `source`."""
    assert node.graph is not None
    node.outputs[0].replace_all_uses_with(source)
    node.graph.remove(node, safe=True)


class Builder:
    """Collects new nodes until they are put into a graph: `new("Add", x, new("Neg", y))`.

    Constants become initializers of `graph`. A subclass may change how things are named.
    """

    def __init__(self, graph: ir.Graph, taken: set[str] | None = None) -> None:
        if taken is None:
            taken = {*values_of(graph), *(str(node.name) for node in nodes_of(graph))}
        self.graph, self.taken = graph, taken
        self.pending: list[ir.Node] = []

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Make a node with one output. An operand that is not a value becomes a constant."""
        inputs = [*map(self.input, operands)]
        return self.add(op, inputs, [self.result(op, inputs)], attributes)[0]

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value],
        attributes: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Sequence[ir.Value]:
        """Make a node and return its outputs. An attribute that is None is left out."""
        name = name or self.node_name(op, outputs[0])
        self.emit(ir.node(op, inputs, attributes, outputs=outputs, name=name))
        return outputs

    def emit(self, node: ir.Node) -> None:
        self.pending.append(node)

    def node_name(self, op: str, output: ir.Value) -> str | None:
        return output.name and unused_name(f"{op}_{output.name}", self.taken)

    def result(self, op: str, inputs: Sequence[ir.Value | None]) -> ir.Value:
        return self.value(f"{inputs[0] and inputs[0].name}_{op.lower()}")

    def value(self, stem: str) -> ir.Value:
        return ir.Value(name=unused_name(stem, self.taken))

    def constant(self, array: Array, stem: str = "constant") -> ir.Value:
        self.graph.register_initializer(value := store(self.value(stem), array))
        return value

    def input(self, x: Operand) -> ir.Value | None:
        return x if x is None or isinstance(x, ir.Value) else self.literal(x)

    def literal(self, elements: Array | float) -> ir.Value:
        return self.constant(np.asarray(elements))

    def cast(self, x: ir.Value, dtype: DType) -> ir.Value:
        result = self.value(f"{x.name}_{dtype.name}")
        result.dtype = code = data_type(dtype)
        return self.add("Cast", [x], [result], {"to": int(code)})[0]

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[ir.Graph]:
        """Append the nodes that are made within the block to `graph`, which may be a subgraph."""
        outer, self.pending = self.pending, []
        yield graph
        graph.extend(self.pending)
        self.pending = outer

    def inline(self, graph: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Take the nodes out of a graph, give them `arguments`, and return its outputs."""
        given = dict(zip(graph.inputs, arguments, strict=True))
        results = [given.get(value, value) for value in graph.outputs]
        graph.outputs.clear()
        for value, argument in given.items():
            value.replace_all_uses_with(argument)
        self.pending += (nodes := list(graph))
        graph.remove(nodes)
        return results

    def insert_first(self, graph: ir.Graph) -> None:
        if self.pending:
            graph.insert_before(graph[0], self.pending)
            self.pending = []

    def insert_after(self, node: ir.Node) -> None:
        if self.pending:
            node.append(self.pending)
            self.pending = []

    def redirect(self, old: ir.Value, result: ir.Value) -> None:
        """Let every consumer of `old` read `result`, apart from the pending nodes."""
        for node, index in old.uses():
            if node not in self.pending:
                node.replace_input_with(index, result)

    def replace(self, old: ir.Value, result: ir.Value) -> None:
        """Insert the pending nodes, and give `result` the place, name and type of a node's output.

        That node is removed if nothing reads it any more.
        """
        node = old.producer()
        assert node is not None and node.graph is not None
        graph = node.graph
        result.type, result.shape = old.type, old.shape
        result.name, old.name = old.name, result.name
        self.redirect(old, result)
        while old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = result
        self.insert_after(node)
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
