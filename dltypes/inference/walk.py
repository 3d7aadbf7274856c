"""Go through a graph once, for one case of the input sizes, and apply each node's rule."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from dltypes.core.ports import MAX_NESTING
from dltypes.core.spec import MAX_RANK
from dltypes.errors import SpecError
from dltypes.formats.onnx import graph as onnx_graph
from dltypes.formats.onnx.graph import Function, Graph, Model, Reference
from dltypes.formats.onnx.schemas import RANDOM_OPS
from dltypes.inference import fallback, rules  # noqa: F401  (`rules` fills the table)
from dltypes.inference.analysis import Need
from dltypes.inference.bounds import formula_of
from dltypes.inference.facts import Facts, is_tangled
from dltypes.inference.forms import check_form
from dltypes.inference.node import RULES, Fails, Node
from dltypes.inference.problems import Problems
from dltypes.inference.reach import hand_on
from dltypes.inference.typecheck import check_declared, output_dtypes
from dltypes.inference.values import Unknown, Value, constant
from dltypes.symbolic.constraint import (
    FALSE,
    Constraint,
    all_of,
    any_of,
    conjuncts,
    negate,
    simple_bound,
    substituted,
)
from dltypes.symbolic.dim import Dim
from dltypes.symbolic.simplify import implies, simplest

_MAX_NEEDS = 40
# Each layer of a stack may raise a minimum, which costs the solver little.
_MAX_BOUNDS = 160
_COUNTING_OPS = frozenset({"CumSum", "Range"})
_MIXING_OPS = frozenset("Add Concat Max Mul Sub Where".split())
_BOUNDING_OPS = frozenset("ArgMax ArgMin Clip Min Mod NonZero Shape Sign Size".split())
# What a rule raises on attributes or inputs of a form that no valid node has.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class Scope:
    values: MutableMapping[str, Value]
    opsets: Mapping[str, int]
    # In a function's body: the caller's attributes, and the node to blame if it is a standard op.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    caller: Node | None = None
    depth: int = 0


class Walk:
    def __init__(
        self, model: Model, facts: Facts, problems: Problems, declared: Sequence[Constraint] = ()
    ) -> None:
        """`declared` are the limits that the file records."""
        self.model, self.facts, self.problems = model, facts, problems
        self._declared = declared
        self.needs: list[Need] = []
        self.ordinary: dict[Constraint, None] = {}
        self.has_failed = False
        self.is_random = False
        # The outputs of each node of the model, and of the subgraphs and functions that it runs.
        self.results: dict[onnx_graph.Node, list[Value]] = {}
        self._supposed: list[Constraint] | None = None
        self._is_quiet = False

    def run_graph(self, graph: Graph, scope: Scope) -> list[Value]:
        """The scope holds the graph's inputs."""
        for weight in graph.weights:
            if weight.is_short:
                self.problems.short_weight(weight.name)
            if weight.name not in getattr(scope.values, "maps", [scope.values])[0]:
                scope.values[weight.name] = constant(weight)
        for stored in graph.nodes:
            self._run_node(stored, graph, scope)
        for output in graph.outputs:
            if output.name not in scope.values:
                self.problems.missing_output(output.name)
        return [self.current(scope.values.get(output.name) or Value()) for output in graph.outputs]

    def run_subgraph(self, node: Node, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        node.expect(len(inputs) == len(graph.inputs), "its subgraph takes other inputs")
        own = {port.name: value for port, value in zip(graph.inputs, inputs, strict=True)}
        values = ChainMap(own, node.scope.values)
        return self.run_graph(graph, replace(node.scope, values=values))

    def call(self, node: Node, function: Function, blame_caller: bool) -> list[Value]:
        if node.scope.depth >= MAX_NESTING:
            raise Unknown(f"functions call each other over {MAX_NESTING} levels deep")
        names = (port.name for port in function.body.inputs)
        given = dict(zip(names, [*node.inputs, *[None] * len(function.body.inputs)], strict=False))
        scope = Scope(
            given,  # type: ignore[arg-type]
            {**node.scope.opsets, **function.opsets},
            {**function.defaults, **node.attributes},
            node.scope.caller or (node if blame_caller else None),
            node.scope.depth + 1,
        )
        return self.run_graph(function.body, scope)

    @contextmanager
    def supposing(self, quiet: bool = False) -> Iterator[list[Constraint]]:
        """For a subgraph that may not run. Gives what it would need of the input sizes."""
        outer = self._supposed, self._is_quiet
        self._supposed, self._is_quiet = [], quiet or self._is_quiet
        try:
            with self.facts.supposing():
                yield self._supposed
        finally:
            self._supposed, self._is_quiet = outer

    def need(self, node: Node, condition: Constraint, reason: str) -> None:
        """Record what is not proved, and from here on take it to hold."""
        facts = self.facts
        for part in conjuncts([condition]):
            if facts.holds(part):
                continue
            if facts.holds(negate(part)):
                self._record(node, FALSE, reason)
                raise Fails
            if cases := self._on_either_branch(part):
                self.need(node, all_of(cases), reason)
            elif not part.symbols <= facts.inputs:
                self.doubt(node, None if facts.lost.isdisjoint(part.symbols) else "")
            elif self._is_spent(part):
                self.doubt(node, "the solver ran out of its budget")
            else:
                if self._supposed is None:
                    part = simplest(part, facts.known)
                self._record(node, part, reason)
            facts.assume(part)

    def _on_either_branch(self, part: Constraint) -> list[Constraint]:
        """What it means after each branch of an If, if the recorded limits cover both.

        Otherwise the caller may well pick the branch by the sizes, and no limit follows.
        """
        facts = self.facts
        open_sizes = part.symbols - facts.inputs
        if len(open_sizes) != 1 or (name := min(open_sizes)) not in facts.alternatives:
            return []
        cases = [substituted(part, {name: size}) for size in facts.alternatives[name]]
        given = [*facts.known, *self._declared]
        is_covered = all(case.symbols <= facts.inputs and implies(given, case) for case in cases)
        # Recorded limits that contradict what is known imply anything.
        return cases if is_covered and not facts.holds(negate(all_of(cases))) else []

    def doubt(self, node: Node, reason: str | None) -> None:
        """Something is left unchecked. With no reason, it is because values decide."""
        if not (self._is_quiet or self.has_failed):
            self.problems.unchecked(node.scope.caller or node, reason)

    def doubt_reach(self, node: Node, size: Dim, dim: Dim) -> None:
        """Indices that an op finds among `size` places are used on an axis of length `dim`."""
        if not (self._is_quiet or self.has_failed):
            message = f"its indices are found among {size} places, but it has only {dim}"
            hint = "give both tensors the same size, or test it on real data"
            self.problems.add("reach", node.scope.caller or node, "value-dependent", message, hint)

    def current(self, value: Value) -> Value:
        return value.with_symbols(self.facts.equalities) if self.facts.equalities else value

    def _is_spent(self, part: Constraint) -> bool:
        if is_tangled(part):
            return True
        others = sum(not simple_bound(need.constraint) for need in self.needs)
        is_full = len(self.needs) - others >= _MAX_BOUNDS and simple_bound(part)
        return bool(is_full) or others >= _MAX_NEEDS or self.facts.allowance.solver_steps <= 0

    def _record(self, node: Node, constraint: Constraint, reason: str) -> None:
        if self._supposed is not None:
            self._supposed.append(constraint)
        elif not self.has_failed:
            self.has_failed = constraint == FALSE
            elsewhere = negate(all_of(self.facts.choices))
            self.needs.append(Need(any_of([constraint, elsewhere]), node.site(), reason))

    def _run_node(self, stored: onnx_graph.Node, graph: Graph, scope: Scope) -> None:
        inputs: list[Value | None] = []
        for name in stored.inputs:
            value = scope.values.get(name)
            if value is None and name and name not in scope.values:
                self.problems.missing_input(stored, name)
                value = Value()
            inputs.append(value and self.current(value))
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = Node(self, scope, stored, _resolved(stored.attributes, scope.arguments), inputs)
        function = self.model.functions.get((stored.domain, stored.op, stored.overload))
        dtypes = [None] * len(stored.outputs) if function else output_dtypes(node, self.problems)
        results = self._apply(node, function) if dtypes is not None else []
        is_random = stored.op in RANDOM_OPS
        self.is_random |= is_random
        from_data = is_random or (
            stored.op not in ("Shape", "Size") and any(v and v.from_data for v in inputs)
        )
        counts = _counts(stored.op, inputs)
        is_plain = len(results) == 1 and not (function or stored.domain)
        outputs = []
        for index, name in enumerate(stored.outputs):
            result = results[index] if index < len(results) else Value()
            value = replace(result) if isinstance(result, Value) else Value(None, tuple(result))
            if len(value.dims or ()) > MAX_RANK or not all(map(_is_size, value.dims or ())):
                value = Value(value.dtype)
            value.dtype = (dtypes and dtypes[index]) or value.dtype
            value.from_data |= from_data and stored.op != "CastLike"
            value.counts |= counts and value.dtype is not None and value.dtype.kind == "integer"
            value.producer = stored
            value.formula = formula_of(node) if is_plain else None
            if name:
                check_declared(node, value, graph.declared.get(name), self.problems)
                scope.values[name] = value
                outputs.append(value)
        if scope.caller is None:
            self.results[stored] = outputs

    def _apply(self, node: Node, function: Function | None) -> list[Any]:
        self.facts.allowance.nodes -= 1
        found = RULES.get((node.stored.domain, node.op))
        try:
            if self.facts.allowance.nodes < 0:
                raise Unknown("its functions and loops unfold to too many nodes")
            if function:
                return self.call(node, function, blame_caller=False)
            check_form(node)
            results = found(node, *node.inputs) if found else fallback.infer(node)
            results = results if isinstance(results, list) else [results]
            if node.inputs and (first := node.inputs[0]) and first.reach:
                results = [x if isinstance(x, Value) else Value(None, tuple(x)) for x in results]
                hand_on(node, first, results)
            return results
        except Fails:
            pass
        except Unknown as unknown:
            self.doubt(node, str(unknown))
        except SpecError:
            self.doubt(node, "its dims are too complex")
        except _MALFORMED as error:
            self.doubt(node, f"it has a form that dltypes does not know ({error!r})")
        return []


def _counts(op: str, inputs: Sequence[Value | None]) -> bool:
    sources = inputs if op in _MIXING_OPS else inputs[:1]
    return op in _COUNTING_OPS or (op not in _BOUNDING_OPS and any(x and x.counts for x in sources))


def _is_size(dim: Any) -> bool:
    return not isinstance(dim, int) or 0 <= dim < 1 << 63


def _resolved(attributes: dict[str, Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    if not any(isinstance(value, Reference) for value in attributes.values()):
        return attributes
    return {
        name: arguments[value.name] if isinstance(value, Reference) else value
        for name, value in attributes.items()
        if not isinstance(value, Reference) or value.name in arguments
    }
