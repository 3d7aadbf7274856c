"""The strings and constants of a serialized StableHLO module, which is MLIR bytecode."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import numbered
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.blob import Blob, damaged

MAGIC = b"ML\xefR"

_STRINGS, _DIALECTS, ENTRIES, ENTRY_SIZES = 0, 1, 2, 3
# Codes of the VHLO dialect. Those left out include bool, int32 and int64: a constant of these
# cannot be told from an op's own lists of axes and sizes.
_TENSOR_ATTRIBUTE, _COMPLEX_TYPE, _TENSOR_TYPE = 15, 1, 20
_WEIGHT_TYPES = numbered(
    """- - bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 - - int4 int8 int16 - - uint4
    uint8 uint16 - - - - - - - - - float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz - int2 uint2
    - - float8_e4m3 float8_e3m4 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e8m0fnu"""
)


class Constant(NamedTuple):
    """Its `entry` is its `head`, the size of its `data`, and that."""

    spec: TensorSpec
    entry: Blob
    head: Blob
    data: Blob


class _Cursor:
    def __init__(self, blob: Blob, position: int = 0) -> None:
        self.blob = blob
        self.position = position

    def take(self, size: int) -> Blob:
        self.position += size
        return self.blob.slice(self.position - size, size)

    def varint(self) -> int:
        """The trailing zero bits of the first byte count the bytes that follow."""
        first = self.blob.integer("B", self.position)
        size = (first & -first).bit_length() or 9
        return int.from_bytes(self.take(size).read(), "little") >> min(size, 8)

    def section(self) -> tuple[int, Blob]:
        header, size = self.take(1).read()[0], self.varint()
        if header & 0x80:
            alignment = self.varint()
            self.position += -self.position % alignment
        return header & 0x7F, self.take(size)


class Module:
    def __init__(self, blob: Blob) -> None:
        blob = blob.metered()
        head = blob.peek(0, 256)
        if not head.startswith(MAGIC) or b"\0" not in head:
            raise damaged("its StableHLO module is damaged")
        cursor = _Cursor(blob, head.index(b"\0", len(MAGIC) + 1) + 1)
        self.header, self.has_alignment = head[: cursor.position], False
        self.sections: dict[int, Blob] = {}
        while cursor.position < blob.size:
            self.has_alignment |= blob.integer("B", cursor.position) >= 0x80
            kind, section = cursor.section()
            self.sections[kind] = section
        cursor = _Cursor(self.sections[_STRINGS])
        sizes = [cursor.varint() for _ in range(cursor.varint())]
        self.strings = [cursor.take(size).text()[:-1] for size in reversed(sizes)]

    def constants(self) -> Iterator[TensorSpec]:
        """The spec of each distinct array constant that could be a weight."""
        return (constant.spec for constant in self.tensors())

    def tensors(self) -> Iterator[Constant]:
        attributes, types = self._entries()
        for attribute in filter(None, attributes):
            value = _Cursor(attribute)
            if value.varint() != _TENSOR_ATTRIBUTE or not (tensor := types[value.varint()]):
                continue
            cursor = _Cursor(tensor)
            if cursor.varint() == _TENSOR_TYPE:
                # Sizes are zigzag-encoded, and a constant's are never negative.
                shape = [cursor.varint() >> 1 for _ in range(cursor.varint())]
                dtype = _element(types, cursor.varint())
                if shape and dtype:
                    head, data = attribute.slice(0, value.position), value.take(value.varint())
                    yield Constant(tensor_spec(dtype, shape), attribute, head, data)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """Of the attributes, and of the types that follow them."""
        sizes = _Cursor(self.sections[ENTRY_SIZES])
        return sizes.varint(), sizes.varint()

    @cached_property
    def groups(self) -> list[tuple[int, list[tuple[Blob, int]]]]:
        """Runs of entries, each after its dialect's number. An entry is binary, or else text."""
        sizes, data = _Cursor(self.sections[ENTRY_SIZES]), _Cursor(self.sections[ENTRIES])
        left, groups = sizes.varint() + sizes.varint(), []
        while left > 0:
            dialect, count = sizes.varint(), sizes.varint()
            pairs = (divmod(sizes.varint(), 2) for _ in range(count))
            groups.append((dialect, [(data.take(size), is_binary) for size, is_binary in pairs]))
            left -= count
        return groups

    def _entries(self) -> tuple[list[Blob | None], list[Blob | None]]:
        """The encoded attributes and types, with None for those outside VHLO."""
        cursor = _Cursor(self.sections[_DIALECTS])
        dialects = []
        for _ in range(cursor.varint()):
            name, has_version = divmod(cursor.varint(), 2)
            dialects.append(self.strings[name])
            if has_version:
                cursor.section()
        entries = [
            entry if is_binary and dialects[dialect] == "vhlo" else None
            for dialect, group in self.groups
            for entry, is_binary in group
        ]
        return entries[: self.counts[0]], entries[self.counts[0] :]


def _element(types: list[Blob | None], index: int) -> DType | None:
    entry = types[index]
    if entry is None:
        return None
    cursor = _Cursor(entry)
    code = cursor.varint()
    if code != _COMPLEX_TYPE:
        return _WEIGHT_TYPES.get(code)
    part = _element(types, cursor.varint())
    return DTYPES.get(f"complex{2 * part.bits}") if part and part.bits else None
