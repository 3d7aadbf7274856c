"""Which more nodes had better stay in float32, to save casts."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

from dltypes.precision.narrowing import INTERFACE, Ends
from dltypes.precision.net import Wiring, op_of
from dltypes.precision.placing import Reasons

# A cast costs as much as leaving this many light nodes in float32.
_CAST_COST = 4
_HEAVY = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def with_fewest_casts(wiring: Wiring, ends: Ends, reasons: Mapping[str, str]) -> Reasons:
    """A minimum cut between the nodes that must be wide and those that carry the work."""
    wide, narrow = object(), object()
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for name in [*ends.made, *(name for name in ends.read if wiring.net.is_weight(name))]:
        leaders = [each for each in dict.fromkeys(ends.leaders(name)) if each != INTERFACE]
        vertices = [wide if each is None or each in reasons else each for each in leaders]
        if len(set(vertices)) > 1:
            # One cast serves all of a tensor's readers.
            room[name, "in"][name, "out"] = _CAST_COST
            for vertex in vertices:
                room[vertex][name, "in"] = room[name, "out"][vertex] = math.inf
    for node in wiring.nodes:
        if node.name in room:
            is_heavy = op_of(node) in _HEAVY or wiring.net.reads_weight(node)
            room[node.name][narrow] = math.inf if is_heavy else 1
    while narrow in (parents := _reach(room, wide, narrow)):
        path, vertex = [], narrow
        while vertex is not wide:
            path.append((parents[vertex], vertex))
            vertex = parents[vertex]
        flow = min(room[a][b] for a, b in path)
        for a, b in path:
            room[a][b] -= flow
            room[b][a] += flow
    spared = (vertex for vertex in parents if isinstance(vertex, str))
    return dict.fromkeys(spared, "it lies between float32 nodes") | dict(reasons)


def _reach(
    room: Mapping[Hashable, Mapping[Hashable, float]], start: Hashable, goal: Hashable
) -> dict[Hashable, Hashable]:
    parents, queue = {start: start}, deque([start])
    while queue and goal not in parents:
        vertex = queue.popleft()
        for other, left in room[vertex].items():
            if left > 0 and other not in parents:
                parents[other] = vertex
                queue.append(other)
    return parents
