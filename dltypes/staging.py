"""Write beside the destination, and give the result its name only once it is complete."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dltypes.core.errors import FileError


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
    """An empty folder on the destination's own file system, so that a rename is atomic."""
    try:
        folder = tempfile.mkdtemp(".tmp", ".dltypes-", destination.parent if destination else None)
        try:
            yield Path(folder).absolute()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise cannot_write(destination, error) from None


def cannot_write(destination: Path | None, error: OSError) -> FileError:
    place = destination or "a temporary folder"
    return FileError(f"cannot write {place}: {error.strerror or error}", "nothing was changed")


def publish(staged: Path, destination: Path, force: bool) -> None:
    """Move the staged file and its side files into place, the file itself last."""
    if staged.is_dir():
        _move_folder(staged, destination, force)
        return
    moved = []
    try:
        for side_file in (file for file in staged.parent.iterdir() if file != staged):
            _move(side_file, destination.with_name(side_file.name), force=False)
            moved.append(destination.with_name(side_file.name))
        _move(staged, destination, force)
    except (OSError, FileError):
        for file in moved:
            file.unlink()
        raise


def _move_folder(staged: Path, destination: Path, force: bool) -> None:
    for file in filter(Path.is_file, staged.rglob("*")):
        _sync(file)
    if not os.path.lexists(destination):
        staged.rename(destination)
        return
    if not force:
        raise _exists(destination)
    old = destination.rename(staged.with_name(f"{staged.name}.old"))
    try:
        staged.rename(destination)
    finally:
        if not os.path.lexists(destination):
            old.rename(destination)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _move(staged: Path, destination: Path, force: bool) -> None:
    _sync(staged)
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
