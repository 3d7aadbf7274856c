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
from typing import IO, Any, Protocol, TypeAlias

import numpy as np

from dltypes.errors import DLTypesError, FileError
from dltypes.files import read_signatures
from dltypes.files.detect import identify
from dltypes.formats import npz, reading
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import damaged, open_blob
from dltypes.formats.header import refuse_placeholder
from dltypes.formats.safetensors import is_index, read_shard
from dltypes.protocols import Array

HOLDS_OBJECTS = (
    "holds Python objects, such as rows of different lengths, and is no array of numbers"
)
_SAVE = 'save the arrays by input name, as with np.savez("data.npz", x=array)'
# suffix: what such a file is
_OTHER_FILES = {
    **dict.fromkeys((".json", ".jsonl"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle"), "a pickle"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".jpg", ".jpeg", ".png"), "an image"),
    ".wav": "audio",
    ".parquet": "Parquet",
    ".npy": "one array with no name",
}

Rows: TypeAlias = int | slice | EllipsisType


class Column(Protocol):
    """An array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: Rows | tuple[Rows, ...], /) -> Array: ...


@dataclass(frozen=True)
class Unreadable:
    """An entry that raises its error when it is used, since the model may not need it."""

    error: DLTypesError

    @property
    def shape(self) -> tuple[int, ...]:
        raise self.error

    @property
    def dtype(self) -> np.dtype[Any]:
        raise self.error

    def __getitem__(self, rows: Rows | tuple[Rows, ...]) -> Array:
        raise self.error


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

    def __getitem__(self, rows: Rows | tuple[Rows, ...]) -> Array:
        if isinstance(rows, EllipsisType):
            whole = self._read(0, math.prod(self.shape))
            return np.asarray(
                whole.reshape(self.shape, order="F" if self.is_fortran else "C"), order="C"
            )
        if self.is_fortran or isinstance(rows, tuple):
            with reading(self.file):
                stamp = self.file.stat().st_mtime_ns
            return np.array(_whole(self, stamp)[rows], order="C")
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


@lru_cache(maxsize=8)
def _whole(column: _Stored, stamp: object) -> Array:
    """Kept in memory, since each of its samples is spread all over it."""
    return column[...]


def columns_of(file: Path) -> dict[str, Column]:
    format = _format_of(file)
    read_signatures(file)  # It finds what is damaged.
    with reading(file):
        return _safetensors_columns(file) if format == "safetensors" else _npz_columns(file)


def _format_of(file: Path) -> str:
    with reading(file):
        with open_blob(file) as blob:
            refuse_placeholder(blob.peek(0, 64))
        try:
            format = identify(file)[0]
        except FileError:
            if file.suffix.lower() in (".npz", ".safetensors"):
                raise
            format = None
        if format and format.name in ("npz", "safetensors") and not is_index(file):
            return format.name
        what = _OTHER_FILES.get(file.suffix.lower(), format.title if format else None)
        cause = f"it is {what}, and data must be" if what else "data must be"
        raise FileError(f"{cause} an .npz or .safetensors file, or a folder of them", _SAVE)


def _safetensors_columns(file: Path) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    with open_blob(file) as blob:
        for tensor in read_shard(blob).tensors:
            if (tensor.dtype.bits or 0) < 8:
                message = f"{file}: `{tensor.name}` is {tensor.dtype}, which is stored packed"
                columns[tensor.name] = Unreadable(FileError(message, "save it in a wider dtype"))
            else:
                start, dtype = tensor.data.span[0], np.dtype(tensor.dtype.to("numpy"))
                columns[tensor.name] = _Stored(file.absolute(), None, start, tensor.shape, dtype)
    return columns


def _npz_columns(file: Path) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    with open_archive(file) as archive:
        for member in archive.names:
            name = member.removesuffix(".npy")
            head = archive.head(member, npz.HEAD_SIZE)
            header = npz.read_header(name, head, archive.size(member))
            try:
                dtype = _npz_dtype(name, header)
            except FileError as error:
                columns[name] = Unreadable(error.at(file))
            else:
                layout = header.data_start, header.shape, dtype, header.fortran_order
                columns[name] = _Stored(file.absolute(), member, *layout)
    return columns


def _npz_dtype(name: str, header: npz.Header) -> np.dtype[Any]:
    if header.dtype.name == "object":  # It would have to be unpickled.
        hint = "pad the samples to one size, or save each size as a file of its own in one folder"
        raise FileError(f"`{name}` {HOLDS_OBJECTS}", hint if header.shape else _SAVE)
    if header.dtype.name == "void":
        raise FileError(f"`{name}` holds records, and is no array of numbers", _SAVE)
    try:
        return np.dtype(header.description)
    except TypeError as error:
        raise FileError(f"NumPy cannot load `{name}`: {error}", "use safetensors") from None
