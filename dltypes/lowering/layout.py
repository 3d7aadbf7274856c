"""Transpose sinking: the primitives that run as well on a tensor whose axes are in another order.

An order lists, for each of the graph's axes, the stored axis that it is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_ELEMENTWISE = frozenset("binary cast divide_exactly gelu relu unary view where".split())

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def to_first(rank: int) -> tuple[int, ...]:
    """The order of an image that is stored as NHWC."""
    return (0, rank - 1, *range(1, rank - 1))


def to_last(rank: int) -> tuple[int, ...]:
    return inverse(to_first(rank))


def outputs_last(rank: int) -> tuple[int, ...]:
    """The order of a convolution's kernel that is stored as HWIO."""
    return (rank - 1, rank - 2, *range(rank - 2))


def reordered(
    name: str, order: Sequence[int], args: Sequence[Any], named: Mapping[str, Any]
) -> Arguments | None:
    """Restate a primitive's arguments for the stored axes, if its result has that order too."""
    match name:
        case "pad" | "pad_or_cut":
            return ([args[0][axis] for axis in inverse(order)], *args[1:]), named
        case "slice" | "flip" | "take":
            return (order[args[0]], *args[1:]), named
        case "reduce":
            return (args[0], sorted(order[axis] for axis in args[1])), named
        case "concat":
            return args, {"axis": order[named["axis"]]}
    return (args, named) if name in _ELEMENTWISE else None
