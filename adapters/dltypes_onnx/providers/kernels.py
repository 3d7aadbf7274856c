"""ONNX Runtime's kernels: those of the installed build, and a stored table for each release."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.releases import ReleaseTable
from dltypes_onnx.dtypes import CODES_BY_TEXT

TABLE = Path(__file__).with_name("kernels.txt")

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
    # The newest IR version, under `ir`, and opsets that it loads, where those are known.
    loads: Mapping[str, int]
    # The forms of ops that it does not load, by their names in the table.
    refuses: frozenset[str] = frozenset()

    def newest_opset(self, domain: str) -> int:
        if domain in self.loads:
            return self.loads[domain]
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
    return Build(onnxruntime.__version__, cpu, {}, {})


@cache
def table() -> ReleaseTable:
    return ReleaseTable(TABLE.read_text())


@cache
def stored(release: str, on_cuda: bool = False) -> Build:
    providers: dict[str, Kernels] = {"cpu": {}, "cuda": {}}
    wheels: dict[str, str] = {}
    loads: dict[str, int] = {}
    refuses = set()
    for kind, *fields in map(str.split, table().rows(release)):
        if kind == "wheel":
            wheels[fields[0]] = fields[1]
        elif kind == "loads":
            loads = {name: int(n) for name, n in (field.split("=") for field in fields)}
        elif kind == "refuses":
            refuses.add(fields[0])
        elif kind == "cpu" or on_cuda:
            domain, _, op = fields[0].rpartition(":")
            providers[kind].setdefault((domain, op), []).append(_kernel(*fields[1:]))
    version = wheels["cuda" if on_cuda else "cpu"]
    return Build(version, providers["cpu"], providers["cuda"], loads, frozenset(refuses))


def _kernel(versions: str, variables: str, *sides: str) -> Kernel:
    first, _, last = versions.partition("-")
    types = {
        variable: _types(int(tensors, 16), int(sequences or "0", 16))
        for variable, tensors, sequences in re.findall(r"(\w+)=(\w+)/?(\w*)", variables)
    }
    inputs, outputs = (tuple(side.split(",")) for side in sides or ("", ""))
    return Kernel(int(first), int(last) if last else None, types, inputs, outputs)
