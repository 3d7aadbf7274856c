"""Polynomials for functions that a runtime lacks, fitted to Python's own."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

# By the width of a float: the degree, and the operand beyond which erfc underflows.
_ERFC_FITS = {32: (9, 10.1), 64: (24, 26.5)}


@cache
def erfc_exponent(bits: int) -> tuple[float, ...]:
    """The coefficients of p, highest first, in `erfc(x) = t * exp(p(2 * t - 1) - x * x)`.

    There, `t = 2 / (2 + x)` and x is not negative. The error is relative, so the tail is right too.
    """
    degree, farthest = _ERFC_FITS[bits]

    def exponent(centred: float) -> float:
        x = 4 / (centred + 1) - 2
        return math.log(math.erfc(x) * (2 + x) / 2) + x * x

    fit = Chebyshev.interpolate(np.vectorize(exponent), degree, [4 / (2 + farthest) - 1, 1])
    return tuple(fit.convert(kind=Polynomial, domain=[-1, 1]).coef[::-1].tolist())
