"""Seeded random configurations of the ops that have the most attributes."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.stablehlo.differential import check


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def order(self, count):
        return self.random.permutation(count).tolist()

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def array(self, shape, dtype="float32"):
        return self.random.integers(-9, 10, shape).astype(dtype)


def windows(draw):
    """An operand, indices into it, and the roles of the axes, as gather and scatter share them."""
    shape = draw.numbers(draw.number(1, 4), 1, 5)
    roles = [draw.choice("batching", "collapsed", "window", "window") for _ in shape]
    batching, collapsed, window = (
        tuple(axis for axis, each in enumerate(roles) if each == role)
        for role in ("batching", "collapsed", "window")
    )
    free = [axis for axis in draw.order(len(shape)) if axis not in batching]
    if not free:
        return windows(draw)
    indexed = tuple(free[: draw.number(1, len(free))])
    sizes = [draw.choice(n, draw.number(1, n)) if i in window else 1 for i, n in enumerate(shape)]
    dims = [*(shape[axis] for axis in batching), *draw.numbers(draw.number(0, 2), 1, 3)]
    order = draw.order(len(dims))
    batch, paired = [dims[i] for i in order], tuple(map(order.index, range(len(batching))))
    indices = draw.random.integers(-1, 5, (*batch, len(indexed))).astype("int32")
    offsets = tuple(sorted(draw.order(len(batch) + len(window))[: len(window)]))
    lengths, rest = iter(sizes[axis] for axis in window), iter(batch)
    picked = [next(lengths if i in offsets else rest) for i in range(len(batch) + len(window))]
    return (
        draw.array(shape),
        indices,
        (offsets, collapsed, indexed, batching, paired),
        sizes,
        picked,
    )


def gather(draw):
    x, indices, roles, sizes, _ = windows(draw)
    numbers, mode = lax.GatherDimensionNumbers(*roles), draw.choice("clip", "fill")
    whole = [
        size == n and i not in roles[1] + roles[3]
        for i, (size, n) in enumerate(zip(sizes, x.shape, strict=True))
    ]

    def function(x, indices):
        extents = [
            n if all_of_it else s for s, n, all_of_it in zip(sizes, x.shape, whole, strict=True)
        ]
        return lax.gather(x, indices, numbers, extents, mode=mode)

    return function, [x, indices], [i for i in range(x.ndim) if i not in roles[3]]


def scatter(draw):
    x, indices, roles, _, picked = windows(draw)
    numbers, mode = lax.ScatterDimensionNumbers(*roles), draw.choice("clip", "drop", "drop")
    op = draw.choice(
        lax.scatter, lax.scatter_add, lax.scatter_sub, lax.scatter_min, lax.scatter_mul
    )
    # Which of two writes to one place lasts is left open, so they write the same.
    updates = np.full(picked, 77, "float32") if op is lax.scatter else draw.array(picked)

    def function(x, indices, updates):
        return op(x, indices, updates, numbers, mode=mode)

    return function, [x, indices, updates], [i for i in range(x.ndim) if i not in roles[3]]


def convolution(draw):
    rank, dtype = draw.choice(1, 1, 2, 2, 3), draw.choice("float32", "float32", "float32", "int32")
    groups, parts = draw.choice((1, 1), (1, 1), (2, 1), (3, 1), (1, 2))
    inputs, outputs = draw.number(1, 2), draw.number(1, 2) * groups * parts
    taps, dilations = draw.numbers(rank, 1, 3), draw.numbers(rank, 1, 2)
    spread = draw.choice((1,) * rank, draw.numbers(rank, 1, 3))
    padding, strides = [draw.numbers(2, -1, 3) for _ in taps], draw.numbers(rank, 1, 3)
    numbers = lax.ConvDimensionNumbers(*(tuple(draw.order(rank + 2)) for _ in range(3)))
    x = draw.array((draw.number(1, 2) * parts, inputs * groups, *draw.numbers(rank, 7, 9)), dtype)
    kernel = draw.array((outputs, inputs, *taps), dtype)

    def function(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, spread, dilations, numbers, groups, parts
        )

    arrays = [x.transpose(np.argsort(numbers[0])), kernel.transpose(np.argsort(numbers[1]))]
    return function, arrays, numbers[0][2:]


def dot_general(draw):
    batch, inner, left, right = (draw.numbers(draw.number(0, 2), 1, 4) for _ in range(4))
    dtype, result = draw.choice(("float32", None), ("int8", "int32"), ("bfloat16", "float32"))
    arrays, places = [], []
    for free in (left, right):
        order = draw.order(len(dims := (*batch, *inner, *free)))
        arrays.append(draw.array([dims[i] for i in order], jnp.dtype(dtype)))
        places.append([order.index(i) for i in range(len(dims))])
    shared = len(batch) + len(inner)
    numbers = [p[len(batch) : shared] for p in places], [p[: len(batch)] for p in places]

    def function(a, b):
        return lax.dot_general(a, b, numbers, preferred_element_type=result)

    return function, arrays, places[0][shared:]


def reduce_window(draw):
    rank, dtype = draw.number(1, 4), draw.choice("float32", "float32", "int32")
    low = -math.inf if dtype == "float32" else np.iinfo(dtype).min
    initial, op = draw.choice((0, lax.add), (low, lax.max), (low, lax.max), (2, lax.min))
    axes = [
        (*draw.numbers(2, 1, 3), draw.numbers(2, 0, 2), draw.choice(1, 1, 2), draw.choice(1, 1, 2))
        if draw.number(0, 2)
        else (1, 1, (0, 0), 1, 1)
        for _ in range(rank)
    ]

    def function(x):
        return lax.reduce_window(x, np.array(initial, dtype), op, *zip(*axes, strict=True))

    return function, [draw.array(draw.numbers(rank, 5, 7), dtype)], range(rank)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("make", [gather, scatter, convolution, dot_general, reduce_window])
def test_random_configurations_match_jax(make, symbolic, sample_size):
    for seed in range(symbolic, sample_size(8, 200), 2):
        draw = Draw(seed)
        function, (x, *rest), varying = make(draw)
        varying = varying if symbolic else ()
        shape = ", ".join(f"d{i}" if i in varying else str(n) for i, n in enumerate(x.shape))
        limits = [f"d{axis} >= {x.shape[axis]}" for axis in varying]
        larger = draw.array(
            [n + draw.number(1, 3) * (i in varying) for i, n in enumerate(x.shape)], x.dtype
        )
        shapes, more = [shape, *["..."] * len(rest)], [[larger, *rest]] * symbolic
        try:
            check(function, x, *rest, shapes=shapes, constraints=limits, more=more, absolute=10)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
