"""What is known of a tensor: its dtype, its dims and, for one that holds sizes, its elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from dltypes.core.dtype import DType
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.onnx.graph import Node
from dltypes.formats.onnx.tensor import MAX_ITEMS, Tensor
from dltypes.symbolic.constraint import FALSE, TRUE, Constraint, all_of, equal
from dltypes.symbolic.dim import Dim, Expr, product, substitute, symbols_of

Shape: TypeAlias = tuple[Dim, ...]


class Unknown(Exception):
    """A rule needs something that is not known. The message says what, if it is the first cause."""


class Opaque:
    """An element whose value is not known. It stays the same object as it is moved about."""

    __slots__ = ("from_data",)

    def __init__(self, from_data: bool) -> None:
        self.from_data = from_data

    def __repr__(self) -> str:
        return "?"


class Guarded(Opaque):
    """A bool that values decide, and that is false unless `condition` holds."""

    __slots__ = ("condition",)

    def __init__(self, condition: Constraint) -> None:
        super().__init__(from_data=True)
        self.condition = condition


class Ratio(NamedTuple):
    """A float that was computed from sizes."""

    numerator: Expr
    denominator: int

    def __repr__(self) -> str:
        return f"({self.numerator})/{self.denominator}".removesuffix("/1")


class Reach(NamedTuple):
    """Indices that the data chooses, from 0 to just below a size.

    With an `axis`, they are coordinates, and there is a size for each place along it.
    """

    sizes: tuple[Dim, ...]
    axis: int | None = None


@dataclass(slots=True, eq=False)
class Formula:
    """One run of a node, with its inputs if it works element by element."""

    op: str
    operands: tuple[Value, ...] = field(repr=False)


@dataclass(slots=True, eq=False)
class Value:
    dtype: DType | None = None
    dims: Shape | None = None
    # The elements in C order, if there are few: dims, floats, ratios or opaque. A bool is a
    # constraint.
    items: tuple[Any, ...] | None = None
    # The first element and the step, if they count up or down.
    ramp: tuple[Dim, int] | None = None
    # The least and the greatest element, which both occur unless it is empty.
    extremes: tuple[Dim, Dim] | None = None
    # For coordinates that were joined along the last axis: those of each axis.
    columns: tuple[Value, ...] | None = None
    reach: Reach | None = None
    # A sequence has its length, what its members' shapes share, and the members if they are few.
    length: Dim | None = None
    shared: tuple[Dim | None, ...] | None = None
    members: tuple[Value, ...] | None = None
    # The axis, the size and the step at which it was cut from one tensor.
    cut: tuple[int, Dim, Dim] | None = None
    # Whether it depends on the inputs' values, and not on their shapes alone.
    from_data: bool = False
    # Whether its elements come from counting, and so may grow with a size whatever is sent.
    counts: bool = False
    producer: Node | None = None
    formula: Formula | None = None
    # The same for values that are sure to have the same elements.
    token: object = field(default_factory=object)

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise Unknown
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_index(self) -> bool:
        return self.dtype is not None and self.dtype.kind in ("integer", "bool")

    @property
    def is_stored(self) -> bool:
        """Whether it is an input or a constant, whose rank a runtime sees as it loads the model."""
        return self.producer is None or self.producer.op == "Constant"

    def contents(self) -> tuple[Any, ...] | None:
        """The elements, known or opaque, if there are few."""
        if self.items is None and (count := small_count(self.dims)) is not None:
            if self.ramp:
                self.items = tuple(self.ramp[0] + self.ramp[1] * i for i in range(count))
            else:
                self.items = tuple(Opaque(self.from_data) for _ in range(count))
        return self.items

    def movable(self) -> tuple[Any, ...] | None:
        """The elements, if they are worth following."""
        return self.contents() if self.is_index else self.items

    def bounds(self) -> tuple[Dim, Dim] | None:
        if self.ramp:
            start, step = self.ramp
            end = start + step * (size_of(self.shape) - 1)
            return (start, end) if step >= 0 else (end, start)
        if self.items and all(type(item) is int for item in self.items):
            return min(self.items), max(self.items)
        if self.items and len(self.items) == 1 and isinstance(self.items[0], Expr):
            return self.items[0], self.items[0]
        return self.extremes

    def reshaped(self, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        items = self.movable() if small_count(shape) == small_count(self.dims) else None
        return Value(self.dtype, shape, items, self.ramp, self.extremes, token=self.token)

    def picked(self, shape: Iterable[Dim], indices: Sequence[Iterable[int]] | None) -> Value:
        """With the elements at these indices along each of its own axes."""
        shape, items = tuple(shape), self.movable()
        if items is None or indices is None or small_count(shape) is None:
            return Value(self.dtype, shape)
        steps = strides(self.shape)
        offsets = ([i * step for i in axis] for axis, step in zip(indices, steps, strict=True))
        return Value(self.dtype, shape, tuple(items[sum(at)] for at in itertools.product(*offsets)))

    def with_symbols(self, values: Mapping[str, Dim]) -> Value:
        def rewrite(part: tuple[Any, ...] | None) -> Any:
            if not part or not any(name in values for x in part for name in symbols_of(x)):
                return part
            return tuple(substitute(x, values) if isinstance(x, Expr) else x for x in part)

        dims, items = rewrite(self.dims), rewrite(self.items)
        is_unchanged = dims is self.dims and items is self.items
        return self if is_unchanged else replace(self, dims=dims, items=items)

    def spec(self) -> TensorSpec:
        is_sequence = self.length is not None
        dims = self.shared if is_sequence else self.dims
        return tensor_spec(self.dtype, dims, sequence=is_sequence)

    def __str__(self) -> str:
        items = self.items if self.is_index and self.items else ()
        if 0 < len(items) <= 8 and not any(isinstance(item, Opaque) for item in items):
            return str(list(items)) if self.dims else str(items[0])
        return f"a sequence of {self.spec()}" if self.length is not None else str(self.spec())


def constant(tensor: Tensor) -> Value:
    value, values = Value(tensor.dtype, tensor.dims), tensor.values
    if values is None or tensor.dtype is None:
        return value
    if len(values) <= MAX_ITEMS:
        is_bool = tensor.dtype.kind == "bool"
        value.items = tuple(TRUE if item else FALSE for item in values) if is_bool else values
    if len(values) > 1 and tensor.dtype.kind == "integer":
        value.extremes, step = (min(values), max(values)), values[1] - values[0]
        if all(b - a == step for a, b in itertools.pairwise(values)):
            value.ramp = values[0], step
    return value


def small_count(dims: Shape | None) -> int | None:
    """The number of elements, if it is known and small enough to follow each."""
    count = 1
    for dim in dims or ():
        if not isinstance(dim, int) or not 0 <= dim <= MAX_ITEMS:
            return None
        count *= dim
    return count if dims is not None and count <= MAX_ITEMS else None


def size_of(dims: Iterable[Dim]) -> Dim:
    dims = list(dims)
    fixed = math.prod(dim for dim in dims if isinstance(dim, int))
    symbolic = [dim for dim in dims if not isinstance(dim, int)]
    return product([*symbolic, fixed]) if symbolic else fixed


def static(dims: Sequence[Dim]) -> list[int]:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if len(sizes) < len(dims):
        raise Unknown("it needs a fixed size where the graph has a symbolic one")
    return sizes


def strides(dims: Shape) -> list[int]:
    sizes = static(dims)
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def spread(value: Value, shape: Shape) -> tuple[Any, ...] | None:
    """Its elements, broadcast to a small shape."""
    if value.contents() is None or value.shape == shape:
        return value.items
    own = (1,) * (len(shape) - value.rank) + value.shape
    indices = [
        [i % size for i in range(n)] for size, n in zip(static(own), static(shape), strict=True)
    ]
    return Value(value.dtype, own, value.items).picked(shape, indices).items


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> Constraint:
    return all_of(map(equal, a, b)) if len(a) == len(b) else FALSE


def replaced(shape: Sequence[Dim], axis: int, *dims: Dim) -> Shape:
    """With any number of dims in the place of one."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])
