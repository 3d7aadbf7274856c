"""safetensors files, and checkpoints sharded over several of them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import SPELLINGS
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Provenance, Signature
from dltypes.core.spec import tensor_spec
from dltypes.errors import DLTypesError, FileError, listing
from dltypes.formats.blob import Blob, damaged, open_blob, parse_json, stored_shape
from dltypes.formats.header import Header, refuse_pickle, refuse_placeholder
from dltypes.formats.side_files import side_file

INDEX_SUFFIX = ".index.json"
MAX_HEADER = 100_000_000  # The limit of the safetensors library.

_DTYPES = {name: dtype for dtype, name in SPELLINGS["safetensors"].items()}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    data: Blob


@dataclass(frozen=True)
class Shard:
    tensors: list[StoredTensor]
    metadata: dict[str, str]


def read(path: Path) -> list[Signature]:
    with open_shards(path) as (shards, _):
        tensors = (tensor for shard in shards for tensor in shard.tensors)
        ports = [Port((t.name,), tensor_spec(t.dtype, t.shape)) for t in tensors]
    return [weights_signature(ports, "safetensors")]


def is_index(path: Path) -> bool:
    return path.name.endswith(INDEX_SUFFIX)


@contextmanager
def open_shards(path: Path) -> Iterator[tuple[list[Shard], dict[str, Any]]]:
    """The shards that an index lists, with the index's metadata; or the one file."""
    with ExitStack() as files:
        if not is_index(path):
            yield [read_shard(files.enter_context(open_blob(path)))], {}
            return
        (shard_of, metadata), shards = read_index(path), []
        for name in dict.fromkeys(shard_of.values()):
            try:
                blob = files.enter_context(open_blob(file := side_file(path, name)))
                if file.suffix != ".safetensors":
                    refuse_pickle(Header(file, blob))
                shard = read_shard(blob)
            except DLTypesError as error:
                raise error.at(f"shard {name}") from None
            listed = [tensor for tensor in shard.tensors if shard_of.get(tensor.name, name) == name]
            shards.append(Shard(listed, shard.metadata))
        require_listed(shard_of, {tensor.name for shard in shards for tensor in shard.tensors})
        yield shards, metadata


def read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Each tensor's shard, and the index's metadata. torch's shards have the same index."""
    with open_blob(path) as blob:
        if blob.size > MAX_HEADER:
            raise damaged(f"the index has {blob.size:,} bytes, and the limit is {MAX_HEADER:,}")
        index = parse_json(blob.read(), "the index")
    return index["weight_map"], dict(index.get("metadata") or {})


def require_listed(listed: Iterable[str], held: Container[str]) -> None:
    if absent := [name for name in listed if name not in held]:
        raise damaged(f"the index lists tensors that their shards lack: {listing(absent)}")


def weights_signature(ports: Iterable[Port], format: str, notes: Iterable[str] = ()) -> Signature:
    return Signature(
        parameters=Ports(ports),
        format=format,
        notes=tuple(notes),
        provenance=Provenance(derived=True),
    )


def read_shard(blob: Blob) -> Shard:
    refuse_placeholder(blob.peek(0, 64))
    length = blob.integer("Q", 0)
    if length > MAX_HEADER:
        raise damaged(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER:,}")
    header = parse_json(blob.read(8, length), "its header")
    metadata = {key: str(value) for key, value in (header.pop("__metadata__", 0) or {}).items()}
    tensors, filled = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise FileError(f"`{name}` has the unknown dtype {entry['dtype']}", "upgrade dltypes")
        dtype, (start, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        shape = stored_shape(entry["shape"], f"`{name}`")
        if (
            {type(start), type(end)} != {int}
            or start != filled
            or end - start != dtype.nbytes(shape)
        ):
            raise damaged(f"the bytes given to `{name}` do not fit its shape and its neighbours")
        data = blob.slice(8 + length + start, end - start)
        tensors[name], filled = StoredTensor(name, dtype, shape, data), end
    if extra := blob.size - 8 - length - filled:
        raise damaged(f"it has {extra:,} bytes that belong to no tensor")
    return Shard([tensors[name] for name in header], metadata)
