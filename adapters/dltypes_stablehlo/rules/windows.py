"""Reductions over sliding windows: pooling, and cumulative sums and their kin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dltypes.symbolic.dim import Dim, product
from dltypes_stablehlo import arrays, control_flow
from dltypes_stablehlo.arrays import arranged, dims_in, fixed, others, reshape, transpose, window
from dltypes_stablehlo.rules.reductions import combiner, neutral
from dltypes_stablehlo.tensor import FLOAT64, Tensor, broadcast, emit, scalar, where
from dltypes_stablehlo.walk import Step, rule

# Up to this many elements of a window are combined without a Loop.
_MAX_UNROLLED = 16


@dataclass(frozen=True)
class _Axis:
    size: Dim
    stride: Dim
    dilation: Dim
    low: Dim
    high: Dim

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_idle(self) -> bool:
        return (self.size, self.stride, self.low, self.high) == (1, 1, 0, 0)


@rule("reduce_window")
def reduce_window(step: Step, *operands: Tensor) -> list[Tensor]:
    ones = [1] * operands[0].rank
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    padding = np.ravel(step.get("padding", [0, 0] * len(ones))).tolist()
    lists: list[Any] = [step.get(name) or ones for name in names]
    return _reduce_window(step, operands, [*lists, padding])


@rule("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(step: Step, *operands: Tensor) -> list[Tensor]:
    count = 2 * len(step.op.results)
    return _reduce_window(step, operands[:count], [dims_in(x) for x in operands[count : count + 5]])


def _reduce_window(step: Step, operands: Sequence[Tensor], lists: list[list[Dim]]) -> list[Tensor]:
    half = len(operands) // 2
    inputs, initial = operands[:half], operands[half:]
    op = combiner(step, inputs[0].dtype)
    if op is None or initial[0].uniform == neutral(op, inputs[0].dtype):
        return _from_neutral(step, op, inputs, initial, lists)
    # XLA counts the initial value once, and not again for each element of padding.
    results = _from_neutral(step, op, inputs, [inputs[0].like(neutral(op, inputs[0].dtype))], lists)
    return step.walk.map(step.body, [*initial, *results])


def _from_neutral(
    step: Step,
    op: str | None,
    inputs: Sequence[Tensor],
    initial: Sequence[Tensor],
    lists: list[list[Dim]],
) -> list[Tensor]:
    """The initial values also fill the padding."""
    sizes, strides, spread, dilations, pads = lists
    rows = zip(sizes, strides, dilations, pads[::2], pads[1::2], strict=True)
    axes, gaps = [_Axis(*row) for row in rows], [factor - 1 for factor in spread]
    inputs = [arrays.dilate(x, fill, gaps) for x, fill in zip(inputs, initial, strict=True)]
    x, moving = inputs[0], [i for i, axis in enumerate(axes) if not axis.is_idle]
    backward = _direction(axes[moving[0]], x.shape[moving[0]]) if len(moving) == 1 else None
    if backward is not None and op == "Add":
        return [emit("CumSum", [x], x.shape, step.builder.size(moving[0]), reverse=int(backward))]
    if backward is not None:
        return _cumulative(step, inputs, initial, moving[0], backward)
    has_kernel = x.is_float and x.dtype != FLOAT64 and 1 <= len(moving) <= 3
    if not op or op == "Mul" or not (has_kernel and fixed([*sizes, *strides, *dilations])):
        return _by_taps(step, inputs, initial, axes)
    if op == "Min":
        return [-_pool(step, "Max", -x, axes, moving)]
    return [_pool(step, op, x, axes, moving)]


def _direction(axis: _Axis, length: Dim) -> bool | None:
    """Tell whether cumulative windows reach to the end. Return None for other windows."""
    if (axis.size, axis.stride, axis.dilation) != (length, 1, 1):
        return None
    return {(length - 1, 0): False, (0, length - 1): True}.get((axis.low, axis.high))


def _cumulative(
    step: Step, inputs: Sequence[Tensor], initial: Sequence[Tensor], axis: int, backward: bool
) -> list[Tensor]:
    """After each round, every element covers twice as many of those before it."""
    builder, shape = step.builder, inputs[0].shape
    length, flips = shape[axis], [axis] if backward else []
    places = arrays.iota(builder, length)

    def double(state: Sequence[Tensor], reach: Tensor) -> list[Tensor]:
        has_partner = arrays.broadcast_in_dim(places >= reach, shape, [axis])
        earlier = arrays.clamp_index(places - reach, length - 1)
        partners = [arrays.take(x, earlier, axis) for x in state]
        merged = step.walk.map(step.body, [*state, *partners] if backward else [*partners, *state])
        return [where(has_partner, new, old) for new, old in zip(merged, state, strict=True)]

    def unfinished(state: Sequence[Tensor]) -> Tensor:
        return state[0] < scalar(builder, length)

    state = [arrays.reverse(x, flips) for x in inputs]
    if isinstance(length, int):
        for exponent in range((length - 1).bit_length()):
            state = double(state, scalar(builder, 1 << exponent))
    else:
        state = control_flow.loop(
            builder,
            [scalar(builder, 1), *state],
            lambda _, carried: [carried[0] * 2, *double(carried[1:], carried[0])],
            condition=unfinished,
        )[1:]
    return [arrays.reverse(x, flips) for x in step.walk.map(step.body, [*initial, *state])]


def _pool(step: Step, op: str, x: Tensor, axes: list[_Axis], moving: list[int]) -> Tensor:
    order, windows = [*others(x.rank, *moving), *moving], [axes[i] for i in moving]
    x, lead = transpose(x, order), x.rank - len(moving)
    outer, space = x.shape[:lead], x.shape[lead:]
    pairs = zip(windows, space, strict=True)
    counts = [step.window_count(n + a.low + a.high, a.span, a.stride) for a, n in pairs]
    if 0 in counts:
        return arranged(broadcast(x.like(0), (*outer, *counts)), order)
    x = reshape(x, (product(outer[:1]), product(outer[1:]), *space))
    lows, highs = [axis.low for axis in windows], [axis.high for axis in windows]
    attributes: dict[str, Any] = {
        "kernel_shape": [axis.size for axis in windows],
        "strides": [axis.stride for axis in windows],
        "dilations": [axis.dilation for axis in windows],
    }
    # ONNX Runtime takes only pads that leave an element of the input in every window.
    sides = zip([*lows, *highs], windows * 2, strict=True)
    if all(isinstance(p, int) and a.dilation == 1 and 0 <= p < a.size for p, a in sides):  # type: ignore[operator]
        attributes["pads"] = [*lows, *highs]
    else:
        # Some releases would fold a Pad of 0 into the pool, and then refuse its pads.
        fill = -0.0 if op == "Add" else neutral(op, x.dtype)
        x = arrays.pad(x, x.like(fill), [0, 0, *lows], [0, 0, *highs])
    shape = (*x.shape[:2], *counts)
    if op == "Add":
        y = emit("AveragePool", [x], shape, count_include_pad=1, **attributes)
        y *= math.prod(attributes["kernel_shape"])
    else:
        y = emit("MaxPool", [x], shape, **attributes)
    return arranged(reshape(y, (*outer, *counts)), order)


def _by_taps(
    step: Step, inputs: Sequence[Tensor], initial: Sequence[Tensor], axes: list[_Axis]
) -> list[Tensor]:
    """Combine one shifted copy of the input for each element of the window."""
    pairs = zip(axes, inputs[0].shape, strict=True)
    shape = [step.builder.most((n + a.low + a.high - a.span) // a.stride + 1, 0) for a, n in pairs]
    lows, highs, sizes = [a.low for a in axes], [a.high for a in axes], [a.size for a in axes]
    padded = [arrays.pad(x, fill, lows, highs) for x, fill in zip(inputs, initial, strict=True)]

    def combine(number: Dim, state: list[Tensor]) -> list[Tensor]:
        parts = padded
        for i, axis in enumerate(axes):
            start = number // product(sizes[i + 1 :]) % axis.size * axis.dilation
            parts = [window(x, i, start, shape[i], axis.stride) for x in parts]
        return step.walk.map(step.body, [*state, *parts])

    state, count = [broadcast(x, shape) for x in initial], product(sizes)
    if not isinstance(count, int) or count > _MAX_UNROLLED:
        return control_flow.loop(step.builder, state, combine, count)
    for number in range(count):
        state = combine(number, state)
    return state
