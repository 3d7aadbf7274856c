from __future__ import annotations

from collections import Counter

import click

from dltypes.checking import Options, check_against, real_signatures
from dltypes.cli.output import (
    FAILED_TO_RUN,
    FOUND_PROBLEMS,
    format_option,
    plain,
    plural,
    print_error,
    print_finding,
    print_json,
    showing_progress,
    trust_option,
)
from dltypes.cli.precision import page_of, print_precision, report_option
from dltypes.core.errors import DLTypesError
from dltypes.core.finding import Report, merge

_MAX_PER_CODE = 20


@click.command("check")
@click.argument("models", nargs=-1, required=True)
@click.option("--against", metavar="CONTRACT|OLD_MODEL", help="What the models must meet.")
@click.option("--data", metavar="FILE", help="Real inputs in .npz, .safetensors or a folder.")
@click.option("--dtype", metavar="DTYPE", help="Ask if it would survive float16 or bfloat16.")
@click.option("--strict", is_flag=True, help="Also fail on a warning or an unproved clause.")
@report_option
@trust_option
@format_option
def command(
    models: tuple[str, ...],
    against: str | None,
    data: str | None,
    dtype: str | None,
    strict: bool,
    page: str | None,
    trust: bool,
    output_format: str,
) -> None:
    """Check models by themselves, or against a contract or an older model in any format."""
    expected = None if against is None else real_signatures(against)
    options, unreadable = Options(data, dtype, trust), False
    with page_of(page) as reports:
        for model in models:
            try:
                with showing_progress():
                    report = merge([check_against(model, expected, options)], strict=strict)
            except DLTypesError as error:
                print_error(error)
                unreadable = True
                continue
            reports.append(report)
            if output_format == "text":
                _print_findings(report)
                print_precision(report.models[0])
                click.echo(_summary(model, report, against))
    whole = merge(reports, strict=strict)
    if output_format == "json" and reports:
        print_json(whole.to_dict() | {"ok": whole.ok and not unreadable})
    raise SystemExit(FAILED_TO_RUN if unreadable else 0 if whole.ok else FOUND_PROBLEMS)


def _print_findings(report: Report) -> None:
    counts: Counter[str] = Counter()
    for finding in report.findings:
        counts[finding.code] += 1
        if counts[finding.code] <= _MAX_PER_CODE:
            print_finding(finding)
    for code, count in counts.items():
        if count > _MAX_PER_CODE:
            click.echo(f"... and {count - _MAX_PER_CODE:,} more {code}; --format json lists all")


def _summary(model: str, report: Report, against: str | None) -> str:
    unproved = sum(finding.code == "unproved" for finding in report.findings)
    verdicts = {result.verdict for result in report.models}
    warnings = sum(finding.severity == "warning" for finding in report.findings)
    verdict = next(v for v in ("failed", "unchecked", "tested", "proved") if v in verdicts)
    coverage = report.models[0].coverage
    if report.errors:
        outcome = plural(len(report.errors), "error")
    elif unproved:
        outcome = f"nothing breaks {against}, with {plural(unproved, 'clause')} unproved"
    elif against is None and coverage:
        how = "proved" if verdict == "proved" else "partly unchecked"
        limits = " within its limits" if report.models[0].constraints and how == "proved" else ""
        outcome = f"{how}{limits}; {coverage['resolved']:,} of {coverage['tensors']:,} shapes known"
    elif against is None:
        outcome = "no problem found; pass --against to hold it to a contract"
    elif verdict == "unchecked":
        outcome = f"{'what was checked' if coverage else 'its declared signature'} meets {against}"
    else:
        outcome = f"meets {against} ({verdict})"
    if warnings:
        outcome = f"{plural(warnings, 'warning')}; {outcome}"
    mark = (
        click.style("ok", "green", bold=True)
        if report.ok
        else click.style("failed", "red", bold=True)
    )
    return f"{mark} {plain(model)}: {plain(outcome)}"
