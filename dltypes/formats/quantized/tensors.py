"""What the layouts have in common: finding a weight's parts, and the usual forms of scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from dltypes.core.dtype import DTYPES, DType
from dltypes.formats.blob import parse_json
from dltypes.formats.checkpoint import Weight
from dltypes.formats.quantized.packed import E2M1, E8M0, Field, Matrices, Misfit, Packed

Settings: TypeAlias = Mapping[str, Any]
# Each describes one weight when it is called, so that one misfit does not hide the others.
Found: TypeAlias = Iterator[Callable[[], Packed]]

_MAX_NOTE = 1 << 16


class UnknownScheme(Exception):
    """The message says what dltypes does not know."""


@dataclass(frozen=True)
class Tensors:
    by_name: Mapping[str, Weight]

    def get(self, *names: str) -> Weight | None:
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def part(self, weight: str, *names: str) -> Weight:
        """The first of these that there is."""
        if (found := self.get(*names)) is None:
            raise Misfit(
                "missing-scale", weight, f"`{weight}` is quantized, and has no `{names[0]}`"
            )
        return found

    def ending(self, suffix: str) -> Iterator[tuple[str, Weight]]:
        """Each with the start of its name."""
        for name, tensor in self.by_name.items():
            if name.endswith(suffix):
                yield name.removesuffix(suffix), tensor


def is_float8(tensor: Weight) -> bool:
    return tensor.dtype.kind == "floating" and tensor.dtype.bits == 8 and tensor.dtype.signed


def integers(bits: int, is_signed: bool = False) -> DType:
    if type(bits) is not int or not 1 <= bits <= 8:
        raise UnknownScheme(f"integers of {bits!r} bits")
    return DTYPES[f"{'int' if is_signed else 'uint'}{bits}"]


def size_of(value: object, what: str) -> int:
    if type(value) is not int or value < 1:
        raise UnknownScheme(f"a {what} of {value!r}")
    return value


def require_dtype(weight: str, tensor: Weight, *names: str) -> None:
    if tensor.dtype.name not in names or len(tensor.shape) < 2:
        message = f"`{tensor.name}` is {tensor.dtype}{list(tensor.shape)}"
        raise Misfit(
            "scheme-mismatch", weight, f"{message}, and its scheme needs a matrix of {names[0]}"
        )


def stored_json(tensor: Weight) -> Settings:
    """Some libraries keep a weight's settings as the bytes of a tensor."""
    found = parse_json(tensor.read(0, min(tensor.nbytes, _MAX_NOTE)), f"`{tensor.name}`")
    if not isinstance(found, dict):
        raise UnknownScheme(f"the settings in `{tensor.name}`")
    return found


def matrices_of(shape: tuple[int, ...]) -> Matrices:
    return Matrices(math.prod(shape[:-2]), *shape[-2:])


def scales_in(tensor: Weight, bytes_are: DType = E8M0, is_tiled: bool = False) -> Field:
    """Older libraries have no dtype for a scale of one byte."""
    dtype = bytes_are if tensor.dtype.name == "uint8" else tensor.dtype
    return Field(tensor, dtype, is_tiled=is_tiled, is_flat=is_tiled)


def scaled(
    name: str, scheme: str, codes: Weight, scales: Field, block: tuple[int, int] | None
) -> Packed:
    """One code to an element. With no `block`, there is a scale for each row or one for all."""
    shape, count = codes.shape, math.prod(scales.tensor.shape)
    if block is not None:
        return Packed(
            name, scheme, codes.dtype, shape, matrices_of(shape), block, Field.of(codes), scales
        )
    # A scale may also be for each expert, or for each filter of a convolution.
    lead = next((n for n in range(len(shape)) if math.prod(shape[:n]) == count), len(shape) - 1)
    lead = lead or len(shape) - 1
    matrices = Matrices(1, math.prod(shape[:lead]), math.prod(shape[lead:]))
    block = (matrices.rows if count == 1 else 1, matrices.columns)
    flat = Field(codes, codes.dtype, is_flat=True)
    return Packed(name, scheme, codes.dtype, shape, matrices, block, flat, scales)


def float4(name: str, scheme: str, codes: Weight, scales: Field, group: int) -> Packed:
    """Pairs of E2M1 along the last axis, the low nibble first."""
    require_dtype(name, codes, "uint8", "int8", "float4_e2m1fn_x2")
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    return Packed(
        name, scheme, E2M1, shape, matrices_of(shape), (1, group), Field(codes, E2M1), scales
    )
