"""How much fidelity a narrow model may lose."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from dltypes.core.finding import Finding
from dltypes.core.precision import SPARED, Limits
from dltypes.verify.fidelity import Fidelity, OutputFidelity
from dltypes.verify.fidelity.baseline import Baseline

# dtype: the least cosine of a row, unless the caller says otherwise
MIN_COSINES = {
    "float32": 0.999999,
    "float16": 0.9999,
    "bfloat16": 0.999,
    "int8": 0.99,
    "int4": 0.95,
}
# Some models are unstable on a few rows, which any rounding turns. The default budget of a 16-bit
# float holds those rows to this.
OUTLIER_COSINE = 0.99
# A search spends only this much of a budget, since other samples will have a worse worst row. The
# later ones are for when they did.
AIMS = (0.6, 0.45, 0.3)
# With less of its weights narrow, a model is not what was asked for, however faithful it is.
LEAST_SHARE = 0.25


@dataclass(frozen=True)
class Budget:
    """The cosine sets the limits for channels, logits and integers too."""

    min_cosine: float | None
    max_error: float | None = None
    outlier_cosine: float | None = None
    # Logits are judged as distributions alone, and a KV cache through the logits that read it.
    by_logits: bool = False
    # How each output is judged, once the source has run on the samples.
    baseline: Baseline | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def usual(dtype: str) -> Budget:
        outliers = OUTLIER_COSINE if dtype.endswith("16") else None
        return Budget(MIN_COSINES[dtype], None, outliers, dtype == "int4")

    @property
    def strict(self) -> Budget:
        return replace(self, outlier_cosine=None)

    @cached_property
    def limits(self) -> Limits:
        if self.min_cosine is None:
            return Limits(max_error=self.max_error)
        loss = round(1 - float(self.min_cosine), 12)
        return Limits(
            float(self.min_cosine),
            self.outlier_cosine,
            max_channel_error=round(2 * math.sqrt(loss), 12),
            max_kl_divergence=round(5 * loss, 12),
            near_tie=round(5 * math.sqrt(loss), 12),
            max_changed=loss,
            max_error=self.max_error,
        )

    def spent(self, fidelity: Fidelity) -> float:
        """Up to 1 is within it. It grows with the error's square, so that causes add up."""
        return max(map(self._spent_on, fidelity.outputs.values()), default=0.0)

    def spent_on_average(self, fidelity: Fidelity) -> float:
        """By means alone, which add up over a model's layers more evenly than its worst row."""
        limits, shares = self.limits, [0.0]
        for found in fidelity.outputs.values():
            if found.fault or self.min_cosine is None:
                shares.append(self.spent_on_extremes(found))
                continue
            loss = 1 - found.total_cosine / found.losses.count if found.losses.count else 0
            shares += [
                _share(loss, 1 - self.min_cosine),
                _share(found.kl_divergence, limits.max_kl_divergence),
                self._shares(found)["integers"],
            ]
        return max(shares)

    def spent_on_extremes(self, found: OutputFidelity) -> float:
        """By the limits that each row and each value must meet, whatever the other samples do."""
        if found.fault:
            return math.inf
        least = self.outlier_cosine or self.min_cosine
        by_rows = 0.0 if least is None else _share(found.losses.largest, 1 - least)
        return max(by_rows, _squared_share(found.max_error, self.max_error))

    def _spent_on(self, found: OutputFidelity) -> float:
        return max(self.spent_on_extremes(found), *self._shares(found).values())

    def _shares(self, found: OutputFidelity) -> dict[str, float]:
        limits, losses, margins = self.limits, found.losses, found.margins
        outliers = round(SPARED * losses.count) if self.outlier_cosine else 0
        flips = int((limits.max_changed or 0) * margins.count)
        least = self.min_cosine
        return {
            "rows": 0.0 if least is None else _share(losses.largest_without(outliers), 1 - least),
            "channels": _squared_share(found.channel_error, limits.max_channel_error),
            "logits": max(
                _share(found.kl_divergence, limits.max_kl_divergence),
                _squared_share(margins.largest_without(flips), limits.near_tie),
            ),
            "integers": _share(found.changed / max(found.discrete, 1), limits.max_changed),
        }

    def worst_output(self, fidelity: Fidelity) -> str:
        return max(fidelity.outputs, key=lambda name: self._spent_on(fidelity.outputs[name]))

    def shortfall(self, fidelity: Fidelity) -> str:
        name = self.worst_output(fidelity)
        return f"output `{name}` {fidelity.outputs[name]}"

    def missed(self, fidelity: Fidelity) -> str:
        """The worst output's figures, and the limits that it is beyond."""
        found = fidelity.outputs[self.worst_output(fidelity)]
        beyond = {kind for kind, share in self._shares(found).items() if share > 1}
        kinds = {"rows", *beyond} if found.losses.count or not beyond else beyond
        return f"{self.shortfall(fidelity)}; the budget is {self.limits.text(kinds)}"

    def findings(self, fidelity: Fidelity, what: str) -> list[Finding]:
        """`what` says how the model was narrowed."""
        if self.spent(fidelity) <= 1:
            return self.changes(fidelity)
        found = fidelity.outputs[name := self.worst_output(fidelity)]
        if found.fault:
            hint = "leave the nodes that cause it in float32 with --keep, or choose a wider dtype"
        elif self._shares(found)["integers"] > 1:
            hint = "return the scores and choose outside the model, or pass --max-error alone"
        elif _squared_share(found.max_error, self.max_error) > 1:
            hint = "raise --max-error, or choose a wider dtype"
        else:
            hint = "choose a wider dtype, or allow more with --min-cosine or --max-error"
        return [Finding("budget-missed", f"with {what}, {self.missed(fidelity)}", hint, name)]

    def changes(self, fidelity: Fidelity) -> list[Finding]:
        """The integers that changed within the budget, and not at a near tie."""
        return [
            Finding(
                "precision-loss",
                f"{found.changed:,} of {found.discrete:,} integers changed in output `{name}`",
                "to allow fewer, raise --min-cosine",
                name,
            )
            for name, found in fidelity.outputs.items()
            if found.changed
        ]


def _share(used: float, allowed: float | None) -> float:
    if allowed is None or not used:
        return 0.0
    return used / allowed if allowed else math.inf


def _squared_share(used: float, allowed: float | None) -> float:
    return min(_share(used, allowed), 1e100) ** 2
