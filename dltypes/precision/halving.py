"""Choose the nodes of a net that can compute in float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dltypes.core.dtype import DType
from dltypes.precision import constants, placing
from dltypes.precision.bench import Bench
from dltypes.precision.blaming import Blame
from dltypes.precision.choice import Choice
from dltypes.precision.cutting import with_fewest_casts
from dltypes.precision.narrowing import Ends, at_best_opset, narrowed
from dltypes.precision.net import FLOAT64, Net, Wiring, op_of
from dltypes.precision.options import Narrowing
from dltypes.precision.watching import Watcher, ranges_over
from dltypes.precision.widening import widened, without_copies
from dltypes.protocols.precision import Batch, Progress
from dltypes.verify.budget import LEAST_SHARE
from dltypes.verify.fidelity import total

_MAX_ROUNDS = 12
# Within the budget, better outlier rows are worth narrow weights only down to this share of them.
_WORTH = 0.86
# And where some outliers remain, no float32 node, unless the worst row gains this much.
_GAIN = 10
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
        reasons = placing.counting(wiring, ends, ranges) | ends.unable
        reasons |= placing.out_of_range(wiring, ends, ranges, extremes, dtype)
        reasons |= placing.asked_to_keep(wiring, self._keep)
        unreached = {name for name, reason in reasons.items() if reason == placing.UNREACHED}
        blame, tried = Blame(wiring, dtype, self._bounds, bench, self._progress), list[Choice]()
        # The narrowest within the budget. The search goes on, to hold its outlier rows too.
        fair: Choice | None = None
        goal = bench.budget.strict
        for _ in range(_MAX_ROUNDS):
            self._progress(f"running it in {dtype}, with {len(reasons)} nodes in float32")
            kept = with_fewest_casts(wiring, ends, reasons)
            net = narrowed(self._wide, dtype, kept, self._interface, self._bounds, unreached)
            share = _share(net, dtype)
            if tried and share <= (_WORTH * fair.share if fair else LEAST_SHARE * tried[0].share):
                break
            found = bench.each(net, batches)
            names = [*masks, *self._saturated(net)]
            tried.append(
                Choice(
                    self._wide, net, total(found), share, ranges, kept, {}, extremes.masked, names
                )
            )
            if (spent := goal.spent(tried[-1].fidelity)) <= aim:
                break
            if fair is None and bench.budget.spent(tried[-1].fidelity) <= aim:
                fair = tried[-1]
            probe = bench.hardest(batches, found)
            more = blame.steps(net, probe, kept) or blame.rounding(
                probe, kept, spent / aim, bool(fair)
            )
            if not more:
                break
            reasons |= more
            # Each holds a copy of the weights.
            tried[1:] = sorted(tried[1:], key=self._rank)[:1]
        best = min(tried, key=self._rank)
        spent = goal.spent(best.fidelity)
        return fair if fair and spent > max(1, goal.spent(fair.fidelity) / _GAIN) else best

    def _rank(self, choice: Choice) -> tuple[float, float]:
        budget = self._bench.budget
        return max(budget.spent(choice.fidelity), 1), budget.strict.spent(choice.fidelity)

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
