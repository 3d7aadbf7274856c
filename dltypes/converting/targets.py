"""What a model can be converted to."""

from __future__ import annotations

import os
from pathlib import Path

from dltypes.errors import UsageError, did_you_mean
from dltypes.files.destination import names_folder
from dltypes.files.detect import format_by_suffix
from dltypes.protocols import registry
from dltypes.protocols.manifest import Target


def named_target(to: str) -> Target:
    if target := next((t for t in registry.targets() if to in (t.name, *t.aliases)), None):
        return target
    names = [target.name for target in registry.targets()]
    raise UsageError(f"cannot convert to {to}", did_you_mean(str(to), names, _choices()))


def _choices() -> str:
    others = (target.name for target in registry.targets() if target.name != "onnx")
    return f"pass --to with one of onnx, {', '.join(others)}"


def names_graph(to: str | None, destination: str) -> bool:
    """Whether it is a model that is asked for, and not weights. `torch` can be either."""
    suffix = Path(destination).suffix.lower()
    if suffix and any(target.suffix == suffix for target in registry.targets()):
        return not names_folder(destination) or to is not None
    return to != "torch" and any(to in (t.name, *t.aliases) for t in registry.targets())


def find_target(to: str | None, destination: str | os.PathLike[str] | None) -> Target:
    if destination is not None and names_folder(destination):
        if not os.fspath(destination):
            raise UsageError("the destination has no name", "name a file or a folder")
        if to is None:
            raise UsageError(f"{destination}: a folder's name does not say the format", _choices())
        return named_target(to)
    suffix = Path(destination).suffix.lower() if destination else ""
    by_suffix = (
        next((t for t in registry.targets() if t.suffix == suffix), None) if suffix else None
    )
    is_known = format_by_suffix(Path(destination or "")) is not None
    if (target := by_suffix if to is None else named_target(to)) is None:
        problem = (
            f"cannot convert a model to {suffix}" if is_known else "the target format is not clear"
        )
        raise UsageError(
            problem, f"end the name in .onnx, .pt2, .jaxexp or .tflite, or {_choices()}"
        )
    # TVM picks its loader by the suffix.
    if (is_known or (destination and target.name == "tvm")) and suffix != target.suffix:
        named = suffix or "without a suffix"
        fix = f"use {target.suffix}" if target.suffix else "name a folder with no suffix"
        raise UsageError(
            f"{destination}: a model for {target.name} should not be named {named}", fix
        )
    if target.runtime and destination is None:
        raise UsageError(f"a model for {target.name} is a file", "pass a destination")
    return target
