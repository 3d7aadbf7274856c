"""The file that `--report` writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dltypes import staging
from dltypes.core.finding import Report, merge


@contextmanager
def page_of(name: str | None, force: bool = False) -> Iterator[list[Report]]:
    """Refuses a bad path at once, and writes the page for the reports that are appended."""
    reports: list[Report] = []
    if name is None:
        yield reports
        return
    from dltypes.checking import page

    path = Path(name)
    # An earlier page is replaced, as every run in CI would otherwise fail.
    force = force or page.is_page(path)
    staging.check_destination(path, force)
    yield reports
    if reports:
        with staging.staging_folder(path) as folder:
            whole = merge(reports, strict=reports[0].strict)
            (folder / path.name).write_text(page.render(whole), "utf-8")
            staging.publish(folder / path.name, path, force)
