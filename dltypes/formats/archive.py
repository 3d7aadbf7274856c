"""Zip archives, with limits on what is unpacked."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dltypes.errors import FileError
from dltypes.formats.blob import MAX_READ, Blob, damaged, parse_json

# All that is unpacked into memory may be this many times the archive's size, and some bytes more.
MAX_EXPANSION, _FREE_BYTES = 100, 16 << 20

_LOCAL_HEADER_SIZE = 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


class Archive:
    def __init__(self, file: IO[bytes], outer: Archive | None = None) -> None:
        self._zip = zipfile.ZipFile(file)
        self._blob = Blob(file, 0, file.seek(0, 2))
        self.names = self._zip.namelist()
        self._root: Archive = outer._root if outer else self
        self._unpacked = 0
        # In a cut archive, zipfile may find the directory of a zip that is stored inside it.
        if min((info.header_offset for info in self._zip.infolist()), default=0):
            raise zipfile.BadZipFile

    def __contains__(self, name: str) -> bool:
        return name in self._zip.NameToInfo

    def size(self, name: str) -> int:
        return self._info(name).file_size

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with _as_zip(name), self._zip.open(self._info(name)) as member:
            yield member

    def head(self, name: str, size: int) -> bytes:
        """The first bytes of a member."""
        with self.open(name) as member:
            return member.read(size)

    def read(self, name: str) -> bytes:
        if self.size(name) > MAX_READ:
            raise damaged(f"{name} unpacks to {self.size(name):,} bytes; the limit is {MAX_READ:,}")
        self._root._unpacked += self.size(name)
        if self._root._unpacked > MAX_EXPANSION * self._root._blob.size + _FREE_BYTES:
            raise FileError(
                f"it unpacks to over {MAX_EXPANSION} times its size, which is the limit",
                "if you trust it, pack it again with no compression",
            )
        return self.head(name, self.size(name))

    def inner(self, name: str) -> Archive:
        """A member that is a zip itself. What it unpacks counts towards this one's limit."""
        with _as_zip():
            return Archive(io.BytesIO(self.read(name)), self)

    def json(self, name: str) -> Any:
        return parse_json(self.read(name), name)

    def blob(self, name: str) -> Blob:
        """Random access to a member. One that is stored uncompressed is not read."""
        info = self._info(name)
        if info.compress_type != zipfile.ZIP_STORED:
            return Blob.of(self.read(name))
        lengths = self._blob.unpack("HH", info.header_offset + _LOCAL_HEADER_SIZE - 4)
        start = info.header_offset + _LOCAL_HEADER_SIZE + sum(lengths)
        return self._blob.slice(start, info.file_size)

    def _info(self, name: str) -> zipfile.ZipInfo:
        try:
            info = self._zip.getinfo(name)
        except KeyError:
            raise damaged(f"{name} is missing from the archive") from None
        if info.flag_bits & 1:
            raise damaged(f"{name} is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{name} uses a compression that no framework writes")
        self._blob.require(info.header_offset, info.compress_size)
        return info


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with path.open("rb") as file, _as_zip():
        yield Archive(file)


@contextmanager
def _as_zip(what: str = "the zip archive") -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS:
        raise damaged(f"{what} is cut short or damaged") from None
