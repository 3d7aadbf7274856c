"""Which outputs choose among classes, and how far their choices and distributions moved."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dltypes.protocols import Array
from dltypes.verify.fidelity.rows import HUGE

# How far from 1 a row of probabilities may sum, as it does after a rounding to bfloat16.
_SUM_TOLERANCE = 0.01
# Added to each probability, so that one that was rounded to 0 does not give an infinite divergence.
_SMOOTHING = 1e-4
# A regression seldom has so many targets.
_MANY_CLASSES = 100
# A linear layer whose rows spread further is no classifier: its softmax would be all 0 and 1.
_WIDEST_SPREAD, _WIDEST_AMONG_MANY = 5, 10
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Classes:
    """`unit` is the size of a margin that matters: 1 nat, or less where all logits lie close."""

    axis: int
    are_probabilities: bool = False
    unit: float = 1.0
    # False where they may as well be the targets of a regression.
    is_certain: bool = True

    def compare(self, want: Array, have: Array, judged: Array) -> tuple[Array, float]:
        """By how many units the source prefers its own class in each row, and the summed KL."""
        width, kept = want.shape[self.axis], judged.any(self.axis).ravel()
        want, have = (np.moveaxis(x, self.axis, -1).reshape(-1, width) for x in (want, have))
        margins, divergence = [np.zeros(0)], 0.0
        places, step = np.flatnonzero(kept), max(_CHUNK_VALUES // width, 1)
        for start in range(0, len(places), step):
            p, q = (self._log_probabilities(x[places[start : start + step]]) for x in (want, have))
            margins.append(p.max(1) - p[np.arange(len(p)), q.argmax(1)])
            # The last two terms cancel unless the rows sum to more or less than 1.
            divergence += float((np.exp(p) * (p - q - 1) + np.exp(q)).sum())
        return np.concatenate(margins) / self.unit, max(divergence, 0)

    def _log_probabilities(self, rows: Array) -> Array:
        if self.are_probabilities:
            return np.asarray(np.log(rows.clip(0, HUGE) + _SMOOTHING))
        rows = np.nan_to_num(rows).clip(-HUGE, HUGE)
        rows -= rows.max(1, keepdims=True)
        return np.asarray(rows - np.log(np.exp(rows).sum(1, keepdims=True)))


@dataclass(frozen=True)
class Head:
    """The linear layer that makes an output, with its number of features."""

    width: int
    is_convolution: bool

    def axis_in(self, shape: tuple[int, ...]) -> int | None:
        axes = (1, -1) if self.is_convolution else (-1, 1)
        return next((a for a in axes if a < len(shape) and shape[a] == self.width), None)


def squared_spread(values: Array, judged: Array, axis: int) -> tuple[float, int]:
    """The summed squares about the mean of each row along the axis, and how many there are."""
    counts = np.maximum(judged.sum(axis, keepdims=True), 1)
    means = values.sum(axis, keepdims=True, where=judged) / counts
    return float(np.square(np.where(judged, values - means, 0)).sum()), int(judged.sum())


class ClassFinder:
    """Tells logits by their values, their name or their layer. It is shown each batch."""

    def __init__(self, name: str, head: Head | None, shape: tuple[int, ...]) -> None:
        self._is_named = "logit" in name.lower()
        self._axis = head.axis_in(shape) if head and head.width > 1 and shape else None
        if self._axis is None and self._is_named and shape:
            self._axis = 1 if len(shape) == 4 else -1
        # The axes along which all rows so far were probabilities, or their logarithms.
        self._sums_to_1 = [axis for axis in (-1, 1) if axis < len(shape) and shape]
        self._logs_sum_to_1 = list(self._sums_to_1)
        self._squares, self._count, self._widths = 0.0, 0, dict.fromkeys(self._sums_to_1, 0)

    def add(self, values: Array, judged: Array) -> None:
        def still(axes: list[int], shares: Array) -> list[int]:
            errors = {a: np.abs(shares.sum(a) - 1)[judged.any(a)] for a in axes}
            return [axis for axis in axes if (errors[axis] < _SUM_TOLERANCE).all()]

        self._widths = {a: max(width, values.shape[a]) for a, width in self._widths.items()}
        self._sums_to_1 = still(self._sums_to_1, values) if values.min() >= 0 else []
        is_log = bool(self._logs_sum_to_1) and values.max() <= _SUM_TOLERANCE
        self._logs_sum_to_1 = still(self._logs_sum_to_1, np.exp(values)) if is_log else []
        if self._axis is not None:
            squares, count = squared_spread(values, judged, self._axis)
            self._squares, self._count = self._squares + squares, self._count + count

    @property
    def classes(self) -> Classes | None:
        for axes, are_probabilities in ((self._sums_to_1, True), (self._logs_sum_to_1, False)):
            if several := [axis for axis in axes if self._widths[axis] > 1]:
                return Classes(several[0], are_probabilities)
        spread = (self._squares / max(self._count, 1)) ** 0.5
        if self._axis is None or not spread:
            return None
        has_many = self._widths[self._axis] >= _MANY_CLASSES
        if spread > (_WIDEST_AMONG_MANY if has_many else _WIDEST_SPREAD) and not self._is_named:
            return None
        return Classes(self._axis, False, min(spread, 1), self._is_named or has_many)
