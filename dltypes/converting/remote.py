"""An object that lives in a worker process, or in this one, behind the same calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

from dltypes.system.worker import Worker

T = TypeVar("T")

_held: list[Any] = []


def hosted(stack: ExitStack, title: str, make: Callable[..., T], *args: Any) -> T:
    """`make(*args)` in a new process, which ends with the stack. Only its methods can be used."""
    worker = stack.enter_context(Worker(title))
    worker.call(_make, make, *args)
    return cast("T", _Proxy(worker))


class _Proxy:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._worker.call, _call, name)


def _make(make: Callable[..., Any], *args: Any) -> None:
    _held.append(make(*args))


def _call(name: str, *args: Any) -> Any:
    return getattr(_held[0], name)(*args)
