"""The labels and flags that a model chose so narrowly that any rounding may turn them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from dltypes.core.dtype_names import from_array_dtype
from dltypes.protocols import Array, Feeds

# How many values must be seen before their spread is trusted.
_ENOUGH = 256


@dataclass(frozen=True)
class Margins:
    """By how much each value of an output won, and the summed squares of all the candidates."""

    gaps: Array
    squares: float
    count: int


def key_of(feeds: Feeds) -> bytes:
    """The same for the same values, whatever their width."""
    digest = blake2b(digest_size=16)
    for _, array in sorted(feeds.items()):
        if from_array_dtype(array.dtype).kind in ("floating", "integer", "bool"):
            digest.update(array.astype(np.float64).tobytes())
        else:
            digest.update(repr(array.tolist()).encode())
    return digest.digest()


class TieFinder:
    """For one op that chooses. A near tie is a gap under `tolerance` times the values' spread."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance, self._squares, self._count = tolerance, 0.0, 0
        self._waiting: list[tuple[bytes, Array]] = []
        self._found: dict[bytes, Array] = {}

    def add(self, keys: Iterable[bytes], margins: Margins) -> None:
        self._squares, self._count = self._squares + margins.squares, self._count + margins.count
        self._waiting += [(key, margins.gaps) for key in keys]
        if self._count >= _ENOUGH:
            self.finish()

    def finish(self) -> Mapping[bytes, Array]:
        """One bit for each value, by the key of its batch."""
        limit = self._tolerance * (self._squares / max(self._count, 1)) ** 0.5
        self._found |= {key: np.packbits(gaps <= limit) for key, gaps in self._waiting}
        self._waiting = []
        return self._found


def near_ties(found: Iterable[Mapping[bytes, Array]], feeds: Feeds, output: Array) -> Array:
    tied, key = np.zeros(output.size, bool), key_of(feeds)
    for bits in (each[key] for each in found if key in each):
        tied |= np.unpackbits(bits, count=output.size).astype(bool)
    return tied.reshape(output.shape)
