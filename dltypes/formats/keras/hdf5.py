"""List the datasets of an HDF5 file, in the layout that h5py writes by default."""

from __future__ import annotations

from collections.abc import Iterator

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.ports import MAX_NESTING
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError
from dltypes.formats.blob import Blob, damaged

_DATASPACE, _DATATYPE, _ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE = 0x01, 0x03, 0x0C, 0x10, 0x11
_INTEGER, _FLOAT, _STRING, _OPAQUE, _COMPOUND, _ENUM, _VARIABLE_LENGTH = 0, 1, 3, 5, 6, 8, 9
_ROOT_OBJECT = 64
_ENTRY_SIZE = 40
_MAX_NAME = 4096
# Keras makes two groups for each level of nested layers.
_MAX_DEPTH = 4 * MAX_NESTING


def datasets(blob: Blob) -> Iterator[tuple[str, TensorSpec]]:
    """The path and spec of every dataset."""
    head = blob.peek(0, 16)
    if not head.startswith(b"\x89HDF\r\n\x1a\n\0") or head[13:15] != b"\x08\x08":
        raise FileError("they are not in HDF5's default layout")
    return _Reader(blob.metered()).walk(blob.integer("Q", _ROOT_OBJECT), ())


class _Reader:
    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.visited: set[int] = set()

    def walk(self, address: int, path: tuple[str, ...]) -> Iterator[tuple[str, TensorSpec]]:
        if len(path) > _MAX_DEPTH:
            raise damaged(f"their groups are nested more than {_MAX_DEPTH} levels deep")
        messages = list(self._messages(address))
        by_type = dict(messages)
        if _SYMBOL_TABLE in by_type:
            tree, heap = by_type[_SYMBOL_TABLE].unpack("QQ", 0)
            for name, child in self._children(tree, self.blob.integer("Q", heap + 24)):
                yield from self.walk(child, (*path, name))
        elif _DATASPACE in by_type and _DATATYPE in by_type:
            version, rank = by_type[_DATASPACE].unpack("BB", 0)
            shape = by_type[_DATASPACE].unpack(f"{rank}Q", 8 if version == 1 else 4)
            labels = (self._dtype_label(data) for kind, data in messages if kind == _ATTRIBUTE)
            dtype = next(filter(None, labels), None) or _dtype(by_type[_DATATYPE])
            self.blob.spend(sum(map(len, path)))
            yield "/".join(path), tensor_spec(dtype, shape)

    def _enter(self, address: int) -> None:
        if address in self.visited:
            raise damaged("their structure has a loop")
        self.visited.add(address)

    def _messages(self, address: int) -> Iterator[tuple[int, Blob]]:
        if self.blob.integer("B", address) != 1:
            raise FileError("they are not in HDF5's default layout")
        blocks = [(address + 16, self.blob.integer("I", address + 8))]
        for start, size in blocks:
            self._enter(start)
            position = start
            while position + 8 <= start + size:
                kind, length = self.blob.unpack("HH", position)
                data = self.blob.slice(position + 8, length)
                position += 8 + length
                if kind == _CONTINUATION:
                    blocks.append(data.unpack("QQ", 0))
                yield kind, data

    def _children(self, node: int, names: int) -> Iterator[tuple[str, int]]:
        """Walk a group's B-tree down to its symbol table nodes."""
        self._enter(node)
        mark, count = self.blob.unpack("4s2xH", node)
        for index in range(count):
            if mark == b"TREE":
                yield from self._children(self.blob.integer("Q", node + 32 + 16 * index), names)
            else:
                name, address = self.blob.unpack("QQ", node + 8 + _ENTRY_SIZE * index)
                yield self._name(names + name), address

    def _name(self, address: int) -> str:
        text = self.blob.peek(address, 128)
        text = text if b"\0" in text else self.blob.peek(address, _MAX_NAME)
        return text.partition(b"\0")[0].decode("utf-8", "backslashreplace")

    def _dtype_label(self, attribute: Blob) -> DType | None:
        """Keras stores bfloat16 as opaque bytes, with the name in an attribute called `dtype`."""
        version, *sizes = attribute.unpack("BxHHH", 0)
        if version != 1 or attribute.read(8, sizes[0]) != b"dtype\0":
            return None
        length, heap, wanted = attribute.unpack("IQI", 8 + sum(map(_padded, sizes)))
        position = heap + 16
        while (index := self.blob.integer("H", position)) not in (0, wanted):
            position += 16 + _padded(self.blob.integer("Q", position + 8))
        return DTYPES.get(self.blob.slice(position + 16, length).text()) if index else None


def _padded(size: int) -> int:
    return -(-size // 8) * 8


def _dtype(datatype: Blob) -> DType:
    first, flags, size = datatype.unpack("BB2xI", 0)
    name = {
        _INTEGER: f"{'int' if flags & 8 else 'uint'}{8 * size}",
        _FLOAT: f"float{8 * size}",
        _OPAQUE: f"bits{8 * size}",
        _COMPOUND: f"complex{8 * size}",
        _ENUM: "bool",
        _STRING: "string",
        _VARIABLE_LENGTH: "string",
    }.get(first & 0x0F, "void")
    return DTYPES.get(name, DTYPES["void"])
