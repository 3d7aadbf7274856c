"""Sensitivity analysis: find, by bisection, the nodes whose rounding spoils a 16-bit model."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from dltypes.ir.nodes import nodes_of, op_of
from dltypes.precision.block_list import BlockList, ancestors, cast_to_integers
from dltypes.precision.casts import Converter
from dltypes.precision.evaluation import BROKEN, Evaluator
from dltypes.precision.graph import original_name
from dltypes.precision.layers import sample_activations
from dltypes.precision.weights import reads_weight
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress

# Runs for each of two stages: among all nodes, and then among those with weights.
_MAX_TRIALS, _MAX_OPTIONAL_TRIALS = 80, 40
_STEPS = ("Ceil", "Floor", "Round")


class Sensitivity:
    def __init__(self, converter: Converter, bounds: Collection[str], evaluator: Evaluator) -> None:
        self._converter, self._bounds, self._evaluator = converter, bounds, evaluator
        self._nodes = {str(node.name): node for node in nodes_of(converter.model.graph)}
        # Stretches of nodes, and how much of the budget each uses when it alone is narrow.
        self._parts: list[tuple[float, list[str]]] = []
        self._probe: Batch | None = None
        self._trials = 0
        self._is_spread = False

    def discontinuities(self, model: ir.Model, probe: Batch, blocked: BlockList) -> BlockList:
        """Block what leads to a size that changed, since the least rounding there can change it."""
        feeds, reference = probe.load(), self._converter.model
        exact, rounded = sample_activations(reference, feeds), sample_activations(model, feeds)
        before_integers = set(ancestors(cast_to_integers(reference)))
        made = {x: node for node in reference.graph for x in node.outputs}
        for x, node in made.items():
            if x.name not in exact or x.name not in rounded:
                continue
            (size, values), (other_size, others) = exact[x.name], rounded[x.name]
            is_step = op_of(node) in _STEPS and node in before_integers
            if size != other_size or (is_step and not np.array_equal(values, others, True)):
                what = f"`{original_name(x)}`" if is_step else f"the size of `{original_name(x)}`"
                names = (str(each.name) for each in ancestors([x], through_shapes=True))
                return {name: f"it decides {what}" for name in names if name not in blocked}
        return {}

    def sensitive_nodes(
        self, probe: Batch, blocked: BlockList, excess: float, is_optional: bool
    ) -> BlockList:
        """Return the nodes to keep in float32, if the error is `excess` times too large."""
        limit = _MAX_OPTIONAL_TRIALS if is_optional else _MAX_TRIALS
        if self._probe is None or (probe is not self._probe and self._trials < limit):
            self._probe = probe
            self._parts = [self._trial([name for name in self._nodes if name not in blocked])]
        goal, reasons = 0.9 * self._total() / min(excess, BROKEN), BlockList()
        while self._parts and (not reasons or self._total() > goal):
            self._parts.sort(key=lambda part: (part[0], len(part[1])))
            spent, names = self._parts.pop()
            if len(names) > 1 and self._trials < limit:
                half = len(names) // 2
                self._parts += [self._trial(names[:half]), self._trial(names[half:])]
                continue
            if len(names) > 1 and not self._is_spread:
                self._is_spread, self._probe, self._trials = True, None, 0
                light = (name for name, node in self._nodes.items() if not reads_weight(node))
                spread = "the error is spread over many nodes, and it has no weights"
                if found := dict.fromkeys((n for n in light if n not in blocked), spread) | reasons:
                    return found
                return self.sensitive_nodes(probe, blocked, excess, is_optional)
            company = f" and {len(names) - 1} nodes near it" if len(names) > 1 else ""
            effect = "breaks an output" if spent >= BROKEN else f"uses {spent:.0%} of the budget"
            reasons |= dict.fromkeys(names, f"rounding it{company} {effect}")
        return reasons

    def _total(self) -> float:
        return sum(spent for spent, _ in self._parts)

    def _trial(self, names: list[str]) -> tuple[float, list[str]]:
        assert self._probe is not None
        self._trials += 1
        progress(f"looking for the sensitive nodes: trial {self._trials}")
        model = self._converter.convert(self._nodes.keys() - names, {}, self._bounds)
        return self._evaluator.cost(model, self._probe), names
