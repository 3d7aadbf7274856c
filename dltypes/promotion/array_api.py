"""Each op as a call into a namespace that follows the array API."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dltypes.promotion.ops import OPERATORS, OPS


def array_api_op(xp: Any, op: str) -> Callable[..., Any]:
    """A function of the operands alone. `where` takes its first one at even places."""
    special: dict[str, Callable[..., Any]] = {
        "where": lambda a, b: xp.where(xp.asarray([True, False]), a, b),
        "concat": lambda a, b: xp.concat([a, b]),
        "cumulative_sum": lambda x, axis=0: xp.cumsum(x, axis=axis),
        "nonzero": lambda x: xp.nonzero(x)[0],
        "full": lambda value: xp.full((2,), value),
        "linspace": lambda: xp.linspace(0.0, 1.0, 2),
    }
    if op in special:
        return special[op]
    if op in OPERATORS:
        return OPERATORS[op][1]
    function: Callable[..., Any] = getattr(xp, op)
    return partial(function, 2) if OPS[op] == "creation" else function
