"""Hold narrow nets against the one that they came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dltypes.casting.fidelity import Budget, Fidelity, of_output, of_outputs, total
from dltypes.core.errors import RunError
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch
from dltypes_onnx.precision.net import Net
from dltypes_onnx.precision.running import Outputs, Runner

# Beyond this, the reference is run again, so that memory does not grow with the samples.
_CACHE_BYTES = 32 << 20
# Threads may add up in another order from run to run.
_NOISE = 1e-9


class Bench:
    def __init__(self, reference: Net, budget: Budget, first: Batch, fused: bool = False) -> None:
        self.budget = budget
        self._fused = fused
        self._run = Runner(reference, fused=fused)
        self._cache: dict[int, Outputs] = {}
        self._room = _CACHE_BYTES
        self.random: list[str] = []
        once, again = self._reference(first), self._reference(first)
        drifts = {name: of_output(name, array, again[name], {}) for name, array in once.items()}
        self.random = [name for name, each in drifts.items() if each.loss > _NOISE or each.changed]

    def expected(self, batch: Batch) -> Outputs:
        if (outputs := self._cache.get(id(batch))) is None:
            outputs = self._reference(batch)
            if (size := sum(array.nbytes for array in outputs.values())) <= self._room:
                self._room -= size
                self._cache[id(batch)] = outputs = {n: a.copy() for n, a in outputs.items()}
        return outputs

    def each(self, net: Net, batches: Sequence[Batch]) -> list[Fidelity]:
        run = Runner(net, fused=self._fused)
        return [self._of(run, batch) for batch in batches]

    def fidelity(self, net: Net, batches: Sequence[Batch]) -> Fidelity:
        return total(self.each(net, batches))

    def hardest(
        self, batches: Sequence[Batch], found: Sequence[Fidelity], count: int
    ) -> list[Batch]:
        order = sorted(range(len(batches)), key=lambda index: -self.budget.spent(found[index]))
        return [batches[index] for index in sorted(order[:count])]

    def _of(self, run: Callable[[Feeds], Outputs], batch: Batch) -> Fidelity:
        expected, feeds = self.expected(batch), batch.load()
        try:
            return of_outputs(expected, run(feeds), feeds)
        except RunError as error:
            return Fidelity.faulty(next(iter(expected), ""), f"cannot be computed: {error.message}")

    def _reference(self, batch: Batch) -> Outputs:
        try:
            outputs = self._run(batch.load())
        except RunError as error:
            message = f"the source model fails on {batch.label}: {error.message}"
            raise RunError(message, "pass inputs that the model accepts with --data") from error
        return {name: array for name, array in outputs.items() if name not in self.random}
