"""Compare the outputs of one batch with the source's."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from dltypes.core.dtype_names import from_array_dtype
from dltypes.protocols import Array, Feeds
from dltypes.verify.fidelity.baseline import Baseline, Profile
from dltypes.verify.fidelity.histogram import Histogram
from dltypes.verify.fidelity.measures import Fidelity, OutputFidelity, total
from dltypes.verify.fidelity.rows import HUGE, MASK_GAP, as_rows, ordinary, row_losses
from dltypes.verify.fidelity.ties import near_ties

# Threads may add up in another order from run to run.
_NOISE = 1e-9


def random_among(run: Callable[[], Feeds]) -> list[str]:
    """The outputs that differ from run to run. Seeded with 0, Dropout repeats its first draw."""
    first, others = run(), (run(), run())
    drifts = total(of_outputs(first, other, {}) for other in others).outputs
    return [n for n, d in drifts.items() if d.fault or d.losses.largest > _NOISE or d.changed]


def of_outputs(
    expected: Feeds,
    actual: Feeds,
    feeds: Feeds,
    random: Collection[str] = (),
    baseline: Baseline | None = None,
) -> Fidelity:
    return total(
        _of_random(name, array, actual[name])
        if name in random
        else of_output(name, array, actual[name], feeds, (baseline or {}).get(name))
        for name, array in expected.items()
    )


def _of_random(name: str, expected: Array, actual: Array) -> Fidelity:
    """No draw excuses an overflow."""
    is_float = from_array_dtype(expected.dtype).kind == "floating"
    if is_float and np.isfinite(expected).all() and not np.isfinite(actual).all():
        return _not_finite(name, actual)
    return Fidelity()


def _not_finite(name: str, actual: Array) -> Fidelity:
    return Fidelity.faulty(name, "has NaN" if np.isnan(actual).any() else "has infinite values")


def of_output(
    name: str, expected: Array, actual: Array, feeds: Feeds, profile: Profile | None = None
) -> Fidelity:
    if expected.shape != actual.shape:
        shapes = f"{list(actual.shape)}, not {list(expected.shape)}"
        return Fidelity.faulty(name, f"has the shape {shapes}")
    if not expected.size:
        return Fidelity()
    profile = profile or Profile()
    kept = profile.judged(expected.shape, feeds)
    if from_array_dtype(expected.dtype).kind == "floating":
        want, have = expected.astype(np.float64), actual.astype(np.float64)
        if not (is_finite := np.abs(want) < HUGE).all():
            same = (want == have) | (np.isnan(want) & np.isnan(have))
            as_huge = (np.abs(have) >= HUGE) & (np.sign(want) == np.sign(have))
            if not (is_finite | same | as_huge).all():
                return Fidelity.faulty(name, "differs where its source is huge, infinite or NaN")
        if not np.isfinite(have).all(where=is_finite):
            return _not_finite(name, have[is_finite])
        found = _of_floats(want, have, kept & is_finite, profile)
    else:
        found = _of_discrete(expected, actual, kept, feeds, profile)
    if profile.padding and not kept.all():
        found = replace(found, padded_by=profile.padding.mask)
    return Fidelity({name: found})


def _of_discrete(
    expected: Array, actual: Array, kept: Array, feeds: Feeds, profile: Profile
) -> OutputFidelity:
    differs = kept & (expected != actual)
    if not (changed := int(differs.sum())):
        return OutputFidelity(discrete=int(kept.sum()))
    error = 1.0
    if from_array_dtype(expected.dtype).kind == "integer":
        error = max(float(np.abs(expected.astype(float) - actual)[differs].max()), 1)
    tied = int((differs & near_ties(profile.ties, feeds, expected)).sum()) if profile.ties else 0
    return OutputFidelity(error, discrete=int(kept.sum()), changed=changed - tied, tied=tied)


def _of_floats(want: Array, have: Array, kept: Array, profile: Profile) -> OutputFidelity:
    judged = kept & ordinary(want)
    found = OutputFidelity()
    if profile.classes:
        margins, divergence = profile.classes.compare(want, have, judged)
        found = OutputFidelity(margins=Histogram.of(margins), total_divergence=divergence)
    with np.errstate(all="ignore"):
        errors = np.where(kept, np.abs(want - have), 0)
        max_error, in_rows = float(errors.max()), judged
        if not profile.by_values:
            return replace(found, max_error=max_error)
        if not judged.all():
            # A mask value counts against its row only where it has ceased to be one.
            in_rows = judged | (kept & (MASK_GAP * errors >= np.abs(want)))
            want, have = np.where(in_rows, want, 0), np.where(in_rows, have, 0)
            errors[~judged] = 0
        squares = np.square(errors, out=errors)
        channels = {
            axis: spreads.errors(squares, judged, axis)
            for axis, spreads in profile.spreads.items()
            if axis is None or want.shape[axis : axis + 1] == spreads.scales.shape
        }
    counted = as_rows(in_rows).any(1)
    cosines, losses = (
        x[counted] for x in row_losses(as_rows(want), as_rows(have), profile.typical)
    )
    return replace(
        found,
        max_error=max_error,
        losses=Histogram.of(losses),
        worst_cosine=float(cosines.min(initial=1)),
        total_cosine=float(cosines.sum()),
        channels=channels,
    )
