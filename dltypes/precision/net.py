"""A graph that is cheap to copy and to edit by name, because its weights lie beside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.protocols import Array

Node = onnx.NodeProto
Graph = onnx.GraphProto

FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
FLOATS = (*HALVES, FLOAT32, FLOAT64)

# These return values of their float inputs as they are.
MOVERS = frozenset(
    "CenterCropPad Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements "
    "GatherND GlobalMaxPool Identity Max MaxPool Min Pad ReduceMax ReduceMin Relu Reshape "
    "ReverseSequence Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze "
    "Where".split()
)
# These look at no value.
MEASURERS = ("Shape", "Size")
CONTROL = ("If", "Loop", "Scan")

# What an output's name ends in, on the tensor that its Identity reads.
INNER = ".inner"

# A larger constant is a weight: no op needs its values to know a shape.
SMALL = 1024


@dataclass
class Net:
    """Names are unique over all subgraphs, and each graph's outputs come from Identity nodes.

    `dtypes` has each tensor whose dtype is known. It leaves out sequences and optionals.
    """

    model: onnx.ModelProto
    weights: dict[str, Array]
    dtypes: dict[str, DType]
    names: set[str] = field(default_factory=set)

    def copy(self) -> Net:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return Net(model, dict(self.weights), dict(self.dtypes), set(self.names))

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @property
    def opsets(self) -> dict[str, int]:
        return {entry.domain: entry.version for entry in self.model.opset_import}

    def nodes(self) -> Iterator[Node]:
        return nodes_of(self.graph)

    def floats(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.dtypes.get(name) in FLOATS]

    def is_weight(self, name: str) -> bool:
        return name in self.weights and self.weights[name].size > SMALL

    def reads_weight(self, node: Node) -> bool:
        return any(map(self.is_weight, node.input))

    def fresh(self, name: str) -> str:
        chosen, number = name, 1
        while chosen in self.names:
            chosen, number = f"{name}_{number}", number + 1
        self.names.add(chosen)
        return chosen

    def constant(self, name: str, value: Array) -> str:
        name = self.fresh(name)
        self.weights[name], self.dtypes[name] = value, from_array_dtype(value.dtype)
        return name

    def drop_unused_weights(self) -> None:
        used = {name for node in self.nodes() for name in node.input}
        self.weights = {name: array for name, array in self.weights.items() if name in used}

    def outline(self, embedded: Collection[str] = ()) -> onnx.ModelProto:
        """A model that takes its large weights as inputs, apart from those in `embedded`."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for name, array in self.weights.items():
            if array.size <= SMALL or name in embedded:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                code = self.dtypes[name].to("onnx")
                model.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        return model


class Wiring:
    """Who makes and who reads each tensor, until the net is next edited."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.nodes = list(net.nodes())
        self.producer = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                if op_of(node) not in MEASURERS:
                    self.readers[name].append(node)

    @cached_property
    def from_values(self) -> set[str]:
        """The tensors that depend on the inputs' values, and not on their sizes alone."""
        found = {value.name for graph in graphs_of(self.net.graph) for value in graph.input}
        for node in self.nodes:
            is_fed = op_of(node) not in MEASURERS and not found.isdisjoint(node.input)
            if is_fed or op_of(node) in CONTROL or node.op_type.startswith("Random"):
                found.update(filter(None, node.output))
        return found


class Writer:
    """Collects new nodes, each with one output."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.nodes: list[Node] = []

    def add(self, op: str, inputs: Sequence[str], into: str | None = None, **fields: Any) -> str:
        output = into or self.net.fresh(f"{inputs[0]}_{op.lower()}")
        name = self.net.fresh(f"{op}_{output}")
        self.nodes.append(helper.make_node(op, inputs, [output], name, **fields))
        return output

    def cast(self, name: str, dtype: DType, into: str | None = None) -> str:
        output = into or self.net.fresh(f"{name}_{dtype.name}")
        self.net.dtypes[output] = dtype
        return self.add("Cast", [name], output, to=dtype.to("onnx"))

    def integers(self, *values: int) -> str:
        return self.net.constant(f"integers_{len(self.net.names)}", np.array(values, np.int64))


def rewrite(net: Net, edit: Callable[[Node, Writer], bool | None]) -> None:
    """`edit` may write nodes to come before a node, and returns True if they replace it."""

    def visit(graph: Graph) -> None:
        writer = Writer(net)
        for node in graph.node:
            for subgraph in subgraphs_of(node):
                visit(subgraph)
            if not edit(node, writer):
                writer.nodes.append(node)
        set_nodes(graph, writer.nodes)

    visit(net.graph)


def set_nodes(graph: Graph, nodes: Sequence[Node]) -> None:
    held = Graph(node=nodes)
    del graph.node[:]
    graph.node.extend(held.node)


def add_output(
    graph: Graph, name: str, shape: Sequence[int | None] | None, dtype: DType = FLOAT32
) -> str:
    graph.output.append(helper.make_tensor_value_info(name, dtype.to("onnx"), shape))
    return name


def shown(name: str) -> str:
    """A tensor as the user's file calls it."""
    return name.removesuffix(INNER)


def op_of(node: Node) -> str:
    return f"{node.domain}:{node.op_type}" if node.domain else node.op_type


def subgraphs_of(node: Node) -> list[Graph]:
    return [entry.g for entry in node.attribute if entry.type == entry.GRAPH]


def nodes_of(graph: Graph) -> Iterator[Node]:
    """In the order in which they finish."""
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from nodes_of(subgraph)
        yield node


def graphs_of(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_of(subgraph)


def attribute(node: Node, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(found, default)


def set_attribute(node: Node, name: str, value: Any) -> None:
    for index, entry in enumerate(node.attribute):
        if entry.name == name:
            del node.attribute[index]
            break
    node.attribute.append(helper.make_attribute(name, value))


def rename_inputs(node: Node, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]


def tensor_type(value: onnx.ValueInfoProto) -> Any:
    """Of the value itself, or of what a sequence or an optional holds. None if it is not stated."""
    kind = value.type
    while (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind = getattr(kind, which).elem_type
    return kind.tensor_type if which == "tensor_type" else None


def stated_dtype(value: onnx.ValueInfoProto) -> DType | None:
    kind = tensor_type(value)
    return None if kind is None else ONNX_CODES.get(kind.elem_type)
