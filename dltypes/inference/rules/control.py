"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dltypes.core.dtype import DTYPES
from dltypes.inference.analysis import ENDLESS
from dltypes.inference.node import Node, rule
from dltypes.inference.rules.sequences import in_common
from dltypes.inference.values import Guarded, Unknown, Value, replaced
from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Junction,
    all_of,
    any_of,
    at_least,
    at_most,
    equal,
)
from dltypes.symbolic.dim import Dim, Expr

_MAX_ROUNDS = 4
_IsOuter = Callable[[object], bool]


def _truth(node: Node, condition: Value | None) -> bool | None:
    item = TRUE if condition is None else condition.dims is not None and node.scalar(condition)
    if isinstance(item, Guarded):
        return False if node.facts.decide(item.condition) is False else None
    return node.facts.decide(item) if isinstance(item, Comparison | Junction) else None


@rule("If")
def branch(node: Node, condition: Value) -> list[Any]:
    graphs, walk = (node["else_branch"], node["then_branch"]), node.walk
    if (taken := _truth(node, condition)) is not None:
        return walk.run_subgraph(node, graphs[taken], ())
    runs = []
    for graph in graphs:
        with walk.supposing() as needs:
            runs.append((needs, walk.run_subgraph(node, graph, ())))
    if any(needs for needs, _ in runs):
        node.require(any_of(all_of(needs) for needs, _ in runs), "one of its branches must run")
        node.depends_on_values()
    # A branch that always fails is an assertion, and has no results.
    results = [outputs for needs, outputs in runs if FALSE not in needs]
    return [_either(node, *pair) for pair in zip(results[0], results[-1], strict=True)]


def _either(node: Node, a: Value, b: Value) -> Value:
    def merged(x: Dim | None, y: Dim | None) -> Dim:
        is_same = x is not None and y is not None and node.facts.same(x, y)
        if is_same and x is not None:
            return x
        size = node.data_size((node.inputs[0].token, x, y))  # type: ignore[union-attr]
        if x is not None and y is not None:
            node.facts.either(size, x, y)
        return size

    result = Value(a.dtype or b.dtype, from_data=a.from_data or b.from_data)
    result.counts = a.counts or b.counts
    if a.length is not None and b.length is not None:
        result.length, result.shared = merged(a.length, b.length), in_common(a.shared, b.shared)
    elif a.dims is not None and b.dims is not None and a.rank == b.rank:
        result.dims = tuple(map(merged, a.dims, b.dims))
        result.items = a.items if a.items == b.items else None
    elif a.dims is not None and b.dims is not None:
        node.unchecked("its branches give different ranks")
    return result


class _Carried:
    """The sizes of a value that a loop carries. Each is `start + growth*i`, or else free.

    So is the value itself, if it is a counter.
    """

    def __init__(self, initial: Value) -> None:
        self.initial, self.shared = initial, initial.shared
        self.is_sequence = initial.length is not None
        sizes = self._sizes_of(initial)
        self.starts: list[Dim] | None = None if sizes is None else list(sizes)
        self.growths: list[Dim | None] = [0] * len(sizes or ())
        self.from_data = initial.from_data
        self.first = _counter(initial)
        self.stride: Dim = 0

    def at(self, node: Node, step: Dim) -> Value:
        if step == 0:
            return self.initial
        result = Value(self.initial.dtype, from_data=self.from_data, counts=self.initial.counts)
        if self.starts is not None:
            pairs = zip(self.starts, self.growths, strict=True)
            sizes = tuple(node.data_size() if g is None else s + g * step for s, g in pairs)
            if self.is_sequence:
                result.length, result.shared = sizes[0], self.shared
            else:
                result.dims = sizes
        if self.first is not None:
            result.items = (self.first + self.stride * step,)
        return result

    def learn(self, node: Node, after: Value, step: Dim, is_outer: _IsOuter) -> bool:
        """From what step `step` gives. Whether the guess had to change."""
        before = self.starts, list(self.growths), self.shared, self.from_data, self.first
        if self.first is not None and (count := _counter(after)) is not None:
            self.stride = count - self.first if step == 0 else self.stride
            fits = node.facts.same(count, self.first + self.stride * (step + 1))
            self.first = self.first if fits and is_outer(self.stride) else None
        else:
            self.first = None
        sizes = self._sizes_of(after)
        self.from_data |= after.from_data
        if sizes is None or self.starts is None or len(sizes) != len(self.starts):
            self.starts = None
        for index, (start, size) in enumerate(zip(self.starts or (), sizes or (), strict=False)):
            growth = size - start if step == 0 else self.growths[index]
            fits = growth is not None and node.facts.same(size, start + growth * (step + 1))
            self.growths[index] = growth if fits and is_outer(growth) else None
        if self.is_sequence:
            was_empty = step == 0 and self.initial.length == 0
            shared = after.shared if was_empty else in_common(self.shared, after.shared)
            self.shared = shared and tuple(d if is_outer(d) else None for d in shared)
        return before != (self.starts, self.growths, self.shared, self.from_data, self.first)

    def _sizes_of(self, value: Value) -> tuple[Dim, ...] | None:
        if self.is_sequence:
            return None if value.length is None else (value.length,)
        return value.dims


