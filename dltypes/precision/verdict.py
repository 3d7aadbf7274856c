"""Run a model in its narrow dtype and in float32, and name the first node that goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import HALVES, DType
from dltypes.core.finding import Finding
from dltypes.core.precision import Layer, Precision
from dltypes.errors import RunError, listing
from dltypes.ir.dtypes import FLOAT32, FLOAT64, dtype_of, dtypes_of
from dltypes.ir.nodes import nodes_of, op_of, operand
from dltypes.precision import masks
from dltypes.precision.baseline import add_baseline
from dltypes.precision.block_list import index_arithmetic
from dltypes.precision.calibration import Calibrator, Range, Ranges, merged
from dltypes.precision.casts import Converter, at_best_opset
from dltypes.precision.constant_checks import check_constants
from dltypes.precision.graph import original_name
from dltypes.precision.layers import layers_of, least_headroom
from dltypes.precision.runner import Outputs, Runner, running_on
from dltypes.precision.upcasting import in_float32, without_no_ops
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.progress import progress
from dltypes.verify.budget import Budget
from dltypes.verify.fidelity import Fidelity, of_outputs, random_among

# A model that is narrow already was made to a budget of its own, but to none that is looser.
_LOOSEST = Budget(0.99, None, 0.9)
# Two runs that round in slightly different ways may differ so much in their worst row.
_SPREAD = 4
_KEEP = "keep it in float32: `dltypes convert --dtype {} --data ...` finds all such nodes"

# A node's place in the graph, and what it did.
_Fault = tuple[int, Finding]


def judge(source: ir.Model, dtype: DType | None, batches: Sequence[Batch]) -> Measured:
    model = masks.with_fills_as_constants(source)
    budget = _LOOSEST if dtype is None else Budget.usual(dtype.name)
    if dtype is None:
        dtype = next((half for half in HALVES if half in dtypes_of(model).values()), FLOAT32)
        huge = masks.find_huge_constants(model, dtype)
        found = [*check_constants(model, model, huge)] if dtype in HALVES else []
        wide, narrow = in_float32(model) if dtype in HALVES else model, model
    else:
        wide = at_best_opset(without_no_ops(in_float32(model, (*HALVES, FLOAT64))), dtype)
        huge = masks.find_huge_constants(wide, dtype)
        blocked = index_arithmetic(converter := Converter(wide, dtype), {})
        found = [*check_constants(converter.convert(blocked, {}), wide, huge)]
        # An infinite mask is reported, and would hide all that comes after it.
        wide = masks.clamped(wide, huge.masks, masks.MASK_SIZES[dtype.name])
        narrow = Converter(wide, dtype).convert(blocked, {}, huge.bounds)
    if not batches:
        return Measured(found)
    run = _Comparison(wide, narrow, dtype, huge.masked, budget)
    try:
        run.measure_baseline(model, batches)
        for number, batch in enumerate(batches):
            progress(f"running it in {dtype}: batch {number + 1} of {len(batches)}")
            run.add(batch)
    except RunError as error:
        return Measured([*found, Finding("run-failed", error.message, error.hint)])
    layers = layers_of(wide, narrow, run.ranges, run.hardest.load(), huge.masked)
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


class _Comparison:
    """Runs both models batch by batch, and keeps the first fault in graph order."""

    def __init__(
        self, wide: ir.Model, narrow: ir.Model, dtype: DType, masked: frozenset[str], budget: Budget
    ) -> None:
        self._wide, self._budget = wide, budget
        self._narrow, self._dtype, self._masked = narrow, dtype, masked
        self._exact = Calibrator(wide)
        self._rounded = None if narrow is wide else Calibrator(narrow)
        self._nodes = list(nodes_of(narrow.graph))
        self._sources = {node.name: node for node in nodes_of(wide.graph)}
        self._harm = Budget.usual(dtype.name).strict
        self._harmful: list[_Fault] = []
        self._harmless: list[_Fault] = []
        self._own_nan: list[Finding] = []
        self._random: list[str] | None = None
        self.ranges: Ranges = {}
        self.fidelity = Fidelity()
        self.no_reference: Finding | None = None
        self._most_spent = 0.0

    def measure_baseline(self, source: ir.Model, batches: Sequence[Batch]) -> None:
        if self._rounded is None:
            return
        found = add_baseline(self._budget, source, self._wide, batches)
        if isinstance(found, Finding):
            self.no_reference = found
        else:
            self._budget = found

    def add(self, batch: Batch) -> None:
        feeds = batch.load()
        with running_on(batch, "the model"):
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
        """Tell whether a mild error is about as large where nothing overflows or vanishes."""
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
            is_made = self.no_reference.where not in {v.name for v in self._wide.graph.inputs}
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
            for y in node.outputs:
                # A Cast that the model lacks rounds one of its own tensors, for the next node.
                x = operand(node) if y.name not in exact and op_of(node) == "Cast" else y
                if x.name not in exact or y.name not in rounded:
                    continue
                fault = self._fault(x.name, dtype_of(y) or FLOAT32, exact[x.name], rounded[y.name])
                # Rounding may well turn a tiny difference into 0.
                if fault and (is_harmed or fault[0] != "precision-collapse"):
                    code = fault[0] if is_harmed else "precision-risk"
                    message = f"on {batch.label}, `{original_name(x)}` {fault[1]}; {outcome}"
                    at = node if x is y else y.consumers()[0]
                    hint = _KEEP.format(self._dtype)
                    yield place, _at(self._sources.get(at.name, at), code, message, hint)

    def _fault(
        self, name: str, dtype: DType, exact: Range, rounded: Range
    ) -> tuple[str, str] | None:
        if not (exact.is_observed and rounded.is_observed) or exact.has_nan:
            return None
        ends = [(exact.high, rounded.high)]
        if name not in self._masked:  # A mask is meant to be as low as can be.
            ends.append((exact.low, rounded.low))
        for right, found in ends:
            if not math.isfinite(right) or masks.fits(dtype, found):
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
            if found := [y for y in node.outputs if exact.get(str(y.name), Range()).has_nan]:
                name = original_name(found[0])
                message = f"on {batch.label}, `{name}` and an output have NaN even in float32"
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
        place = f"{layer.name}: the error grows most at this {layer.op}"
        return Finding("budget-missed", message, hint, layer.name, node=place)


def _at(node: ir.Node, code: str, message: str, hint: str) -> Finding:
    action = f"{node.op_type} of {listing(map(original_name, filter(None, node.inputs)), 3)}"
    return Finding(code, message, hint, node.name, node=f"{node.name}: {action}")
