"""The ONNX graphs under construction, and the symbolic sizes that their nodes compute."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from dltypes.ir import builder
from dltypes.protocols import Array
from dltypes.symbolic.constraint import FALSE, TRUE, Constraint, at_least, negate
from dltypes.symbolic.dim import Atom, Dim, Expr, maximum, minimum, symbol, symbols_of, terms_of
from dltypes.symbolic.solve import is_impossible

OPSET = 21
# A constant with more elements is not folded, and is stored as an initializer.
SMALL = 64


@dataclass
class Scope:
    """A graph, with what is computed in it and what holds whenever it runs."""

    graph: ir.Graph
    computed: dict[Hashable, ir.Value] = field(default_factory=dict)
    symbols: dict[str, ir.Value] = field(default_factory=dict)
    facts: list[Constraint] = field(default_factory=list)
    proved: dict[Constraint, bool] = field(default_factory=dict)


class Builder(builder.Builder):
    """Appends each node to the innermost scope, unless a scope has computed its result already."""

    def __init__(self, reserved: Iterable[str]) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        self._reserved = set(reserved)
        super().__init__(graph, set(self._reserved))
        self.scopes = [Scope(graph)]
        # Goes in front of the names of new nodes.
        self.label = ""
        self._count = itertools.count()
        self._stored: dict[int, tuple[Array, ir.Value]] = {}

    def name(self, stem: str) -> str:
        return builder.unused_name(f"{stem}_{next(self._count)}", self.taken)

    def value(self, stem: str) -> ir.Value:
        return ir.Value(name=self.name(stem))

    def node_name(self, op: str, output: ir.Value) -> str:
        return f"{self.label}/{output.name}".lstrip("/")

    def emit(self, node: ir.Node) -> None:
        self.scopes[-1].graph.append(node)

    def nodes(
        self, op: str, inputs: Sequence[ir.Value | None], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        return self.add(op, inputs, [self.value(op.lower()) for _ in range(count)], attributes)

    def node(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Make a node with one output, or return that of an equal node in scope."""
        key = (op, inputs, repr(attributes))
        return self._find(key) or self._keep(key, self.nodes(op, inputs, 1, **attributes)[0])

    def constant(self, array: Array, stem: str = "constant") -> ir.Value:
        if array.size > SMALL or (array.size > 1 and array.dtype.kind in "fV"):
            if id(array) not in self._stored:
                self._stored[id(array)] = array, super().constant(array, stem)
            return self._stored[id(array)][1]
        key = (array.dtype, array.shape, array.tobytes())
        if found := self._find(key):
            return found
        return self._keep(key, self.nodes("Constant", [], 1, value=ir.Tensor(np.array(array)))[0])

    @contextmanager
    def subgraph(self, stem: str) -> Iterator[ir.Graph]:
        self.scopes.append(Scope(ir.Graph([], [], nodes=[], name=self.name(stem))))
        try:
            yield self.scopes[-1].graph
        finally:
            self.scopes.pop()

    def new_symbol(self, value: ir.Value, name: str | None = None) -> Expr:
        """Make a symbol for an int64 scalar of the current graph that is never negative."""
        name = name or self.name("_size")
        self.scopes[-1].symbols[name] = value
        return symbol(name)

    def measure(self, value: ir.Value, axis: int) -> ir.Value:
        return self.node("Gather", self.node("Shape", value), self.size(axis))

    def is_size(self, dim: Dim) -> bool:
        """Tell whether the inputs' shapes decide it, so that any target can use it in a shape."""
        return all(name in self._reserved for name in symbols_of(dim))

    def in_scope(self, dim: Dim) -> bool:
        return all(any(name in s.symbols for s in self.scopes) for name in symbols_of(dim))

    def assume(self, fact: Constraint) -> None:
        self.scopes[-1].facts.append(fact)
        self.scopes[-1].proved.clear()

    def holds(self, claim: Constraint) -> bool:
        if claim in (TRUE, FALSE):
            return claim == TRUE
        proved = self.scopes[-1].proved
        if claim not in proved:
            facts = [fact for scope in self.scopes for fact in scope.facts]
            proved[claim] = is_impossible([*facts, negate(claim)])
        return proved[claim]

    def ordered(self, low: Dim, high: Dim) -> bool:
        return self.holds(at_least(high - low, 0))

    def most(self, a: Dim, b: Dim) -> Dim:
        return a if self.ordered(b, a) else b if self.ordered(a, b) else maximum(a, b)

    def least(self, a: Dim, b: Dim) -> Dim:
        return a if self.ordered(a, b) else b if self.ordered(b, a) else minimum(a, b)

    def size(self, dim: Dim) -> ir.Value:
        """Compute a dim as an int64 scalar."""
        if isinstance(dim, int):
            return self.constant(np.array(dim, np.int64))
        if found := self._find(dim):
            return found
        with self._outermost(dim):
            return self._keep(dim, self._polynomial(dim))

    def sizes(self, dims: Iterable[Dim]) -> ir.Value:
        """Compute dims as an int64 vector."""
        dims, parts = list(dims), []
        with self._outermost(*dims):
            for is_fixed, run in itertools.groupby(dims, lambda dim: isinstance(dim, int)):
                if is_fixed:
                    parts.append(self.constant(np.array(list(run), np.int64)))
                else:
                    parts += [self.node("Unsqueeze", self.size(d), self.sizes([0])) for d in run]
            if len(parts) > 1:
                return self.node("Concat", *parts, axis=0)
            return parts[0] if parts else self.constant(np.zeros(0, np.int64))

    @contextmanager
    def _outermost(self, *dims: Dim) -> Iterator[None]:
        """Sizes are computed outside of the loops that they do not depend on."""
        scopes, names = self.scopes, {name for dim in dims for name in symbols_of(dim)}
        depths = (i for i, scope in enumerate(scopes) if not names.isdisjoint(scope.symbols))
        self.scopes = scopes[: max(depths, default=len(scopes)) + 1]
        try:
            yield
        finally:
            self.scopes = scopes

    def _polynomial(self, dim: Expr) -> ir.Value:
        result = None
        for monomial, weight in sorted(terms_of(dim).items(), key=lambda term: term[1] < 0):
            factors = [self._atom(atom) for atom in monomial]
            factor = weight if result is None else abs(weight)
            if factor != 1 or not factors:
                factors.append(self.size(factor))
            term = reduce(lambda a, b: self.node("Mul", a, b), factors)
            op = "Add" if weight > 0 else "Sub"
            result = term if result is None else self.node(op, result, term)
        assert result is not None
        return result

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, str):
            return next(scope.symbols[atom] for scope in self.scopes if atom in scope.symbols)
        values = [self.size(argument) for argument in atom.args]
        if atom.op != "//":
            return self.node({"%": "Mod", "min": "Min", "max": "Max"}[atom.op], *values)
        if not all(self.ordered(0, argument) for argument in atom.args):
            # Div rounds toward zero, but Mod takes the divisor's sign.
            values[0] = self.node("Sub", values[0], self.node("Mod", *values))
        return self.node("Div", *values)

    def _find(self, key: Hashable) -> ir.Value | None:
        return next((scope.computed[key] for scope in self.scopes if key in scope.computed), None)

    def _keep(self, key: Hashable, value: ir.Value) -> ir.Value:
        self.scopes[-1].computed[key] = value
        return value


def typed(value: ir.Value, dtype: np.dtype[Any], shape: Sequence[Dim | str | None]) -> ir.Value:
    value.dtype = ir.DataType.from_numpy(dtype)
    value.shape = ir.Shape([None if isinstance(dim, Expr) else dim for dim in shape])
    return value
