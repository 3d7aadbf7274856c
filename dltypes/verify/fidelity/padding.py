"""Show, by running a model, that some rows of its outputs are padding.

Nobody reads those rows and no training made them stable, so they are not judged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dltypes.core.dtype_names import from_array_dtype
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds
from dltypes.protocols.precision import Batch

Run = Callable[[Feeds], Feeds]

# A change this small, against a tensor's usual size, is rounding.
_ROUNDING = 1e-5
# The batches on which the model is run for a proof.
_PROOFS = 2


@dataclass(frozen=True)
class Padding:
    """The positions, on the first two axes, at which the input `mask` has the value `hides`."""

    mask: str
    hides: int

    def hidden(self, feeds: Feeds) -> Array | None:
        """None unless it hides one end of each sequence, and the whole of none."""
        mask = feeds.get(self.mask)
        if mask is None or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
            return None
        hidden = np.asarray(mask == self.hides)
        is_padding = not hidden.all(1).any() and (np.diff(hidden, axis=1).sum(1) <= 1).all()
        return hidden if is_padding else None

    def judged(self, shape: tuple[int, ...], feeds: Feeds) -> Array:
        """It broadcasts to the shape."""
        hidden = self.hidden(feeds)
        if hidden is None or hidden.shape != shape[:2]:
            return np.array(True)
        return ~hidden.reshape(*hidden.shape, *[1] * (len(shape) - 2))


def find_padding(run: Run, batches: Sequence[Batch]) -> dict[str, Padding]:
    """For each output that has any. An input's name plays no part."""
    found: dict[str, Padding] = {}
    for name, array in batches[0].load().items():
        if array.ndim == 2 and from_array_dtype(array.dtype).kind != "string":
            for padding in (Padding(name, 0), Padding(name, 1)):
                found |= dict.fromkeys(_padded_outputs(run, batches, padding), padding)
    return found


def _padded_outputs(run: Run, batches: Sequence[Batch], padding: Padding) -> set[str]:
    trials: list[tuple[Feeds, Array, Feeds]] = []
    for batch in batches:
        if (hidden := padding.hidden(feeds := batch.load())) is None:
            return set()
        if not hidden.any():
            continue
        if (refilled := _refilled(feeds, padding.mask, hidden)) is None:
            return set()
        if refilled and len(trials) < _PROOFS:
            trials.append((feeds, hidden, refilled))
    try:
        shown = [set(_shown(run, padding, *trial)) for trial in trials]
    except RunError:
        return set()
    return set.intersection(*shown) if shown else set()


def _refilled(feeds: Feeds, mask: str, hidden: Array) -> Feeds | None:
    """The inputs that hold a filler where they are hidden, with real values in its place.

    None if one holds data there, as where a model answers questions about those positions.
    """
    refilled = {}
    for name, array in feeds.items():
        if name == mask or array.shape[:2] != hidden.shape:
            continue
        filler, real = array[hidden], array[~hidden]
        if not (filler == filler[0]).all():
            counts_positions = array.dtype.kind in "iu" and (np.diff(array, axis=1) == 1).all()
            if not counts_positions:
                return None
        elif len(others := real[(real != filler[0]).reshape(len(real), -1).any(1)]):
            refilled[name] = array.copy()
            refilled[name][hidden] = np.resize(others, filler.shape)
    return refilled


def _shown(
    run: Run, padding: Padding, feeds: Feeds, hidden: Array, refilled: Feeds
) -> Iterator[str]:
    def changes(given: Feeds) -> tuple[list[str], bool]:
        """The outputs whose hidden rows follow the filler, and whether anything else does."""
        before = {name: array.copy() for name, array in run(given).items()}
        inside, outside = [], False
        for name, after in run({**given, **refilled}).items():
            if before[name].shape != after.shape:
                outside = True
            elif after.shape[:2] != hidden.shape:
                outside |= _differs(before[name], after)
            else:
                outside |= _differs(before[name][~hidden], after[~hidden])
                if _differs(before[name][hidden], after[hidden]):
                    inside.append(name)
        return inside, outside

    # A hidden row that ignores its own input was filled in from the others: it is the answer.
    outputs, leaks = changes(feeds)
    if outputs and not leaks:
        # Where no position reads another, the mask only selects, and hides nothing.
        unmasked = np.full_like(feeds[padding.mask], 1 - padding.hides)
        if changes({**feeds, padding.mask: unmasked})[1]:
            yield from outputs


def _differs(a: Array, b: Array) -> bool:
    if from_array_dtype(a.dtype).kind != "floating" or not np.isfinite(a).any():
        return not np.array_equal(a, b)
    usual = float(np.median(np.abs(a[np.isfinite(a)])))
    return not np.allclose(a, b, _ROUNDING, _ROUNDING * usual, equal_nan=True)
