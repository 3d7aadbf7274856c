"""Choose a narrow net on some samples, write it, and judge the file on the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dltypes.core.dtype import HALVES, DType
from dltypes.core.finding import Finding
from dltypes.core.precision import Precision
from dltypes.errors import listing
from dltypes.precision import constants, files
from dltypes.precision.bench import Bench
from dltypes.precision.choice import Choice
from dltypes.precision.halving import Halving, has_weights
from dltypes.precision.indices import with_int32_inputs
from dltypes.precision.layers import layers_of, least_headroom
from dltypes.precision.misfits import misfits
from dltypes.precision.narrowing import narrowed
from dltypes.precision.net import FLOAT32, FLOAT64, Net, Wiring, op_of
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.precision.quantizing import Quantizing
from dltypes.precision.reference import with_baseline
from dltypes.precision.watching import Range, Watcher, ranges_over
from dltypes.precision.widening import widened, without_copies
from dltypes.protocols.precision import Batch, Measured, Progress
from dltypes.verify.budget import AIMS
from dltypes.verify.fidelity import Fidelity, total


def narrow(
    source: Net, narrowing: Narrowing, path: Path, weights_name: str, progress: Progress
) -> Measured:
    dtype, budget = narrowing.dtype, with_baseline(source, narrowing, progress)
    if isinstance(budget, Finding):
        return Measured([budget])
    calibration, held_out = list(narrowing.calibration), list(narrowing.held_out)
    reference, interface = widened(source) if dtype else source, _interface(source, narrowing)

    def written(net: Net) -> Net:
        progress("writing it")
        files.save(with_int32_inputs(net) if narrowing.int32_inputs else net, path, weights_name)
        return files.load(GraphFile(path, net.dtypes))

    if dtype is None or dtype is FLOAT32:
        net, findings = (source, []) if dtype is None else _in_float32(reference, interface)
        result = written(net)
        if not narrowing.verify:
            return Measured(findings)
        batches = [*calibration, *held_out]
        bench = Bench(reference, budget, batches[0])
        fidelity, count = bench.fidelity(result, batches), _count(batches)
        what = str(dtype or "int32 inputs")
        if fidelity.is_faulty and (
            beyond := _beyond_interface(reference, source, interface, batches)
        ):
            return Measured(beyond)
        precision = Precision(str(dtype or "int32"), count, count, budget=budget.limits)
        findings += _findings(fidelity, bench, what)
        return Measured(findings, fidelity.stated_in(precision))
    bench = Bench(reference, budget, calibration[0], fused=dtype not in HALVES)
    kind = Halving if dtype in HALVES else Quantizing
    chooser = kind(reference, narrowing, interface, bench, progress)
    for aim in AIMS:
        choice = chooser.choose(calibration, aim)
        if not choice.share:
            return Measured([_nothing_narrow(choice, dtype)])
        if budget.spent(choice.fidelity) > 1:
            beyond = _beyond_interface(reference, source, interface, calibration)
            return Measured(
                beyond or [*_findings(choice.fidelity, bench, _how_much(choice, dtype))]
            )
        result, judged = written(choice.net), held_out or calibration
        progress("judging it on samples that were held out")
        found = bench.each(result, judged)
        if budget.spent(total(found)) <= 1 or not held_out:
            break
        failed = [b for b, each in zip(judged, found, strict=True) if budget.spent(each) > 1]
        # They show what the others did not. The rest are still unseen.
        calibration, held_out = [*calibration, *failed], [b for b in held_out if b not in failed]
    fidelity = total(found)
    # An integer that changed is worth a warning among the calibration samples too.
    is_apart = judged is not calibration and budget.spent(fidelity) <= 1
    whole = fidelity + choice.fidelity if is_apart else fidelity
    findings = [*_findings(whole, bench, _how_much(choice, dtype))]
    if choice.share < 0.5:
        message = f"it has only {_how_much(choice, dtype)}"
        findings.append(Finding("mostly-wide", message, "see what stayed in float32, and why"))
    outputs = [choice.ranges.get(value.name, Range()) for value in reference.graph.output]
    if all(seen.low == seen.high == 0 for seen in outputs):
        message = "every output is zero on the samples, so they show no error"
        findings.append(Finding("few-samples", message, "pass real inputs with --data"))
    feeds = bench.hardest(judged, found).load()
    layers = layers_of(
        choice.wide, choice.net, choice.ranges, feeds, choice.masked, choice.reasons, choice.dtypes
    )
    headroom, tightest = least_headroom(layers, dtype.name)
    precision = Precision(
        dtype.name,
        _count([*narrowing.calibration, *narrowing.held_out]),
        _count(judged) if judged is not calibration else 0,
        headroom=headroom,
        tightest=tightest,
        casts=_float_casts(result) if dtype in HALVES else None,
        clamped=tuple(choice.clamped),
        layers=layers,
        budget=budget.limits,
    )
    return Measured(findings, fidelity.stated_in(precision))


def _interface(net: Net, narrowing: Narrowing) -> dict[str, DType]:
    names = net.floats([value.name for value in (*net.graph.input, *net.graph.output)])
    asked = narrowing.dtype if narrowing.cast_io else None
    return {name: asked or net.dtypes[name] for name in names}


def _beyond_interface(
    reference: Net, source: Net, interface: dict[str, DType], batches: Sequence[Batch]
) -> list[Finding]:
    """No choice of nodes helps an input or an output whose own dtype cannot hold it."""
    halves = {name: dtype for name, dtype in interface.items() if dtype in HALVES}
    ranges = ranges_over(Watcher(reference), batches) if halves else {}
    for name, dtype in halves.items():
        if not constants.holds(dtype, peak := ranges.get(name, Range()).peak):
            message = (
                f"`{name}` reaches {peak:.3g}, and {dtype} ends at {float(dtype.max or 0):.5g}"
            )
            is_own = source.dtypes[name] is dtype
            hint = "widen it with --dtype float32 --cast-io" if is_own else "leave out --cast-io"
            return [Finding("precision-overflow", message, hint, name)]
    return []


def _in_float32(reference: Net, interface: dict[str, DType]) -> tuple[Net, list[Finding]]:
    source = constants.with_fills_as_weights(reference)
    extremes = constants.find_extremes(Wiring(source), FLOAT32)
    only = [name for name in (*extremes.masks, *extremes.bounds) if source.dtypes[name] is FLOAT64]
    masks = [name for name in only if name in extremes.masks]
    source = constants.clamped(source, masks, constants.MASK_SIZES["float32"])
    source = constants.clamped(source, only, float(FLOAT32.max or 0))
    net = narrowed(without_copies(widened(source, (FLOAT64,))), FLOAT32, (), interface)
    found = misfits(net, source.weights, extremes)
    findings = [
        replace(f, hint="leave out --dtype") for f in found if f.code == "constant-overflow"
    ]
    if wide := [name for name, dtype in interface.items() if dtype is FLOAT64]:
        message = f"{listing(wide)} {'is' if len(wide) == 1 else 'are'} still float64"
        findings.append(Finding("wide-interface", message, "pass --cast-io to change that too"))
    return net, findings


def _findings(fidelity: Fidelity, bench: Bench, what: str) -> Iterator[Finding]:
    yield from bench.budget.findings(fidelity, what)
    for name in bench.random:
        message = f"output `{name}` is random, so its values were not compared"
        yield Finding("random-output", message, "pass the random numbers in as an input", name)


def _how_much(choice: Choice, dtype: DType) -> str:
    parts = "weights" if has_weights(choice.wide) or dtype not in HALVES else "nodes"
    return f"{choice.share:.0%} of its {parts} in {dtype}"


def _nothing_narrow(choice: Choice, dtype: DType) -> Finding:
    node, reason = next(iter(choice.reasons.items()), (None, None))
    if node:
        cause = f"`{node}` stays because {reason}"
    elif dtype not in HALVES:
        cause = "it has no float weights that are large enough"
    elif has_weights(choice.wide):
        cause = "its weights are outputs too, which keep their dtype without --cast-io"
    else:
        cause = "no node computes a float"
    hint = "leave out --dtype" + ", or try bfloat16" * (dtype is HALVES[0])
    return Finding("budget-missed", f"nothing in it can be {dtype}: {cause}", hint, node)


def _float_casts(net: Net) -> int:
    casts = (node for node in net.nodes() if op_of(node) == "Cast")
    return sum(len(net.floats([*node.input, *node.output])) == 2 for node in casts)


def _count(batches: Sequence[Batch]) -> int:
    return sum(batch.count for batch in batches)
