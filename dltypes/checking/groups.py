"""Check models one after another, so that a bad file does not stop the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from dltypes.checking.checker import Options, check_against, real_signatures
from dltypes.checking.config import Group
from dltypes.core.finding import Finding, Report
from dltypes.errors import DLTypesError


def check_group(
    group: Group, trust: bool, around_each: Callable[[], AbstractContextManager[None]]
) -> Iterator[tuple[str, Report | DLTypesError]]:
    """For each model, or for the contract if that cannot be read."""
    try:
        expected = None if group.against is None else real_signatures(group.against)
    except DLTypesError as error:
        yield str(group.against), error
        return
    options = Options(group.data, group.dtype, trust, group.targets)
    for model in group.models:
        outcome: Report | DLTypesError
        try:
            with around_each():
                outcome = _ignoring(check_against(model, expected, options), group.ignore)
        except DLTypesError as error:
            outcome = error
        yield model, outcome


def held_to(report: Report, least: str | None) -> Report:
    """With an error for each model that has no other, and a weaker verdict than `least`."""
    weaker = {None: (), "tested": ("unchecked",), "proved": ("unchecked", "tested")}[least]
    hint = "settle what its notes leave open, or ask for less with --min-verdict"
    found = (
        Finding("weak-verdict", f"it is {each.verdict}, and not {least}", hint, file=each.file)
        for each in report.models
        if each.verdict in weaker
    )
    return replace(report, findings=(*found, *report.findings))


def not_checked(file: str, error: DLTypesError) -> Report:
    """For a file that stopped its own check, among others that go on."""
    message, hint = error.message.removeprefix(f"{file}: "), error.hint or "correct the file"
    return Report((Finding("not-checked", message, hint, file=file),))


def _ignoring(report: Report, codes: Collection[str]) -> Report:
    """With those findings set aside. A model that had only such errors is not thereby proved."""
    kept = tuple(finding for finding in report.findings if finding.code not in codes)
    ignored = tuple(finding for finding in report.findings if finding.code in codes)
    report = replace(report, findings=kept, ignored=ignored)
    if report.errors:
        return report
    models = (
        replace(m, verdict="unchecked") if m.verdict == "failed" else m for m in report.models
    )
    return replace(report, models=tuple(models))
