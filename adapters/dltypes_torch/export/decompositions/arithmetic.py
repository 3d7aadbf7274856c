"""Division, signs, comparisons and ranges."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from dltypes_torch.export.decompositions.table import (
    AS_IT_IS,
    Tensor,
    as_torch_composes,
    aten,
    decomposes,
    promoted,
    surely,
)

# Under these aliases, the exporter does not promote the operands: `divide(1, 2)` is 0.
for _alias in (
    *(op.Tensor for op in (aten.greater, aten.greater_equal, aten.less, aten.less_equal)),
    *(op.Tensor for op in (aten.divide, aten.multiply, aten.subtract)),
    *(op.Scalar for op in (aten.divide, aten.multiply, aten.subtract)),
    *(op.default for op in (aten.concat, aten.concatenate, aten.special_erf)),
):
    decomposes(_alias)(partial(as_torch_composes, _alias))


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Tensor, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    """The exporter divides integers in float32."""
    if rounding_mode is None:
        return a / b
    (a, b), dtype = promoted(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b).to(dtype)
    if dtype.is_floating_point:
        return (a / b).to(dtype).trunc()
    return torch.ops.prims.div(*torch.broadcast_tensors(a, b))


@decomposes(aten.floor_divide, aten.floor_divide.Scalar)
def floor_divide(a: Tensor, b: Any) -> Tensor:
    """As Python's: `1 // 0.1` is 9, though the rounded quotient is 10."""
    (a, b), dtype = promoted(a, b)
    if not dtype.is_floating_point:
        return a // b
    rest = a.fmod(b)
    whole = ((a - rest) / b - _is_opposed(rest, b).to(a.dtype)).round()
    return torch.where(b == 0, a / b, whole).to(dtype)


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Tensor:
    if not torch.result_type(a, b).is_floating_point:
        return AS_IT_IS
    (a, b), dtype = promoted(a, b)
    rest = a.fmod(b)
    return torch.where(_is_opposed(rest, b), rest + b, rest).to(dtype)


def _is_opposed(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@decomposes(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Any) -> Tensor:
    """torch takes these as roots, which differ from powers at -inf and -0."""
    if isinstance(exponent, float) and abs(exponent) == 0.5 and not x.is_complex():
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return AS_IT_IS


def _shift(op: Any) -> None:
    def shift(a: Any, b: Any) -> Tensor:
        """The exporter returns a signed type."""
        if torch.result_type(a, b) != torch.uint8:
            return AS_IT_IS
        (a, b), dtype = promoted(a, b)
        return op(a.int(), b.clamp(max=8).int()).to(dtype)

    decomposes(op.Tensor, op.Tensor_Scalar, op.Scalar_Tensor)(shift)


_shift(aten.bitwise_left_shift)
_shift(aten.bitwise_right_shift)
decomposes(aten.__lshift__.Scalar, aten.__lshift__.Tensor)(lambda a, b: a.bitwise_left_shift(b))
decomposes(aten.__rshift__.Scalar, aten.__rshift__.Tensor)(lambda a, b: a.bitwise_right_shift(b))


@decomposes(aten.fill.Scalar)
def fill(x: Tensor, number: Any) -> Tensor:
    """The exporter rounds the number to float32."""
    return torch.full_like(x, number)


@decomposes(aten.sign)
def sign(x: Tensor) -> Tensor:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else AS_IT_IS


@decomposes(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else AS_IT_IS


@decomposes(aten.heaviside)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@decomposes(aten.isinf)
def isinf(x: Tensor) -> Tensor:
    """The exporter asks in float32, where a large float64 is infinite."""
    return x.abs() == math.inf if x.dtype == torch.float64 else AS_IT_IS


@decomposes(aten.isposinf)
def isposinf(x: Tensor) -> Tensor:
    return x == math.inf if x.dtype == torch.float64 else AS_IT_IS


@decomposes(aten.isneginf)
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf if x.dtype == torch.float64 else AS_IT_IS


@decomposes(aten.isclose)
def isclose(
    a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    is_same = (a == b) | (a.isnan() & b.isnan()) if equal_nan and a.is_floating_point() else a == b
    if rtol == atol == 0:
        return is_same
    if not a.is_floating_point():
        a, b = a.float(), b.float()
    error = (a - b).abs()
    return is_same | ((error < math.inf) & (error <= atol + (rtol * b).abs()))


@decomposes(aten.clamp.Tensor)
def clamp(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    x = x if min is None else torch.maximum(x, min)
    return x if max is None else torch.minimum(x, max)


# Clip passes over a bound that is NaN.
decomposes(aten.clamp_min.Tensor)(lambda x, low: torch.maximum(x, low))
decomposes(aten.clamp_max.Tensor)(lambda x, high: torch.minimum(x, high))


@decomposes(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **place: Any) -> Tensor:
    """Range counts in the result's dtype, and adds up the step's rounding."""
    numbers = (start, end, step)
    if all(isinstance(x, int | torch.SymInt) for x in numbers):
        if dtype in (None, torch.int64):
            return AS_IT_IS
        return torch.arange(*numbers, **place).to(dtype)
    if dtype == torch.int64:
        return AS_IT_IS
    steps = torch.arange(math.ceil((end - start) / step), **place)
    if dtype is not None and not dtype.is_floating_point:
        return (steps * math.trunc(step) + math.trunc(start)).to(dtype)
    # Where the length is fixed, all this becomes a constant.
    is_fixed = all(isinstance(x, int | float) for x in numbers)
    wide = torch.float64 if is_fixed or dtype == torch.float64 else torch.float32
    return (steps.to(wide) * step + start).to(dtype or torch.get_default_dtype())


decomposes(aten.arange.start)(lambda start, end, **options: arange(start, end, **options))
decomposes(aten.arange.default)(lambda end, **options: arange(0, end, **options))


@decomposes(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    if start.dtype != torch.float64:
        return AS_IT_IS
    weight = promoted(start, weight)[0][1]
    return torch.where(
        weight < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


@decomposes(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    """torch's own decomposition loses the dim of a single step."""
    if not surely(steps == 1):
        return AS_IT_IS
    return torch.as_tensor(start).to(dtype or torch.get_default_dtype()).reshape(1).clone()
