"""The size of a tensor's values, and how far two tensors are apart beside it."""

from __future__ import annotations

import math

import numpy as np

from dltypes.exchange.specs import dtype
from dltypes.protocols import Array
from dltypes.verify.compare import distance

# An attention mask is at least this low, and this many times larger than the highest value.
_MASK, _MASK_GAP = -9e3, 100
# Noise has its worst value within this many times its mean, so a sparse fault counts for more.
_SPARSE = 10


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and dtype(value).kind == "floating"


def widened(x: Array) -> Array:
    """In a dtype that NumPy computes in."""
    if x.dtype.name in ("float32", "float64") or x.dtype.kind == "c":
        return np.asarray(x)
    return np.asarray(x, np.float32 if is_float(x) else np.float64)


def ordinary(x: Array) -> Array:
    """The values that are finite and no mask, in one row."""
    x = widened(x).ravel()
    if x.dtype.kind == "c":
        x = np.abs(x)
    if not x.size or (x.min() > _MASK and x.max() < math.inf):
        return x
    x = x[np.isfinite(x)]
    return np.asarray(x[x > min(_MASK, -_MASK_GAP * float(x.max(initial=0)))])


def typical(x: Array) -> float:
    values = ordinary(x)
    return float(np.abs(values).mean(dtype=np.float64)) if values.size else 0.0


def relative_error(expected: Array, actual: Array) -> float:
    """The root mean square of the differences, each as a share of its value or of a typical one."""
    if expected.shape != actual.shape:
        return math.inf
    if dtype(expected).kind in ("string", "opaque") or not expected.size:
        return 0.0 if expected.tolist() == actual.tolist() else math.inf
    want, have = widened(expected), widened(actual)
    scale = max(typical(want) or typical(have), float(np.finfo(want.dtype).tiny))
    with np.errstate(all="ignore"):
        shares = (distance(want, have) / np.fmax(np.nan_to_num(np.abs(want)), scale)).ravel()
        if not (worst := float(shares.max())) or worst == math.inf:
            return worst
        shares /= worst
        return worst * max(math.sqrt(np.square(shares).mean(dtype=np.float64)), 1 / _SPARSE)
