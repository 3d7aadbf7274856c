"""Where a proof is incomplete, run the graph at sizes that the contract allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dltypes.checking import confirm
from dltypes.core.declare import declare
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.errors import DLTypesError, excerpt
from dltypes.inference.limits import at_sizes
from dltypes.inference.proof import Proof
from dltypes.system.progress import progress
from dltypes.system.worker import Worker


class Outcome(NamedTuple):
    # Whether it ran at every size that was planned.
    has_passed: bool = False
    findings: tuple[Finding, ...] = ()


def run_at_contract_sizes(
    source: Any, proof: Proof, contract: Signature, known: Sequence[Finding]
) -> Outcome:
    from dltypes.verify.plan import plan

    # Made-up values cannot show whether such a graph runs, nor that it does not.
    if any(finding.code == "value-dependent" for finding in known):
        return Outcome()
    with suppress(DLTypesError), Worker("ONNX Runtime") as worker:
        limits = tuple(limits_on_inputs(contract, contract.constraints))
        allowed = declare(proof.signature, Signature(contract.inputs, constraints=limits))
        outline = confirm.outline_of(source, proof, known)
        if outline is None or outline.is_too_large or confirm.refusal(worker, outline):
            return Outcome()
        failures, passed, cases = [], 0, plan(allowed, {})
        for case in cases:
            inputs = {
                n: with_symbols(s, case.sizes) for n, s in allowed.inputs.items() if not s.optional
            }
            shapes = {name: spec.sizes or () for name, spec in inputs.items()}
            if not confirm.is_small(proof, sizes_from_shapes(proof.signature.inputs, shapes)):
                continue
            progress(f"running it in ONNX Runtime at {dict(case.sizes)}")
            if (result := worker.call(confirm.dry_run, inputs)) and result.error:
                failures.append((case.sizes, result.error))
            passed += bool(result and not result.error)
        if not failures:
            return Outcome(has_passed=passed == len(cases) > 0)
        return Outcome(False, tuple(_failure(allowed, known, *failures[0], some_ran=passed > 0)))
    return Outcome()


def _failure(
    allowed: Signature,
    known: Sequence[Finding],
    sizes: Mapping[str, int],
    error: str,
    some_ran: bool,
) -> list[Finding]:
    """The sizes are to blame only if the made-up values cannot be."""
    has_integers = any(
        spec.dtype and spec.dtype.kind != "floating" for spec in allowed.inputs.values()
    )
    is_at_unchecked_node = any(f.where and f"'{f.where}'" in error for f in known)
    if has_integers and (is_at_unchecked_node or not some_ran):
        return []
    cause = excerpt(" ".join(error.rpartition("Status Message:")[2].split()), 300)
    message = f"the contract allows sizes at which the model fails: {cause}"
    hint = "state the sizes that it takes in the contract's `require`, or export it for more"
    return [at_sizes(Finding("dim-range", message, hint, confirmed=True), allowed, sizes)]
