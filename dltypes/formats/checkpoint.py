"""A checkpoint's tensors, as every reader hands them to the weight converter."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from dltypes.core.dtype import DType
from dltypes.formats import reading
from dltypes.formats.detect import PickledWeights, TorchScript, identify

# Gives some of a tensor's bytes: little-endian, in C order. It may be called from any thread.
Piece: TypeAlias = Callable[[], Any]


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    # The tensor in order, in pieces of the given number of bytes.
    pieces: Callable[[int], Iterator[Piece]]
    shard: int = 0

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    weights: Sequence[Weight]
    # For each tied tensor, the name under which it is stored.
    aliases: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    index_metadata: Mapping[str, Any] = field(default_factory=dict)
    # Entries that are not arrays of numbers.
    skipped: Sequence[str] = ()


def identify_checkpoint(path: Path) -> tuple[str, Path] | None:
    """The checkpoint's format and the file to open; None for a model that has a graph."""
    with reading(path):
        # TensorFlow names a checkpoint by the prefix of its files.
        index = path if path.suffix == ".index" else Path(f"{path}.index")
        if index.is_file() and any(index.parent.glob(f"{glob.escape(index.stem)}.data-*")):
            return "tensorflow", index
        try:
            format, entry = identify(path)
        except PickledWeights:
            return "torch", path
        except TorchScript:
            return None
    return (format, entry) if format in ("safetensors", "npz", "npy") else None
