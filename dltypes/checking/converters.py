"""Ask a converter whether it takes a model. What it writes goes into a temporary folder."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dltypes.checking.dry_runs import callers_inputs
from dltypes.core.declare import declare
from dltypes.core.finding import ConversionError, Finding
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError, MissingPackageError
from dltypes.inference.proof import Proof
from dltypes.protocols import Tracing
from dltypes.system import packages
from dltypes.system.scratch import temporary_folder

# The other errors of a conversion are the model's own.
_REFUSALS = ("export-failed", "no-lowering", "output-mismatch", "run-failed", "value-shaped")


def refusals(
    source: Any, proof: Proof, contract: Signature | None, data: Any, to: str
) -> list[Finding]:
    """Convert an ONNX model for the contract's sizes and, where it can be, run the result."""
    from dltypes.converting.conversion import convert
    from dltypes.converting.request import Request
    from dltypes.converting.targets import named_target
    from dltypes.lowering.custom import lowerings_for

    signature = proof.signature
    ports = (*signature.inputs.values(), *signature.outputs.values())
    can_run = packages.is_usable("onnxruntime") and not any(spec.sequence for spec in ports)
    tracing = Tracing(_declared(signature, contract))
    target = named_target(to)
    with temporary_folder() as folder:
        path = folder / f"model{target.suffix}"
        request = Request(source, path, to, tracing, data=data, verify=can_run)
        if contract is None:
            request = replace(request, proof=proof)
        try:
            # A user's own lowerings are in this process.
            convert(request, load=bool(target.framework and lowerings_for(target.framework)))
        except ConversionError as error:
            return [_for_target(finding, to) for finding in error.report.errors]
        except MissingPackageError:
            raise
        except DLTypesError as error:
            message = f"it was not converted for {to}: {error.message}"
            return [Finding("target-unchecked", message, error.hint or "convert it to see")]
    return []


def _declared(signature: Signature, contract: Signature | None) -> Signature | None:
    """The contract's inputs, if they fit. Where they do not, its own findings say so."""
    if contract is None or not contract.inputs.known:
        return None
    declared = callers_inputs(contract)
    try:
        declare(signature, declared)
    except DLTypesError:
        return None
    return declared


def _for_target(finding: Finding, to: str) -> Finding:
    if finding.blames_source:
        message = f"it converts for {to}, but the result was not run, since {finding.message}"
    elif finding.code in _REFUSALS:
        return replace(finding, code="target-unsupported")
    else:
        message = f"it was not converted for {to}: {finding.message}"
    return Finding("target-unchecked", message, finding.hint)
