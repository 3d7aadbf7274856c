"""Put claims to the solver over the inputs that a contract allows, and record the findings.

Claims are in the contract's input symbols. A size that those do not determine has a primed symbol
(`n'`). A claim about one can be proved but not refuted by a witness, which might never occur.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, all_symbols, input_domain
from dltypes.core.spec import TensorSpec, with_symbols
from dltypes.symbolic.constraint import Constraint
from dltypes.symbolic.dim import Dim, Expr, evaluate, symbol, symbols_of
from dltypes.symbolic.givens import Givens
from dltypes.symbolic.solve import is_impossible, smallest_sizes

NOT_STORED = "the file does not store that"


def primed(name: str) -> Expr:
    return symbol(f"{name}'")


def is_primed(claim: Constraint) -> bool:
    return any(name.endswith("'") for name in claim.symbols)


def shown(value: object) -> str:
    """A dim or spec for a message, with `?` for a size that has no name."""
    return re.sub(r"\?[\d.]+", "?", str(value)).replace("'", "")


class Judge:
    """`caller` says which inputs can come. `other` is what messages call the contract."""

    def __init__(self, model: Signature, caller: Signature, other: str) -> None:
        self.model = model
        self.caller = caller
        self.other = other
        self.findings: list[Finding] = []
        self.given = Givens(input_domain(caller))
        # What each of the model's symbols is in the caller's.
        self.values: dict[str, Dim] = {name: primed(name) for name in all_symbols(model)}
        # False where `given` or `values` may admit inputs that never come.
        self.can_refute = not caller.provenance.unread_limits
        # After inputs failed to pair up, sizes are undetermined for a reason already reported.
        self.inputs_clash = False

    def decide(self, claim: Constraint, failure: Finding, clause: str) -> None:
        """Record `failure` if the claim is false, and a note on `clause` if that is not known."""
        answer = self.given.prove(claim)
        if answer.status == "proved":
            return
        # A claim that no size at all can meet is false whatever the primed symbols are.
        certain = not is_primed(claim) or is_impossible([*self.given.bearing_on(claim), claim])
        if answer.status == "refuted" and certain and (self.can_refute or not claim.symbols):
            self.findings.append(self.with_witness(failure, answer.witness))
            self.assume(claim)  # So that one cause gives one finding.
        elif not is_primed(claim):
            self.unproved(failure.where, clause, "the solver could not decide it")
        elif not self.inputs_clash:
            reason = "the file does not say how that size follows from the inputs"
            self.unproved(failure.where, clause, reason)

    def assume(self, fact: Constraint) -> None:
        if smallest_sizes([*self.given.bearing_on(fact), fact]) is not None:
            self.given.add(fact)

    def fail(self, failure: Finding, sent: Mapping[str, TensorSpec] | None = None) -> None:
        """Record what is wrong at every size. `sent` narrows the example's inputs."""
        sizes = smallest_sizes(self.given)
        self.findings.append(failure if sizes is None else self.with_witness(failure, sizes, sent))

    def unproved(self, where: str | None, clause: str, reason: str) -> None:
        hint = "export the model with full types, or loosen the clause with `?` or `any`"
        message = f"could not prove that {clause}: {reason}"
        self.findings.append(Finding("unproved", message, hint, where))

    def with_witness(
        self,
        finding: Finding,
        found: Mapping[str, int],
        sent: Mapping[str, TensorSpec] | None = None,
    ) -> Finding:
        """The witness sizes the symbols of both sides; where they share a name, the model's."""
        sizes = {name: found[name] for name in self.caller.symbols}
        inputs = {**self.caller.inputs, **(sent or {})}
        try:
            example = {name: str(with_symbols(spec, sizes)) for name, spec in inputs.items()}
            own = {
                name: evaluate(self.values[name], sizes)
                for name in self.model.symbols
                if symbols_of(self.values[name]) <= sizes.keys()
            }
        except ZeroDivisionError:
            return finding
        witness = dict.fromkeys(self.model.symbols, 1) | sizes | own
        return replace(finding, witness=witness, example=example) if example else finding
