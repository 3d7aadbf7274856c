"""How much fidelity a narrow model may lose."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dltypes.casting.fidelity import Fidelity
from dltypes.core.finding import Finding

# dtype: the worst cosine that is accepted unless the caller says otherwise
MIN_COSINES = {"float32": 0.999999, "float16": 0.9999, "bfloat16": 0.999, "int8": 0.99}
# Some models are unstable on a few rows, which any rounding turns. Unless the caller sets a budget,
# this share of the rows may miss the usual one of a 16-bit float, as far as this loss.
SPARED, _SPARED_LOSS = 0.005, 0.1
# Others lose a little at every node. They may miss it as far as this, if the rest is too dear.
FAIR_COSINE = 0.99
# A search spends only this much of a budget, since other samples will have a worse worst row. The
# later ones are for when they did.
AIMS = (0.6, 0.45, 0.3)
# With less of its weights narrow, a model is not what was asked for, however faithful it is.
LEAST_SHARE = 0.25
# Labels flip where scores nearly tie, however good the scores are.
MAX_CHANGED = 0.01


@dataclass(frozen=True)
class Budget:
    min_cosine: float | None
    max_error: float | None = None
    spared: float = 0.0

    @staticmethod
    def usual(dtype: str) -> Budget:
        return Budget(MIN_COSINES[dtype], None, SPARED if dtype.endswith("16") else 0.0)

    @property
    def strict(self) -> Budget:
        return replace(self, spared=0.0)

    @property
    def lenient(self) -> Budget:
        """What a result must meet. The usual budget of a 16-bit float is only an aim."""
        return replace(self, min_cosine=FAIR_COSINE) if self.spared else self

    def spent(self, fidelity: Fidelity) -> float:
        """Up to 1 is within it. It grows with the error's square, so that causes add up."""
        if fidelity.fault:
            return math.inf
        shares = [0.0]
        if self.min_cosine is not None:
            loss = fidelity.loss_without(self.spared) if self.spared else fidelity.loss
            shares.append(_share(loss, 1 - self.min_cosine))
            shares.append(fidelity.loss / _SPARED_LOSS * bool(self.spared))
            shares.append(_share(fidelity.changed, MAX_CHANGED * fidelity.discrete))
        if self.max_error is not None:
            shares.append(min(_share(fidelity.max_error, self.max_error), 1e100) ** 2)
        return max(shares)

    def findings(self, fidelity: Fidelity, what: str) -> list[Finding]:
        """`what` says how the model was narrowed."""
        if self.lenient.spent(fidelity) > 1:
            message = f"with {what}, {fidelity}; the budget is {self.lenient}"
            hint = "lower --min-cosine, raise --max-error, or choose a wider dtype"
            if fidelity.fault:
                hint = (
                    "leave the nodes that cause it in float32 with --keep, or choose a wider dtype"
                )
            elif self.min_cosine and fidelity.changed > MAX_CHANGED * fidelity.discrete:
                message += f", with at most {MAX_CHANGED:.0%} of the integers changed"
                hint = "return the scores and choose outside the model, or pass --max-error alone"
            return [Finding("budget-missed", message, hint, fidelity.output)]
        if self.spared and self.min_cosine and fidelity.loss > 1 - self.min_cosine:
            rows = f"{fidelity.rows_beyond(1 - self.min_cosine):,} of {fidelity.rows:,} rows"
            message = f"{rows} miss a cosine of {self.min_cosine}: {fidelity}"
            hint = "to hold every row to a cosine, state it with --min-cosine"
            return [Finding("precision-loss", message, hint, fidelity.output)]
        if fidelity.changed:
            message = (
                f"{fidelity.changed:,} of {fidelity.discrete:,} integers in the outputs changed"
            )
            return [
                Finding("precision-loss", message, "make sure that near ties may go either way")
            ]
        return []

    def __str__(self) -> str:
        limits = {"a cosine": self.min_cosine, "an error": self.max_error}
        return " and ".join(f"{what} of {n}" for what, n in limits.items() if n is not None)


def _share(used: float, allowed: float) -> float:
    return used / allowed if allowed else math.inf if used else 0.0
