"""An ONNX graph as a list of steps, whose weights are read from disk when they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, inliner

from dltypes.comparing.onnx_files import without_weights
from dltypes.core.differences import Place
from dltypes.errors import RunError
from dltypes.formats.blob import beside
from dltypes.formats.onnx.graph import Node, read_graph_model
from dltypes.formats.protobuf import Message
from dltypes.ir.arrays import to_array
from dltypes.protocols import Array

# These only move values about, so what they return is not a tensor of its own.
_MOVING = frozenset(
    """Dropout Flatten Identity ReorderInput ReorderOutput Reshape Squeeze Transpose
    Unsqueeze""".split()
)


@dataclass(eq=False)
class Step:
    """`reads` includes what its subgraphs read. `values_read` omits what only gives a shape."""

    node: Node
    proto: onnx.NodeProto
    reads: list[str]
    values_read: list[str]
    outputs: list[str]

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def is_moving(self) -> bool:
        return self.op in _MOVING

    @property
    def place(self) -> Place:
        return Place(self.node.label, self.op, self.node.module_path(), self.node.source_line())


class Graph:
    """A tensor is `live` if it depends on the inputs' values, and `constant` if not even on their
    shapes. `steps` has those that the outputs need, each after those that it reads from."""

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        if model.graph.sparse_initializer:
            raise RunError("it has sparse weights")
        self.model, self._folder = model, folder
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = [each.name for each in model.graph.input if each.name not in self.weights]
        self.outputs = list(dict.fromkeys(each.name for each in model.graph.output))
        protos = {tuple(node.output): node for node in model.graph.node}
        nodes = read_graph_model(Message(model.SerializeToString()), None).graph.nodes
        known = {*self.weights, *self.inputs, *(name for key in protos for name in key)} - {""}
        steps = [_step(node, protos[tuple(node.outputs)], known) for node in nodes]
        self.makers = {name: step for step in steps for name in step.outputs}
        needed = self.behind(self.outputs)
        self.steps = [step for step in steps if not needed.isdisjoint(step.outputs)]
        self.live, self.constant = set(self.inputs), set(self.weights)
        for step in self.steps:
            if not self.live.isdisjoint(step.values_read):
                self.live.update(step.outputs)
            elif self.constant.issuperset(step.reads):
                self.constant.update(step.outputs)

    @staticmethod
    def load(path: Path) -> Graph:
        data, folder = without_weights(path)
        model = onnx.ModelProto.FromString(data)
        return Graph(inliner.inline_local_functions(model) if model.functions else model, folder)

    def behind(self, names: Iterable[str], is_end: Callable[[str], bool] | None = None) -> set[str]:
        """Those tensors and what they are computed from. With `is_end`, only by value, and only as
        far back as the tensors that it accepts."""
        pending = list(names)
        found = set(pending)
        while pending:
            name = pending.pop()
            if (step := self.makers.get(name)) and not (is_end and is_end(name)):
                new = set(step.values_read if is_end else step.reads) - found
                found |= new
                pending += new
        return found

    def ahead(self, name: str) -> set[str]:
        """That tensor, and those that are computed from it."""
        found = {name}
        for step in self.steps:
            if not found.isdisjoint(step.reads):
                found.update(step.outputs)
        return found

    def origin(self, name: str) -> str:
        """The tensor that this one is a reshaped or transposed form of."""
        while (step := self.makers.get(name)) and step.is_moving:
            name = step.node.inputs[0]
        return name

    def place(self, name: str) -> Place:
        step = self.makers.get(name)
        return step.place if step else Place(name, "input" if name in self.inputs else "weight")

    def array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != tensor.EXTERNAL:
            return to_array(tensor)
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype = ir.DataType(tensor.data_type).numpy()
        file, offset = beside(self._folder, place["location"]), int(place.get("offset") or 0)
        if dtype.isbuiltin == 1:
            count = int(np.prod(tensor.dims, dtype=np.int64))
            return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)
        data = np.fromfile(file, np.uint8, int(place.get("length") or -1), offset=offset).tobytes()
        whole = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
        return to_array(whole)

    def taking(self, branches: Mapping[Step, bool]) -> Graph:
        """With each of these `If` nodes replaced by the nodes of one branch."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.node[:]
        taken = {*self.makers, *self.weights, *self.inputs}
        for step in self.steps:
            if step not in branches:
                model.graph.node.append(step.proto)
                continue
            name = "then_branch" if branches[step] else "else_branch"
            branch = next(each.g for each in step.proto.attribute if each.name == name)
            own = [each.name for each in branch.initializer]
            own += [name for node in branch.node for name in node.output if name]
            names = {old: f"{old}@{step.outputs[0]}" for old in own if old in taken}
            taken.update(own)
            for tensor in branch.initializer:
                model.graph.initializer.append(tensor)
                model.graph.initializer[-1].name = names.get(tensor.name, tensor.name)
            model.graph.node.extend(renamed(node, names) for node in branch.node)
            for result, output in zip(branch.output, step.proto.output, strict=True):
                source = names.get(result.name, result.name)
                model.graph.node.append(helper.make_node("Identity", [source], [output]))
        return Graph(model, self._folder)


def _step(node: Node, proto: onnx.NodeProto, known: set[str]) -> Step:
    reads = [name for name in dict.fromkeys(_free_names(proto)) if name in known]
    by_value = [] if node.op in ("Shape", "Size") else reads[:1] if node.op == "CastLike" else reads
    return Step(node, proto, reads, by_value, list(filter(None, node.outputs)))


def _free_names(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from outside."""
    yield from node.input
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _free_names(inner)]
        yield from (n for n in (*read, *(each.name for each in graph.output)) if n not in own)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.type == each.GRAPH)


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy, in which its subgraphs have the new names too."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    pending = [copy]
    while pending:
        each = pending.pop()
        each.input[:] = [names.get(name, name) for name in each.input]
        each.output[:] = [names.get(name, name) for name in each.output]
        for graph in subgraphs(each):
            pending += graph.node
            for value in (*graph.input, *graph.output, *graph.initializer):
                value.name = names.get(value.name, value.name)
    return copy
