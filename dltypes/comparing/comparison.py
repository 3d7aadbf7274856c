"""Open both sides, pair their ports, compare their outputs, and then their layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.comparing.cases import Case
from dltypes.comparing.locating import locate
from dltypes.comparing.outputs import Outputs
from dltypes.comparing.paired import Paired, guide_among
from dltypes.comparing.pairing import Pairing, pair
from dltypes.comparing.request import Request
from dltypes.comparing.saved import Saved, holds_saved_runs
from dltypes.comparing.sides import FrameworkSide, OnnxSide, Runtime, Side, input_names, side_of
from dltypes.core.differences import Differences
from dltypes.core.finding import Finding, ModelResult, Report, Verdict, has_error
from dltypes.core.ports import require_inputs
from dltypes.core.signature import limits_on_inputs, symbol_places
from dltypes.errors import RunError, UsageError
from dltypes.files import hub
from dltypes.symbolic.constraint import FALSE, Constraint, all_of, substituted
from dltypes.symbolic.dim import evaluate, symbols_of


def compare_models(request: Request) -> Report:
    with ExitStack() as stack:
        runtime = Runtime(stack)
        sides, saved, labels = _open(request, runtime, stack)
        signatures = [side.signature for side in sides]
        if saved:
            signatures.append(saved.signature(input_names(signatures[0])))
        pairing = pair(signatures[0], signatures[1], labels)
        models = [Paired(side, pairing, bool(at), runtime) for at, side in enumerate(sides)]
        guide, dataflow = guide_among(models, pairing)
        both = models[0], None if saved else models[1]
        outputs = Outputs(request, pairing, labels, both, dataflow, guide)
        if saved:
            cases = outputs.cases.of_saved(saved)
        elif request.data is not None:
            cases = outputs.cases.of_data(request.data, signatures[1])
        else:
            limits = _proved_limits(sides[0], pairing)
            cases = outputs.cases.generated(limits, with_edges=request.min_cosine is None)
        seen: list[Case] = []
        found = _refusals(sides) or outputs.compare(_noting_first(cases, seen))
        found = [_with_node(finding, sides, pairing) for finding in found]
        differences = Differences(labels[0], labels[1], outputs.tolerance)
        if outputs.trials or outputs.failure:
            differences = replace(differences, outputs=outputs.errors)
        failure = outputs.failure if found and found[0].code == "outputs-differ" else None
        if saved and failure:
            message = f"{labels[1]} has no graph, so no layer can be named"
            found.append(
                Finding("not-located", message, "compare with the model that it came from")
            )
        elif not saved and (failure or (request.with_layers and not has_error(found))):
            feeds = (failure.case if failure else seen[0]).feeds
            outcome, explained = locate(request, sides, pairing, feeds, failure, runtime)
            found += explained
            if outcome:
                is_shown = any(finding.code == "layer-differs" for finding in explained)
                layers = (replace(x, is_fault=x.is_fault and is_shown) for x in outcome.layers)
                differences = replace(differences, layers=tuple(layers), rounding=outcome.tolerance)
                differences = replace(differences, faults=outcome.faults if is_shown else ())
    file = labels[0] if saved else labels[1]
    findings = tuple(replace(finding, file=file) for finding in (*pairing.findings, *found))
    is_compared = any(each.matches is not None for each in differences.outputs)
    verdict: Verdict = "failed" if has_error(found) else "tested" if is_compared else "unchecked"
    result = ModelResult(file, verdict, symbols=symbol_places(pairing.signature))
    return Report(
        findings, (replace(result, comparisons=(*outputs.trials,), differences=differences),)
    )


def _open(
    request: Request, runtime: Runtime, stack: ExitStack
) -> tuple[list[Side], Saved | None, list[str]]:
    """Saved outputs always come second, since only a model has noise to measure."""
    given = list(zip(_labels(request), (request.a, request.b), strict=True))
    given = [(label, stack.enter_context(hub.downloaded(x, request.trust))) for label, x in given]
    folders = [each for each in given if _is_saved(each[1])]
    if len(folders) == 2:
        raise UsageError("neither side is a model", "compare saved inputs and outputs with a model")
    if folders and request.data is not None:
        raise UsageError(f"{folders[0][0]} has its own inputs", "leave out --data")
    models = [each for each in given if not _is_saved(each[1])]
    labels = [label for label, _ in (*models, *folders)]
    saved = Saved(Path(folders[0][1])) if folders else None
    sides = [side_of(label, source, request, runtime, stack) for label, source in models]
    known = next((side.signature for side in sides if isinstance(side, OnnxSide)), None)
    closed = [side for side in sides if isinstance(side, FrameworkSide)]
    for side in sorted(closed, key=lambda side: not side.is_traced):
        side.open(known, labels[1 - sides.index(side)])
        known = known or side.signature
    if declared := request.tracing.declared:
        names = sorted(name for side in sides for name in input_names(side.signature))
        require_inputs((port.name for port in declared.inputs.entries if port.named), names)
    elif request.tracing.examples is not None and all(side.is_traced for side in closed):
        raise UsageError("both are traced already", "give `inputs` as specs, and tensors as `data`")
    return sides, saved, labels


def _is_saved(source: Any) -> bool:
    return formats.label(source) is not None and holds_saved_runs(Path(source))


def _labels(request: Request) -> list[str]:
    sources = request.a, request.b
    return [
        stated or formats.label(source) or f"model {letter}"
        for stated, source, letter in zip(request.labels, sources, "AB", strict=True)
    ]


def _noting_first(cases: Iterator[Case], seen: list[Case]) -> Iterator[Case]:
    for case in cases:
        seen[:] = seen or [replace(case, expected=())]
        yield case


def _refusals(sides: Sequence[Side]) -> list[Finding]:
    """A comes last, so that its session is still open."""
    for side in reversed(sides):
        try:
            side.load()
        except RunError as error:
            return [
                Finding("run-failed", f"{side.label} does not run: {error.message}", error.hint)
            ]
    return []


def _proved_limits(a: Side, pairing: Pairing) -> list[Constraint]:
    """A's hidden limits bound the sizes. B's do not, since to have them is a difference."""
    if not isinstance(a, OnnxSide):
        return []
    limits = (substituted(x, pairing.dims[0]) for each in a.proof.limits for x in each.constraints)
    return [each for each in limits_on_inputs(pairing.signature, limits) if each != FALSE]


def _with_node(finding: Finding, sides: Sequence[Side], pairing: Pairing) -> Finding:
    """Where B fails beyond a hidden limit of its graph, the node that sets that limit."""
    sizes = finding.witness
    if finding.code != "run-failed" or not sizes or not isinstance(sides[-1], OnnxSide):
        return finding
    dims = pairing.dims[1].items()
    own = {name: evaluate(dim, sizes) for name, dim in dims if symbols_of(dim) <= sizes.keys()}
    with suppress(ZeroDivisionError):
        for limit in sides[-1].proof.limits:
            needed = all_of(limit.constraints)
            if needed.symbols <= own.keys() and not needed.holds(own):
                cause = limit.finding
                return replace(finding, node=cause.node, source=cause.source, hint=cause.hint)
    return finding
