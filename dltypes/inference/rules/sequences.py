"""Sequences of tensors, and optional values."""

from __future__ import annotations

from collections.abc import Sequence

from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DTYPES, DType
from dltypes.formats.onnx.tensor import MAX_ITEMS
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.shaping import joined, pieces
from dltypes.inference.values import Unknown, Value, replaced
from dltypes.symbolic.constraint import FALSE, all_of, any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Dim, Expr, total

Shared = tuple[Dim | None, ...] | None


def in_common(*shapes: Shared) -> Shared:
    if any(shape is None for shape in shapes) or len({len(s or ()) for s in shapes}) != 1:
        return None
    columns = zip(*(shape or () for shape in shapes), strict=True)
    return tuple(dims[0] if len(set(dims)) == 1 else None for dims in columns)


def sequence_of(dtype: DType | None, members: Sequence[Value]) -> Value:
    shared = in_common(*(member.dims for member in members))
    listed = tuple(members) if len(members) <= 16 * MAX_ITEMS else None
    return Value(dtype, length=len(members), shared=shared, members=listed)


def any_member(node: Node, sequence: Value) -> Value:
    if sequence.shared is None:
        return Value(sequence.dtype, from_data=sequence.from_data)
    dims = tuple(node.data_size() if dim is None else dim for dim in sequence.shared)
    return Value(sequence.dtype, dims, from_data=sequence.from_data)


def _length(sequence: Value) -> Dim:
    if sequence.length is None:
        raise Unknown
    return sequence.length


def _place(node: Node, sequence: Value, position: Value | None, spare: int = 0) -> int | None:
    """`spare` is 1 where the place after the last member is meant too."""
    length = _length(sequence)
    index = node.scalar(position) if position else length - 1 + spare
    if isinstance(index, int | Expr):
        inside = all_of([at_least(index, -length), at_most(index, length - 1 + spare)])
        node.require(inside, "the position must be in the sequence")
    else:
        node.depends_on_values()
    return index if isinstance(index, int) else None


@rule("SequenceEmpty")
def empty(node: Node) -> Result:
    return sequence_of(node.dtype("dtype", FLOAT32), ())


@rule("SequenceConstruct")
def construct(node: Node, *members: Value) -> Result:
    return sequence_of(members[0].dtype, members)


@rule("SequenceLength")
def length(node: Node, sequence: Value) -> Result:
    count = node.unknown_size() if sequence.length is None else sequence.length
    return Value(DTYPES["int64"], (), (count,))


@rule("SequenceAt")
def member_at(node: Node, sequence: Value, position: Value) -> Result:
    index = _place(node, sequence, position)
    if sequence.members and index is not None:
        return sequence.members[index]
    if sequence.cut and index is not None and index >= 0:
        axis, dim, step = sequence.cut
        size = node.facts.least(dim - index * step, step)
        return Value(
            sequence.dtype,
            tuple(size if i == axis else d or 0 for i, d in enumerate(sequence.shared or ())),
        )
    return any_member(node, sequence)


@rule("SequenceInsert")
def insert(node: Node, sequence: Value, x: Value, position: Value | None = None) -> Result:
    index = _place(node, sequence, position, spare=1)
    if sequence.members is not None and index is not None:
        return sequence_of(x.dtype, (*sequence.members[:index], x, *sequence.members[index:]))
    shared = x.dims if sequence.length == 0 else in_common(sequence.shared, x.dims)
    return Value(x.dtype, length=_length(sequence) + 1, shared=shared)


@rule("SequenceErase")
def erase(node: Node, sequence: Value, position: Value | None = None) -> Result:
    index = _place(node, sequence, position)
    if sequence.members and index is not None:
        members = list(sequence.members)
        del members[index]
        return sequence_of(sequence.dtype, members)
    return Value(sequence.dtype, length=_length(sequence) - 1, shared=sequence.shared)


@rule("SplitToSequence")
def split(node: Node, x: Value, lengths: Value | None = None) -> Result:
    axis = node.axis(node.get("axis", 0), x.rank)
    dim, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if lengths and lengths.rank:
        sizes = node.sizes(lengths)
        node.match(dim, total(sizes), "the lengths must add up to the dim")
        return sequence_of(x.dtype, pieces(x, axis, sizes))
    if not lengths:
        shape = (*before, 1, *after) if node.get("keepdims", 1) else (*before, *after)
        if isinstance(dim, int) and dim <= MAX_ITEMS:
            return sequence_of(x.dtype, [p.reshaped(shape) for p in pieces(x, axis, [1] * dim)])
        return Value(x.dtype, length=dim, shared=shape)
    step = node.size(node.scalar(lengths))
    node.require(at_least(step, 1), "its parts cannot be empty")
    count = (dim + step - 1) // step
    if isinstance(count, int) and 0 < count <= MAX_ITEMS:
        last = dim - step * (count - 1)
        return sequence_of(x.dtype, pieces(x, axis, [*[step] * (count - 1), last]))
    shared = (*before, step if node.facts.same(dim % step, 0) else None, *after)
    return Value(x.dtype, length=count, shared=shared, cut=(axis, dim, step))


@rule("ConcatFromSequence")
def concat(node: Node, sequence: Value) -> Result:
    count, axis, is_stack = _length(sequence), node["axis"], node.get("new_axis")
    node.require(at_least(count, 1), "the sequence must not be empty")
    if members := sequence.members:
        if is_stack:
            axis = node.axis(axis, members[0].rank + 1)
            members = tuple(x.reshaped((*x.shape[:axis], 1, *x.shape[axis:])) for x in members)
        return joined(node, members, axis)
    shape = any_member(node, sequence).shape
    axis = node.axis(axis, len(shape) + bool(is_stack))
    if None in (sequence.shared or ()):
        node.depends_on_values()
    if is_stack:
        return Value(sequence.dtype, (*shape[:axis], count, *shape[axis:]))
    is_even = sequence.shared and sequence.shared[axis] is not None
    size = count * shape[axis] if is_even else node.data_size()
    return Value(sequence.dtype, replaced(shape, axis, size))


@rule("SequenceMap")
def map_members(node: Node, first: Value, *others: Value) -> list[Result]:
    for other in others:
        if other.length is not None:
            node.require(at_most(_length(first), other.length), "each member needs a partner")
    with node.walk.supposing() as needs:
        is_outer = node.facts.so_far()
        inputs = [x if x.length is None else any_member(node, x) for x in (first, *others)]
        outputs = node.walk.run_subgraph(node, node["body"], inputs)
    node.require(any_of([all_of(needs), equal(_length(first), 0)]), "its body must run")
    return [
        Value(
            x.dtype,
            length=first.length,
            shared=x.dims and tuple(dim if is_outer(dim) else None for dim in x.dims),
        )
        for x in outputs
    ]


@rule("Optional")
def optional(node: Node, x: Value | None = None) -> Result:
    return x or Value(node["type"].dtype)


@rule("OptionalGetElement")
def get_element(node: Node, x: Value) -> Result:
    return x


@rule("OptionalHasElement")
def has_element(node: Node, x: Value | None = None) -> Result:
    return Value(DTYPES["bool"], (), None if x else (FALSE,), from_data=True)
