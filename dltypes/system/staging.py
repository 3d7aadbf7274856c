"""Write beside the destination, and give the result its name only once it is complete."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from dltypes.core.finding import ConversionError
from dltypes.errors import FileError, RunError
from dltypes.system.scratch import claimed_folder

# Gives a model's bytes, with other names for its side files.
Renamer = Callable[[Path, Mapping[str, str]], bytes]

# Linux's AT_FDCWD and RENAME_EXCHANGE.
_CURRENT_FOLDER, _EXCHANGE = -100, 2
_LITTLE_ROOM = 1 << 16
_TWIN_MARKS = "~_+=abcdefghijklmnopqrstuvw"


def check_destination(destination: Path, force: bool) -> None:
    if destination.is_dir():
        raise FileError(f"{destination}: it is a folder", "name a file, such as one inside it")
    if os.path.lexists(destination) and not force:
        raise already_exists(destination)
    if destination.exists() and not destination.is_file():
        raise FileError(f"{destination}: it is not a regular file", "name a file")
    if not destination.parent.is_dir():
        raise FileError(
            f"{destination}: the folder {destination.parent} does not exist", "create it"
        )


def unused_name(path: Path, replaced: Collection[Path] = ()) -> str:
    """A name for a side file that leaves every other file alone, but for those in `replaced`."""
    names = (f"{path.stem}.{n}{path.suffix}" if n else path.name for n in range(1 << 30))
    places = map(path.with_name, names)
    return next(place.name for place in places if place in replaced or not os.path.lexists(place))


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


def publish(
    staged: Path,
    destination: Path,
    force: bool,
    replaced: Collection[Path] = (),
    renamed: Renamer | None = None,
) -> None:
    """Put the staged model in place. At every moment, the destination is a whole model.

    `replaced` has the older model's other files, which are removed. All else stays. Where the
    new side files have the same names, `renamed` is needed too.
    """
    for file in filter(Path.is_file, (staged if staged.is_dir() else staged.parent).rglob("*")):
        _sync(file)
    if staged.is_dir():
        if force and os.path.lexists(destination):
            _carry_over(destination, staged, replaced)
        _move_folder(staged, destination, force)
        return
    own = {destination.with_name(file.name): file for file in staged.parent.iterdir()}
    stale = [path for path in replaced if path not in own]
    first, moves = staged, {}
    if any(place in replaced for place in own):
        # The older model needs those names until it is gone, so a twin takes its place first.
        assert renamed is not None
        first, links = _twin(staged, destination, renamed)
        stale += links
        moves = {place: file for place, file in own.items() if file != staged}
        moves[destination] = staged
    identities = first.stat(), staged.stat()

    def finish() -> None:
        for place, file in moves.items():
            if file.exists():
                file.replace(place)
        for path in stale:
            with suppress(OSError):
                path.unlink()

    for place in moves:
        if place != destination and place not in replaced and os.path.lexists(place):
            raise already_exists(place)
    try:
        _move_files(first, destination, force)
        finish()
    except BaseException:
        if any(_holds(destination, identity) for identity in identities):
            finish()
        raise


def _twin(staged: Path, destination: Path, renamed: Renamer) -> tuple[Path, list[Path]]:
    """The same model with its side files under free names, and the places that those will have."""
    (folder := staged.parent.with_name("twin")).mkdir()
    names = {}
    for file in staged.parent.iterdir():
        if file != staged:
            head, width = file.stem[:-1], len(os.fsencode(file.stem[-1]))
            names[file.name] = next(
                name
                for name in (head + mark * width + file.suffix for mark in _TWIN_MARKS)
                if not any(os.path.lexists(p / name) for p in (destination.parent, folder))
            )
            _link_or_copy(file, folder / names[file.name])
    (twin := folder / staged.name).write_bytes(renamed(staged, names))
    _sync(twin)
    return twin, list(map(destination.with_name, names.values()))


def _carry_over(old: Path, new: Path, replaced: Collection[Path]) -> None:
    """Give the new folder all that the old one holds besides its model."""
    for entry in old.iterdir():
        place = new / entry.name
        # A file that the new model has too is the format's own.
        if entry in replaced or (entry.is_file() and place.is_file()):
            continue
        if entry.is_dir() and not entry.is_symlink() and not place.is_file():
            place.mkdir(exist_ok=True)
            _carry_over(entry, place, replaced)
        elif place.exists():
            raise FileError(
                f"{entry}: it is no part of the older model, and the new one needs its name",
                "move it away, or name another folder",
            )
        elif entry.is_symlink():
            place.symlink_to(entry.readlink())
        else:
            _link_or_copy(entry, place)
    shutil.copymode(old, new)


def _link_or_copy(file: Path, place: Path) -> None:
    try:
        os.link(file, place)
    except OSError as error:
        if error.errno == errno.EXDEV:  # It would be deleted there along with the old folder.
            raise FileError(f"{file}: it is on another file system", "unmount it first") from None
        shutil.copy2(file, place)
        with suppress(PermissionError):
            _sync(place)


def _move_files(staged: Path, destination: Path, force: bool) -> None:
    """The side files first, and the file that names them last."""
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
        try:
            destination.rmdir()  # Only an empty folder gives way.
        except OSError:
            raise already_exists(destination) from None
        staged.rename(destination)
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
                raise already_exists(destination) from None
    staged.replace(destination)


def already_exists(destination: Path) -> FileError:
    return FileError(f"{destination}: it already exists", "pass --force (force=True) to replace it")
