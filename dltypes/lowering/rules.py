"""The table of ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dltypes.formats.onnx.schemas import CONTRIB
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
    # What of a node it does not lower, such as an attribute.
    gap: Callable[[Node], str | None] = lambda node: None


# By a node's title.
RULES: dict[str, Rule] = {}


def rule(*ops: str, shaping: tuple[int, ...] = (), fixed: tuple[int, ...] = ()) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(ops, Rule(function, (*shaping, *fixed), fixed)))
        return function

    return register


def contrib(
    *ops: str,
    inputs: int,
    attributes: str = "",
    outputs: tuple[int, ...] | None = None,
    shaping: tuple[int, ...] = (),
) -> Callable[[F], F]:
    """For ONNX Runtime's own ops. They gain features with no new opset, so a rule names its own.

    It lowers the first `inputs`, and an attribute that is written as `name=value` at that value.
    """
    known = dict(word.partition("=")[::2] for word in attributes.split())

    def gap(node: Node) -> str | None:
        for name, value in node.attributes.items():
            text = f"{value:g}" if isinstance(value, float) else str(value)
            if known.get(name) not in ("", text):
                return f"its attribute `{name}`" + (f" at {text}" if name in known else "")
        if extra := [name for name in node.inputs[inputs:] if name]:
            return f"its input {node.inputs.index(extra[0], inputs)}"
        wanted = (place for place in range(len(node.outputs)) if node.wants(place))
        return next((f"its output {p}" for p in wanted if outputs and p not in outputs), None)

    def register(function: F) -> F:
        def lower(node: Node, *values: Tensor | None) -> Any:
            return function(node, *values[:inputs])

        RULES.update({f"{CONTRIB}.{op}": Rule(lower, shaping, (), gap) for op in ops})
        return function

    return register


def integers(node: Node, name: str, given: Tensor | None) -> list[Size] | None:
    """Read what was an attribute in older opsets, and is an input in newer ones."""
    return node.get(name) if given is None else given.sizes()


def axes_of(node: Node, given: Tensor | None) -> list[int] | None:
    return node.get("axes") if given is None else given.numbers()
