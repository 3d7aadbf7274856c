"""Rewrite rules, each of which replaces one node, and the pass that applies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from dltypes.ir.builder import Builder, Operand, unused_name
from dltypes.ir.nodes import operand, values_of
from dltypes.protocols import Array

Rule: TypeAlias = "Callable[[Rewrite], ir.Value | None]"

# The workarounds, by op.
RULES: dict[str, list[Rule]] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """A rule returns what stands for the node's first output, or None to leave the node alone."""

    def register(function: Rule) -> Rule:
        for op in ops:
            RULES.setdefault(op, []).append(function)
        return function

    return register


class Rewrite(Builder):
    """Builds the nodes that will replace one node. A Python number takes its result's dtype."""

    def __init__(
        self,
        node: ir.Node,
        dtype_of: Callable[[ir.Value], ir.DataType | None],
        taken: set[str],
        carries_nan: bool = True,
    ) -> None:
        assert node.graph is not None
        super().__init__(node.graph, taken)
        self.node, self.dtype_of, self.carries_nan = node, dtype_of, carries_nan
        self.dtype = dtype_of(node.outputs[0]) or ir.DataType.UNDEFINED

    @property
    def x(self) -> ir.Value:
        return operand(self.node)

    def again(self, x: ir.Value, op: str | None = None, **changes: Any) -> ir.Value:
        """Repeat the node on another first input, or as another op. None drops an attribute."""
        attributes = {name: each.value for name, each in self.node.attributes.items()} | changes
        return self(op or self.node.op_type, x, *self.node.inputs[1:], **attributes)

    def loop(
        self, count: Operand, initial: Sequence[ir.Value], body: Callable[..., Sequence[ir.Value]]
    ) -> ir.Value:
        """Return a Loop's first result. `body` takes the step's number and the state."""
        step, going, *state = map(self.value, ["step", "going", *("state" for _ in initial)])
        step.dtype, going.dtype = ir.DataType.INT64, ir.DataType.BOOL
        step.shape = going.shape = ir.Shape([])
        inputs = [self.input(count), self.input(np.array(True)), *initial]
        with self.inside(ir.Graph([step, going, *state], [], nodes=[])) as graph:
            graph.name = f"{step.name}s"
            graph.outputs.extend([self("Identity", going), *body(step, *state)])
        graph.outputs[0].dtype = ir.DataType.BOOL
        for value in (*state, *graph.outputs[1:]):
            value.dtype = self.dtype
        return self.add("Loop", inputs, [self.value("loop") for _ in initial], {"body": graph})[0]

    def commit(self, result: ir.Value) -> None:
        last = self.pending[-1]
        self.replace(self.node.outputs[0], result)
        if self.node.graph is None:
            last.name = self.node.name

    def emit(self, node: ir.Node) -> None:
        node.metadata_props.update(self.node.metadata_props)
        super().emit(node)

    def node_name(self, op: str, output: ir.Value) -> str | None:
        return output.name

    def result(self, op: str, inputs: Sequence[ir.Value | None]) -> ir.Value:
        return self.value(op.lower())

    def value(self, stem: str) -> ir.Value:
        return ir.Value(name=unused_name(f"{self.node.outputs[0].name}_{stem}", self.taken, ""))

    def literal(self, elements: Array | float) -> ir.Value:
        dtype = None if isinstance(elements, np.ndarray) else self.dtype.numpy()
        return self("Constant", value=ir.tensor(np.asarray(elements, dtype)))


def apply_rules(model: ir.Model, rules: Mapping[str, list[Rule]], carries_nan: bool = True) -> None:
    nodes = [node for node in model.graph.all_nodes() if not node.domain and node.op_type in rules]
    dtype_of = _dtypes(model, nodes)
    taken = set(values_of(model.graph))
    # All are decided on the graph as it was exported, before any is replaced.
    rewrites = [Rewrite(node, dtype_of, taken, carries_nan) for node in nodes]
    results = [
        next(filter(None, (rule(new) for rule in rules[new.node.op_type])), None)
        for new in rewrites
    ]
    for rewrite, result in zip(rewrites, results, strict=True):
        if result is not None:
            rewrite.commit(result)


def _dtypes(model: ir.Model, nodes: list[ir.Node]) -> Callable[[ir.Value], ir.DataType | None]:
    """Infer the dtypes on a copy, so that the file gets no unchecked shapes."""
    inferred: dict[ir.Value, ir.DataType | None] = {}
    if any(node.outputs[0].dtype is None for node in nodes):
        copy = model.clone()
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
        for node, twin in zip(model.graph.all_nodes(), copy.graph.all_nodes(), strict=True):
            inferred |= {a: b.dtype for a, b in zip(node.outputs, twin.outputs, strict=True)}
    return lambda value: value.dtype or inferred.get(value)
