"""Compare a narrow model with its float32 source, by a fidelity budget in place of a tolerance."""

from __future__ import annotations

import math

import numpy as np

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.exchange.specs import dtype
from dltypes.protocols import Array, Feeds
from dltypes.verify.budget import Budget
from dltypes.verify.compare import Difference
from dltypes.verify.fidelity import Fidelity, OutputFidelity, of_output
from dltypes.verify.fidelity.baseline import Profile

# Other sizes are tried on made-up values, which show a wrong op, and not a fair error.
_SLACK = 25


class Budgeted:
    """`fidelity` gathers that of the real samples."""

    def __init__(self, budget: Budget, signature: Signature) -> None:
        self.budget = budget
        self.fidelity = Fidelity()
        self._outputs = signature.outputs

    def findings(self) -> list[Finding]:
        return self.budget.findings(self.fidelity, "the target's own kernels")

    def compare(
        self, name: str, expected: Array, actual: Array, feeds: Feeds, is_real: bool
    ) -> Difference:
        stated = self._outputs[name].dtype
        # JAX narrows 64 bits, and the conversion says so.
        if stated and stated.bits != 64 and dtype(actual) is not stated:
            return Difference(math.inf, f"is {dtype(actual)}, not {stated}")
        profile = (self.budget.baseline or {}).get(name, Profile())
        if not is_real:
            # The spreads of channels and the ties are those of the samples alone.
            profile = Profile(profile.padding, typical=profile.typical)
        elif dtype(expected).has_nan and np.isnan(expected).any():
            return Difference(math.inf, "has NaN in the source, so no error can be measured")
        fidelity = of_output(name, expected, actual, feeds, profile)
        found = fidelity.outputs.get(name, OutputFidelity())
        # The other limits are on all the samples together, and `findings` applies them.
        if self.budget.spent_on_extremes(found) > (1 if is_real else _SLACK):
            limits = self.budget.limits.text(["rows"])
            return Difference(found.max_error, f"{found}; the budget is {limits}")
        if is_real:
            self.fidelity += fidelity
        return Difference(found.max_error)
