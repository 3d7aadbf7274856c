"""Run a model in its narrow dtype and in float32, and name the first node that goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dltypes.core.dtype import HALVES, DType
from dltypes.core.finding import Finding
from dltypes.core.precision import Layer, Precision
from dltypes.errors import RunError, listing
from dltypes.precision import constants
from dltypes.precision.layers import layers_of, least_headroom
from dltypes.precision.misfits import misfits
from dltypes.precision.narrowing import Ends, at_best_opset, narrowed
from dltypes.precision.net import FLOAT32, FLOAT64, Net, Node, Wiring, op_of, shown
from dltypes.precision.placing import counting
from dltypes.precision.reference import measured
from dltypes.precision.running import Outputs, Runner, blamed_on
from dltypes.precision.watching import Range, Ranges, Watcher, merged
from dltypes.precision.widening import widened, without_copies
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch, Measured, Progress
from dltypes.verify.budget import Budget
from dltypes.verify.fidelity import Fidelity, of_outputs, random_among

# A model that is narrow already was made to a budget of its own, but to none that is looser.
_LOOSEST = Budget(0.99, None, 0.9)
# Two runs that round in slightly different ways may differ so much in their worst row.
_SPREAD = 4
_KEEP = "keep it in float32: `dltypes convert --dtype {} --data ...` finds all such nodes"

# A node's place in the graph, and what it did.
_Fault = tuple[int, Finding]


def judge(net: Net, dtype: DType | None, batches: Sequence[Batch], progress: Progress) -> Measured:
    net = constants.with_fills_as_weights(net)
    budget = _LOOSEST if dtype is None else Budget.usual(dtype.name)
    if dtype is None:
        dtype = next((half for half in HALVES if half in net.dtypes.values()), FLOAT32)
        extremes = constants.find_extremes(Wiring(net), dtype)
        found = [*misfits(net, net.weights, extremes)] if dtype in HALVES else []
        wide, narrow = widened(net) if dtype in HALVES else net, net
    else:
        wide = at_best_opset(without_copies(widened(net, (*HALVES, FLOAT64))), dtype)
        extremes = constants.find_extremes(wiring := Wiring(wide), dtype)
        kept = counting(wiring, Ends(wide, dtype), {})
        found = [*misfits(narrowed(wide, dtype, kept, {}), wide.weights, extremes)]
        # An infinite mask is reported, and would hide all that comes after it.
        wide = constants.clamped(wide, extremes.masks, constants.MASK_SIZES[dtype.name])
        narrow = narrowed(wide, dtype, kept, {}, extremes.bounds)
    if not batches:
        return Measured(found)
    run = _Run(wide, narrow, dtype, extremes, budget)
    try:
        run.measure_baseline(net, batches, progress)
        for number, batch in enumerate(batches):
            progress(f"running it in {dtype}: batch {number + 1} of {len(batches)}")
            run.add(batch)
    except RunError as error:
        return Measured([*found, Finding("run-failed", error.message, error.hint)])
    layers = layers_of(wide, narrow, run.ranges, run.hardest.load(), extremes.masked)
    has_errors = any(finding.severity == "error" for finding in found)
    places = {finding.where for finding in found if finding.severity == "error"}
    found += [f for f in run.findings(layers, has_errors) if f.where not in places]
    count, fidelity = sum(batch.count for batch in batches), run.fidelity
    precision = Precision(dtype.name, count, count, layers=layers)
    if dtype in HALVES:
        headroom, tightest = least_headroom(layers, dtype.name)
        precision = replace(precision, headroom=headroom, tightest=tightest, budget=budget.limits)
        if run.no_reference:
            precision = replace(precision, max_error=math.inf)
        else:
            precision = fidelity.stated_in(precision)
    return Measured(found, precision)


class _Run:
    def __init__(
        self, wide: Net, narrow: Net, dtype: DType, extremes: constants.Extremes, budget: Budget
    ) -> None:
        self._wide, self._budget = wide, budget
        self._narrow, self._dtype, self._masked = narrow, dtype, extremes.masked
        self._exact = Watcher(wide)
        self._rounded = None if narrow is wide else Watcher(narrow)
        self._nodes = list(narrow.nodes())
        self._sources = {node.name: node for node in wide.nodes()}
        self._harm = Budget.usual(dtype.name).strict
        self._harmful: list[_Fault] = []
        self._harmless: list[_Fault] = []
        self._own_nan: list[Finding] = []
        self._random: list[str] | None = None
        self.ranges: Ranges = {}
        self.fidelity = Fidelity()
        self.no_reference: Finding | None = None
        self._most_spent = 0.0

    def measure_baseline(self, source: Net, batches: Sequence[Batch], progress: Progress) -> None:
        if self._rounded is None:
            return
        found = measured(self._budget, source, self._wide, batches, progress)
        if isinstance(found, Finding):
            self.no_reference = found
        else:
            self._budget = found

    def add(self, batch: Batch) -> None:
        feeds = batch.load()
        with blamed_on(batch, "the model"):
            expected, exact = self._exact(feeds)
        if self._random is None:
            self._random, self.hardest = random_among(lambda: self._exact(feeds)[0]), batch
        self.ranges = merged(self.ranges, exact)
        if not self._own_nan and any(
            a.dtype.kind == "f" and np.isnan(a).any() for a in expected.values()
        ):
            self._own_nan = [*self._nan_in_float32(exact, batch)][:1]
        if self._rounded is None:
            return
        try:
            actual, rounded = self._rounded(feeds)
        except RunError as error:
            message = (
                f"it runs in float32 and fails in {self._dtype}, on {batch.label}: {error.message}"
            )
            raise RunError(message, _KEEP.format(self._dtype)) from error
        fidelity = of_outputs(expected, actual, feeds, self._random, self._budget.baseline)
        is_harmed = (spent := self._harm.spent(fidelity)) > 1
        if is_harmed and any(self._faults(exact, rounded, fidelity, is_harmed, batch)):
            is_harmed = not self._is_only_rounding(fidelity, expected, feeds)
        if fault := next(self._faults(exact, rounded, fidelity, is_harmed, batch), None):
            faults = self._harmful if is_harmed else self._harmless
            faults[:] = [min([*faults, fault], key=lambda each: each[0])]
        if spent > self._most_spent:
            self.hardest, self._most_spent = batch, spent
        self.fidelity += fidelity

    def _is_only_rounding(self, fidelity: Fidelity, expected: Outputs, feeds: Feeds) -> bool:
        """Whether a mild error is about as large where nothing overflows or vanishes."""
        if _LOOSEST.spent(fidelity) > 1:
            return False
        actual, baseline = self._unbounded(feeds), self._budget.baseline
        control = of_outputs(expected, actual, feeds, self._random or (), baseline)
        return self._harm.spent(fidelity) <= _SPREAD * self._harm.spent(control)

    @cached_property
    def _unbounded(self) -> Runner:
        return Runner(self._narrow, unbounded=True)

    def findings(self, layers: Sequence[Layer], is_broken: bool) -> list[Finding]:
        found = [finding for _, finding in self._harmful or self._harmless]
        if is_broken:
            return found
        if self.no_reference:
            # A node that reads NaN from the data is not the one that made it.
            is_made = self.no_reference.where not in {v.name for v in self._wide.graph.input}
            place = self._own_nan[0] if self._own_nan and is_made else self.no_reference
            return [*found, replace(self.no_reference, where=place.where, node=place.node)]
        if self._harmful:
            return found
        if self._budget.spent(self.fidelity) > 1:
            return [*found, self._loss(layers)]
        return [*found, *self._budget.changes(self.fidelity), *self._own_nan]

    def _faults(
        self, exact: Ranges, rounded: Ranges, fidelity: Fidelity, is_harmed: bool, batch: Batch
    ) -> Iterator[_Fault]:
        outcome = "that does not harm the outputs"
        if is_harmed:
            outcome = f"then {self._harm.shortfall(fidelity)}"
        if self._random and not is_harmed:
            outcome = f"whether that harms the random {listing(self._random)} is not known"
        for place, node in enumerate(self._nodes):
            for name in node.output:
                # A Cast that the model lacks rounds one of its own tensors, for the next node.
                own = node.input[0] if name not in exact and op_of(node) == "Cast" else name
                if own not in exact or name not in rounded:
                    continue
                dtype = self._narrow.dtypes.get(name, FLOAT32)
                fault = self._fault(own, dtype, exact[own], rounded[name])
                # Rounding may well turn a tiny difference into 0.
                if fault and (is_harmed or fault[0] != "precision-collapse"):
                    code = fault[0] if is_harmed else "precision-risk"
                    message = f"on {batch.label}, `{shown(own)}` {fault[1]}; {outcome}"
                    at = node if own == name else next(n for n in self._nodes if name in n.input)
                    hint = _KEEP.format(self._dtype)
                    yield place, _at(self._sources.get(at.name, at), code, message, hint)

    def _fault(
        self, name: str, dtype: DType, exact: Range, rounded: Range
    ) -> tuple[str, str] | None:
        if not (exact.is_seen and rounded.is_seen) or exact.has_nan:
            return None
        ends = [(exact.high, rounded.high)]
        # A mask is meant to be as low as can be.
        ends += [(exact.low, rounded.low)] * (name not in self._masked)
        for right, found in ends:
            if not math.isfinite(right) or constants.holds(dtype, found):
                continue
            if math.isfinite(found):
                limit = f"{dtype}'s {float(dtype.max or 0):.5g}"
                return "precision-overflow", f"reaches {found:.3g}, beyond {limit}"
            if not rounded.has_nan:
                return "precision-overflow", f"is infinite, and {right:.3g} in float32"
        if rounded.has_nan:
            return "precision-nan", f"has NaN in {dtype}, and none in float32"
        with np.errstate(over="ignore"):
            is_zero = not np.array([rounded.low, rounded.high]).astype(dtype.to("numpy")).any()
        if is_zero and exact.peak:
            return "precision-collapse", f"is all zero, and up to {exact.peak:.3g} in float32"
        return None

    def _nan_in_float32(self, exact: Mapping[str, Range], batch: Batch) -> Iterator[Finding]:
        for node in self._nodes:
            if names := [name for name in node.output if exact.get(name, Range()).has_nan]:
                message = (
                    f"on {batch.label}, `{shown(names[0])}` and an output have NaN even in float32"
                )
                yield _at(node, "not-finite", message, "correct the data, or guard that node")

    def _loss(self, layers: Sequence[Layer]) -> Finding:
        message = f"in {self._dtype}, {self._budget.missed(self.fidelity)}"
        hint = _KEEP.format(self._dtype)
        errors, before, jumps = [each for each in layers if each.error is not None], 0.0, []
        for layer in errors:
            jumps.append(((layer.error or 0) - before, layer))
            before = max(before, layer.error or 0)
        if not jumps:
            return Finding("budget-missed", message, hint, self._budget.worst_output(self.fidelity))
        layer = max(jumps, key=lambda pair: pair[0])[1]
        return Finding(
            "budget-missed",
            message,
            hint,
            layer.name,
            node=f"{layer.name}: the error grows most at this {layer.op}",
        )


def _at(node: Node, code: str, message: str, hint: str) -> Finding:
    action = f"{node.op_type} of {listing(map(shown, filter(None, node.input)), 3)}"
    return Finding(code, message, hint, node.name, node=f"{node.name}: {action}")
