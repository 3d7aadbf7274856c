"""A lazy reader of protobuf's wire format. A large field is read only when asked for."""

from __future__ import annotations

from collections.abc import Iterator

from dltypes.formats.blob import Blob, damaged

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_WINDOW = 4096
_LONGEST_HEADER = 20


def varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise damaged("it is cut short or damaged: a number does not end")


def _signed(value: int) -> int:
    value &= (1 << 64) - 1
    return value - (1 << 64) if value >> 63 else value


def encoded(number: int, value: int | bytes) -> bytes:
    """One field: a number from 0 up, or bytes with their length."""
    if isinstance(value, int):
        return _encoded_varint(number << 3) + _encoded_varint(value)
    return heading(number, len(value)) + value


def heading(number: int, size: int) -> bytes:
    """What stands before a field of that many bytes."""
    return _encoded_varint(number << 3 | _LENGTH_DELIMITED) + _encoded_varint(size)


def _encoded_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _bytes_of(field: Blob | bytes) -> bytes:
    return field if isinstance(field, bytes) else field.read()


class Message:
    """The fields of one message, by number."""

    __slots__ = ("_fields", "_source")

    def __init__(self, source: Blob | bytes) -> None:
        self._source = source
        self._fields: dict[int, list[int | Blob | bytes]] = {}
        window, size = (source, len(source)) if isinstance(source, bytes) else (b"", source.size)
        start = position = 0
        while position < size:
            if position + _LONGEST_HEADER > start + len(window) < size:
                assert isinstance(source, Blob)
                window, start = source.peek(position, _WINDOW), position
            key, cursor = varint(window, position - start)
            number, wire_type = key >> 3, key & 7
            if number == 0 or wire_type not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32):
                raise damaged("it is not valid protobuf")
            field: int | Blob | bytes
            if wire_type in (_FIXED64, _FIXED32):
                field = 8 if wire_type == _FIXED64 else 4
            else:
                field, cursor = varint(window, cursor)
            position = start + cursor
            if wire_type != _VARINT:
                length, position = field, position + field
                if cursor + length <= len(window):
                    field = window[cursor : cursor + length]
                elif isinstance(source, Blob):
                    field = source.slice(position - length, length)
                else:
                    raise damaged("it is cut short or damaged: a field runs past its message")
            self._fields.setdefault(number, []).append(field)

    @property
    def size(self) -> int:
        return len(self._source) if isinstance(self._source, bytes) else self._source.size

    def serialized(self) -> bytes:
        return _bytes_of(self._source)

    def in_memory(self) -> Message:
        return self if isinstance(self._source, bytes) else Message(self._source.read())

    def without(self, *numbers: int) -> bytes:
        """The other fields, of a message that has no floats of its own."""
        return b"".join(
            encoded(number, field if isinstance(field, int) else _bytes_of(field))
            for number, fields in self._fields.items()
            if number not in numbers
            for field in fields
        )

    def may_contain(self, data: bytes) -> bool:
        """A quick test that reads nothing. False is certain."""
        return not isinstance(self._source, bytes) or data in self._source

    def has(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def integers(self, number: int) -> list[int]:
        values = []
        for field in self._fields.get(number, ()):
            if isinstance(field, int):
                values.append(_signed(field))
                continue
            packed, position = _bytes_of(field), 0
            while position < len(packed):
                value, position = varint(packed, position)
                values.append(_signed(value))
        return values

    def data(self, number: int) -> bytes:
        """The bytes of a field, or of all the floats in a repeated one."""
        return b"".join(map(_bytes_of, self._blobs(number)))

    def data_size(self, number: int) -> int:
        return sum(len(b) if isinstance(b, bytes) else b.size for b in self._blobs(number))

    def span(self, number: int) -> tuple[int, int] | None:
        """Where a field is in the file, if it is large enough to have been left unread."""
        blobs = self._blobs(number)
        return blobs[0].span if len(blobs) == 1 and isinstance(blobs[0], Blob) else None

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def texts(self, number: int) -> list[str]:
        return [_bytes_of(blob).decode("utf-8", "backslashreplace") for blob in self._blobs(number)]

    def message(self, number: int) -> Message:
        """The field, or an empty message if it is not set."""
        blobs = self._blobs(number)
        return Message(blobs[-1] if blobs else b"")

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self._blobs(number))

    def strings_by_key(self, number: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(number)}

    def messages_by_key(self, number: int) -> dict[str, Message]:
        return {entry.text(1): entry.message(2) for entry in self.messages(number)}

    def _blobs(self, number: int) -> list[Blob | bytes]:
        fields = self._fields.get(number, ())
        blobs = [field for field in fields if not isinstance(field, int)]
        if len(blobs) < len(fields):
            raise damaged("a field has the wrong type, so it is damaged or in another format")
        return blobs
