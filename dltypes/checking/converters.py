"""Ask a converter whether it takes a model. What it writes goes into a temporary folder."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import registry
from dltypes.checking.graph import Proof, prove_file
from dltypes.core.declare import declare
from dltypes.core.errors import ConversionError, DLTypesError, MissingPackageError
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.models import with_hints
from dltypes.protocols import Tracing

# The other errors of a conversion are the model's own.
_REFUSALS = ("export-failed", "no-lowering", "output-mismatch", "run-failed", "value-shaped")


def exported(
    source: Any, signature: Signature, trust: bool, stack: ExitStack
) -> tuple[Path, Proof] | Finding:
    """The model as an ONNX file that lasts as long as the stack, or why there is none."""
    from dltypes.converting import Request, convert

    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.onnx"
    tracing = with_hints(source, Tracing(name=signature.name))
    try:
        convert(Request(source, path, "onnx", tracing, verify=False, trust=trust), load=False)
    except MissingPackageError:
        raise
    except DLTypesError as error:
        message = f"that takes an ONNX graph, and this has none: {error.message}"
        return Finding("target-unchecked", message, error.hint or "check its ONNX form")
    return path, prove_file(path)


def refusals(
    source: Any, signature: Signature, contract: Signature | None, data: Any, to: str
) -> list[Finding]:
    """Convert an ONNX model for the contract's sizes and, where it can be, run the result."""
    from dltypes.converting import Request, convert
    from dltypes.converting.custom import lowerings_for
    from dltypes.converting.targets import find_target

    ports = (*signature.inputs.values(), *signature.outputs.values())
    can_run = registry.is_installed("onnxruntime") and not any(spec.sequence for spec in ports)
    tracing = Tracing(_declared(signature, contract))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / ("model.so" if to == "tvm" else "model.tflite")
        framework = find_target(to, path).framework
        request = Request(source, path, to, tracing, data=data, verify=can_run)
        try:
            # A user's own lowerings are in this process.
            convert(request, load=bool(framework and lowerings_for(framework)))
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
    limits = tuple(limits_on_inputs(contract, contract.constraints))
    declared = Signature(contract.inputs, constraints=limits)
    try:
        declare(signature, declared)
    except DLTypesError:
        return None
    return declared


def _for_target(finding: Finding, to: str) -> Finding:
    if finding.message.startswith("the source model"):
        message = f"it converts for {to}, but the result was not run, since {finding.message}"
    elif finding.code in _REFUSALS:
        return replace(finding, code="target-unsupported")
    else:
        message = f"it was not converted for {to}: {finding.message}"
    return Finding("target-unchecked", message, finding.hint)
