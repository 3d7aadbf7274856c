"""What running a model in a narrow dtype showed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

# The share of an output's rows that need only meet a budget's `outlier_cosine`.
SPARED = 0.01
QUANTIZED = ("int8", "int4")
# Two timings of one model may differ by this factor.
_TIMING_NOISE = 1.02


def cosine_text(cosine: float) -> str:
    """With two digits after the nines, rounded down."""
    digits = min(max(2 - math.ceil(math.log10(max(1 - cosine, 1e-9))), 2), 9)
    return f"{math.floor(cosine * 10**digits) / 10**digits:.{digits}f}"


def percent_text(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


@dataclass(frozen=True)
class Limits:
    """A fidelity budget, in full. None is no limit.

    `max_changed` is the share of an output's integers that may change, and of its rows of logits
    that may choose another class. Neither counts near ties: for logits, margins up to `near_tie`.
    """

    min_cosine: float | None = None
    outlier_cosine: float | None = None
    max_channel_error: float | None = None
    max_kl_divergence: float | None = None
    near_tie: float | None = None
    max_changed: float | None = None
    max_error: float | None = None

    def text(self, kinds: Collection[str]) -> str:
        """Of the limits for these kinds: rows, channels, logits and integers."""
        parts = []
        if self.min_cosine is not None:
            outliers = f" ({self.outlier_cosine} in {SPARED:.0%} of the rows)"
            changed = f"at most {percent_text(self.max_changed or 0)}"
            texts = {
                "rows": f"a cosine of {self.min_cosine}{outliers if self.outlier_cosine else ''}",
                "channels": f"a channel error of {percent_text(self.max_channel_error or 0)}",
                "logits": f"a KL divergence of {self.max_kl_divergence:.2g}, "
                f"{changed} of top-1 changed beyond near ties",
                "integers": f"{changed} of the integers changed beyond near ties",
            }
            parts = [text for kind, text in texts.items() if kind in kinds]
        if self.max_error is not None:
            parts.append(f"an error of {self.max_error}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Layer:
    """A node that computes floats. `peak` and `typical` are sizes of its output's values.

    `error` is its distance from the float32 output, relative to that. `reason` says why the node
    is wider than was asked.
    """

    name: str
    op: str
    dtype: str
    peak: float | None = None
    typical: float | None = None
    error: float | None = None
    reason: str | None = None
    is_mask: bool = False


@dataclass(frozen=True)
class Latency:
    """The fastest of several runs of a model and of its source, on this machine's CPU."""

    seconds_before: float
    seconds_after: float
    measured_on: str

    @property
    def ratio(self) -> float:
        return self.seconds_after / self.seconds_before

    @property
    def is_slower(self) -> bool:
        return self.ratio > _TIMING_NOISE

    def __str__(self) -> str:
        before, after = (f"{1e3 * x:,.{3 if x < 1 else 6}g}" for x in astuple(self)[:2])
        return f"{before} -> {after} ms ({self.ratio:.2f}x) for {self.measured_on}, on this CPU"


@dataclass(frozen=True)
class Precision:
    """The figures of fidelity are those of the `judged` samples, which steered no choice; where
    there were none to spare, they are those of all `samples`."""

    dtype: str
    samples: int
    judged: int
    is_generated: bool = False
    worst_cosine: float | None = None
    mean_cosine: float | None = None
    max_error: float | None = None
    # How many times larger the values of `tightest` could be before they overflow.
    headroom: float | None = None
    tightest: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    casts: int | None = None
    clamped: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    # Each is that of the output that does worst.
    channel_error: float | None = None
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    changed_integers: int | None = None
    # The inputs that were shown to mark rows as padding, which were not judged.
    padding: tuple[str, ...] = ()
    budget: Limits | None = None
    latency: Latency | None = None
    # Of a quantized model: its whole file, over the number of its source's weights.
    bits_per_weight: float | None = None

    @property
    def basis(self) -> str:
        count, kind = self.judged or self.samples, "generated " if self.is_generated else ""
        held = "held-out " if 0 < self.judged < self.samples else ""
        return f"{count:,} {held}{kind}sample{'' if count == 1 else 's'}"

    @property
    def budget_text(self) -> str:
        """The limits that apply to this model's outputs."""
        figures = {
            "rows": self.worst_cosine,
            "channels": self.channel_error,
            "logits": self.kl_divergence,
            "integers": self.changed_integers,
        }
        kinds = [kind for kind, figure in figures.items() if figure is not None]
        return self.budget.text(kinds) if self.budget else ""

    @property
    def kept(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.reason)

    @property
    def settings(self) -> dict[str, int]:
        """How many nodes of a quantized model got each setting, the most common first."""
        found = (layer.dtype for layer in self.layers if layer.dtype.startswith(QUANTIZED))
        return dict(Counter(found).most_common()) if self.dtype in QUANTIZED else {}

    def to_dict(self) -> dict[str, Any]:
        fields = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in asdict(self).items()
            if name != "layers"
        }
        kept = [
            {"node": k.name, "op": k.op, "dtype": k.dtype, "reason": k.reason} for k in self.kept
        ]
        lists = {"clamped": list(self.clamped), "padding": list(self.padding), "kept": kept}
        return fields | lists | {"settings": self.settings}
