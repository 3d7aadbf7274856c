"""ONNX's Loop and If, with bodies that Python functions build."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from dltypes.symbolic.constraint import at_least
from dltypes.symbolic.dim import Dim
from dltypes_stablehlo.arrays import reshape, reverse
from dltypes_stablehlo.builder import Builder, typed
from dltypes_stablehlo.tensor import BOOL, INT64, DType, Tensor, constant

Body = Callable[[Dim, list[Tensor]], Sequence[Tensor]]


def loop(
    builder: Builder,
    initial: Sequence[Tensor],
    body: Body,
    count: Dim | None = None,
    condition: Callable[[Sequence[Tensor]], Tensor] | None = None,
) -> list[Tensor]:
    """`body` takes the step's number and the state. It runs `count` times, or while `condition`."""
    going = condition(initial) if condition else constant(builder, np.array(True))
    if count == 0 or going.uniform is False or not initial:
        return list(initial)
    with builder.subgraph("body") as graph:
        number, flag = _input(builder, INT64, ()), _input(builder, BOOL, ())
        step = builder.new_symbol(number.value)
        builder.assume(at_least(step, 0))
        if count is not None:
            builder.assume(at_least(count - step, 1))
        before = [_input(builder, x.dtype, x.shape) for x in initial]
        after = body(step, before)
        flag_after = condition(after) if condition else flag
        outputs = [_output(x) for x in after]
        graph.outputs.append(_output(flag_after))
        rows = {
            index: row
            for index, pair in enumerate(zip(before, after, strict=True))
            if count is not None and (row := _stacked_row(*pair, step, count))
        }
        carried = [index for index in range(len(initial)) if index not in rows]
        graph.outputs.extend([outputs[i] for i in carried] + [_output(x) for x, _ in rows.values()])
        graph.inputs.extend([number.value, flag.value, *(before[i].value for i in carried)])
        for index in rows:
            copy, write = outputs[index].producer(), after[index].value.producer()
            graph.remove([node for node in (copy, write) if node], safe=True)
    inputs = [None if count is None else builder.size(count), going.value]
    inputs += [initial[index].value for index in carried]
    values = builder.nodes("Loop", inputs, len(initial), body=graph)
    results = list(initial)
    for index, value in zip([*carried, *rows], values, strict=True):
        result = Tensor(builder, initial[index].dtype, initial[index].shape, value)
        results[index] = reverse(result, [0]) if index in rows and rows[index][1] else result
    return results


def branch(
    condition: Tensor, if_true: Callable[[], list[Tensor]], if_false: Callable[[], list[Tensor]]
) -> list[Tensor]:
    builder, graphs = condition.builder, {}
    if condition.uniform is not None:
        return if_true() if condition.uniform else if_false()
    for name, build in (("then_branch", if_true), ("else_branch", if_false)):
        with builder.subgraph(name) as graphs[name]:
            results = build()
            graphs[name].outputs.extend(map(_output, results))
    if not results:
        return []
    values = builder.nodes("If", [condition.value], len(results), **graphs)
    return [measured(builder, v, x.dtype, x.shape) for v, x in zip(values, results, strict=True)]


def measured(
    builder: Builder, value: ir.Value, dtype: DType, shape: Sequence[Dim | None]
) -> Tensor:
    """Wrap a value, with a new symbol for each dim that has no expression here."""
    dims = (
        builder.new_symbol(builder.measure(value, axis))
        if dim is None or not builder.in_scope(dim)
        else dim
        for axis, dim in enumerate(shape)
    )
    return Tensor(builder, dtype, tuple(dims), value)


def _input(builder: Builder, dtype: DType, shape: tuple[Dim, ...]) -> Tensor:
    return Tensor(builder, dtype, shape, typed(builder.value("state"), dtype, shape))


def _output(x: Tensor) -> ir.Value:
    """A subgraph cannot return an outer value, or one value twice."""
    return typed(x.builder.nodes("Identity", [x.value], 1)[0], x.dtype, x.shape)


def _stacked_row(
    before: Tensor, after: Tensor, step: Dim, count: Dim
) -> tuple[Tensor, bool] | None:
    """Return the one row of a buffer that each step writes, and whether the last comes first.

    A Loop stacks such rows itself, where a carried buffer would be copied at every step.
    """
    if after.origin[0] != "row" or not after.builder.ordered(1, count):
        return None
    _, buffer, row, position = after.origin
    is_private = buffer is before and len(before.value.uses()) == len(after.value.uses()) == 1
    if not is_private or before.shape[0] != count or position not in (step, count - 1 - step):
        return None
    return reshape(row, row.shape[1:]), position != step
