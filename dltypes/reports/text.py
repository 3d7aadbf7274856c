"""What the report writers share: findings as lines of plain text, and a file's place in CI."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dltypes.core.finding import Finding
from dltypes.core.text import plain

_MAX_EXAMPLES = 6
_MAX_PLACES = 100


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """A target has a finding for each node. Those that say the same come together."""
    groups: dict[object, list[Finding]] = {}
    for index, f in enumerate(findings):
        cause = (f.file, f.target, f.code, f.message, f.hint) if f.target else index
        groups.setdefault(cause, []).append(f)
    return list(groups.values())


def details(finding: Finding, alike: Sequence[Finding] = ()) -> list[tuple[str, str]]:
    """What follows the message, each part with its label. `alike` has the same cause."""
    parts = [("node", finding.node), ("from", finding.source)]
    if alike:
        more = len(alike) - _MAX_PLACES
        rest = f" and {more:,} more; --format json lists all" if more > 0 else ""
        parts.append(("also", ", ".join(str(f.where) for f in alike[:_MAX_PLACES]) + rest))
    remark = f", confirmed in {finding.runtime}" if finding.confirmed else ""
    if finding.example:
        inputs = [f"{name} = {spec}" for name, spec in finding.example.items()]
        shown = [*inputs[:_MAX_EXAMPLES], "..."] if len(inputs) > _MAX_EXAMPLES else inputs
        parts.append(
            ("input" if finding.severity == "note" else "fails", ", ".join(shown) + remark)
        )
    elif remark and finding.severity == "error":
        parts.append(("fails", f"at load{remark}"))
    return [(label, plain(text)) for label, text in (*parts, ("fix", finding.hint)) if text]


def in_lines(finding: Finding, alike: Sequence[Finding] = ()) -> str:
    # Without a line, an audit's finding has only the name of an op or a layer for its place.
    is_in_library = finding.where and not (finding.file or finding.node or finding.target)
    message = plain(f"{finding.where}: {finding.message}" if is_in_library else finding.message)
    return "\n".join([message, *(f"{label}: {text}" for label, text in details(finding, alike))])


def in_checkout(file: str) -> Path:
    """From the root of the checkout, where CI looks for it; absolute if it lies outside."""
    root = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
    path = Path(os.path.abspath(file))  # noqa: PTH100  (a model may be a link into a cache)
    return path.relative_to(root) if path.is_relative_to(root) else path
