"""Choose the smallest int8 net within the budget, and then the most products in integers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from dltypes.core.dtype import DType
from dltypes.errors import RunError
from dltypes.precision import static
from dltypes.precision.bench import BROKEN, Bench
from dltypes.precision.choice import Choice
from dltypes.precision.files import at_opset
from dltypes.precision.integers import Packer, Weight, weights_of, with_weights_folded
from dltypes.precision.narrowing import narrowed
from dltypes.precision.net import FLOAT32, FLOAT64, Net, Node, Wiring, add_output
from dltypes.precision.options import Narrowing
from dltypes.precision.placing import UNREACHED, asked_to_keep
from dltypes.precision.running import Runner
from dltypes.precision.watching import Range, Watcher, ranges_over
from dltypes.precision.widening import widened, without_copies
from dltypes.protocols import Array
from dltypes.protocols.precision import Batch, Progress
from dltypes.verify.budget import LEAST_SHARE
from dltypes.verify.fidelity import Fidelity, total

# The first with a scale for each channel.
_OPSET = 13


class Quantizing:
    def __init__(
        self,
        reference: Net,
        narrowing: Narrowing,
        interface: Mapping[str, DType],
        bench: Bench,
        progress: Progress,
    ) -> None:
        plain = without_copies(widened(reference, (FLOAT64,)))
        self._asked = asked_to_keep(Wiring(plain), narrowing.keep)
        plain = with_weights_folded(plain)
        self._wide = narrowed(at_opset(plain, _OPSET), FLOAT32, (), interface)
        if self._wide.opsets[""] < _OPSET:
            raise RunError(
                f"ONNX cannot raise it to opset {_OPSET}", f"export it at opset {_OPSET} or later"
            )
        self._bench, self._progress = bench, progress
        weights = weights_of(Wiring(self._wide))
        self._weights = [w for w in weights if not any(n.name in self._asked for n in w.readers)]
        self._costs: dict[tuple[Weight, bool], float] = {}

    def choose(self, batches: Sequence[Batch], aim: float) -> Choice:
        self._batches, self._aim = batches, aim
        self._progress("measuring the range of each tensor")
        self._ranges = ranges_over(Watcher(self._wide), batches)
        self._packer = Packer(self._channel_peaks(), self._weights)
        self._found: dict[tuple[frozenset[Weight], ...], tuple[Fidelity, Batch]] = {}
        stored = reached = [w for w in self._weights if any(map(self._is_reached, w.readers))]
        computed = [w for w in stored if self._can_compute(w)]
        if not self._meets(stored, computed):
            self._probe = self._measure(stored, computed)[1]
            if not self._meets(stored, ()):
                order = sorted(stored, key=lambda w: self._cost(w, False) / w.array.size)
                stored = _longest(order, lambda first: self._meets(first, ()))
                if self._share(stored) < (enough := LEAST_SHARE * self._share(order)):
                    too_few = _longest(order, lambda first: self._share(first) < enough)
                    stored = order[: len(too_few) + 1]
            computed = [w for w in computed if w in stored and self._meets(stored, ())]
            computed.sort(key=lambda w: self._cost(w, True))
            computed = _longest(computed, lambda first: self._meets(stored, first))
            if not self._meets(stored, computed):
                # A product may do better than its stored weights, since its channels are evened.
                larger = [key for key in self._found if key[0].issuperset(stored)]
                best = min(larger, key=lambda key: self._bench.budget.spent(self._found[key][0]))
                stored, computed = ([w for w in reached if w in part] for part in best)
        reasons, dtypes = dict(self._asked), dict[str, str]()
        for weight in self._weights:
            nodes = [node.name for node in weight.readers]
            if weight in stored:
                dtypes |= dict.fromkeys(nodes, "int8" if weight in computed else "int8 weights")
            if weight not in reached:
                reasons |= dict.fromkeys(nodes, UNREACHED)
            elif weight not in stored or (weight not in computed and self._can_compute(weight)):
                what = "its product" if weight in stored else "its weights"
                reasons |= dict.fromkeys(nodes, self._reason(what, (weight, weight in stored)))
        net, fidelity = self._built(stored, computed), self._measure(stored, computed)[0]
        return Choice(self._wide, net, fidelity, self._share(stored), self._ranges, reasons, dtypes)

    def _reason(self, what: str, key: tuple[Weight, bool]) -> str:
        if key not in self._costs:
            return f"the budget has no room for {what} in 8 bits"
        if self._costs[key] >= BROKEN:
            return f"{what} in 8 bits would break an output"
        return f"{what} in 8 bits would use {self._costs[key]:.0%} of the budget"

    def _is_reached(self, node: Node) -> bool:
        """What no sample reached cannot be judged."""
        results = self._wide.floats(node.output)
        return not results or any(self._ranges.get(name, Range()).is_seen for name in results)

    def _can_compute(self, weight: Weight) -> bool:
        if not all(map(self._is_reached, weight.readers)):
            return False
        if weight.is_filter:
            return static.is_measured(self._wide, weight, self._ranges)
        return weight.is_product and all(
            n.input[0] not in self._wide.weights for n in weight.readers
        )

    def _share(self, weights: Collection[Weight]) -> float:
        sizes = (
            self._wide.weights[name].size for name in self._wide.floats(list(self._wide.weights))
        )
        return sum(weight.array.size for weight in weights) / max(sum(sizes), 1)

    def _built(self, stored: Collection[Weight], computed: Collection[Weight]) -> Net:
        filters = [weight for weight in computed if weight.is_filter]
        net = self._wide.copy()
        self._packer.multiply(net, [weight for weight in computed if weight.is_product])
        self._packer.store(net, [weight for weight in stored if weight not in computed])
        return static.with_static(net, filters, self._ranges) if filters else net

    def _measure(
        self, stored: Collection[Weight], computed: Collection[Weight]
    ) -> tuple[Fidelity, Batch]:
        """On all the batches, and which of them is the hardest."""
        if (key := (frozenset(stored), frozenset(computed))) not in self._found:
            self._progress(f"trying {len(stored)} weights and {len(computed)} products in 8 bits")
            found = self._bench.each(self._built(stored, computed), self._batches)
            self._found[key] = total(found), self._bench.hardest(self._batches, found)
        return self._found[key]

    def _meets(self, stored: Collection[Weight], computed: Collection[Weight]) -> bool:
        return self._bench.budget.spent(self._measure(stored, computed)[0]) <= self._aim

    def _cost(self, weight: Weight, is_computed: bool) -> float:
        """On the hardest batch, when nothing else is in 8 bits."""
        if (weight, is_computed) not in self._costs:
            self._progress(f"measuring what `{weight.name}` costs in 8 bits")
            net = self._built([weight], [weight] * is_computed)
            self._costs[weight, is_computed] = self._bench.cost(net, self._probe)
        return self._costs[weight, is_computed]

    def _channel_peaks(self) -> dict[str, Array]:
        made = {name for node in self._wide.graph.node for name in node.output}
        made |= {value.name for value in self._wide.graph.input}
        factors = (w.readers[0].input[0] for w in self._weights if w.is_product)
        names = [name for name in dict.fromkeys(factors) if name in made]

        def extend(net: Net, _: dict[str, str]) -> None:
            for name in names:
                add_output(net.graph, name, None)

        peaks: dict[str, Array] = {}
        run = Runner(self._wide, extend)
        for batch in self._batches if names else ():
            tensors = run(batch.load())
            for name in names:
                rows = np.abs(tensors[name]).reshape(-1, tensors[name].shape[-1])
                peaks[name] = np.maximum(peaks.get(name, 0), rows.max(0, initial=0))
        return peaks


def _longest(order: list[Weight], holds: Callable[[list[Weight]], bool]) -> list[Weight]:
    """The longest start of the list, by bisection. It is taken to hold of the empty one."""
    low, high = 0, len(order)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(order[:middle]) else (low, middle - 1)
    return order[:low]
