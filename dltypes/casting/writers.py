"""Write a checkpoint from a stream of its tensors' bytes, holding none of them."""

from __future__ import annotations

import io
import itertools
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import SPELLINGS, spelling
from dltypes.errors import SpecError, UsageError, excerpt
from dltypes.formats.checkpoint import Checkpoint, Weight
from dltypes.formats.safetensors import INDEX_SUFFIX, is_index
from dltypes.protocols import registry

# Gives the bytes of the weights, in their order, as buffers that never span two of them.
Stream: TypeAlias = Callable[[Sequence[Weight]], Iterator[Any]]

_WRITEBACK_BYTES = 16 << 20
_MAX_MEMBER_NAME = 0xFFFF - len(".npy")


def check_dtype(dtype: DType, format: str) -> None:
    """Refuse a dtype that the format would not read back."""
    if format in ("npz", "npy"):
        if not SPELLINGS["numpy"].get(dtype, "").startswith("np."):
            raise SpecError(
                f"NumPy would read {dtype} back from .{format} as raw bytes",
                "write .safetensors, or pass --dtype float32",
            )
    else:
        spelling(dtype, format)


def write(
    checkpoint: Checkpoint, format: str, path: Path, stream: Stream, free_name: Callable[[str], str]
) -> None:
    """`free_name` turns the name wanted for a side file into one that is not taken."""
    if format == "torch":
        _write_torch(checkpoint, path, stream)
    elif format == "npz":
        _write_npz(checkpoint, path, stream)
    elif format == "npy":
        _write_npy(checkpoint, path, stream)
    elif is_index(path):
        _write_shards(checkpoint, path, stream, free_name)
    else:
        _write_safetensors(checkpoint, checkpoint.weights, path, stream)


def _copy(buffers: Iterator[Any], file: IO[bytes]) -> None:
    flushed = 0
    for buffer in buffers:
        file.write(buffer)
        if hasattr(os, "posix_fadvise") and (end := file.tell()) - flushed > _WRITEBACK_BYTES:
            # Starts the disk on what is written so far, so that the final sync has little to do.
            os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
            flushed = end


def _write_safetensors(
    checkpoint: Checkpoint, weights: Sequence[Weight], path: Path, stream: Stream
) -> None:
    # Widest first, so that every tensor is aligned with no padding, which the format forbids.
    weights = sorted(weights, key=lambda weight: -(weight.dtype.bits or 0))
    names = {weight.name for weight in weights}
    if "__metadata__" in names:
        raise UsageError("safetensors reserves the name `__metadata__`", "rename that tensor")
    aliases = {alias: name for alias, name in checkpoint.aliases.items() if name in names}
    metadata = {**checkpoint.metadata, **aliases}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offsets = itertools.pairwise(itertools.accumulate((w.nbytes for w in weights), initial=0))
    for weight, span in zip(weights, offsets, strict=True):
        dtype = weight.dtype.to("safetensors")
        header[weight.name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        _copy(stream(weights), file)


def _write_shards(
    checkpoint: Checkpoint, index: Path, stream: Stream, free_name: Callable[[str], str]
) -> None:
    shards: dict[int, list[Weight]] = {}
    for weight in checkpoint.weights:
        shards.setdefault(weight.shard, []).append(weight)
    stem = index.name.removesuffix(INDEX_SUFFIX).removesuffix(".safetensors")
    shard_of: dict[str, str] = {}
    for number, weights in enumerate(shards.values(), 1):
        name = free_name(f"{stem}-{number:05}-of-{len(shards):05}.safetensors")
        _write_safetensors(checkpoint, weights, index.with_name(name), stream)
        shard_of |= {weight.name: name for weight in weights}
    total = sum(weight.nbytes for weight in checkpoint.weights)
    metadata = {**checkpoint.index_metadata, "total_size": total}
    index.write_text(json.dumps({"metadata": metadata, "weight_map": shard_of}, indent=2) + "\n")


def _npy_header(weight: Weight) -> bytes:
    description = weight.dtype.to("numpy").newbyteorder("<").str
    header = {"descr": description, "fortran_order": False, "shape": weight.shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def _write_npy(checkpoint: Checkpoint, path: Path, stream: Stream) -> None:
    if (count := len(checkpoint.weights) + len(checkpoint.aliases)) != 1:
        raise UsageError(f"an .npy file holds one array, and there are {count}", "write .npz")
    with path.open("wb") as file:
        file.write(_npy_header(checkpoint.weights[0]))
        _copy(stream(checkpoint.weights), file)


def _write_npz(checkpoint: Checkpoint, path: Path, stream: Stream) -> None:
    """The format cannot tie tensors, so an alias is written out in full."""
    by_name = {weight.name: weight for weight in checkpoint.weights}
    members = by_name | {alias: by_name[name] for alias, name in checkpoint.aliases.items()}
    for name in members:
        # zipfile would cut a name at a zero byte, and say nothing.
        if "\0" in name or len(name.encode()) > _MAX_MEMBER_NAME:
            raise UsageError(f"npz cannot hold the name `{excerpt(name)}`", "write .safetensors")
    buffers = stream(list(members.values()))
    with zipfile.ZipFile(path, "w") as archive:
        for name, weight in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.write(_npy_header(weight))
                left = weight.nbytes
                while left:
                    left -= member.write(memoryview(next(buffers)).cast("B"))
        for name, opener in checkpoint.members.items():
            with opener() as old, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                shutil.copyfileobj(old, member)


def _write_torch(checkpoint: Checkpoint, path: Path, stream: Stream) -> None:
    """torch.save needs every tensor at once, so they are mapped from a scratch file."""
    weights = sorted(checkpoint.weights, key=lambda weight: -(weight.dtype.bits or 0))
    scratch = path.with_name(f"{path.name}.raw")
    with scratch.open("wb") as file:
        for buffer in stream(weights):
            file.write(buffer)
    offsets = itertools.accumulate((weight.nbytes for weight in weights), initial=0)
    starts = {weight.name: offset for weight, offset in zip(weights, offsets, strict=False)}
    registry.adapter("torch").state_dicts().write(checkpoint, scratch, starts, path)
    scratch.unlink()
