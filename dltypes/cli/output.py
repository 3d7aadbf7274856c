"""What all verbs print with. Text from a user's file goes through `plain` first."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from dltypes.core.errors import DLTypesError, UsageError

if TYPE_CHECKING:
    from dltypes.core.finding import Finding
    from dltypes.core.ports import Ports

FOUND_PROBLEMS = 1
FAILED_TO_RUN = 2

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_MAX_COLUMN = 60
_MAX_EXAMPLES = 6

format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
)
trust_option = click.option(
    "--trust", is_flag=True, help="Load a model file even if that could run code from it."
)


def specs_by_name(options: tuple[str, ...]) -> dict[str, str]:
    specs = {}
    for option in options:
        name, _, spec = (part.strip() for part in option.rpartition("="))
        if not name or name in specs:
            problem = "repeats a name" if name else "has no name"
            raise UsageError(f"--input {option} {problem}", "write --input 'x=float32[batch, 4]'")
        specs[name] = spec
    return specs


def plain(text: object) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or fake a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def print_error(error: DLTypesError) -> None:
    click.echo(f"{click.style('error', fg='red', bold=True)}: {plain(error.message)}", err=True)
    if error.hint:
        click.echo(f"  fix    {plain(error.hint)}", err=True)


def print_finding(finding: Finding) -> None:
    head = click.style(
        f"{finding.severity}[{finding.code}]", fg=_COLOURS[finding.severity], bold=True
    )
    place = finding.where if finding.line else finding.file
    file = f" {plain(place)}:" if place else ""
    click.echo(f"{head}{file} {plain(finding.message)}")
    if finding.node:
        click.echo(f"  node   {plain(finding.node)}")
    if finding.source:
        click.echo(f"  from   {plain(finding.source)}")
    remark = ", confirmed in ONNX Runtime" if finding.confirmed else ""
    if finding.example:
        inputs = [f"{name} = {spec}" for name, spec in finding.example.items()]
        shown = [*inputs[:_MAX_EXAMPLES], *["..."] * (len(inputs) > _MAX_EXAMPLES)]
        label = "input" if finding.severity == "note" else "fails"
        click.echo(f"  {label}  {plain(', '.join(shown))}{remark}")
    elif remark and finding.severity == "error":
        click.echo(f"  fails  at load{remark}")
    click.echo(f"  fix    {plain(finding.hint)}")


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


def port_rows(ports: Ports) -> list[tuple[str, str]]:
    from dltypes.core.spec import extra_fields

    def extra(key: str, value: object) -> str:
        shown = f"[{len(value)} values]" if isinstance(value, list) else value
        return f", {key}" if value is True else f", {key} {shown}"

    return [
        (name, str(spec) + "".join(extra(key, value) for key, value in extra_fields(spec).items()))
        for name, spec in ports.items()
    ]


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
    """A spinner with the current step, on a terminal only and once there is a step."""
    if not sys.stderr.isatty():
        yield
        return
    from dltypes.isolate import listening

    spinners: list[Any] = []

    def show(step: str) -> None:
        from rich.console import Console
        from rich.text import Text

        if not spinners:
            spinners.append(Console(stderr=True).status(""))
            spinners[0].start()
        spinners[0].update(Text(plain(step)))

    try:
        with listening(show):
            yield
    finally:
        for spinner in spinners:
            spinner.stop()
