"""Compare a converted model's outputs with its source's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.signature import Signature
from dltypes.exchange.specs import dtype, spec_of
from dltypes.protocols import Array
from dltypes.symbolic.dim import Expr, evaluate

# dtype: (relative, absolute). Two correct kernels differ by rounding, summed over many layers.
TOLERANCES = {
    "float64": (1e-7, 1e-10),
    "float32": (1e-4, 1e-6),
    "float16": (1e-2, 1e-4),
    "bfloat16": (5e-2, 1e-3),
}
_FEW = 0.01
_ENOUGH_FOR_A_MEDIAN = 1 << 16


@dataclass(frozen=True)
class Difference:
    """`problem` is None if the outputs match. `error` is the largest absolute difference."""

    error: float
    problem: str | None = None
    # False where they match only because what is allowed is large beside the values themselves.
    conclusive: bool = True
    # Whether elements that differ were let off, as a near tie may go either way.
    has_ties: bool = False


def compare(
    expected: Array,
    actual: Array,
    max_error: float | None = None,
    other: str = "the source's",
    computed_in: DType | None = None,
    leeway: Array | None = None,
) -> Difference:
    """Floats get the tolerance of `computed_in`, where that is coarser than their own dtype.

    An element may also differ by its `leeway`. Where that is infinite, it is not judged.
    """
    if spec_of(expected) != spec_of(actual):
        return Difference(math.inf, f"is {spec_of(actual)}, and {other} is {spec_of(expected)}")
    if not expected.size:
        return Difference(0.0)
    element = dtype(expected)
    if element.kind in ("string", "opaque"):
        is_same = actual.tolist() == expected.tolist()
        return Difference(0.0) if is_same else Difference(math.inf, f"differs from {other}")
    errors = distance(expected, actual)
    if element.eps is None and max_error is None:
        wrong = expected != actual  # Compared as stored: float64 would merge large integers.
    else:
        allowed = tolerance(expected, computed_in) if max_error is None else max_error
        wrong = (errors > allowed) | (errors == math.inf)
    # A plain match is weak where the error is half of the values' size, and one within the noise
    # where it is a hundredth.
    has_ties, share = False, 0.5
    if leeway is not None and wrong.any():
        let_off = wrong & (leeway == math.inf)
        wrong = wrong & ~let_off & ((errors > leeway) | (leeway == 0))
        errors, has_ties = np.where(let_off, 0, errors), bool(let_off.any())
        share = -1 if let_off.mean() > _FEW else _FEW
    if not wrong.any():
        error = float(errors.max())
        is_clear = share > 0 and (max_error is not None or error <= share * largest(expected))
        return Difference(error, None, is_clear, has_ties)
    worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1.0)), expected.shape)
    return Difference(
        float(errors[worst]),
        f"differs from {other} in {int(wrong.sum()):,} of {expected.size:,} values; "
        f"at {list(map(int, worst))} it is {actual[worst]!s}, not {expected[worst]!s}, "
        "which is the worst difference",
    )


def distance(a: Array, b: Array) -> Array:
    """For each element. NaN and infinity equal themselves, and are infinitely far from all else."""
    with np.errstate(all="ignore"):
        errors = np.abs(np.subtract(_numbers(a), _numbers(b)))
        if np.isnan(errors.max(initial=0)):
            is_same = (a == b) | ((a != a) & (b != b))
            errors = np.where(is_same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    return np.asarray(errors)


def _numbers(x: Array) -> Array:
    """In a dtype that NumPy computes in. Large outputs are float32, and need no copy."""
    return x if x.dtype.name in ("float32", "float64") or x.dtype.kind == "c" else x.astype(float)


def largest(x: Array) -> float:
    """Of the finite values' sizes."""
    sizes = np.abs(_numbers(x))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def in_coarser_dtype(a: Array, b: Array) -> tuple[Array, Array]:
    """Floats are compared in the less precise of two types, and an integer in the float's."""
    floats = [x.dtype for x in (a, b) if dtype(x).eps]
    common = max(floats, key=lambda own: dtype(own).eps or 0, default=None)
    if common is None or "complex" in (dtype(a).kind, dtype(b).kind):
        common = np.result_type(a, b)
    with np.errstate(all="ignore"):
        return a.astype(common), b.astype(common)


def at_one_width(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Where 64 bits became 32: floats are then compared in 32 bits, and integers in 64."""
    if expected.dtype == actual.dtype == np.float64:  # It may come from inputs that were rounded.
        with np.errstate(over="ignore"):
            return expected.astype(np.float32), actual.astype(np.float32)
    if (expected.dtype.kind, expected.itemsize) != (actual.dtype.kind, 8) or actual.itemsize != 4:
        return expected, actual
    if expected.dtype.kind == "f":
        return in_coarser_dtype(expected, actual)
    return expected, actual.astype(expected.dtype)


def tolerance(expected: Array, computed_in: DType | None = None) -> Array:
    """Relative to each value and to a typical one, since a value near 0 is often a difference."""
    own = dtype(expected)
    element = max(own, computed_in or own, key=lambda each: each.eps or 0)
    relative, absolute = TOLERANCES.get((element.element or element).name, (element.eps or 0, 0))
    size = np.abs(_numbers(expected))
    some = size.ravel()
    if some.size > _ENOUGH_FOR_A_MEDIAN:
        some = some[np.random.default_rng(0).integers(some.size, size=_ENOUGH_FOR_A_MEDIAN)]
    # Mask values such as -1e9, and infinities, say nothing of the scale of the rest.
    ordinary = some[(some > 0) & (some < min(float(element.max or 0) / 2, 1e8))]
    typical = float(np.median(ordinary)) if ordinary.size else 0.0
    return np.asarray(size * relative + (relative * 3 * typical + absolute))


def shape_surprise(
    signature: Signature, sizes: Mapping[str, int], outputs: Sequence[Array]
) -> str | None:
    """How the outputs differ from what the signature says of them at these sizes, if they do."""
    for (name, spec), output in zip(signature.outputs.items(), outputs, strict=True):
        stated = [
            evaluate(dim, sizes)
            if isinstance(dim, int) or (isinstance(dim, Expr) and dim.symbols <= sizes.keys())
            else real
            for dim, real in zip(spec.shape or (), output.shape, strict=False)
        ]
        if spec.rank is not None and (spec.rank != output.ndim or tuple(stated) != output.shape):
            return f"output `{name}` is {spec_of(output)}, but is declared as {spec}"
    return None
