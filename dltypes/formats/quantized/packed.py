"""A quantized weight as data: where its codes and scales are, and how they are packed.

Its values are `(code - zero) * scale + offset`. One decoder serves every layout that is described
in these terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.finding import Finding
from dltypes.core.scheme import Scheme
from dltypes.formats.checkpoint import Weight

E2M1, E4M3, E8M0 = (DTYPES[n] for n in ("float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"))
# cuBLAS keeps block scales in tiles of this shape.
TILE = (128, 4)
HIGH_NIBBLE_FIRST = (1, 0)


class Matrices(NamedTuple):
    """A weight is `number` matrices, one after the other."""

    number: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Field:
    """A matrix of `dtype` in a stored tensor. Narrow numbers fill its words from the low bits."""

    tensor: Weight
    dtype: DType
    is_transposed: bool = False
    # The axis of the matrix, and not of the tensor, along which they are packed.
    packed_axis: int = 1
    # Of each run of packed numbers, where each one is.
    lanes: tuple[int, ...] = ()
    # What is added to each number. With `wraps`, the sum stays within its bits.
    bias: int = 0
    wraps: bool = False
    is_tiled: bool = False
    # Whether a word's last bits stay empty, so that no number lies across two words.
    pads_words: bool = False
    # Whether the tensor's own shape says nothing, so that only its size counts.
    is_flat: bool = False

    @classmethod
    def of(cls, tensor: Weight) -> Field:
        return cls(tensor, tensor.dtype)

    @property
    def is_row_major(self) -> bool:
        return not (self.is_transposed or self.is_tiled) and self.packed_axis == 1

    @property
    def filled_bits(self) -> int:
        """How many bits of each word hold numbers."""
        word = self.tensor.dtype.bits or 8
        return word - word % (self.dtype.bits or 1) if self.pads_words else word

    def stored_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """In the tensor's own elements."""
        sizes = [rows, columns]
        if self.is_tiled:
            sizes = [-(-size // tile) * tile for size, tile in zip(sizes, TILE, strict=True)]
        bits = sizes[self.packed_axis] * (self.dtype.bits or 0)
        sizes[self.packed_axis] = -(-bits // self.filled_bits)
        return (sizes[1], sizes[0]) if self.is_transposed else (sizes[0], sizes[1])


class Nested(NamedTuple):
    """Scales that are codes themselves: `codebook[code] * scale of its block + offset`."""

    codebook: Weight
    scales: Weight
    block: int
    offset: float


@dataclass(frozen=True)
class Packed:
    """`name`, `dtype` and `shape` are those of the one tensor that it stands for."""

    name: str
    scheme_name: str
    dtype: DType
    shape: tuple[int, ...]
    matrices: Matrices
    # The rows and columns that share a scale.
    block: tuple[int, int]
    codes: Field
    scales: Field
    zeros: Field | None = None
    offsets: Field | None = None
    # For each column, which block of its row it belongs to.
    groups: Weight | None = None
    codebook: Weight | None = None
    nested: Nested | None = None
    # One number, or one for each matrix, that multiplies or divides every scale.
    global_scale: Weight | None = None
    divides: bool = False
    # Tensors that describe it, and hold none of its values.
    notes: tuple[Weight, ...] = ()
    # Whether the matrices cut the flattened tensor into blocks, of which the last may be partial.
    is_flattened: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """How many blocks a matrix has, down and across."""
        _, rows, columns = self.matrices
        return -(-rows // max(self.block[0], 1)), -(-columns // max(self.block[1], 1))

    @property
    def tensors(self) -> list[Weight]:
        """The one with the codes comes first."""
        fields = (self.codes, self.scales, self.zeros, self.offsets)
        nested = self.nested[:2] if self.nested else ()
        others = (self.groups, self.codebook, *nested, self.global_scale, *self.notes)
        return [*(each.tensor for each in fields if each), *filter(None, others)]

    @property
    def scheme(self) -> Scheme:
        features = {
            "zero_points": self.zeros,
            "offsets": self.offsets,
            "codebook": self.codebook,
            "quantized_scales": self.nested,
            "group_index": self.groups,
            "global_scale": self.global_scale,
        }
        block: tuple[int, ...] = self.block[1:] if self.is_flattened else self.block
        return Scheme(
            self.scheme_name,
            () if self.matrices.number * math.prod(self.grid) == 1 else block,
            self.scales.dtype,
            frozenset(key for key, part in features.items() if part),
            tuple(tensor.name for tensor in self.tensors),
            sum(tensor.nbytes for tensor in self.tensors),
        )


class Misfit(Exception):
    """A weight that its scheme cannot describe."""

    def __init__(self, code: str, name: str, message: str) -> None:
        self.code, self.name, self.message = code, name, message

    def finding(self, hint: str) -> Finding:
        return Finding(self.code, self.message, hint, self.name)


def checked(packed: Packed) -> Packed:
    """Raises Misfit unless every part has the size that the others imply."""
    number, rows, columns = packed.matrices
    if min(packed.block) < 1 and all(packed.shape):
        raise Misfit("scheme-mismatch", packed.name, f"`{packed.name}` has empty blocks")
    if packed.is_flattened:
        rows, columns = 1, math.prod(packed.shape)
    _expect(packed, packed.codes, (number, rows, columns), "scheme-mismatch")
    for field in filter(None, (packed.scales, packed.zeros, packed.offsets)):
        _expect(packed, field, (number, *packed.grid), "bad-scale")
    for field in filter(None, (packed.scales, packed.offsets)):
        if field.dtype.kind != "floating" and not packed.nested:
            message = f"`{field.tensor.name}` is {field.dtype}, where floats are needed"
            raise Misfit("bad-scale", packed.name, message)
    for tensor, counts, kind in _lists(packed):
        if math.prod(tensor.shape) not in counts or tensor.dtype.kind != kind:
            message = (
                f"`{tensor.name}` is {_shown(tensor)}, and `{packed.name}` needs {counts[0]:,}"
            )
            raise Misfit("bad-scale", packed.name, f"{message} {kind} numbers there")
    return packed


def _lists(packed: Packed) -> Iterator[tuple[Weight, Sequence[int], str]]:
    if packed.groups:
        yield packed.groups, [packed.matrices.columns], "integer"
    if packed.codebook:
        yield packed.codebook, [1 << (packed.codes.dtype.bits or 0)], "floating"
    if packed.global_scale:
        yield packed.global_scale, [1, packed.matrices.number], "floating"
    if nested := packed.nested:
        yield nested.codebook, [256], "floating"
        yield nested.scales, [-(-packed.grid[0] // max(nested.block, 1))], "floating"


def _expect(packed: Packed, field: Field, matrices: tuple[int, int, int], code: str) -> None:
    tensor = field.tensor
    wanted = (matrices[0], *field.stored_shape(*matrices[1:]))
    own, needed = ([size for size in shape if size != 1] for shape in (tensor.shape, wanted))
    # Axes may be merged, but not swapped.
    is_alike = field.is_flat or len(own) != len(needed) or own == needed
    if math.prod(own) != math.prod(needed) or not is_alike:
        shape = [*wanted[matrices[0] == 1 :]]
        blocks = " x ".join(map(str, packed.block))
        message = (
            f"`{tensor.name}` is {_shown(tensor)}, but {packed.dtype}{list(packed.shape)} "
            f"in blocks of {blocks} needs {shape}"
        )
        raise Misfit(code, packed.name, message)


def _shown(tensor: Weight) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
