"""The int8 search: the smallest model within the budget, and then the most integer products."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.errors import RunError
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, FLOAT64, floats
from dltypes.ir.nodes import operand, values_of
from dltypes.precision import qdq
from dltypes.precision.block_list import UNREACHED, kept_by_user
from dltypes.precision.calibration import Range, calibrate
from dltypes.precision.casts import Converter
from dltypes.precision.evaluation import BROKEN, Candidate, Evaluator
from dltypes.precision.files import at_opset
from dltypes.precision.graph import add_output, clone
from dltypes.precision.quantization import (
    Quantizer,
    Weight,
    quantizable_weights,
    with_transposes_folded,
)
from dltypes.precision.runner import Runner
from dltypes.precision.upcasting import in_float32, without_no_ops
from dltypes.precision.weights import float_constants
from dltypes.protocols import Array
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress
from dltypes.verify.budget import LEAST_SHARE
from dltypes.verify.fidelity import Fidelity, total

# The first with a scale for each channel.
_OPSET = 13


class Int8Search:
    """A weight is `stored` in 8 bits, and it is `computed` if its products are integer too."""

    def __init__(
        self,
        reference: ir.Model,
        dtype: DType,
        keep: Sequence[str],
        interface: Mapping[str, DType],
        evaluator: Evaluator,
    ) -> None:
        plain = without_no_ops(in_float32(reference, (FLOAT64,)))
        self._kept = kept_by_user(plain, keep)
        plain = at_opset(with_transposes_folded(plain), _OPSET)
        self._wide = Converter(plain, FLOAT32).convert((), interface)
        if self._wide.opset_imports[""] < _OPSET:
            raise RunError(
                f"ONNX cannot raise it to opset {_OPSET}", f"export it at opset {_OPSET} or later"
            )
        self._evaluator = evaluator
        weights = quantizable_weights(self._wide)
        self._weights = [w for w in weights if not any(n.name in self._kept for n in w.readers)]
        self._costs: dict[tuple[Weight, bool], float] = {}

    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        self._batches, self._aim = batches, aim
        progress("measuring the range of each tensor")
        self._ranges = calibrate(self._wide, batches)
        self._quantizer = Quantizer(self._channel_peaks(), self._weights)
        self._found: dict[tuple[frozenset[Weight], ...], tuple[Fidelity, Batch]] = {}
        stored = reached = [w for w in self._weights if any(map(self._is_reached, w.readers))]
        computed = [w for w in stored if self._can_compute(w)]
        if not self._meets(stored, computed):
            self._probe = self._measure(stored, computed)[1]
            if not self._meets(stored, ()):
                order = sorted(stored, key=lambda w: self._sensitivity(w, False) / w.array.size)
                stored = _longest_prefix(order, lambda first: self._meets(first, ()))
                if self._share(stored) < (enough := LEAST_SHARE * self._share(order)):
                    too_few = _longest_prefix(order, lambda first: self._share(first) < enough)
                    stored = order[: len(too_few) + 1]
            computed = [w for w in computed if w in stored and self._meets(stored, ())]
            computed.sort(key=lambda w: self._sensitivity(w, True))
            computed = _longest_prefix(computed, lambda first: self._meets(stored, first))
            if not self._meets(stored, computed):
                # A product may do better than its stored weights, thanks to SmoothQuant.
                larger = [key for key in self._found if key[0].issuperset(stored)]
                best = min(
                    larger, key=lambda key: self._evaluator.budget.spent(self._found[key][0])
                )
                stored, computed = ([w for w in reached if w in part] for part in best)
        reasons, dtypes = dict(self._kept), dict[str, str]()
        for weight in self._weights:
            nodes = [str(node.name) for node in weight.readers]
            if weight in stored:
                dtypes |= dict.fromkeys(nodes, "int8" if weight in computed else "int8 weights")
            if weight not in reached:
                reasons |= dict.fromkeys(nodes, UNREACHED)
            elif weight not in stored or (weight not in computed and self._can_compute(weight)):
                what = "its product" if weight in stored else "its weights"
                reasons |= dict.fromkeys(nodes, self._reason(what, (weight, weight in stored)))
        model, fidelity = self._quantized(stored, computed), self._measure(stored, computed)[0]
        return Candidate(
            self._wide, model, fidelity, self._share(stored), self._ranges, reasons, dtypes
        )

    def _reason(self, what: str, key: tuple[Weight, bool]) -> str:
        if key not in self._costs:
            return f"the budget has no room for {what} in 8 bits"
        if self._costs[key] >= BROKEN:
            return f"{what} in 8 bits would break an output"
        return f"{what} in 8 bits would use {self._costs[key]:.0%} of the budget"

    def _is_reached(self, node: ir.Node) -> bool:
        """What no sample reached cannot be judged."""
        ranges = [self._ranges.get(str(x.name), Range()) for x in floats(node.outputs)]
        return not ranges or any(each.is_observed for each in ranges)

    def _can_compute(self, weight: Weight) -> bool:
        if not all(map(self._is_reached, weight.readers)):
            return False
        if weight.is_conv:
            return qdq.is_calibrated(self._wide, weight, self._ranges)
        return weight.is_matmul and not any(operand(n).is_initializer() for n in weight.readers)

    def _share(self, weights: Collection[Weight]) -> float:
        size = sum(array.size for array in float_constants(self._wide).values())
        return sum(weight.array.size for weight in weights) / max(size, 1)

    def _quantized(self, stored: Collection[Weight], computed: Collection[Weight]) -> ir.Model:
        model, kernels = clone(self._wide), [weight for weight in computed if weight.is_conv]
        self._quantizer.dynamic(model, [weight for weight in computed if weight.is_matmul])
        self._quantizer.weight_only(model, [weight for weight in stored if weight not in computed])
        return qdq.with_qdq(model, kernels, self._ranges) if kernels else model

    def _measure(
        self, stored: Collection[Weight], computed: Collection[Weight]
    ) -> tuple[Fidelity, Batch]:
        """Return the fidelity on all the batches, and the hardest of them."""
        if (key := (frozenset(stored), frozenset(computed))) not in self._found:
            progress(f"trying {len(stored)} weights and {len(computed)} products in 8 bits")
            found = self._evaluator.each(self._quantized(stored, computed), self._batches)
            self._found[key] = total(found), self._evaluator.hardest(self._batches, found)
        return self._found[key]

    def _meets(self, stored: Collection[Weight], computed: Collection[Weight]) -> bool:
        return self._evaluator.budget.spent(self._measure(stored, computed)[0]) <= self._aim

    def _sensitivity(self, weight: Weight, is_computed: bool) -> float:
        """Return the share of the budget that it uses on the hardest batch, alone in 8 bits."""
        if (weight, is_computed) not in self._costs:
            progress(f"measuring what `{weight.name}` costs in 8 bits")
            model = self._quantized([weight], [weight] if is_computed else [])
            self._costs[weight, is_computed] = self._evaluator.cost(model, self._probe)
        return self._costs[weight, is_computed]

    def _channel_peaks(self) -> dict[str, Array]:
        """Measure, for SmoothQuant, each channel of the main graph's MatMul activations."""
        graph = self._wide.graph
        made = {x.name for node in graph for x in node.outputs} | {x.name for x in graph.inputs}
        factors = (weight.activation for weight in self._weights if weight.is_matmul)
        names = [name for name in dict.fromkeys(factors) if name in made]

        def instrument(new: Builder, _: object) -> None:
            tensors = values_of(new.graph)
            for name in names:
                add_output(new.graph, tensors[name])

        peaks: dict[str, Array] = {}
        run = Runner(self._wide, instrument)
        for batch in self._batches if names else ():
            tensors = run(batch.load())
            for name in names:
                rows = np.abs(tensors[name]).reshape(-1, tensors[name].shape[-1])
                peaks[name] = np.maximum(peaks.get(name, 0), rows.max(0, initial=0))
        return peaks


def _longest_prefix(order: list[Weight], holds: Callable[[list[Weight]], bool]) -> list[Weight]:
    """Find by bisection the longest prefix of which `holds` is true, or else the empty one."""
    low, high = 0, len(order)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(order[:middle]) else (low, middle - 1)
    return order[:low]
