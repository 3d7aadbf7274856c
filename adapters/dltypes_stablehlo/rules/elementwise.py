"""Arithmetic, comparisons and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps

import numpy as np

from dltypes.symbolic.constraint import negate
from dltypes_stablehlo import patterns
from dltypes_stablehlo.folding import COMPARISONS
from dltypes_stablehlo.refusals import Unsupported
from dltypes_stablehlo.tensor import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    Tensor,
    apply,
    carrier,
    cast,
    emit,
    is_nan,
    where,
)
from dltypes_stablehlo.walk import Step, rule

_SAME_IN_ONNX = {
    "abs": "Abs",
    "ceil": "Ceil",
    "cosine": "Cos",
    "exponential": "Exp",
    "floor": "Floor",
    "log": "Log",
    "logistic": "Sigmoid",
    "negate": "Neg",
    "round_nearest_even": "Round",
    "sine": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
}
# ONNX Runtime has these for float32 alone. For float64, a composite's own definition is used.
FLOAT32_ONLY = {
    f"chlo.{name.lower()}": name
    for name in "Erf Sinh Cosh Asin Acos Atan Asinh Acosh Atanh".split()
}


def formula(*names: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register a rule of several float ops, which rounds to 16 bits only at the end."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @rule(*names, elementwise=True)
        @wraps(function)
        def widened(step: Step, *operands: Tensor) -> Tensor:
            return cast(function(*map(_wide, operands)), step.dtype)

        return function

    return register


@rule(*_SAME_IN_ONNX, elementwise=True)
def direct(step: Step, x: Tensor, *others: Tensor) -> Tensor:
    return apply(_SAME_IN_ONNX[step.op.name], x, *others)


@rule("maximum", "minimum", elementwise=True)
def extreme(step: Step, a: Tensor, b: Tensor) -> Tensor:
    return _extreme(step, step.op.name[:3].title(), a, b)


@rule("add", elementwise=True)
def add(step: Step, a: Tensor, b: Tensor) -> Tensor:
    return a | b if a.dtype == BOOL else a + b


@rule("multiply", elementwise=True)
def multiply(step: Step, a: Tensor, b: Tensor) -> Tensor:
    result = a & b if a.dtype == BOOL else a * b
    if (x := patterns.gelu(step.walk, a, b)) and x.computed and result.computed:
        step.walk.gelus[result.computed] = x
    return result


@rule("divide", elementwise=True)
def divide(step: Step, a: Tensor, b: Tensor) -> Tensor:
    if found := patterns.softmax(step.walk, a, b):
        return emit("Softmax", [found[0]], a.shape, axis=found[1])
    if a.is_float or _is_positive(b):
        return a / b
    # ONNX Runtime fails on a division by 0, and aborts on the lowest integer over -1.
    by_zero = b.equals(0)
    if a.dtype.kind == "u":
        return where(by_zero, -1, a / where(by_zero, 1, b))
    negates = b.equals(-1)
    return where(by_zero, -1, where(negates, -a, a / where(by_zero | negates, 1, b)))


@rule("remainder", elementwise=True)
def remainder(step: Step, a: Tensor, b: Tensor) -> Tensor:
    return apply("Mod", a, b, fmod=1) if a.is_float else a - divide(step, a, b) * b


@rule("power", elementwise=True)
def power(step: Step, a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float:
        raise Unsupported("`power` of integers", "use jnp.power, or convert them to floats")
    return apply("Pow", a, b)


@rule("sign", elementwise=True)
def sign(step: Step, x: Tensor) -> Tensor:
    return _sign(x) if x.is_float else apply("Sign", x)


@rule("is_finite", elementwise=True)
def is_finite(step: Step, x: Tensor) -> Tensor:
    return abs(x) < math.inf


@formula("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return apply("Reciprocal", apply("Sqrt", x))


@formula("cbrt")
def cbrt(x: Tensor) -> Tensor:
    return apply("Pow", abs(x), 1 / 3) * _sign(x)


@formula("tan", "@mhlo.tan")
def tan(x: Tensor) -> Tensor:
    return apply("Sin", x) / apply("Cos", x) if x.dtype == FLOAT64 else apply("Tan", x)


@formula("log_plus_one")
def log_plus_one(x: Tensor) -> Tensor:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = x + 1
    is_inexact = (abs(rounded - 1) > 0) & (x < math.inf)
    return where(is_inexact, apply("Log", rounded) * (x / where(is_inexact, rounded - 1, 1)), x)


@formula("exponential_minus_one")
def exponential_minus_one(x: Tensor) -> Tensor:
    """Near 0, `exp(x) - 1` cancels, and the series does not."""
    is_large = abs(x) >= 0.25
    small, series = where(is_large, 0, x), x.like(1)
    for n in range(13 if x.dtype == FLOAT64 else 7, 1, -1):
        series = series * small * (1 / n) + 1
    return where(is_large, apply("Exp", x) - 1, small * series)


@formula("round_nearest_afz")
def round_away_from_zero(x: Tensor) -> Tensor:
    whole = apply("Floor", abs(x))
    return (whole + cast(abs(x) - whole >= 0.5, x.dtype)) * _sign(x)


@formula("atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    height, width = abs(y), abs(x)
    # Two zeros, or two infinities, have no ratio.
    ratio = where(height.equals(width), cast(height > 0, x.dtype), height / width)
    angle = _atan(ratio)
    angle = where(has_sign_bit(x), -angle + math.pi, angle)
    return angle * where(has_sign_bit(y), y.like(-1), 1)


@rule("compare", elementwise=True)
def compare(step: Step, a: Tensor, b: Tensor) -> Tensor:
    direction = step["comparison_direction"]
    if a.dtype == BOOL:
        a, b = cast(a, INT32), cast(b, INT32)
    if direction in ("GT", "GE"):
        a, b = b, a
    op = {"EQ": "Equal", "NE": "Equal", "LT": "Less", "GT": "Less"}.get(direction, "LessOrEqual")
    result = apply(op, a, b)
    if a.is_float and step.get("compare_type") == "TOTALORDER":
        # JAX asks for this order only after it has made all zeros and all NaNs positive.
        tied = {"Equal": is_nan(a), "Less": ~is_nan(a)}.get(op)
        result |= is_nan(b) if tied is None else is_nan(b) & tied
    result = ~result if direction == "NE" else result
    if a.rank == b.rank == 0 and a.dtype.kind == "i" and None not in (a.uniform, b.uniform):
        claim = COMPARISONS[op](a.uniform, b.uniform)
        return result.noting("claim", negate(claim) if direction == "NE" else claim)
    return result


@rule("select", elementwise=True)
def select(step: Step, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


@rule("clamp", elementwise=True)
def clamp(step: Step, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return _extreme(step, "Min", _extreme(step, "Max", x, low), high)


@rule("convert", elementwise=True)
def convert(step: Step, x: Tensor) -> Tensor:
    return converted(x, step.dtype)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """A float saturates in an integer type, and NaN becomes 0."""
    if not x.is_float or dtype.kind not in "iu":
        return cast(x, dtype)
    x, limits = _wide(x), np.iinfo(dtype)
    too_high = x >= float(limits.max + 1)
    inside = apply("Max", where(too_high | is_nan(x), 0, x), float(limits.min))
    return where(too_high, limits.max, cast(inside, dtype))


def has_sign_bit(x: Tensor) -> Tensor:
    """Read the sign bit. It is false for every NaN, whose signs no op of this opset tells apart."""
    return (x < 0) | (x.like(1) / x < 0)


def _extreme(step: Step, op: str, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == BOOL:
        return a | b if op == "Max" else a & b
    wide = carrier(op, a.dtype) if a.is_float else a.dtype
    result = apply(op, cast(a, wide), cast(b, wide))
    node = (value := result.compact.computed) and value.producer()
    if a.is_float and value and node and node.op_type == op:
        step.walk.extremes[value] = wide
    return cast(result, a.dtype)


def _sign(x: Tensor) -> Tensor:
    """Unlike Sign, it keeps -0 and NaN."""
    return where(abs(x) > 0, apply("Sign", x), x)


def _wide(x: Tensor) -> Tensor:
    return cast(x, FLOAT32) if x.bits < 32 else x


def _is_positive(x: Tensor) -> bool:
    items = x.compact.items
    return items is not None and all(x.builder.ordered(1, i) for i in items.ravel().tolist())


def _atan(x: Tensor) -> Tensor:
    """Take the arctangent of numbers from 0 up. A Newton step gives float64's precision."""
    if x.dtype != FLOAT64:
        return apply("Atan", x)
    is_steep = x > 1
    x = where(is_steep, x.like(1) / x, x)
    rough = cast(apply("Atan", cast(x, FLOAT32)), FLOAT64)
    sine, cosine = apply("Sin", rough), apply("Cos", rough)
    angle = rough + (x * cosine - sine) / (cosine + x * sine)
    return where(is_steep, -angle + math.pi / 2, angle)
