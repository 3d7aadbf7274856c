"""Elementwise ops on single elements. Each gives None where it cannot tell the result.

Floats made from sizes are followed only while float32 computes them exactly, as it does for sizes
below 2**24; a division may round, so nothing but rounding to an integer can come after one.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from functools import reduce
from typing import Any

from dltypes.core.dtype import DType
from dltypes.inference.analysis import ENDLESS
from dltypes.inference.node import Node
from dltypes.inference.values import Guarded, Ratio
from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Constraint,
    Junction,
    all_of,
    any_of,
    at_least,
    at_most,
    comparisons_in,
    equal,
    negate,
    unequal,
)
from dltypes.symbolic.dim import Dim, Expr

_MAX_DENOMINATOR = 1 << 10
_MAX_COMPARISONS = 256

_ON_FLOATS: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": math.pow,
    "Min": lambda *numbers: min(numbers),
    "Max": lambda *numbers: max(numbers),
    "Neg": operator.neg,
    "Abs": abs,
    "Sqrt": math.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Round": round,
}
_COMPARISONS: dict[str, Callable[[Dim], Constraint]] = {
    "Equal": lambda difference: equal(difference, 0),
    "Less": lambda difference: at_most(difference, -1),
    "LessOrEqual": lambda difference: at_most(difference, 0),
    "Greater": lambda difference: at_least(difference, 1),
    "GreaterOrEqual": lambda difference: at_least(difference, 0),
}
_ON_BOOLS: dict[str, Callable[..., Constraint]] = {
    "Not": negate,
    "And": lambda a, b: all_of([a, b]),
    "Or": lambda a, b: any_of([a, b]),
    "Xor": lambda a, b: any_of([all_of([a, negate(b)]), all_of([negate(a), b])]),
    "Equal": lambda a, b: any_of([all_of([a, b]), all_of([negate(a), negate(b)])]),
}


def compute(node: Node, op: str, items: tuple[Any, ...], dtype: DType) -> Any:
    if all(isinstance(item, int | Expr) for item in items):
        return _fitted(_on_integers(node, op, *items), dtype)
    known = [item for item in items if isinstance(item, Comparison | Junction)]
    if op == "And" and len(known) == 1 and any(x and x.from_data for x in node.inputs):
        return Guarded(known[0])
    if len(known) == len(items):
        # Each `Xor` in a chain doubles the size.
        size = sum(1 for item in items for _ in comparisons_in(item))
        return _ON_BOOLS[op](*items) if op in _ON_BOOLS and size <= _MAX_COMPARISONS else None
    if all(isinstance(item, float) for item in items) and op in _ON_FLOATS:
        try:
            return as_float(_ON_FLOATS[op](*items), dtype)
        except (ArithmeticError, ValueError):
            return None
    return _on_ratios(node, op, items)


def cast(node: Node, item: Any, dtype: DType) -> Any:
    if isinstance(item, Comparison | Junction):
        if dtype.kind == "bool":
            return item
        answer = node.facts.decide(item)
        item = None if answer is None else int(answer)
    if isinstance(item, int | float) and dtype.kind != "integer":
        return (TRUE if item else FALSE) if dtype.kind == "bool" else as_float(item, dtype)
    if isinstance(item, float):
        return _fitted(int(item), dtype) if math.isfinite(item) else None
    if not isinstance(item, int | Expr | Ratio):
        return None
    numerator, denominator = item if isinstance(item, Ratio) else (item, 1)
    if dtype.kind == "bool":
        return unequal(numerator, 0)
    if dtype.kind == "integer":
        return _fitted(_truncated(node, numerator, denominator), dtype)
    return _ratio(numerator, denominator) if dtype.name in ("float32", "float64") else None


def fraction(item: Any) -> tuple[Dim, int] | None:
    """A float that sums and products keep exact."""
    if isinstance(item, float) and math.isfinite(item):
        item = item.as_integer_ratio()
    if isinstance(item, int):
        return item, 1
    is_exact = isinstance(item, tuple) and _MAX_DENOMINATOR % item[1] == 0
    return (item[0], item[1]) if is_exact else None


def _fitted(item: Any, dtype: DType) -> Any:
    if isinstance(item, int) and dtype.kind == "integer":
        return item if (dtype.min or 0) <= item <= (dtype.max or 0) else None
    holds_sizes = dtype.signed and (dtype.bits or 0) >= 32
    return None if isinstance(item, Expr) and not holds_sizes else item


def as_float(number: float, dtype: DType) -> float | None:
    if dtype.name == "float32" and not abs(number) > 3e38:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    return float(number) if dtype.name == "float64" else None


def _ratio(numerator: Dim, denominator: int) -> Ratio | float:
    return numerator / denominator if isinstance(numerator, int) else Ratio(numerator, denominator)


def _truncated(node: Node, a: Dim, b: Dim) -> Dim | None:
    if b == 1:
        return a
    signs = [node.facts.decide(at_least(dim, 0)) for dim in (a, b)]
    return None if None in signs else a // b if signs[0] == signs[1] else -(-a // b)


def _on_integers(node: Node, op: str, a: Dim, *others: Dim) -> Any:
    facts, b = node.facts, others[0] if others else 0
    if op in ("Div", "Mod"):
        node.require(unequal(b, 0), "it divides by zero")
        if op == "Mod" and not node.get("fmod"):
            return a % b
        quotient = _truncated(node, a, b)
        return quotient if op == "Div" or quotient is None else a - b * quotient
    if op in _COMPARISONS:
        return _COMPARISONS[op](a - b)
    match op:
        case "Add" | "Sub" | "Mul" | "Neg":
            return _ON_FLOATS[op](a, *others)
        case "Abs" | "Relu":
            return facts.most(a, -a if op == "Abs" else 0)
        case "Max":
            return reduce(facts.most, others, a)
        case "Min":
            finite = [dim for dim in (a, *others) if not isinstance(dim, int) or dim < ENDLESS]
            return reduce(facts.least, finite or [a, *others])
        case "Pow" if isinstance(b, int) and 0 <= b <= (64 if isinstance(a, int) else 4):
            return math.prod([a] * b)
    return None


def _on_ratios(node: Node, op: str, items: tuple[Any, ...]) -> Any:
    if op in ("Floor", "Ceil") and isinstance(items[0], Ratio):
        numerator, denominator = items[0]
        rounded_up = numerator + denominator - 1 if op == "Ceil" else numerator
        return _ratio(rounded_up // denominator, 1)
    if len(items) != 2 or not (left := fraction(items[0])) or not (right := fraction(items[1])):
        return None
    (a, p), (b, q) = left, right
    if op in _COMPARISONS:
        return _COMPARISONS[op](a * q - b * p)
    if op in ("Add", "Sub", "Min", "Max"):
        common = max(p, q)
        return _ratio(_on_integers(node, op, a * (common // p), b * (common // q)), common)
    if op == "Div" and isinstance(b, int) and b > 0:
        return _ratio(a * q, p * b)
    return _ratio(a * b, p * q) if op == "Mul" else None
