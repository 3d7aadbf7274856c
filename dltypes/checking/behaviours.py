"""Settle a contract's clauses on behaviour: by proof where the ops allow, and else by runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.behaviour.judged import Judged, unproved
from dltypes.behaviour.naming import Naming, naming_of
from dltypes.behaviour.separation import keeps_apart
from dltypes.checking.as_onnx import RUNNERS, Export, as_file
from dltypes.checking.confirm import cannot_run
from dltypes.core.clauses import CACHE, CAUSAL, INDEPENDENT, Clause, fault_in
from dltypes.core.finding import Finding, Verdict, has_error
from dltypes.core.signature import Signature, input_domain
from dltypes.errors import RunError
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.inference.proof import Proof, open_graph
from dltypes.symbolic.constraint import at_most
from dltypes.symbolic.dim import symbol
from dltypes.symbolic.solve import prove
from dltypes.system import packages
from dltypes.system.worker import Worker

_BATCH_NAMES = ("batch", "batch_size")


class Behaviour(NamedTuple):
    findings: Sequence[Finding] = ()
    verdicts: Mapping[Clause, Verdict] = {}


class Question(NamedTuple):
    source: Any
    model: Signature
    proof: Proof | None
    known: Sequence[Finding]
    data: Any
    export: Export


def judge_behaviour(question: Question, contract: Signature | None) -> Behaviour:
    found = _settled(question, contract) if contract and contract.behaviour else Behaviour()
    batch = next((name for name in _BATCH_NAMES if name in question.model.symbols), None)
    is_promised = any(clause.kind == INDEPENDENT for clause in found.verdicts)
    if question.data is None or batch is None or is_promised:
        return found
    # Nobody promised it, so only a leak is worth a word.
    unasked = _settled(question, Signature(behaviour=(Clause(INDEPENDENT, batch),)))
    leaks = [replace(f, code="batch-leak") for f in unasked.findings if f.severity == "error"]
    return Behaviour([*found.findings, *leaks], found.verdicts)


def _settled(question: Question, contract: Signature) -> Behaviour:
    clauses = contract.behaviour
    if has_error(question.known) or cannot_run(question.known):
        return Behaviour((), dict.fromkeys(clauses, "unchecked"))
    with ExitStack() as stack:
        graph = (question.source, question.proof) if question.proof else question.export()
        if isinstance(graph, Finding):
            results = {clause: unproved(clause, graph.message, graph.hint) for clause in clauses}
        else:
            source, proof = graph
            naming = naming_of(proof.signature, contract)
            results = dict(_without_running(source, proof, naming, clauses))
            if left := [clause for clause in clauses if clause not in results]:
                path = as_file(source, stack)
                results |= _by_running(path, proof, naming, left, clauses, question.data)
    findings = [found for _, found in results.values() if found]
    return Behaviour(findings, {clause: results[clause].verdict for clause in clauses})


def _without_running(
    source: Any, proof: Proof, naming: Naming, clauses: Sequence[Clause]
) -> Iterator[tuple[Clause, Judged]]:
    with open_graph(source) as opened:
        assert opened is not None
        model = read_graph_model(*opened)
    signature, outputs = naming.signature, [naming.outputs[name] for name in naming.promised]
    for clause in clauses:
        if fault := fault_in(clause, signature.inputs, signature.outputs):
            yield clause, unproved(clause, fault.message, fault.hint)
        elif clause.kind != CACHE:
            is_single = (
                prove(at_most(symbol(clause.value), 1), input_domain(signature)).status == "proved"
            )
            dims = naming.own_dims(clause.value)
            if is_single or (
                dims and keeps_apart(model, proof, dims, outputs, clause.kind == CAUSAL)
            ):
                yield clause, Judged("proved")


def _by_running(
    path: Path,
    proof: Proof,
    naming: Naming,
    clauses: Sequence[Clause],
    context: Sequence[Clause],
    data: Any,
) -> dict[Clause, Judged]:
    if absent := [module for module in RUNNERS if not packages.is_usable(module)]:
        hint = packages.missing(absent, "it").hint
        return {clause: unproved(clause, "that takes ONNX Runtime", hint) for clause in clauses}
    from dltypes.behaviour.verdicts import Tests
    from dltypes.verify.dataflow import dataflow_of

    tests = Tests(path.absolute(), naming, dataflow_of(path, proof), context, data)
    try:
        with Worker("ONNX Runtime") as worker:
            return dict(zip(clauses, worker.call(tests.run, clauses), strict=True))
    except RunError as error:
        hint = error.hint or "check that it runs in ONNX Runtime"
        return {clause: unproved(clause, error.message, hint) for clause in clauses}
