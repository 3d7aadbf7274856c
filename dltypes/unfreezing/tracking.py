"""What a rule works with while the freed dims are followed through the graph once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dltypes.core.dtype import DTYPES
from dltypes.core.finding import Finding
from dltypes.errors import listing
from dltypes.formats.onnx import graph
from dltypes.inference.analysis import Site
from dltypes.inference.node import Node, Result
from dltypes.inference.values import Shape, Value
from dltypes.symbolic.constraint import equal
from dltypes.symbolic.dim import Dim, Expr
from dltypes.unfreezing.constants import Constant, Constants
from dltypes.unfreezing.edits import Change, Conflict, Edit, Numbers
from dltypes.unfreezing.facts import TracedFacts

T = TypeVar("T")
# It may change the node's inputs before inference sees them, or give the node's result itself.
Rule: TypeAlias = "Callable[[Tracking, Node], Result | None]"
RULES: dict[str, list[Rule]] = defaultdict(list)

EXPORT_AGAIN = "leave that dim fixed, or export the model again with it dynamic"
NEWER_OPSET = "convert the file with --opset 13 first, and unfreeze the result"
_COMPARE = "compare the result with the original model at another size"


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops.split():
            RULES[op].append(function)
        return function

    return register


class Choice(NamedTuple):
    """Nodes that face the same question share its answer, as the layers of a stack do."""

    taken: int
    options: int
    symbols: frozenset[str]
    # The error if another answer works as well, where no run could tell the two apart.
    ambiguity: Finding | None


class _Unknown(NamedTuple):
    dim: Dim
    node: Node
    default: Dim | None
    is_doubtful: bool


class Tracking:
    def __init__(
        self, facts: TracedFacts, constants: Constants, chosen: Mapping[Hashable, int]
    ) -> None:
        self.facts, self.freed, self.constants, self._chosen = facts, facts.freed, constants, chosen
        self.choices: dict[Hashable, Choice] = {}
        # The nodes that only compute shapes. Their constants are rewritten where they are used.
        self.shape_nodes: set[graph.Node] = set()
        # For a tensor of integers, the symbols whose sizes went into its values.
        self.counted: dict[str, frozenset[str]] = {}
        # For a node that sums or averages along lengths, how many elements it takes.
        self.sums: dict[graph.Node | None, Dim] = {}
        # For each length, the fixed spans that nodes take from it.
        self.spans: dict[Dim, set[tuple[int, int]]] = defaultdict(set)
        self.trip_counts: list[Dim] = []
        self._unknowns: list[_Unknown] = []
        self._edits: dict[Hashable, tuple[Node, int, Callable[[], Change | None]]] = {}
        self._checks: list[Callable[[], None]] = []
        self._assumptions: dict[str, tuple[Finding, set[graph.Node]]] = {}

    @property
    def old_batch(self) -> int | None:
        return None if self.freed.batch is None else self.freed.traced[self.freed.batch]

    def lengths_of_size(self, size: float) -> list[str]:
        return [name for name in self.freed.lengths if self.freed.traced[name] == size]

    def constant(self, node: Node, index: int) -> Constant | None:
        return self.constants.get(node.stored.inputs[index])

    def unknown(
        self, node: Node, size: int, default: Dim | None = None, is_doubtful: bool = False
    ) -> Dim:
        """If no op settles it, it is `default` or else stays, with a warning if in doubt."""
        self._unknowns.append(_Unknown(dim := self.facts.unknown(size), node, default, is_doubtful))
        return dim

    def equate(self, a: Dim, b: Dim) -> bool:
        return self.facts.solve(equal(a, b))

    def choose(
        self, key: Hashable, options: Sequence[T], dim: Dim, ambiguity: Finding | None = None
    ) -> T:
        """The first option, unless an earlier walk came to a conflict with it."""
        if len(options) == 1:
            return options[0]
        key = self._named_by_size(key), len(options)
        choice = Choice(self._chosen.get(key, 0), len(options), self.facts.freed_in(dim), ambiguity)
        return options[self.choices.setdefault(key, choice).taken]

    def _named_by_size(self, key: Hashable) -> Hashable:
        """Unknowns and merged axes have other names in each layer, and in each walk."""
        if isinstance(key, Expr):
            return tuple(map(self.facts.settled, self.facts.factors(key)))
        return tuple(map(self._named_by_size, key)) if isinstance(key, tuple) else key

    def edit(
        self, node: Node, index: int, kind: Hashable, make: Callable[[], Change | None]
    ) -> None:
        """`make` is called at the end, when the unknowns are settled."""
        self._edits[node.stored, index, kind] = node, index, make

    def change(self, node: Node, index: int, change: Change) -> None:
        self.edit(node, index, type(change).__name__, lambda: change)

    def check_later(self, check: Callable[[], None]) -> None:
        self._checks.append(check)

    def set_items(self, node: Node, index: int, items: Iterable[Any]) -> None:
        """Give a list of sizes these elements."""
        value, new = inputs_of(node)[index], tuple(items)
        assert value is not None
        old, dtype, dims = value.contents() or (), value.dtype or DTYPES["int64"], value.shape
        if new == old:
            return
        inputs_of(node)[index] = replace(value, items=new, ramp=None, extremes=None)

        def make() -> Numbers | None:
            before, after = (
                [self.facts.settled(x) if isinstance(x, int | Expr) else None for x in own]
                for own in (old, new)
            )
            pairs = zip(before, after, strict=True)
            kept = tuple(None if a == b and not isinstance(a, int) else b for a, b in pairs)
            return None if before == after else Numbers(kept, dtype, dims)

        self.edit(node, index, Numbers, make)

    def set_shape(self, node: Node, index: int, dims: Shape) -> None:
        value = inputs_of(node)[index]
        assert value is not None
        shaped = Value(value.dtype, dims, extremes=value.bounds(), from_data=value.from_data)
        inputs_of(node)[index] = shaped

    def site(self, node: Node) -> Site:
        def shown(value: Value | None) -> Value | None:
            def settled(own: tuple[Any, ...] | None) -> Any:
                return own and tuple(
                    self.facts.settled(x) if isinstance(x, Expr) else x for x in own
                )

            return value and replace(value, dims=settled(value.dims), items=settled(value.items))

        inputs = [*map(shown, node.inputs)]
        return Node(node.walk, node.scope, node.stored, node.attributes, inputs).site()

    def refusal(self, node: Node, dims: Iterable[Dim], cause: str, hint: str) -> Finding:
        names = self.facts.freed_in(*dims) or self.freed.names
        ordered = [name for name in self.freed.signature.symbols if name in names]
        message = f"{listing(ordered)} cannot be freed: {cause}"
        return self.site(node).finding("cannot-unfreeze", message, hint)

    def conflict(self, node: Node, dims: Shape, cause: str, hint: str = EXPORT_AGAIN) -> Conflict:
        return Conflict(self.refusal(node, dims, cause, hint), self.facts.freed_in(*dims))

    def assume(self, node: Node, message: str) -> None:
        """Warn that the graph does not show what a number means."""
        if message not in self._assumptions:
            finding = self.site(node).finding("unfreeze-assumed", message, _COMPARE)
            self._assumptions[message] = finding, set()
        self._assumptions[message][1].add(node.stored)

    def took(self, node: Node, number: object, dim: Dim) -> None:
        self.assume(node, f"the number {number} was taken to stand for `{self.facts.settled(dim)}`")

    def kept(self, node: Node, number: object, names: Iterable[str]) -> None:
        names = listing(sorted(names))
        self.assume(node, f"the number {number} stays as it is, though it may depend on {names}")

    def finish(self) -> tuple[tuple[Edit, ...], tuple[Finding, ...]]:
        """The edits and the warnings. Raises Conflict."""
        facts = self.facts
        for dim, node, default, _ in self._unknowns:
            if default is not None and facts.open_in(dim) and self.equate(dim, default):
                self.took(node, facts.old(dim), default)
        for dim, node, _, is_doubtful in self._unknowns:
            if facts.open_in(dim) and not facts.freed_in(dim):
                size = facts.old(dim) or 0
                if names := self.lengths_of_size(size) or (
                    self.freed.lengths if is_doubtful else ()
                ):
                    self.kept(node, size, names)
        for check in self._checks:
            check()
        changes = ((node.stored, index, make()) for node, index, make in self._edits.values())
        edits = tuple(Edit(node, index, change) for node, index, change in changes if change)
        return edits, tuple(
            replace(finding, message=f"{finding.message} (at {len(nodes):,} nodes)")
            if len(nodes) > 1
            else finding
            for finding, nodes in self._assumptions.values()
        )


def inputs_of(node: Node) -> list[Value | None]:
    """The list that inference will read, for a rule to change."""
    assert isinstance(node.inputs, list)
    return node.inputs


def operand(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None
