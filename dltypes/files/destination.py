"""Where a result goes, and what it may replace there: never an input, nor another's file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dltypes.errors import FileError, UsageError
from dltypes.files.model_files import side_files_of, with_side_files_renamed
from dltypes.formats.tensorflow.saved_model import own_files
from dltypes.system import staging


def names_folder(name: str | os.PathLike[str]) -> bool:
    """As `out/` and `.` do. A `Path` forgets the slash, so this takes what the user wrote."""
    return os.path.split(name)[1] in ("", ".", "..")


def refuse_inputs(written: Iterable[Path], reads: Iterable[Path]) -> None:
    """Under any name: through a symbolic link, a hard link or another spelling."""
    existing = {identity: path for path in written if (identity := _identity(path))}
    for read in reads if existing else ():
        if (identity := _identity(read)) in existing:
            path = existing[identity]
            alias = "" if path == read else f", as {read}"
            raise UsageError(
                f"{path}: it is also the source, or another file that this command reads{alias}",
                "write to another place",
            )


@dataclass(frozen=True)
class Destination:
    path: Path
    force: bool
    # Every file that the command reads.
    reads: Sequence[Path] = ()
    # Where the result is a folder, a file that it has.
    marker: str | None = None
    # Whether the user named the folder that `path` is in, which is then made if need be.
    in_folder: bool = False
    # Other names under which a loader looks for the same model or its parts. They are replaced too.
    alternatives: Sequence[Path] = ()

    def check(self) -> None:
        """Refuse before any work is done."""
        try:
            if self.marker:
                self._check_folder(self.marker)
            else:
                self._check_file()
        except OSError as error:
            raise staging.cannot_write(self.path, error) from None

    def _check_file(self) -> None:
        folder = self.path.parent
        if self.in_folder and not folder.is_dir():
            if os.path.lexists(folder):
                raise FileError(f"{folder}: it is a file, not a folder", "name another folder")
            staging.check_destination(folder, force=False)
            return
        refuse_inputs([self.path, *self.alternatives], self.reads)
        for path in (self.path, *self.alternatives):
            staging.check_destination(path, self.force)

    def _check_folder(self, marker: str) -> None:
        path = self.path
        if not os.path.lexists(path):
            staging.check_destination(path, force=False)
            return
        refuse_inputs([path], self.reads if (path / marker).exists() else ())
        # The folder is swapped whole, which would leave the user's shell in the old one.
        if Path.cwd().is_relative_to(path.resolve()):
            raise FileError(
                f"{path}: the command runs inside this folder", "run it from outside the folder"
            )
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            return
        if path.is_symlink() or not (path / marker).is_file():
            raise FileError(f"{path}: it is not a folder with a {marker}", "name another")
        refuse_inputs(own_files(path), self.reads)
        if not self.force:
            raise staging.already_exists(path)

    def side_name(self, wanted: str) -> str:
        """That name if it is free or the replaced model's own, and otherwise a numbered one."""
        return staging.unused_name(self.path.with_name(wanted), self._replaced_at_first)

    def staging_folder(self) -> AbstractContextManager[Path]:
        return staging.staging_folder(self.path.parent if self._needs_folder() else self.path)

    def publish(self, staged: Path) -> None:
        if self._needs_folder():
            staging.publish(staged.parent, self.path.parent, force=False)
        else:
            staging.publish(
                staged, self.path, self.force, self._replaced(), with_side_files_renamed
            )

    def _needs_folder(self) -> bool:
        return self.in_folder and not self.path.parent.is_dir()

    @cached_property
    def _replaced_at_first(self) -> list[Path]:
        return self._replaced()

    def _replaced(self) -> list[Path]:
        """The files that go with the older model, since nothing else has a use for them."""
        if not self.force:
            return []
        if self.marker:
            return [*own_files(self.path), *self.alternatives]
        folder, models = self.path.parent, (self.path, *self.alternatives)
        # The side files of a link belong to the model that it leads to.
        named = [
            file for model in models if not model.is_symlink() for file in side_files_of(model)
        ]
        if named:
            others = (other for other in folder.iterdir() if other not in (*models, *named))
            shared = [file for other in others for file in side_files_of(other)]
            in_use = set(map(_identity, (*self.reads, *shared, *models)))
            named = [
                file
                for file in named
                if file.is_file()
                and _identity(file) not in in_use
                and file.parent.resolve().is_relative_to(folder.resolve())
            ]
        return [*self.alternatives, *named]


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
