"""Snappy's raw format, in which TensorFlow may store the blocks of a checkpoint's index."""

from __future__ import annotations

from dltypes.formats.blob import damaged
from dltypes.formats.protobuf import varint

_LONGEST_SHORT_LITERAL = 60


def decompress(data: bytes) -> bytes:
    """No element gives over 64 bytes for the two or more that it takes, so this cannot blow up."""
    size, at = varint(data, 0)
    result = bytearray()
    while at < len(data):
        kind, rest, at = data[at] & 3, data[at] >> 2, at + 1
        width = max(rest + 1 - _LONGEST_SHORT_LITERAL, 0) if kind == 0 else (1, 2, 4)[kind - 1]
        number, at = int.from_bytes(data[at : at + width], "little"), at + width
        if kind == 0:
            length = (number if width else rest) + 1
            result += data[at : at + length]
            at += length
            continue
        length, back = (
            (4 + (rest & 7), (rest >> 3 << 8) + number) if kind == 1 else (rest + 1, number)
        )
        if not 0 < back <= len(result):
            raise damaged("a compressed block is damaged")
        # A copy may reach into what it has just written.
        start = len(result) - back
        result += (result[start : start + length] * (length // back + 1))[:length]
    if len(result) != size or at != len(data):
        raise damaged("a compressed block is damaged")
    return bytes(result)
