"""The int8 search: the smallest model within the budget, and then the fastest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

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
from dltypes.precision.integer_products import IntegerProducts
from dltypes.precision.latency import CLEARLY, MEASURABLE_SECONDS, latencies
from dltypes.precision.options import Narrowing
from dltypes.precision.quantization import (
    Int8Weights,
    Weight,
    quantizable_weights,
    with_transposes_folded,
)
from dltypes.precision.runner import Runner
from dltypes.precision.symmetric_qdq import apply_symmetric_qdq
from dltypes.precision.upcasting import in_float32, without_no_ops
from dltypes.precision.weights import float_constants
from dltypes.protocols import Array
from dltypes.protocols.deployments import CPU, TENSORRT
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress
from dltypes.verify.budget import LEAST_SHARE
from dltypes.verify.fidelity import Fidelity, total

# The first with a scale for each channel.
_OPSET = 13
_SLOWER = "its product in 8 bits is slower on this machine"


class Choice(NamedTuple):
    """A weight is `stored` in 8 bits, and it is `computed` if its products are integer too.

    A `signed` one is faster, and a little coarser. With `folds`, a runtime turns the weights that
    are only stored back into floats as it loads them.
    """

    stored: frozenset[Weight]
    computed: frozenset[Weight]
    signed: frozenset[Weight]
    folds: bool = False


def _choice(
    stored: Collection[Weight], computed: Collection[Weight] = (), signed: Collection[Weight] = ()
) -> Choice:
    return Choice(frozenset(stored), frozenset(computed), frozenset(signed))


def ready_to_quantize(
    reference: ir.Model, keep: Sequence[str], interface: Mapping[str, DType]
) -> tuple[ir.Model, dict[str, str]]:
    """Return the model in float32, and the nodes that the user keeps, each with that reason."""
    plain = without_no_ops(in_float32(reference, (FLOAT64,)))
    kept = kept_by_user(plain, keep)
    plain = at_opset(with_transposes_folded(plain), _OPSET)
    wide = Converter(plain, FLOAT32).convert((), interface)
    if wide.opset_imports[""] < _OPSET:
        message = f"ONNX cannot raise it to opset {_OPSET}"
        raise RunError(message, f"export it at opset {_OPSET} or later")
    return wide, kept


class Int8Search:
    def __init__(
        self,
        reference: ir.Model,
        narrowing: Narrowing,
        interface: Mapping[str, DType],
        evaluator: Evaluator,
    ) -> None:
        self._wide, self._kept = ready_to_quantize(reference, narrowing.keep, interface)
        self._evaluator, self._target = evaluator, narrowing.target
        weights = quantizable_weights(self._wide)
        self._weights = [w for w in weights if not any(n.name in self._kept for n in w.readers)]
        self._int8 = Int8Weights()
        self._costs: dict[Choice, float] = {}

    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        self._batches, self._aim = batches, aim
        progress("measuring the range of each tensor")
        self._ranges, self._peaks = calibrate(self._wide, batches), self._channel_peaks()
        self._products = IntegerProducts(self._peaks, self._weights)
        self._found: dict[Choice, tuple[Fidelity, Batch]] = {}
        reached = [w for w in self._weights if any(map(self._is_reached, w.readers))]
        chosen = self._fastest(faithful := self._within_budget(reached))
        reasons, dtypes = dict(self._kept), dict[str, str]()
        for weight in self._weights:
            nodes = [str(node.name) for node in weight.readers]
            if weight in chosen.stored:
                dtypes |= dict.fromkeys(
                    nodes, "int8" if weight in chosen.computed else "int8 weights"
                )
            if weight not in reached:
                reasons |= dict.fromkeys(nodes, UNREACHED)
            elif weight not in chosen.stored:
                reasons |= dict.fromkeys(nodes, self._reason("its weights", _choice([weight])))
            elif weight in faithful.computed - chosen.computed:
                reasons |= dict.fromkeys(nodes, _SLOWER)
            elif weight not in chosen.computed and self._can_compute(weight):
                reasons |= dict.fromkeys(
                    nodes, self._reason("its product", _choice([weight], [weight]))
                )
        model, fidelity = self._quantized(chosen), self._measure(chosen)[0]
        share = self._share(chosen.stored)
        return Candidate(self._wide, model, fidelity, share, self._ranges, reasons, dtypes)

    def _within_budget(self, stored: list[Weight]) -> Choice:
        computed = [w for w in stored if self._can_compute(w)]
        signed = [w for w in computed if w.is_matmul and self._target != TENSORRT]
        if self._meets(whole := _choice(stored, computed, signed)):
            return whole
        self._probe = self._measure(whole)[1]
        if self._meets(_choice(stored, computed)):
            signed.sort(key=lambda w: self._sensitivity(_choice([w], [w], [w])) / w.array.size)
            first = _longest_prefix(
                signed, lambda part: self._meets(_choice(stored, computed, part))
            )
            return _choice(stored, computed, first)
        if not self._meets(_choice(stored)):
            order = sorted(stored, key=lambda w: self._sensitivity(_choice([w])) / w.array.size)
            stored = _longest_prefix(order, lambda first: self._meets(_choice(first)))
            if self._share(stored) < (enough := LEAST_SHARE * self._share(order)):
                too_few = _longest_prefix(order, lambda first: self._share(first) < enough)
                stored = order[: len(too_few) + 1]
        computed = [w for w in computed if w in stored and self._meets(_choice(stored))]
        computed.sort(key=lambda w: self._sensitivity(_choice([w], [w])))
        computed = _longest_prefix(computed, lambda first: self._meets(_choice(stored, first)))
        if self._meets(found := _choice(stored, computed)):
            return found
        # A product may do better than its stored weights, thanks to SmoothQuant.
        larger = (choice for choice in self._found if choice.stored >= found.stored)
        return min(larger, key=self._spent)

    def _fastest(self, faithful: Choice) -> Choice:
        """Where integer ops are slow on this machine, their weights alone stay in 8 bits."""
        if self._target == TENSORRT or not faithful.stored:
            return faithful
        models = [self._wide, self._quantized(faithful)]
        source, own = latencies(models, self._batches).seconds
        others = [*dict.fromkeys(self._alternatives(faithful, is_slow=own > source))]
        if source < MEASURABLE_SECONDS or not others:
            return faithful
        own, *seconds = latencies([models[1], *map(self._quantized, others)], self._batches).seconds
        allowed = max(self._aim, self._spent(faithful))
        for index in sorted(range(len(others)), key=seconds.__getitem__):
            if CLEARLY * seconds[index] < own and self._spent(others[index]) <= allowed:
                return others[index]
        return faithful

    def _alternatives(self, choice: Choice, is_slow: bool) -> Iterator[Choice]:
        convolutions = frozenset(weight for weight in choice.computed if weight.is_conv)
        kinds = [convolutions, choice.computed - convolutions, frozenset()] if is_slow else []
        for computed in (choice.computed, *kinds):
            if not all(weight.is_table for weight in choice.stored - computed):
                yield Choice(choice.stored, computed, choice.signed & computed, folds=True)

    def _reason(self, what: str, alone: Choice) -> str:
        if alone not in self._costs:
            return f"the budget has no room for {what} in 8 bits"
        if self._costs[alone] >= BROKEN:
            return f"{what} in 8 bits would break an output"
        return f"{what} in 8 bits would use {self._costs[alone]:.0%} of the budget"

    def _is_reached(self, node: ir.Node) -> bool:
        """What no sample reached cannot be judged."""
        ranges = [self._ranges.get(str(x.name), Range()) for x in floats(node.outputs)]
        return not ranges or any(each.is_observed for each in ranges)

    def _can_compute(self, weight: Weight) -> bool:
        if not all(map(self._is_reached, weight.readers)):
            return False
        if weight.is_conv:
            return qdq.is_calibrated(self._wide, weight, self._ranges)
        factors = [operand(node) for node in weight.readers]
        if self._target == TENSORRT and not all(qdq.has_range(self._ranges, x) for x in factors):
            return False
        return weight.is_matmul and not any(x.is_initializer() for x in factors)

    def _share(self, weights: Collection[Weight]) -> float:
        size = sum(array.size for array in float_constants(self._wide).values())
        return sum(weight.array.size for weight in weights) / max(size, 1)

    def _quantized(self, choice: Choice) -> ir.Model:
        model, kernels = clone(self._wide), []
        computed = [weight for weight in self._weights if weight in choice.computed]
        if self._target == TENSORRT:
            apply_symmetric_qdq(model, computed, self._products, self._ranges, self._peaks)
        else:
            kernels = [weight for weight in computed if weight.is_conv]
            products = [weight for weight in computed if weight.is_matmul]
            self._products.apply(model, products, choice.signed, fuses=self._target == CPU)
        only_stored = choice.stored - choice.computed
        self._int8.apply(model, [w for w in self._weights if w in only_stored], choice.folds)
        return qdq.with_qdq(model, kernels, self._ranges) if kernels else model

    def _measure(self, choice: Choice) -> tuple[Fidelity, Batch]:
        """Return the fidelity on all the batches, and the hardest of them."""
        if choice not in self._found:
            progress(
                f"trying {len(choice.stored)} weights and {len(choice.computed)} products in 8 bits"
            )
            found = self._evaluator.each(self._quantized(choice), self._batches)
            self._found[choice] = total(found), self._evaluator.hardest(self._batches, found)
        return self._found[choice]

    def _spent(self, choice: Choice) -> float:
        return self._evaluator.budget.spent(self._measure(choice)[0])

    def _meets(self, choice: Choice) -> bool:
        return self._spent(choice) <= self._aim

    def _sensitivity(self, alone: Choice) -> float:
        """Return the share of the budget that one weight uses on the hardest batch."""
        if alone not in self._costs:
            progress(f"measuring what `{next(iter(alone.stored)).name}` costs in 8 bits")
            self._costs[alone] = self._evaluator.cost(self._quantized(alone), self._probe)
        return self._costs[alone]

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
