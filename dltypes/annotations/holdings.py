"""The tensors and the integers that a model holds, whatever its framework."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dltypes.core.spec import TensorSpec
from dltypes.errors import DLTypesError
from dltypes.exchange.specs import spec_of

_MAX_OBJECTS = 50_000


class Holdings(NamedTuple):
    """`settings` has the integers by name, those nearest to the model first."""

    weights: list[TensorSpec]
    settings: list[tuple[str, int]]


def holdings_of(*roots: Any) -> Holdings:
    found = Holdings([], [])
    pending = deque(("", root) for root in roots)
    seen: dict[int, Any] = {}
    functions = {id(inspect.unwrap(root)) for root in roots if callable(root)}
    while pending and len(seen) < _MAX_OBJECTS:
        name, value = pending.popleft()
        if type(value) is int:
            found.settings.append((name, value))
        elif id(value) not in seen:
            seen[id(value)] = value
            if (spec := _weight(value)) is not None:
                found.weights.append(spec)
            elif id(value) in functions and inspect.isfunction(value):
                pending.extend(_used_by(value))
            else:
                pending.extend(_members(value))
    return found


def _weight(value: Any) -> TensorSpec | None:
    if isinstance(value, type) or not hasattr(type(value), "shape"):
        return None
    try:
        return spec_of(value)
    except (DLTypesError, RuntimeError):  # A lazy parameter has no shape yet.
        return None


def _used_by(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    yield from ((n, function.__globals__[n]) for n in code.co_names if n in function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):  # A subclass's own `items` may load things.
        yield from ((str(key), member) for key, member in dict.items(value))
    elif isinstance(value, list | tuple):
        yield from (("", member) for member in value)
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, value.args, value.keywords))
    elif inspect.ismethod(value):
        yield "", value.__self__
    elif not (isinstance(value, type) or inspect.ismodule(value)):
        yield from getattr(value, "__dict__", {}).items()
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if inspect.ismemberdescriptor(slot):
                    with suppress(AttributeError):  # The slot is empty.
                        yield name, slot.__get__(value)
