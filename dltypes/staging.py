"""Write beside the destination, and give the result its name only once it is complete."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

from dltypes.core.errors import ConversionError, FileError, RunError
from dltypes.scratch import claimed_folder

# Linux's AT_FDCWD and RENAME_EXCHANGE.
_CURRENT_FOLDER, _EXCHANGE = -100, 2
_LITTLE_ROOM = 1 << 16


def check_destination(destination: Path, force: bool, marker: str | None = None) -> None:
    """With `marker`, the result is a folder, and may replace only one that has that file."""
    if marker and os.path.lexists(destination):
        if not force:
            raise _exists(destination)
        if destination.is_symlink() or not (destination / marker).is_file():
            raise FileError(f"{destination}: it is not a folder with a {marker}", "name another")
        return
    if destination.is_dir():
        raise FileError(f"{destination}: it is a folder", "name a file")
    if os.path.lexists(destination) and not force:
        raise _exists(destination)
    if destination.exists() and not destination.is_file():
        raise FileError(f"{destination}: it is not a regular file", "name a file")
    if not destination.parent.is_dir():
        raise FileError(
            f"{destination}: the folder {destination.parent} does not exist", "create it"
        )


def unused_name(path: Path) -> str:
    """A name for a side file that leaves an older model's own side file alone."""
    names = (f"{path.stem}.{n}{path.suffix}" if n else path.name for n in range(1 << 30))
    return next(name for name in names if not os.path.lexists(path.with_name(name)))


@contextmanager
def staging_folder(destination: Path | None) -> Iterator[Path]:
    """An empty folder on the destination's own file system, so that a rename is atomic.

    Its parent is private too, and has room for scratch files.
    """
    try:
        with claimed_folder(destination.parent if destination else Path(gettempdir())) as folder:
            (folder / "result").mkdir()
            try:
                yield folder / "result"
            except (ConversionError, RunError) as error:
                is_frameworks = (
                    isinstance(error, RunError) or error.report.errors[0].code == "export-failed"
                )
                if is_frameworks and (code := _lack_of_room(error.message, folder)):
                    raise OSError(code, os.strerror(code)) from None
                raise
    except OSError as error:
        raise cannot_write(destination, error) from None


def _lack_of_room(message: str, folder: Path) -> int | None:
    """A framework reports a failed write as an error of its own, and torch does not say why."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in message:
            return code
    usage = shutil.disk_usage(folder)
    if usage.free < _LITTLE_ROOM < usage.total:  # Some network file systems report no size at all.
        return errno.ENOSPC
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    sizes = (file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return errno.EFBIG if limit in sizes else None


def cannot_write(destination: Path | None, error: OSError) -> FileError:
    place = destination or "a temporary folder"
    return FileError(f"cannot write {place}: {error.strerror or error}", "nothing was changed")


def publish(staged: Path, destination: Path, force: bool) -> None:
    """Move the staged file and its side files into place, the file itself last."""
    for file in filter(Path.is_file, staged.parent.rglob("*")):
        _sync(file)
    if staged.is_dir():
        _move_folder(staged, destination, force)
        return
    side_files = {
        destination.with_name(file.name): (file, file.stat())
        for file in staged.parent.iterdir()
        if file != staged
    }
    identity = staged.stat()
    try:
        for place, (file, _) in side_files.items():
            _move(file, place, force=False)
        _move(staged, destination, force)
    except BaseException:
        # Ctrl-C can come just after any move, so only the disk knows which were made.
        if not _holds(destination, identity):
            for place, (_, own) in side_files.items():
                if _holds(place, own):
                    place.unlink()
        raise


def _holds(path: Path, identity: os.stat_result) -> bool:
    return os.path.lexists(path) and os.path.samestat(path.lstat(), identity)


def _move_folder(staged: Path, destination: Path, force: bool) -> None:
    if not os.path.lexists(destination):
        staged.rename(destination)
    elif not force:
        raise _exists(destination)
    elif not _swap(staged, destination):
        # In plain sight and outside the staging folder, in case the process is killed meanwhile.
        old = destination.with_name(unused_name(destination.with_name(f"{destination.name}.old")))
        try:
            destination.rename(old)
            staged.rename(destination)
        finally:
            if os.path.lexists(old):
                old.rename(staged if os.path.lexists(destination) else destination)


def _swap(one: Path, other: Path) -> bool:
    """Exchange two names in one step, where the system and the file system can."""
    if sys.platform != "linux":
        return False
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _CURRENT_FOLDER, os.fsencode(one), _CURRENT_FOLDER, os.fsencode(other)
    return rename is not None and bool(rename(*paths, _EXCHANGE) == 0)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _move(staged: Path, destination: Path, force: bool) -> None:
    if not force:
        try:
            os.link(staged, destination)  # Unlike a rename, this fails if the name is taken.
            return
        except OSError:  # Also where the file system has no hard links.
            if os.path.lexists(destination):
                raise _exists(destination) from None
    staged.replace(destination)


def _exists(destination: Path) -> FileError:
    return FileError(f"{destination}: it already exists", "pass --force (force=True) to replace it")
