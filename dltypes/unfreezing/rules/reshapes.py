"""Find which axes of a reshaped tensor hold each dim, from where its elements lie in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dltypes.core.dtype import DTYPES
from dltypes.core.finding import Finding
from dltypes.inference.node import Node, Result
from dltypes.inference.values import Value, size_of
from dltypes.symbolic.dim import Dim, Expr, from_terms, symbols_of, terms_of
from dltypes.unfreezing.edits import Numbers, Settings
from dltypes.unfreezing.tracking import EXPORT_AGAIN, Tracking, inputs_of, operand, rule


class _Factor(NamedTuple):
    """A symbolic dim. At the traced sizes, the dims before it have the product `start`."""

    dim: Dim
    start: int
    end: int


@rule("Reshape")
def reshape(tracking: Tracking, node: Node) -> Result | None:
    facts, x, shape = tracking.facts, inputs_of(node)[0], inputs_of(node)[1]
    assert x and shape
    items = node.items(shape)
    if not any(map(symbols_of, x.shape)) or not all(isinstance(i, int | Expr) for i in items):
        return None
    given = [
        x.shape[i] if item == 0 and not node.get("allowzero") else item
        for i, item in enumerate(items)
    ]
    count, sizes = facts.old(size_of(x.shape)), [facts.old(dim) or 0 for dim in given]
    if not count or 0 in sizes:
        return None
    sizes = [count // -math.prod(sizes) if size == -1 else size for size in sizes]
    as_stated = [size if dim == -1 else dim for dim, size in zip(given, sizes, strict=True)]
    if facts.same(size_of(x.shape), size_of(as_stated)):
        return x.reshaped(as_stated)
    dims = _Alignment(tracking, node, x, given, sizes).dims()
    if dims is None:
        return None
    if not all(tracking.equate(a, b) for a, b in zip(given, dims, strict=True) if symbols_of(a)):
        return None
    is_constant = all(isinstance(item, int) for item in items)

    def stated(axis: int, item: Dim) -> Dim:
        if item in (0, -1) or symbols_of(item) or isinstance(dims[axis], int):
            return item
        # A 0 copies the input's dim, so the shape can stay a constant.
        if is_constant and axis < x.rank and facts.same(x.shape[axis], dims[axis]):
            if node.get("allowzero"):
                tracking.change(node, 0, Settings((("allowzero", None),)))
            return 0
        return dims[axis]

    tracking.set_items(node, 1, itertools.starmap(stated, enumerate(items)))
    return x.reshaped(dims)


class _Alignment:
    """`given` are the target's dims as the graph states them, and `sizes` as they were traced."""

    def __init__(
        self, tracking: Tracking, node: Node, x: Value, given: Sequence[Dim], sizes: Sequence[int]
    ) -> None:
        self.tracking, self.facts, self.node = tracking, tracking.facts, node
        self.x, self.given, self.sizes = x, given, sizes
        self.edges = [1, *itertools.accumulate(sizes, lambda a, b: a * b)]
        self.key = x.shape, tuple(sizes)

    def dims(self) -> list[Dim] | None:
        placed: list[list[_Factor]] = [[] for _ in self.sizes]
        axis = 0
        for own_axis, factor in self._factors():
            pieces = self._place(factor, own_axis, axis)
            if pieces is None:
                return None
            for axis, piece in pieces:
                placed[axis].append(piece)
        dims = []
        for factors, (start, end) in zip(placed, itertools.pairwise(self.edges), strict=True):
            parts: list[Dim] = []
            for factor in factors:
                parts += [factor.start // start, factor.dim]
                start = factor.end
            dims.append(self.facts.merge([*parts, end // start]))
        return dims

    def _factors(self) -> list[tuple[int, _Factor]]:
        found, start = [], 1
        for axis, dim in enumerate(self.x.shape):
            for factor in (part for own in self.facts.factors(dim) for part in self._ordered(own)):
                end = start * (self.facts.old(factor) or 1)
                if isinstance(factor, Expr):
                    found.append((axis, _Factor(factor, start, end)))
                start = end
        return found

    def _ordered(self, dim: Dim) -> list[Dim]:
        """The factors of a product that no Reshape made, whose order the graph does not show."""
        if isinstance(dim, int) or len(terms := terms_of(dim)) > 1:
            return [dim]
        ((monomial, coefficient),) = terms.items()
        order = self.tracking.freed.signature.symbols
        atoms = sorted(
            (from_terms({(atom,): 1}) for atom in monomial),
            key=lambda atom: [name not in symbols_of(self.facts.plain(atom)) for name in order],
        )
        atoms = [factor for atom in atoms for factor in self.facts.factors(atom)]
        if coefficient == 1:
            return atoms
        options = [[*atoms, coefficient], [coefficient, *atoms]]
        return self.tracking.choose(dim, options, dim, self._ambiguity(dim))

    def _place(
        self, factor: _Factor, own_axis: int, first: int
    ) -> list[tuple[int, _Factor]] | None:
        """The axes that hold it, from axis `first` on, each with its piece."""
        dim, start, end = factor
        cuts = sorted({start, end, *self.edges})
        if any(b % a for a, b in itertools.pairwise(cuts)):
            if self.facts.open_in(dim) and self.tracking.equate(dim, end // start):
                return []
            if any(map(symbols_of, self.given)) or not self.facts.freed_in(dim):
                return None
            cause = "the new shape cuts across that dim"
            raise self.tracking.conflict(self.node, (dim,), cause)
        axes = [
            axis
            for axis, (low, high) in enumerate(itertools.pairwise(self.edges))
            if axis >= first
            and (low <= start <= high if start == end else max(low, start) < min(high, end))
        ]
        if not axes:
            raise self.tracking.conflict(self.node, (dim,), "the new shape has no axis for it")
        if start == end:
            return [(self._axis_for_one(factor, own_axis, axes), factor)]
        return [(axes[0], factor)] if len(axes) == 1 else self._split(factor, axes)

    def _stated(self, dim: Dim, axes: list[int]) -> list[int]:
        """Those for which the graph computes a size from that dim."""
        own = symbols_of(self.facts.plain(dim))
        return [axis for axis in axes if own & symbols_of(self.facts.plain(self.given[axis]))]

    def _axis_for_one(self, factor: _Factor, own_axis: int, axes: list[int]) -> int:
        """A dim of size 1 may be an axis of its own, or a part of the next or of the last."""

        def rank(axis: int) -> tuple[bool, bool, bool, int]:
            is_one = self.sizes[axis] == 1
            return (
                not is_one,
                is_one and self.given[axis] != -1,
                axis != own_axis and is_one,
                axis if is_one else -axis,
            )

        options = self._stated(factor.dim, axes) or sorted(axes, key=rank)
        key = self.key, factor.dim, tuple(options)
        return self.tracking.choose(key, options, factor.dim, self._ambiguity(factor.dim))

    def _split(self, factor: _Factor, axes: list[int]) -> list[tuple[int, _Factor]] | None:
        """One piece goes with the dim, and the others stay as they are."""
        tracking, (dim, start, end) = self.tracking, factor
        if len(stated := self._stated(dim, axes)) > 1:
            return None
        if self.facts.has_batch(dim):
            raise tracking.conflict(self.node, (dim,), "it groups the rows of the batch")
        options: list[int | None] = [*(stated or [a for a in axes if self.given[a] == -1] or axes)]
        if symbols_of(self.facts.plain(dim)) <= self.facts.unknowns:
            options.insert(0, None)
        axis = tracking.choose((self.key, dim, tuple(options)), options, dim, self._ambiguity(dim))
        if axis is None:
            return [] if tracking.equate(dim, end // start) else None
        low, high = max(start, self.edges[axis]), min(end, self.edges[axis + 1])
        return [(axis, _Factor(dim // (end // start // (high // low)), low, high))]

    def _ambiguity(self, dim: Dim) -> Finding | None:
        """A wrong choice for the batch shows when the result is run. One for a length does not."""
        if not self.facts.freed_in(dim) or self.facts.has_batch(dim):
            return None
        cause = f"the graph does not show which axis of {list(self.sizes)} grows with it"
        hint = (
            f"{EXPORT_AGAIN}; or, if it is cut into parts of one size, declare it as `SIZE*parts`"
        )
        return self.tracking.refusal(self.node, (dim,), cause, hint)


@rule("Flatten")
def flatten(tracking: Tracking, node: Node) -> Result | None:
    x, axis = inputs_of(node)[0], node.get("axis", 1)
    assert x
    return x.reshaped(map(tracking.facts.merge, (x.shape[:axis], x.shape[axis:])))


@rule("Squeeze")
def squeeze(tracking: Tracking, node: Node) -> Result | None:
    """With no axes it would drop a freed dim too, at size 1."""
    facts, x = tracking.facts, inputs_of(node)[0]
    assert x
    listed = node.integers(operand(node, 1), "axes")
    axes = node.axes(listed or (i for i, dim in enumerate(x.shape) if facts.old(dim) == 1), x.rank)
    if facts.freed_in(*(dropped := tuple(x.shape[axis] for axis in axes))):
        raise tracking.conflict(node, dropped, "it drops that axis, which had size 1")
    if listed or not facts.freed_in(*x.shape):
        return None
    if not axes:
        tracking.change(node, 0, Settings((), "Identity"))
    elif node.opset < 13:
        tracking.change(node, 0, Settings((("axes", tuple(axes)),)))
    else:
        tracking.change(node, 1, Numbers(tuple(axes), DTYPES["int64"], (len(axes),)))
    return x.reshaped(dim for axis, dim in enumerate(x.shape) if axis not in axes)
