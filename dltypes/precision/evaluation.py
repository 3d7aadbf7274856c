"""Evaluate candidate models against the float32 model that they came from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from dltypes.errors import RunError
from dltypes.precision.calibration import Range
from dltypes.precision.runner import Outputs, Runner, running_on
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch
from dltypes.verify.budget import Budget
from dltypes.verify.fidelity import Fidelity, of_outputs, random_among, total

# Beyond this, the reference is run again, so that memory does not grow with the samples.
_CACHE_BYTES = 32 << 20
# What a model with a fault has spent, as a number that can be added and sorted.
BROKEN = 1e6


@dataclass(frozen=True)
class Candidate:
    """`fidelity` is that on the calibration batches, and `share` that of the converted weights."""

    reference: ir.Model
    model: ir.Model
    fidelity: Fidelity
    share: float
    ranges: Mapping[str, Range]
    # node: why it is wider than was asked
    reasons: Mapping[str, str]
    # node: what it computes in, where its output's dtype does not say
    dtypes: Mapping[str, str]
    masked: Collection[str] = ()
    clamped: Sequence[str] = ()
    # What `share` counts, and why it may be 0 though no node has a reason.
    unit: str = "weights"
    obstacle: str = "it has no float weights that are large enough"


class Evaluator:
    def __init__(
        self, reference: ir.Model, budget: Budget, first: Batch, fused: bool = False
    ) -> None:
        self.budget = budget
        self._fused = fused
        self._run = Runner(reference, fused=fused)
        self._cache: dict[int, Outputs] = {}
        self._room = _CACHE_BYTES
        self.random = random_among(lambda: self._reference(first))

    def expected(self, batch: Batch) -> Outputs:
        if (outputs := self._cache.get(id(batch))) is None:
            outputs = self._reference(batch)
            if (size := sum(array.nbytes for array in outputs.values())) <= self._room:
                self._room -= size
                self._cache[id(batch)] = outputs = {n: a.copy() for n, a in outputs.items()}
        return outputs

    def each(self, model: ir.Model, batches: Sequence[Batch]) -> list[Fidelity]:
        run = Runner(model, fused=self._fused)
        return [self._compare(run, batch) for batch in batches]

    def fidelity(self, model: ir.Model, batches: Sequence[Batch]) -> Fidelity:
        return total(self.each(model, batches))

    def cost(self, trial: ir.Model, batch: Batch) -> float:
        """Return the share of the budget that a model spends on one batch, and use the model up."""
        found = self._compare(Runner(trial, fused=self._fused, in_place=True), batch)
        return min(self.budget.strict.spent(total([found])), BROKEN)

    def hardest(self, batches: Sequence[Batch], found: Sequence[Fidelity]) -> Batch:
        spent = [self.budget.strict.spent(each) for each in found]
        return batches[spent.index(max(spent))]

    def _compare(self, run: Callable[[Feeds], Outputs], batch: Batch) -> Fidelity:
        expected, feeds = self.expected(batch), batch.load()
        try:
            return of_outputs(expected, run(feeds), feeds, self.random, self.budget.baseline)
        except RunError as error:
            return Fidelity.faulty(next(iter(expected), ""), f"cannot be computed: {error.message}")

    def _reference(self, batch: Batch) -> Outputs:
        with running_on(batch):
            return self._run(batch.load())
