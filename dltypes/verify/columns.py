"""The arrays of an .npz or safetensors file, read some rows at a time."""

from __future__ import annotations

import math
import threading
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import EllipsisType
from typing import IO, Any, Protocol

import numpy as np

from dltypes.core.errors import FileError
from dltypes.formats import npz, read_signatures, reading
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import damaged, open_blob
from dltypes.formats.safetensors import is_index, read_shard
from dltypes.protocols import Array


class Column(Protocol):
    """An array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: int | slice | EllipsisType, /) -> Array: ...


@dataclass(frozen=True)
class _Stored:
    """`start` counts from the beginning of `member`, or of the file where there is none."""

    file: Path
    member: str | None
    start: int
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    is_fortran: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=") if self.stored.byteorder in "<>" else self.stored

    def __getitem__(self, rows: int | slice | EllipsisType) -> Array:
        if self.is_fortran or isinstance(rows, EllipsisType):
            whole = self._read(0, math.prod(self.shape))
            return np.asarray(
                whole.reshape(self.shape, order="F" if self.is_fortran else "C")[rows], order="C"
            )
        start, stop = (rows, rows + 1) if isinstance(rows, int) else (rows.start, rows.stop)
        width, lead = math.prod(self.shape[1:]), () if isinstance(rows, int) else (stop - start,)
        return self._read(start * width, (stop - start) * width).reshape((*lead, *self.shape[1:]))

    def _read(self, first: int, count: int) -> Array:
        offset, size = self.start + first * self.stored.itemsize, count * self.stored.itemsize
        with reading(self.file):
            if self.member is None:
                with self.file.open("rb") as file:
                    data = _read_at(file, offset, size)
            else:
                stamp = self.file.stat().st_mtime_ns, threading.get_ident()
                try:
                    data = _read_at(_opened(self.file, self.member, stamp), offset, size)
                except (zipfile.BadZipFile, zlib.error, EOFError):
                    raise damaged(f"{self.member} is cut short or damaged") from None
            return np.frombuffer(data, self.stored, count).astype(self.dtype)


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(size)) < size:
        raise damaged("it is cut short")
    return data


@lru_cache(maxsize=16)
def _opened(file: Path, member: str, stamp: object) -> IO[bytes]:
    """Kept open, since a member can only be unpacked from its start."""
    with zipfile.ZipFile(file) as archive:
        return archive.open(member)


def columns_of(file: Path) -> dict[str, Column]:
    stored, file = read_signatures(file)[0], Path(file)
    columns: dict[str, Column] = {}
    with reading(file):
        if stored.format == "safetensors" and not is_index(file):
            with open_blob(file) as blob:
                for tensor in read_shard(blob).tensors:
                    if (tensor.dtype.bits or 0) >= 8:
                        dtype = np.dtype(tensor.dtype.to("numpy"))
                        columns[tensor.name] = _Stored(
                            file.absolute(), None, tensor.data.span[0], tensor.shape, dtype
                        )
            return columns
        if stored.format != "npz":
            raise FileError("it does not hold named arrays", "use an .npz or .safetensors file")
        with open_archive(file) as archive:
            for member in archive.names:
                name = member.removesuffix(".npy")
                header = npz.read_header(
                    name, archive.head(member, npz.HEAD_SIZE), archive.size(member)
                )
                # Objects would have to be unpickled. Neither they nor records are a model's input.
                if header.dtype.name not in ("object", "void"):
                    try:
                        dtype = np.dtype(header.description)
                    except TypeError as error:
                        raise FileError(f"NumPy cannot load it: {error}", "save it again") from None
                    columns[name] = _Stored(
                        file.absolute(),
                        member,
                        header.data_start,
                        header.shape,
                        dtype,
                        header.fortran_order,
                    )
    return columns
