"""Hold an audit to the lines that a test marks with `# <- code`."""

import inspect
import re

import dltypes


def audited(fn, *args, to, marked=None, **kwargs):
    """The findings, once they are exactly the marked ones of `marked`, or of `fn`."""
    lines, first = inspect.getsourcelines(marked or fn)
    marks = (re.search(r"# <- ([\w-]+)", line) for line in lines)
    expected = {number: mark[1] for number, mark in enumerate(marks, first) if mark}
    findings = dltypes.audit(fn, *args, to=to, **kwargs).findings
    found = sorted((f.line or 0, f.code) for f in findings)
    assert found == sorted(expected.items()), "\n".join(f"{f.where} {f.message}" for f in findings)
    return findings
