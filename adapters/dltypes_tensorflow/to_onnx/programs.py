"""A GraphDef and its functions in one form, which can be run node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PASSING = ("Identity", "EnsureShape")


class Edge(NamedTuple):
    node: str
    number: int


class Site(NamedTuple):
    """A tensor of the main graph, with calls inlined."""

    # The names of the calls that lead to its node, and then the node's.
    path: tuple[str, ...]
    number: int
    name: str
    # The order of its axes in the ONNX graph, if that is another.
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Program:
    """An argument is an edge from no node. Control edges order nothing that ONNX has."""

    nodes: dict[str, Any]
    inputs: dict[str, list[Edge]]
    arguments: list[Edge]
    results: list[Edge]

    def run(
        self, arguments: Sequence[Any], evaluate: Callable[[Any, list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """Call `evaluate` on each node that the results need, with the values of its inputs."""
        values = dict(zip(self.arguments, arguments, strict=True))
        entered: set[str] = set()
        waiting = [(edge.node, False) for edge in reversed(self.results)]
        while waiting:
            name, is_ready = waiting.pop()
            if is_ready:
                results = evaluate(self.nodes[name], [values[edge] for edge in self.inputs[name]])
                values |= {Edge(name, number): x for number, x in enumerate(results)}
            elif name in self.nodes and name not in entered:
                entered.add(name)
                waiting.append((name, True))
                waiting += [(edge.node, False) for edge in reversed(self.inputs[name])]
        return [values[edge] for edge in self.results]

    def passes_on(self, index: int) -> bool:
        """Tell whether a loop's body returns this argument as it came."""
        edge = self.results[index]
        while edge.node in self.nodes and self.nodes[edge.node].op in _PASSING:
            edge = self.inputs[edge.node][0]
        return edge == self.arguments[index]


class Library:
    def __init__(self, function: Any) -> None:
        self._graph = function.graph
        stored = function.graph.as_graph_def(add_shapes=True)
        self._stored = {each.signature.name: each for each in stored.library.function}
        self._programs: dict[str, Program] = {}
        arguments = [_graph_edge(x.name) for x in function.inputs]
        fed = {edge.node for edge in arguments}
        nodes = {node.name: node for node in stored.node if node.name not in fed}
        inputs = {name: [*map(_graph_edge, _data(node.input))] for name, node in nodes.items()}
        results = [_graph_edge(x.name) for x in function.outputs]
        self.main = Program(nodes, inputs, arguments, results)

    def __getitem__(self, name: str) -> Program:
        if name not in self._programs:
            self._programs[name] = self._read(self._stored[name])
        return self._programs[name]

    def all_nodes(self) -> Iterator[Any]:
        yield from self.main.nodes.values()
        for function in self._stored.values():
            yield from function.node_def

    def _read(self, function: Any) -> Program:
        nodes = {node.name: node for node in function.node_def}

        def edge(text: str) -> Edge:
            name, *place = text.split(":")
            if not place:
                return Edge(f":{name}", 0)
            return Edge(name, self._offset(nodes[name], place[0]) + int(place[-1]))

        return Program(
            nodes,
            {name: [*map(edge, _data(node.input))] for name, node in nodes.items()},
            [edge(argument.name) for argument in function.signature.input_arg],
            [edge(function.ret[result.name]) for result in function.signature.output_arg],
        )

    def _offset(self, node: Any, output: str) -> int:
        """Inside a function, an edge names one of the op's outputs, which may be a list."""
        offset, stored = 0, self._stored.get(node.op)
        definition = stored.signature if stored else self._graph.op_def_for_type(node.op)
        for each in definition.output_arg:
            if each.name == output:
                break
            if each.number_attr:
                offset += node.attr[each.number_attr].i
            elif each.type_list_attr:
                offset += len(node.attr[each.type_list_attr].list.type)
            else:
                offset += 1
        return offset


def shapes_of(node: Any, key: str = "_output_shapes") -> list[Any]:
    return [tf.TensorShape(s) for s in node.attr[key].list.shape] if key in node.attr else []


def attributes_of(node: Any) -> dict[str, Any]:
    # Looking up an absent attribute leaves an empty one behind.
    return {k: v for k, v in node.attr.items() if k[0] != "_" and v.WhichOneof("value")}


def _data(inputs: Iterable[str]) -> Iterator[str]:
    return (text for text in inputs if not text.startswith("^"))


def _graph_edge(text: str) -> Edge:
    name, _, number = text.partition(":")
    return Edge(name, int(number or 0))


def replayed(
    function: Any, library: Library, sites: Sequence[Site], *inputs: tf.Tensor
) -> list[tf.Tensor]:
    """Run a function with its calls inlined. Return the tensor at each site, then its results."""
    made: dict[tuple[str, ...], Sequence[Any]] = {}

    def evaluate(calls: tuple[str, ...], node: Any, inputs: list[Any]) -> Sequence[tf.Tensor]:
        graph, path = tf.compat.v1.get_default_graph(), (*calls, node.name)
        if node.op in CALLS:
            made[path] = library[node.attr["f"].func.name].run(inputs, partial(evaluate, path))
        else:
            made[path] = graph.create_op(node.op, inputs, attrs=attributes_of(node)).outputs
        return made[path]

    def main(*given: tf.Tensor) -> list[tf.Tensor]:
        function.add_to_graph()  # Its loops and branches name functions of its own.
        arguments = [*given, *map(tf.identity, function.captured_inputs)]
        results = library.main.run(arguments, partial(evaluate, ()))
        return [*(made[site.path][site.number] for site in sites), *results]

    return list(tf.function(main, autograph=False)(*inputs))
