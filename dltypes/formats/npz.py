"""NumPy's .npz and .npy files. Object arrays are listed, never unpickled."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass
from pathlib import Path

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.ports import Port
from dltypes.core.signature import Signature
from dltypes.core.spec import tensor_spec
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import Blob, damaged, open_blob, stored_shape
from dltypes.formats.safetensors import weights_signature
from dltypes.symbolic.expression import parse_python

_MAX_HEADER = 10_000  # NumPy's own limit.
HEAD_SIZE = _MAX_HEADER + 12

_DESCRIPTION = re.compile(r"[<>|=]?([A-Za-z])(\d*)(?:(?<=8)\[\w+\])?")
_NUMBERS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_OTHERS = {"U": "string", "S": "string", "O": "object", "M": "datetime64", "m": "timedelta64"}
_RAW = {"1": "bits8", "2": "bits16"}


@dataclass(frozen=True)
class Header:
    dtype: DType
    shape: tuple[int, ...]
    description: str
    fortran_order: bool
    data_start: int


def read(path: Path) -> list[Signature]:
    with open_blob(path) as blob:
        head = blob.peek(0, HEAD_SIZE)
        if not head.startswith(b"PK"):
            return [_signature([_read_array("array", head, blob.size, named=False)], "npy")]
    with open_archive(path) as archive:
        ports = [
            _read_array(name[:-4], archive.head(name, HEAD_SIZE), archive.size(name))
            for name in archive.names
        ]
    return [_signature(ports, "npz")]


def _signature(ports: list[Port], format: str) -> Signature:
    raw = any(port.spec.dtype_text in _RAW.values() for port in ports)
    note = "NumPy saves bfloat16, float8 and the like as raw bytes, so their dtype is not stored"
    return weights_signature(ports, format, [note] if raw else [])


def _read_array(name: str, head: bytes, size: int, named: bool = True) -> Port:
    header = read_header(name, head, size)
    return Port((name,), tensor_spec(header.dtype, header.shape), named)


def read_header(name: str, head: bytes, size: int) -> Header:
    """`head` is the start of an array of `size` bytes."""
    if not head.startswith(b"\x93NUMPY"):
        raise damaged(f"`{name}` does not start as an array does")
    blob = Blob.of(head)
    start, length = (10, blob.integer("H", 8)) if head[6] == 1 else (12, blob.integer("I", 8))
    if length > _MAX_HEADER:
        raise damaged(f"the header of `{name}` is over {_MAX_HEADER:,} bytes")
    # Python warns of odd escapes, and of a number that runs into a word. Field names may have
    # either, and are not used.
    text = re.sub(
        r"\\.|(?<=[\d.])(?=and|or|i[fns]|not|for|else)", "_", blob.slice(start, length).text()
    )
    try:
        header = ast.literal_eval(parse_python(text.strip()))
    except (SyntaxError, MemoryError):
        raise damaged(f"the header of `{name}` is not valid") from None
    dtype, shape = _dtype(header["descr"]), stored_shape(header["shape"], f"`{name}`")
    spec = tensor_spec(dtype, shape)
    if dtype.bits and size - start - length < math.prod(shape) * dtype.bits // 8:
        raise damaged(f"`{name}` is cut short: it has too few bytes for {spec}")
    return Header(dtype, shape, str(header["descr"]), bool(header["fortran_order"]), start + length)


def _dtype(description: object) -> DType:
    found = _DESCRIPTION.fullmatch(description) if isinstance(description, str) else None
    if found is None:
        return DTYPES["void"]
    letter, size = found.groups()
    # ml_dtypes' float8_e5m2 is written as `f1`, which NumPy itself cannot load.
    number = f"{_NUMBERS[letter]}{8 * int(size)}" if letter in _NUMBERS else ""
    other = "bool" if (letter, size) == ("b", "1") else _OTHERS.get(letter)
    return DTYPES.get(number) or DTYPES[other or _RAW.get(size, "void")]
