"""The file that `--report` writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dltypes.core.finding import Report, merge
from dltypes.errors import FileError, UsageError
from dltypes.system import staging


@contextmanager
def page_of(
    name: str | None, inputs: Iterable[str | None], destination: str | None = None
) -> Iterator[list[Report]]:
    """Refuses a bad path at once, and writes the page for the reports that are appended.

    `inputs` are the models, contracts and data that the command reads.
    """
    reports: list[Report] = []
    if name is None:
        yield reports
        return
    from dltypes.files.destination import names_folder, refuse_inputs
    from dltypes.files.model_files import files_of
    from dltypes.reports import html

    path = Path(name)
    if names_folder(name):
        raise FileError(f"{name}: it is a folder", "name a file, such as report.html")
    if destination is not None and _is_part_of(path, destination):
        raise UsageError(f"{name}: it is both the report and a model", "name another file")
    refuse_inputs([path], (file for each in inputs if each for file in files_of(Path(each))))
    _check_place(path)
    yield reports
    if reports:
        with staging.staging_folder(path) as folder:
            whole = merge(reports, strict=reports[0].strict)
            (folder / path.name).write_text(html.render(whole), "utf-8")
            _check_place(path)
            staging.publish(folder / path.name, path, force=True)


def _is_part_of(path: Path, destination: str) -> bool:
    """Whether it is the converted model, or has a name that its external weights may get."""
    model = re.escape(os.path.realpath(destination))
    return re.fullmatch(rf"{model}((\.\d+)?\.data)?", os.path.realpath(path)) is not None


def _check_place(path: Path) -> None:
    """An earlier page is replaced, as every run in CI would otherwise fail. No other file is."""
    from dltypes.reports.html import is_page

    try:
        staging.check_destination(path, force=True)
        is_taken = path.exists() and path.stat().st_size > 0 and not is_page(path)
    except OSError as error:
        raise staging.cannot_write(path, error) from None
    if is_taken:
        raise FileError(
            f"{path}: it already exists, and is not a report of dltypes",
            "name another file, or delete this one",
        )
