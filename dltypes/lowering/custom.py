"""Users' own lowerings of ONNX ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from dltypes.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

_FRAMEWORKS = ("torch", "jax", "tensorflow")
_registered: dict[tuple[str | None, str, str], Callable[..., Any]] = {}


def register_lowering(domain: str, op: str, *, framework: str | None = None) -> Callable[[F], F]:
    """Let the decorated function compute an ONNX op, in that framework or in all three.

    It gets the node's inputs as the framework's tensors and its attributes by name, and returns a
    tensor or a tuple of them.
    """
    if framework not in (None, *_FRAMEWORKS):
        raise UsageError(f"nothing is lowered into {framework}", f"use {', '.join(_FRAMEWORKS)}")

    def register(function: F) -> F:
        _registered[framework, "" if domain == "ai.onnx" else domain, op] = function
        return function

    return register


def lowerings_for(framework: str) -> dict[tuple[str, str], Callable[..., Any]]:
    return {
        (domain, op): function
        for wanted in (None, framework)
        for (owner, domain, op), function in list(_registered.items())
        if owner == wanted
    }
