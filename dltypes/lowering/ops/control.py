from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dltypes.lowering import flow, sizes
from dltypes.lowering.flow import Values
from dltypes.lowering.graph import Graph, Node
from dltypes.lowering.interpreter import Subgraph
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import Tensor, arange, constant, full, of_sizes, stack


@rule("If")
def branch(node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    count = len(then_branch.captured)
    branches: list[Callable[[Values], Values]] = [
        lambda captured: then_branch([], captured[:count]),
        lambda captured: else_branch([], captured[count:]),
    ]
    return tuple(flow.cond(condition, branches, [*then_branch.captured, *else_branch.captured]))


@rule("Scan")
def scan(node: Node, *inputs: Tensor, body: Subgraph) -> Any:
    if node.opset < 9:
        raise Unsupported("there is a lowering for it from opset 9")
    held = len(inputs) - node["num_scan_inputs"]

    def settings(side: str, values: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        lists = (
            node.get(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions")
        )
        return zip(values, *lists, strict=True)

    def step(state: Values, items: Values, captured: Values) -> tuple[Values, Values]:
        results = body([*state, *items], captured)
        return results[:held], results[held:]

    given = settings("input", inputs[held:])
    sequences = [(x.flip(axis) if back else x).move(axis, 0) for x, axis, back in given]
    state, stacked = flow.scan(step, list(inputs[:held]), sequences, body.captured)
    made = settings("output", stacked)
    return *state, *((x.flip(0) if back else x).move(0, axis) for x, axis, back in made)


def never_stops_early(body: Graph) -> bool:
    """Tell whether the body hands its condition on unchanged, or returns a constant true."""
    producers = {name: node for node in body.nodes for name in node.outputs}
    name = body.outputs[0]
    while name in producers and producers[name].op == "Identity":
        name = producers[name].inputs[0]
    is_literal = name in producers and producers[name].op == "Constant"
    value = producers[name].get("value") if is_literal else body.constants.get(name)
    return name == body.inputs[1] or (value is not None and bool(value.all()))


@rule("Loop")
def loop(
    node: Node, count: Tensor | None, going: Tensor | None, *state: Any, body: Subgraph
) -> Any:
    count, held = count and count.reshape([]), len(state)
    # With no count, only the body can end it.
    going = going or (None if count else constant(True))
    has_sequence = not all(isinstance(value, Tensor) for value in state)
    is_steady = going is None or (
        going.is_constant and going.data.all() and never_stops_early(body.graph)
    )
    is_countable = count is not None and count.is_constant and is_steady
    if not flow.is_traced(count, going, list(state), body.captured) or (
        has_sequence and is_countable
    ):
        return _unrolled(count, going, list(state), body, heeds_condition=not is_steady)
    true = constant(True)
    if count is not None and is_steady and (count.is_host or len(node.outputs) > held):

        def step(carried: Values, items: Values, captured: Values) -> tuple[Values, Values]:
            results = body([*items, true, *carried], captured)[1:]
            return results[:held], results[held:]

        steps = arange(sizes.larger(count.sizes()[0], 0))
        last, stacked = flow.scan(step, list(state), [steps], body.captured)
        return *last, *stacked
    if len(node.outputs) > held:
        raise Unsupported("the length of its stacked outputs depends on the values of a tensor")

    def is_on(index: Tensor, condition: Tensor, limit: Tensor | None) -> Tensor:
        wanted = true if going is None else condition.reshape([])
        return wanted & (index < limit) if limit else wanted

    def advance(carried: Values, captured: Values) -> Values:
        condition, *new = body([carried[1], true, *carried[2:]], captured[1:])
        return [is_on(carried[1] + 1, condition, captured[0]), carried[1] + 1, *new]

    zero = of_sizes([0], [])
    first = [is_on(zero, going or true, count), zero, *state]
    return tuple(flow.loop(advance, first, [count, *body.captured])[2:])


def _unrolled(
    count: Tensor | None, going: Tensor | None, state: Values, body: Subgraph, heeds_condition: bool
) -> Any:
    rows, held, condition = [], len(state), going or constant(True)
    for index in range(count.numbers()[0]) if count else itertools.count():
        if heeds_condition and not condition.numbers()[0]:
            break
        condition, *results = body([of_sizes([index], []), condition, *state])
        state = results[:held]
        rows.append(results[held:])
    if not rows and len(body.graph.outputs) > held + 1:
        shown = body([of_sizes([0], []), condition, *state])[held + 1 :]
        return *state, *(full([0, *x.shape], 0, x.dtype) for x in shown)
    return *state, *(stack(column) for column in zip(*rows, strict=True))
