"""A checkpoint's tensors, as every reader hands them to the weight converter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, TypeAlias

from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import SpecError
from dltypes.formats.blob import Blob

# Gives some of a tensor's bytes: little-endian, in C order. It may be called from any thread.
Piece: TypeAlias = Callable[[], Any]
Opener: TypeAlias = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    # The tensor in order, in pieces of the given number of bytes.
    pieces: Callable[[int], Iterator[Piece]]
    shard: int = 0
    # Where it is in a file, if it is there as it is.
    data: Blob | None = None

    def read(self, offset: int, size: int) -> Any:
        """Some of its bytes, from any thread."""
        if self.data is not None:
            return self.data.read_concurrently(offset, size)
        whole = next(self.pieces(max(self.nbytes, 1)), bytes)()
        return bytes(whole[offset : offset + size])

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)


def weight_in(
    data: Blob, name: str, dtype: DType, shape: tuple[int, ...], shard: int = 0
) -> Weight:
    def pieces(size: int) -> Iterator[Piece]:
        for start in range(0, data.size, size):
            yield partial(data.read_concurrently, start, min(size, data.size - start))

    return Weight(name, dtype, shape, pieces, shard, data)


@dataclass(frozen=True)
class Checkpoint:
    weights: Sequence[Weight]
    # For each tied tensor, the name under which it is stored.
    aliases: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    index_metadata: Mapping[str, Any] = field(default_factory=dict)
    # Entries that are not arrays of numbers.
    skipped: Sequence[str] = ()
    # Of an .npz file, those entries as it stores them.
    members: Mapping[str, Opener] = field(default_factory=dict)
    # Of a torch file, all that was loaded, and the keys of its nested parts that hold tensors.
    tree: Any = None
    subtrees: Sequence[str] = ()
    # Where it is one shard of several, the names of the others' tensors, and those at hand.
    elsewhere: Sequence[str] = ()
    other_shards: Sequence[Weight] = ()


def packed_for_torch(weight: Weight) -> Weight:
    """torch has float4 only in pairs along the last axis, with the same bytes."""
    if weight.dtype is not DTYPES["float4_e2m1fn"]:
        return weight
    if not weight.shape or weight.shape[-1] % 2:
        raise SpecError(
            f"`{weight.name}`: torch packs float4 in pairs, and its last axis is odd",
            "write .safetensors",
        )
    shape = (*weight.shape[:-1], weight.shape[-1] // 2)
    return replace(weight, dtype=DTYPES["float4_e2m1fn_x2"], shape=shape)
