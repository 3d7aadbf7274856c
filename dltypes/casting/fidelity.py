"""How near a narrow model's outputs are to its source's, by their worst row."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.precision import Precision, cosine_text
from dltypes.protocols import Array, Feeds

_STEPS_PER_DECADE = 20
# A row this much shorter than the usual one has no direction worth the name.
_NEGLIGIBLE = 0.01
# From here on, one value is as good as another of its sign.
_HUGE = 1e30
# A mask in an output is at least this low, and this many times larger than all other values.
_MASK, _MASK_GAP = -1e4, 100
# Threads may add up in another order from run to run.
_NOISE = 1e-9


@dataclass(frozen=True)
class Fidelity:
    """`loss` is 1 - cosine of the worst row, or as much for a row whose length is off instead."""

    loss: float = 0.0
    worst_cosine: float = 1.0
    total_loss: float = 0.0
    rows: int = 0
    max_error: float = 0.0
    # Of the values that are not floats.
    changed: int = 0
    discrete: int = 0
    changed_in: str | None = None
    # The output that does worst, and what is wrong with it beyond rounding.
    output: str | None = None
    fault: str | None = None
    # How many rows have a loss of up to each power of a step.
    steps: Counter[int] = field(default_factory=Counter)

    @staticmethod
    def faulty(output: str, fault: str) -> Fidelity:
        return Fidelity(math.inf, max_error=math.inf, output=output, fault=fault)

    def loss_without(self, share: float) -> float:
        """Of the worst row that is left without that share of the worst ones."""
        left = int(share * self.rows)
        for step in sorted(self.steps, reverse=True):
            if (left := left - self.steps[step]) < 0:
                return min(self.loss, 10 ** (step / _STEPS_PER_DECADE))
        return 0.0

    def rows_beyond(self, loss: float) -> int:
        edge = _STEPS_PER_DECADE * math.log10(loss) + 1e-6
        return sum(count for step, count in self.steps.items() if step > edge)

    def stated_in(self, precision: Precision) -> Precision:
        if self.fault or not self.rows:
            return replace(precision, max_error=self.max_error)
        mean = 1 - self.total_loss / self.rows
        return replace(
            precision, worst_cosine=self.worst_cosine, mean_cosine=mean, max_error=self.max_error
        )

    def __add__(self, other: Fidelity) -> Fidelity:
        worse = max(self, other, key=lambda each: (bool(each.fault), each.loss, each.changed))
        return replace(
            worse,
            worst_cosine=min(self.worst_cosine, other.worst_cosine),
            total_loss=self.total_loss + other.total_loss,
            rows=self.rows + other.rows,
            steps=self.steps + other.steps,
            max_error=max(self.max_error, other.max_error),
            changed=self.changed + other.changed,
            discrete=self.discrete + other.discrete,
            changed_in=self.changed_in or other.changed_in,
        )

    def __str__(self) -> str:
        return f"output `{self.output}` {self.shortfall}"

    @property
    def shortfall(self) -> str:
        if self.fault:
            return self.fault
        parts = [f"a worst cosine of {cosine_text(self.worst_cosine)}"] * bool(self.rows)
        if self.loss > 1.01 * (1 - self.worst_cosine) + 1e-12:
            parts.append(f"a row whose length is off by {100 * math.sqrt(2 * self.loss):.2g}%")
        if self.changed:
            place = f" in `{self.changed_in}`" * (self.changed_in != self.output)
            parts.append(f"{self.changed:,} of {self.discrete:,} integers changed{place}")
        return f"has {', '.join(parts)} and errors up to {self.max_error:.2g}"


def total(parts: Iterable[Fidelity]) -> Fidelity:
    return sum(parts, Fidelity())


def random_among(run: Callable[[], Feeds]) -> list[str]:
    """The outputs that differ from run to run. Seeded with 0, Dropout repeats its first draw."""
    first, others = run(), (run(), run())
    drifts = {
        name: total(of_output(name, array, other[name], {}) for other in others)
        for name, array in first.items()
    }
    return [name for name, each in drifts.items() if each.loss > _NOISE or each.changed]


def of_outputs(
    expected: Feeds, actual: Feeds, feeds: Feeds, random: Collection[str] = ()
) -> Fidelity:
    return total(
        _of_random(name, array, actual[name])
        if name in random
        else of_output(name, array, actual[name], feeds)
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


def of_output(name: str, expected: Array, actual: Array, feeds: Feeds) -> Fidelity:
    if expected.shape != actual.shape:
        return Fidelity.faulty(
            name, f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        )
    if not expected.size:
        return Fidelity()
    kind = from_array_dtype(expected.dtype).kind
    if kind == "floating":
        want, have = expected.astype(np.float64), actual.astype(np.float64)
        return _of_floats(name, want, have, _tokens(expected.shape, feeds))
    changed = int((expected != actual).sum())
    error = np.abs(expected.astype(float) - actual).max() if kind == "integer" else bool(changed)
    place = name if changed else None
    return Fidelity(
        max_error=float(error),
        changed=changed,
        discrete=expected.size,
        changed_in=place,
        output=name,
    )


def _tokens(shape: tuple[int, ...], feeds: Feeds) -> Array | None:
    """Which rows are not padding, where an input masks the output's first two axes as padding does.

    Nobody reads the other rows, and no training made them stable.
    """
    for name, mask in feeds.items():
        is_named = "mask" in name.lower() and "pad" not in name.lower()
        if is_named and len(shape) > 2 and mask.shape == shape[:2] and np.isin(mask, (0, 1)).all():
            kept = mask.astype(bool)
            if kept.any(1).all() and (np.diff(kept, axis=1).sum(1) <= 1).all():
                return kept
    return None


def _of_floats(name: str, want: Array, have: Array, tokens: Array | None) -> Fidelity:
    ordinary = np.abs(want) < _HUGE
    if not ordinary.all():
        same = (want == have) | (np.isnan(want) & np.isnan(have))
        as_huge = (np.abs(have) >= _HUGE) & (np.sign(want) == np.sign(have))
        if not (ordinary | same | as_huge).all():
            return Fidelity.faulty(name, "differs where its source is huge, infinite or NaN")
        want, have = np.where(ordinary, want, 0), np.where(ordinary, have, 0)
    if not np.isfinite(have).all():
        return _not_finite(name, have)
    if tokens is not None:
        want, have = want[tokens], have[tokens]
    error = float(np.abs(want - have).max())
    want, have = _without_masks(want, have)
    # A row is the last axis that has more than one value.
    width = next((size for size in reversed(want.shape) if size > 1), 1)
    want, have = want.reshape(-1, width), have.reshape(-1, width)
    a, b, dot = (np.einsum("ij,ij->i", x, y) for x, y in ((want, want), (have, have), (want, have)))
    floor = _NEGLIGIBLE**2 * float(np.median(a[a > 0])) if a.any() else 1e-12
    with np.errstate(all="ignore"):
        lengths = np.sqrt(a) * np.sqrt(b)
        near_zero = np.maximum(1 - (a + b - 2 * dot) / (2 * floor), 0)
        cosine = np.where(a < floor, near_zero, np.where(b > 0, dot / lengths, 0)).clip(-1, 1)
        stretch = np.where(a < floor, 0, 1 - 2 * lengths / (a + b))
    losses = np.maximum(1 - cosine, stretch)
    steps = np.ceil(_STEPS_PER_DECADE * np.log10(losses[losses > 0])).astype(int)
    found, counts = np.unique(steps, return_counts=True)
    return Fidelity(
        float(losses.max()),
        float(cosine.min()),
        float((1 - cosine).sum()),
        len(a),
        error,
        output=name,
        steps=Counter(dict(zip(found.tolist(), counts.tolist(), strict=True))),
    )


def _without_masks(want: Array, have: Array) -> tuple[Array, Array]:
    """A logit of -1e9 would give its row a cosine of 1, whatever became of the other logits."""
    if (low := want.min()) > _MASK:
        return want, have
    masked = want < low / 2
    if not 0 < _MASK_GAP * np.abs(want[~masked]).max(initial=0) < -low:
        return want, have
    masked &= np.abs(have - want) < -low / _MASK_GAP
    return np.where(masked, 0, want), np.where(masked, 0, have)
