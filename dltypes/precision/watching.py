"""Measure tensors inside the graph, subgraphs included, so that none has to be kept."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from dltypes.precision.net import (
    CONTROL,
    FLOAT32,
    Graph,
    Net,
    Node,
    Writer,
    add_output,
    op_of,
    subgraphs_of,
)
from dltypes.precision.running import Outputs, Runner, blamed_on
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch

# A tensor, and which of its measures.
_Key = tuple[str, int]


@dataclass(frozen=True)
class Range:
    """The default is that of a tensor that never had a value."""

    low: float = math.inf
    high: float = -math.inf
    has_nan: bool = False

    @property
    def is_seen(self) -> bool:
        return self.low <= self.high or self.has_nan

    @property
    def peak(self) -> float:
        """Of the ends that are finite."""
        return max((abs(end) for end in (self.low, self.high) if math.isfinite(end)), default=0.0)

    def __or__(self, other: Range) -> Range:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, self.has_nan or other.has_nan)


Ranges = dict[str, Range]


def merged(a: Mapping[str, Range], b: Mapping[str, Range]) -> Ranges:
    return {name: a.get(name, Range()) | each for name, each in b.items()}


def sum_of(mean: str) -> str:
    """The name under which the range of the sum behind a mean is given."""
    return f"\0{mean}"


class Watcher:
    """Runs a net, and gives the range of each float tensor before it is rounded."""

    def __init__(self, net: Net) -> None:
        self._wanted = set(net.dtypes)
        self._keys: list[_Key] = []
        self._output = ""
        self._run = Runner(net, self._extend)

    def __call__(self, feeds: Feeds) -> tuple[Outputs, Ranges]:
        outputs = self._run(feeds)
        values = np.nan_to_num(
            outputs.pop(self._output, []), nan=-np.inf, posinf=np.inf, neginf=-np.inf
        )
        found = dict(zip(self._keys, values.tolist(), strict=True))
        names = (name for name, measure in self._keys if measure == 0)
        ends = {name: (-found[name, 1], found[name, 0]) for name in names}
        # NaN is found by a sum, which the two infinities also make NaN.
        return outputs, {
            name: Range(*pair, found[name, 2] > 0 and pair != (-math.inf, math.inf))
            for name, pair in ends.items()
        }

    def _extend(self, net: Net, unrounded: dict[str, str]) -> None:
        self._net, self._named = net, {before: name for name, before in unrounded.items()}
        self._rounded = unrounded.keys()
        self._flat = Writer(net).integers(-1)
        self._keys, vector = self._watch(net.graph)
        self._output = add_output(net.graph, vector, [len(self._keys)]) if vector else ""
        del self._net

    def _watch(self, graph: Graph) -> tuple[list[_Key], str | None]:
        """Every measure is one that a maximum combines: the top, minus the bottom, and any NaN."""
        writer, keys, parts = Writer(self._net), [], []
        tensors = dict(self._tensors(graph, writer))
        if tensors:
            flat = [writer.add("Reshape", [name, self._flat]) for name in tensors.values()]
            tops, bottoms, sums = (
                writer.add("Concat", [writer.add(op, [name]) for name in flat], axis=0)
                for op in ("ReduceMax", "ReduceMin", "ReduceSum")
            )
            nans = writer.cast(writer.add("IsNaN", [sums]), FLOAT32)
            parts += [tops, writer.add("Neg", [bottoms]), nans]
            keys += [(name, measure) for measure in range(3) for name in tensors]
        for node in [node for node in graph.node if op_of(node) in CONTROL]:
            inner, vector = self._watch_inside(node, writer)
            keys += inner
            parts += [vector] if vector else []
        result = writer.add("Concat", parts, axis=0) if parts else None
        graph.node.extend(writer.nodes)
        return keys, result

    def _tensors(self, graph: Graph, writer: Writer) -> Iterator[tuple[str, str]]:
        def is_watched(tensor: str) -> bool:
            is_wanted = self._named.get(tensor, tensor) in self._wanted
            return (
                is_wanted
                and tensor not in self._rounded
                and self._net.dtypes.get(tensor) is FLOAT32
            )

        yield from ((value.name, value.name) for value in graph.input if is_watched(value.name))
        for node in graph.node:
            for tensor in filter(is_watched, node.output):
                yield (name := self._named.get(tensor, tensor)), tensor
                if op_of(node) == "ReduceMean":
                    sizes = (
                        writer.cast(writer.add("Size", [x]), FLOAT32)
                        for x in (node.input[0], tensor)
                    )
                    yield sum_of(name), writer.add("Mul", [tensor, writer.add("Div", list(sizes))])

    def _watch_inside(self, node: Node, writer: Writer) -> tuple[list[_Key], str | None]:
        found = [(graph, *self._watch(graph)) for graph in subgraphs_of(node)]
        keys = [key for _, own, _ in found for key in own]
        if not keys:
            return [], None

        def nothing(*shape: int) -> str:
            return self._net.constant("unseen", np.full(shape, -np.inf, np.float32))

        for graph, *_ in found:
            inner = Writer(self._net)
            parts = [v if g is graph else nothing(len(own)) for g, own, v in found if v]
            add_output(graph, inner.add("Concat", parts, axis=0), [len(keys)])
            graph.node.extend(inner.nodes)
        node.output.append(result := self._net.fresh("measures"))
        if node.op_type == "If":
            return keys, result
        for entry in node.attribute:
            if entry.name in ("scan_output_axes", "scan_output_directions"):
                entry.ints.append(0)
        steps = writer.add("Reshape", [result, writer.integers(-1, len(keys))])
        rows = writer.add("Concat", [steps, nothing(1, len(keys))], axis=0)
        if self._net.opsets[""] >= 18:
            return keys, writer.add("ReduceMax", [rows, writer.integers(0)], keepdims=0)
        return keys, writer.add("ReduceMax", [rows], axes=[0], keepdims=0)


def ranges_over(watcher: Watcher, batches: Iterable[Batch]) -> Ranges:
    ranges = Ranges()
    for batch in batches:
        with blamed_on(batch):
            ranges = merged(ranges, watcher(batch.load())[1])
    return ranges
