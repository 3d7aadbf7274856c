"""Any model as an ONNX file, which lasts as long as the stack that is passed."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError, MissingPackageError
from dltypes.inference.proof import Proof, prove_file
from dltypes.inference.signatures import with_hints
from dltypes.protocols import Tracing
from dltypes.system.scratch import temporary_folder


def exported(
    source: Any, signature: Signature, trust: bool, stack: ExitStack
) -> tuple[Path, Proof] | Finding:
    """Of another framework's model, with its proof; or why there is none."""
    from dltypes.converting.pipeline import convert
    from dltypes.converting.request import Request

    path = stack.enter_context(temporary_folder()) / "model.onnx"
    tracing = with_hints(source, Tracing(name=signature.name))
    try:
        convert(Request(source, path, "onnx", tracing, verify=False, trust=trust), load=False)
    except MissingPackageError:
        raise
    except DLTypesError as error:
        message = f"that takes an ONNX graph, and this has none: {error.message}"
        return Finding("target-unchecked", message, error.hint or "check its ONNX form")
    return path, prove_file(path)
