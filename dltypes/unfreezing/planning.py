"""Search for the edits that free a graph's dims, over the choices that its constants leave."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from dltypes.core.finding import Finding
from dltypes.formats.onnx.graph import Model
from dltypes.inference.analysis import Site
from dltypes.unfreezing.constants import Constants
from dltypes.unfreezing.dims import FreedDims
from dltypes.unfreezing.edits import Conflict, Plan, RowOffsets, Stretch
from dltypes.unfreezing.tracking import NEWER_OPSET, Choice
from dltypes.unfreezing.walk import Unfreezing

# In nodes and in walks, so that the answer does not depend on the machine.
_MAX_NODES, _MIN_WALKS = 100_000, 16
# It has Range, with which positions and masks are computed.
_COUNTING_OPSET = 11


def plan_edits(model: Model, freed: FreedDims, constants: Constants) -> Plan:
    """Raises Conflict."""
    for name in freed.lengths:
        if (size := freed.traced[name]) < 2:
            message = (
                f"`{name}` cannot be freed: it was exported at size {size}, where a position or a "
                "mask leaves no trace in the graph"
            )
            hint = (
                "leave it fixed, or export the model at a larger size; if it is a batch, name it so"
            )
            raise Conflict(Finding("cannot-unfreeze", message, hint))
    search = _Search(model, freed, constants)
    plan, choices = search.solve({})
    _require_unique(search, plan, choices)
    for edit in plan.edits if model.opsets.get("", 0) < _COUNTING_OPSET else ():
        if isinstance(edit.change, Stretch | RowOffsets):
            message = f"a constant of the old size cannot be computed at opset {model.opsets['']}"
            raise Conflict(
                Site(edit.node.label, edit.node.op).finding("cannot-unfreeze", message, NEWER_OPSET)
            )
    return plan


class _Search:
    def __init__(self, model: Model, freed: FreedDims, constants: Constants) -> None:
        self._model, self._freed, self._constants = model, freed, constants
        self._nodes_left = max(_MAX_NODES, _MIN_WALKS * len(model.graph.nodes))

    @property
    def is_spent(self) -> bool:
        return self._nodes_left <= 0

    def solve(self, fixed: Mapping[Hashable, int]) -> tuple[Plan, dict[Hashable, Choice]]:
        """Backtrack over the choices that are not `fixed`. Raises the latest node's conflict."""
        chosen, symbols = dict(fixed), frozenset[str]()
        conflicts: list[tuple[int, Conflict]] = []
        while True:
            walk = Unfreezing(self._model, self._freed, self._constants, chosen)
            try:
                return walk.plan(), walk.tracking.choices
            except Conflict as conflict:
                conflicts.append((walk.progress, conflict))
                symbols |= conflict.symbols or self._freed.names
            finally:
                self._nodes_left -= max(walk.progress, _MIN_WALKS)
            made = [(key, each) for key, each in walk.tracking.choices.items() if key not in fixed]
            while made and not _is_worth_changing(made[-1][1], symbols):
                made.pop()
            if not made or self.is_spent:
                raise max(conflicts, key=lambda pair: pair[0])[1]
            chosen = {**fixed, **{key: each.taken for key, each in made}}
            chosen[made[-1][0]] += 1


def _is_worth_changing(choice: Choice, symbols: frozenset[str]) -> bool:
    is_related = not choice.symbols or not choice.symbols.isdisjoint(symbols)
    return is_related and choice.taken + 1 < choice.options


def _require_unique(search: _Search, plan: Plan, choices: Mapping[Hashable, Choice]) -> None:
    """No run can tell two ways to free a length apart, so there must be only one."""
    before: dict[Hashable, int] = {}
    for key, choice in choices.items():
        for option in range(choice.taken + 1, choice.options):
            if choice.ambiguity is None:
                break
            try:
                is_same = search.solve({**before, key: option})[0].edits == plan.edits
            except Conflict:
                is_same = not search.is_spent
            if not is_same:
                raise Conflict(choice.ambiguity)
        before[key] = choice.taken
