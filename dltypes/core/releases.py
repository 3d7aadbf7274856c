"""A table of facts about several releases of a runtime, each row with the releases that have it.

The first line lists the releases. Each other starts with one of them, or with `FIRST-LAST`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from dltypes.errors import UsageError, excerpt


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


class ReleaseTable:
    def __init__(self, text: str) -> None:
        head, *self._lines = (line for line in text.splitlines() if not line.startswith("#"))
        self.releases = head.split()

    def rows(self, release: str) -> list[str]:
        places = {name: place for place, name in enumerate(self.releases)}
        found = []
        for line in self._lines:
            span, _, row = line.partition(" ")
            first, _, last = span.partition("-")
            if places[first] <= places[release] <= places[last or first]:
                found.append(row)
        return found


def table_text(rows: Mapping[str, Iterable[str]]) -> str:
    """`rows` has those of each release."""
    releases = sorted(rows, key=numbers_of)
    own = {release: set(rows[release]) for release in releases}
    lines = [" ".join(releases)]
    for row in sorted(set[str]().union(*own.values())):
        for has_it, run in groupby(releases, key=lambda release: row in own[release]):
            first, *later = run
            if has_it:
                lines.append(f"{'-'.join([first, *later[-1:]])} {row}")
    return "\n".join(lines) + "\n"


def release_named(version: str, known: Sequence[str], runtime: str) -> str:
    """The release that a version such as `1.20` or `v1.20.1` belongs to."""
    listed = f"the known releases are {', '.join(known)}"
    match = re.fullmatch(
        r"v?(\d{1,6})\.(\d{1,6})(?:\.(?:\d+|[x*]))*(?:\.?post\d+|\+[\w.]+)?", version
    )
    if match is None:
        raise UsageError(f"`{excerpt(version)}` is no MAJOR.MINOR version of {runtime}", listed)
    wanted = int(match[1]), int(match[2])
    earlier = [release for release in known if numbers_of(release) <= wanted]
    if earlier and numbers_of(earlier[-1]) == wanted:
        return earlier[-1]
    hint = f"name {earlier[-1]}, the nearest before it; {listed}" if earlier else listed
    raise UsageError(f"dltypes has no table for {runtime} {version}", hint)
