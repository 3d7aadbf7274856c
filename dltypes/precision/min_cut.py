"""Add nodes to the block list where that saves Casts, by a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

from dltypes.ir.nodes import nodes_of, op_of
from dltypes.precision.block_list import BlockList
from dltypes.precision.casts import INTERFACE, Converter
from dltypes.precision.weights import is_weight, reads_weight

# A cast costs as much as leaving this many light nodes in float32.
_CAST_COST = 4
_HEAVY = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def with_fewest_casts(converter: Converter, blocked: BlockList) -> BlockList:
    """Cut between the nodes that must stay in float32 and those that carry the work."""
    wide, narrow = object(), object()
    capacity: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for x in [*converter.made, *filter(is_weight, converter.read)]:
        owners = [each for each in dict.fromkeys(converter.owners(x)) if each != INTERFACE]
        vertices = [wide if each is None or each in blocked else each for each in owners]
        if len(set(vertices)) > 1:
            # One cast serves all of a tensor's readers.
            capacity[x, "in"][x, "out"] = _CAST_COST
            for vertex in vertices:
                capacity[vertex][x, "in"] = capacity[x, "out"][vertex] = math.inf
    for node in nodes_of(converter.model.graph):
        if node.name in capacity:
            is_heavy = op_of(node) in _HEAVY or reads_weight(node)
            capacity[node.name][narrow] = math.inf if is_heavy else 1
    while narrow in (parents := _breadth_first(capacity, wide, narrow)):
        path, vertex = [], narrow
        while vertex is not wide:
            path.append((parents[vertex], vertex))
            vertex = parents[vertex]
        flow = min(capacity[a][b] for a, b in path)
        for a, b in path:
            capacity[a][b] -= flow
            capacity[b][a] += flow
    spared = (vertex for vertex in parents if isinstance(vertex, str))
    return dict.fromkeys(spared, "it lies between float32 nodes") | blocked


def _breadth_first(
    capacity: Mapping[Hashable, Mapping[Hashable, float]], start: Hashable, goal: Hashable
) -> dict[Hashable, Hashable]:
    parents, queue = {start: start}, deque([start])
    while queue and goal not in parents:
        vertex = queue.popleft()
        for other, left in capacity[vertex].items():
            if left > 0 and other not in parents:
                parents[other] = vertex
                queue.append(other)
    return parents
