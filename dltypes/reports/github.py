"""A report as GitHub Actions workflow commands, which show as annotations."""

from __future__ import annotations

from collections.abc import Iterator

from dltypes.core.finding import Report
from dltypes.core.text import plain
from dltypes.reports.text import by_cause, in_checkout, in_lines

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTIES = _IN_MESSAGES | {":": "%3A", ",": "%2C"}


def commands(report: Report, default_file: str | None = None) -> Iterator[str]:
    """One line each. A user's text is only ever inside a command, so it cannot start one."""
    for first, *alike in by_cause(report.findings):
        text, file = in_lines(first, alike), first.file or default_file
        yield _command(_LEVELS[first.severity], f"dltypes {first.code}", text, file, first.line)
    for model in report.models:
        for target in model.targets:
            if target.command and target.verdict != "unsupported":
                title = f"dltypes {target.name}"
                yield _command("notice", title, plain(target.command), model.file, None)


def _command(level: str, title: str, text: str, file: str | None, line: int | None) -> str:
    properties = {
        "file": file and plain(in_checkout(file).as_posix()),
        "line": line,
        "title": title,
    }
    listed = (
        f"{name}={str(value).translate(str.maketrans(_IN_PROPERTIES))}"
        for name, value in properties.items()
        if value
    )
    return f"::{level} {','.join(listed)}::{text.translate(str.maketrans(_IN_MESSAGES))}"
