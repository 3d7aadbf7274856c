"""Every node that a runtime has to load, with the types that reach it.

Inference follows the branches that run. A runtime loads the others too, so this goes into all.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, input_domain
from dltypes.core.spec import TensorSpec
from dltypes.formats.onnx import graph as onnx_graph
from dltypes.formats.onnx.graph import Function, Graph, Model
from dltypes.formats.onnx.schemas import RANDOM_OPS
from dltypes.inference.analysis import Site
from dltypes.inference.facts import Allowance, Facts
from dltypes.inference.node import Node
from dltypes.inference.problems import Problems
from dltypes.inference.values import Value, small_count
from dltypes.inference.walk import Scope, Walk
from dltypes.symbolic.dim import Expr

# Beyond the graph's own, for the bodies of functions and the rounds of loops.
_UNFOLDED_NODES = 300_000

T = TypeVar("T")
_Uses = dict[onnx_graph.Node, "Use"]
# The dtypes of the outputs of an op that only a runtime defines.
OutputTypes = Callable[["Use"], Sequence[DType | None]]


@dataclass(eq=False)
class Use:
    """A node in its place: a function's node has one for each call. None is an absent value."""

    stored: onnx_graph.Node
    opset: int
    attributes: Mapping[str, Any]
    inputs: list[Value | None]
    # For each input, whether it is the same on every run.
    fixed: list[bool]
    name: str
    within: str
    is_local_call: bool
    outputs: list[Value | None] = field(default_factory=list)
    node: Node | None = None
    in_subgraphs: _Uses = field(default_factory=dict)
    # Of the function that it calls or that defines it, once that has been gone through.
    body: _Uses | None = None

    @property
    def op(self) -> str:
        return self.stored.op

    @property
    def title(self) -> str:
        return f"{self.stored.domain}::{self.op}".removeprefix("::")

    @property
    def is_constant(self) -> bool:
        return all(self.fixed) and self.op not in RANDOM_OPS and not self.in_subgraphs

    @property
    def is_shape_arithmetic(self) -> bool:
        made = [value for value in self.outputs if value]
        return all(not v.from_data and small_count(v.dims) is not None for v in made)

    @property
    def types(self) -> str:
        given, made = (
            ", ".join(dict.fromkeys(type_name(value) for value in values if value))
            for values in (self.inputs, self.outputs)
        )
        return f"{given} to {made}" if given and made != given else made

    def attribute(self, name: str, default: T) -> T:
        """A file may store any kind of value under any name; another kind counts as none."""
        given = self.attributes.get(name)
        return given if isinstance(given, type(default)) else default

    def listed(self, name: str) -> tuple[Any, ...]:
        return self.attribute(name, ())

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def finding(self, code: str, message: str, hint: str) -> Finding:
        action = f"{self.title} at opset {self.opset}, {self.types}{self.within}"
        return Site(self.name, action, self.stored.source_line()).finding(code, message, hint)


def type_name(value: Value) -> str:
    name = value.dtype.name if value.dtype else "an unknown dtype"
    return name if value.length is None else f"a sequence of {name}"


def every(uses: Sequence[Use]) -> Iterator[Use]:
    """With those in subgraphs and in the model's own functions."""
    for use in uses:
        yield use
        yield from every([*use.in_subgraphs.values()])
        if use.is_local_call:
            yield from every([*(use.body or {}).values()])


