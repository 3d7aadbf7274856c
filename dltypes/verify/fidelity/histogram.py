"""The largest of many values, in memory that does not grow with their number."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from dltypes.protocols import Array

_BINS_PER_DECADE = 20


@dataclass(frozen=True)
class Histogram:
    """Of values that are 0 or more. `bins` counts the positive ones, on a logarithmic scale."""

    count: int = 0
    largest: float = 0.0
    bins: Counter[int] = field(default_factory=Counter)

    @staticmethod
    def of(values: Array) -> Histogram:
        places = np.ceil(_BINS_PER_DECADE * np.log10(values[values > 0])).astype(int)
        found, counts = np.unique(places, return_counts=True)
        bins = Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        return Histogram(values.size, float(values.max(initial=0)), bins)

    def __add__(self, other: Histogram) -> Histogram:
        largest = max(self.largest, other.largest)
        return Histogram(self.count + other.count, largest, self.bins + other.bins)

    @property
    def positive(self) -> int:
        return self.bins.total()

    def largest_without(self, left_out: int) -> float:
        """Once that many of the largest are left out, rounded up to the edge of its bin."""
        for place in sorted(self.bins, reverse=True):
            if (left_out := left_out - self.bins[place]) < 0:
                return min(self.largest, 10 ** (place / _BINS_PER_DECADE))
        return 0.0
