"""Check a model by itself, or against a contract or an older model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.annotations.tracing import as_contract
from dltypes.checking.arithmetic import judge_arithmetic
from dltypes.checking.as_onnx import export_on_demand
from dltypes.checking.compatibility import compare, omits_limits
from dltypes.checking.confirm import OnnxRunner, Runner, confirmed, outline_of
from dltypes.checking.loose_hints import with_the_model_s_choices
from dltypes.checking.open_dims import with_the_model_s_dims
from dltypes.checking.translated import prove_translated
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
    is_weights_only,
    limits_on_inputs,
    name_anonymous_dims,
    symbol_places,
    without_unused_names,
)
from dltypes.errors import UsageError, did_you_mean, listing
from dltypes.files import hub
from dltypes.files.detect import is_document
from dltypes.inference.analysis import Need, Site
from dltypes.inference.limits import Limit, limits_of, undeclared
from dltypes.inference.proof import Proof, missing_weights, prove_graph
from dltypes.inference.signatures import all_signatures
from dltypes.symbolic.constraint import FALSE, at_least, describe, simple_bound
from dltypes.symbolic.dim import symbols_of
from dltypes.symbolic.givens import Givens
from dltypes.unfreezing.hints import with_unfreeze_hints


@dataclass(frozen=True)
class Options:
    data: Any = None
    dtype: Any = None
    trust: bool = False
    targets: tuple[str, ...] = ()


def real_signatures(model: Any) -> list[Signature]:
    """With the limits and the outputs that its graph has, where that can be read."""
    model = hub.local(model)

    def real(stored: Signature) -> Signature:
        named = name_anonymous_dims(stored)
        with ExitStack() as stack:
            proof = prove_graph(model, named) or prove_translated(model, named, (), False, stack)[0]
        return without_unused_names(proof.signature) if proof else stored

    return [real(as_contract(model, stored)) for stored in all_signatures(model)]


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
    if file is not None and is_weights_only(model) and not is_document(Path(file)):
        from dltypes.checking.checkpoints import quantization_findings

        findings += quantization_findings(Path(file), model)
    if contract is not None and contract.provenance.is_loose:
        contract = with_the_model_s_choices(contract, model)
    is_open = contract is not None and contract.provenance.cannot_relate_dims
    from_zero = _from_zero(model, name_anonymous_dims(contract)) if contract else ()
    runner: Runner | None = None
    with ExitStack() as stack:
        proof = own_proof = prove_graph(source, model, from_zero)
        if proof is None and not findings:
            proof, runner, gaps = prove_translated(source, model, from_zero, options.trust, stack)
            findings += gaps
        if proof:
            model, findings = proof.signature, [*findings, *proof.findings]
        if contract and is_open:
            contract = with_the_model_s_dims(contract, model)
        contract = contract and name_anonymous_dims(contract)
        findings += _undeclared_limits(model, proof, None if is_open else contract)
        tested = False
        if contract is not None:
            places |= {n: place for n, place in symbol_places(contract).items() if n not in places}
            findings, tested = _held_to(contract, model, proof, findings, source, options.trust)
        if own_proof:
            findings = with_unfreeze_hints(findings, source, model, own_proof)
        if options.targets:
            findings = [finding for finding in findings if finding.code != "runtime-unsupported"]
        if own_proof and (outline := outline_of(source, own_proof, findings)):
            runner = OnnxRunner(outline, stack)
        has_run = False
        if runner:
            findings = confirmed(findings, runner, proof, has_target=bool(options.targets))
            findings, has_run = _with_dry_runs(runner, model, proof, contract, findings)
    is_explained = has_error(findings) or any(f.code == "graph-unchecked" for f in findings)
    if not (model.provenance.derived or is_explained):
        message = (
            "only the declared signature was read, and the graph may have limits that it omits"
        )
        hint = "run the model at the smallest and largest sizes that you need"
        findings.append(Finding("graph-unchecked", message, hint))
    targets: tuple[TargetResult, ...] = ()
    with ExitStack() as stack:
        export = export_on_demand(source, model, options.trust, stack)
        arithmetic = judge_arithmetic(
            source, model, own_proof, findings, options.data, options.dtype, export
        )
        behaviour: Mapping[str, Verdict] = {}
        if (contract and contract.behaviour) or options.data is not None:
            from dltypes.checking import behaviours

            asked = behaviours.Question(source, model, own_proof, [*findings], options.data, export)
            leaks, verdicts = behaviours.judge_behaviour(asked, contract)
            findings += leaks
            behaviour = {str(clause): verdict for clause, verdict in verdicts.items()}
        findings += arithmetic.findings
        if options.targets:
            from dltypes.checking.targets import Question, judge_targets

            question = Question(source, model, own_proof, contract, findings, options.data, export)
            found, targets = judge_targets(options.targets, question)
            findings += found
    tested |= "tested" in behaviour.values()
    tested |= arithmetic.precision is not None and not arithmetic.precision.is_generated
    findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    never_runs = any(finding.code == "shape-conflict" for finding in findings)
    limits = describe([FALSE] if never_runs else limits_on_inputs(model, model.constraints))
    result = ModelResult(
        file, _verdict(findings, tested, has_run), model.name, tuple(limits), places
    )
    result = replace(result, precision=arithmetic.precision, targets=targets, behaviour=behaviour)
    if proof and (counts := proof.analysis.coverage):
        result = replace(result, coverage={"tensors": counts[0], "resolved": counts[1]})
    return Report(tuple(replace(finding, file=file) for finding in findings), (result,))


def _undeclared_limits(
    model: Signature, proof: Proof | None, contract: Signature | None
) -> list[Finding]:
    """A contract's inputs either meet a limit or break it, and then the comparison says so."""
    if contract and contract.inputs.known and not omits_limits(contract):
        return []
    declared = replace(model, constraints=contract.constraints if contract else ())
    found = undeclared(proof.limits if proof else _guards(model), declared)
    # These formats cannot say that two dims agree, so nothing is wrong with a file that does not.
    has_no_names = proof is not None and model.format != "onnx"
    return [finding for finding in found if not (has_no_names and finding.code == "hidden-tie")]


def _held_to(
    contract: Signature,
    model: Signature,
    proof: Proof | None,
    known: Sequence[Finding],
    source: Any,
    trust: bool,
) -> tuple[list[Finding], bool]:
    """All the findings, and whether runs settled what the model's exporter only assumed."""
    found, doubts = compare(model, contract, proof.limits if proof else ())
    if not doubts or has_error([*known, *found]):
        return [*known, *found], False
    from dltypes.checking.trial import settle

    open_questions = settle(doubts, source, model, trust)
    return [*known, *found, *open_questions], not open_questions


def _with_dry_runs(
    runner: Runner,
    model: Signature,
    proof: Proof | None,
    contract: Signature | None,
    known: list[Finding],
) -> tuple[list[Finding], bool]:
    """All the findings, and whether runs stand in for what was not proved."""
    is_usable = contract is not None and contract.inputs.known
    has_gaps = any(finding.code == "graph-unchecked" for finding in known)
    if isinstance(runner, OnnxRunner):
        is_wanted = is_usable and has_gaps
    else:  # An older file's stored signature does not say that it ran at every size.
        is_wanted, is_usable = True, is_usable and not (contract and omits_limits(contract))
    if not is_wanted or has_error(known):
        return known, False
    from dltypes.checking.dry_runs import run_at_allowed_sizes

    outcome = run_at_allowed_sizes(runner, model, proof, contract if is_usable else None, known)
    return [*known, *outcome.findings], outcome.has_passed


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
