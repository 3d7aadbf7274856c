"""A size that is known only when a graph runs. It keeps a lower bound, to decide comparisons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class Measured:
    def __init__(self, tensor: Any, low: float = -math.inf) -> None:
        self.tensor = tensor
        self.low = low

    def __add__(self, other: Any) -> Any:
        return (
            self if _is(other, 0) else Measured(self.tensor + scalar(other), self.low + low(other))
        )

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self + -other
        return 0 if other is self else Measured(self.tensor - other.tensor)

    def __rsub__(self, other: int) -> Measured:
        return Measured(other - self.tensor)

    def __mul__(self, other: Any) -> Any:
        if _is(other, 0) or _is(other, 1):
            return self if other else 0
        least = self.low * low(other) if min(self.low, low(other)) >= 0 else -math.inf
        return Measured(self.tensor * scalar(other), least)

    def __floordiv__(self, other: Any) -> Any:
        return self if _is(other, 1) else _quotient(self, other)

    def __rfloordiv__(self, other: int) -> Measured:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Measured:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> Measured:
        return _remainder(other, self)

    __radd__, __rmul__ = __add__, __mul__


def _is(size: Any, value: int) -> bool:
    return isinstance(size, int) and size == value


def _quotient(a: Any, b: Any) -> Measured:
    return Measured(scalar(a) // scalar(b), 0 if min(low(a), low(b)) >= 0 else -math.inf)


def _remainder(a: Any, b: Any) -> Measured:
    return Measured(scalar(a) % scalar(b), 0 if low(b) >= 0 else -math.inf)


def low(size: Any) -> float:
    return size.low if isinstance(size, Measured) else int(size)


def scalar(size: Any) -> Any:
    return size.tensor if isinstance(size, Measured) else tf.constant(size, tf.int64)


def vector(sizes: Sequence[Any]) -> Any:
    """For an op's argument. int32 is what every op, and LiteRT, takes."""
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(list(sizes), tf.int32)
    return tf.stack(
        [size if isinstance(size, int) else tf.cast(size.tensor, tf.int32) for size in sizes]
    )


def fixed(sizes: Sequence[Any]) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in sizes]
