"""Calibration: measure each tensor's range inside the graph, so that no tensor has to be kept."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import Builder, unused_name
from dltypes.ir.dtypes import FLOAT32, dtype_of, dtypes_of
from dltypes.ir.nodes import op_of, operand, subgraphs_of
from dltypes.precision.graph import CONTROL_FLOW, add_output
from dltypes.precision.runner import Outputs, Runner, running_on
from dltypes.protocols import Array, Feeds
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
    def is_observed(self) -> bool:
        return self.low <= self.high or self.has_nan

    @property
    def peak(self) -> float:
        """Return the largest magnitude among the ends that are finite."""
        return max((abs(end) for end in (self.low, self.high) if math.isfinite(end)), default=0.0)

    def __or__(self, other: Range) -> Range:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, self.has_nan or other.has_nan)


Ranges = dict[str, Range]


def merged(a: Mapping[str, Range], b: Mapping[str, Range]) -> Ranges:
    return {name: a.get(name, Range()) | each for name, each in b.items()}


def sum_of(mean: str) -> str:
    """Return the name under which the range of the sum behind a mean is given."""
    return f"\0{mean}"


class Calibrator:
    """Runs a model, and gives the range of each float tensor before it is rounded."""

    def __init__(self, model: ir.Model) -> None:
        self._keys: list[_Key] = []
        self._output = ""

        def instrument(new: Builder, unrounded: dict[ir.Value, ir.Value]) -> None:
            observers = _Observers(new, dtypes_of(model).keys(), unrounded)
            self._keys, vector = observers.add(new.graph)
            if vector:
                self._output = add_output(new.graph, vector, [len(self._keys)])

        self._run = Runner(model, instrument)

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


class _Observers:
    """Adds the nodes that reduce all the tensors of a graph and its subgraphs to one vector."""

    def __init__(
        self, new: Builder, names: Collection[str], unrounded: Mapping[ir.Value, ir.Value]
    ) -> None:
        self._new, self._names, self._unrounded = new, names, unrounded
        self._flat = new.constant(np.array([-1]))

    def add(self, graph: ir.Graph) -> tuple[list[_Key], ir.Value | None]:
        """Every measure is one that a maximum combines: the top, minus the bottom, and any NaN."""
        new, keys, parts = self._new, [], []
        if tensors := dict(self._tensors(graph)):
            flat = [new("Reshape", x, self._flat) for x in tensors.values()]
            tops, bottoms, sums = (
                new("Concat", *(new(op, x) for x in flat), axis=0)
                for op in ("ReduceMax", "ReduceMin", "ReduceSum")
            )
            parts += [tops, new("Neg", bottoms), new.cast(new("IsNaN", sums), FLOAT32)]
            keys += [(name, measure) for measure in range(3) for name in tensors]
        for node in [node for node in graph if op_of(node) in CONTROL_FLOW]:
            inner, vector = self._add_inside(node)
            keys += inner
            parts += [vector] if vector else []
        return keys, new("Concat", *parts, axis=0) if parts else None

    def _tensors(self, graph: ir.Graph) -> Iterator[tuple[str, ir.Value]]:
        new = self._new
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if (name := str(value.name)) in self._names and dtype_of(value) is FLOAT32:
                yield name, (x := self._unrounded.get(value, value))
                if (node := x.producer()) and op_of(node) == "ReduceMean":
                    sizes = (new.cast(new("Size", each), FLOAT32) for each in (operand(node), x))
                    yield sum_of(name), new("Mul", x, new("Div", *sizes))

    def _add_inside(self, node: ir.Node) -> tuple[list[_Key], ir.Value | None]:
        new, found = self._new, []
        for graph in subgraphs_of(node):
            with new.inside(graph):
                found.append((graph, *self.add(graph)))
        if not (keys := [key for _, own, _ in found for key in own]):
            return [], None
        for graph, *_ in found:
            parts = [v if g is graph else _unobserved(len(own)) for g, own, v in found if v]
            with new.inside(graph):
                add_output(graph, new("Concat", *parts, axis=0), [len(keys)])
        node.resize_outputs(len(node.outputs) + 1)
        result = node.outputs[-1]
        result.name = unused_name("measures", new.taken)
        if node.op_type == "If":
            return keys, result
        for key in {"scan_output_axes", "scan_output_directions"} & node.attributes.keys():
            node.attributes[key] = ir.AttrInt64s(key, [*node.attributes[key].value, 0])
        steps = new("Reshape", result, np.array([-1, len(keys)]))
        rows = new("Concat", steps, _unobserved(1, len(keys)), axis=0)
        if new.graph.opset_imports[""] >= 18:
            return keys, new("ReduceMax", rows, np.array([0]), keepdims=0)
        return keys, new("ReduceMax", rows, axes=[0], keepdims=0)


def _unobserved(*shape: int) -> Array:
    return np.full(shape, -np.inf, np.float32)


def calibrate(model: ir.Model, batches: Iterable[Batch]) -> Ranges:
    calibrator, ranges = Calibrator(model), Ranges()
    for batch in batches:
        with running_on(batch):
            ranges = merged(ranges, calibrator(batch.load())[1])
    return ranges
