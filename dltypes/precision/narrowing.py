"""Give each node of a float32 net its dtype, and cast where two of them meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from dltypes.core.dtype import DType
from dltypes.formats.onnx.schemas import signature_of, variable_at
from dltypes.precision.constants import saturated
from dltypes.precision.dtypes import signature_at
from dltypes.precision.files import at_opset
from dltypes.precision.net import (
    CONTROL,
    FLOAT32,
    MEASURERS,
    SMALL,
    Graph,
    Net,
    Node,
    Writer,
    attribute,
    graphs_of,
    op_of,
    rewrite,
    set_attribute,
    set_nodes,
    stated_dtype,
    subgraphs_of,
    tensor_type,
)

# op: the attribute that states its output's dtype
_STATED_BY = {"Cast": "to"} | dict.fromkeys(
    "Bernoulli EyeLike RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split(),
    "dtype",
)
# op: its inputs that are places or counts, which stay exact whatever the op computes in
_EXACT_INPUTS = {"Resize": (1,), "OneHot": (0, 1), "Dropout": (1,), "Range": (0, 1, 2)}

_BFLOAT16_OPSETS = (13, 14, 16, 22)

INTERFACE = ""


@dataclass(frozen=True)
class End:
    """Where a tensor is made or read. It has the dtype of the node `leader`, or float32 for None.

    The leader of a subgraph's inputs and outputs is the node that holds the subgraph.
    """

    leader: str | None
    node: Node | None = None
    index: int = 0


class Ends:
    """The ends of every float32 tensor, and why some nodes cannot take `dtype`."""

    def __init__(self, net: Net, dtype: DType) -> None:
        self._net, self._dtype = net, dtype
        self.made: dict[str, End] = {}
        self.read: dict[str, list[End]] = defaultdict(list)
        self.unable: dict[str, str] = {}
        self._visit(net.graph, INTERFACE)

    def leaders(self, name: str) -> Iterator[str | None]:
        if name in self.made:
            yield self.made[name].leader
        yield from (end.leader for end in self.read[name])

    def _visit(self, graph: Graph, holder: str) -> None:
        for name in self._net.floats([value.name for value in graph.input]):
            self.made[name] = End(holder)
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            for subgraph in subgraphs_of(node):
                self._visit(subgraph, node.name)
            is_last = op_of(node) == "Identity" and node.output[0] in outputs
            leader = holder if is_last else node.name
            inputs, results, obstacle = self._movable(node)
            if obstacle and leader != INTERFACE:
                self.unable[leader] = obstacle
            for index, name in enumerate(node.input):
                if self._net.floats([name]) and op_of(node) not in (*MEASURERS, "Cast"):
                    self.read[name].append(End(leader if index in inputs else None, node, index))
            for index, name in enumerate(node.output):
                if self._net.floats([name]):
                    self.made[name] = End(leader if index in results else None, node, index)

    def _movable(self, node: Node) -> tuple[Collection[int], Collection[int], str | None]:
        """The inputs and outputs that take the node's dtype, and what stops it from changing."""
        net, op, opset = self._net, op_of(node), self._net.opsets.get(node.domain, 0)
        if (signature := signature_at(net, node)) is None:
            return (), (), f"the dtypes that {node.op_type} takes are not known"
        if op == "BitCast":
            return (), (), "it reads or writes a float's bits"
        if op in ("RandomNormal", "RandomUniform"):
            return (), (), f"runtimes draw no {self._dtype} numbers"
        if op != "ConstantOfShape" and any(
            a.t.data_type == FLOAT32.to("onnx") for a in node.attribute
        ):
            return (), (), "it holds float32 tensors in its attributes"
        if any(name and name not in net.dtypes for name in (*node.input, *node.output)):
            return (), (), "it takes or gives a sequence, or a value of unknown dtype"

        def movable(names: Collection[str], variables: tuple[str, ...]) -> dict[int, str]:
            places = {
                i: variable_at(variables, i) or "V" for i, n in enumerate(names) if net.floats([n])
            }
            return {i: v for i, v in places.items() if self._dtype in signature.admitted.get(v, ())}

        inputs = movable(node.input, signature.inputs)
        inputs = {i: v for i, v in inputs.items() if i not in _EXACT_INPUTS.get(op, ())}
        is_stated = op in (*_STATED_BY, *CONTROL, "ConstantOfShape")
        outputs = movable(node.output, signature.outputs)
        if not is_stated and not set(outputs.values()) <= set(inputs.values()):
            return (), (), f"no input of {node.op_type} decides the dtype of each output"
        first = next((i for i, name in enumerate(node.output) if net.floats([name])), None)
        takes_floats = bool(net.floats(node.input)) and op not in (*MEASURERS, "Cast")
        if (first is not None and first not in outputs) or (
            first is None and takes_floats and not inputs
        ):
            return (), (), f"{node.op_type} has no {self._dtype} form at opset {opset}"
        return inputs, outputs, None


