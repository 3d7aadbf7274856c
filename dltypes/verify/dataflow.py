"""What a model's ONNX graph says of which inputs are safe to try, and of what a run costs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.spec import TensorSpec
from dltypes.formats.onnx.graph import Graph, Node, names_read, read_graph_model
from dltypes.inference.analysis import Site
from dltypes.inference.proof import Proof, open_graph

# The values of these ops' operands, from the second on, are indices or sizes.
_INDEXED = frozenset(
    """CumSum Expand Gather GatherElements GatherND Pad Reshape Resize ReverseSequence SequenceAt
    Slice Split SplitToSequence Tile TopK Trilu""".split()
)
# Those of all of these ops' operands may decide how much is allocated, or how long a run takes.
_SIZED = frozenset("ConstantOfShape Loop OneHot Range".split())
_RECURRENT = frozenset("GRU LSTM Loop RNN Scan".split())
_MOVING = frozenset(
    "Cast Concat Expand Flatten Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)
# Their results are small, however large their operands are.
_BOUNDED = frozenset("ArgMax ArgMin NonZero Shape Size".split())
_COMPARING = frozenset("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual".split())
_RANKING = frozenset("ArgMax ArgMin NonMaxSuppression TopK Unique".split())


@dataclass(frozen=True)
class Dataflow:
    # For each input that indexes a table, the number of rows.
    tables: Mapping[str, int] = field(default_factory=dict)
    # The inputs whose values become indices, sizes or numbers of steps.
    structural: frozenset[str] = frozenset()
    # The outputs that follow from an order, and those that follow from rounding to whole numbers.
    ranked: frozenset[str] = frozenset()
    rounded: frozenset[str] = frozenset()
    # The type of each tensor that the nodes make, and which node makes it, in their order.
    tensors: Mapping[str, TensorSpec] = field(default_factory=dict)
    producers: Mapping[str, Node] = field(default_factory=dict)
    # Whether the shapes of its tensors tell what a run costs.
    is_measurable: bool = False
    weights: int = 0
    coarsest_float: DType | None = None
    is_random: bool = False

    def behind(self, output: str) -> set[str]:
        """The tensors that an output is computed from, and itself."""
        return _reached(
            [output], lambda n: names_read(self.producers[n]) if n in self.producers else ()
        )

    def site(self, tensor: str) -> Site:
        node = self.producers[tensor]
        module = node.module_path()
        return Site(
            node.label, f"{node.op} in `{module}`" if module else node.op, node.source_line()
        )


def dataflow_of(source: Any, proof: Proof) -> Dataflow:
    """Of an ONNX file or a live ONNX model."""
    with open_graph(source) as opened:
        assert opened is not None
        graph, analysis = read_graph_model(*opened).graph, proof.analysis
    nodes = list(_all_nodes(graph))
    readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for place, name in enumerate(names_read(node)):
            readers[name].append((node, place))

    def downstream(names: Iterable[str], into: Callable[[Node, int], Sequence[str]]) -> set[str]:
        return _reached(names, lambda name: (out for each in readers[name] for out in into(*each)))

    has_loop = any(node.op == "Loop" for node in nodes)

    def is_structural(name: str) -> bool:
        reached = downstream([name], partial(_as_large, has_loop))
        return any(_is_structure(*reader) for each in reached for reader in readers[each])

    def outputs_after(is_cause: Callable[[Node], bool]) -> frozenset[str]:
        causes = (node.outputs[1 if node.op == "TopK" else 0] for node in nodes if is_cause(node))
        reached = downstream(causes, _by_value)
        return frozenset(output.name for output in graph.outputs if output.name in reached)

    tensors = {n: spec for case in analysis.cases for n, spec in case.tensors.items()}
    dtypes = {value.name: value.dtype for value in graph.inputs}
    dtypes |= {name: spec.dtype for name, spec in tensors.items()}
    inputs = [value.name for value in graph.inputs]
    # Floats that come from sizes alone are the same for every input.
    live = downstream(inputs, _by_value)
    rows = {weight.name: weight.dims for weight in graph.weights}
    tables = {
        name: min(sizes)
        for name in inputs
        if (
            sizes := [
                rows[node.inputs[0]][node.attributes.get("axis", 0)]
                for each in downstream([name], _moved)
                for node, place in readers[each]
                if (node.op, place) == ("Gather", 1) and rows.get(node.inputs[0])
            ]
        )
    }
    made, known = analysis.coverage or (1, 0)
    return Dataflow(
        tables,
        frozenset(filter(is_structural, inputs)),
        outputs_after(lambda node: node.op in _RANKING and node.inputs[0] in live),
        outputs_after(lambda node: _rounds(node, dtypes) and node.inputs[0] in live),
        tensors,
        {name: node for node in graph.nodes for name in node.outputs},
        made == known and not any(node.op in _RECURRENT for node in nodes),
        sum(math.prod(shape) for shape in rows.values()),
        proof.coarsest_float,
        analysis.is_random,
    )


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.attributes.values():
            yield from _all_nodes(inner) if isinstance(inner, Graph) else ()


def _reached(names: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    pending = list(names)
    found = set(pending)
    while pending:
        new = set(following(pending.pop())) - found - {""}
        found |= new
        pending += new
    return found


def _moved(node: Node, place: int) -> Sequence[str]:
    return node.outputs if node.op in _MOVING and (place == 0 or node.op == "Concat") else ()


def _by_value(node: Node, place: int) -> Sequence[str]:
    return () if node.op in ("Shape", "Size") else node.outputs


def _as_large(has_loop: bool, node: Node, place: int) -> Sequence[str]:
    """The results that grow with an operand. A comparison is small, but it may end a loop."""
    if node.op in _BOUNDED or (node.op, place) == ("Mod", 0):
        return ()
    if node.op in _COMPARING and not has_loop:
        return ()
    return node.outputs[:1] if node.op in ("MaxPool", "TopK") else node.outputs


def _is_structure(node: Node, place: int) -> bool:
    if node.op.startswith("Scatter"):
        return place == 1
    return bool(node.domain) or node.op in _SIZED or (node.op in _INDEXED and place > 0)


def _rounds(node: Node, dtypes: Mapping[str, DType | None]) -> bool:
    if node.op != "Cast":
        return node.op in ("Ceil", "Floor")
    before, after = dtypes.get(node.inputs[0]), ONNX_CODES.get(node.attributes.get("to", 0))
    return after is not None and after.kind == "integer" and (not before or bool(before.eps))
