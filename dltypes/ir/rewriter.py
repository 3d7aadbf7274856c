"""The table of workarounds, and what one builds its nodes with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

Rule: TypeAlias = "Callable[[Rewrite], ir.Value | None]"
Operand: TypeAlias = "ir.Value | np.ndarray[Any, Any] | float | None"

RULES: dict[str, list[Rule]] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """A rule returns what stands for the node's first output, or None to leave the node alone."""

    def register(function: Rule) -> Rule:
        for op in ops:
            RULES.setdefault(op, []).append(function)
        return function

    return register


class Rewrite:
    """The nodes that will replace one node. A Python number takes the dtype of its result."""

    def __init__(
        self,
        node: ir.Node,
        dtype_of: Callable[[ir.Value], ir.DataType | None],
        taken: set[str | None],
        carries_nan: bool,
    ) -> None:
        self.node, self.dtype_of, self.carries_nan = node, dtype_of, carries_nan
        self.dtype = dtype_of(node.outputs[0]) or ir.DataType.UNDEFINED
        self._taken = taken
        self._nodes: list[ir.Node] = []

    @property
    def x(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        values = [self._value(each) for each in inputs]
        result = self.new_value(op)
        node = ir.node(op, values, attributes, outputs=[result], name=result.name)
        node.metadata_props.update(self.node.metadata_props)
        self._nodes.append(node)
        return result

    def again(self, x: ir.Value, op: str | None = None, **changes: Any) -> ir.Value:
        """The node on another first input, or another op that takes the same. None drops a key."""
        attributes = {name: each.value for name, each in self.node.attributes.items()} | changes
        return self(op or self.node.op_type, x, *self.node.inputs[1:], **attributes)

    def new_value(self, stem: str, dtype: ir.DataType | None = None) -> ir.Value:
        prefix = f"{self.node.outputs[0].name}_{stem.lower()}"
        name = next(n for i in itertools.count() if (n := f"{prefix}{i or ''}") not in self._taken)
        self._taken.add(name)
        return ir.Value(name=name, type=None if dtype is None else ir.TensorType(dtype))

    def loop(
        self,
        count: Operand,
        initial: Sequence[ir.Value],
        body: Callable[..., Sequence[ir.Value]],
    ) -> Sequence[ir.Value]:
        """`body` takes the step's number and the state, whose dtype is that of the result."""
        step = self.new_value("step", ir.DataType.INT64)
        going = self.new_value("going", ir.DataType.BOOL)
        step.shape = going.shape = ir.Shape([])
        state = [self.new_value("state", self.dtype) for _ in initial]
        inputs = [self._value(count), self._value(np.array(True)), *initial]
        outer, self._nodes = self._nodes, []
        results = [self("Identity", going), *body(step, *state)]
        for result, like in zip(results, (going, *state), strict=True):
            result.type = like.type
        graph = ir.Graph([step, going, *state], results, nodes=self._nodes, name=f"{step.name}s")
        outputs = [self.new_value("loop") for _ in initial]
        loop = ir.node("Loop", inputs, {"body": graph}, outputs=outputs, name=outputs[0].name)
        self._nodes = [*outer, loop]
        return outputs

    def commit(self, result: ir.Value) -> None:
        node, graph, old = self.node, self.node.graph, self.node.outputs[0]
        assert graph is not None
        graph.insert_after(node, self._nodes)
        result.type, result.shape = old.type, old.shape
        result.name, old.name = old.name, result.name
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
            self._nodes[-1].name = node.name

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        is_array = isinstance(operand, np.ndarray)
        array = np.asarray(operand, None if is_array else self.dtype.numpy())
        return self("Constant", value=ir.tensor(array))


def known(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
