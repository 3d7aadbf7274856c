"""The real values of quantized weights, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, TypeAlias

import numpy as np

from dltypes.casting import floats
from dltypes.casting.decoding import affine, gguf
from dltypes.casting.floats import Loss
from dltypes.casting.rules import BFLOAT16, FLOAT32, FLOAT64, Casting
from dltypes.core.dtype import DTYPES, DType
from dltypes.formats.gguf import Blocks
from dltypes.formats.quantized.packed import Packed
from dltypes.protocols import Array

Coded: TypeAlias = Packed | Blocks


class Piece(Protocol):
    """Its methods may be called from any thread."""

    # The flat index of its first element.
    start: int

    def values(self, target: DType) -> Array:
        """Flat. They are exact, unless the target is float32 and they are rounded to it."""

    def looked_up(self, target: DType) -> Array | None:
        """The target's bits, where there is a faster way to them."""

    def scales(self) -> Array: ...

    def offsets(self) -> Array | None: ...

    def varies_in(self, blocks: Array) -> bool:
        """Whether some block has different codes, of those whose scales are marked."""


def pieces(weight: Coded, elements: int) -> Iterator[Piece]:
    if isinstance(weight, Blocks):
        return gguf.pieces(weight, elements)
    return affine.pieces(weight, elements)


def require_decoder(weight: Coded) -> None:
    if isinstance(weight, Blocks):
        gguf.require_decoder(weight.type)


def decode(piece: Piece, target: DType, casting: Casting) -> tuple[Array, Loss | None]:
    """The target's bits, rounded once. A loss is measured only where the range is narrower."""
    if casting != "exact" and (found := piece.looked_up(target)) is not None:
        return found, None
    values = piece.values(FLOAT64 if casting == "exact" else target)
    source = DTYPES[values.dtype.name]
    if source is target:
        return values, None
    bits, loss = floats.cast(values.view(f"u{values.itemsize}"), source, target, casting)
    is_wide = target in (BFLOAT16, FLOAT32, FLOAT64) and not loss.overflowed
    return np.ascontiguousarray(bits), None if is_wide else loss
