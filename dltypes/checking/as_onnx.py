"""Any model as an ONNX file, for the checks that need a graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from dltypes import formats
from dltypes.annotations.tracing import with_hints
from dltypes.converting.request import Request
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError, MissingPackageError
from dltypes.inference.proof import Proof, prove_file
from dltypes.protocols import Tracing
from dltypes.system.scratch import temporary_folder

# The modules that run such a file.
RUNNERS = ("onnx", "onnx_ir", "onnxruntime")
# Gives the file and its proof, or says why there is none.
Export: TypeAlias = Callable[[], tuple[Path, Proof] | Finding]


def export_on_demand(source: Any, signature: Signature, trust: bool, stack: ExitStack) -> Export:
    """The model is exported once, if at all. The file lasts as long as the stack."""

    @cache
    def export() -> tuple[Path, Proof] | Finding:
        from dltypes.converting.conversion import convert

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

    return export


def as_file(source: Any, stack: ExitStack) -> Path:
    """Return the path of an ONNX model, which is written first if it is live."""
    if formats.label(source) is not None:
        return Path(source)
    path = stack.enter_context(temporary_folder()) / "model.onnx"
    from dltypes.ir.redeclare import write_as_it_is

    write_as_it_is(source, path)
    return path
