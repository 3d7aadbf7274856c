"""Find, by measuring, the nodes whose rounding spoils a 16-bit net."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from dltypes.core.dtype import DType
from dltypes.precision.bench import BROKEN, Bench
from dltypes.precision.narrowing import narrowed
from dltypes.precision.net import Net, Wiring, op_of, shown
from dltypes.precision.placing import Reasons, ancestors
from dltypes.precision.sketching import sketches
from dltypes.protocols.precision import Batch, Progress

# Runs for each of two stages: among all nodes, and then among those with weights.
_MAX_TRIALS, _MAX_OPTIONAL_TRIALS = 80, 40
_STEPS = ("Ceil", "Floor", "Round")


class Blame:
    def __init__(
        self,
        wiring: Wiring,
        dtype: DType,
        bounds: Collection[str],
        bench: Bench,
        progress: Progress,
    ) -> None:
        self._wiring, self._dtype, self._bench, self._progress = wiring, dtype, bench, progress
        self._bounds = bounds
        # Stretches of nodes, and how much of the budget each uses when it alone is narrow.
        self._parts: list[tuple[float, list[str]]] = []
        self._probe: Batch | None = None
        self._trials = 0
        self._is_spread = False

    def steps(self, net: Net, probe: Batch, kept: Collection[str]) -> Reasons:
        """Where values decide a size, the least rounding anywhere before can change it."""
        wiring, feeds = self._wiring, probe.load()
        exact, rounded = sketches(wiring.net, feeds), sketches(net, feeds)
        for name in (name for name in exact if name in rounded):
            (size, values), (other_size, others) = exact[name], rounded[name]
            is_step = op_of(wiring.producer[name]) in _STEPS and self._reaches_an_integer(name)
            if size != other_size or (is_step and not np.array_equal(values, others, True)):
                reason = (
                    f"it decides `{shown(name)}`"
                    if is_step
                    else f"it decides the size of `{shown(name)}`"
                )
                nodes = ancestors(wiring, [name], through_shapes=True)
                return {node.name: reason for node in nodes if node.name not in kept}
        return {}

    def _reaches_an_integer(self, name: str) -> bool:
        wiring = self._wiring
        casts = (n for n in wiring.nodes if op_of(n) == "Cast" and not wiring.net.floats(n.output))
        sources = wiring.net.floats([node.input[0] for node in casts])
        return any(name in node.output for node in ancestors(wiring, sources))

    def rounding(
        self, probe: Batch, kept: Collection[str], excess: float, is_optional: bool
    ) -> Reasons:
        """The nodes to keep wide, if the error is `excess` times too large."""
        limit = _MAX_OPTIONAL_TRIALS if is_optional else _MAX_TRIALS
        if self._probe is None or (probe is not self._probe and self._trials < limit):
            self._probe = probe
            self._parts = [
                self._measured([n.name for n in self._wiring.nodes if n.name not in kept])
            ]
        goal, reasons = 0.9 * self._total() / min(excess, BROKEN), Reasons()
        while self._parts and (not reasons or self._total() > goal):
            self._parts.sort(key=lambda part: (part[0], len(part[1])))
            spent, names = self._parts.pop()
            if len(names) > 1 and self._trials < limit:
                half = len(names) // 2
                self._parts += [self._measured(names[:half]), self._measured(names[half:])]
                continue
            if len(names) > 1 and not self._is_spread:
                self._is_spread, self._probe, self._trials = True, None, 0
                light = (n.name for n in self._wiring.nodes if not self._wiring.net.reads_weight(n))
                spread = "the error is spread over many nodes, and it has no weights"
                if found := dict.fromkeys((n for n in light if n not in kept), spread) | reasons:
                    return found
                return self.rounding(probe, kept, excess, is_optional)
            company = f" and {len(names) - 1} nodes near it" * (len(names) > 1)
            effect = "breaks an output" if spent >= BROKEN else f"uses {spent:.0%} of the budget"
            reasons |= dict.fromkeys(names, f"rounding it{company} {effect}")
        return reasons

    def _total(self) -> float:
        return sum(spent for spent, _ in self._parts)

    def _measured(self, names: list[str]) -> tuple[float, list[str]]:
        assert self._probe is not None
        self._trials += 1
        self._progress(f"looking for the sensitive nodes: trial {self._trials}")
        others = {node.name for node in self._wiring.nodes}.difference(names)
        net = narrowed(self._wiring.net, self._dtype, others, {}, self._bounds)
        return self._bench.cost(net, self._probe), names
