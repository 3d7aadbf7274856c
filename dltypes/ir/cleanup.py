"""Passes that simplify a graph that was put together from parts, and name what is in it."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dltypes.ir.builder import bypass, unused_name
from dltypes.ir.dataflow import is_only_summed
from dltypes.ir.folding import fold_constants
from dltypes.ir.nodes import nodes_of, operand, subgraphs_of


class _Named(Protocol):
    @property
    def name(self) -> str: ...


# What a caller notes about a value, such as where in the source model it comes from.
Tag = TypeVar("Tag", bound=_Named)

# Not an op of ONNX's. Its first input is right at every value. Its second is cheaper, and as right
# wherever the result is only summed.
EITHER = "Either"


def clean_up(
    model: ir.Model, initializers: Sequence[ir.Value], tags: dict[ir.Value, Tag]
) -> dict[ir.Value, Tag]:
    """Return the tags of the main graph's inner values that remain, and name those after them."""
    taken = {str(value.name) for value in model.graph.inputs}
    _make_unique(initializers, taken)
    for value in initializers:
        model.graph.register_initializer(value)
    _simplify(model, tags)
    inner = {value for node in model.graph for value in node.outputs if not value.is_graph_output()}
    tags = {value: tag for value, tag in tags.items() if value in inner}
    for value, tag in tags.items():
        value.name = tag.name
    # They come first, so that no other takes their names. NameFixPass goes by graph order.
    _make_unique(tags, taken)
    for graph in model.graphs():
        own = () if graph is model.graph else (*graph.inputs, *graph.initializers.values())
        values = (*own, *(value for node in graph for value in node.outputs))
        _make_unique((value for value in values if value not in tags), taken)
    _make_unique((node for graph in model.graphs() for node in graph), set())
    return tags


def _simplify(model: ir.Model, tags: dict[ir.Value, Tag]) -> None:
    """Remove Identity, Either and dead nodes, and fold constants.

    A value's tag moves to the value that replaces it, which IdentityEliminationPass cannot do.
    """

    def remove(node: ir.Node, source: ir.Value) -> None:
        if node.outputs[0] in tags:
            tags.setdefault(source, tags.pop(node.outputs[0]))
        bypass(node, source)

    RemoveUnusedNodesPass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
            remove(node, operand(node))
    for node in reversed(list(model.graph.all_nodes())):
        if node.op_type == EITHER:
            remove(node, operand(node, 1 if is_only_summed(node.outputs[0]) else 0))
    RemoveUnusedNodesPass()(model)
    for node, result in fold_constants(model):
        tags.pop(result, None)  # It has other elements now.
        remove(node, result)
    RemoveUnusedNodesPass()(model)


def _make_unique(named: Iterable[ir.Value | ir.Node], taken: set[str]) -> None:
    for each in named:
        stem = each.name or (each.op_type if isinstance(each, ir.Node) else "value")
        each.name = unused_name(stem, taken, start=len(taken))


def clear_value_info(model: ir.Model, typed: Collection[str] = ()) -> None:
    """Forget what is stated of the intermediate tensors, but for the dtypes of those in `typed`."""
    for value in (value for node in nodes_of(model.graph) for value in node.outputs):
        if not value.is_graph_output():
            value.shape = value.doc_string = None
            value.metadata_props.clear()
            if value.name not in typed:
                value.type = None


def sorted_nodes(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Sort topologically, always taking the first node that is ready, unlike `Graph.sort`."""
    places, sorter = {node: i for i, node in enumerate(nodes)}, graphlib.TopologicalSorter[int]()
    for node, place in places.items():
        readers = [node, *(inner for graph in subgraphs_of(node) for inner in nodes_of(graph))]
        sources = (source for reader in readers for source in reader.predecessors())
        sorter.add(place, *{places[source] for source in sources if source in places})
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        yield nodes[place]
