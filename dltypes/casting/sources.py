"""Checkpoints as lists of tensors whose bytes are read piece by piece, when asked for."""

from __future__ import annotations

import glob
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dltypes.casting.rules import is_number
from dltypes.casting.subtrees import flat_subtree, within
from dltypes.core.ports import check_name
from dltypes.errors import DLTypesError, FileError
from dltypes.files import read_signatures
from dltypes.formats import npz, reading, safetensors
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import Blob, damaged, open_blob
from dltypes.formats.checkpoint import Checkpoint, Opener, Piece, Weight
from dltypes.formats.side_files import side_file
from dltypes.formats.tensorflow import tensor_bundle
from dltypes.protocols import registry
from dltypes.system import packages

_NOT_WEIGHTS = ("string", "datetime64", "timedelta64")


@contextmanager
def open_checkpoint(
    path: Path, format: str, entry: Path, key: str | None = None
) -> Iterator[Checkpoint]:
    """`format` and `entry` are what `identify_checkpoint` found for the path."""
    with ExitStack() as files:
        with reading(path):
            if format == "torch":
                packages.require(("torch",), "reading a torch state dict")
                checkpoint = registry.adapter("torch").state_dicts().read(entry, key)
            else:
                checkpoint = _READERS[format](entry, files)
            checkpoint = replace(checkpoint, elsewhere=_in_other_shards(entry))
            if key is not None:
                checkpoint = checkpoint if format == "torch" else flat_subtree(checkpoint, key)
                # The index's totals are those of the whole.
                elsewhere = within(checkpoint.elsewhere, key)
                checkpoint = replace(checkpoint, index_metadata={}, elsewhere=elsewhere)
            names = [*(weight.name for weight in checkpoint.weights), *checkpoint.aliases]
            for name, count in Counter(map(check_name, names)).items():
                if count > 1:
                    raise damaged(f"two tensors are called `{name}`")
        yield checkpoint


def _in_other_shards(file: Path) -> list[str]:
    """A weight's scales may be in the next shard, which its index or its name tells of."""
    if file.is_dir() or safetensors.is_index(file):
        return []
    for index in file.parent.glob(f"*{safetensors.INDEX_SUFFIX}"):
        with suppress(DLTypesError), reading(index):
            shard_of = safetensors.read_index(index)[0]
            if file.name in shard_of.values():
                return [name for name, shard in shard_of.items() if shard != file.name]
    names: list[str] = []
    if parts := re.fullmatch(r"(.*-)\d+(-of-\d+\.safetensors)", file.name):
        for other in set(file.parent.glob(f"{glob.escape(parts[1])}[0-9]*{parts[2]}")) - {file}:
            with suppress(DLTypesError):
                names += read_signatures(other)[0].parameters
    return names


def _pieces(data: Blob, size: int) -> Iterator[Piece]:
    for start in range(0, data.size, size):
        yield partial(data.read_concurrently, start, min(size, data.size - start))


def _read_safetensors(path: Path, files: ExitStack) -> Checkpoint:
    shards, index_metadata = files.enter_context(safetensors.open_shards(path))
    weights = [
        Weight(tensor.name, tensor.dtype, tensor.shape, partial(_pieces, tensor.data), number)
        for number, shard in enumerate(shards)
        for tensor in shard.tensors
    ]
    names = {weight.name for weight in weights}
    metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
    index_metadata = {key: value for key, value in index_metadata.items() if key != "total_size"}
    # As the library's own `save_model` has it, an entry `alias: name` stands for a tied tensor.
    aliases = {
        key: value
        for key, value in (index_metadata | metadata).items()
        if isinstance(value, str) and value in names and key not in names and key != "format"
    }
    kept = {key: value for key, value in metadata.items() if key not in aliases}
    return Checkpoint(weights, aliases, kept, index_metadata)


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
        weights.append(Weight(name, entry.dtype, entry.shape, partial(_pieces, data)))
    return Checkpoint(weights, skipped=skipped)


_READERS = {
    "safetensors": _read_safetensors,
    "npz": _read_numpy,
    "npy": _read_numpy,
    "tensorflow": _read_tensorflow,
}
