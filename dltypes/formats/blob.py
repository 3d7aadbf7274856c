"""Bounds-checked random access to part of a file, without reading the rest."""

from __future__ import annotations

import io
import json
import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from dltypes.core.spec import MAX_RANK
from dltypes.errors import FileError, excerpt

MAX_READ = 512 << 20
MAX_JSON_VALUES = 1 << 24
# A reader may go over the bytes this many times, where each read counts for some bytes more.
MAX_PASSES, _READ_COST = 32, 16

_SEEKING = threading.Lock()


def damaged(cause: str) -> FileError:
    return FileError(cause, "export or download it again")


def untrusted(risk: str, alternative: str = "") -> FileError:
    """For a file that fails its screen."""
    hint = "if you trust where it came from, pass --trust (trust=True)"
    message = f"loading it could run code, because it has {risk}"
    return FileError(message, f"{hint}; {alternative}" if alternative else hint)


def _whole(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise damaged("it became shorter while it was being read")
    return data


class Allowance:
    """Where parts of a file point to one another, a small file can make work without end."""

    def __init__(self, size: int) -> None:
        self._left = MAX_PASSES * size + (1 << 20)

    def spend(self, size: int) -> None:
        self._left -= _READ_COST + size
        if self._left < 0:
            raise damaged(
                f"its parts repeat each other over {MAX_PASSES} times, which is the limit"
            )


class Blob:
    """`size` bytes of a file. Not a memory map: those count as memory, and crash on a cut file."""

    def __init__(
        self, file: IO[bytes], start: int, size: int, allowance: Allowance | None = None
    ) -> None:
        self._file = file
        self._allowance = allowance
        self._start = start
        self.size = size

    @classmethod
    def of(cls, data: bytes) -> Blob:
        return cls(io.BytesIO(data), 0, len(data))

    def metered(self) -> Blob:
        """The same bytes, for a reader that follows offsets."""
        return Blob(self._file, self._start, self.size, Allowance(self.size))

    def spend(self, size: int) -> None:
        """Count bytes that a reader makes up as if it had read them."""
        if self._allowance:
            self._allowance.spend(size)

    @property
    def span(self) -> tuple[int, int]:
        """Where it starts in the file, and its size."""
        return self._start, self.size

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise damaged(
                f"it is cut short or damaged: it refers to byte {self._start + offset + size:,} "
                f"but ends at {self._start + self.size:,}"
            )

    def slice(self, offset: int, size: int) -> Blob:
        self.require(offset, size)
        return Blob(self._file, self._start + offset, size, self._allowance)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = self.size - offset if size is None else size
        self.require(offset, size)
        if size > MAX_READ:
            raise damaged(f"one field takes {size:,} bytes, and the limit is {MAX_READ:,}")
        self.spend(size)
        self._file.seek(self._start + offset)
        return _whole(self._file.read(size), size)

    def read_concurrently(self, offset: int, size: int) -> bytes:
        """Like `read`, for several threads at once. The file must be one on disk."""
        if not hasattr(os, "pread"):
            with _SEEKING:
                return self.read(offset, size)
        self.require(offset, size)
        return _whole(os.pread(self._file.fileno(), size, self._start + offset), size)

    def peek(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""
        return self.read(offset, max(0, min(size, self.size - offset)))

    def text(self) -> str:
        return self.read().decode("utf-8", "backslashreplace")

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        layout = "<" + layout
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def integer(self, code: str, offset: int) -> int:
        return int(self.unpack(code, offset)[0])


@contextmanager
def open_blob(path: Path) -> Iterator[Blob]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise FileError(f"{path.name} is not a regular file", "name a file on disk")
    with path.open("rb") as file:
        yield Blob(file, 0, os.fstat(file.fileno()).st_size)


def parse_json(data: bytes | str, what: str) -> Any:
    # Each value takes tens of bytes once it is parsed, however few it takes in the file.
    if len(data) > MAX_JSON_VALUES and _most_values(data) > MAX_JSON_VALUES:
        raise FileError(f"{what} has over {MAX_JSON_VALUES:,} values, which is the limit")
    try:
        return json.loads(data)
    except ValueError as error:
        raise damaged(f"{what} is cut short or is not valid JSON ({error})") from None


def _most_values(data: bytes | str) -> int:
    if isinstance(data, str):
        return sum(map(data.count, ",[{"))
    return sum(map(data.count, b",[{"))


def stored_shape(sizes: object, owner: str) -> tuple[int, ...]:
    """Refuse what is no shape, before anything multiplies it out."""
    if not isinstance(sizes, list | tuple) or not all(type(size) is int for size in sizes):
        raise damaged(f"the shape of {owner} is not a list of integers")
    if len(sizes) > MAX_RANK:
        raise damaged(f"{owner} has {len(sizes):,} dims, and the limit is {MAX_RANK}")
    if any(size >> 63 for size in sizes):
        raise damaged(f"{owner} has a negative dim, or one beyond 64 bits")
    return tuple(sizes)


def beside(folder: Path, relative: str) -> Path:
    """A file that a model refers to, which must be named inside the model's folder.

    Where its links lead is judged by `side_file`, when the model's signature is read.
    """
    for path in (PurePosixPath(relative), PureWindowsPath(relative)):
        if path.anchor or ".." in path.parts or not path.parts or "\0" in relative:
            raise FileError(
                f"it refers to `{excerpt(relative)}`, which is outside its folder",
                "keep a model's files in its own folder",
            )
    return folder / relative
