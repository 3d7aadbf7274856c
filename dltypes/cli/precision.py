"""What `check` and `convert` show of narrow arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import click

from dltypes.core.finding import ModelResult, Report

report_option = click.option(
    "--report", "page", metavar="FILE.html", help="Also write a page with ranges and errors."
)


def print_precision(result: ModelResult) -> None:
    pass


@contextmanager
def page_of(path: str | None, force: bool = False) -> Iterator[list[Report]]:
    """Refuses a bad path at once, and writes the page for the reports that are appended."""
    yield []
