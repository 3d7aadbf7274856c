"""Hidden working folders that remove themselves, and that a later run clears after a kill."""

from __future__ import annotations

import os
import platform
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from dltypes.system import debug

_PATTERN = ".dltypes-{}.tmp"
# Locked for as long as its process lives. It names the machine, since a lock may not reach others.
_CLAIM = "claim"


@contextmanager
def claimed_folder(parent: Path) -> Iterator[Path]:
    _clear_abandoned(parent)
    folder = (parent / _PATTERN.format(uuid.uuid4().hex[:12])).absolute()
    try:
        folder.mkdir(0o700)
        with (folder / _CLAIM).open("xb", buffering=0) as claim:
            if _lock(claim.fileno(), wait=True):
                claim.write(_machine())
            yield folder
    finally:
        if debug.is_on() and folder.is_dir():
            (folder / _CLAIM).unlink(missing_ok=True)  # So that no later run clears it.
            debug.say(f"scratch files are kept in {folder}")
        else:
            _remove(folder)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """An empty one, in the system's own."""
    with claimed_folder(Path(gettempdir())) as folder:
        (folder / "files").mkdir()
        yield folder / "files"


def _clear_abandoned(parent: Path) -> None:
    """Only this user's, from this machine, and whose process is gone."""
    if sys.platform == "win32":
        return
    for folder in parent.glob(_PATTERN.format("*")):
        with suppress(OSError):  # It is no such folder, or another run has just cleared it.
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            with (folder / _CLAIM).open("rb+", buffering=0) as claim:
                if _lock(claim.fileno(), wait=False) and claim.read(1024) == _machine():
                    _remove(folder)


def _remove(folder: Path) -> None:
    """The claim goes last, so that a later run finishes the job if this one is cut short."""
    with suppress(OSError):
        for part in filter(Path.is_dir, folder.iterdir()):
            shutil.rmtree(part, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _lock(descriptor: int, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:  # It is held, or the file system has no locks.
        return False
    return True


def _machine() -> bytes:
    return f"{platform.node()}\n".encode()
