"""Find layers that an exporter wrote as several nodes, so that a target may use its own kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from onnx import helper

from dltypes.ir.dataflow import LINEAR, SUMMING
from dltypes.lowering import sizes
from dltypes.lowering.graph import Graph, Node
from dltypes.lowering.primitives import target
from dltypes.lowering.rules import RULES
from dltypes.lowering.tensor import Tensor, fused

# An op with its inputs, or a variable, which matches any value.
Pattern = tuple[Any, ...] | str
_COMMUTATIVE = ("Add", "Mul")


class Match(NamedTuple):
    names: Mapping[str, str]
    nodes: tuple[Node, ...]


def _number(x: Tensor) -> float:
    return x.numbers()[0] if x.is_constant and not x.rank else math.nan


def _linear(match: Match, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor | None:
    is_layer = x.is_float and x.rank > 1 and (weights.rank, bias.rank) == (2, 1)
    if not is_layer or "linear" not in target.get().fused:
        return None
    if result := fused("linear", [x, weights, bias]):
        return result
    # The target's kernel may take only a matrix.
    if not (sizes.is_fixed(depth := x.shape[-1]) and depth):
        return None
    rows = fused("linear", [x.reshape([-1, depth]), weights, bias])
    return rows and rows.reshape([*x.shape[:-1], weights.shape[1]])


def _gelu(match: Match, x: Tensor, root: Tensor, one: Tensor, half: Tensor) -> Tensor | None:
    is_gelu = abs(_number(root) - 2**0.5) < 1e-7 and (_number(one), _number(half)) == (1, 0.5)
    return fused("gelu", [x], "none", match.nodes[0].is_only_summed) if is_gelu else None


def _layer_norm(match: Match, x: Tensor, **given: Tensor) -> Tensor | None:
    means = [node for node in match.nodes if node.op == "ReduceMean"]
    is_last = all(n.get("axes") in ([-1], [x.rank - 1]) and n.get("keepdims", 1) for n in means)
    epsilon = _number(given["epsilon"])
    if not (is_last and x.is_float and _number(given["two"]) == 2 and epsilon >= 0):
        return None
    return fused("layer_norm", [x, given["scale"], given["bias"]], x.rank - 1, epsilon)


def _max_pool(
    match: Match, x: Tensor, low: Tensor, high: Tensor, **scales: Tensor
) -> Tensor | None:
    """An export subtracts an average of zeros, to carry the NaN that ONNX Runtime's kernel skips.
    A target's own max pool carries it already."""
    pool, average = (next(n for n in match.nodes if n.op == op) for op in _POOLS)
    is_same = all(pool.get(key) == average.get(key) for key in _WINDOW)
    is_plain = {*pool.get("dilations", ()), *average.get("dilations", ())} <= {1}
    is_zero = _number(low) == _number(high) == 0
    is_undone = not scales or (_number(scales["half"]), _number(scales["two"])) == (0.5, 2)
    if not (is_same and is_plain and is_zero and is_undone) or pool.wants(1):
        return None
    return RULES["MaxPool"].lower(pool, x) if "max_pool" in target.get().fused else None


_POOLS = ("MaxPool", "AveragePool")
_WINDOW = ("auto_pad", "ceil_mode", "kernel_shape", "pads", "strides")
_NAN_OR_ZERO = ("AveragePool", ("Clip", "x", "low", "high"))
_DEVIATION = ("Sub", "x", ("ReduceMean", "x"))
_SPREAD = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _DEVIATION, "two")), "epsilon"))
_GATE = ("Add", ("Erf", ("Div", "x", "root")), "one")
_PATTERNS: list[tuple[Pattern, Callable[..., Tensor | None]]] = [
    (("Add", ("Mul", ("Div", _DEVIATION, _SPREAD), "scale"), "bias"), _layer_norm),
    (("Mul", ("Mul", "x", _GATE), "half"), _gelu),
    (("Mul", "x", ("Mul", _GATE, "half")), _gelu),
    (("Add", ("MatMul", "x", "weights"), "bias"), _linear),
    (("Sub", ("MaxPool", "x"), _NAN_OR_ZERO), _max_pool),
    (("Sub", ("Mul", ("MaxPool", ("Mul", "x", "half")), "two"), _NAN_OR_ZERO), _max_pool),
]
_ROOTS = {pattern[0] for pattern, _ in _PATTERNS}


class Fusion(Node):
    """Stands for the nodes of `body`, which run where the target has no kernel that fits."""

    def __init__(
        self, match: Match, kernel: Callable[..., Tensor | None], nodes: list[Node]
    ) -> None:
        last, inputs = nodes[-1], list(match.names.values())
        super().__init__(helper.make_node(last.op, inputs, last.outputs, last.name), last.context)
        self.body = Graph(inputs, last.outputs, nodes, {})
        self._match, self._kernel = match, kernel

    def by_kernel(self, values: list[Any]) -> Tensor | None:
        return self._kernel(self._match, **dict(zip(self._match.names, values, strict=True)))


def _mark_summed(graph: Graph) -> None:
    exposed = set(graph.outputs)
    for node in reversed(graph.nodes):
        node.is_only_summed = exposed.isdisjoint(node.outputs)
        # ONNX Runtime's own products have names such as MatMulNBits and FusedGemm.
        sums = "MatMul" in node.op or node.op.removeprefix("Fused") in SUMMING
        if not (sums or (node.op in LINEAR and node.is_only_summed)):
            exposed.update(node.reads)


def with_fusions(graph: Graph) -> Graph:
    _mark_summed(graph)
    producers = {node.outputs[0]: node for node in graph.nodes if not node.domain}
    uses = Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs])
    places = {node: place for place, node in enumerate(graph.nodes)}
    nodes: dict[Node, Node | None] = {node: node for node in graph.nodes}
    for root in graph.nodes:
        for pattern, kernel in _PATTERNS if root.op in _ROOTS else ():
            for match in _matches(pattern, root.outputs[0], Match({}, ()), producers):
                members = sorted(set(match.nodes), key=places.__getitem__)
                inside = Counter(name for node in members for name in node.reads)
                made = [node.outputs[0] for node in members[:-1]]
                is_closed = all(
                    uses[n] == inside[n] and n not in match.names.values() for n in made
                )
                if is_closed and all(nodes[node] is node for node in members):
                    nodes |= dict.fromkeys(members) | {root: Fusion(match, kernel, members)}
    return Graph(graph.inputs, graph.outputs, [*filter(None, nodes.values())], graph.constants)


def _matches(
    pattern: Pattern, name: str, so_far: Match, producers: Mapping[str, Node]
) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.names.get(pattern, name) == name:
            yield so_far._replace(names={**so_far.names, pattern: name})
        return
    (op, *parts), node = pattern, producers.get(name)
    if node is None or (node.op, len(node.inputs)) != (op, len(parts)):
        return
    for inputs in [node.inputs, node.inputs[::-1]] if op in _COMMUTATIVE else [node.inputs]:
        found = [so_far._replace(nodes=(*so_far.nodes, node))]
        for part, given in zip(parts, inputs, strict=True):
            found = [more for each in found for more in _matches(part, given, each, producers)]
        yield from found
