"""Judge a graph in float16 or bfloat16, and convert it to those or to int8."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dltypes.protocols import Array, Feeds, WithoutHints
from dltypes.protocols.precision import GraphFile
from dltypes_onnx.precision import files
from dltypes_onnx.precision.converting import narrow
from dltypes_onnx.precision.net import MOVERS, Net, Wiring, attribute, op_of
from dltypes_onnx.precision.running import Runner
from dltypes_onnx.precision.verdict import judge
from dltypes_onnx.precision.widening import widened

__all__ = ["judge", "load", "narrow", "runnable"]

# The first that has every op with which tensors are measured.
_OPSET = 11


def load(file: GraphFile) -> Net:
    return files.at_opset(files.load(file), _OPSET)


def runnable(net: Net, widen: bool) -> _Runnable:
    return _Runnable(widened(net) if widen else net)


class _Runnable(WithoutHints):
    def __init__(self, net: Net) -> None:
        self._net = net

    @cached_property
    def _run(self) -> Runner:
        return Runner(self._net)

    def run(self, feeds: Feeds, /) -> list[Array]:
        outputs, dtypes = self._run(feeds).items(), self._net.dtypes
        return [
            np.asarray(a, dtypes[n].to("numpy")) if self._net.floats([n]) else a for n, a in outputs
        ]

    def index_limits(self) -> Mapping[str, int]:
        net, wiring, limits = self._net, Wiring(self._net), dict[str, int]()
        for node in wiring.nodes:
            if op_of(node) == "Gather" and node.input[0] in net.weights:
                rows, name = (
                    net.weights[node.input[0]].shape[attribute(node, "axis", 0)],
                    node.input[1],
                )
                while name in wiring.producer and op_of(wiring.producer[name]) in (*MOVERS, "Cast"):
                    name = wiring.producer[name].input[0]
                limits[name] = min(rows, limits.get(name, rows))
        return limits
