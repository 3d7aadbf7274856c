"""Elementwise ONNX ops on known elements: numbers, or expressions in the inputs' sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dltypes.protocols import Array
from dltypes.symbolic.constraint import Constraint, at_least, equal, negate
from dltypes.symbolic.dim import Dim, Expr, terms_of
from dltypes_stablehlo.builder import Builder

COMPARISONS: dict[str, Callable[[Dim, Dim], Constraint]] = {
    "Equal": lambda a, b: equal(a - b, 0),
    "Less": lambda a, b: at_least(b - a, 1),
    "LessOrEqual": lambda a, b: at_least(b - a, 0),
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "IsNaN": np.isnan,
    "Where": np.where,
}
_POLYNOMIAL: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
# Expressions do not wrap around. One with a larger factor is no size, and may be meant to.
_MAX_FACTOR = 1 << 24


def fold(builder: Builder, op: str, arrays: Sequence[Array], dtype: np.dtype[Any]) -> Array | None:
    if all(array.dtype != object for array in arrays):
        with np.errstate(all="ignore"):
            return np.asarray(_ON_NUMBERS[op](*arrays), dtype) if op in _ON_NUMBERS else None
    spread = np.broadcast_arrays(*arrays)
    rows = zip(*(array.ravel().tolist() for array in spread), strict=True)
    items = [_on_sizes(builder, op, *row) for row in rows]
    if any(item is None or _may_wrap(item) for item in items):
        return None
    return packed(items, dtype).reshape(spread[0].shape)


def packed(items: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """An array of objects only if some item is an expression."""
    if any(isinstance(item, Expr) for item in items):
        return np.array(items, object)
    return np.array(items).astype(dtype)


def _may_wrap(item: Dim) -> bool:
    return any(abs(factor) > _MAX_FACTOR for factor in terms_of(item).values())


def _on_sizes(builder: Builder, op: str, *items: Any) -> Dim | None:
    a, b = items[0], items[-1]
    if op in COMPARISONS:
        claim = COMPARISONS[op](a, b)
        return 1 if builder.holds(claim) else 0 if builder.holds(negate(claim)) else None
    if op == "Mul" and not all(map(builder.is_size, items)):
        return None  # A multiple of a loop's counter may well wrap.
    if op in _POLYNOMIAL:
        return _POLYNOMIAL[op](*items)
    match op:
        case "Where":
            return items[1] if a else b  # type: ignore[no-any-return]
        case "Max":
            return builder.most(a, b)
        case "Min":
            return builder.least(a, b)
        case "Abs":
            return builder.most(a, -a)
        case "Sign":
            return builder.least(builder.most(a, -1), 1)
        case "Div" if builder.ordered(1, b) and builder.ordered(0, a):
            return a // b  # type: ignore[no-any-return]
        case "Div" if builder.ordered(1, b) and builder.ordered(a, 0):
            return -(-a // b)  # type: ignore[no-any-return]
    return None
