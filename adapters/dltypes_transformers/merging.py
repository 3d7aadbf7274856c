"""Make one traced decoder serve the first step and the later ones, as `use_cache_branch` says.

Optimum puts a whole decoder into each branch of an If. Here only the cache goes through one, so
the model is traced once, and its weights stay in the main graph, where a quantizer finds them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dltypes.errors import RunError
from dltypes.ir.builder import Builder
from dltypes_transformers.wrappers import FLAG, PAST, PRESENT


def add_cache_branch(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """`inputs` and `outputs` are the names that the graph's own will have."""
    graph = model.graph
    given = dict(zip(inputs, graph.inputs, strict=True))
    made = dict(zip(outputs, graph.outputs, strict=True))
    new, flag, states = Builder(graph), given[FLAG], given["encoder_hidden_states"]

    pasts = [x for name, x in given.items() if name.startswith(PAST) and ".decoder." in name]
    with new.inside(kept := _branch("with_past")):
        kept.outputs.extend(new("Identity", x) for x in pasts)
    with new.inside(emptied := _branch("without_past")):
        emptied.outputs.extend(new("Slice", x, *np.array([[0], [0], [2]])) for x in pasts)
    _choose(new, flag, kept, emptied, pasts)

    names = [name for name in made if name.startswith(PRESENT) and ".encoder." in name]
    cached = [given[name.replace(PRESENT, PAST, 1)] for name in names]
    computed = [made[name] for name in names]
    with new.inside(reused := _branch("cached_cross_attention")):
        reused.outputs.extend(new("Identity", x) for x in cached)
    with new.inside(fresh := _branch("new_cross_attention")):
        fresh.outputs.extend(_copies(new, computed, states))
    # A cache of another length is not this input's, and the first step passes an empty one.
    fits = new(
        "Equal", new("Shape", cached[0], start=2, end=3), new("Shape", states, start=1, end=2)
    )
    _choose(new, new("And", flag, fits), reused, fresh, computed)
    graph.sort()
    RemoveUnusedNodesPass()(model)
    _forget_shapes(graph)


def _branch(name: str) -> ir.Graph:
    return ir.Graph((), (), nodes=(), name=name)


def _choose(
    new: Builder,
    condition: ir.Value,
    then: ir.Graph,
    otherwise: ir.Graph,
    replaced: Sequence[ir.Value],
) -> None:
    """Add an If, and let the main graph read its results in place of `replaced`."""
    results = [new.value(f"{x.name}_chosen") for x in replaced]
    for x, *values in zip(replaced, results, then.outputs, otherwise.outputs, strict=True):
        for value in values:
            value.type = x.type
    for old, result in zip(replaced, results, strict=True):
        for node, index in old.uses():
            if node.graph is new.graph:
                node.replace_input_with(index, result)
        for index, output in enumerate(new.graph.outputs):
            if output is old:
                new.graph.outputs[index] = result
    new.add("If", [condition], results, {"then_branch": then, "else_branch": otherwise})
    new.insert_first(new.graph)


def _copies(new: Builder, values: Sequence[ir.Value], states: ir.Value) -> list[ir.Value]:
    """Copy the nodes that compute `values` from the encoder's states."""
    needed, waiting = set(), list(values)
    while waiting:
        if (node := waiting.pop().producer()) is not None and node not in needed:
            needed.add(node)
            waiting += filter(None, node.inputs)
    copies: dict[ir.Value | None, ir.Value] = {states: states}
    for node in new.graph:
        if node in needed and any(x in copies for x in node.inputs):
            results = [new.value(f"{x.name}_first") for x in node.outputs]
            for old, result in zip(node.outputs, results, strict=True):
                result.type, copies[old] = old.type, result
            operands = [copies.get(x, x) for x in node.inputs]
            new.add(node.op_type, operands, results, node.attributes)
            new.pending[-1].metadata_props.update(node.metadata_props)
    if not all(value in copies for value in values):
        raise RunError("the cache of its cross-attention does not come from the encoder")
    return [new("Identity", copies[value]) for value in values]


def _forget_shapes(graph: ir.Graph) -> None:
    """The tracer's shapes hold only where the past is kept."""
    for node in graph:
        for value in node.outputs:
            if value.shape is not None and value.shape.is_dynamic() and not value.is_graph_output():
                value.shape = None
