"""The nodes that are to replace one node, written for one opset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.ir.builder import Operand
from dltypes.ir.dtypes import data_type
from dltypes.ir.nodes import attribute, known
from dltypes.ir.rewriter import Rewrite
from dltypes.protocols import Array


class Known(NamedTuple):
    """What holds of a value on every run. A dim that varies is None."""

    dtype: DType | None = None
    dims: tuple[int | None, ...] | None = None
    # Its elements, if they are a few integers.
    integers: tuple[int, ...] | None = None
    is_sequence: bool = False
    is_never_empty: bool = False


Facts: TypeAlias = Callable[[ir.Value], Known]
# What stands for a node's outputs.
Results: TypeAlias = "ir.Value | Sequence[ir.Value | None]"


class Unconvertible(Exception):
    """The text is the form that has no equivalent, as in "`antialias`". It may be empty."""


def int64(elements: int | Sequence[int]) -> Array:
    return np.array(elements, np.int64)


class Change(Rewrite):
    def __init__(self, node: ir.Node, opset: int, facts: Facts, taken: set[str]) -> None:
        super().__init__(node, lambda _: None, taken)
        self.opset, self.facts = opset, facts
        self._results: Sequence[ir.Value | None] = ()

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def given(self, index: int) -> ir.Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def type_of(self, value: ir.Value) -> DType:
        if (dtype := self.facts(value).dtype) is None:
            raise Unconvertible("an input whose dtype is not known")
        return dtype

    def dims(self, value: ir.Value) -> tuple[int | None, ...]:
        if (dims := self.facts(value).dims) is None:
            raise Unconvertible("an input whose rank is not known")
        return dims

    def rank(self, value: ir.Value) -> int:
        return len(self.dims(value))

    def fixed(self, value: ir.Value) -> list[int] | None:
        """The elements of an integer tensor, if they are the same on every run."""
        if (array := known(value)) is not None:
            return [int(element) for element in array.flat]
        found = self.facts(value)
        if found.dims == (0,):
            return []
        return None if found.integers is None else list(found.integers)

    def integers(self, index: int, name: str) -> list[int] | None:
        """Those of an input that has to be constant. None if the node does not have it."""
        if (value := self.given(index)) is None:
            return None
        if (found := self.fixed(value)) is None:
            raise Unconvertible(f"`{name}` that is computed as it runs")
        return found

    def number(self, number: float, dtype: DType) -> ir.Value:
        return self.literal(np.array(number).astype(data_type(dtype).numpy()))

    def as_type(self, x: ir.Value, dtype: DType, wanted: DType) -> ir.Value:
        return x if dtype is wanted else self.cast(x, wanted)

    def repeat(self, *inputs: Operand, **changes: Any) -> Sequence[ir.Value]:
        """The same op on these inputs. None drops an attribute."""
        attributes = dict(self.node.attributes) | changes
        outputs = [
            self.value("new") if old.name else ir.Value(name="") for old in self.node.outputs
        ]
        operands = [*map(self.input, inputs)]
        while operands and operands[-1] is None:
            operands.pop()
        kept = {name: value for name, value in attributes.items() if value is not None}
        return self.add(self.node.op_type, operands, outputs, kept)

    def reduce(self, op: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        is_input = self.opset >= (13 if op == "ReduceSum" else 18)
        return self(op, x, int64(axes)) if is_input else self(op, x, axes=list(axes))

    def with_axes(self, op: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Squeeze or Unsqueeze."""
        return self(op, x, int64(axes)) if self.opset >= 13 else self(op, x, axes=list(axes))

    def size(self, x: ir.Value, axis: int | Sequence[int]) -> ir.Value:
        return self("Gather", self("Shape", x), int64(axis))

    def ending_in(self, results: Results) -> Change:
        listed = [results] if isinstance(results, ir.Value) else results
        made = {value for node in self.pending for value in node.outputs}
        # A result takes the name of an output, so it has to be a value of our own.
        self._results = [x if x is None or x in made else self("Identity", x) for x in listed]
        return self

    def apply(self) -> None:
        node, graph = self.node, self.graph
        alike = [new for new in self.pending if new.op_type == node.op_type] or self.pending
        for old, result in zip(node.outputs, self._results, strict=False):
            if result is not None and old.name:
                result.type, result.shape = old.type, old.shape
                result.name, old.name = old.name, result.name
                old.replace_all_uses_with(result, replace_graph_outputs=True)
        self.insert_after(node)
        graph.remove(node, safe=True)
        alike[-1].name = node.name
