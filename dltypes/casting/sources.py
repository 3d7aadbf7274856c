"""Checkpoints as lists of tensors whose bytes are read piece by piece, when asked for."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dltypes.casting.rules import is_number
from dltypes.casting.subtrees import flat_subtree, quantized_under, within
from dltypes.core.ports import check_name
from dltypes.errors import FileError
from dltypes.formats import npz, reading, safetensors
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import Blob, damaged, open_blob
from dltypes.formats.checkpoint import Checkpoint, Opener, Piece, Weight, weight_in
from dltypes.formats.gguf import open_gguf
from dltypes.formats.quantized import Quantized, find_quantized
from dltypes.formats.side_files import side_file
from dltypes.formats.tensorflow import tensor_bundle
from dltypes.protocols import registry
from dltypes.system import packages

_NOT_WEIGHTS = ("string", "datetime64", "timedelta64")


@contextmanager
def open_checkpoint(
    path: Path, format: str, entry: Path, key: str | None = None
) -> Iterator[tuple[Checkpoint, Quantized]]:
    """`format` and `entry` are what `identify_checkpoint` found for the path."""
    with ExitStack() as files:
        with reading(path):
            if format == "gguf":
                checkpoint, blocks = files.enter_context(open_gguf(entry))
                quantized = Quantized(blocks)
            else:
                checkpoint = (
                    _read_torch(entry, key) if format == "torch" else _READERS[format](entry, files)
                )
                quantized = find_quantized(entry, checkpoint)
            if key is not None:
                if format != "torch":
                    checkpoint, quantized = (
                        flat_subtree(checkpoint, key),
                        quantized_under(quantized, key),
                    )
                # The index's totals are those of the whole.
                checkpoint = replace(checkpoint, index_metadata={})
            names = [*(weight.name for weight in checkpoint.weights), *checkpoint.aliases]
            for name, count in Counter(map(check_name, names)).items():
                if count > 1:
                    raise damaged(f"two tensors are called `{name}`")
        yield checkpoint, quantized


def _read_torch(entry: Path, key: str | None) -> Checkpoint:
    packages.require(("torch",), "reading a torch state dict")
    checkpoint = registry.adapter("torch").state_dicts().read(entry, key)
    elsewhere = safetensors.other_shards(entry)[0]
    return replace(checkpoint, elsewhere=elsewhere if key is None else within(elsewhere, key))


def _read_safetensors(path: Path, files: ExitStack) -> Checkpoint:
    return files.enter_context(safetensors.open_checkpoint(path))


def _read_numpy(path: Path, files: ExitStack) -> Checkpoint:
    blob = files.enter_context(open_blob(path))
    if blob.peek(0, 2) != b"PK":
        header = npz.read_header(path.stem, blob.peek(0, npz.HEAD_SIZE), blob.size)
        return Checkpoint([_array(path.stem, header, lambda: path.open("rb"))])
    archive = files.enter_context(open_archive(path))
    weights, others = [], dict[str, Opener]()
    for member in archive.names:
        name = member.removesuffix(".npy")
        header = npz.read_header(name, archive.head(member, npz.HEAD_SIZE), archive.size(member))
        if header.dtype.name in _NOT_WEIGHTS:
            others[name] = partial(archive.open, member)
        else:
            weights.append(_array(name, header, partial(archive.open, member)))
    return Checkpoint(weights, skipped=list(others), members=others)


def _array(name: str, header: npz.Header, opener: Opener) -> Weight:
    if not is_number(header.dtype):
        raise FileError(
            f"`{name}` is of type {header.dtype}, not numbers of a known dtype",
            "save the weights without it; NumPy stores bfloat16 and float8 as unnamed bytes",
        )
    stored = np.dtype(header.description)

    def pieces(size: int) -> Iterator[Piece]:
        left = header.dtype.nbytes(header.shape)
        with opener() as file:
            file.read(header.data_start)
            if header.fortran_order:  # Only the whole array can be transposed.
                whole = np.frombuffer(file.read(left), stored).reshape(header.shape, order="F")
                file = io.BytesIO(whole.tobytes())
            while left:
                data = file.read(min(size, left))
                if len(data) < min(size, left):
                    raise damaged(f"`{name}` is cut short")
                left -= len(data)
                yield partial(_little_endian, data, stored)

    return Weight(name, header.dtype, header.shape, pieces)


def _little_endian(data: bytes, stored: np.dtype[np.generic]) -> bytes:
    return np.frombuffer(data, stored).byteswap().tobytes() if stored.str[0] == ">" else data


def _read_tensorflow(index: Path, files: ExitStack) -> Checkpoint:
    shards: dict[str, Blob] = {}
    weights, skipped = [], []
    for entry in tensor_bundle.read_index(index):
        if entry.is_sliced:
            raise FileError(f"`{entry.name}` is partitioned", "save it as one variable")
        if entry.dtype.bits is None:
            skipped.append(entry.name)
            continue
        if entry.file not in shards:
            shards[entry.file] = files.enter_context(open_blob(side_file(index, entry.file)))
        if entry.size != entry.dtype.nbytes(entry.shape):
            raise damaged(f"the bytes given to `{entry.name}` do not fit its shape")
        data = shards[entry.file].slice(entry.offset, entry.size)
        name = entry.name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        weights.append(weight_in(data, name, entry.dtype, entry.shape))
    return Checkpoint(weights, skipped=skipped)


_READERS = {
    "safetensors": _read_safetensors,
    "npz": _read_numpy,
    "npy": _read_numpy,
    "tensorflow": _read_tensorflow,
}
