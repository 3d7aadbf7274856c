"""Damage that keeps protobuf and FlatBuffers well formed, so that it reaches what lies behind."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from random import Random

from scripts.fuzz.values import INTEGERS, damaged_bytes, damaged_text, repeats, with_integer

# The keys and values of a message.
Fields = list[tuple[int, int | bytes]]
Trail = tuple[int, ...]

_FIXED_SIZES = {1: 8, 5: 4}
_FLOATS = (0.0, -1.0, 0.5, 1e-45, 3e38, float("inf"), float("nan"))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    end = next(index for index in range(at, at + 10) if data[index] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[at:end])), end


def _varint_bytes(value: int) -> bytes:
    value %= 1 << 64
    return (
        bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint_bytes(value >> 7)
    )


def _is_text(data: bytes) -> bool:
    return data.isascii() and data.decode().isprintable()


def decoded(data: bytes) -> Fields:
    """With no schema: whatever parses as a message, and is not plain text, is taken for one."""
    fields: Fields = []
    at = len(data) if _is_text(data) else 0
    with suppress(LookupError, StopIteration):
        while at < len(data):
            key, at = _varint(data, at)
            value, at = _varint(data, at) if key & 7 in (0, 2) else (_FIXED_SIZES[key & 7], at)
            if key < 8 or (key & 7 and at + value > len(data)):
                return []
            fields.append((key, data[at : at + value] if key & 7 else value))
            at += value if key & 7 else 0
        return fields
    return []


def encoded(fields: Fields) -> bytes:
    parts = []
    for key, value in fields:
        body = _varint_bytes(value) if isinstance(value, int) else value
        parts += [_varint_bytes(key), _varint_bytes(len(body)) if key & 7 == 2 else b"", body]
    return b"".join(parts)


def _inner(key: int, value: int | bytes) -> Fields:
    return decoded(value) if key & 7 == 2 and isinstance(value, bytes) else []


class ProtobufDamage:
    """It also grafts in what other seeds have at the same place: ops, attributes, shapes."""

    def __init__(self, seeds: Iterable[bytes]) -> None:
        found: dict[Trail, dict[int, dict[int | bytes, None]]] = {}
        waiting: list[tuple[Trail, Fields]] = [((), decoded(data)) for data in seeds]
        for trail, fields in waiting:
            for key, value in fields:
                if value not in (known := found.setdefault(trail, {}).setdefault(key, {})):
                    known[value] = None
                    waiting.append(((*trail, key), _inner(key, value)))
        self._grafts = {
            trail: {key: list(values) for key, values in by_key.items()}
            for trail, by_key in found.items()
        }

    def __call__(self, data: bytes, rng: Random) -> bytes:
        fields = decoded(data)
        return self._damaged(fields, (), rng) if fields else damaged_bytes(data, rng)

    def _damaged(self, fields: Fields, trail: Trail, rng: Random) -> bytes:
        weights = [1 + len(value) ** 0.7 if isinstance(value, bytes) else 3 for _, value in fields]
        (index,) = rng.choices(range(len(fields)), weights)
        (key, value), choice = fields[index], rng.random()
        grafts = self._grafts.get(trail, {key: [value]})
        if (inner := _inner(key, value)) and rng.random() < (0.75 if trail else 0.97):
            fields[index] = key, self._damaged(inner, (*trail, key), rng)
        elif choice < 0.1:
            del fields[index]
        elif choice < 0.2:
            fields += [fields[index]] * repeats(rng, len(encoded([fields[index]])))
        elif choice < 0.22:
            fields[index] = rng.randrange(1, 26) << 3 | key & 7, value
        elif choice < 0.24:
            fields[index] = (key | 2, b"\1\2") if key & 7 == 0 else (key & ~7, 1)
        elif choice < 0.35:
            other = rng.choice(list(grafts))
            fields.append((other, rng.choice(grafts[other])))
        elif choice < 0.45:
            fields[index] = rng.choice([field for field in fields if field[0] == key])
        elif choice < 0.6 or inner:
            fields[index] = key, rng.choice(grafts.get(key, [value]))
        else:
            fields[index] = key, _other_value(key, value, rng)
        return encoded(fields)


def _other_value(key: int, value: int | bytes, rng: Random) -> int | bytes:
    if isinstance(value, int):
        return rng.choice([rng.choice(INTEGERS), rng.randrange(30), value + 1, value - 1])
    if key & 7 in _FIXED_SIZES:
        return struct.pack("<f" if len(value) == 4 else "<d", rng.choice(_FLOATS))
    if _is_text(value):
        return damaged_text(value.decode(), rng).encode(errors="surrogatepass")
    if len(value) % 4 == 0 and rng.random() < 0.3:
        at = rng.randrange(0, len(value), 4)
        return value[:at] + struct.pack("<f", rng.choice(_FLOATS)) + value[at + 4 :]
    if len(value) % 8 == 0 and rng.random() < 0.8:
        return with_integer(value, rng.randrange(0, len(value), 8), 8, rng.choice(INTEGERS))
    return damaged_bytes(value, rng)


class _Layout:
    """Where a flatbuffer's parts are, found with no schema by trying each field as an offset."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.tables: dict[int, None] = {}
        self.slots: list[int] = []
        self.fields: list[int] = []
        self.vectors: dict[int, int] = {}
        self._follow(0, depth=0)

    def _number(self, code: str, at: int) -> int:
        return struct.unpack_from(code, self.data, at if at >= 0 else len(self.data))[0]

    def _follow(self, field: int, depth: int) -> None:
        with suppress(struct.error):
            target = field + self._number("<I", field)
            if target == field or target % 4 or target in self.tables or depth > 12:
                return
            if not self._table(target, depth) and target not in self.vectors:
                count = self._number("<I", target)
                if target + count < len(self.data):
                    self.vectors[target] = count
                    for item in range(min(count, 100)):
                        self._follow(target + 4 + 4 * item, depth + 1)

    def _table(self, at: int, depth: int) -> bool:
        vtable = at - self._number("<i", at)
        if not 0 <= vtable <= len(self.data) - 4:
            return False
        length, size = struct.unpack_from("<HH", self.data, vtable)
        slots = range(vtable + 4, vtable + length, 2)
        if not 4 <= length < 80 or length % 2 or not 4 <= size < 200:
            return False
        offsets = [self._number("<H", slot) for slot in slots]
        if any(offset >= size for offset in offsets):
            return False
        self.tables[at] = None
        self.slots += slots
        for field in (at + offset for offset in offsets if offset):
            self.fields.append(field)
            self._follow(field, depth + 1)
        return True


