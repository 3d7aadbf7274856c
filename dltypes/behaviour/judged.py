"""What was found of one clause."""

from __future__ import annotations

from typing import NamedTuple

from dltypes.core.clauses import Clause
from dltypes.core.finding import Finding, Verdict


class Judged(NamedTuple):
    verdict: Verdict
    finding: Finding | None = None


def unproved(clause: Clause, cause: str, hint: str) -> Judged:
    return Judged("unchecked", Finding("unproved", f"`{clause}` was not checked: {cause}", hint))
