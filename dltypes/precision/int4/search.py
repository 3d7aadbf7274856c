"""The int4 search: spend a fixed number of bits where they help the outputs most."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.errors import RunError
from dltypes.ir.dtypes import floats
from dltypes.precision.block_list import UNREACHED
from dltypes.precision.calibration import Range, calibrate
from dltypes.precision.evaluation import BROKEN, Candidate, Evaluator
from dltypes.precision.graph import clone
from dltypes.precision.int4 import activations
from dltypes.precision.int4.matrices import INT8, Matrix, Setting, apply_blocks, matrices_of
from dltypes.precision.int4.rounding import GPTQ, local_errors, plainest, rounded, values_of
from dltypes.precision.int8 import ready_to_quantize
from dltypes.precision.options import Narrowing
from dltypes.precision.quantization import Int8Weights, quantizable_weights
from dltypes.precision.runner import Runner
from dltypes.precision.weights import float_constants
from dltypes.protocols import Array, Feeds
from dltypes.protocols.precision import Batch, Blocks
from dltypes.system.progress import progress
from dltypes.verify.budget import AIMS, LEAST_SHARE
from dltypes.verify.fidelity import Fidelity, of_outputs, total
from dltypes.verify.samples import hold_out

# For each weight, with its scales and zero points. The later ones are for a budget that needs them.
_BITS = (5.75, 6.5, 7.25)
# The smallest model is taken if it uses no more of the budget than this.
_NEGLIGIBLE = 0.05
_MAX_TRIALS = 256
# The multiplications and the batches of one trial.
_TRIAL_WORK, _TRIAL_BATCHES = 3e10, 4


class Int4Search:
    def __init__(
        self,
        reference: ir.Model,
        narrowing: Narrowing,
        interface: Mapping[str, DType],
        evaluator: Evaluator,
    ) -> None:
        self._wide, self._kept = ready_to_quantize(reference, narrowing.keep, interface)
        self._evaluator = evaluator
        self._costs: dict[Matrix, dict[Setting, float]] | None = None
        self._rounded: dict[tuple[Matrix, Setting], Blocks] = {}
        self._hessians: tuple[list[Matrix], dict[str, Array]] = [], {}
        self._int8 = Int8Weights()

    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        if self._costs is None:
            self._costs = self._measure(batches)
        # A mean over many rows varies less from sample to sample than the worst row does.
        budget, aim = self._evaluator.budget, 0.9 * aim / AIMS[0]
        plans = [_allocated(self._costs, bits) for bits in _BITS]
        smallest = _allocated(self._costs, 0)
        if sum(self._costs[m][setting] for m, setting in smallest.items()) <= _NEGLIGIBLE:
            plans.insert(0, smallest)
        plans = [plan for plan in plans if _narrow_share(plan) >= LEAST_SHARE] or [smallest]
        for plan in plans:
            model = self._quantized(plan)
            progress(f"trying {_bits_per_weight(plan):.2f} bits for each weight")
            fidelity = self._evaluator.fidelity(model, self._judged)
            if budget.spent(fidelity) <= aim:
                break
        dtypes = {str(n.name): "int8 weights" for weight in self._others for n in weight.readers}
        dtypes |= {str(node.name): str(setting) for m, setting in plan.items() for node in m.nodes}
        size = sum(array.size for array in float_constants(self._wide).values())
        share = sum(m.array.size * len(m.copies) for m in plan) / max(size, 1)
        obstacle = "it has no matrix product or embedding table that is large enough"
        found = (self._wide, model, fidelity, share, self._ranges, self._reasons, dtypes)
        return Candidate(*found, obstacle=obstacle)

    def _measure(self, batches: Sequence[Batch]) -> dict[Matrix, dict[Setting, float]]:
        """The share of the budget that each setting of each matrix would use.

        The weights are fitted to some batches, and the settings are judged on the others.
        """
        self._fitted, judged = hold_out(batches)
        self._judged = judged or self._fitted
        progress("measuring the range of each tensor")
        self._ranges, self._reasons = calibrate(self._wide, batches), dict(self._kept)
        matrices = [m for m in matrices_of(self._wide) if self._is_free(m.nodes)]
        names = {name for matrix in matrices for name in matrix.copies}
        others = (weight for weight in quantizable_weights(self._wide) if weight.name not in names)
        self._others = [weight for weight in others if self._is_free(weight.readers)]
        if not matrices:
            return {}
        inputs = activations.sampled_rows(self._wide, matrices, self._judged)
        errors: dict[Matrix, dict[Setting, float]] = {}
        for window in activations.windows(self._wide, matrices):
            hessians = self._hessians_of(window)
            for matrix in window:
                progress(f"trying each way to round {matrix.name}", len(errors) / len(matrices))
                name = activations.input_of(self._wide, matrix) or ""
                errors[matrix] = local_errors(matrix, inputs.get(name), hessians.get(name))
        del inputs
        return {
            matrix: {
                setting: effect * error / (errors[matrix][plainest(matrix)] or 1)
                for setting, error in errors[matrix].items()
            }
            for matrix, effect in self._effects(matrices).items()
        }

    def _is_free(self, nodes: Sequence[ir.Node]) -> bool:
        """What the user keeps stays, and what no sample reached cannot be judged."""
        results = (x for node in nodes for x in floats(node.outputs))
        if not any(self._ranges.get(str(x.name), Range()).is_observed for x in results):
            self._reasons |= {str(node.name): UNREACHED for node in nodes}
            return False
        return not any(node.name in self._kept for node in nodes)

    def _effects(self, matrices: Sequence[Matrix]) -> dict[Matrix, float]:
        """Round each alone, in the plainest way. One session serves, as its weights are inputs."""
        run, budget = Runner(self._wide), self._evaluator.budget
        probes, effects = list(self._probes(run, matrices)), dict[Matrix, float]()
        step = math.ceil(len(matrices) / _MAX_TRIALS)
        for start in range(0, len(matrices), step):
            group, weights = matrices[start : start + step], {}
            progress(f"measuring what {group[0].name} costs in 4 bits", start / len(matrices))
            for matrix in group:
                values = values_of(rounded(matrix.array, plainest(matrix)), len(matrix.array))
                for name, is_transposed in matrix.copies.items():
                    weights[name] = np.ascontiguousarray(values.T if is_transposed else values)
            try:
                found = total(
                    of_outputs(expected, run(feeds, weights), feeds, (), budget.baseline)
                    for feeds, expected in probes
                )
            except RunError as error:
                found = Fidelity.faulty("", error.message)
            effects |= dict.fromkeys(
                group, min(budget.spent_on_average(found), BROKEN) / len(group)
            )
        return effects

    def _probes(self, run: Runner, matrices: Sequence[Matrix]) -> Iterator[tuple[Feeds, Feeds]]:
        """Batches that were not fitted to, with the outputs that are judged."""
        work, baseline = 0, self._evaluator.budget.baseline or {}
        unjudged = {name for name, own in baseline.items() if not (own.by_values or own.classes)}
        unjudged.update(self._evaluator.random)
        for batch in self._judged[:_TRIAL_BATCHES]:
            outputs = run(feeds := batch.load())
            yield feeds, {name: x for name, x in outputs.items() if name not in unjudged}
            shapes = (x.shape for x in outputs.values() if 1 < x.ndim < 4)
            rows = max((math.prod(shape[:-1]) for shape in shapes), default=1)
            if (work := work + rows * sum(m.array.size for m in matrices)) > _TRIAL_WORK:
                break

    def _hessians_of(self, window: list[Matrix]) -> dict[str, Array]:
        if window != self._hessians[0]:
            self._hessians = [], {}
            self._hessians = window, activations.hessians(self._wide, window, self._fitted)
        return self._hessians[1]

    def _quantized(self, plan: Mapping[Matrix, Setting]) -> ir.Model:
        keys = {
            matrix: (matrix, setting._replace(accuracy=INT8)) for matrix, setting in plan.items()
        }
        self._rounded = {key: self._rounded[key] for key in keys.values() if key in self._rounded}
        for window in activations.windows(self._wide, list(plan)):
            for matrix in (each for each in window if keys[each] not in self._rounded):
                progress(f"rounding {matrix.name}", len(self._rounded) / len(plan))
                hessians = self._hessians_of(window) if plan[matrix].method == GPTQ else {}
                hessian = hessians.get(activations.input_of(self._wide, matrix) or "")
                self._rounded[keys[matrix]] = rounded(matrix.array, plan[matrix], hessian)
        model = clone(self._wide)
        apply_blocks(model, {m: (setting, self._rounded[keys[m]]) for m, setting in plan.items()})
        self._int8.apply(model, self._others, folds=True)
        return model


def _allocated(
    costs: Mapping[Matrix, Mapping[Setting, float]], bits: float
) -> dict[Matrix, Setting]:
    """From the smallest settings on, take the step that gains most for each bit, while one fits."""
    plan = {m: min(own, key=lambda s: (m.bits(s), own[s])) for m, own in costs.items()}
    left = sum(bits * matrix.array.size - matrix.bits(plan[matrix]) for matrix in plan)
    matrices, steps = list(plan), list[tuple[float, int, Setting]]()

    def offer(index: int) -> None:
        matrix = matrices[index]
        own, now = costs[matrix], plan[matrix]
        extra = {setting: matrix.bits(setting) - matrix.bits(now) for setting in own}
        gains = [((own[s] - own[now]) / extra[s], index, s) for s in own if 0 < extra[s] <= left]
        if gains and min(gains)[0] < 0:
            heapq.heappush(steps, min(gains))

    for index in range(len(matrices)):
        offer(index)
    while steps:
        _, index, setting = heapq.heappop(steps)
        matrix = matrices[index]
        if (extra := matrix.bits(setting) - matrix.bits(plan[matrix])) <= left:
            plan[matrix], left = setting, left - extra
        offer(index)
    return plan


def _bits_per_weight(plan: Mapping[Matrix, Setting]) -> float:
    return sum(m.bits(setting) for m, setting in plan.items()) / max(
        sum(m.array.size for m in plan), 1
    )


def _narrow_share(plan: Mapping[Matrix, Setting]) -> float:
    narrow = sum(matrix.array.size for matrix, setting in plan.items() if setting.bits == 4)
    return narrow / max(sum(matrix.array.size for matrix in plan), 1)
