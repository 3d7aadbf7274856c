from __future__ import annotations

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from dltypes.checking.config import Config, Group, find_config, one_contract_each
from dltypes.checking.groups import check_group, held_to, not_checked
from dltypes.checking.targets import TARGETS, target_names
from dltypes.cli.options import report_format_option, report_option, trust_option
from dltypes.cli.output import (
    FAILED_TO_RUN,
    FOUND_PROBLEMS,
    by_severity,
    mark,
    plural,
    print_error,
    print_finding,
    print_report,
    print_targets,
    showing_progress,
)
from dltypes.cli.page import page_of
from dltypes.cli.precision import print_precision
from dltypes.core.finding import Report, merge
from dltypes.core.text import plain
from dltypes.errors import DLTypesError
from dltypes.files.detect import identify_checkpoint, is_document
from dltypes.reports.text import by_cause

_MAX_PER_CODE = 20


@click.command("check")
@click.argument("models", nargs=-1)
@click.option("--against", metavar="CONTRACT|OLD_MODEL", help="What the models must meet.")
@click.option(
    "--target",
    "targets",
    metavar="NAME[@VERSION]",
    multiple=True,
    help=f"A runtime that must take them: {', '.join(TARGETS)}.",
)
@click.option("--data", metavar="FILE", help="Real inputs in .npz, .safetensors or a folder.")
@click.option("--dtype", metavar="DTYPE", help="Ask if it would survive float16 or bfloat16.")
@click.option("--strict", is_flag=True, help="Also fail on a warning or an unproved clause.")
@click.option(
    "--min-verdict",
    type=click.Choice(["tested", "proved"]),
    help="Also fail on a model whose verdict is weaker.",
)
@report_option
@trust_option
@report_format_option
def command(
    models: tuple[str, ...],
    against: str | None,
    targets: tuple[str, ...],
    data: str | None,
    dtype: str | None,
    strict: bool,
    min_verdict: str | None,
    page: str | None,
    trust: bool,
    output_format: str,
) -> None:
    """Check models by themselves, or against a contract or an older model in any format.

    With no model, check what [tool.dltypes] in pyproject.toml lists.
    """
    config = Config((Group(models),)) if models else find_config()
    strict = strict or config.strict
    groups = [
        Group(
            own.models,
            own.against if against is None else against,
            target_names(targets or own.targets),
            own.data if data is None else data,
            own.dtype if dtype is None else dtype,
            own.ignore,
        )
        for own in config.groups
    ]
    groups = [each for group in groups for each in one_contract_each(group)]
    every = []
    inputs = (file for group in groups for file in (*group.models, group.against, group.data))
    with page_of(page, inputs) as reports:
        for group in groups:
            for file, outcome in check_group(group, trust, showing_progress):
                if isinstance(outcome, DLTypesError):
                    every.append(not_checked(file, outcome))
                    # GitHub would look for its commands on stderr too.
                    if output_format != "github":
                        print_error(outcome)
                    continue
                report = replace(held_to(outcome, min_verdict), strict=strict)
                reports.append(report)
                every.append(report)
                if output_format == "text":
                    _print_text(file, report, group.against)
                    _point_to_compare(file, report, group.against)
    whole = merge(every, strict=strict)
    if output_format != "text":
        print_report(whole, output_format)
    is_incomplete = any(finding.code == "not-checked" for finding in whole.findings)
    raise SystemExit(FAILED_TO_RUN if is_incomplete else 0 if whole.ok else FOUND_PROBLEMS)


def _print_text(model: str, report: Report, against: str | None) -> None:
    counts: Counter[str] = Counter()
    for first, *alike in by_cause(report.findings):
        # What a target lacks is a list to work through, so it is given whole.
        counts[first.code] += not first.target
        if first.target or counts[first.code] <= _MAX_PER_CODE:
            print_finding(first, alike)
    for code, count in counts.items():
        if count > _MAX_PER_CODE:
            click.echo(f"... and {count - _MAX_PER_CODE:,} more {code}; --format json lists all")
    print_precision(report.models[0])
    for result in report.models:
        for clause, verdict in result.behaviour.items():
            click.echo(f"{click.style('clause', bold=True)} {plain(clause)}: {verdict}")
    print_targets(report)
    click.echo(_summary(model, report, against))


def _point_to_compare(model: str, report: Report, against: str | None) -> None:
    """A model with other weights meets an older one as well."""
    if against is None or not report.ok or is_document(Path(against)):
        return
    pointer = f"; for those, run `{shlex.join(['dltypes', 'compare', against, model])}`"
    with suppress(DLTypesError):  # Such as an address, which is no file.
        if any(identify_checkpoint(Path(each)) for each in (against, model)):
            pointer = ""
    click.echo(f"  signatures were compared, and not values{plain(pointer)}")


def _summary(model: str, report: Report, against: str | None) -> str:
    unproved = sum(finding.code == "unproved" for finding in report.findings)
    verdicts = {result.verdict for result in report.models}
    warnings = by_severity(report)["warning"]
    verdict = next(v for v in ("failed", "unchecked", "tested", "proved") if v in verdicts)
    coverage = report.models[0].coverage
    if report.errors:
        outcome = plural(len(report.errors), "error")
    elif any(finding.severity == "error" for finding in report.ignored):
        outcome = "no other error"
    elif unproved:
        outcome = f"nothing breaks {against}, with {plural(unproved, 'clause')} unproved"
    elif against is None and coverage:
        how = "partly unchecked" if verdict == "unchecked" else verdict
        limits = " within its limits" if report.models[0].constraints and how == verdict else ""
        outcome = f"{how}{limits}; {coverage['resolved']:,} of {coverage['tensors']:,} shapes known"
    elif against is None:
        outcome = "no problem found; pass --against to hold it to a contract"
    elif verdict == "unchecked":
        outcome = f"{'what was checked' if coverage else 'its declared signature'} meets {against}"
    else:
        outcome = f"meets {against} ({verdict})"
    if report.ignored:
        outcome = f"{len(report.ignored):,} ignored; {outcome}"
    if warnings:
        outcome = f"{plural(warnings, 'warning')}; {outcome}"
    return f"{mark(report)} {plain(model)}: {plain(outcome)}"
