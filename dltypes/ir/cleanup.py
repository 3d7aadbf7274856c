"""Remove what stitching left in a model, and give everything one name."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

import onnx_ir as ir
from onnx_ir.passes import common

from dltypes.ir.dataflow import is_only_summed
from dltypes.ir.folding import fuse


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Site = TypeVar("Site", bound=_Named)

# Not an op of ONNX's. Its first input is right at every value. Its second is cheaper, and as right
# wherever the result is only summed.
EITHER = "Either"


def tidy(model: ir.Model, initializers: Sequence[ir.Value], sites: dict[ir.Value, Site]) -> None:
    """`sites` is left with the values that remain."""
    taken = {str(value.name) for value in model.graph.inputs}
    for value in initializers:
        value.name = _unused(str(value.name), taken)
        model.graph.register_initializer(value)
    common.RemoveUnusedNodesPass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
            _bypass(node, node.inputs[0], sites)
    for node in reversed(list(model.graph.all_nodes())):
        if node.op_type == EITHER:
            _bypass(node, node.inputs[1 if is_only_summed(node.outputs[0]) else 0], sites)
    common.RemoveUnusedNodesPass()(model)
    fuse(model, sites)
    common.RemoveUnusedNodesPass()(model)
    made = {value for node in model.graph for value in node.outputs}
    for value in list(sites):
        if value in made and not value.is_graph_output():
            value.name = sites[value].name
        else:
            del sites[value]
    _name(model, taken, sites)


def _bypass(node: ir.Node, source: ir.Value | None, sites: dict[ir.Value, Site]) -> None:
    assert source is not None and node.graph is not None
    if (result := node.outputs[0]) in sites:
        sites.setdefault(source, sites.pop(result))
    result.replace_all_uses_with(source)
    node.graph.remove(node, safe=True)


def _name(model: ir.Model, taken: set[str], sites: dict[ir.Value, Site]) -> None:
    """A value that has a site keeps its name, so that no other takes it."""
    names: set[str] = set()
    for value in sites:
        value.name = _unused(str(value.name), taken)
    for graph in model.graphs():
        own = () if graph is model.graph else (*graph.inputs, *graph.initializers.values())
        for value in (*own, *(value for node in graph for value in node.outputs)):
            if value not in sites:
                value.name = _unused(value.name or "value", taken)
            # tf2onnx's shapes are at times wrong, and its names for dims mean nothing.
            if value.producer() and not value.is_graph_output():
                value.shape = value.type = None
        for node in graph:
            node.name = _unused(node.name or node.op_type, names)


def _unused(name: str, taken: set[str]) -> str:
    if name in taken:
        name = next(n for i in range(len(taken), 1 << 62) if (n := f"{name}_{i}") not in taken)
    taken.add(name)
    return name


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from _reads(inner)


def in_order(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """Each node after those that it reads. `Graph.sort` needs the enclosing graphs finished."""
    places: dict[ir.Node | None, int] = {node: index for index, node in enumerate(nodes)}
    readers: list[list[int]] = [[] for _ in nodes]
    missing = []
    for index, node in enumerate(nodes):
        sources = {places[v.producer()] for v in _reads(node) if v.producer() in places}
        missing.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = [index for index, count in enumerate(missing) if not count]
    while ready:
        yield nodes[index := heapq.heappop(ready)]
        for reader in readers[index]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, reader)
