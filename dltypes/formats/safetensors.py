"""safetensors files, and checkpoints sharded over several of them."""

from __future__ import annotations

import glob
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import SPELLINGS
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Provenance, Signature
from dltypes.core.spec import tensor_spec
from dltypes.errors import DLTypesError, FileError, listing
from dltypes.formats import reading
from dltypes.formats.blob import Blob, damaged, open_blob, parse_json, stored_shape
from dltypes.formats.checkpoint import Checkpoint, Weight, weight_in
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
    from dltypes.formats.quantized import find_quantized  # Only checkpoints pay for its import.

    with open_checkpoint(path) as checkpoint:
        quantized = find_quantized(path, checkpoint)
    stored = {w.name: Port((w.name,), tensor_spec(w.dtype, w.shape)) for w in checkpoint.weights}
    notes = [finding.message for finding in quantized.findings]
    signature = weights_signature(stored.values(), "safetensors", notes)
    if not quantized.weights:
        return [signature]
    for weight in quantized.weights:
        codes, *others = (tensor.name for tensor in weight.tensors)
        spec = tensor_spec(weight.dtype, weight.shape, scheme=weight.scheme)
        stored[codes] = Port((weight.name,), spec)
        for name in others:
            stored.pop(name, None)
    provenance = replace(signature.provenance, stored=signature.parameters)
    return [replace(signature, parameters=Ports(stored.values()), provenance=provenance)]


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    with ExitStack() as files:
        shards, index_metadata = files.enter_context(open_shards(path))
        weights = _weights_in(shards)
        names = {weight.name for weight in weights}
        metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
        index_metadata.pop("total_size", None)
        # As the library's own `save_model` has it, an entry `alias: name` stands for a tied tensor.
        aliases = {
            key: value
            for key, value in (index_metadata | metadata).items()
            if isinstance(value, str) and value in names and key not in names and key != "format"
        }
        kept = {key: value for key, value in metadata.items() if key not in aliases}
        elsewhere, others = other_shards(path)
        at_hand: list[Weight] = []
        for file in others:
            with suppress(DLTypesError), reading(file):
                at_hand += _weights_in(files.enter_context(open_shards(side_file(path, file)))[0])
        elsewhere = elsewhere or [weight.name for weight in at_hand]
        found = Checkpoint(weights, aliases, kept, index_metadata)
        yield replace(found, elsewhere=elsewhere, other_shards=at_hand)


def _weights_in(shards: Iterable[Shard]) -> list[Weight]:
    return [
        weight_in(tensor.data, tensor.name, tensor.dtype, tensor.shape, number)
        for number, shard in enumerate(shards)
        for tensor in shard.tensors
    ]


def other_shards(file: Path) -> tuple[list[str], list[str]]:
    """Their tensors, if an index lists those, and their files. A weight's scales may be there."""
    if file.is_dir() or is_index(file):
        return [], []
    for index in file.parent.glob(f"*{INDEX_SUFFIX}"):
        with suppress(DLTypesError), reading(index):
            shard_of = read_index(index)[0]
            if file.name in shard_of.values():
                others = {name: shard for name, shard in shard_of.items() if shard != file.name}
                return list(others), sorted(map(str, set(others.values())))
    if parts := re.fullmatch(r"(.*-)\d+(-of-\d+\.safetensors)", file.name):
        alike = file.parent.glob(f"{glob.escape(parts[1])}[0-9]*{parts[2]}")
        return [], sorted(other.name for other in alike if other != file)
    return [], []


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