class Survey(Walk):
    """`uses` has the nodes of the main graph."""

    def __init__(
        self, model: Model, signature: Signature, output_types: OutputTypes = lambda _: ()
    ) -> None:
        allowance = Allowance(nodes=len(model.graph.nodes) + _UNFOLDED_NODES)
        domain = input_domain(signature, with_assumed=False)
        super().__init__(model, Facts(signature.symbols, domain, allowance), Problems())
        self._output_types = output_types
        self._weights: set[str] = set()
        self._fixed: set[object] = set()
        self._found: _Uses = {}
        self._outer: Use | None = None
        self._prefix = self._within = ""
        inputs = {name: self._given(spec) for name, spec in signature.inputs.items()}
        self.outputs = self.run_graph(model.graph, Scope(inputs, model.opsets))
        self.uses = list(self._found.values())

    def run_graph(self, graph: Graph, scope: Scope) -> list[Value]:
        self._weights.update(weight.name for weight in graph.weights)
        return super().run_graph(graph, scope)

    def call(self, node: Node, function: Function, blame_caller: bool) -> list[Value]:
        use, body = self._outer, _Uses()
        assert use is not None
        self._found, self._prefix = body, f"{use.name}/"
        self._within = f", in the function {use.title}"
        results = super().call(node, function, blame_caller)
        use.body = body
        return results

    def _run_node(self, stored: onnx_graph.Node, graph: Graph, scope: Scope) -> None:
        inputs = [scope.values.get(name) if name else None for name in stored.inputs]
        use = self._found[stored] = Use(
            stored,
            scope.opsets.get(stored.domain, 1),
            stored.attributes,
            inputs,
            list(map(self._is_fixed, stored.inputs, inputs)),
            self._prefix + stored.label,
            self._within,
            (stored.domain, stored.op, stored.overload) in self.model.functions,
        )
        with self.inside(use):
            super()._run_node(stored, graph, scope)
            use.outputs = [scope.values[name] if name else None for name in stored.outputs]
            dtypes = self._enter_skipped(use, scope) or self._output_types(use)
        for value, dtype in zip(use.outputs, dtypes, strict=False):
            if value and value.dtype is None:
                value.dtype = dtype
        if use.is_constant:
            self._fixed.update(value.token for value in use.outputs if value)

    def _apply(self, node: Node, function: Function | None) -> list[Any]:
        assert self._outer is not None
        self._outer.node, self._outer.attributes = node, node.attributes
        return super()._apply(node, function)

    @contextmanager
    def inside(self, use: Use) -> Iterator[None]:
        """The nodes that are gone through meanwhile belong to this one."""
        before = self._outer, self._found, self._prefix, self._within
        self._outer, self._found = use, use.in_subgraphs
        self._within = f", in a subgraph of {use.name}"
        try:
            yield
        finally:
            self._outer, self._found, self._prefix, self._within = before

    def _enter_skipped(self, use: Use, scope: Scope) -> list[DType | None]:
        """Go into each subgraph that the op's rule did not. Gives the dtypes of its results."""
        dtypes: list[DType | None] = []
        for graph in use.attributes.values() if not use.is_local_call else ():
            if isinstance(graph, Graph) and not use.in_subgraphs.keys() >= set(graph.nodes):
                own = {
                    port.name: Value(
                        port.dtype or (use.input(index) or Value()).dtype,
                        length=self.facts.fresh("length", lost=False) if port.sequence else None,
                        from_data=True,
                    )
                    for index, port in enumerate(graph.inputs)
                }
                self._found = use.in_subgraphs
                with self.supposing(quiet=True):
                    inner = replace(scope, values=ChainMap(own, scope.values))
                    # A loop's body gives its condition first.
                    dtypes = [v.dtype for v in self.run_graph(graph, inner)][-len(use.outputs) :]
        return dtypes

    def _is_fixed(self, name: str, value: Value | None) -> bool:
        if value is None or value.token in self._fixed:
            return True
        if value.from_data:
            return False
        is_weight = value.producer is None and name in self._weights
        is_known = value.items is not None and all(type(x) in (int, float) for x in value.items)
        if is_weight or is_known:
            self._fixed.add(value.token)
        return is_weight or is_known

    def _given(self, spec: TensorSpec) -> Value:
        if spec.sequence:
            return Value(spec.dtype, length=self.facts.fresh("length", lost=False), from_data=True)
        dims = tuple(dim for dim in spec.shape or () if isinstance(dim, int | Expr))
        return Value(spec.dtype, None if spec.rank is None else dims, from_data=True)


def untyped(uses: Sequence[Use]) -> list[Finding]:
    """One note for all the nodes whose op was checked, but not their dtypes."""
    if not uses:
        return []
    count = f" (at {len(uses):,} nodes)" if len(uses) > 1 else ""
    message = f"a dtype is not known, so only the op was checked{count}"
    hint = "store the types of the graph's values in it, or load it in the target"
    return [uses[0].finding("target-unchecked", message, hint)]
