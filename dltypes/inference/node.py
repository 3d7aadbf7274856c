"""What a rule works with. It says what its op returns, and what it requires."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.errors import excerpt
from dltypes.formats.onnx import graph
from dltypes.inference.analysis import Site
from dltypes.inference.values import Opaque, Shape, Unknown, Value, same_shape
from dltypes.symbolic.constraint import FALSE, Constraint, any_of, at_least, equal, negate
from dltypes.symbolic.dim import Dim, Expr, calls_in, symbols_of

if TYPE_CHECKING:
    from dltypes.inference.walk import Scope, Walk

# A bare shape, or a value with no dtype, gets the dtype that the op's signature gives.
Result: TypeAlias = Value | Shape
Rule: TypeAlias = Callable[..., Result | list[Any]]
R = TypeVar("R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}
NOT_TESTED = ", or else its result is undefined"


def rule(ops: str, domain: str = "") -> Callable[[R], R]:
    """The rule takes the node and its inputs, with None for one that is left out."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(((domain, op) for op in ops.split()), function))
        return function

    return register


class Fails(Exception):
    """The node runs at none of the sizes that reach it."""


class Node:
    __slots__ = ("attributes", "facts", "inputs", "op", "opset", "scope", "stored", "walk")

    def __init__(
        self,
        walk: Walk,
        scope: Scope,
        stored: graph.Node,
        attributes: Mapping[str, Any],
        inputs: Sequence[Value | None],
    ) -> None:
        self.walk, self.scope, self.stored = walk, scope, stored
        self.attributes, self.inputs = attributes, inputs
        self.facts, self.op = walk.facts, stored.op
        self.opset = scope.opsets.get(stored.domain, 1)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            self.invalid(f"it lacks the attribute `{name}`")
        return self.attributes[name]

    def dtype(self, name: str, default: DType | None = None) -> DType | None:
        return ONNX_CODES.get(self.get(name, 0), default)

    @property
    def output_count(self) -> int:
        return len(self.stored.outputs)

    def site(self) -> Site:
        node = self.scope.caller or self
        inputs = [excerpt(str(value)) for value in node.inputs[:4] if value]
        action = f"{node.op} of {', '.join(inputs)}" + (", ..." if len(node.inputs) > 4 else "")
        return Site(node.stored.label, action if inputs else node.op, node.stored.source_line())

    def require(self, condition: Constraint, reason: str) -> None:
        if not self.facts.holds(condition):
            self.walk.need(self, condition, reason)

    def ordinarily(self, condition: Constraint) -> None:
        """Outside this it runs, but the frameworks that it is exported from refuse."""
        if condition.symbols <= self.facts.inputs and not self.facts.holds(condition):
            self.walk.ordinary[condition] = None

    def fail(self, reason: str) -> NoReturn:
        self.require(FALSE, reason)
        raise Fails

    def expect(self, condition: object, reason: str) -> None:
        if not condition:
            self.fail(reason)

    def invalid(self, reason: str) -> NoReturn:
        """No runtime loads it, whether or not it is reached."""
        self.walk.problems.invalid(self, reason)
        raise Fails

    def presume(self, condition: Constraint, reason: str) -> None:
        """ONNX requires it, but ONNX Runtime does not test it, and may return any result."""
        if self.facts.holds(condition):
            return
        if self.facts.holds(negate(condition)):
            raise Unknown(f"{reason}{NOT_TESTED}")
        self.require(condition, f"{reason}{NOT_TESTED}")

    def presume_shape(self, shape: Shape, wanted: Sequence[Dim], reason: str) -> None:
        self.presume(same_shape(shape, wanted), reason)

    def unsupported(self, what: str, hint: str) -> None:
        """ONNX allows it, and so other runtimes may take it."""
        message = f"ONNX Runtime does not {what}"
        self.walk.problems.add(what, self, "runtime-unsupported", message, hint)

    def runtime_requires(self, condition: Constraint, what: str, hint: str) -> None:
        """A limit where some sizes meet it, and else a node that ONNX Runtime does not support."""
        if self.facts.holds(negate(condition)):
            self.unsupported(what, hint)
        else:
            self.require(condition, f"ONNX Runtime does not {what}")

    def depends_on_values(self) -> None:
        """It may fail for reasons that the sizes do not show."""
        self.walk.doubt(self, None)

    def unchecked(self, what: str) -> None:
        self.walk.doubt(self, what)

    def decide(self, condition: Constraint) -> bool:
        answer = self.facts.decide(condition)
        if answer is None:
            raise Unknown(f"what it does depends on whether `{condition}`")
        return answer

    def match(self, a: Dim, b: Dim, reason: str) -> Dim:
        """Require two dims to be equal, and give the simpler."""
        if a == b:
            return a
        self.require(equal(a, b), reason)
        return min(a, b, key=self._complexity)

    def match_shapes(self, a: Sequence[Dim], b: Sequence[Dim], reason: str) -> Shape:
        self.expect(len(a) == len(b), reason)
        return tuple(self.match(x, y, reason) for x, y in zip(a, b, strict=True))

    def ranked(self, value: Value, *ranks: int) -> Shape:
        wanted = " or ".join(map(str, ranks))
        self.expect(value.rank in ranks, f"it needs rank {wanted} where it gets rank {value.rank}")
        return value.shape

    def axis(self, axis: int, rank: int) -> int:
        self.expect(-rank <= axis < rank, f"there is no axis {axis} at rank {rank}")
        return axis % rank

    def broadcast(self, *shapes: Shape) -> Shape:
        result = shapes[0]
        for shape in shapes[1:]:
            if shape != result:
                a, b = ((1,) * (len(y) - len(x)) + x for x, y in ((result, shape), (shape, result)))
                result = tuple(map(self._broadcast_dim, a, b))
        return result

    def broadcast_to(self, shape: Shape, target: Shape, what: str) -> None:
        reason = f"{what} must broadcast to {list(target)}"
        self.expect(len(shape) <= len(target), reason)
        for own, wanted in zip(reversed(shape), reversed(target), strict=False):
            if own != wanted and own != 1:
                self.require(any_of([equal(own, wanted), equal(own, 1)]), reason)

    def data_size(self, key: Hashable = None, low: Dim = 0, high: Dim | None = None) -> Dim:
        """A size that the inputs' elements decide. Nodes that give the same key share it."""
        from_data = any(value and value.from_data for value in self.inputs)
        if not (from_data := key.from_data if isinstance(key, Opaque) else from_data):
            self.unchecked("a size is computed in a way that dltypes cannot follow")
        stem = self.op.lower() if self.op.isidentifier() else "size"
        return self.facts.fresh(stem, key, low, high, lost=not from_data)

    def unknown_size(self) -> Dim:
        return self.facts.fresh("unknown", lost=True)

    def items(self, value: Value) -> tuple[Any, ...]:
        """The elements of a shape, or of a list of axes or pads."""
        if (items := value.contents()) is None:
            raise Unknown("" if value.dims is None else "a list of sizes has no fixed length")
        return items

    def scalar(self, value: Value) -> Any:
        items = self.items(value)
        self.expect(len(items) == 1, "it needs a single number")
        return items[0]

    def size(self, item: Any) -> Dim:
        """An element that is used as a size."""
        if isinstance(item, int | Expr):
            self.require(at_least(item, 0), "a size cannot be negative")
            return item
        self.depends_on_values()
        return self.data_size(item if isinstance(item, Opaque) else None)

    def sizes(self, value: Value) -> Shape:
        return tuple(map(self.size, self.items(value)))

    def integers(self, value: Value | None, attribute: str = "") -> tuple[int, ...] | None:
        """Fixed numbers from an input, or from the attribute that older opsets have for it."""
        items = self.get(attribute) if value is None else self.items(value)
        if items is not None and not all(isinstance(item, int) for item in items):
            raise Unknown("its axes or steps are not fixed")
        return items

    def axes(self, axes: Iterable[int], rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in axes]

    def _complexity(self, dim: Dim) -> tuple[bool, bool, int, int]:
        is_derived = not symbols_of(dim) <= self.facts.inputs
        calls = sum(1 for _ in calls_in(dim))
        return self.facts.is_lost(dim), is_derived, calls, len(symbols_of(dim))

    def _broadcast_dim(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        facts, fits = self.facts, equal(a, b)
        self.require(any_of([fits, equal(a, 1), equal(b, 1)]), f"`{a}` and `{b}` must broadcast")
        for kept, other in sorted([(a, b), (b, a)], key=lambda pair: self._complexity(pair[0])):
            if facts.holds(any_of([fits, equal(other, 1)])):
                return kept
        if not symbols_of(a) | symbols_of(b) <= facts.inputs:
            lost = facts.is_lost(a) or facts.is_lost(b)
            made = facts.fresh("broadcast", frozenset((a, b)), lost=lost)
            for dim in (a, b):
                facts.assume(any_of([equal(dim, made), equal(dim, 1)]))
            return made
        # 0 against 1 gives 0.
        for dim in (a, b):
            if not facts.holds(at_least(dim, 1)) and facts.decide(equal(dim, 0)):
                return 0
        return facts.most(a, b) * facts.least(facts.least(a, b), 1)
