"""What a model can be converted to."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from dltypes.core.errors import UsageError, did_you_mean
from dltypes.destination import names_folder
from dltypes.formats.detect import FORMATS


@dataclass(frozen=True)
class Target:
    name: str
    adapter: str
    suffix: str
    packages: tuple[str, ...] = ()
    # The framework that the ONNX graph is lowered into, if any.
    framework: str | None = None
    # Where the result is a folder, a file that it has.
    marker: str | None = None
    # The dtypes that its own converter makes, from a float32 model.
    narrows_to: tuple[str, ...] = ()

    @property
    def is_runtime(self) -> bool:
        return self.adapter in ("litert", "tvm")


TARGETS = {
    target.name: target
    for target in (
        Target("onnx", "onnx", ".onnx"),
        Target("torch", "torch", ".pt2", ("torch",), "torch"),
        Target("jax", "jax", ".jaxexp", ("jax", "flatbuffers"), "jax"),
        Target("jax-x64", "jax", ".jaxexp", ("jax", "flatbuffers"), "jax"),
        Target("tensorflow", "tensorflow", "", ("tensorflow",), "tensorflow", "saved_model.pb"),
        Target(
            "tflite",
            "litert",
            ".tflite",
            ("tensorflow", "ai_edge_litert"),
            "tensorflow",
            narrows_to=("float16", "int8"),
        ),
        Target("tvm", "tvm", ".so", ("tvm",)),
    )
}
_OTHER_NAMES = {"pt2": "torch", "savedmodel": "tensorflow", "litert": "tflite"}
_CHOICES = f"pass --to with one of {', '.join(TARGETS)}"


def named_target(to: str) -> Target:
    if (target := TARGETS.get(_OTHER_NAMES.get(to, to))) is None:
        raise UsageError(f"cannot convert to {to}", did_you_mean(str(to), TARGETS, _CHOICES))
    return target


def find_target(to: str | None, destination: str | os.PathLike[str] | None) -> Target:
    if destination is not None and names_folder(destination):
        if not os.fspath(destination):
            raise UsageError("the destination has no name", "name a file or a folder")
        if to is None:
            raise UsageError(f"{destination}: a folder's name does not say the format", _CHOICES)
        return named_target(to)
    suffix = Path(destination).suffix.lower() if destination else ""
    by_suffix = next((t for t in TARGETS.values() if suffix and t.suffix == suffix), None)
    is_known = any(suffix in f.suffixes for f in FORMATS.values())
    if (target := by_suffix if to is None else named_target(to)) is None:
        problem = (
            f"cannot convert a model to {suffix}" if is_known else "the target format is not clear"
        )
        raise UsageError(problem, f"end the name in .onnx, .pt2, .jaxexp or .tflite, or {_CHOICES}")
    # TVM picks its loader by the suffix.
    if (is_known or (destination and target.name == "tvm")) and suffix != target.suffix:
        named = suffix or "without a suffix"
        fix = f"use {target.suffix}" if target.suffix else "name a folder with no suffix"
        raise UsageError(
            f"{destination}: a model for {target.name} should not be named {named}", fix
        )
    if target.is_runtime and destination is None:
        raise UsageError(f"a model for {target.name} is a file", "pass a destination")
    return target
