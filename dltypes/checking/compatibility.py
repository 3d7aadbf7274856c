"""Does a model accept every input that a contract allows, and return only what it promises?"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dltypes.checking.judge import NOT_STORED, Judge, is_primed, primed, shown
from dltypes.checking.tensor_rules import DimClause, Role, TensorPair
from dltypes.core.finding import Finding
from dltypes.core.matching import match_ports
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import (
    TRACED_MINIMUM,
    Signature,
    all_symbols,
    is_contract,
    is_weights_only,
    limits_on_inputs,
    symbol_places,
)
from dltypes.core.spec import Axis, Shape, Variadic, with_symbols
from dltypes.errors import closest, listing
from dltypes.inference.limits import Limit
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import Constraint, all_of, at_least, conjuncts, equal, substituted
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol, symbols_of
from dltypes.symbolic.solve import prove

# Finding a similar name compares it with every other, which is slow for a whole checkpoint.
_MAX_SUGGESTIONS = 10
_DECLARED = ("keras", "onnx", "savedmodel", "tensorflow", "tflite")


@dataclass(frozen=True)
class Doubt:
    """An input that the contract allows and that the model's exporter assumed would never come."""

    finding: Finding
    model_sizes: Mapping[str, int]


def compare(
    model: Signature, contract: Signature, causes: Sequence[Limit] = ()
) -> tuple[list[Finding], list[Doubt]]:
    """Both must have a symbol for every input dim. `causes` explain the model's constraints."""
    check = _Check(model, contract)
    if not (contract.inputs.known or is_contract(contract) or is_weights_only(contract)):
        reason = "that model stores no inputs or outputs"
        check.judge.unproved(None, "the model can stand in for the older one", reason)
    if contract.inputs.known:
        check.inputs()
        check.limits(causes)
    else:
        check.judge.values |= {name: symbol(name) for name in model.symbols}
    check.results()
    check.fixed_arguments()
    return check.judge.findings, check.doubts


def omits_limits(older: Signature) -> bool:
    """A signature that is only declared does not say that the model ran at every size in it."""
    return older.format in _DECLARED and not older.provenance.derived


def _parameters_for(contract: Signature, model: Signature) -> Ports:
    """A contract may list a quantized checkpoint's weights, or the tensors that store them."""

    def alike(ports: Ports) -> int:
        promised = contract.parameters.items()
        return sum(name in ports and str(ports[name]) == str(spec) for name, spec in promised)

    stored = model.provenance.stored
    return stored if alike(stored) > alike(model.parameters) else model.parameters


