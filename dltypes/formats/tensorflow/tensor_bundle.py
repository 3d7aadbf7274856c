"""The index of a TensorFlow checkpoint: a LevelDB table of where each tensor's bytes are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import TENSORFLOW_CODES, from_code
from dltypes.errors import FileError
from dltypes.formats.blob import Blob, damaged, open_blob, stored_shape
from dltypes.formats.protobuf import Message, varint
from dltypes.formats.side_files import shortfalls
from dltypes.formats.tensorflow import snappy

_FOOTER_SIZE, _SNAPPY = 48, 1
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_HEADER_SHARDS, _HEADER_BIG_ENDIAN = 1, 2
_ENTRY_DTYPE, _ENTRY_SHAPE, _ENTRY_SHARD, _ENTRY_OFFSET, _ENTRY_SIZE = 1, 2, 3, 4, 5
_ENTRY_SLICES, _SHAPE_DIM, _DIM_SIZE = 7, 2, 1


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    file: str
    offset: int
    size: int
    is_sliced: bool


def read_index(path: Path) -> list[Entry]:
    with open_blob(path) as file:
        blob = file.metered()
        footer = blob.peek(max(0, blob.size - _FOOTER_SIZE), _FOOTER_SIZE)
        if not footer.endswith(_TABLE_MAGIC):
            raise damaged("it is cut short or damaged")
        blocks = _items(blob, _handle(footer, _handle(footer, 0)[1])[0])
        messages = {
            key: Message(value)
            for _, handle in blocks
            for key, value in _items(blob, _handle(handle, 0)[0])
        }
    header = messages.pop(b"")
    if header.integer(_HEADER_BIG_ENDIAN):
        raise FileError("it was written on a big-endian machine")
    shards = header.integer(_HEADER_SHARDS)
    return [
        Entry(
            key.decode(errors="backslashreplace"),
            from_code(entry.integer(_ENTRY_DTYPE), TENSORFLOW_CODES, "TensorFlow"),
            _shape(entry.message(_ENTRY_SHAPE)),
            f"{path.stem}.data-{entry.integer(_ENTRY_SHARD):05}-of-{shards:05}",
            entry.integer(_ENTRY_OFFSET),
            entry.integer(_ENTRY_SIZE),
            entry.has(_ENTRY_SLICES) or key.startswith(b"\0"),
        )
        for key, entry in messages.items()
    ]


def missing_variables(model: Path) -> tuple[str, ...]:
    """What is wrong with the files that hold the variables of a saved_model.pb."""
    index = "variables/variables.index"
    if problems := shortfalls(model, {index: _FOOTER_SIZE}):
        return problems
    try:
        entries = read_index(model.parent / index)
    except FileError as error:
        return (f"the weights file `{index}` cannot be read: {error.message}",)
    needed: dict[str, int] = {}
    for entry in entries:
        name = f"variables/{entry.file}"
        needed[name] = max(entry.offset + entry.size, needed.get(name, 0))
    return shortfalls(model, needed)


def _shape(shape: Message) -> tuple[int, ...]:
    return stored_shape(
        [dim.integer(_DIM_SIZE) for dim in shape.messages(_SHAPE_DIM)], "a variable"
    )


def _handle(data: bytes, position: int) -> tuple[tuple[int, int], int]:
    """A block's offset and size, and the position after them."""
    offset, position = varint(data, position)
    size, position = varint(data, position)
    return (offset, size), position


def _items(blob: Blob, handle: tuple[int, int]) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of one block. A key is stored without what it shares with the last."""
    block, compression = blob.read(*handle), blob.integer("B", sum(handle))
    if compression > _SNAPPY:
        raise damaged("a block has an unknown compression")
    block = snappy.decompress(block) if compression else block
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, position = b"", 0
    while position < end:
        shared, position = varint(block, position)
        (key_size, value_size), position = _handle(block, position)
        key = key[:shared] + block[position : position + key_size]
        position += key_size + value_size
        blob.spend(len(key))
        yield key, block[position - value_size : position]
