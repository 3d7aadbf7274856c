"""The elements of a graph's constants, and the regularities that let one take another size."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dltypes.core.dtype import DTYPES, DType
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx import tensor
from dltypes.formats.protobuf import Message

_CODES = {"int32": "i", "int64": "q", "float16": "e", "float32": "f", "float64": "d"}
_OTHER_CODES = {"bool": "?", "int8": "b", "uint8": "B", "int16": "h"}


@dataclass(frozen=True)
class Constant:
    dtype: DType
    dims: tuple[int, ...]
    data: bytes

    @cached_property
    def numbers(self) -> tuple[Any, ...]:
        """Empty for a dtype in which no position is stored."""
        code = _CODES.get(self.dtype.name)
        return tensor.unpacked(self.data, code) if code else ()

    @cached_property
    def is_iota(self) -> bool:
        """Whether it is 0, 1, 2 and so on, in any shape."""
        return self.dtype.kind == "integer" and self.numbers == tuple(range(math.prod(self.dims)))

    def stride(self, axis: int) -> int:
        return math.prod(self.dims[axis + 1 :])

    def head(self, axis: int, count: int) -> Constant:
        """The first `count` along an axis."""
        size = self._bytes(self.stride(axis) * count)
        data = b"".join(self.data[start : start + size] for start in self._starts(axis))
        return Constant(self.dtype, (*self.dims[:axis], count, *self.dims[axis + 1 :]), data)

    def repeats(self, axis: int, period: int = 1) -> bool:
        size, times = self._bytes(self.stride(axis) * period), self.dims[axis] // period
        return all(
            self.data.startswith(self.data[start : start + size] * times, start)
            for start in self._starts(axis)
        )

    def steps(self, axis: int) -> Constant | None:
        """What is added from each place along an axis to the next, if it counts that way.

        Floats may count only by 1, since the step of a `linspace` depends on the size.
        """
        count, stride, numbers = self.dims[axis], self.stride(axis), self.numbers
        if count < 2 or not numbers:
            return None
        is_float, found = self.dtype.kind == "floating", []
        for block in range(0, len(numbers), count * stride):
            for start in range(block, block + stride):
                first, step = numbers[start], numbers[start + stride] - numbers[start]
                if is_float and not (first.is_integer() and step in (-1, 0, 1)):
                    return None
                line = numbers[start : block + count * stride : stride]
                if any(b - a != step for a, b in itertools.pairwise(line)):
                    return None
                found.append(step)
        if count == 2 and max(map(abs, found)) > 1 and not self.is_iota:  # Any two numbers count.
            return None
        dims = (*self.dims[:axis], 1, *self.dims[axis + 1 :])
        return Constant(DTYPES["float64"], dims, struct.pack(f"<{len(found)}d", *found))

    @cached_property
    def band(self) -> tuple[int, int, int | None, int] | None:
        """For a mask of two values that goes by diagonals: its two axes, and the first and last
        diagonal of the one value, with None for the first if it fills the corner."""
        reduced = self
        for axis, count in enumerate(self.dims):
            if count > 1 and reduced.repeats(axis):
                reduced = reduced.head(axis, 1)
        axes = [axis for axis, count in enumerate(reduced.dims) if count > 1]
        if len(axes) != 2:
            return None
        width, length = self._bytes(1), self._bytes(self.dims[axes[1]])
        rows = [reduced.data[at : at + length] for at in range(0, len(reduced.data), length)]
        if any(a[:-width] != b[width:] for a, b in itertools.pairwise(rows)):
            return None
        diagonals = [row[:width] for row in rows[:0:-1]]
        diagonals += (rows[0][at : at + width] for at in range(0, length, width))
        edges = [i for i, (a, b) in enumerate(itertools.pairwise(diagonals)) if a != b]
        if len(set(diagonals)) != 2 or len(edges) > 2:
            return None
        low = edges[0] + 2 - len(rows) if len(edges) == 2 else None
        return axes[0], axes[1], low, edges[-1] + 1 - len(rows)

    def _bytes(self, count: int) -> int:
        return self.dtype.nbytes([count])

    def _starts(self, axis: int) -> range:
        return range(0, len(self.data), self._bytes(self.dims[axis] * self.stride(axis)))


class Constants:
    """Those of the main graph, each read when it is first asked for, up to `max_bytes`."""

    def __init__(self, model: Message, folder: Path | None, max_bytes: float = math.inf) -> None:
        graph = model.message(proto.MODEL_GRAPH)
        self._folder, self._max_bytes = folder, max_bytes
        self._stored = {
            t.text(proto.TENSOR_NAME): t for t in graph.messages(proto.GRAPH_INITIALIZER)
        }
        for node in graph.messages(proto.GRAPH_NODE):
            if node.text(proto.NODE_OP) == "Constant":
                for attribute in node.messages(proto.NODE_ATTRIBUTE):
                    if attribute.has(proto.ATTRIBUTE_TENSOR):
                        value = attribute.message(proto.ATTRIBUTE_TENSOR)
                        self._stored[node.text(proto.NODE_OUTPUT)] = value
        self._read: dict[str, Constant | None] = {}

    def get(self, name: str) -> Constant | None:
        if name not in self._read:
            self._read[name] = self._load(self._stored[name]) if name in self._stored else None
        return self._read[name]

    def _load(self, stored: Message) -> Constant | None:
        dtype, dims, size = tensor.dtype_of(stored), tensor.dims_of(stored), tensor.size_of(stored)
        if dtype is None or (dtype.bits or 0) < 8 or not 0 < size <= self._max_bytes:
            return None
        if tensor.is_external(stored):
            data = tensor.external_bytes(stored, size, self._folder)
        elif stored.has(proto.TENSOR_RAW_DATA):
            data = stored.data(proto.TENSOR_RAW_DATA)
        else:
            data = _packed(tensor.read_values(stored, dtype, math.prod(dims), None) or (), dtype)
        return Constant(dtype, dims, data) if len(data) == size else None


def _packed(values: Sequence[Any], dtype: DType) -> bytes:
    code = (_CODES | _OTHER_CODES).get(dtype.name)
    try:
        return struct.pack(f"<{len(values)}{code}", *values) if code else b""
    except struct.error:
        return b""
