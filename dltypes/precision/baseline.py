"""Run the float32 model on the samples, to learn how its outputs are to be judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, dtype_of, is_float
from dltypes.ir.nodes import attribute, op_of, operand, values_of
from dltypes.precision.graph import add_output, data_dependent
from dltypes.precision.options import Narrowing
from dltypes.precision.origins import COMPARISONS, decisions_of, origin_of
from dltypes.precision.runner import Outputs, Runner, running_on
from dltypes.precision.upcasting import in_float32
from dltypes.protocols import Array, Feeds
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress
from dltypes.verify.budget import Budget
from dltypes.verify.fidelity.baseline import by_logits, measure_baseline
from dltypes.verify.fidelity.logits import squared_spread
from dltypes.verify.fidelity.rows import ordinary
from dltypes.verify.fidelity.ties import Margins


def with_baseline(source: ir.Model, narrowing: Narrowing) -> Budget | Finding:
    batches = [*narrowing.calibration, *narrowing.held_out]
    if narrowing.budget.baseline is not None or not batches:
        return narrowing.budget
    wide = in_float32(source) if narrowing.dtype else source
    fed_as = narrowing.dtype if narrowing.cast_io else None
    return add_baseline(narrowing.budget, source, wide, batches, fed_as)


def add_baseline(
    budget: Budget,
    source: ir.Model,
    wide: ir.Model,
    batches: Sequence[Batch],
    fed_as: DType | None = None,
) -> Budget | Finding:
    found = measure_baseline(_Reference(source, wide), batches, budget.limits, fed_as, progress)
    if isinstance(found, Finding):
        return found
    return replace(budget, baseline=by_logits(found) if budget.by_logits else found)


class _Reference:
    def __init__(self, source: ir.Model, wide: ir.Model) -> None:
        from_data, outputs = data_dependent(wide), {str(y.name): y for y in wide.graph.outputs}
        eps = {y.name: float(own.eps or 0) for y in source.graph.outputs if (own := dtype_of(y))}
        self.origins = {n: origin_of(y, from_data, eps.get(n, 0.0)) for n, y in outputs.items()}
        labels = ((name, y) for name, y in outputs.items() if not is_float(y))
        self._decisions = [(n, node) for n, y in labels for node in decisions_of(y, from_data)]
        # An operand of a decision: the output that shows it.
        self._exposed: dict[str, str] = {}
        self._run = Runner(wide, self._expose)

    def run(self, feeds: Feeds) -> Outputs:
        return {name: array for name, array in self._run(feeds).items() if name in self.origins}

    def run_with_margins(self, batch: Batch) -> tuple[Outputs, dict[tuple[str, str], Margins]]:
        with running_on(batch):
            tensors = self._run(batch.load())
        margins = {}
        for name, node in self._decisions:
            operands = [tensors[self._exposed[n]].astype(np.float64) for n in _operands(node)]
            found = _margins(node, *operands) if tensors[name].size else None
            if found and found.gaps.size == tensors[name].size:
                margins[name, str(node.name)] = found
        return {name: tensors[name] for name in self.origins}, margins

    def _expose(self, new: Builder, _: object) -> None:
        tensors = values_of(new.graph)
        for name in dict.fromkeys(n for _, node in self._decisions for n in _operands(node)):
            self._exposed[name] = add_output(new.graph, new.cast(tensors[name], FLOAT32))


def _operands(node: ir.Node) -> list[str]:
    first, producer = operand(node), operand(node).producer()
    # The order of probabilities is that of their logits, whose gaps say more.
    if op_of(node) not in COMPARISONS and producer and op_of(producer) == "Softmax":
        first = operand(producer)
    return [str(x.name) for x in (first, *node.inputs[1:]) if x]


def _margins(node: ir.Node, values: Array, second: Array | None = None) -> Margins | None:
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
    squares, counted = squared_spread(sign * values, ordinary(sign * values), axis)
    return Margins(np.moveaxis(gaps, -1, axis).ravel(), squares, counted)
