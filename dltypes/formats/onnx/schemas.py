"""Which dtypes each op takes and gives. A table stands in for `onnx.defs`, which need not be
installed and takes longer to import than most proofs take."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES

# The domain of ONNX Runtime's own fused and quantized ops.
CONTRIB = "com.microsoft"
RANDOM_OPS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


class OpSignature(NamedTuple):
    min_inputs: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    admitted: Mapping[str, frozenset[DType]]


def variable_at(variables: tuple[str, ...], index: int) -> str | None:
    """None where the type is free, or there is no such place."""
    name = variables[index] if index < len(variables) else variables[-1]
    if name.endswith("*"):
        return name[:-1]
    return None if name.endswith("+") or name == "-" or index >= len(variables) else name


@cache
def _table() -> tuple[list[str], dict[str, list[list[str]]]]:
    text = Path(__file__).with_name("schemas.txt").read_text()
    newest, *rows = (line.split() for line in text.splitlines() if not line.startswith("#"))
    versions: dict[str, list[list[str]]] = {}
    for name, *fields in rows:
        versions.setdefault(name, []).append(fields)
    return newest, versions


def newest_ir_version() -> int:
    return int(_table()[0][0])


@cache
def newest_opsets() -> Mapping[str, int]:
    return {domain: int(n) for domain, n in (entry.split("=") for entry in _table()[0][1:])}


def opsets_of(domain: str, op: str) -> list[int]:
    """The opsets at which the op was added or changed."""
    return [int(fields[0]) for fields in _table()[1].get(f"{domain}:{op}".lstrip(":"), ())]


@cache
def signature_of(domain: str, op: str, opset: int) -> OpSignature | None:
    rows = _table()[1].get(f"{domain}:{op}".lstrip(":"), ())
    for since, fewest, inputs, outputs, *types in reversed(rows):
        if int(since) <= opset:
            masks = (entry.split("=") for entry in "".join(types).split(",") if entry)
            admitted = {
                name: frozenset(d for code, d in ONNX_CODES.items() if int(mask, 16) >> code & 1)
                for name, mask in masks
            }
            sides = (tuple(side.split(",")) for side in (inputs, outputs))
            return OpSignature(int(fewest), next(sides), next(sides), admitted)
    return None
