"""Compare a narrow model with its float32 source, by a fidelity budget in place of a tolerance."""

from __future__ import annotations

import math
from dataclasses import replace

from dltypes.casting.budget import Budget
from dltypes.casting.fidelity import Fidelity, of_output
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.protocols import Array, Feeds
from dltypes.tensors import dtype
from dltypes.verify.compare import Difference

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
        found = of_output(name, expected, actual, feeds)
        # The shares of changed integers and of spared rows are those of all the samples.
        slack = 1 if is_real and not self.budget.spared else _SLACK
        if self.budget.lenient.spent(replace(found, changed=0)) > slack:
            return Difference(found.max_error, f"{found.shortfall}; the budget is {self.budget}")
        if is_real:
            self.fidelity += found
        return Difference(found.max_error)
