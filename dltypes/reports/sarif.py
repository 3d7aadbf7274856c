"""A report as a SARIF 2.1.0 log, which code scanning reads."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from dltypes import __version__
from dltypes.core.codes import CODES, SEVERITIES
from dltypes.core.finding import Finding, Report
from dltypes.core.text import plain
from dltypes.reports.text import by_cause, in_checkout, in_lines

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
MAX_RESULTS = 5000


def log(report: Report, default_file: str | None = None) -> dict[str, Any]:
    codes = list(dict.fromkeys(finding.code for finding in report.findings))
    # GitHub refuses a run of over 25,000 results, and keeps the 5,000 most severe.
    causes = by_cause(report.findings)
    if left_out := max(len(causes) - MAX_RESULTS, 0):
        causes = sorted(causes, key=lambda c: -SEVERITIES.index(c[0].severity))[:MAX_RESULTS]
    invocation: dict[str, Any] = {"executionSuccessful": "not-checked" not in codes}
    if left_out:
        text = f"{left_out:,} more results are left out; --format json lists all"
        invocation["toolExecutionNotifications"] = [{"level": "warning", "message": _message(text)}]
    run = {
        "tool": {
            "driver": {"name": "dltypes", "version": __version__, "rules": [*map(_rule, codes)]}
        },
        "invocations": [invocation],
        "results": [_result(cause, codes.index(cause[0].code), default_file) for cause in causes],
        "properties": {"models": report.to_dict()["models"]},
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(code: str) -> dict[str, Any]:
    known = CODES[code]
    return {
        "id": code,
        "shortDescription": _message(code.replace("-", " ").capitalize()),
        "fullDescription": _message(known.meaning),
        "help": _message(known.fix),
        "defaultConfiguration": {"level": known.severity},
    }


def _result(cause: Sequence[Finding], rule: int, default_file: str | None) -> dict[str, Any]:
    finding, *alike = cause
    location: dict[str, Any] = {}
    if file := finding.file or default_file:
        # GitHub wants a region even in a file that has no lines.
        region = {"startLine": finding.line or 1}
        location["physicalLocation"] = {"artifactLocation": {"uri": _uri(file)}, "region": region}
    if finding.where and not finding.line:
        location["logicalLocations"] = [{"name": plain(finding.where)}]
    result = {
        "ruleId": finding.code,
        "ruleIndex": rule,
        "level": finding.severity,
        "message": _message(in_lines(finding, alike)),
        "locations": [location] if location else [],
    }
    if not finding.line:
        # Without this, all the findings of one code in a binary file would count as one alert.
        identity = ascii((finding.code, finding.target, finding.where, finding.message))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        result["partialFingerprints"] = {"primaryLocationLineHash": digest}
    return result


def _uri(file: str) -> str:
    path = in_checkout(file)
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))


def _message(text: str) -> dict[str, str]:
    """In SARIF's plain text, `{0}` is a placeholder and `[text](target)` is a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
