"""Functions of real numbers whose plain formulas cancel, overflow or miss a case."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from dltypes.errors import RunError
from dltypes_torch.export.decompositions.table import (
    AS_IT_IS,
    Tensor,
    aten,
    decomposes,
    formula,
    promoted,
)


@formula(aten.log1p, aten.special_log1p)
def log1p(x: Tensor) -> Tensor:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = x + 1
    is_plain = (rounded == 1) | (x == math.inf)
    return torch.where(is_plain, x, rounded.log() * (x / (rounded - 1)))


@formula(aten.expm1, aten.special_expm1)
def expm1(x: Tensor) -> Tensor:
    return (x / 2).tanh() * (x.exp() + 1)


@formula(aten.log_sigmoid)
def log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - log1p((-x.abs()).exp())


@formula(aten.logaddexp)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + log1p((-_gap(a, b)).exp())


@formula(aten.logaddexp2)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + log1p((-_gap(a, b)).exp2()) / math.log(2)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, 0, (a - b).abs())  # Two infinities have no difference.


@formula(aten.log2)
def log2(x: Tensor) -> Tensor:
    return _logarithm(x, 2)


@formula(aten.log10)
def log10(x: Tensor) -> Tensor:
    return _logarithm(x, 10)


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Exact at the powers of the base, since `floor` or `ceil` often follows."""
    rough = x.log() / math.log(base)
    whole = rough.round()
    return torch.where(torch.pow(base, whole) == x, whole, rough)


@formula(aten.deg2rad)
def deg2rad(x: Tensor) -> Tensor:
    return x * (math.pi / 180)


@formula(aten.rad2deg)
def rad2deg(x: Tensor) -> Tensor:
    return x * (180 / math.pi)


def _scaled_erfc_terms() -> list[float]:
    """A polynomial in `t = 2 / (2 + x)` for `exp(x**2) * erfc(x) / t`, from x = 0 up."""

    def scaled(t: float) -> float:
        x = 2 / t - 2
        if x < 25:
            return math.exp(x * x) * math.erfc(x) / t
        return (1 - 0.5 / x**2 + 0.75 / x**4 - 1.875 / x**6) / (x * math.sqrt(math.pi) * t)

    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), 9, domain=[0, 1])
    return [float(term) for term in fitted.convert(kind=np.polynomial.Polynomial).coef[::-1]]


_SCALED_ERFC_TERMS = _scaled_erfc_terms()


def _scaled_erfc(size: Tensor) -> Tensor:
    if size.dtype == torch.float64:
        hint = "compute it in float32"
        raise RunError("`erfc` in float64 has no translation to ONNX", hint)
    t = 2 / (size + 2)
    total: Any = _SCALED_ERFC_TERMS[0]
    for term in _SCALED_ERFC_TERMS[1:]:
        total = t * total + term
    return t * total


@formula(aten.erfc, aten.special_erfc)
def erfc(x: Tensor) -> Tensor:
    tail = _scaled_erfc(x.abs()) * (-x * x).exp()
    return torch.where(x < 0.5, 1 - x.erf(), tail)


@formula(aten.special_erfcx)
def erfcx(x: Tensor) -> Tensor:
    mirrored = _scaled_erfc(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - mirrored, mirrored)


@formula(aten.atan2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    height, width = y.abs(), x.abs()
    # Two zeros, or two infinities, have no ratio.
    angle = torch.where(height == width, (height > 0).to(x.dtype), height / width).atan()
    angle = torch.where(x.signbit(), math.pi - angle, angle)
    return angle * (1 - 2 * y.signbit().to(x.dtype))


@decomposes(aten.angle)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return atan2(*torch.view_as_real(x).flip(-1).unbind(-1))
    (x,), dtype = promoted(x, to_float=True)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi).to(dtype)


@formula(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x == 0) & ~y.isnan(), 0, x * y.log())


@decomposes(aten.elu)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """`input_scale` applies only below 0."""
    if input_scale == 1:
        return AS_IT_IS
    return torch.where(x > 0, x, alpha * (x * input_scale).expm1()) * scale


@decomposes(aten.logit, aten.special_logit)
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    (x,), dtype = promoted(x, to_float=True)
    if eps is not None:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log().to(dtype)


@formula(aten.sinc, aten.special_sinc)
def sinc(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, (x * math.pi).sin() / (x * math.pi))


@decomposes(aten.celu)
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    """The exporter takes a float64 through float32."""
    if x.dtype != torch.float64:
        return AS_IT_IS
    return torch.where(x > 0, x, alpha * (x / alpha).expm1())
