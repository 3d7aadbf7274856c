"""Choose the nodes of a net that can compute in float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dltypes.casting.fidelity import LEAST_SHARE, Fidelity, total
from dltypes.core.dtype import DType
from dltypes.protocols.precision import Batch, Narrowing, Progress
from dltypes_onnx.precision import constants, placing
from dltypes_onnx.precision.bench import Bench
from dltypes_onnx.precision.choice import Choice
from dltypes_onnx.precision.narrowing import Ends, at_best_opset, narrowed
from dltypes_onnx.precision.net import FLOAT64, Net, Wiring, op_of
from dltypes_onnx.precision.watching import Watcher, ranges_over, sketches
from dltypes_onnx.precision.widening import widened, without_copies

# Runs of the hardest batches, after which whole stretches of nodes are kept, not single ones.
_MAX_TRIALS = 120
_MAX_ROUNDS = 12
_PROBES = 1
_BROKEN = 1e6
# The share of the budget that clamping the masks may use.
_CLAMPING = 0.1


class Halving:
    def __init__(
        self,
        reference: Net,
        narrowing: Narrowing,
        interface: Mapping[str, DType],
        bench: Bench,
        progress: Progress,
    ) -> None:
        assert narrowing.dtype is not None
        self._dtype, self._keep = narrowing.dtype, narrowing.keep
        self._interface, self._bench, self._progress = interface, bench, progress
        self._source = without_copies(constants.with_fills_as_weights(reference))

    def choose(self, batches: Sequence[Batch], aim: float) -> Choice:
        dtype, bench = self._dtype, self._bench
        extremes = constants.find_extremes(Wiring(self._source), dtype)
        names = self._harmless_to_clamp(extremes, batches)
        clamped = constants.clamped(self._source, extremes, dtype, names)
        self._wide = at_best_opset(without_copies(widened(clamped, (FLOAT64,))), dtype)
        self._progress("measuring the range of each tensor")
        ranges = ranges_over(Watcher(self._wide), batches)
        wiring, ends = Wiring(self._wide), Ends(self._wide, dtype)
        self._wiring = wiring
        reasons = placing.counting(wiring, ends, ranges) | ends.unable
        reasons |= placing.out_of_range(wiring, ends, ranges, extremes, dtype)
        reasons |= placing.asked_to_keep(wiring, self._keep)
        self._parts: list[tuple[float, list[str]]] = []
        self._probes: list[Batch] = []
        self._trials = 0
        best: Choice | None = None
        for _ in range(_MAX_ROUNDS):
            self._progress(f"running it in {dtype}, with {len(reasons)} nodes in float32")
            kept = placing.with_fewest_casts(wiring, ends, reasons)
            net = narrowed(self._wide, dtype, kept, self._interface)
            share = _share(net, dtype)
            if best is None:
                allowed = share
            elif share < LEAST_SHARE * allowed or not share:
                break
            found = bench.each(net, batches)
            fidelity = total(found)
            spent = bench.budget.spent(fidelity)
            if best is None or spent < bench.budget.spent(best.fidelity):
                best = Choice(
                    self._wide, net, fidelity, share, ranges, kept, {}, extremes.masked, names
                )
            if spent <= aim:
                break
            if not (more := self._blame(net, batches, found, kept, aim / min(spent, _BROKEN))):
                break
            reasons |= more
        assert best is not None
        return best

    def _harmless_to_clamp(
        self, extremes: constants.Extremes, batches: Sequence[Batch]
    ) -> list[str]:
        def changed(names: Sequence[str]) -> list[str]:
            net = constants.clamped(self._source, extremes, self._dtype, names)
            return [name for name in names if net.weights[name] is not self._source.weights[name]]

        def is_harmless(names: list[str]) -> bool:
            net = constants.clamped(self._source, extremes, self._dtype, names)
            return self._bench.budget.spent(self._bench.fidelity(net, batches)) <= _CLAMPING

        masks = changed(extremes.masks)
        self._progress("trying smaller mask values")
        if masks and not is_harmless(masks):
            masks = [name for name in masks if len(masks) > 1 and is_harmless([name])]
        return [*masks, *changed(extremes.bounds)]

    def _blame(
        self,
        net: Net,
        batches: Sequence[Batch],
        found: Sequence[Fidelity],
        kept: Mapping[str, str],
        factor: float,
    ) -> placing.Reasons:
        """The nodes to keep wide, if the error is to shrink by `factor`."""
        probes = self._bench.hardest(batches, found, _PROBES)
        if any(each.fault for each in found) and (sizing := self._sizing(net, probes, kept)):
            return sizing
        if not any(batch in self._probes for batch in probes):
            self._probes = probes
            names = [node.name for node in self._wiring.nodes if node.name not in kept]
            self._parts = [self._measured(names)]
        goal, reasons = 0.9 * factor * sum(spent for spent, _ in self._parts), placing.Reasons()
        while self._parts and (not reasons or sum(spent for spent, _ in self._parts) > goal):
            self._parts.sort(key=lambda part: (part[0], len(part[1])))
            spent, names = self._parts.pop()
            if len(names) > 1 and self._trials < _MAX_TRIALS:
                half = len(names) // 2
                self._parts += [self._measured(names[:half]), self._measured(names[half:])]
                continue
            who = (
                "rounding it"
                if len(names) == 1
                else f"rounding it and {len(names) - 1} nodes near it"
            )
            effect = "breaks an output" if spent >= _BROKEN else f"uses {spent:.0%} of the budget"
            reasons |= dict.fromkeys(names, f"{who} {effect}")
        return reasons

    def _measured(self, names: list[str]) -> tuple[float, list[str]]:
        """What these nodes cost when they alone are narrow."""
        self._trials += 1
        self._progress(f"looking for the sensitive nodes: trial {self._trials}")
        others = {node.name for node in self._wiring.nodes}.difference(names)
        fidelity = self._bench.fidelity(narrowed(self._wide, self._dtype, others, {}), self._probes)
        return min(self._bench.budget.spent(fidelity), _BROKEN), names

    def _sizing(
        self, net: Net, probes: Sequence[Batch], kept: Mapping[str, str]
    ) -> placing.Reasons:
        """Where values decide a size, the least rounding anywhere before can change it."""
        for batch in probes:
            exact = sketches(self._wide, batch.load())
            rounded = sketches(net, batch.load())
            for name in (name for name in exact if name in rounded):
                if exact[name][0] != rounded[name][0]:
                    nodes = placing.ancestors(self._wiring, [name], through_shapes=True)
                    reason = f"it decides the size of `{name}`"
                    return {n.name: reason for n in nodes if n.name not in kept}
        return {}


def _share(net: Net, dtype: DType) -> float:
    """Of the weights that have the dtype, or of the nodes where there are no weights."""
    sizes = {name: net.weights[name].size for name in net.floats(list(net.weights))}
    if max(sizes.values(), default=0) <= 1:
        nodes = (node for node in net.nodes() if op_of(node) not in ("Cast", "Identity"))
        sizes = {name: 1 for node in nodes for name in net.floats(node.output)}
    narrow = sum(size for name, size in sizes.items() if net.dtypes[name] is dtype)
    return narrow / max(sum(sizes.values()), 1)