def at_best_opset(net: Net, dtype: DType) -> Net:
    """At the oldest opset that lets the most nodes take the dtype. Only bfloat16 came late."""
    own = net.opsets.get("", 0)
    nodes = [n for n in net.nodes() if not n.domain and net.floats(n.output)]

    def able(opset: int) -> int:
        found = (signature_of("", node.op_type, opset) for node in nodes)
        return sum(
            dtype in s.admitted.get(variable_at(s.outputs, 0) or "V", ()) for s in found if s
        )

    later = [opset for opset in _BFLOAT16_OPSETS if opset > own and dtype.name == "bfloat16"]
    for opset in sorted([own, *later], key=lambda opset: -able(opset)):
        if (raised := at_opset(net, opset)) is not net or opset == own:
            break
    return raised


def narrowed(
    wide: Net,
    dtype: DType,
    kept: Collection[str],
    interface: Mapping[str, DType],
    bounds: Collection[str] = (),
    unreached: Collection[str] = (),
) -> Net:
    """The nodes in `kept` stay in float32, as do inputs and outputs that `interface` lacks.

    The constants in `bounds` stop at the dtype's largest value, for its own nodes alone.
    The nodes in `unreached` do not keep a weight wide that they share with narrow ones.
    """
    net = wide.copy()
    ends = Ends(net, dtype)

    def dtype_at(end: End, name: str) -> DType:
        if end.leader == INTERFACE:
            return interface.get(end.node.output[0] if end.node else name, FLOAT32)
        is_wide = end.leader is None or end.leader in kept or end.leader in ends.unable
        return FLOAT32 if is_wide else dtype

    for name, end in ends.made.items():
        net.dtypes[name] = dtype_at(end, name)
        if end.node is not None and end.leader is not None:
            _state(end.node, net.dtypes[name])
    casts: dict[str, dict[DType, str]] = defaultdict(dict)
    for name, readers in ends.read.items():
        wanted = {dtype_at(end, name) for end in readers}
        if net.is_weight(name) and name not in bounds:
            wanted = {dtype_at(e, name) for e in readers if e.leader not in unreached} or wanted
        if name in net.weights and len(wanted) == 1:
            _store(net, name, name, *wanted)
        for end in readers:
            if (needed := dtype_at(end, name)) is not net.dtypes[name]:
                if needed not in casts[name]:
                    casts[name][needed] = net.fresh(f"{name}_{needed}")
                assert end.node is not None
                end.node.input[end.index] = casts[name][needed]
    copies = [(name, copy) for name in bounds for copy in (name, *casts[name].values())]
    _place_casts(net, casts)
    for name, copy in copies:
        if copy in net.weights and net.dtypes[copy] is dtype:
            array = saturated(wide.weights[name], float(dtype.max or 0))
            net.weights[copy] = array.astype(dtype.to("numpy"))
    for value in (v for graph in graphs_of(net.graph) for v in (*graph.input, *graph.output)):
        if net.floats([value.name]) and stated_dtype(value):
            tensor_type(value).elem_type = net.dtypes[value.name].to("onnx")
    return net


def _store(net: Net, source: str, name: str, dtype: DType) -> None:
    with np.errstate(over="ignore"):
        net.weights[name] = net.weights[source].astype(dtype.to("numpy"), copy=False)
    net.dtypes[name] = dtype


def _state(node: Node, dtype: DType) -> None:
    if key := _STATED_BY.get(op_of(node)):
        set_attribute(node, key, dtype.to("onnx"))
    elif op_of(node) == "ConstantOfShape":
        stored = attribute(node, "value")
        value = np.zeros(1) if stored is None else numpy_helper.to_array(stored)
        with np.errstate(over="ignore"):
            set_attribute(node, "value", numpy_helper.from_array(value.astype(dtype.to("numpy"))))


def _place_casts(net: Net, casts: dict[str, dict[DType, str]]) -> None:
    """Each tensor is cast once, where it is made. A small constant is stored twice instead."""

    def write(names: Collection[str], writer: Writer) -> None:
        for name in names:
            for dtype, copy in casts.pop(name, {}).items():
                if name in net.weights and net.weights[name].size <= SMALL:
                    _store(net, name, copy, dtype)
                else:
                    writer.cast(name, dtype, copy)

    def after(node: Node, writer: Writer) -> bool:
        writer.nodes.append(node)
        write(node.output, writer)
        return True

    def start(graph: Graph, names: Collection[str]) -> None:
        writer = Writer(net)
        write(names, writer)
        if writer.nodes:
            set_nodes(graph, [*writer.nodes, *graph.node])

    rewrite(net, after)
    start(net.graph, list(net.weights))
    for graph in graphs_of(net.graph):
        start(graph, [value.name for value in graph.input])
