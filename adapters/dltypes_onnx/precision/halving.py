"""Choose the nodes of a net that can compute in float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dltypes.casting.fidelity import LEAST_SHARE, Fidelity, total
from dltypes.core.dtype import DType
from dltypes.protocols.precision import Batch, Narrowing, Progress
from dltypes_onnx.precision import constants, placing
from dltypes_onnx.precision.bench import BROKEN, Bench
from dltypes_onnx.precision.choice import Choice
from dltypes_onnx.precision.narrowing import Ends, at_best_opset, narrowed
from dltypes_onnx.precision.net import FLOAT64, Net, Wiring, op_of, shown
from dltypes_onnx.precision.watching import Watcher, ranges_over, sketches
from dltypes_onnx.precision.widening import widened, without_copies

# Runs of the hardest batch, after which whole stretches of nodes are kept, not single ones.
_MAX_TRIALS = 120
_MAX_ROUNDS = 12
# The share of the budget that clamping the masks may use.
_CLAMPING = 0.1
# A constant with no more values is a setting, such as the scales of a Resize.
_SETTINGS = 16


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
        masks, self._bounds = self._harmless_to_clamp(extremes.masks, batches), extremes.bounds
        clamped = constants.clamped(self._source, masks, constants.MASK_SIZES[dtype.name])
        self._wide = at_best_opset(without_copies(widened(clamped, (FLOAT64,))), dtype)
        self._progress("measuring the range of each tensor")
        ranges = ranges_over(Watcher(self._wide), batches)
        wiring, ends = Wiring(self._wide), Ends(self._wide, dtype)
        self._wiring = wiring
        reasons = placing.counting(wiring, ends, ranges) | ends.unable
        reasons |= placing.out_of_range(wiring, ends, ranges, extremes, dtype)
        reasons |= placing.asked_to_keep(wiring, self._keep)
        self._parts: list[tuple[float, list[str]]] = []
        self._probe: Batch | None = None
        self._trials = 0
        best: Choice | None = None
        for _ in range(_MAX_ROUNDS):
            self._progress(f"running it in {dtype}, with {len(reasons)} nodes in float32")
            kept = placing.with_fewest_casts(wiring, ends, reasons)
            net = narrowed(self._wide, dtype, kept, self._interface, self._bounds)
            share = _share(net, dtype)
            if best is None:
                allowed = share
            elif share < LEAST_SHARE * allowed or not share:
                break
            found = bench.each(net, batches)
            fidelity = total(found)
            spent = bench.budget.spent(fidelity)
            if best is None or spent < bench.budget.spent(best.fidelity):
                names = [*masks, *self._saturated(net)]
                best = Choice(
                    self._wide, net, fidelity, share, ranges, kept, {}, extremes.masked, names
                )
            if spent <= aim:
                break
            if not (more := self._blame(net, batches, found, kept, aim / min(spent, BROKEN))):
                break
            reasons |= more
        assert best is not None
        return best

    def _harmless_to_clamp(self, masks: Sequence[str], batches: Sequence[Batch]) -> list[str]:
        source, limit = self._source, constants.MASK_SIZES[self._dtype.name]

        def is_harmless(names: list[str]) -> bool:
            net = constants.clamped(source, names, limit)
            return self._bench.budget.spent(self._bench.fidelity(net, batches)) <= _CLAMPING

        names = [name for name in masks if constants.peak_of(source.weights[name]) > limit]
        self._progress("trying smaller mask values")
        if names and not is_harmless(names):
            return [name for name in names if len(names) > 1 and is_harmless([name])]
        return names

    def _saturated(self, net: Net) -> list[str]:
        dtype, weights = self._dtype, self._source.weights
        return [
            name
            for name in self._bounds
            if dtype in (net.dtypes.get(name), net.dtypes.get(f"{name}_{dtype}"))
            and constants.peak_of(weights[name]) > float(dtype.max or 0)
        ]

    def _blame(
        self,
        net: Net,
        batches: Sequence[Batch],
        found: Sequence[Fidelity],
        kept: Mapping[str, str],
        factor: float,
    ) -> placing.Reasons:
        """The nodes to keep wide, if the error is to shrink by `factor`."""
        probe = self._bench.hardest(batches, found)
        if any(each.fault for each in found) and (sizing := self._sizing(net, probe, kept)):
            return sizing
        if probe is not self._probe:
            self._probe = probe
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
            effect = "breaks an output" if spent >= BROKEN else f"uses {spent:.0%} of the budget"
            reasons |= dict.fromkeys(names, f"{who} {effect}")
        return reasons

    def _measured(self, names: list[str]) -> tuple[float, list[str]]:
        """What these nodes cost when they alone are narrow."""
        self._trials += 1
        self._progress(f"looking for the sensitive nodes: trial {self._trials}")
        others = {node.name for node in self._wiring.nodes}.difference(names)
        net = narrowed(self._wide, self._dtype, others, {}, self._bounds)
        assert self._probe is not None
        return self._bench.cost(net, self._probe), names

    def _sizing(self, net: Net, probe: Batch, kept: Mapping[str, str]) -> placing.Reasons:
        """Where values decide a size, the least rounding anywhere before can change it."""
        exact, rounded = sketches(self._wide, probe.load()), sketches(net, probe.load())
        for name in (name for name in exact if name in rounded):
            if exact[name][0] != rounded[name][0]:
                nodes = placing.ancestors(self._wiring, [name], through_shapes=True)
                reason = f"it decides the size of `{shown(name)}`"
                return {n.name: reason for n in nodes if n.name not in kept}
        return {}


def has_weights(net: Net) -> bool:
    return any(net.weights[name].size > _SETTINGS for name in net.floats(list(net.weights)))


def _share(net: Net, dtype: DType) -> float:
    """Of the weights that have the dtype, or of the nodes where there are no weights."""
    sizes = {name: net.weights[name].size for name in net.floats(list(net.weights))}
    if not has_weights(net):
        nodes = (node for node in net.nodes() if op_of(node) not in ("Cast", "Identity"))
        sizes = {name: 1 for node in nodes for name in net.floats(node.output)}
    narrow = sum(size for name, size in sizes.items() if net.dtypes[name] is dtype)
    return narrow / max(sum(sizes.values()), 1)
