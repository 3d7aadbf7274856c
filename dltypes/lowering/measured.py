"""A size that is known only when a graph runs. It keeps a lower bound, to decide comparisons.

It is held in a scalar of the target's own, which has Python's arithmetic.
"""

from __future__ import annotations

import math
from typing import Any


class Measured:
    def __init__(self, tensor: Any, low: float = -math.inf) -> None:
        self.tensor = tensor
        self.low = low

    def __add__(self, other: Any) -> Any:
        return (
            self
            if _is(other, 0)
            else Measured(self.tensor + _operand(other), self.low + low(other))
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
        return Measured(self.tensor * _operand(other), least)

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
    return Measured(_operand(a) // _operand(b), 0 if min(low(a), low(b)) >= 0 else -math.inf)


def _remainder(a: Any, b: Any) -> Measured:
    return Measured(_operand(a) % _operand(b), 0 if low(b) >= 0 else -math.inf)


def low(size: Any) -> float:
    return size.low if isinstance(size, Measured) else int(size)


def _operand(size: Any) -> Any:
    return size.tensor if isinstance(size, Measured) else int(size)
