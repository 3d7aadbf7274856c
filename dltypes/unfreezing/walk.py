"""Go through a graph once with its dims freed, and let each node's rules mend its constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from dltypes.formats.onnx import graph as onnx_graph
from dltypes.formats.onnx.graph import Function, Graph, Model, names_read
from dltypes.inference.facts import Allowance
from dltypes.inference.node import Fails, Node
from dltypes.inference.problems import Problems
from dltypes.inference.values import Unknown, Value, size_of
from dltypes.inference.walk import Scope, Walk
from dltypes.symbolic.constraint import FALSE, Constraint, comparisons_in, conjuncts, substituted
from dltypes.symbolic.dim import Expr, symbol, symbols_of
from dltypes.unfreezing import rules  # noqa: F401  (it fills the table)
from dltypes.unfreezing.constants import Constants
from dltypes.unfreezing.dims import FreedDims
from dltypes.unfreezing.edits import Conflict, Plan, Rows
from dltypes.unfreezing.facts import TracedFacts
from dltypes.unfreezing.rules.batches import mixes_rows
from dltypes.unfreezing.rules.stretching import table_hint
from dltypes.unfreezing.tracking import EXPORT_AGAIN, RULES, Tracking

# From the second on, these ops' operands are shapes, axes or bounds. All of the others' are.
_SHAPED = """AffineGrid Col2Im CumSum Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK
Trilu Unsqueeze Upsample""".split()
_MADE_FROM_SHAPES = ("ConstantOfShape", "Range")
_UNFOLDED_NODES = 300_000


class Unfreezing(Walk):
    """`chosen` has the answers that earlier walks have left to try."""

    def __init__(
        self, model: Model, freed: FreedDims, constants: Constants, chosen: Mapping[Hashable, int]
    ) -> None:
        facts = TracedFacts(
            freed, Allowance(forks=0, nodes=len(model.graph.nodes) + _UNFOLDED_NODES)
        )
        super().__init__(model, facts, Problems())
        self.tracking = Tracking(facts, constants, chosen)
        self._shapes = _read_as_shapes(model.graph)
        self._nodes: dict[onnx_graph.Node | None, Node] = {}
        # The tensors that are computed from the values of a batch.
        self._from_rows = {n for n, s in freed.signature.inputs.items() if freed.batch in s.symbols}

    @property
    def progress(self) -> int:
        return len(self._nodes)

    def plan(self) -> Plan:
        """Raises Conflict."""
        freed, graph = self.tracking.freed, self.model.graph
        inputs = {
            name: Value(
                spec.dtype,
                None
                if spec.rank is None
                else tuple(d for d in spec.shape or () if isinstance(d, int | Expr)),
                from_data=True,
            )
            for name, spec in freed.signature.inputs.items()
        }
        outputs = self.run_graph(graph, Scope(inputs, self.model.opsets))
        edits, assumptions = self.tracking.finish()
        named = zip((port.name for port in graph.outputs), outputs, strict=True)
        rows = dict(pair for name, value in named for pair in self._rows(name, value))
        return Plan(freed, edits, rows, assumptions)

    def need(self, node: Node, condition: Constraint, reason: str) -> None:
        facts = self.tracking.facts
        for part in conjuncts([condition]):
            if not facts.is_traced(part):
                facts.assume(part)
            elif not facts.solve(part):
                if self._supposed is None or facts.decide(part):
                    raise self._conflict(node, part)
                super().need(node, FALSE, reason)  # A branch that never ran is an assertion.

    def _conflict(self, node: Node, need: Constraint) -> Conflict:
        tracking, facts = self.tracking, self.tracking.facts
        met: Constraint = next(filter(facts.decide, comparisons_in(need)), need)
        settled = substituted(met, {name: facts.settled(symbol(name)) for name in met.symbols})
        dims = tuple(map(symbol, sorted(settled.symbols)))
        operands = [x for x in node.inputs if x and x.dims is not None]
        fixed = [x for x in operands if x.dims and not settled.symbols & facts.freed_in(*x.shape)]
        weights = [x for x in fixed if not x.from_data and not (x.is_index and x.rank == 1)]
        cause = f"the node only runs at `{settled}`" if dims else "the node fails at other sizes"
        if weights:
            largest = max(weights, key=lambda x: facts.old(size_of(x.shape)) or 0)
            shape = [facts.old(dim) for dim in largest.shape]
            cause = f"a weight of shape {shape} only fits `{settled}`"
            is_table = node.op in ("Add", "Mul") and largest.is_stored
            return tracking.conflict(
                node, dims, cause, table_hint(tracking, dims) if is_table else EXPORT_AGAIN
            )
        hint = EXPORT_AGAIN
        if len(tracking.freed.signature.inputs) > 1 and len(operands) > 1:
            hint = f"if another input has that dim, give it the same name there; or else {hint}"
        return tracking.conflict(node, dims, cause, hint)

    def _apply(self, node: Node, function: Function | None) -> list[Any]:
        tracking, stored = self.tracking, node.stored
        # A function's nodes serve each of its calls, so they cannot be changed for one.
        if node.scope.depth:
            return super()._apply(node, function)
        self._nodes[stored] = node
        is_fixed = not any(
            x and (x.from_data or any(map(symbols_of, x.dims or ()))) for x in node.inputs
        )
        first = node.inputs[0] if node.op in ("Gather", "Slice") and node.inputs else None
        reads_sizes = first and first.producer and first.producer.op == "Shape"
        if reads_sizes or (is_fixed and not self._shapes.isdisjoint(stored.outputs)):
            tracking.shape_nodes.add(stored)
        for rule in RULES.get(node.op, ()) if not (function or stored.domain) else ():
            try:
                if (result := rule(tracking, node)) is not None:
                    return [result]
            except (Unknown, Fails):  # Inference meets the same, and the proof reports it.
                continue
        return super()._apply(node, function)

    def _run_node(self, stored: onnx_graph.Node, graph: Graph, scope: Scope) -> None:
        super()._run_node(stored, graph, scope)
        if scope.depth:
            return
        tracking, facts = self.tracking, self.tracking.facts
        if stored.op not in ("Shape", "Size") and not self._from_rows.isdisjoint(
            names_read(stored)
        ):
            self._from_rows.update(stored.outputs)
        for name in filter(None, stored.outputs):
            value = scope.values[name]
            if tracking.freed.batch and sum(map(facts.has_batch, value.dims or ())) > 1:
                raise mixes_rows(tracking, self._nodes[stored])
            if value.is_index:
                tracking.counted[name] = self._counted(stored, value)

    def _counted(self, stored: onnx_graph.Node, value: Value) -> frozenset[str]:
        tracking = self.tracking
        if value.items and all(isinstance(item, int | Expr) for item in value.items):
            return tracking.facts.freed_in(*value.items)
        names = stored.inputs[:1] if stored.op in _SHAPED else stored.inputs
        found = frozenset(name for own in names for name in tracking.counted.get(own, ()))
        if stored.op in _MADE_FROM_SHAPES:  # A length there says how many, and is no stride.
            return found & {tracking.freed.batch} if stored.op == "Range" else frozenset()
        return found

    def _rows(self, name: str, value: Value) -> Iterator[tuple[str, Rows | None]]:
        tracking, facts = self.tracking, self.tracking.facts
        for axis, dim in enumerate(value.dims or ()):
            if facts.has_batch(dim):
                factors = facts.factors(dim)
                before = factors[: [*map(facts.has_batch, factors)].index(True)]
                yield name, Rows(axis, facts.settled(size_of(before)))
                return
        if name not in self._from_rows:
            yield name, None
        elif value.dims is not None and not any(map(facts.is_lost, value.dims)):
            cause = f"the output `{name}` has no axis for it"
            raise mixes_rows(tracking, self._nodes[value.producer], cause)


def _all_nodes(graph: Graph) -> Iterator[onnx_graph.Node]:
    for node in graph.nodes:
        for inner in node.attributes.values():
            yield from _all_nodes(inner) if isinstance(inner, Graph) else ()
        yield node


def _read_as_shapes(graph: Graph) -> set[str]:
    """The tensors that shapes, axes and bounds are computed from."""
    found: set[str] = set()
    for node in reversed([*_all_nodes(graph)]):
        if node.op in _MADE_FROM_SHAPES or (
            node.op not in ("Shape", "Size") and not found.isdisjoint(node.outputs)
        ):
            found.update(filter(None, node.inputs))
        elif node.op in _SHAPED or node.op.startswith("Reduce"):
            found.update(filter(None, node.inputs[1:]))
    return found
