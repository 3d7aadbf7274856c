"""Find the scales that no quantizer would write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dltypes.casting.decoding import Coded, pieces
from dltypes.casting.decoding.affine import Rows
from dltypes.casting.decoding.fields import whole
from dltypes.core.finding import Finding
from dltypes.formats.quantized.packed import Misfit, Packed
from dltypes.system.progress import progress

_ELEMENTS = 1 << 22
_AGAIN = "download the checkpoint again, or quantize the model again"


def scale_findings(weights: Iterable[Coded]) -> list[Finding]:
    """One for each kind of fault. Only a block with a scale of 0 has its codes read."""
    found: dict[str, list[Finding]] = {}
    for weight in weights:
        progress(f"checking the scales of {weight.name}")
        try:
            faults = dict(_faults(weight))
        except Misfit as misfit:
            faults = {"groups": misfit.finding(_AGAIN)}
        for kind, finding in faults.items():
            found.setdefault(kind, []).append(finding)
    return [
        replace(first, message=f"{first.message} ({len(rest):,} more weights are alike)")
        if rest
        else first
        for first, *rest in found.values()
    ]


def _faults(weight: Coded) -> Iterator[tuple[str, Finding]]:
    def bad(problem: str) -> Finding:
        return Finding("bad-scale", f"`{weight.name}` has {problem}", _AGAIN, weight.name)

    is_erased, least = False, np.inf
    for piece in pieces(weight, _ELEMENTS):
        scales, offsets = piece.scales(), piece.offsets()
        for numbers in (scales, offsets):
            if numbers is not None and not np.isfinite(numbers).all():
                yield "finite", bad(f"a scale or an offset of {numbers[~np.isfinite(numbers)][0]}")
                return
        is_zero = scales == 0
        least = min(least, float(np.abs(scales).min(initial=np.inf, where=~is_zero)))
        is_erased = is_erased or (bool(is_zero.any()) and piece.varies_in(is_zero))
        if isinstance(piece, Rows) and _has_wrapped_zeros(weight, piece):
            message = (
                f"`{weight.name}` stores a zero point with all its bits set. It is read as 0, and "
                "some GPTQ kernels read it as one past the largest code"
            )
            hint = "compare the result with the float model, or take a gptq_v2 checkpoint"
            yield "zeros", Finding("ambiguous-zero-point", message, hint, weight.name)
    # Where other scales are as small as their dtype goes, this one may have underflowed.
    if is_erased and least >= _smallest_normal(weight):
        yield "zero", bad("a scale of 0, which erases values that it stores")


def _has_wrapped_zeros(weight: Coded, piece: Rows) -> bool:
    wraps = isinstance(weight, Packed) and weight.zeros is not None and weight.zeros.wraps
    return wraps and (zeros := piece.zeros()) is not None and not zeros.all()


def _smallest_normal(weight: Coded) -> float:
    """Of its scales, with any global one applied."""
    layout = weight.scheme.scale_dtype.layout
    least = 2.0**layout.min_exponent if layout else 0.0
    if isinstance(weight, Packed) and weight.global_scale:
        with np.errstate(divide="ignore"):
            factors = np.abs(whole(weight.global_scale)) ** (-1 if weight.divides else 1)
        least *= float(factors.max())
    return least
