"""A tensor as ONNX stores it, in the model or beside it."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.formats.blob import beside, open_blob, stored_shape
from dltypes.formats.onnx import fields as proto
from dltypes.formats.protobuf import Message

# Shapes and scales are read, and so are tables of positions. Nothing larger is.
MAX_ITEMS, MAX_INDICES = 64, 1 << 17

_LAYOUTS = {
    "bool": "?",
    **{f"int{8 << i}": code for i, code in enumerate("bhiq")},
    **{f"uint{8 << i}": code for i, code in enumerate("BHIQ")},
    "float32": "f",
    "float64": "d",
}


class Tensor(NamedTuple):
    name: str
    dtype: DType | None
    dims: tuple[int, ...]
    values: tuple[Any, ...] | None
    # Whether the file holds fewer bytes than the dims need.
    is_short: bool = False


def dims_of(stored: Message, field: int = proto.TENSOR_DIMS) -> tuple[int, ...]:
    return stored_shape(stored.integers(field), "a weight")


def dtype_of(stored: Message) -> DType | None:
    return ONNX_CODES.get(stored.integer(proto.TENSOR_DTYPE))


def size_of(stored: Message) -> int:
    """In bytes; 0 where the dtype does not say."""
    dtype = dtype_of(stored)
    return dtype.nbytes(dims_of(stored)) if dtype and dtype.bits else 0


def is_external(stored: Message) -> bool:
    return stored.integer(proto.TENSOR_LOCATION) == 1


def unpacked(data: bytes, code: str) -> tuple[Any, ...]:
    return struct.unpack_from(f"<{len(data) // struct.calcsize(code)}{code}", data)


def read_tensor(stored: Message, folder: Path | None) -> Tensor:
    """With its values, if they are few and of a kind that shapes are computed from."""
    dtype, dims = dtype_of(stored), dims_of(stored)
    tensor, count = Tensor(stored.text(proto.TENSOR_NAME), dtype, dims, None), math.prod(dims)
    if dtype is None or dtype.bits is None:
        return tensor
    is_raw = stored.has(proto.TENSOR_RAW_DATA)
    if is_raw and stored.data_size(proto.TENSOR_RAW_DATA) < dtype.nbytes(dims):
        return tensor._replace(is_short=True)
    limit = MAX_INDICES if dtype.name in ("int32", "int64") else MAX_ITEMS
    if dtype.name not in _LAYOUTS or count > limit:
        return tensor
    return tensor._replace(values=read_values(stored, dtype, count, folder))


def read_values(
    stored: Message, dtype: DType, count: int, folder: Path | None
) -> tuple[Any, ...] | None:
    """None unless the file has just so many. A float of 8 bits or fewer is given as its code."""
    data, typed = None, proto.TENSOR_TYPED_DATA.get(dtype.name, proto.TENSOR_INT32_DATA)
    if is_external(stored):
        data = external_bytes(stored, dtype.nbytes([count]), folder)
    elif stored.size > 16 * max(count, MAX_INDICES):
        return None
    elif stored.has(proto.TENSOR_RAW_DATA) or dtype.name in ("float32", "float64"):
        data = stored.data(proto.TENSOR_RAW_DATA if stored.has(proto.TENSOR_RAW_DATA) else typed)
    if dtype.name not in _LAYOUTS:
        values = _narrow_values(stored, dtype, count, data)
    elif data is None:
        values = tuple(stored.integers(typed))
    else:
        values = unpacked(data, _LAYOUTS[dtype.name])
    return values if len(values) == count else None


def _narrow_values(
    stored: Message, dtype: DType, count: int, data: bytes | None
) -> tuple[Any, ...]:
    bits = dtype.bits or 0
    if data is None:  # Each integer then holds one 16-bit float, or one byte.
        size = 2 if bits == 16 else 1
        codes = stored.integers(proto.TENSOR_INT32_DATA)
        data = b"".join((code % 256**size).to_bytes(size, "little") for code in codes)
    if dtype.name == "float16":
        return unpacked(data, "e")
    if dtype.name == "bfloat16":
        return unpacked(b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2)), "f")
    if bits not in (2, 4, 8):
        return ()
    codes = [byte >> shift & (1 << bits) - 1 for byte in data for shift in range(0, 8, bits)]
    sign = 1 << bits - 1 if dtype.kind == "integer" and dtype.signed else 0
    return tuple((code ^ sign) - sign for code in codes[:count])


def external_bytes(stored: Message, size: int, folder: Path | None) -> bytes:
    """Empty if they are missing, which the signature reports."""
    place = stored.strings_by_key(proto.TENSOR_EXTERNAL_DATA)
    if folder is None or not (file := beside(folder, place.get("location", ""))).is_file():
        return b""
    with open_blob(file) as blob:
        offset = int(place.get("offset") or 0)
        return blob.read(offset, size) if 0 <= offset <= blob.size - size else b""


def needed_bytes(tensors: Iterable[Message]) -> dict[str, int]:
    """The files that these tensors are in, with the size that each must have."""
    needed: dict[str, int] = {}
    for tensor in filter(is_external, tensors):
        place, size = tensor.strings_by_key(proto.TENSOR_EXTERNAL_DATA), size_of(tensor)
        location = place.get("location", "")
        needed[location] = max(int(place.get("offset") or 0) + size, needed.get(location, 0))
    return needed
