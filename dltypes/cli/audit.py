from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from dltypes.cli.options import report_format_option, specs_by_name
from dltypes.cli.output import (
    FOUND_PROBLEMS,
    by_severity,
    mark,
    plural,
    print_finding,
    print_report,
    showing_progress,
)
from dltypes.core.finding import Report
from dltypes.core.text import plain
from dltypes.promotion import rules
from dltypes.system.worker import Worker


@click.command("audit")
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--to", required=True, metavar="FRAMEWORK", help="The framework to port it to.")
@click.option(
    "--input",
    "inputs",
    metavar="NAME=SPEC",
    multiple=True,
    help="An argument to make up values for, as in 'x=float16[batch, 8]'.",
)
@click.option("--data", metavar="FILE", help="Real arguments in .npz, .safetensors or a folder.")
@click.option(
    "--from",
    "source",
    type=click.Choice(["torch", "jax", "tensorflow"]),
    help="Whose tensors it takes, if its module does not show that.",
)
@click.option("--strict", is_flag=True, help="Also fail on a warning.")
@report_format_option
def command(
    function: str,
    to: str,
    inputs: tuple[str, ...],
    data: str | None,
    source: str | None,
    strict: bool,
    output_format: str,
) -> None:
    """Run a function, and report each line that another framework would compute otherwise.

    It imports MODULE, from the current folder too, and so runs its code.
    """
    from dltypes.promotion.audit.entry import Request, audit_entry

    request = Request(function, rules.find_mode(to), specs_by_name(inputs), data, source)
    with showing_progress(), Worker(function) as worker:
        report = replace(worker.call(audit_entry, request), strict=strict)
    if output_format != "text":
        print_report(report, output_format, _module_file(function))
    else:
        for finding in report.findings:
            print_finding(finding)
        click.echo(_summary(report, function, to, made_up=data is None and bool(inputs)))
    raise SystemExit(0 if report.ok else FOUND_PROBLEMS)


def _module_file(function: str) -> str | None:
    """Where a finding belongs that lies wholly inside a library."""
    module = function.rpartition(":")[0]
    stem = module.replace(".", "/")
    return next(
        (f for f in (module, f"{stem}.py", f"{stem}/__init__.py") if Path(f).is_file()), None
    )


def _summary(report: Report, function: str, to: str, *, made_up: bool) -> str:
    counts = [plural(count, name) for name, count in by_severity(report).items() if count]
    outcome = ", ".join(counts) or "no line differs"
    remark = ", on made-up values" if made_up else ""
    return f"{mark(report)} {plain(function)} to {to}: {outcome}{remark}"
