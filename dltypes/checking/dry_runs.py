"""Run a model at sizes that should work: where its proof is incomplete, or is of a translation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dltypes.checking.confirm import Runner, is_small
from dltypes.core.declare import declare
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.sizes import elements_at, sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.errors import DLTypesError, excerpt
from dltypes.inference.limits import at_sizes
from dltypes.inference.proof import Proof
from dltypes.system.progress import progress

# A whole proof is held to a few small runs, in case the translation takes more than the model does.
_SPOT_CHECKS = 3


class Outcome(NamedTuple):
    # Whether it ran at every size that was planned.
    has_passed: bool = False
    findings: tuple[Finding, ...] = ()


def callers_inputs(contract: Signature) -> Signature:
    limits = tuple(limits_on_inputs(contract, contract.constraints))
    return Signature(contract.inputs, constraints=limits)


def run_at_allowed_sizes(
    runner: Runner,
    model: Signature,
    proof: Proof | None,
    contract: Signature | None,
    known: Sequence[Finding],
) -> Outcome:
    """Those that the contract allows, or without one, those within the model's limits."""
    from dltypes.verify.plan import plan

    # Made-up values cannot show whether such a graph runs, nor that it does not.
    if any(finding.code == "value-dependent" for finding in known):
        return Outcome()
    is_whole = not any(finding.code == "graph-unchecked" for finding in known)
    with suppress(DLTypesError):
        allowed = declare(model, callers_inputs(contract)) if contract else model
        if runner.is_too_large or runner.refusal():
            return Outcome()
        failures, passed, cases = [], 0, plan(allowed, {})
        cases.sort(key=lambda case: elements_at(allowed.inputs.values(), case.sizes))
        for case in cases[: _SPOT_CHECKS if is_whole else None]:
            inputs = {
                n: with_symbols(s, case.sizes) for n, s in allowed.inputs.items() if not s.optional
            }
            shapes = {name: spec.sizes or () for name, spec in inputs.items()}
            if proof and not is_small(proof, sizes_from_shapes(model.inputs, shapes)):
                continue
            progress(f"running it in {runner.runtime} at {dict(case.sizes)}")
            if (result := runner.run(inputs)) and result.error:
                failures.append((case.sizes, result.error))
            passed += bool(result and not result.error)
        if not failures:
            return Outcome(has_passed=not is_whole and passed == len(cases) > 0)
        # With no contract and no whole proof, nothing says which dims must agree.
        if (contract or is_whole) and _is_due_to_sizes(
            runner, allowed, known, failures[0][1], passed
        ):
            return Outcome(False, (_failure(runner, allowed, *failures[0], bool(contract)),))
    return Outcome()


def _is_due_to_sizes(
    runner: Runner, allowed: Signature, known: Sequence[Finding], error: str, passed: int
) -> bool:
    """Only if the made-up values cannot be to blame."""
    if not runner.names_nodes:
        return passed > 0
    kinds = {spec.dtype.kind for spec in allowed.inputs.values() if spec.dtype}
    is_at_unchecked_node = any(f.where and f"'{f.where}'" in error for f in known)
    return kinds <= {"floating"} or (passed > 0 and not is_at_unchecked_node)


def _failure(
    runner: Runner, allowed: Signature, sizes: Mapping[str, int], error: str, has_contract: bool
) -> Finding:
    cause = excerpt(" ".join(error.rpartition("Status Message:")[2].split()), 300)
    hint = "state the sizes that it takes in the contract's `require`, or export it for more"
    code, subject = (
        ("dim-range", "the contract") if has_contract else ("graph-unchecked", "its signature")
    )
    message = f"{subject} allows sizes at which the model fails: {cause}"
    finding = Finding(code, message, hint, confirmed=True, runtime=runner.runtime)
    return at_sizes(finding, allowed, sizes)
