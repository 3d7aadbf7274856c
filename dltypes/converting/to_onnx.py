"""Export a source model to ONNX and verify the result. For a file, this runs in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from dltypes import registry
from dltypes.checking.limits import Limit, undeclared
from dltypes.converting.hub import prove_export
from dltypes.converting.jobs import (
    UNVERIFIED,
    Job,
    Outcome,
    export_failed,
    has_error,
    opened,
)
from dltypes.core.constraint import (
    Comparison,
    Constraint,
    all_of,
    at_least,
    describe,
    equal,
    negate,
    simple_bound,
)
from dltypes.core.declare import declare
from dltypes.core.dim import symbol
from dltypes.core.errors import RunError, listing
from dltypes.core.finding import Finding, Trial
from dltypes.core.signature import (
    Signature,
    input_domain,
    limits_on_inputs,
    worth_stating,
)
from dltypes.core.sizes import nearest_sizes
from dltypes.isolate import Worker, progress
from dltypes.protocols import SourceModel, Tracing
from dltypes.staging import cannot_write

_MAX_TRIALS = 16


def run(job: Job) -> Outcome:
    progress("loading the model")
    try:
        with opened(job) as source:
            return _convert(job, source)
    except RunError as error:
        return export_failed(error)


def _convert(job: Job, source: SourceModel) -> Outcome:
    from dltypes.verify import Verification

    signature = declare(source.signature, job.tracing.declared, job.tracing.require)
    writer = registry.hub_writer()
    with ExitStack() as stack:
        # Started now, so that it is ready when the export is.
        runtime = stack.enter_context(Worker("ONNX Runtime")) if job.verify else None
        progress("exporting to ONNX")
        model = source.export_onnx()
        if has_error(source.findings):
            return Outcome(tuple(source.findings))
        findings = [*source.findings, *registry.hub_conforming().conform(model, signature)]

        def save(limits: list[Constraint]) -> None:
            try:
                writer.save(model, job.staged, describe(limits), job.weights_name)
            except OSError as error:
                raise cannot_write(job.destination, error) from None

        save(limits := _limits(signature, ()))
        if runtime is None:
            return Outcome((*findings, UNVERIFIED, *_lost_limits(limits)))
        proof, hidden = prove_export(job.staged, signature)
        verification = Verification(
            source,
            signature,
            lambda feeds: runtime.call(job.run_onnx, job.staged, feeds, False, job.device),
            job.max_error,
            [part for limit in hidden for part in limit.constraints],
            computed_in=proof.coarsest_float,
        )
        findings += _explained(verification.run(job.data), hidden, signature)
        if source.is_eager and not has_error(findings):
            signature = _without_needless_limits(signature, job.tracing, verification.agrees_at)
    trials = tuple(verification.trials)
    if has_error(findings):
        return Outcome(tuple(findings), trials)
    is_compared = len(verification.random) < len(signature.outputs)
    if (remaining := _limits(signature, trials)) != limits:
        save(remaining)
    return Outcome((*findings, *_lost_limits(remaining)), trials, is_compared)


def _explained(found: list[Finding], hidden: list[Limit], signature: Signature) -> list[Finding]:
    """A failure beyond a limit gets the limit's node. Otherwise the source shares the limits."""
    if not found or found[0].severity != "error":
        return [*found, *undeclared(hidden, signature)]
    sizes = found[0].witness
    broken = (
        each.finding for each in hidden if sizes and not all_of(each.constraints).holds(sizes)
    )
    cause = next(broken, found[0])
    return [replace(found[0], node=cause.node, source=cause.source)]


def _without_needless_limits(
    signature: Signature, tracing: Tracing, agrees_at: Callable[[Mapping[str, int]], bool]
) -> Signature:
    """The tracer rules out sizes at which some inner dim is 1 (`h//4 != 1`, `n >= 3`). The module
    itself takes them, so each such limit gives way as far as the result is right there too."""
    stated = (*tracing.require, *(tracing.declared.constraints if tracing.declared else ()))
    traced = [c for c in limits_on_inputs(signature, signature.constraints) if c not in stated]
    gaps = [c for c in traced if isinstance(c, Comparison) and c.relation == "!="]
    small = dict.fromkeys(signature.symbols, 2)

    def works_where(condition: Constraint, without: Sequence[Constraint]) -> bool:
        rest = tuple(c for c in signature.constraints if c not in without)
        domain = input_domain(replace(signature, constraints=rest), with_assumed=False)
        sizes = nearest_sizes(small, [*domain, condition])
        return sizes is not None and agrees_at(sizes)

    needless: list[Constraint] = [g for g in gaps[:_MAX_TRIALS] if works_where(negate(g), gaps)]
    lowered = []
    # With `dynamic_shapes`, a minimum may be the caller's own.
    for limit in traced if tracing.dynamic_shapes is None else ():
        match simple_bound(limit):
            case (name, int(low), None):
                size, others = low, [*needless, limit]
                while size > max(1, low - _MAX_TRIALS) and works_where(
                    equal(symbol(name), size - 1), others
                ):
                    size -= 1
                needless.append(limit)
                lowered.append(at_least(symbol(name), size))
    kept = (c for c in signature.constraints if c not in needless)
    return replace(signature, constraints=(*kept, *lowered))


def _limits(signature: Signature, trials: tuple[Trial, ...]) -> list[Constraint]:
    """The source's limits, without those that it only assumed and a trial showed needless."""
    assumed = limits_on_inputs(signature, signature.assumed)
    standing = [limit for limit in assumed if all(limit.holds(trial.sizes) for trial in trials)]
    return worth_stating([*limits_on_inputs(signature, signature.constraints), *standing])


def _lost_limits(limits: list[Constraint]) -> list[Finding]:
    message = f"ONNX does not enforce {listing(describe(limits))}; the file's metadata records it"
    return [Finding("lost-limit", message, "keep callers within it")] if limits else []
