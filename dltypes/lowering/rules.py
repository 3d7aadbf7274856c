"""The table of ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size
from dltypes.lowering.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`lower` takes the node and its inputs, and returns an output or a tuple of them."""

    lower: Callable[..., Any]
    # The inputs whose values decide an output's shape.
    shaping: tuple[int, ...]
    # Of those, the ones that must be constants, such as axes.
    fixed: tuple[int, ...]


RULES: dict[str, Rule] = {}


def rule(*ops: str, shaping: tuple[int, ...] = (), fixed: tuple[int, ...] = ()) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(ops, Rule(function, (*shaping, *fixed), fixed)))
        return function

    return register


def integers(node: Node, name: str, given: Tensor | None) -> list[Size] | None:
    """Read what was an attribute in older opsets, and is an input in newer ones."""
    return node.get(name) if given is None else given.sizes()


def axes_of(node: Node, given: Tensor | None) -> list[int] | None:
    return node.get("axes") if given is None else given.numbers()
