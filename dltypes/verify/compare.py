"""Compare a converted model's outputs with its source's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dltypes.core.dim import Expr, evaluate
from dltypes.core.dtype import DType
from dltypes.core.signature import Signature
from dltypes.protocols import Array
from dltypes.tensors import dtype, spec_of

# dtype: (relative, absolute). Two correct kernels differ by rounding, summed over many layers.
TOLERANCES = {
    "float64": (1e-7, 1e-10),
    "float32": (1e-4, 1e-6),
    "float16": (1e-2, 1e-4),
    "bfloat16": (5e-2, 1e-3),
}


@dataclass(frozen=True)
class Difference:
    """`problem` is None if the outputs match. `error` is the largest absolute difference."""

    error: float
    problem: str | None = None
    # False where they match only because both are too small for the tolerance to tell apart.
    conclusive: bool = True


def compare(
    expected: Array,
    actual: Array,
    max_error: float | None = None,
    other: str = "the source's",
    computed_in: DType | None = None,
) -> Difference:
    """Floats get the tolerance of `computed_in`, where that is coarser than their own dtype."""
    if spec_of(expected) != spec_of(actual):
        return Difference(math.inf, f"is {spec_of(actual)}, and {other} is {spec_of(expected)}")
    if not expected.size:
        return Difference(0.0)
    element = dtype(expected)
    if element.kind in ("string", "opaque"):
        is_same = actual.tolist() == expected.tolist()
        return Difference(0.0) if is_same else Difference(math.inf, f"differs from {other}")
    wide = np.complex128 if element.kind == "complex" else np.float64
    want, have = expected.astype(wide), actual.astype(wide)
    with np.errstate(all="ignore"):
        same = (expected == actual) | (np.isnan(want) & np.isnan(have))
        errors = np.where(same, 0.0, np.nan_to_num(np.abs(want - have), nan=np.inf, posinf=np.inf))
        if element.eps is None and max_error is None:
            wrong = ~same  # Compared as stored: float64 would merge large integers.
        else:
            coarsest = max(element, computed_in or element, key=lambda each: each.eps or 0)
            allowed = _tolerance(want, coarsest) if max_error is None else max_error
            wrong = ~same & ~(np.isfinite(errors) & (errors <= allowed))
    if not wrong.any():
        error, size = float(errors.max()), float(np.abs(want[np.isfinite(want)]).max(initial=0))
        return Difference(error, None, max_error is not None or error <= size / 2)
    worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1.0)), expected.shape)
    return Difference(
        float(errors.max()),
        f"differs from {other} in {int(wrong.sum()):,} of {expected.size:,} values; "
        f"at {list(map(int, worst))} it is {actual[worst]!s}, not {expected[worst]!s}",
    )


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
    if (expected.dtype.kind, expected.itemsize) != (actual.dtype.kind, 8) or actual.itemsize != 4:
        return expected, actual
    if expected.dtype.kind == "f":
        return in_coarser_dtype(expected, actual)
    return expected, actual.astype(expected.dtype)


def _tolerance(expected: Array, element: DType) -> Array:
    """Relative to each value and to a typical one, since a value near 0 is often a difference."""
    relative, absolute = TOLERANCES.get((element.element or element).name, (element.eps or 0, 0))
    size = np.abs(expected)
    # Mask values such as -1e9, and infinities, say nothing of the scale of the rest.
    ordinary = size[size < min(float(element.max or 0) / 2, 1e8)]
    ordinary = ordinary[ordinary > 0]
    typical = float(np.median(ordinary)) if ordinary.size else 0.0
    return np.asarray(relative * (size + 3 * typical) + absolute)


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
