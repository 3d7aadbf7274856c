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

from dltypes.core.errors import FileError, excerpt

MAX_READ = 512 << 20

_SEEKING = threading.Lock()


def damaged(cause: str) -> FileError:
    return FileError(cause, "export or download it again")


def _whole(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise damaged("it became shorter while it was being read")
    return data


class Blob:
    """`size` bytes of a file. Not a memory map: those count as memory, and crash on a cut file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self.size = size

    @classmethod
    def of(cls, data: bytes) -> Blob:
        return cls(io.BytesIO(data), 0, len(data))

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
        return Blob(self._file, self._start + offset, size)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = self.size - offset if size is None else size
        self.require(offset, size)
        if size > MAX_READ:
            raise damaged(f"one field takes {size:,} bytes, and the limit is {MAX_READ:,}")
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
    try:
        return json.loads(data)
    except ValueError as error:
        raise damaged(f"{what} is cut short or is not valid JSON ({error})") from None


def beside(folder: Path, relative: str) -> Path:
    """A file that a model refers to, which must be named inside the model's folder.

    Links are not resolved, because in a Hugging Face cache every file is a link to elsewhere.
    """
    for path in (PurePosixPath(relative), PureWindowsPath(relative)):
        if path.anchor or ".." in path.parts or not path.parts or "\0" in relative:
            raise FileError(
                f"it refers to `{excerpt(relative)}`, which is outside its folder",
                "keep a model's files in its own folder",
            )
    return folder / relative


def shortfall(file: Path, name: str, needed: int) -> str | None:
    """What is wrong with a weights file that should have `needed` bytes."""
    if not file.is_file():
        return f"the weights file `{name}` is missing"
    size = file.stat().st_size
    if size < needed:
        return f"the weights file `{name}` has {size:,} bytes, but needs {needed:,}"
    return None
