"""What `DLTYPES_DEBUG=1` adds on stderr: tracebacks, and the time that each step took."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The steps so far, with the times at which they began.
_steps: ContextVar[list[tuple[str, float]] | None] = ContextVar("steps", default=None)


def is_on() -> bool:
    return os.environ.get("DLTYPES_DEBUG", "0") not in ("", "0")


def say(text: str) -> None:
    if is_on():
        print(f"debug: {text}", file=sys.stderr, flush=True)


def show_traceback(error: BaseException) -> None:
    """For an error that is about to become a one-line message."""
    if is_on():
        traceback.print_exception(error)


def begin_step(name: str) -> None:
    """Ends the step before it, and shows its time."""
    if steps := _steps.get():
        last, began = steps[-1]
        steps.append((name, time.perf_counter()))
        say(f"{steps[-1][1] - began:7.2f} s  {last}")


@contextmanager
def timing_steps() -> Iterator[None]:
    if not is_on() or _steps.get():
        yield
        return
    began = time.perf_counter()
    token = _steps.set([("starting", began)])
    try:
        yield
    finally:
        begin_step("")
        say(f"{time.perf_counter() - began:7.2f} s  in all")
        _steps.reset(token)
