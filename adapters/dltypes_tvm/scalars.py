"""What a kernel computes of single elements, by the array API's names."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from dltypes_onnx.lowering.primitives import Unsupported

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "prod")


def _sign(a: Any) -> Any:
    zero, one = (tirx.const(n, a.ty.dtype) for n in (0, 1))
    return tirx.Select(a > zero, one, tirx.Select(a < zero, zero - one, a))


_ANY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "equal": tirx.EQ,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_xor": tirx.NE,
    "logical_not": tirx.Not,
    "negative": lambda a: a * tirx.const(-1, a.ty.dtype),
    "sign": _sign,
    "abs": tirx.abs,
}
_INTEGERS: dict[str, Callable[..., Any]] = {
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "floor_divide": tirx.floordiv,
    "remainder": tirx.floormod,
    "fmod": tirx.truncmod,
    "isnan": lambda a: tirx.const(False),
    "bitwise_invert": tirx.bitwise_not,
    "bitwise_left_shift": tirx.shift_left,
    "bitwise_right_shift": tirx.shift_right,
    **{f"bitwise_{how}": getattr(tirx, f"bitwise_{how}") for how in ("and", "or", "xor")},
}
# TVM's own maximum and minimum drop a NaN.
_FLOATS: dict[str, Callable[..., Any]] = {
    "maximum": lambda a, b: tirx.Select(tirx.Or(a > b, tirx.isnan(a)), a, b),
    "minimum": lambda a, b: tirx.Select(tirx.Or(a < b, tirx.isnan(a)), a, b),
    "divide": tirx.Div,
    "floor_divide": lambda a, b: tirx.floor(tirx.Div(a, b)),
    "remainder": lambda a, b: a - b * tirx.floor(tirx.Div(a, b)),
    "round": tirx.nearbyint,
    "reciprocal": lambda a: tirx.Div(tirx.const(1, a.ty.dtype), a),
    **{n: getattr(tirx, n) for n in "floor ceil trunc sqrt rsqrt sigmoid isnan isinf".split()},
}
# From the C library, because TVM's formulas for several lose precision or overflow.
_IN_C = frozenset(
    "exp expm1 log log1p erf pow fmod sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh "
    "atanh".split()
)


def function(name: str, dtype: str) -> Callable[..., Any]:
    is_float = dtype.startswith("float")
    if is_float and name in _IN_C:
        wide, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
        return lambda *operands: tirx.call_pure_extern(
            wide, name + suffix, *(x.astype(wide) for x in operands)
        ).astype(dtype)
    if dtype == "bool" and name in ("equal", "logical_xor"):  # TVM compares these as floats.
        return lambda a, b: _ANY[name](a.astype("int8"), b.astype("int8"))
    if found := _ANY.get(name) or (_FLOATS if is_float else _INTEGERS).get(name):
        return found
    raise Unsupported(f"TVM has no `{name}` for {dtype}")


def extreme(name: str, dtype: str) -> Any:
    """The reducer for the largest or smallest float, which starts from an infinity."""
    if name not in ("max", "min") or not dtype.startswith("float"):
        return None
    start, choose = float("-inf" if name == "max" else "inf"), _FLOATS[f"{name}imum"]
    return te.comm_reducer(lambda a, b: choose(a, b), lambda own: tirx.const(start, own), name)


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """For each operand and for the result, a label for each axis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]

    def labels(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(i) for i in range(-count, 0) if dots), *after]

    if not arrow:
        right = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    return [*map(labels, terms, hidden)], labels(right, max(hidden))
