"""Nodes that compute dims, and tensors of positions, from the shapes of a graph's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from dltypes.core.signature import Signature
from dltypes.errors import SpecError
from dltypes.ir.builder import Builder
from dltypes.protocols import Array
from dltypes.symbolic.dim import Atom, Dim, Expr, split_linear, symbols_of, terms_of

_OPS = {"%": "Mod", "min": "Min", "max": "Max"}


def integers(numbers: Sequence[int] | int) -> Array:
    return np.array(numbers, np.int64)


class Named(Builder):
    """Shows in each name that unfreezing added it."""

    def result(self, op: str, inputs: Sequence[ir.Value | None]) -> ir.Value:
        return self.value(op.lower())

    def value(self, stem: str) -> ir.Value:
        return super().value(f"unfrozen_{stem}_{len(self.taken)}")


class Sizes(Named):
    """Its nodes go first in the main graph, so that every subgraph sees them. Each is made once."""

    def __init__(self, graph: ir.Graph, signature: Signature) -> None:
        super().__init__(graph)
        self._lists: dict[tuple[Dim, ...], ir.Value] = {}
        self._ranges: dict[Dim, ir.Value] = {}
        self._shapes: dict[str, ir.Value] = {}
        self._places = [
            (dim, name, axis)
            for name, spec in signature.inputs.items()
            for axis, dim in enumerate(spec.shape or ())
            if isinstance(dim, Expr)
        ]
        # Where a symbol stands alone, that is its source.
        self._places.sort(key=lambda place: (len(place[0].symbols), not place[0].symbol))
        self._solving: set[str] = set()

    def listed(self, *dims: Dim) -> ir.Value:
        """An int64 tensor of rank 1."""
        if dims not in self._lists:
            if all(isinstance(dim, int) for dim in dims):
                self._lists[dims] = self.constant(np.array(dims, np.int64), "sizes")
            elif len(dims) > 1:
                self._lists[dims] = self("Concat", *(self.listed(dim) for dim in dims), axis=0)
            else:
                self._lists[dims] = self._computed(dims[0])
        return self._lists[dims]

    def scalar(self, dim: Dim) -> ir.Value:
        return self("Gather", self.listed(dim), integers(0))

    def positions(self, dim: Dim, axis: int = 0, rank: int = 1) -> ir.Value:
        """0, 1, 2 and so on, along one axis of a tensor whose other dims are 1."""
        if dim not in self._ranges:
            self._ranges[dim] = self("Range", integers(0), self.scalar(dim), integers(1))
        shape = (-1 if each == axis else 1 for each in range(rank))
        return (
            self._ranges[dim]
            if rank == 1
            else self("Reshape", self._ranges[dim], self.listed(*shape))
        )

    def _computed(self, dim: Dim) -> ir.Value:
        for stated, name, axis in self._places:
            if stated == dim:
                return self._measured(name, axis)
        terms = []
        for monomial, coefficient in terms_of(dim).items():
            factors = [*map(self._atom, monomial)]
            if coefficient != 1 or not factors:
                factors.append(self.listed(coefficient))
            terms.append(reduce(lambda a, b: self("Mul", a, b), factors))
        return reduce(lambda a, b: self("Add", a, b), terms)

    def _measured(self, name: str, axis: int) -> ir.Value:
        if name not in self._shapes:
            self._shapes[name] = self("Shape", next(x for x in self.graph.inputs if x.name == name))
        return self("Gather", self._shapes[name], self.listed(axis))

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, str):
            return self._symbol(atom)
        first, *rest = (self.listed(arg) for arg in atom.args)
        if atom.op != "//":
            return self(_OPS[atom.op], first, *rest)
        if min(terms_of(atom.args[0]).values()) < 0:  # Div rounds towards 0.
            first = self("Sub", first, self("Mod", first, *rest))
        return self("Div", first, *rest)

    def _symbol(self, name: str) -> ir.Value:
        """From an axis that has it, such as `past + seq`."""
        for stated, port, axis in self._places:
            if stated.symbol == name:
                return self.listed(stated)
            if (parts := split_linear(stated, name)) and self._solving.isdisjoint(
                symbols_of(parts[1])
            ):
                self._solving.add(name)
                rest = self("Sub", self._measured(port, axis), self.listed(parts[1]))
                self._solving.remove(name)
                return self("Div", rest, self.listed(parts[0]))
        raise SpecError(f"no axis gives the size of `{name}`", "let it stand alone on some axis")
