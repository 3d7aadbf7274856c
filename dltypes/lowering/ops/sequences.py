from __future__ import annotations

from typing import Any

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import Tensor, concat, constant, of_sizes, stack

Tensors = list[Tensor]


@rule("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *members: Tensor) -> Tensors:
    return list(members)


@rule("SequenceLength")
def length(node: Node, members: Tensors) -> Tensor:
    return of_sizes([len(members)], [])


@rule("SequenceAt", fixed=(1,))
def member(node: Node, members: Tensors, position: Tensor) -> Tensor:
    return members[int(position.numbers()[0])]


@rule("SequenceInsert", fixed=(2,))
def insert(node: Node, members: Tensors, new: Tensor, position: Tensor | None = None) -> Tensors:
    place = position.numbers()[0] if position else len(members)
    return [*members[:place], new, *members[place:]]


@rule("SequenceErase", fixed=(1,))
def erase(node: Node, members: Tensors, position: Tensor | None = None) -> Tensors:
    kept = list(members)
    del kept[position.numbers()[0] if position else -1]
    return kept


@rule("ConcatFromSequence")
def join(node: Node, members: Tensors) -> Tensor:
    return (stack if node.get("new_axis") else concat)(members, node["axis"])


@rule("SplitToSequence", shaping=(1,))
def split(node: Node, x: Tensor, lengths: Tensor | None = None) -> Tensors:
    axis = node.get("axis", 0)
    if lengths and lengths.rank:
        return x.split(axis, lengths.sizes())
    size, (each,) = x.shape[axis], lengths.sizes() if lengths else [1]
    if not sizes.is_fixed(size, each):
        raise Unsupported("the length of its sequence depends on a dynamic dim")
    parts = x.split(axis, (min(each, size - start) for start in range(0, size, each)))
    return parts if lengths or node.get("keepdims", 1) else [part.squeeze(axis) for part in parts]


@rule("Optional", "OptionalGetElement")
def optional(node: Node, value: Any = None) -> Any:
    if value is None and node.op != "Optional":
        raise Unsupported("the optional value is absent")
    return value


@rule("OptionalHasElement")
def has_element(node: Node, value: Any = None) -> Tensor:
    return constant(value is not None)
