from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dltypes.lowering import flow
from dltypes.lowering.flow import Values
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.elementwise import ACTIVATIONS
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import INT64, Tensor, arange, full, stack, where

Activation = Callable[[Tensor], Tensor]

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class Weights(NamedTuple):
    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None


def _activations(node: Node, directions: int) -> list[Activation]:
    given = {key: list(node.get(f"activation_{key}", [])) for key in ("alpha", "beta")}
    by_name = {name.lower(): entry for name, entry in ACTIVATIONS.items()}

    def bound(name: str) -> Activation:
        if name.lower() not in by_name:
            raise Unsupported(f"there is no lowering for its activation `{name}`")
        function, defaults = by_name[name.lower()]
        values = [given[key].pop(0) if given.get(key) else v for key, v in defaults.items()]
        return lambda x: function(x, *values)

    return list(map(bound, node.get("activations", _DEFAULTS[node.op] * directions)))


def _cell(
    node: Node, x: Tensor, state: Values, weights: Weights, fs: Sequence[Activation]
) -> Values:
    """`x` is the input's share of every gate."""
    hidden, size, limit = state[0], weights.recurrent.shape[0], node.get("clip")

    def gate(index: int, total: Tensor) -> Tensor:
        return fs[index](total if limit is None else total.clip(-limit, limit))

    if node.op == "RNN":
        return [gate(0, x + hidden @ weights.recurrent + weights.bias)]
    if node.op == "GRU":
        x_z, x_r, x_h = x.split(1, [size] * 3)
        h_z, h_r, h_h = (hidden @ weights.recurrent + weights.bias).split(1, [size] * 3)
        update, reset = gate(0, x_z + h_z), gate(0, x_r + h_r)
        if node.get("linear_before_reset"):
            h_h = reset * h_h
        else:
            last = (w.slice(-1, 2 * size, 3 * size) for w in (weights.recurrent, weights.bias))
            h_h = (reset * hidden) @ next(last) + next(last)
        return [(1 - update) * gate(1, x_h + h_h) + update * hidden]
    i, o, f, c = (x + hidden @ weights.recurrent + weights.bias).split(1, [size] * 4)
    peep = weights.peepholes.split(0, [size] * 3) if weights.peepholes else None
    i = gate(0, i + peep[0] * state[1] if peep else i)
    f = 1 - i if node.get("input_forget") else gate(0, f + peep[2] * state[1] if peep else f)
    memory = f * state[1] + i * gate(1, c)
    return [gate(0, o + peep[1] * memory if peep else o) * fs[2](memory), memory]


@rule("RNN", "GRU", "LSTM")
def recurrent(node: Node, x: Tensor, w: Tensor, r: Tensor, *given: Tensor | None) -> Any:
    bias, lengths, *firsts, peepholes = [*given, *[None] * 5][:5]
    is_batch_first, (directions, width, size) = node.get("layout"), r.shape
    x = x.move(1, 0) if is_batch_first else x
    zeros = full([directions, x.shape[1], size], 0, x.dtype)
    starts = [zeros if s is None else s.move(1, 0) if is_batch_first else s for s in firsts]
    bias = bias or full([directions, 2 * width], 0, x.dtype)
    activations, each = _activations(node, directions), len(_DEFAULTS[node.op])
    results = []
    for side in range(directions):
        input_bias, recurrent_bias = bias.at(0, side).split(0, [width] * 2)
        weights = Weights(
            r.at(0, side).move(1, 0), recurrent_bias, peepholes and peepholes.at(0, side)
        )
        sequences = [x @ w.at(0, side).move(1, 0) + input_bias]
        if lengths:
            sequences.append((arange(x.shape[0]).unsqueeze(1) < lengths.cast(INT64)).unsqueeze(2))
        is_reverse = side == 1 or node.get("direction") == "reverse"
        state = [start.at(0, side) for start in starts[: 1 + (node.op == "LSTM")]]
        step = partial(_step, node, activations[side * each :])
        state, (outputs,) = flow.scan(
            step, state, [s.flip(0) if is_reverse else s for s in sequences], list(weights)
        )
        if lengths:  # ONNX Runtime gives zeros, not the first state, for an empty sequence.
            state = [where(lengths.unsqueeze(1) > 0, last, 0) for last in state]
        results.append((outputs.flip(0) if is_reverse else outputs, *state))
    every, *lasts = zip(*results, strict=True)
    if is_batch_first:
        return stack(every, 1).move(2, 0), *(stack(last, 1) for last in lasts)
    return stack(every, 1), *map(stack, lasts)


def _step(
    node: Node, activations: Sequence[Activation], state: Values, items: Values, weights: Values
) -> tuple[Values, Values]:
    new = _cell(node, items[0], state, Weights(*weights), activations)
    if len(items) == 1:
        return new, new[:1]
    kept = [where(items[1], a, b) for a, b in zip(new, state, strict=True)]
    return kept, [where(items[1], new[0], 0)]
