"""A net as the `Runnable` that inputs are made for, and that results are compared with."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dltypes.precision.net import MOVERS, Net, Wiring, attribute, op_of
from dltypes.precision.running import Runner
from dltypes.precision.widening import widened
from dltypes.protocols import Array, Feeds, WithoutHints


def runnable(net: Net, widen: bool) -> _Runnable:
    return _Runnable(widened(net) if widen else net)


class _Runnable(WithoutHints):
    def __init__(self, net: Net) -> None:
        self._net = net

    @cached_property
    def _run(self) -> Runner:
        return Runner(self._net)

    def run(self, feeds: Feeds, /) -> list[Array]:
        return [
            np.asarray(array, dtype.to("numpy")) if dtype and dtype.kind != "string" else array
            for name, array in self._run(feeds).items()
            for dtype in [self._net.dtypes.get(name)]
        ]

    def index_limits(self) -> Mapping[str, int]:
        net, wiring, limits = self._net, Wiring(self._net), dict[str, int]()
        for node in wiring.nodes:
            if op_of(node) == "Gather" and node.input[0] in net.weights:
                rows = net.weights[node.input[0]].shape[attribute(node, "axis", 0)]
                name = node.input[1]
                while name in wiring.producer and op_of(wiring.producer[name]) in (*MOVERS, "Cast"):
                    name = wiring.producer[name].input[0]
                limits[name] = min(rows, limits.get(name, rows))
        return limits