def damaged_flatbuffer(data: bytes, rng: Random) -> bytes:
    layout = _Layout(data)
    if not (layout.fields and layout.vectors):
        return damaged_bytes(data, rng)
    field, (vector, count) = rng.choice(layout.fields), rng.choice(list(layout.vectors.items()))
    item = vector + 4 + 4 * rng.randrange(min(count, 100) or 1)
    match rng.randrange(9):
        case 0:
            return with_integer(data, rng.choice(layout.slots), 2, rng.choice([0, 0, 4, 8, 12]))
        case 1:
            return with_integer(data, field, rng.choice([1, 4]), rng.choice(INTEGERS))
        case 2:
            at = rng.choice([field, item])
            return with_integer(data, at, 4, rng.choice([*layout.tables, *layout.vectors]) - at)
        case 3:
            return with_integer(data, vector, 4, rng.choice([0, count - 1, count + 1, 1 << 30]))
        case 4:
            return with_integer(data, item, 4, rng.choice(INTEGERS))
        case 5:
            return data[:item] + struct.pack("<f", rng.choice(_FLOATS)) + data[item + 4 :]
        case 6:
            at = vector + 4 + rng.randrange(count or 1)
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
    # Offsets point forwards, so a field can be given any new vector at the end.
    padded = data + bytes(-len(data) % 4)
    with suppress(struct.error):
        old = field + struct.unpack_from("<I", data, field)[0]
        vector, count = (old, layout.vectors[old]) if old in layout.vectors else (vector, count)
    content = data[vector + 4 :][:count]
    if _is_text(content):
        content = damaged_text(content.decode(), rng).encode(errors="surrogatepass")
        count = len(content)
    else:
        count = repeats(rng, 4)
        content = data[vector + 4 :][:4] * count
    padded = with_integer(padded, field, 4, len(padded) - field)
    return padded + struct.pack("<I", count) + content + b"\0"
