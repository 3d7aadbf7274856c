"""A graph as the interpreter runs it: attributes read, function arguments bound, uses counted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from dltypes.ir.arrays import to_array
from dltypes.lowering.primitives import Unsupported
from dltypes.protocols import Array


@dataclass(frozen=True)
class Context:
    """What the nodes of a graph or of a function's body are read with."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    # Where external data is.
    folder: str = ""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class Node:
    def __init__(self, proto: onnx.NodeProto, context: Context) -> None:
        self.op, self.overload = proto.op_type, proto.overload
        self.domain = domain_name(proto.domain)
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.name = proto.name or next(iter(self.outputs), self.op)
        self.context = context
        self.opset = context.opsets.get(self.domain, 1)
        self.stored = {
            given.name: context.arguments[given.ref_attr_name] if given.ref_attr_name else given
            for given in proto.attribute
            if not given.ref_attr_name or given.ref_attr_name in context.arguments
        }
        # Its body, by the types of its inputs.
        self.expansions: dict[object, Graph] = {}
        # Whether only sums are known to read its results, so that an error of 1e-7 rounds away.
        self.is_only_summed = False

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {name: self._read(attribute) for name, attribute in self.stored.items()}

    def _read(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.GRAPH:
            return graph_of(value, self.context)
        if attribute.type == AttributeProto.TENSOR:
            return to_array(value, self.context.folder)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def get(self, name: str, default: Any = None) -> Any:
        """A float attribute has 32 bits, and so has its default."""
        own = float(np.float32(default)) if isinstance(default, float) else default
        return self.attributes.get(name, own)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise Unsupported(f"it lacks the attribute `{name}`")
        return self.attributes[name]

    @property
    def title(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def graphs(self) -> list[Graph]:
        names = (name for name, given in self.stored.items() if given.type == AttributeProto.GRAPH)
        return [self.attributes[name] for name in names]

    @cached_property
    def reads(self) -> list[str]:
        """Return its inputs, and what its subgraphs take from outside."""
        inner = (name for graph in self.graphs for name in graph.free)
        return [name for name in dict.fromkeys([*self.inputs, *inner]) if name]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@dataclass
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, Array]

    @cached_property
    def free(self) -> list[str]:
        """Return the values that it takes from the scopes around it."""
        own = {*self.inputs, *self.constants, *(name for n in self.nodes for name in n.outputs)}
        used = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return [name for name in dict.fromkeys(used) if name and name not in own]

    @cached_property
    def last_uses(self) -> list[list[str]]:
        """Return, for each node, the values that nothing needs after it."""
        last = {name: place for place, node in enumerate(self.nodes) for name in node.reads}
        found: list[list[str]] = [[] for _ in self.nodes]
        for name in last.keys() - self.outputs:
            found[last[name]].append(name)
        return found


def graph_of(proto: onnx.GraphProto, context: Context, *, with_constants: bool = True) -> Graph:
    stored = {tensor.name: tensor for tensor in proto.initializer}
    constants = {
        name: to_array(tensor, context.folder)
        for name, tensor in (stored.items() if with_constants else ())
    }
    inputs = [value.name for value in proto.input if value.name not in stored]
    outputs = [value.name for value in proto.output]
    return Graph(inputs, outputs, needed(proto.node, outputs, context), constants)


def needed(
    protos: Sequence[onnx.NodeProto], outputs: Sequence[str], context: Context
) -> list[Node]:
    """Read the nodes that some output depends on."""
    wanted, nodes = set(outputs), []
    for node in (Node(proto, context) for proto in reversed(protos)):
        if wanted.intersection(node.outputs):
            nodes.append(node)
            wanted.update(node.reads)
    return nodes[::-1]