class _Check:
    def __init__(self, model: Signature, contract: Signature) -> None:
        self.model = model
        self.contract = contract
        self.other = "the contract" if is_contract(contract) else "the older model"
        # A contract that does not list inputs speaks of those that the model takes.
        self.judge = Judge(model, contract if contract.inputs.known else model, self.other)
        self.doubts: list[Doubt] = []
        self.model_spans: dict[str, Shape] = {}
        self.unnamed = itertools.count()
        # For each of the model's symbols, the position and the name of the first input that has it.
        ports = reversed(list(enumerate(model.inputs.items())))
        self.first_inputs = {n: (i, port) for i, (port, spec) in ports for n in spec.symbols}

    def inputs(self) -> None:
        if not self._can_compare("input", self.contract.inputs, self.model.inputs):
            return
        matched = match_ports(self.contract.inputs, self.model.inputs)
        fed = [
            port for port in matched.only_wanted if port.name in self.model.provenance.overridable
        ]
        pairs = matched.pairs + [
            (port, Port(port.path, replace(self.model.parameters[port.name], optional=True)))
            for port in fed
        ]
        absent = [port for port in matched.only_wanted if port not in fed]
        self._report_missing("input", absent, matched.only_offered, self.model.inputs)
        self._report_needed(matched.only_offered, "does not pass")
        self._report_needed((have for want, have in pairs if want.spec.optional), "may leave out")
        clauses = [
            clause
            for want, have in pairs
            for clause in TensorPair(self.judge, "input", want, have).check(self.model_spans)
        ]
        self.judge.inputs_clash = any(f.severity == "error" for f in self.judge.findings)
        self._bind_model_symbols(clauses)
        # A dim that the model ties or fixes in many inputs is one cause.
        groups: dict[object, list[DimClause]] = {}
        for clause in clauses:
            is_tie = isinstance(clause.have, Expr) or isinstance(clause.want, Expr)
            groups.setdefault(clause.have if is_tie else clause, []).append(clause)
        for group in groups.values():
            self._check_input_dims(group)

    def limits(self, causes: Sequence[Limit]) -> None:
        judge = self.judge
        bound = [name for name in self.model.symbols if judge.values[name] != primed(name)]
        sizes = [at_least(symbol(name), 0) for name in bound]
        explained = {all_of(cause.constraints): cause.finding for cause in causes}
        derived = conjuncts(explained)
        stated = [
            c for c in limits_on_inputs(self.model, self.model.constraints) if c not in derived
        ]
        for limit in [*(() if omits_limits(self.contract) else explained), *stated, *sizes]:
            template = "the model needs `{}`, which {} does not ensure"
            claim, finding = self._limit_claim(limit, "dim-range", template)
            if (cause := explained.get(limit)) and cause.node:
                code = "frozen-dim" if cause.code == "frozen-dim" else finding.code
                finding = replace(cause, code=code, message=finding.message, hint=finding.hint)
            judge.decide(claim, finding, f"`{limit}` holds")
        for text in self.model.provenance.unread_limits:
            judge.unproved(None, f"the model's limit `{text}` holds", "dltypes cannot read it")
        assumed = limits_on_inputs(self.model, self.model.assumed)
        for limit in assumed:
            template = "the model was exported for `{}`, and {} allows more"
            self._raise_doubts(*self._limit_claim(limit, "unproved", template))
        for name in bound if self.model.provenance.skipped_small_sizes else ():
            if (limit := at_least(symbol(name), TRACED_MINIMUM)) not in assumed:
                template = "torch traced the model for `{}`, and {} allows less"
                self._raise_doubts(*self._limit_claim(limit, "graph-unchecked", template))

    def fixed_arguments(self) -> None:
        for name, value in self.model.provenance.fixed.items():
            if (old := self.contract.provenance.fixed.get(name, value)) != value:
                message = f"the argument `{name}` is fixed to {value}, but was {old}"
                hint = f"export the model with {name} = {old}, or change its callers"
                self.judge.findings.append(Finding("changed-argument", message, hint, name))

    def _raise_doubts(self, claim: Constraint, finding: Finding) -> None:
        """At the smallest sizes, at the smallest above 0, and with only this limit broken."""
        if self.judge.given.prove(claim).status == "proved":
            return
        symbols = self.contract.symbols
        positive = [at_least(symbol(name), 1) for name in symbols]
        others = [at_least(symbol(n), TRACED_MINIMUM) for n in symbols if n not in claim.symbols]
        narrowings: list[list[Constraint]] = [[], positive, [*positive, *others]]
        answers = [prove(claim, [*self.judge.given, *more]) for more in narrowings]
        if answers[0].status == "refuted" and not is_primed(claim):
            for witness in {str(a): a.witness for a in answers if a.status == "refuted"}.values():
                doubted = self.judge.with_witness(finding, witness)
                sizes = {name: (doubted.witness or {}).get(name, 1) for name in self.model.symbols}
                self.doubts.append(Doubt(doubted, sizes))
        elif answers[0].status != "proved" and not self.judge.inputs_clash:
            self.judge.findings.append(finding)

    def results(self) -> None:
        judge, contract = self.judge, self.contract
        for limit in (*self.model.constraints, *self.model.assumed):
            judge.assume(substituted(limit, judge.values))
        input_axes = (axis for spec in contract.inputs.values() for axis in spec.shape or ())
        spans: dict[str, Shape] = {
            axis.name: (axis,) for axis in input_axes if isinstance(axis, Variadic) and axis.name
        }
        clauses = self._result_clauses("output", contract.outputs, self.model.outputs, spans)
        # An older model's weights are its own business, unless they are all that it has.
        if is_contract(contract) or is_weights_only(contract):
            promised, actual = contract.parameters, _parameters_for(contract, self.model)
            clauses += self._result_clauses("parameter", promised, actual, spans)
        own = {name: symbol(name) for name in contract.symbols}
        meanings: dict[str, Dim] = {name: primed(f"{name}'") for name in all_symbols(contract)}
        meanings |= bind(((clause.want, clause.have) for clause in clauses), own)
        for clause in clauses:
            have, want = shown(clause.have), clause.want
            message = f"{clause.place} is `{have}`, but {self.other} promises `{want}`"
            hint = f"export the model to match, or change the contract and its callers to `{have}`"
            claim = equal(substitute(want, meanings), clause.have)
            failure = Finding("dim-mismatch", message, hint, clause.port)
            judge.decide(claim, failure, f"{clause.place} is `{want}`")
        for promise in (part for part in contract.constraints if part.symbols - own.keys()):
            hint = "drop it from the contract's `require`, or change the model"
            failure = Finding("dim-range", f"the model's results break `{promise}`", hint)
            judge.decide(substituted(promise, meanings), failure, f"`{promise}` holds")

    def _bind_model_symbols(self, clauses: Sequence[DimClause]) -> None:
        pairs = [(clause.have, clause.want) for clause in clauses]
        values = bind(pairs)
        for have, want in pairs:
            # `a + b` pins down neither symbol, but the contract may have written it the same way.
            if free := sorted(symbols_of(have) - values.keys()):
                unused = symbols_of(want).difference(*map(symbols_of, values.values()))
                guess = dict(zip(free, map(symbol, sorted(unused)), strict=False))
                if len(guess) == len(free) and substitute(have, values | guess) == want:
                    values = bind(pairs, values | guess)
                    self.judge.can_refute = False
        self.judge.values |= values

    def _check_input_dims(self, group: Sequence[DimClause]) -> None:
        needed = substitute(group[0].have, self.judge.values)
        claim = all_of(equal(clause.want, needed) for clause in group)
        answer = self.judge.given.prove(claim)
        if answer.status == "proved":
            return
        sizes = defaultdict(int, answer.witness)
        clause = next((c for c in group if not equal(c.want, needed).holds(sizes)), group[0])
        if isinstance(clause.have, int) and isinstance(clause.want, Expr):
            code, problem = "static-dim", f"is fixed at {needed}"
            hint = f"export the model with this dim dynamic, or allow only {needed}"
        elif isinstance(clause.have, int):
            code, problem = "dim-mismatch", f"must be {needed}"
            hint = f"pass {needed} there, or export the model for {clause.want}"
        elif first := symbol_places(self.model).get(str(clause.have)):
            code = "dim-mismatch"
            problem = f"must equal axis {first['axis']} of `{first['input']}` (`{shown(needed)}`)"
            hint = "give both the same size in the contract, or export the model without this tie"
        else:
            code, problem = "dim-mismatch", f"must be of the form `{clause.have}`"
            hint = "write the dim in that form in the contract, or export the model for any size"
        message = f"{clause.place} {problem}, but {self.other} allows `{clause.want}`"
        failure = Finding(code, message, hint, clause.port)
        self.judge.decide(claim, failure, f"{clause.place} accepts `{clause.want}`")

    def _limit_claim(self, limit: Constraint, code: str, text: str) -> tuple[Constraint, Finding]:
        """A limit of the model in the contract's symbols, and the finding if it is not met."""
        claim = substituted(limit, self.judge.values)
        wording = shown(claim if claim.symbols else limit)
        fix = f"keep callers to `{wording}`" if claim.symbols else "pass other sizes"
        if claim.symbols and is_contract(self.contract):
            fix = f"add `{wording}` to the contract's `require`"
        first = min(
            (self.first_inputs[n] for n in limit.symbols if n in self.first_inputs), default=None
        )
        port = first and first[1]
        hint = f"{fix}, or export the model for a wider range"
        return claim, Finding(code, text.format(wording, self.other), hint, port)

    def _result_clauses(
        self, role: Role, promised: Ports, actual: Ports, spans: dict[str, Shape]
    ) -> list[DimClause]:
        if not self._can_compare(role, promised, actual):
            return []
        matched = match_ports(promised, actual, results=True)
        absent = [port for port in matched.only_wanted if not port.spec.optional]
        self._report_missing(role, absent, matched.only_offered, actual)
        return [
            clause
            for want, have in matched.pairs
            for clause in TensorPair(self.judge, role, want, self._resolved(have)).check(spans)
        ]

    def _resolved(self, port: Port) -> Port:
        """A result of the model in the contract's symbols, with a primed one for each `?`."""
        if port.spec.shape is None:
            return port
        axes: list[Axis] = []
        for axis in with_symbols(port.spec, self.judge.values).shape or ():
            if isinstance(axis, Variadic):
                axes += self.model_spans.get(axis.name or "", (Variadic(),))
            else:
                axes.append(primed(f"?{next(self.unnamed)}") if axis is None else axis)
        return replace(port, spec=replace(port.spec, shape=tuple(axes)))

    def _can_compare(self, role: Role, wanted: Ports, actual: Ports) -> bool:
        listed = actual.known or is_weights_only(self.model)
        if wanted and not listed:
            self.judge.unproved(None, f"the model has the {role}s {listing(wanted)}", NOT_STORED)
        return wanted.known and listed

    def _report_missing(
        self, role: Role, absent: Iterable[Port], unmatched: Sequence[Port], present: Ports
    ) -> None:
        spare = [port.name for port in unmatched]
        has = f"its {role}s are {listing(present)}" if present else f"the file has no {role}s"
        for index, port in enumerate(absent):
            similar = closest(port.name, spare) if index < _MAX_SUGGESTIONS else None
            message = f"the model has no {role} `{port.name}`, which {self.other} lists"
            hint = f"{f'it has `{similar}`' if similar else has}; use one name on both sides"
            self.judge.findings.append(Finding(f"missing-{role}", message, hint, port.name))

    def _report_needed(self, ports: Iterable[Port], omission: str) -> None:
        for port in (port for port in ports if not port.spec.optional):
            message = f"the model needs the input `{port.name}`, which {self.other} {omission}"
            hint = f"pass `{port.name}` as {port.spec}, or export the model without it"
            self.judge.findings.append(Finding("extra-input", message, hint, port.name))
