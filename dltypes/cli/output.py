"""What all verbs print with. Text from a user's file goes through `plain` first."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from dltypes.core.text import plain
from dltypes.errors import DLTypesError
from dltypes.system import debug

if TYPE_CHECKING:
    from dltypes.core.finding import Finding, Report, TargetResult

FOUND_PROBLEMS = 1
FAILED_TO_RUN = 2

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_MAX_COLUMN, _BAR_WIDTH = 60, 24


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def print_error(error: DLTypesError) -> None:
    debug.show_traceback(error)
    click.echo(f"{click.style('error', fg='red', bold=True)}: {plain(error.message)}", err=True)
    if error.hint:
        click.echo(f"  fix    {plain(error.hint)}", err=True)


def print_report(report: Report, output_format: str, default_file: str | None = None) -> None:
    """In any format but text. CI puts a finding that has no file of its own at `default_file`."""
    from dltypes.reports import github, sarif

    if output_format == "github":
        for line in github.commands(report, default_file):
            click.echo(line)
        counts = (plural(count, name) for name, count in by_severity(report).items())
        click.echo(f"dltypes {'passed' if report.ok else 'failed'}: {', '.join(counts)}")
    else:
        print_json(
            sarif.log(report, default_file) if output_format == "sarif" else report.to_dict()
        )


def print_finding(finding: Finding, alike: Sequence[Finding] = ()) -> None:
    """`alike` has the findings at other nodes that say the same."""
    from dltypes.reports.text import details

    head = click.style(
        f"{finding.severity}[{finding.code}]", fg=_COLOURS[finding.severity], bold=True
    )
    place = finding.where if finding.line else finding.file
    file = f" {plain(place)}:" if place else ""
    click.echo(f"{head}{file} {plain(finding.message)}")
    for label, text in details(finding, alike):
        click.echo(f"  {label:<5}  {text}")


def print_written(destination: object, remark: str) -> None:
    click.echo(f"{click.style('wrote', 'green', bold=True)} {plain(destination)}: {remark}")


def print_targets(report: Report) -> None:
    for result in report.models:
        for target in result.targets:
            _print_target(target, report)


def _print_target(target: TargetResult, report: Report) -> None:
    codes = [f.code for f in (*report.findings, *report.ignored) if f.target == target.name]
    remark = ", with no profile" if "unbounded-dim" in codes else ""
    if fallbacks := codes.count("cpu-fallback"):
        remark = f", with {plural(fallbacks, 'node')} on the CPU"
    name = f"{target.name.partition('@')[0]} {target.version}" if target.version else target.name
    click.echo(f"{click.style('target', bold=True)} {name}: {target.verdict}{remark}")
    if target.command:
        click.echo(f"  {plain(target.command)}")


def print_section(title: str, rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """A heading and aligned rows, if there are any. `right` lists the right-aligned columns."""
    cells = [[plain(cell) for cell in row] for row in rows]
    if not cells:
        return
    widths = [min(max(map(len, column)), _MAX_COLUMN) for column in zip(*cells, strict=True)]
    click.secho(f"\n{title}", bold=True)
    for row in cells:
        padded = (
            c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)
        )
        click.echo(("  " + "  ".join(padded)).rstrip())


def by_severity(report: Report) -> dict[str, int]:
    return {name: sum(f.severity == name for f in report.findings) for name in _COLOURS}


def mark(report: Report) -> str:
    """The word that a summary starts with."""
    return click.style(*(("ok", "green") if report.ok else ("failed", "red")), bold=True)


def byte_size(count: int | None) -> str:
    if count is None or count < 1024:
        return "?" if count is None else f"{count} B"
    power = min((count.bit_length() - 1) // 10, 4)
    tenths = (count * 10 + 1024**power // 2) // 1024**power
    return f"{tenths // 10}.{tenths % 10} {'KMGT'[power - 1]}iB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def showing_progress() -> Iterator[None]:
    """The current step, with a bar if its end is known. On a terminal only, once there is one."""
    if not sys.stderr.isatty():
        yield
        return
    from dltypes.system.progress import listening

    with ExitStack() as stack:

        @cache
        def started() -> Any:
            from rich.console import Console

            return stack.enter_context(Console(stderr=True).status(""))

        with listening(lambda step: started().update(_step_line(step))):
            yield


def _step_line(step: str) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    text = Text(plain(step), no_wrap=True, overflow="ellipsis")
    if (done := getattr(step, "done", None)) is None:
        return text
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(1, done, width=_BAR_WIDTH), f"{done:4.0%}", text)
    return line
