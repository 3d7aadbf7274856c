"""Check a model by itself, or against a contract or an older model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from dltypes import formats
from dltypes.checking.arithmetic import judge_arithmetic
from dltypes.checking.as_onnx import export_on_demand
from dltypes.checking.compatibility import compare, omits_limits
from dltypes.checking.open_dims import with_the_model_s_dims
from dltypes.core.codes import SEVERITIES
from dltypes.core.finding import (
    Finding,
    ModelResult,
    Report,
    TargetResult,
    Verdict,
    has_error,
    merge,
)
from dltypes.core.matching import align, match_ports
from dltypes.core.signature import (
    Signature,
    input_domain,
    limits_on_inputs,
    name_anonymous_dims,
    symbol_places,
    without_unused_names,
)
from dltypes.errors import UsageError, did_you_mean, listing
from dltypes.files import hub
from dltypes.inference.analysis import Need, Site
from dltypes.inference.limits import Limit, limits_of, undeclared
from dltypes.inference.proof import missing_weights, prove_graph
from dltypes.inference.signatures import all_signatures
from dltypes.symbolic.constraint import FALSE, at_least, describe, simple_bound
from dltypes.symbolic.dim import symbols_of
from dltypes.symbolic.givens import Givens


@dataclass(frozen=True)
class Options:
    data: Any = None
    dtype: Any = None
    trust: bool = False
    targets: tuple[str, ...] = ()


def real_signatures(model: Any) -> list[Signature]:
    """With the limits and the outputs that its graph has, where that can be read."""
    model = hub.local(model)
    signatures = all_signatures(model)
    proof = prove_graph(model, name_anonymous_dims(signatures[0]))
    return signatures if proof is None else [without_unused_names(proof.signature)]


def check_against(model: Any, expected: Sequence[Signature] | None, options: Options) -> Report:
    """`expected` is the contract, or every signature of the older model."""
    if hub.address_of(model):
        with hub.downloaded(model) as local:
            report = check_against(local, expected, options)
        findings = tuple(replace(each, file=model) for each in report.findings)
        return Report(findings, tuple(replace(each, file=model) for each in report.models))
    signatures = all_signatures(model)
    file = formats.label(model)
    if file is not None and signatures[0].format == "contract":
        raise UsageError(f"{file}: it is a contract, not a model", f"pass it as `--against {file}`")
    if expected is None:
        return _check_signature(signatures[0], None, model, options)
    reports = []
    for contract in _relevant(expected, signatures, file):
        by_name = contract.name is not None and bool(signatures[0].available)
        if by_name and contract.name not in signatures[0].available:
            reports.append(_missing_signature(str(contract.name), signatures[0].available, file))
        else:
            chosen = formats.pick(signatures, contract.name if by_name else None)
            reports.append(_check_signature(chosen, contract, model, options))
    merged = merge(reports)
    # Signatures of one model often repeat each other.
    distinct = {(f.code, f.where, f.message, f.target): f for f in merged.findings}
    return replace(merged, findings=tuple(distinct.values()))


def _relevant(
    expected: Sequence[Signature], signatures: Sequence[Signature], file: str | None
) -> Sequence[Signature]:
    """Within one format every old signature must survive; across formats, the default one."""
    if expected[0].name is not None and expected[0].format in ("contract", signatures[0].format):
        return expected
    for choices, owner in ((signatures, file or "the model"), (expected, "the older model")):
        if not formats.has_default(choices):
            raise UsageError(
                f"{owner} has the signatures {listing(choices[0].available)}, and no default",
                'check against a contract that starts with `signature = "NAME"`',
            )
    return [replace(expected[0], name=None)]


def _missing_signature(name: str, available: Sequence[str], file: str | None) -> Report:
    hint = did_you_mean(
        name, available, f"it has {listing(available)}; export it with `{name}` too"
    )
    finding = Finding("missing-signature", f"the model has no signature `{name}`", hint, name, file)
    return Report((finding,), (ModelResult(file, "failed", name),))


def _check_signature(
    model: Signature, contract: Signature | None, source: Any, options: Options
) -> Report:
    file = formats.label(source)
    model = name_anonymous_dims(model)
    places = symbol_places(model)
    findings = missing_weights(model)
    is_open = contract is not None and contract.provenance.cannot_relate_dims
    from_zero = _from_zero(model, name_anonymous_dims(contract)) if contract else ()
    proof = prove_graph(source, model, from_zero)
    if proof:
        model, findings = proof.signature, [*findings, *proof.findings]
    if contract and is_open:
        contract = with_the_model_s_dims(contract, model)
    contract = contract and name_anonymous_dims(contract)
    # A contract's inputs either meet a limit or break it, and then the comparison says so.
    if contract is None or not contract.inputs.known or omits_limits(contract) or is_open:
        declared = replace(
            model, constraints=contract.constraints if contract and not is_open else ()
        )
        findings += undeclared(proof.limits if proof else _guards(model), declared)
    tested = has_run = False
    if contract is not None:
        places |= {n: place for n, place in symbol_places(contract).items() if n not in places}
        found, doubts = compare(model, contract, proof.limits if proof else ())
        findings += found
        if doubts and not any(finding.severity == "error" for finding in findings):
            from dltypes.checking.trial import settle

            open_questions = settle(doubts, source, model, options.trust)
            findings += open_questions
            tested = not open_questions
    if proof:
        from dltypes.checking.confirm import confirmed

        findings = confirmed(findings, source, proof, has_target=bool(options.targets))
        has_gaps = any(finding.code == "graph-unchecked" for finding in findings)
        if contract and contract.inputs.known and has_gaps and not has_error(findings):
            from dltypes.checking.dry_runs import run_at_contract_sizes

            has_run, failures = run_at_contract_sizes(source, proof, contract, findings)
            findings += failures
    elif not model.provenance.derived and all(f.severity != "error" for f in findings):
        message = (
            "only the declared signature was read, and the graph may have limits that it omits"
        )
        hint = "run the model at the smallest and largest sizes that you need"
        findings.append(Finding("graph-unchecked", message, hint))
    targets: tuple[TargetResult, ...] = ()
    with ExitStack() as stack:
        export = export_on_demand(source, model, options.trust, stack)
        arithmetic = judge_arithmetic(
            source, model, proof, findings, options.data, options.dtype, export
        )
        findings += arithmetic.findings
        if options.targets:
            from dltypes.checking.targets import Question, judge_targets

            question = Question(source, model, proof, contract, findings, options.data, export)
            found, targets = judge_targets(options.targets, question)
            findings += found
    tested |= arithmetic.precision is not None and not arithmetic.precision.is_generated
    findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    never_runs = any(finding.code == "shape-conflict" for finding in findings)
    limits = describe([FALSE] if never_runs else limits_on_inputs(model, model.constraints))
    result = ModelResult(
        file, _verdict(findings, tested, has_run), model.name, tuple(limits), places
    )
    result = replace(result, precision=arithmetic.precision, targets=targets)
    if proof and (counts := proof.analysis.coverage):
        result = replace(result, coverage={"tensors": counts[0], "resolved": counts[1]})
    return Report(tuple(replace(finding, file=file) for finding in findings), (result,))


def _from_zero(model: Signature, contract: Signature) -> list[str]:
    """The model's symbols that the contract lets be 0."""
    domain, names = Givens(input_domain(contract)), []
    for want, have in match_ports(contract.inputs, model.inputs).pairs:
        aligned = align(want.spec.shape, have.spec.shape)
        for _, sent, taken in aligned.dims if aligned else ():
            if sent is not None and domain.prove(at_least(sent, 1)).status != "proved":
                names += sorted(symbols_of(taken))
    return names


def _guards(model: Signature) -> list[Limit]:
    """A traced model declares its limits, but a guard can leave a dim of a wide range no room."""
    domain = input_domain(model, with_assumed=False)
    ranges = [part for part in domain if simple_bound(part)]
    site = Site("its guards", "the exporter's own limits")
    needs = [Need(part, site, f"`{part}`") for part in domain if part not in ranges]
    found = limits_of(needs, model, ranges)
    return [
        replace(limit, finding=replace(limit.finding, where=None, node=None))
        for limit in found
        if limit.finding.code == "frozen-dim"
    ]


def _verdict(findings: Sequence[Finding], tested: bool, has_run: bool) -> Verdict:
    """`has_run` says that runs stood in for the part of the graph that was not proved."""
    tested |= has_run
    severities = {f.severity for f in findings if not (has_run and f.code == "graph-unchecked")}
    if "error" in severities:
        return "failed"
    return "unchecked" if "note" in severities else "tested" if tested else "proved"
