"""What comparing outputs found. The figures of several batches add up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dltypes.core.precision import Precision, cosine_text, percent_text
from dltypes.verify.fidelity.channels import Axis, ChannelErrors
from dltypes.verify.fidelity.histogram import Histogram


@dataclass(frozen=True)
class OutputFidelity:
    max_error: float = 0.0
    # What is wrong with it beyond rounding.
    fault: str | None = None
    # Each row's 1 - cosine, or as much for a row whose length is off instead.
    losses: Histogram = field(default_factory=Histogram)
    worst_cosine: float = 1.0
    total_cosine: float = 0.0
    channels: Mapping[Axis, ChannelErrors] = field(default_factory=dict)
    # For each row of logits, by how much the source prefers its own class to the one now chosen.
    margins: Histogram = field(default_factory=Histogram)
    total_divergence: float = 0.0
    # Of the values that are not floats. Those that changed at a near tie count as `tied` alone.
    discrete: int = 0
    changed: int = 0
    tied: int = 0
    # The input that marks rows of it as padding, if some were left out.
    padded_by: str | None = None

    def __add__(self, other: OutputFidelity) -> OutputFidelity:
        return OutputFidelity(
            max(self.max_error, other.max_error),
            self.fault or other.fault,
            self.losses + other.losses,
            min(self.worst_cosine, other.worst_cosine),
            self.total_cosine + other.total_cosine,
            _merged(self.channels, other.channels),
            self.margins + other.margins,
            self.total_divergence + other.total_divergence,
            self.discrete + other.discrete,
            self.changed + other.changed,
            self.tied + other.tied,
            self.padded_by or other.padded_by,
        )

    @property
    def channel_error(self) -> float:
        return max((errors.worst[0] for errors in self.channels.values()), default=0.0)

    @property
    def kl_divergence(self) -> float:
        return self.total_divergence / max(self.margins.count, 1)

    @property
    def top1_agreement(self) -> float:
        return 1 - self.margins.positive / max(self.margins.count, 1)

    def __str__(self) -> str:
        if self.fault:
            return self.fault
        parts = []
        if self.losses.count:
            parts.append(f"a worst cosine of {cosine_text(self.worst_cosine)}")
        if (loss := self.losses.largest) > 1.01 * (1 - self.worst_cosine) + 1e-12:
            parts.append(f"a row whose length is off by {percent_text(math.sqrt(2 * loss))}")
        if self.channel_error:
            axis = max(self.channels, key=lambda axis: self.channels[axis].worst[0])
            error, index = self.channels[axis].worst
            place = "its values" if axis is None else f"channel {index} of axis {axis}"
            parts.append(f"an error of {percent_text(error)} of the spread of {place}")
        if self.margins.count:
            parts.append(f"a KL divergence of {self.kl_divergence:.2g}")
        if self.margins.positive:
            parts.append(
                f"another top-1 in {self.margins.positive:,} of {self.margins.count:,} rows"
            )
        if self.changed:
            parts.append(f"{self.changed:,} of {self.discrete:,} integers changed")
        errors = f"errors up to {self.max_error:.2g}"
        return f"has {', '.join(parts)} and {errors}" if parts else f"has {errors}"


@dataclass(frozen=True)
class Fidelity:
    """The outputs stay apart, so that a large one does not dilute a small one."""

    outputs: Mapping[str, OutputFidelity] = field(default_factory=dict)

    @staticmethod
    def faulty(output: str, fault: str) -> Fidelity:
        return Fidelity({output: OutputFidelity(math.inf, fault)})

    def __add__(self, other: Fidelity) -> Fidelity:
        return Fidelity(_merged(self.outputs, other.outputs))

    @property
    def is_faulty(self) -> bool:
        return any(each.fault for each in self.outputs.values())

    @property
    def loss(self) -> float:
        """Of the worst row."""
        losses = (each.losses.largest for each in self.outputs.values())
        return math.inf if self.is_faulty else max(losses, default=0.0)

    @property
    def worst_cosine(self) -> float:
        return min((each.worst_cosine for each in self.outputs.values()), default=1.0)

    @property
    def max_error(self) -> float:
        return max((each.max_error for each in self.outputs.values()), default=0.0)

    def stated_in(self, precision: Precision) -> Precision:
        if self.is_faulty:
            return replace(precision, max_error=self.max_error)
        found = list(self.outputs.values())
        rows, logits = sum(f.losses.count for f in found), [f for f in found if f.margins.count]
        changes = [f.changed + f.tied for f in found if f.discrete]
        return replace(
            precision,
            max_error=self.max_error,
            worst_cosine=self.worst_cosine if rows else None,
            mean_cosine=min(sum(f.total_cosine for f in found) / rows, 1) if rows else None,
            channel_error=max((f.channel_error for f in found if f.channels), default=None),
            top1_agreement=min((f.top1_agreement for f in logits), default=None),
            kl_divergence=max((f.kl_divergence for f in logits), default=None),
            changed_integers=sum(changes) if changes else None,
            padding=tuple(sorted({f.padded_by for f in found if f.padded_by})),
        )


def total(parts: Iterable[Fidelity]) -> Fidelity:
    return sum(parts, Fidelity())


K = TypeVar("K")
V = TypeVar("V", ChannelErrors, OutputFidelity)


def _merged(a: Mapping[K, V], b: Mapping[K, V]) -> dict[K, V]:
    return {**a, **{key: a[key] + each if key in a else each for key, each in b.items()}}
