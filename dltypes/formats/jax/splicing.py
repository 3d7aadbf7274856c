"""Write a JAX export with its large constants filled in, without copying them in memory.

MLIR stores a constant whose elements are all equal, a splat, as one element. So a module is
exported with a splat for each weight, and the weight's bytes take the place of that element.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from dltypes.core.spec import TensorSpec
from dltypes.formats.blob import Blob
from dltypes.formats.flatbuffer import Table
from dltypes.formats.jax.export import MODULE
from dltypes.formats.jax.stablehlo import ENTRIES, ENTRY_SIZES, Module

Pieces = list[bytes | memoryview]


def _varint(number: int) -> bytes:
    size = max(-(-number.bit_length() // 7), 1)
    return ((number << 1 | 1) << size - 1).to_bytes(size, "little")


def _size(pieces: Sequence[bytes | memoryview]) -> int:
    return sum(map(len, pieces))


def filled(bytecode: bytes, data: Mapping[tuple[TensorSpec, bytes], memoryview]) -> Pieces | None:
    """`data` is by a splat's spec and element. Returns None unless the module has each of them."""
    module = Module(Blob.of(bytecode))
    found = {
        each.entry.span: (each, data[key])
        for each in module.tensors()
        if (key := (each.spec, each.data.read())) in data
    }
    if len(found) != len(data) or module.has_alignment:
        return None
    entries: Pieces = []
    sizes = [_varint(count) for count in module.counts]
    for dialect, group in module.groups:
        sizes += [_varint(dialect), _varint(len(group))]
        for entry, is_binary in group:
            pieces: Pieces = [entry.read()]
            if entry.span in found:
                tensor, elements = found[entry.span]
                pieces = [tensor.head.read(), _varint(len(elements)), elements]
            entries += pieces
            sizes.append(_varint(2 * _size(pieces) + is_binary))
    changed = {ENTRIES: entries, ENTRY_SIZES: list[bytes | memoryview](sizes)}
    result: Pieces = [module.header]
    for kind, section in module.sections.items():
        pieces = changed.get(kind, [section.read()])
        result += [bytes([kind]), _varint(_size(pieces)), *pieces]
    return result


def with_module(exported: bytes, module: Pieces) -> Pieces:
    """Append a module to an export that was serialized with an empty one, and point to it."""
    head = bytearray(exported + bytes(-len(exported) % 4))
    field = Table.root(Blob.of(exported)).field(MODULE)
    assert field is not None
    struct.pack_into("<I", head, field, len(head) - field)
    return [bytes(head), struct.pack("<I", _size(module)), *module]
