"""Exact lists of the cases that a suite leaves refused or undecided, in `tests/refused`.

A list has a heading for each set of variants, such as frameworks, and under it the cases that just
those variants refuse. `python -m scripts.refusal_lists` writes the lists.
"""

import json
from collections import defaultdict
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "refused"


def read(suite, folder=FOLDER):
    """The names of the listed cases, for each variant."""
    listed, variants = defaultdict(set), []
    for line in (folder / f"{suite}.txt").read_text().splitlines():
        if line.startswith("["):
            variants = line.strip("[]").split()
        elif line and not line.startswith("#"):
            for variant in variants:
                listed[variant].add(line)
    return listed


def write(suite, variant, names, folder=FOLDER):
    """Replace the cases of one variant. The comments at the top stay."""
    path, listed = folder / f"{suite}.txt", read(suite, folder) | {variant: names}
    groups = defaultdict(list)
    for name in set().union(*listed.values()):
        groups[" ".join(sorted(v for v in listed if name in listed[v]))].append(name)
    lines = [line for line in path.read_text().splitlines() if line.startswith("#")]
    for variants, members in sorted(groups.items()):
        members.sort(key=lambda name: name.zfill(9) if name.isdigit() else name)
        lines += ["", f"[{variants}]", *members]
    path.write_text("\n".join(lines) + "\n")


class Lists:
    """With a `journals` folder, the lists are rewritten, and a run that was stopped resumes."""

    def __init__(self, is_whole, journals=None, folder=FOLDER):
        self.is_whole, self.journals, self.folder = is_whole, journals, folder

    def check(self, suite, variant, cases, is_refused):
        """Fail unless just the listed ones of `cases`, a dict by name, are refused.

        `is_refused` raises for a case that is wrong, and no list excuses that.
        """
        journal = self.journals / f"{suite}-{variant}" if self.journals else None
        verdicts, wrong = _recorded(journal), []
        for name, case in cases.items():
            if name in verdicts:
                continue
            try:
                verdicts[name] = bool(is_refused(case))
            except Exception as error:
                wrong.append(f"{name}: {type(error).__name__}: {str(error)[:900]}")
            else:
                _record(journal, name, verdicts[name])
        if wrong:
            pytest.fail("\n".join([f"{len(wrong)} wrong:", *wrong]), pytrace=False)
        refused = {name for name in cases if verdicts[name]}
        if journal:
            write(suite, variant, refused, self.folder)
        listed = read(suite, self.folder)[variant]
        expected = listed if self.is_whole else listed & cases.keys()
        changes = {"newly refused": refused - expected, "no longer refused": expected - refused}
        if refused != expected:
            lines = [f"{what}: {' '.join(sorted(n))}" for what, n in changes.items() if n]
            fix = f"If that is intended, run `python -m scripts.refusal_lists {suite}`."
            pytest.fail("\n".join([*lines, fix]), pytrace=False)


def _recorded(journal):
    lines = journal.read_text().splitlines() if journal and journal.exists() else []
    return dict(map(json.loads, lines))


def _record(journal, name, verdict):
    if journal:
        with journal.open("a") as stream:
            stream.write(json.dumps([name, verdict]) + "\n")