def _counter(x: Value) -> Dim | None:
    is_wide = x.dtype in (DTYPES["int32"], DTYPES["int64"])
    item = x.items[0] if is_wide and x.dims == () and x.items else None
    return item if isinstance(item, int | Expr) else None


@rule("Loop")
def loop(
    node: Node, limit: Value | None = None, condition: Value | None = None, *initial: Value
) -> list[Any]:
    facts, walk, is_outer = node.facts, node.walk, node.facts.so_far()
    carried = [_Carried(value) for value in initial]
    most = node.scalar(limit) if limit and limit.dims is not None else None
    top = facts.most(most, 0) if isinstance(most, int | Expr) and most != -1 else None
    most = None if isinstance(top, int) and top >= ENDLESS else top

    def run(step: Dim) -> list[Value]:
        counter, going = Value(DTYPES["int64"], (), (step,)), Value(DTYPES["bool"], (), (TRUE,))
        inputs = [counter, going, *(value.at(node, step) for value in carried)]
        return walk.run_subgraph(node, node["body"], inputs)

    def any_later_step() -> Dim:
        step = facts.fresh("step", low=1, lost=False)
        facts.assume(
            TRUE if most is None or facts.holds(at_most(most, 1)) else at_most(step, most - 1)
        )
        return step

    # Guess how the sizes change from the first step, until any step bears the guess out.
    never_stops = starts = _truth(node, condition) is True
    for turn in range(_MAX_ROUNDS + 1):
        with walk.supposing(quiet=True):
            step = any_later_step() if turn else 0
            going, *results = run(step)
            # ONNX Runtime heeds the body's condition even if the loop was given none.
            never_stops &= going.items == (TRUE,)
            pairs = zip(carried, results, strict=False)
            changed = [value.learn(node, after, step, is_outer) for value, after in pairs]
        if turn and not any(changed):
            break
    else:
        raise Unknown("the shapes that it carries do not settle")
    least = int(starts and (limit is None or (top is not None and facts.holds(at_least(top, 1)))))
    count = most if never_stops and most is not None else node.data_size(low=least, high=most)
    steps: list[list[Value]] = []
    if never_stops and most is not None and facts.decide(at_least(most, 1)):
        run(0)
        run(most - 1)
    for is_first in (True, False) if most is None or not facts.holds(at_most(most, 1)) else (True,):
        with walk.supposing() as needs:
            steps.append(run(0 if is_first else any_later_step())[1 + len(carried) :])
        if needs:
            node.depends_on_values()
    rows = (_agreed(node, a, b) for a, b in zip(steps[0], steps[-1], strict=True))
    stacked = [_stacked(node, x, count, 0, is_outer) for x in rows]
    return [*(value.at(node, count) for value in carried), *stacked]


def _agreed(node: Node, first: Value, later: Value) -> Value:
    """The first step sets the shape of the rows, and the later ones must keep it."""
    if first.dims != later.dims:
        node.depends_on_values()
    return Value(first.dtype, first.dims, from_data=first.from_data or later.from_data)


def _stacked(node: Node, x: Value, count: Dim, axis: int, is_outer: _IsOuter) -> Value:
    if x.dims is None:
        return Value(x.dtype)
    if not all(map(is_outer, x.dims)):
        node.depends_on_values()  # Every step must give the same shape.
    dims = [dim if is_outer(dim) else node.data_size() for dim in x.dims]
    for index, dim in enumerate(dims):
        # After no step at all, ONNX Runtime gives 0 for a dim that is not fixed.
        if isinstance(dim, Expr) and not node.facts.decide(at_least(count, 1)):
            dims[index] = node.facts.fresh("row", high=dim, lost=node.facts.is_lost(dim))
            node.facts.assume(any_of([equal(dims[index], dim), equal(count, 0)]))
    dims.insert(node.axis(axis, x.rank + 1), count)
    return Value(x.dtype, tuple(dims), from_data=x.from_data)


@rule("Scan")
def scan(node: Node, *inputs: Value) -> list[Any]:
    if node.opset < 9:
        raise Unknown("it has the form of opset 8")
    split, is_outer = len(inputs) - node["num_scan_inputs"], node.facts.so_far()
    states = [Value(x.dtype, x.dims, from_data=True, counts=x.is_index) for x in inputs[:split]]
    axes = node.get("scan_input_axes") or [0] * len(inputs[split:])
    count, rows = None, []
    for x, axis in zip(inputs[split:], axes, strict=True):
        length = x.shape[axis := node.axis(axis, x.rank)]
        count = node.match(length if count is None else count, length, "the lengths must match")
        rows.append(Value(x.dtype, replaced(x.shape, axis), from_data=x.from_data))
    if count is None:
        node.fail("it needs an input to scan")
    node.require(at_least(count, 1), "there must be something to scan")
    results = node.walk.run_subgraph(node, node["body"], [*states, *rows])
    for state, result in zip(states, results, strict=False):
        node.match_shapes(state.shape, result.shape, "a state must keep its shape")
    axes = node.get("scan_output_axes") or [0] * len(results[split:])
    pairs = zip(results[split:], axes, strict=True)
    return [*states, *(_stacked(node, x, count, axis, is_outer) for x, axis in pairs)]
