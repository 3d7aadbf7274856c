"""A model's input names as the parameters of a Python function."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Iterable
from typing import Any

from dltypes.core.ports import unique_name


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct Python names, each as near to its own as can be."""
    names = list(names)
    reserved = {*keyword.kwlist, "self"}
    usable = {name for name in names if name.isidentifier()} - reserved
    taken = usable | reserved

    def renamed(name: str) -> str:
        plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        return unique_name(plain if plain[:1].isalpha() else f"x_{plain}", taken, "_")

    return [name if name in usable else renamed(name) for name in names]


def with_parameters(function: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """Give a function of `*inputs` parameters that callers can name, and that tracers store."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def named(*args: Any, **kwargs: Any) -> Any:
        return function(*parameters.bind(*args, **kwargs).args)

    named.__signature__ = parameters  # type: ignore[attr-defined]
    return named
