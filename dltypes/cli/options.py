"""The options that several verbs take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from dltypes.errors import UsageError

Command = Callable[..., Any]


def _format_option(*formats: str) -> Callable[[Command], Command]:
    choice = click.Choice(["text", "json", *formats])
    return click.option("--format", "output_format", type=choice, default="text", show_default=True)


format_option = _format_option()
report_format_option = _format_option("github", "sarif")
trust_option = click.option(
    "--trust", is_flag=True, help="Load a model file even if that could run code from it."
)
report_option = click.option(
    "--report", "page", metavar="FILE.html", help="Also write a page with ranges and errors."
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
