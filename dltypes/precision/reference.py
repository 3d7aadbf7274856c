"""Run a float32 net on the samples, to learn how its outputs are to be judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.precision.net import FLOAT32, Net, Node, Wiring, Writer, add_output, attribute, op_of
from dltypes.precision.options import Narrowing
from dltypes.precision.origins import COMPARISONS, choosers_of, origin_of
from dltypes.precision.running import Outputs, Runner, blamed_on
from dltypes.precision.widening import widened
from dltypes.protocols import Array, Feeds
from dltypes.protocols.precision import Batch, Progress
from dltypes.verify.budget import Budget
from dltypes.verify.fidelity.baseline import measure_baseline
from dltypes.verify.fidelity.logits import squared_spread
from dltypes.verify.fidelity.rows import ordinary
from dltypes.verify.fidelity.ties import Margins


def with_baseline(source: Net, narrowing: Narrowing, progress: Progress) -> Budget | Finding:
    batches = [*narrowing.calibration, *narrowing.held_out]
    if narrowing.budget.baseline is not None or not batches:
        return narrowing.budget
    wide = widened(source) if narrowing.dtype else source
    fed_as = narrowing.dtype if narrowing.cast_io else None
    return measured(narrowing.budget, source, wide, batches, progress, fed_as)


def measured(
    budget: Budget,
    source: Net,
    wide: Net,
    batches: Sequence[Batch],
    progress: Progress,
    fed_as: DType | None = None,
) -> Budget | Finding:
    found = measure_baseline(_Reference(source, wide), batches, budget.limits, fed_as, progress)
    return found if isinstance(found, Finding) else replace(budget, baseline=found)


class _Reference:
    def __init__(self, source: Net, wide: Net) -> None:
        self._wiring = wiring = Wiring(wide)
        names = [value.name for value in wide.graph.output]
        steps = {name: dtype.eps for name in names if (dtype := source.dtypes.get(name))}
        self.origins = {
            name: origin_of(wiring, name, float(steps.get(name) or 0)) for name in names
        }
        self._choosers = [
            (name, node)
            for name in self.origins
            if not wide.floats([name])
            for node in choosers_of(wiring, name)
        ]
        # A tensor that is chosen from: the output that shows it.
        self._shown: dict[str, str] = {}
        self._run = Runner(wide, self._show)

    def run(self, feeds: Feeds) -> Outputs:
        return {name: array for name, array in self._run(feeds).items() if name in self.origins}

    def run_with_margins(self, batch: Batch) -> tuple[Outputs, dict[tuple[str, str], Margins]]:
        with blamed_on(batch):
            tensors = self._run(batch.load())
        margins = {}
        for name, node in self._choosers:
            operands = [tensors[self._shown[n]].astype(np.float64) for n in self._operands(node)]
            found = _margins(node, *operands) if tensors[name].size else None
            if found and found.gaps.size == tensors[name].size:
                margins[name, node.name] = found
        return {name: tensors[name] for name in self.origins}, margins

    def _operands(self, node: Node) -> list[str]:
        first, maker = node.input[0], self._wiring.producer.get(node.input[0])
        # The order of probabilities is that of their logits, whose gaps say more.
        if op_of(node) not in COMPARISONS and maker and op_of(maker) == "Softmax":
            first = maker.input[0]
        return [first, *node.input[1:]]

    def _show(self, net: Net, _: dict[str, str]) -> None:
        writer = Writer(net)
        for name in dict.fromkeys(n for _, node in self._choosers for n in self._operands(node)):
            self._shown[name] = add_output(net.graph, writer.cast(name, FLOAT32), None)
        net.graph.node.extend(writer.nodes)


def _margins(node: Node, values: Array, second: Array | None = None) -> Margins | None:
    """`second` is what the values are compared with, or the `k` of a TopK."""
    op = op_of(node)
    with np.errstate(invalid="ignore"):
        if op in COMPARISONS:
            gaps = np.abs(values - second).ravel()
            usual = gaps[ordinary(-gaps)]
            return Margins(gaps, float(np.square(usual).sum()), usual.size)
        axis = attribute(node, "axis", -1 if op == "TopK" else 0)
        if values.shape[axis] < 2:
            return None
        sign = -1 if op == "ArgMin" or not attribute(node, "largest", 1) else 1
        ranked = np.sort(np.moveaxis(-sign * values, axis, -1))
        steps = np.diff(ranked, prepend=-np.inf, append=np.inf)
        count = 1 if second is None else int(second.ravel()[0])
        # Each place is as sure as the nearer of its neighbours lets it be.
        gaps = np.fmin(steps[..., :count], steps[..., 1 : count + 1])
    squares, seen = squared_spread(sign * values, ordinary(sign * values), axis)
    return Margins(np.moveaxis(gaps, -1, axis).ravel(), squares, seen)
