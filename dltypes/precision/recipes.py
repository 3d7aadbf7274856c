"""The recipe for each narrow dtype, and the steps that all share: search, write and judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from dltypes.core.dtype import HALVES, DType
from dltypes.core.finding import Finding, has_error
from dltypes.core.precision import QUANTIZED, Latency, Precision
from dltypes.errors import listing
from dltypes.formats.onnx.reader import BEHAVIOUR_KEY
from dltypes.ir.dtypes import FLOAT32, FLOAT64, dtypes_of, floats
from dltypes.ir.nodes import nodes_of, op_of
from dltypes.precision import files, masks
from dltypes.precision.baseline import with_baseline
from dltypes.precision.calibration import Range, calibrate
from dltypes.precision.casts import Converter
from dltypes.precision.constant_checks import check_constants
from dltypes.precision.evaluation import Candidate, Evaluator
from dltypes.precision.int4.search import Int4Search
from dltypes.precision.int8 import Int8Search
from dltypes.precision.int32_inputs import with_int32_inputs
from dltypes.precision.latency import CLEARLY, MEASURABLE_SECONDS, latencies
from dltypes.precision.layers import layers_of, least_headroom
from dltypes.precision.mixed_precision import MixedPrecisionSearch
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.precision.upcasting import in_float32, without_no_ops
from dltypes.precision.weights import float_constants
from dltypes.protocols.deployments import CUDA, TENSORRT
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.progress import progress
from dltypes.verify.budget import AIMS
from dltypes.verify.fidelity import Fidelity, total


class Search(Protocol):
    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        """Find the narrowest model that uses at most the share `aim` of the budget."""


@dataclass(frozen=True)
class Recipe:
    # It takes the float32 model, what is asked of it and the dtypes of its ports.
    search: Callable[[ir.Model, Narrowing, Mapping[str, DType], Evaluator], Search]
    # What to do if nothing can be converted.
    hint: str = "leave out --dtype"
    # Whether a second search starts afresh from the batches that it is given.
    recalibrates: bool = True


RECIPES = {
    "float16": Recipe(MixedPrecisionSearch, "leave out --dtype, or try bfloat16"),
    "bfloat16": Recipe(MixedPrecisionSearch),
    "int8": Recipe(Int8Search),
    "int4": Recipe(Int4Search, "leave out --dtype, or try int8", recalibrates=False),
}
# With this many samples, some can always be held out.
_ENOUGH_SAMPLES = 32


def convert(source: ir.Model, narrowing: Narrowing, path: Path, weights_name: str) -> Measured:
    """Search on the calibration batches, write the model, and judge the file on the others."""
    dtype, budget = narrowing.dtype, with_baseline(source, narrowing)
    if isinstance(budget, Finding):
        return Measured([budget])
    calibration, held_out = list(narrowing.calibration), list(narrowing.held_out)
    reference, interface = in_float32(source) if dtype else source, _interface(source, narrowing)

    def written(model: ir.Model) -> ir.Model:
        progress("writing it")
        final = with_int32_inputs(model) if narrowing.int32_inputs else model
        final.metadata_props.pop(BEHAVIOUR_KEY, None)
        files.save(final, path, weights_name)
        return files.load(GraphFile(path, dtypes_of(model)))

    if dtype is None or dtype is FLOAT32:  # There is nothing to search for.
        model, findings = (source, []) if dtype is None else _from_float64(reference, interface)
        result = written(model)
        if not narrowing.verify:
            return Measured(findings)
        batches = [*calibration, *held_out]
        evaluator = Evaluator(reference, budget, batches[0])
        fidelity, count = evaluator.fidelity(result, batches), _count(batches)
        if fidelity.is_faulty and (found := _port_overflow(reference, source, interface, batches)):
            return Measured(found)
        precision = Precision(str(dtype or "int32"), count, count, budget=budget.limits)
        findings += _findings(fidelity, evaluator, str(dtype or "int32 inputs"))
        return Measured(findings, fidelity.stated_in(precision))
    recipe = RECIPES[dtype.name]
    # The runtime's fusions change the results of integer ops. TensorRT's follow the definitions.
    is_for_runtime = dtype.name in QUANTIZED and narrowing.target != TENSORRT
    evaluator = Evaluator(reference, budget, calibration[0], fused=is_for_runtime)
    search = recipe.search(reference, narrowing, interface, evaluator)
    for aim in AIMS:
        best = search.choose(calibration, aim)
        extent = f"{best.share:.0%} of its {best.unit} in {dtype}"
        if not best.share:
            return Measured([_nothing_converted(best, dtype, recipe.hint)])
        if budget.spent(best.fidelity) > 1:
            overflow = _port_overflow(reference, source, interface, calibration)
            return Measured(overflow or [*_findings(best.fidelity, evaluator, extent)])
        result, judged = written(best.model), held_out or calibration
        progress("judging it on samples that were held out")
        each = evaluator.each(result, judged)
        if budget.spent(total(each)) <= 1 or not held_out:
            break
        if recipe.recalibrates:
            failed = [b for b, own in zip(judged, each, strict=True) if budget.spent(own) > 1]
            calibration, held_out = _regrouped(calibration, held_out, failed)
    fidelity = total(each)
    # An integer that changed is worth a warning among the calibration samples too.
    is_apart = judged is not calibration and budget.spent(fidelity) <= 1
    whole = fidelity + best.fidelity if is_apart else fidelity
    findings = [*_findings(whole, evaluator, extent)]
    if best.share < 0.5:
        message = f"it has only {extent}"
        findings.append(Finding("mostly-wide", message, "see what stayed in float32, and why"))
    outputs = [best.ranges.get(str(y.name), Range()) for y in reference.graph.outputs]
    if all(observed.low == observed.high == 0 for observed in outputs):
        message = "every output is zero on the samples, so they show no error"
        findings.append(Finding("few-samples", message, "pass real inputs with --data"))
    feeds = evaluator.hardest(judged, each).load()
    layers = layers_of(
        best.reference, best.model, best.ranges, feeds, best.masked, best.reasons, best.dtypes
    )
    headroom, tightest = least_headroom(layers, dtype.name)
    precision = Precision(
        dtype.name,
        _count([*narrowing.calibration, *narrowing.held_out]),
        _count(judged) if judged is not calibration else 0,
        headroom=headroom,
        tightest=tightest,
        casts=_float_casts(result) if dtype in HALVES else None,
        clamped=tuple(best.clamped),
        layers=layers,
        budget=budget.limits,
    )
    if dtype.name in QUANTIZED:
        precision = replace(precision, bits_per_weight=_bits_per_weight(source, path, weights_name))
    if is_for_runtime and narrowing.target != CUDA and not has_error(findings):
        seconds, basis = latencies([reference, result], judged)
        precision = replace(precision, latency=(latency := Latency(seconds[0], seconds[1], basis)))
        if latency.seconds_after >= MEASURABLE_SECONDS and latency.ratio > CLEARLY:
            message = f"it is slower than its source: {latency}"
            hint = "for speed, keep the source, or time both on the machine that will run them"
            findings.insert(0, Finding("slower-than-source", message, hint))
    return Measured(findings, fidelity.stated_in(precision))


def _regrouped(
    calibration: list[Batch], held_out: list[Batch], failed: list[Batch]
) -> tuple[list[Batch], list[Batch]]:
    """Those that failed show what the others did not. If none is left to judge, one swaps sides."""
    calibration, held_out = [*calibration, *failed], [b for b in held_out if b not in failed]
    if held_out or _count(calibration) < _ENOUGH_SAMPLES:
        return calibration, held_out
    return calibration[1:], calibration[:1]


def _bits_per_weight(source: ir.Model, path: Path, weights_name: str) -> float:
    size = sum(file.stat().st_size for file in {path, path.parent / weights_name} if file.exists())
    return 8 * size / max(sum(array.size for array in float_constants(source).values()), 1)


def _interface(model: ir.Model, narrowing: Narrowing) -> dict[str, DType]:
    """Return the dtype that each float input and output is to have."""
    ports, dtypes = floats([*model.graph.inputs, *model.graph.outputs]), dtypes_of(model)
    asked = narrowing.dtype if narrowing.cast_io else None
    return {str(x.name): asked or dtypes[str(x.name)] for x in ports}


def _port_overflow(
    reference: ir.Model, source: ir.Model, interface: dict[str, DType], batches: Sequence[Batch]
) -> list[Finding]:
    """No choice of nodes helps an input or an output whose own dtype cannot hold it."""
    halves = {name: dtype for name, dtype in interface.items() if dtype in HALVES}
    ranges = calibrate(reference, batches) if halves else {}
    for name, dtype in halves.items():
        if not masks.fits(dtype, peak := ranges.get(name, Range()).peak):
            message = (
                f"`{name}` reaches {peak:.3g}, and {dtype} ends at {float(dtype.max or 0):.5g}"
            )
            is_own = dtypes_of(source)[name] is dtype
            hint = "widen it with --dtype float32 --cast-io" if is_own else "leave out --cast-io"
            return [Finding("precision-overflow", message, hint, name)]
    return []


def _from_float64(
    reference: ir.Model, interface: dict[str, DType]
) -> tuple[ir.Model, list[Finding]]:
    source = masks.with_fills_as_constants(reference)
    huge, dtypes = masks.find_huge_constants(source, FLOAT32), dtypes_of(source)
    doubles = {name for name in (*huge.masks, *huge.bounds) if dtypes[name] is FLOAT64}
    source = masks.clamped(source, doubles.intersection(huge.masks), masks.MASK_SIZES["float32"])
    source = masks.clamped(source, doubles, float(FLOAT32.max or 0))
    plain = without_no_ops(in_float32(source, (FLOAT64,)))
    model = Converter(plain, FLOAT32).convert((), interface)
    found = check_constants(model, source, huge)
    findings = [
        replace(f, hint="leave out --dtype") for f in found if f.code == "constant-overflow"
    ]
    if wide := [name for name, dtype in interface.items() if dtype is FLOAT64]:
        message = f"{listing(wide)} {'is' if len(wide) == 1 else 'are'} still float64"
        findings.append(Finding("wide-interface", message, "pass --cast-io to change that too"))
    return model, findings


def _findings(fidelity: Fidelity, evaluator: Evaluator, what: str) -> Iterator[Finding]:
    yield from evaluator.budget.findings(fidelity, what)
    for name in evaluator.random:
        message = f"output `{name}` is random, so its values were not compared"
        yield Finding("random-output", message, "pass the random numbers in as an input", name)


def _nothing_converted(best: Candidate, dtype: DType, hint: str) -> Finding:
    node, reason = next(iter(best.reasons.items()), (None, None))
    cause = f"`{node}` stays because {reason}" if node else best.obstacle
    return Finding("budget-missed", f"nothing in it can be {dtype}: {cause}", hint, node)


def _float_casts(model: ir.Model) -> int:
    casts = (node for node in nodes_of(model.graph) if op_of(node) == "Cast")
    return sum(len(floats([*node.inputs, *node.outputs])) == 2 for node in casts)


def _count(batches: Sequence[Batch]) -> int:
    return sum(batch.count for batch in batches)
