"""ONNX Runtime's kernels: those of the installed build, and a stored table for CUDA."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes_onnx.dtypes import CODES_BY_TEXT

# A dtype, and whether it is in a sequence.
Type = tuple[DType, bool]

_OPEN_ENDED = (1 << 31) - 1


class Kernel(NamedTuple):
    """It serves the op's versions from `first` to `last`; with no `last`, only `first`.

    `inputs` and `outputs` have the type variable of each, for an op that ONNX does not define.
    """

    first: int
    last: int | None
    types: Mapping[str, frozenset[Type]]
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


# By domain and op.
Kernels = dict[tuple[str, str], list[Kernel]]


class Build(NamedTuple):
    version: str
    cpu: Kernels
    cuda: Kernels

    def newest_opset(self, domain: str) -> int:
        return max(k.first for (own, _), ks in self.cpu.items() if own == domain for k in ks)


def masks(types: Iterable[str]) -> tuple[int, int]:
    """For tensors and for sequences, bit k is set if the dtype with ONNX's code k is among them."""
    found = [0, 0]
    for text in types:
        match = re.fullmatch(r"(?:optional\()?(seq\()?(?:sparse_)?(tensor\(\w+\))\)*", text)
        if match and (code := CODES_BY_TEXT.get(match[2])):
            found[bool(match[1])] |= 1 << code
    return found[0], found[1]


@cache
def _types(tensors: int, sequences: int) -> frozenset[Type]:
    return frozenset(
        (dtype, is_sequence)
        for mask, is_sequence in ((tensors, False), (sequences, True))
        for code, dtype in ONNX_CODES.items()
        if mask >> code & 1
    )


def installed() -> Build:
    """A GPU build can abort here if it lacks one of its libraries, so call this in a worker."""
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    places = {
        (schema.domain, schema.name, schema.since_version): tuple(
            tuple(parameter.typeStr for parameter in side)
            for side in (schema.inputs, schema.outputs)
        )
        for schema in state.get_all_operator_schema()
    }
    cpu: Kernels = {}
    for stored in state.get_all_opkernel_def():
        if stored.provider == "CPUExecutionProvider":
            key, (first, last) = (stored.domain, stored.op_name), stored.version_range
            types = {name: _types(*masks(texts)) for name, texts in stored.type_constraints.items()}
            end = None if last == _OPEN_ENDED else last
            kernel = Kernel(first, end, types, *places.get((*key, first), ((), ())))
            cpu.setdefault(key, []).append(kernel)
    return Build(onnxruntime.__version__, cpu, {})


@cache
def stored() -> Build:
    text = Path(__file__).with_name("kernels.txt").read_text()
    (version,), *rows = (line.split() for line in text.splitlines() if not line.startswith("#"))
    providers: dict[str, Kernels] = {"cpu": {}, "cuda": {}}
    for provider, name, versions, variables, *sides in rows:
        domain, _, op = name.rpartition(":")
        first, _, last = versions.partition("-")
        types = {
            variable: _types(int(tensors, 16), int(sequences or "0", 16))
            for variable, tensors, sequences in re.findall(r"(\w+)=(\w+)/?(\w*)", variables)
        }
        inputs, outputs = (tuple(side.split(",")) for side in sides or ("", ""))
        kernel = Kernel(int(first), int(last) if last else None, types, inputs, outputs)
        providers[provider].setdefault((domain, op), []).append(kernel)
    return Build(version, providers["cpu"], providers["cuda"])
