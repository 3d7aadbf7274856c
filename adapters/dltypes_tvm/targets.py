"""An ONNX graph as one library that TVM's virtual machine loads, with its dims kept symbolic.

TVM's own ONNX importer has no recurrent ops or loops, and needs fixed sizes in many others. So the
graph goes through dltypes' lowering, as it does for the frameworks.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from dltypes.core.device import Device
from dltypes.core.dtype import DTYPES
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError, UsageError, failing_as
from dltypes.protocols import Array

_HINT = "change what the message names, or convert to another target"


def write(source: Path, signature: Signature, destination: Path, device: Device) -> list[Finding]:
    from dltypes.lowering.program import ORDINARY, Program, untraceable
    from dltypes_tvm.primitives import TVMPrimitives

    _require_cpu(device)
    if not any(map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))):
        raise UsageError("TVM needs a C++ compiler to link the library", "install g++ or clang")
    program = Program(source)
    refused = program.obstacles(set(ORDINARY) - {DTYPES["bfloat16"]}, "tvm")
    if refused := refused or program.shaped_by_values(only_axes=False):
        return refused
    primitives = TVMPrimitives(signature)

    def body(inputs: list[Any]) -> list[Any]:
        weights = {name: primitives.array(array) for name, array, _ in program.weights()}
        return list(program.run(primitives, inputs, weights))

    if refused := untraceable(program, lambda: primitives.main(body), only_axes=False):
        return refused
    with failing_as(RunError, "TVM cannot compile it", _HINT):
        tvm.compile(primitives.module(), "llvm").export_library(str(destination))
    message = "the library's function `main` takes and returns its tensors by position"
    return [Finding("lost-name", message, "keep the order that the signature shows")]


def load(
    path: Path, signature: Signature, device: Device
) -> Callable[[Sequence[Array]], list[Array]]:
    _require_cpu(device)
    with failing_as(RunError, "TVM cannot load it", _HINT):
        machine = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())

    def call(inputs: Sequence[Array]) -> list[Array]:
        with failing_as(RunError, "TVM refuses it", _HINT):
            results = machine["main"](*(tvm.runtime.tensor(np.array(x, order="C")) for x in inputs))
        return [x.numpy() for x in results]

    return call


def _require_cpu(device: Device) -> None:
    if device.kind != "cpu" or device.number:
        raise UsageError(
            f"dltypes compiles for TVM only on cpu, not {device}", "leave out --device"
        )
