"""Report the current step of a long job to whoever listens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from dltypes.system import debug

_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)


class Step(str):
    """What is being done. `done` is the share of the whole job that is behind it, if known."""

    done: float | None = None


def progress(step: str, done: float | None = None) -> None:
    """Say what is being done now, to whoever listens in this process or its parent."""
    debug.begin_step(step)
    if done is not None:
        step = Step(step)
        step.done = done
    if listener := _listener.get():
        listener(step)


@contextlib.contextmanager
def listening(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
