"""The cosine of each row of an output, and the values that are no measurements."""

from __future__ import annotations

import numpy as np

from dltypes.protocols import Array

# From here on, one value is as good as another of its sign.
HUGE = 1e30
# A mask in an output is at least this low, and this many times larger than all other values.
_MASK, MASK_GAP = -1e4, 100
_ROUNDING = 1e-6
# A row this much shorter than the usual one has no direction worth the name.
_NEGLIGIBLE = 0.01
# With so few values, a row is often this short by chance.
_FEW_VALUES, _SHORT_BY_CHANCE = 4, 0.25


def ordinary(values: Array) -> Array:
    """Where they are neither huge nor a mask. A logit of -1e9 would hide all others in its row."""
    finite = np.asarray(np.abs(values) < HUGE)
    if (low := values.min(initial=0, where=finite)) > _MASK:
        return finite
    unmasked = np.asarray(finite & (values >= low / 2))
    peak = np.abs(values).max(initial=0, where=unmasked)
    # A mask is one constant, at most with an ordinary value added to it.
    span = values.max(initial=low, where=finite & ~unmasked) - low
    is_mask = 0 < MASK_GAP * peak < -low and span <= 4 * peak - _ROUNDING * low
    return unmasked if is_mask else finite


def as_rows(values: Array) -> Array:
    """A row is the last axis that has more than one value."""
    return values.reshape(-1, next((size for size in reversed(values.shape) if size > 1), 1))


def row_losses(want: Array, have: Array, typical: float) -> tuple[Array, Array]:
    """Each row's cosine, and its loss: 1 - cosine, or as much for a length that is off instead.

    `typical` is the usual size of one value in all the samples, or 0 if that is not known.
    """
    a, b, dot = (np.einsum("ij,ij->i", x, y) for x, y in ((want, want), (have, have), (want, have)))
    floor = _NEGLIGIBLE**2 * float(np.median(a[a > 0])) if a.any() else 1e-12
    if (width := want.shape[1]) <= _FEW_VALUES:
        floor = max(floor, width * (_SHORT_BY_CHANCE * typical) ** 2)
    with np.errstate(all="ignore"):
        lengths = np.sqrt(a) * np.sqrt(b)
        near_zero = np.maximum(1 - (a + b - 2 * dot) / (2 * floor), 0)
        cosines = np.where(a < floor, near_zero, np.where(b > 0, dot / lengths, 0)).clip(-1, 1)
        stretch = np.where(a < floor, 0, 1 - 2 * lengths / (a + b))
    return cosines, np.maximum(1 - cosines, stretch)
