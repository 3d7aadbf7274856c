"""A lazy, bounds-checked reader of FlatBuffers. Fields are addressed by their slot number."""

from __future__ import annotations

import struct
from typing import Any

from dltypes.formats.blob import Blob, damaged


class Table:
    def __init__(self, blob: Blob, position: int) -> None:
        self._blob = blob
        self.position = position
        self._vtable = position - blob.integer("i", position)
        self._vtable_size, size = blob.unpack("HH", self._vtable)
        if self._vtable_size < 4 or self._vtable_size % 2:
            raise damaged("it is not a valid flatbuffer")
        blob.require(position, size)

    @classmethod
    def root(cls, blob: Blob) -> Table:
        return cls(blob.metered(), blob.integer("I", 0))

    def integer(self, slot: int, code: str) -> int:
        position = self.field(slot)
        return 0 if position is None else self._blob.integer(code, position)

    def number(self, slot: int, code: str, default: float) -> Any:
        position = self.field(slot)
        return default if position is None else self._blob.unpack(code, position)[0]

    def table(self, slot: int) -> Table | None:
        position = self.field(slot)
        return None if position is None else Table(self._blob, self._follow(position))

    def data(self, slot: int, item_size: int = 1) -> Blob:
        """The contents of a vector, unread. Empty if the field is not set."""
        position = self.field(slot)
        return Blob.of(b"") if position is None else self._vector(position, item_size)

    def text(self, slot: int) -> str:
        position = self.field(slot)
        return "" if position is None else self._text(position)

    def numbers(self, slot: int, code: str) -> list[Any]:
        data = self.data(slot, struct.calcsize("<" + code)).read()
        return [value for (value,) in struct.iter_unpack("<" + code, data)]

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._blob, self._follow(item)) for item in self._items(slot)]

    def texts(self, slot: int) -> list[str]:
        return [self._text(item) for item in self._items(slot)]

    def field(self, slot: int) -> int | None:
        """Where the field is, if it is set."""
        entry = 4 + 2 * slot
        offset = self._blob.integer("H", self._vtable + entry) if entry < self._vtable_size else 0
        return self.position + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + self._blob.integer("I", position)

    def _vector(self, position: int, item_size: int) -> Blob:
        start = self._follow(position)
        return self._blob.slice(start + 4, self._blob.integer("I", start) * item_size)

    def _text(self, position: int) -> str:
        text = self._vector(position, 1)
        self._blob.require(self._follow(position) + 4, text.size + 1)  # With its closing zero.
        return text.text()

    def _items(self, slot: int) -> range:
        position = self.field(slot)
        if position is None:
            return range(0)
        start = self._follow(position) + 4
        return range(start, start + self._vector(position, 4).size, 4)
