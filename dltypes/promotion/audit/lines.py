"""The user's line behind an op, and one finding for each such line."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from dltypes.core.codes import CODES, SEVERITIES
from dltypes.core.finding import Finding
from dltypes.errors import excerpt, is_ours

# A finding about the source itself, as against one about the target.
_HAZARDS = "narrowing merged-integers zero-division widening narrow-sum gradient-underflow".split()
_HAZARD, _DIFFERENCE, _DEFAULT = range(3)


class Line(NamedTuple):
    """With no `number`, only library code ran, and `file` is the name of the op or layer."""

    file: str
    number: int | None


class Remark(NamedTuple):
    code: str
    message: str
    hint: str
    # Of a default: the call that has it.
    topic: str = ""


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _as_written(frame: FrameType) -> Line:
    """AutoGraph runs a rewritten copy of a function that `tf.data` traces."""
    line = Line(frame.f_code.co_filename, frame.f_lineno)
    outer = frame.f_back if "__autograph_generated" in line.file else None
    while outer is not None:
        if outer.f_code.co_name == "converted_call":
            origin = getattr(outer.f_locals.get("converted_f"), "ag_source_map", {}).get(line)
            if origin is not None:
                return Line(origin.loc.filename, origin.loc.lineno)
        outer = outer.f_back
    return line


class Libraries:
    """Tells a framework's frames from the user's."""

    def __init__(self, packages: Iterable[str], plumbing: Collection[str], top: FrameType) -> None:
        self._packages = {*packages, "numpy"}
        self._plumbing = plumbing
        self._top = top

    def has(self, frame: FrameType) -> bool:
        package = _module(frame).partition(".")[0]
        if package in sys.stdlib_module_names:  # Unless the user's own module has such a name.
            return frame.f_code.co_filename.startswith((sys.base_prefix, "<frozen"))
        return package in self._packages or is_ours(package)

    def is_under(self, frame: FrameType, package: str) -> bool:
        """Whether that library's code lies between the user's line and the frame."""
        outer = frame.f_back
        while outer is not None and outer is not self._top and self.has(outer):
            if _module(outer).partition(".")[0] == package:
                return True
            outer = outer.f_back
        return False

    def caller(self, frame: FrameType) -> tuple[Line | None, bool]:
        """The user's line, and whether it called the op itself and not through a library."""
        is_direct, outer = True, frame.f_back
        while outer is not None and outer is not self._top:
            if not self.has(outer):
                return _as_written(outer), is_direct
            module = _module(outer)
            names = module, f"{module}.{outer.f_code.co_name}"
            is_direct &= is_ours(module) or any(n in self._plumbing for n in names)
            outer = outer.f_back
        return None, False


class Remarks:
    """A line keeps its gravest hazard and difference, and each default, and reports them as one."""

    def __init__(self) -> None:
        self._by_line: dict[Line, dict[tuple[int, str], Remark]] = {}

    def add(self, line: Line, remark: Remark | None) -> None:
        if remark is not None:
            kept = self._by_line.setdefault(line, {})
            other = _DEFAULT if remark.code == "other-default" else _DIFFERENCE
            side = _HAZARD if remark.code in _HAZARDS else other, remark.topic
            kept[side] = max(kept.get(side, remark), remark, key=_gravity)

    def findings(self) -> tuple[Finding, ...]:
        return tuple(_finding(line, kept) for line, kept in self._by_line.items())


def _gravity(remark: Remark) -> tuple[int, bool]:
    is_checked = remark.code != "audit-unchecked"
    return SEVERITIES.index(CODES[remark.code].severity), is_checked


def _finding(line: Line, kept: dict[tuple[int, str], Remark]) -> Finding:
    remarks = sorted((kept[side] for side in sorted(kept)), key=_gravity, reverse=True)
    message = ". Also, ".join(remark.message for remark in remarks)
    # Once the source no longer widens, the target has nothing to match.
    is_widening = any(remark.code == "widening" for remark in remarks)
    moot = ("narrower-integer", "other-dtype") if is_widening else ("narrower-integer",)
    to_fix = [remark for remark in remarks if remark.code not in moot] or remarks
    hint = ". Also, ".join(dict.fromkeys(remark.hint for remark in to_fix))
    if line.number is None:
        return Finding(remarks[0].code, message, hint, where=line.file)
    file = shortened(line.file)
    text = excerpt(linecache.getline(line.file, line.number).strip(), 160)
    where = f"{file}:{line.number}"
    return Finding(
        remarks[0].code, message, hint, where, file, source=text or None, line=line.number
    )


def shortened(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
