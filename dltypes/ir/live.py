"""A live ONNX model as a file."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.system.scratch import temporary_folder


def as_file(source: Any, stack: ExitStack) -> Path:
    """Of an ONNX model, which may be live."""
    if formats.label(source) is not None:
        return Path(source)
    path = stack.enter_context(temporary_folder()) / "model.onnx"
    from dltypes.ir.redeclare import write_as_it_is

    write_as_it_is(source, path)
    return path
