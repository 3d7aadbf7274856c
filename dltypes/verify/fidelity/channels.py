"""Each channel's error against its own spread, which no offset and no larger channel hides."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dltypes.protocols import Array

# None stands for a whole output as one channel.
Axis = int | None

# The chance that few samples make any channel's spread look smaller than it is taken to be.
_RISK = 0.01
# A channel is constant if its spread is this small against its level and against other channels.
_FLAT, _QUIET = 1e-4, 1e-2
# A channel is dead if it is this much smaller than the others, and than 1.
_DEAD = 1e-5
_FLOAT32_NOISE = 2 * float(np.finfo(np.float32).eps)
# A score has a unit of its own. One that is saturated, or always about 0 beside larger ones, counts
# as having this spread. The error of each single score counts against this span.
_SCORE_SPREAD, _SCORE_SPAN = 0.1, 0.5
# A runtime's approximations leave their range by this much.
_OVERSHOOT = 1e-5


def axes_of(rank: int) -> list[Axis]:
    """Those that may hold channels. The first of several counts samples."""
    return [None, *range(1 if rank > 1 else 0, rank)]


def _by_channel(values: Array, axis: Axis) -> Array:
    """With three axes, and the channels on the second."""
    if axis is None:
        return values.reshape(1, 1, -1)
    return values.reshape(int(np.prod(values.shape[:axis])), values.shape[axis], -1)


class Moments:
    """Of each channel along one axis, pooled over batches."""

    def __init__(self, first: Array, judged: Array, axis: Axis) -> None:
        values, kept = _by_channel(first, axis), _by_channel(judged, axis)
        self.size, self._axis = values.shape[1], axis
        # Powers are summed about a value near the mean, or an offset would cancel their digits.
        self._shift = values.sum((0, 2), where=kept) / np.maximum(kept.sum((0, 2)), 1)
        self._sums = np.zeros((5, self.size))
        self._low, self._high = np.zeros((2, self.size))

    def add(self, values: Array, judged: Array) -> None:
        values, kept = _by_channel(values, self._axis), _by_channel(judged, self._axis)
        self._low = np.minimum(self._low, values.min((0, 2), initial=0, where=kept))
        self._high = np.maximum(self._high, values.max((0, 2), initial=0, where=kept))
        shifted = np.where(kept, values - self._shift[:, None], 0)
        squares = shifted * shifted
        self._sums[:3] += [each.sum((0, 2)) for each in (kept, shifted, squares)]
        self._sums[3:] += [np.einsum("icj,icj->c", squares, each) for each in (shifted, squares)]

    def spreads(self, lowest_score: float | None, resolution: float, least: float) -> Spreads:
        """A channel between `lowest_score` and 1 is a score.

        No spread counts as less than `resolution` times its channel's level, nor as less than
        `least` unless the channel is far smaller than the others.
        """
        count = self._sums[0]
        m1, m2, m3, m4 = self._sums[1:] / np.maximum(count, 1)
        variance, level = np.maximum(m2 - m1**2, 0), np.abs(self._shift + m1)
        own = np.sqrt(variance * count / np.maximum(count - 1, 1))
        varies = own > _FLOAT32_NOISE * level
        if varies.any():
            pooled = np.array((count[varies] - 1).sum())
            usual = float(np.median(own[varies]) * _upper_bound(pooled, _RISK))
        else:
            usual = float(np.sqrt(np.mean(level**2)))
        with np.errstate(all="ignore"):
            kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2
            # Satterthwaite's degrees of freedom: a few spikes say no more than a few samples do.
            freedom = np.fmin(count - 1, 2 * count / np.fmax(kurtosis - 1, 1e-9))
        bound = own * _upper_bound(freedom, _RISK / self.size)
        scales = np.minimum(bound, np.maximum(own, usual))
        scales = np.where(10 * own > usual, np.maximum(scales, least), scales)
        is_flat = (own <= _FLAT * level) & (own <= _QUIET * usual)
        is_dead = own + level <= max(_DEAD * min(usual, 1), _FLOAT32_NOISE * usual)
        scales = np.where(~varies | is_flat | is_dead, np.maximum(level, usual), scales)
        is_score, width = np.zeros(self.size, bool), 1 - (lowest_score or 0)
        if lowest_score is not None:
            is_score = (self._low >= lowest_score - _OVERSHOOT) & (self._high <= 1 + _OVERSHOOT)
            largest = (own + level).max(initial=0, where=is_score)
            floor = np.minimum(np.maximum(scales, largest), width * _SCORE_SPREAD)
            scales = np.where(is_score, np.maximum(own, floor), scales)
        scales = np.maximum(scales, resolution * level)
        return Spreads(
            np.where(scales > 0, scales, np.inf), np.where(is_score, width * _SCORE_SPAN, np.inf)
        )


def _upper_bound(freedom: Array, risk: float) -> Array:
    """How many times a sample's deviation the true one may be, by Chernoff's bound on χ²."""
    target = 2 * np.log(risk) / np.maximum(freedom, 1)
    # Newton's method for log(x) + 1 - x = target, in log(x) and from below.
    log = target - np.sqrt(-2 * target)
    for _ in range(8):
        log -= (log - np.expm1(log) - target) / -np.expm1(log)
    return np.asarray(np.exp(-log / 2))


@dataclass(frozen=True, eq=False)
class Spreads:
    """What the error of each channel along one axis is measured against."""

    scales: Array
    # What a single value's error counts against. It is infinite where a channel is no score.
    spans: Array

    def errors(self, squares: Array, judged: Array, axis: Axis) -> ChannelErrors:
        """`squares` are the squared errors, and 0 where nothing is judged."""
        squares = _by_channel(squares, axis)
        sums = np.minimum(squares.sum((0, 2)) / self.scales**2, 1e30).astype(np.float32)
        if judged.all():
            counts = np.array(squares.size // len(sums))
        else:
            counts = _by_channel(judged, axis).sum((0, 2))
        if np.isinf(self.spans).all():
            return ChannelErrors(sums, counts, np.array(0.0))
        return ChannelErrors(sums, counts, np.minimum(squares.max((0, 2)), 1e30) / self.spans**2)


@dataclass(frozen=True, eq=False)
class ChannelErrors:
    """Squared errors, relative to each channel's spread: their sum, and the worst of a score."""

    sums: Array
    counts: Array
    peaks: Array

    def __add__(self, other: ChannelErrors) -> ChannelErrors:
        peaks = np.maximum(self.peaks, other.peaks)
        return ChannelErrors(self.sums + other.sums, self.counts + other.counts, peaks)

    @property
    def worst(self) -> tuple[float, int]:
        """The largest error, and its channel."""
        squares = np.maximum(self.sums / np.maximum(self.counts, 1), self.peaks)
        return float(np.sqrt(squares.max())), int(squares.argmax())
