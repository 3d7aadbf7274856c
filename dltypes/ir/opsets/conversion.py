"""Take a model to another opset. Downwards that goes one opset at a time, so that each rule sees
only one change to its op, and the model is valid whenever its types are inferred again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common as passes

from dltypes.ir.builder import unused_name
from dltypes.ir.nodes import known, nodes_of, subgraphs_of, values_of
from dltypes.ir.opsets import quantization  # noqa: F401  (it adds rules)
from dltypes.ir.opsets.change import Change, Facts, Results, Unconvertible, int64
from dltypes.ir.opsets.definitions import by_definition, upgraded
from dltypes.ir.opsets.downgrades import RETYPING, downgraded, unadmitted
from dltypes.ir.opsets.expansions import EXPANSIONS
from dltypes.ir.opsets.schemas import have_same_form, schema_at
from dltypes.ir.opsets.widening import Widening, cast_of_packed_weight, widened, widenings

# Definitions use other defined ops, but not deeply.
_MAX_ROUNDS = 8


class Obstacle(NamedTuple):
    """A node that an opset cannot express. `form` is what it has that is the cause, if anything."""

    node: ir.Node
    form: str
    # The nearest opset that can.
    opset: int


class Converter:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._model, self._facts = model, facts
        self.is_changed = False
        self._taken: set[str] = set()

    def to_opset(self, opset: int) -> list[Obstacle]:
        """If there are any, the model is left at an opset on the way."""
        if self._opset != opset:
            self.inline_functions()
        if self._opset < opset:
            return self._upgrade(opset)
        while self._opset > opset:
            if obstacles := self._step_down():
                return obstacles
        return []

    def inline_functions(self) -> bool:
        """False if there are none."""
        if had_any := bool(self._model.functions):
            passes.InlinePass()(self._model)
            self._model.functions.clear()
            self.is_changed = True
        self._taken |= make_names_unique(self._model)
        return had_any

    def replace(
        self, nodes: Iterable[ir.Node], accepts: Callable[[ir.Node, Widening], bool]
    ) -> bool:
        """Put equivalents in the place of nodes that a runtime lacks. False if there are none."""
        changes = []
        for node in nodes:
            constants = self._tried(node, _with_constant_inputs)
            found = (w for w in widenings(self._change(node)) if accepts(node, w))
            changes.append(constants or self._equivalent(node, next(found, None)))
        return self._apply([*filter(None, changes)])

    @property
    def _opset(self) -> int:
        return self._model.opset_imports[""]

    def _change(self, node: ir.Node, opset: int | None = None) -> Change:
        return Change(node, opset or self._opset, self._facts, self._taken)

    def _standard_nodes(self) -> Iterator[ir.Node]:
        return (node for node in nodes_of(self._model.graph) if not node.domain)

    def _step_down(self) -> list[Obstacle]:
        opset = self._opset
        for _ in range(_MAX_ROUNDS):
            changes, equivalents, obstacles = [], [], []
            for node in self._standard_nodes():
                schema = schema_at(node.op_type, opset)
                if schema is None or schema.since_version < opset:
                    continue
                new, widening = self._change(node, opset - 1), None
                try:
                    if (node.op_type, opset) not in RETYPING and (dtypes := unadmitted(new)):
                        widening = next(widenings(new), None)
                        raise Unconvertible(dtypes)
                    if (results := downgraded(new)) is not None:
                        changes.append(new.ending_in(results))
                except Unconvertible as error:
                    obstacles.append(Obstacle(node, str(error), opset))
                    equivalents.append(self._equivalent(node, widening))
            # An equivalent is at this opset still, so its nodes are gone through too.
            if not self._apply([*filter(None, equivalents)]):
                break
        if not obstacles:
            self._apply(changes)
            self._model.opset_imports[""] = opset - 1
        return obstacles

    def _upgrade(self, opset: int) -> list[Obstacle]:
        # ONNX's converter does not know that its scale has changed.
        redefined = [n for n in self._standard_nodes() if n.op_type == "GroupNormalization"]
        if self._opset < 21 <= opset:
            self._apply([*filter(None, (self._equivalent(node) for node in redefined))])
        changes, obstacles = [], []
        for node in self._standard_nodes():
            is_known = schema_at(node.op_type, self._opset) is not None
            if not is_known or have_same_form(node.op_type, self._opset, opset):
                continue
            new = self._change(node)
            try:
                if subgraphs_of(node):
                    raise Unconvertible("this form")
                changes.append(new.ending_in(upgraded(new, opset)))
            except Unconvertible as error:
                obstacles.append(Obstacle(node, str(error), self._opset))
        if not obstacles:
            self._apply(changes)
            self._model.opset_imports[""] = opset
        return obstacles

    def _equivalent(self, node: ir.Node, widening: Widening | None = None) -> Change | None:
        if widening:
            return self._tried(node, lambda new: widened(new, widening))
        rules = (EXPANSIONS.get(node.op_type), cast_of_packed_weight, by_definition)
        return next(filter(None, (self._tried(node, rule) for rule in rules if rule)), None)

    def _tried(self, node: ir.Node, rule: Callable[[Change], Results | None]) -> Change | None:
        with suppress(Unconvertible):
            if (results := rule(new := self._change(node))) is not None:
                return new.ending_in(results)
        return None

    def _apply(self, changes: Sequence[Change]) -> bool:
        for change in changes:
            change.apply()
        if changes:
            _forget_dropped_readers(self._model)
            _remove_unused(self._model)
            self.is_changed = True
        return bool(changes)


def _with_constant_inputs(new: Change) -> Results | None:
    """Axes that other nodes compute from constants, where a parser wants the constant itself."""
    inputs = list(new.node.inputs)
    for index, value in enumerate(inputs):
        found = new.facts(value) if index and value and known(value) is None else None
        if found and found.integers is not None and str(found.dtype) == "int64":
            dims = [dim or 0 for dim in found.dims or ()]
            inputs[index] = new.literal(int64(found.integers).reshape(dims))
    return new.repeat(*inputs) if new.pending and not subgraphs_of(new.node) else None


def _forget_dropped_readers(model: ir.Model) -> None:
    """The nodes of a change that was not applied still count as users of their inputs."""
    for value in values_of(model.graph).values():
        for node, index in value.uses():
            if node.graph is None:
                node.replace_input_with(index, None)


def _remove_unused(model: ir.Model) -> None:
    """RemoveUnusedNodesPass would also drop outputs, by the schemas of one opset."""
    for node in reversed(list(nodes_of(model.graph))):
        is_used = any(value.uses() or value.is_graph_output() for value in node.outputs)
        if not is_used and node.graph is not None and not subgraphs_of(node):
            node.graph.remove(node, safe=True)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def make_names_unique(model: ir.Model) -> set[str]:
    """Two subgraphs may use one name, and facts go by name. Returns those of values and nodes."""
    main = model.graph
    values = dict.fromkeys([*main.inputs, *main.outputs])
    for graph in model.graphs():
        values |= dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        values |= dict.fromkeys(value for node in graph for value in node.outputs)
    taken = {str(value.name) for value in values} | {str(n.name) for n in nodes_of(main)}
    used = set()
    for value in (value for value in values if value.name):
        if value.name in used:
            value.name = unused_name(str(value.name), taken)
        used.add(value.name)
    return taken
