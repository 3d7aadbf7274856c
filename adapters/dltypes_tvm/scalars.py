"""What a kernel computes of single elements, by the array API's names."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from dltypes.lowering.primitives import Unsupported

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "prod")


_ANY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "equal": tirx.EQ,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_not": tirx.Not,
    "negative": lambda a: a * tirx.const(-1, a.ty.dtype),
    "abs": tirx.abs,
}
_INTEGERS: dict[str, Callable[..., Any]] = {
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "floor_divide": tirx.floordiv,
    "remainder": tirx.floormod,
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
    **{n: getattr(tirx, n) for n in "floor ceil sqrt sigmoid isnan".split()},
}
# From the C library, because TVM's formulas for several lose precision or overflow.
_IN_C = frozenset(
    """exp expm1 log log1p erf pow fmod sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh""".split()
)


def _divided(name: str, a: Any, b: Any) -> Any:
    """The lowest integer over -1 would end the process."""
    negates = tirx.EQ(b, tirx.const(-1, b.ty.dtype))
    result = _INTEGERS[name](a, tirx.Select(negates, tirx.const(1, b.ty.dtype), b))
    return tirx.Select(negates, _ANY["negative"](result), result)


def function(name: str, dtype: str) -> Callable[..., Any]:
    is_float = dtype.startswith("float")
    if is_float and name in _IN_C:
        wide, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
        return lambda *operands: tirx.call_pure_extern(
            wide, name + suffix, *(x.astype(wide) for x in operands)
        ).astype(dtype)
    if dtype == "bool" and name == "equal":  # TVM compares these as floats.
        return lambda a, b: tirx.EQ(a.astype("int8"), b.astype("int8"))
    if dtype.startswith("int") and name in ("floor_divide", "remainder"):
        return lambda a, b: _divided(name, a, b)
    if found := _ANY.get(name) or (_FLOATS if is_float else _INTEGERS).get(name):
        return found
    raise Unsupported(f"TVM has no `{name}` for {dtype}")


def reducer(name: str, dtype: str) -> Any:
    """The largest or smallest float starts from an infinity, and keeps a NaN."""
    if name not in ("max", "min") or not dtype.startswith("float"):
        return _product if name == "prod" else getattr(te, name)
    start, choose = float("-inf" if name == "max" else "inf"), _FLOATS[f"{name}imum"]
    return te.comm_reducer(lambda a, b: choose(a, b), lambda own: tirx.const(start, own), name)
