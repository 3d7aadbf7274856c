"""Ops that call a subgraph, and those on variables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dltypes.formats.tflite.model import Subgraph
from dltypes.formats.tflite.tensor import Tensor
from dltypes.ir.dtypes import data_type
from dltypes_litert.to_onnx.builder import INT64
from dltypes_litert.to_onnx.op import Activation, Op, Scope, rule
from dltypes_litert.to_onnx.weights import Unsupported, weight_of


def _subgraph(op: Op, option: str) -> Subgraph:
    graphs = op.scope.shared.model.graphs
    if not 0 <= op[option] < len(graphs):
        raise Unsupported("it calls a subgraph that the file lacks")
    return graphs[int(op[option])]


def _arguments(op: Op) -> list[ir.Value]:
    """A subgraph takes and returns tensors as they are stored."""
    if any(
        x.dtype.kind == "opaque" for x in (*map(op.tensor, range(op.count)), *op.stored.outputs)
    ):
        raise Unsupported("it passes on a list of tensors, or a variable")
    return [op.scope.stored(op.tensor(index)) for index in range(op.count)]


def _hold(op: Op, results: Iterable[ir.Value]) -> None:
    op.scope.held |= zip(op.stored.outputs, map(Activation, results), strict=True)


def _typed(values: Iterable[ir.Value], tensors: Iterable[Tensor]) -> list[ir.Value]:
    for value, tensor in (pairs := list(zip(values, tensors, strict=True))):
        value.dtype = data_type(tensor.dtype)
    return [value for value, _ in pairs]


@rule("STABLEHLO_COMPOSITE")
def composite(op: Op) -> None:
    _hold(op, op.scope.shared.inline(op.scope, _subgraph(op, "decomposition"), _arguments(op)))


@rule("IF")
def branch(op: Op) -> None:
    new, (condition, *arguments), graphs = op.new, _arguments(op), {}
    scope = replace(op.scope, is_conditional=True)
    for name, option in (("then_branch", "then"), ("else_branch", "otherwise")):
        with new.inside(ir.Graph([], [], nodes=[], name=new.result(name).name)) as graphs[name]:
            results = scope.shared.inline(scope, _subgraph(op, option), arguments)
            copies = [new("Identity", x) for x in results]
            graphs[name].outputs.extend(_typed(copies, op.stored.outputs))
    _hold(op, new.several("If", len(op.stored.outputs), condition, **graphs))


class _Bound(NamedTuple):
    """The loop goes on while the value at `counter`, which grows by 1, is below `limit`."""

    counter: int
    limit: ir.Value


@rule("WHILE")
def loop(op: Op) -> None:
    """A loop that only counts gets its number of steps, which a proof can follow."""
    new, initial, scope = op.new, _arguments(op), replace(op.scope, is_conditional=True)
    test, body, inline = _subgraph(op, "cond"), _subgraph(op, "body"), scope.shared.inline
    steady = {
        i for i, pair in enumerate(zip(body.inputs, body.outputs, strict=True)) if len({*pair}) == 1
    }
    counters = {i for i in range(op.count) if _counts(body, i)}
    bounds = _bounds(op, test, test.outputs[0], counters, {i: initial[i] for i in steady})
    carried = [i for i in range(op.count) if i not in steady | counters] or [0]
    count, going = None, new.literal(np.array(True))
    if bounds:
        spans = (new("Sub", b.limit, initial[b.counter]) for b in bounds)
        count = reduce(
            lambda a, b: new("Min", a, b), (new.scalar(new.cast(x, INT64)) for x in spans)
        )
        count = new("Max", count, 0)
    else:
        going = new.scalar(inline(scope, test, initial)[0])
        carried, counters = [i for i in range(op.count) if i not in steady] or [0], set()

    def state(step: ir.Value, values: Sequence[ir.Value]) -> list[ir.Value]:
        found = dict(enumerate(initial)) | dict(zip(carried, values, strict=True))
        found |= {i: new("Add", initial[i], new.cast(step, op.tensor(i).dtype)) for i in counters}
        return list(found.values())

    step, is_going = new.result("step"), new.result("going")
    tensors = [op.tensor(i) for i in carried]
    inputs = _typed((new.result("state") for _ in carried), tensors)
    with new.inside(
        ir.Graph([step, is_going, *inputs], [], nodes=[], name=f"{step.name}s")
    ) as graph:
        results = inline(scope, body, state(step, inputs))
        again = new("Identity", is_going) if bounds else new.scalar(inline(scope, test, results)[0])
        graph.outputs.extend(
            [again, *_typed((new("Identity", results[i]) for i in carried), tensors)]
        )
    step.dtype, is_going.dtype, again.dtype = ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.BOOL
    step.shape = is_going.shape = ir.Shape([])
    last = new.several(
        "Loop", len(carried), count, going, *(initial[i] for i in carried), body=graph
    )
    _hold(op, state(count or step, last))


def _counts(body: Subgraph, index: int) -> bool:
    own, result = body.inputs[index], body.outputs[index]
    maker = next((each for each in body.operators if result in each.outputs), None)
    if maker is None or (maker.op, maker.is_custom, maker.options) != (
        "ADD",
        False,
        {"activation": 0},
    ):
        return False
    others = [x for x in maker.inputs if x is not own]
    if own.dtype.name not in ("int32", "int64") or own.spec.rank != 0 or len(others) != 1:
        return False
    (step,) = others
    return bool(step and step.data and not step.sizes and weight_of(step, body).values() == 1)


def _bounds(
    op: Op, test: Subgraph, result: Tensor | None, counters: set[int], steady: dict[int, ir.Value]
) -> list[_Bound]:
    """Empty unless the condition is nothing but counters that are below fixed limits."""
    maker = next((each for each in test.operators if result in each.outputs), None)
    if maker is None or maker.is_custom or maker.op not in ("LESS", "LOGICAL_AND"):
        return []
    if maker.op == "LOGICAL_AND":
        if any(
            x in later.outputs for x in maker.inputs for later in test.operators[maker.position :]
        ):
            return []
        sides = [_bounds(op, test, x, counters, steady) for x in dict.fromkeys(maker.inputs)]
        return [bound for side in sides for bound in side] if all(sides) else []
    places = {tensor: index for index, tensor in enumerate(test.inputs)}
    counter, limit = maker.inputs
    if counter is None or limit is None or places.get(counter) not in counters:
        return []
    if limit.is_constant:
        return [_Bound(places[counter], Scope(op.scope.shared, test).stored(limit))]
    return [_Bound(places[counter], steady[places[limit]])] if places.get(limit) in steady else []


@rule("CALL_ONCE")
def initialize(op: Op) -> None:
    shared = op.scope.shared
    before = list(shared.stateful)
    shared.inline(op.scope, _subgraph(op, "init"), ())
    shared.stateful[:] = before


@rule("VAR_HANDLE")
def variable(op: Op) -> None:
    op.scope.handles[op.stored.outputs[0]] = op["container"], op["shared_name"]


@rule("READ_VARIABLE")
def read(op: Op) -> None:
    if (value := op.scope.shared.variables.get(op.scope.handles.get(op.tensor()))) is None:
        raise Unsupported("its variable has no value at the first call")
    _hold(op, [value])


@rule("ASSIGN_VARIABLE")
def assign(op: Op) -> None:
    new, shared, key = op.new, op.scope.shared, op.scope.handles.get(op.tensor())
    shared.stateful.append(op.tensor().name or op.stored.name)
    if key is None or op.scope.is_conditional:
        raise Unsupported("it is in a branch or a loop")
    value = op.scope.stored(op.tensor(1))
    if key in shared.variables:  # Or the proof would hold for the first call alone.
        shapes = (new("Shape", x) for x in (value, shared.variables[key]))
        new.require_equal(next(shapes), next(shapes), "a variable must keep its shape")
    shared.variables[key] = value
