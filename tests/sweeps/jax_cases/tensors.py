"""Ops that move, pick, sort or combine elements."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.sweeps.jax_cases.table import (
    ALL,
    EVERY_FLOAT,
    FLOAT32,
    FLOATS,
    INTEGERS,
    NUMBERS,
    SOME,
    USUAL,
    WIDE,
    case,
    summing,
    without_nan,
)
from tests.sweeps.operands import EVERY, data, mask, weights

X, LONG = data(6, 5), data(3, 70)
# Inside an axis of 6, at its ends, and far beyond them.
PLACES = np.array([0, 5, -1, -6, 6, -7, 3, 2**31 - 1, -(2**31)], np.int32)
FAR_PLACES = np.array([1, 2**32 + 2, -(2**32) + 3, 2**63 - 1, -(2**63)], np.int64)
UNSIGNED_PLACES = np.array([1, 6, 2**32 + 2, 2**63 + 3, 2**64 - 1], np.uint64)
REPEATED = np.array([0, 3, 3, -1, 9, 3], np.int32)
APART = np.array([4, -1, 9, 0, -8, 2], np.int32)


def moves(x):
    spread = jnp.broadcast_to(x[:, None], (x.shape[0], 2, x.shape[1]))
    return x.T, x.reshape(-1), spread, jnp.flip(x), jnp.concatenate([x, x[1:]]), x[1::2, :-1]


MOVING = """transpose reshape dynamic_reshape broadcast_in_dim dynamic_broadcast_in_dim reverse
    concatenate slice get_dimension_size @shape_assertion constant func.call"""
case("moves", MOVING, ALL, moves, X)
case("pad", "pad", ALL, lambda x: lax.pad(x, x[0, 0], [(1, 2, 0), (-1, 2, 2)]), X)
case("pad by a size", "dynamic_pad", USUAL, lambda x: jnp.pad(x, [(0, x.shape[1]), (1, 0)]), X)
case(
    "pad with a constant",
    "pad",
    FLOATS,
    lambda x: [jnp.pad(x, 1, constant_values=c) for c in (-0.0, np.nan, -np.inf)],
    X,
)
case(
    "iota",
    "iota dynamic_iota",
    NUMBERS,
    lambda x: lax.broadcasted_iota(x.dtype, x.shape, 1),
    data(2, 300),
)
case("triangles", "select", SOME, lambda x: (jnp.tril(x), jnp.triu(x, 1)), X)
case("barrier", "optimization_barrier", USUAL, lax.optimization_barrier, X)


def reads(x, places):
    modes = [x.at[places].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")]
    along = jnp.take_along_axis(x, places[:, None], 0)
    return modes, along, x[places, places]


def at_each(x, places):
    def one(i):
        written = lax.dynamic_update_slice(x, x[:2, :3], (i, i))
        return lax.dynamic_slice(x, (i, i), (2, 3)), written

    return [one(i) for i in places], jax.vmap(one)(places)


def rows_at(x, places):
    starts, sizes = places[:, None], (1, x.shape[1])
    rows = lax.gather(x, starts, lax.GatherDimensionNumbers((1,), (0,), (0,)), sizes, mode="clip")
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return rows, lax.scatter_max(x, starts, rows + 9, numbers, mode="drop")


def writes(x, places):
    return x.at[places].set(x[0]), x.at[places, places].set(x[0, 0], mode="clip")


for name, places in {"": PLACES, ", far": FAR_PLACES, ", unsigned": UNSIGNED_PLACES}.items():
    dtypes = FLOAT32 if name else SOME
    # `jnp` itself wraps a 64-bit index into a small axis, but only where its size is fixed.
    fixed = {"may_be_dynamic": not name}
    case(f"gather{name}", "gather", dtypes, reads, X, places, **fixed)
    case(f"windows{name}", "dynamic_slice dynamic_update_slice", dtypes, at_each, X, places)
    case(f"scatter{name}", "scatter", dtypes, writes, X, places, **fixed)
    case(f"rows{name}", "dynamic_gather scatter", FLOAT32, rows_at, X, places)
case(
    "narrow indices",
    "gather",
    FLOAT32,
    lambda x, i: (x[i], x.at[i].set(1)),
    data(100),
    np.array([-128, 127, -1], np.int8),
)
case("set", "scatter", ALL, lambda x, i, y: x.at[i].set(y), weights(6, 5), APART, weights(6, 5))
for name in "add subtract multiply min max".split():
    summing(
        f"scatter {name}",
        "scatter",
        NUMBERS,
        lambda x, i, y, name=name: getattr(x.at[i], name)(y),
        weights(6, 5),
        REPEATED,
        weights(6, 5),
    )
case("scatter a function", "scatter", WIDE, lambda x, i: x.at[i].apply(jnp.negative), X, REPEATED)
summing(
    "segments",
    "scatter",
    USUAL,
    lambda x, i: [f(x, i, 5) for f in (jax.ops.segment_sum, jax.ops.segment_max)],
    weights(6, 5),
    REPEATED,
)
case("one_hot", "", ("int32", "int64", "uint8"), lambda i: jax.nn.one_hot(i, 5), EVERY)

for name in "sum prod max min".split():
    function = getattr(jnp, name)
    summing(name + " of all", "reduce", NUMBERS, lambda x, f=function: [f(x, 0), f(x, 1), f(x)], X)
summing(
    "long reductions",
    "reduce",
    NUMBERS,
    lambda x: (x.sum(1, dtype=x.dtype), x.max(1), x.min(1)),
    LONG,
)
case(
    "sums of constants",
    "reduce",
    ("bool",),
    lambda m, _: [
        jnp.where(m, n, 0).sum(1, dtype=n.dtype) for n in (np.int32(2**30 + 1), np.int64(2**53 + 1))
    ],
    mask(6, 5),
    np.int64(0),
)
summing("narrow products", "reduce", INTEGERS, lambda x: x.prod(1, dtype=x.dtype), X)
for name in "mean var nanmax nansum nanmean median ptp".split():
    summing(
        name,
        "",
        WIDE,
        lambda x, name=name: getattr(jnp, name)(x, 1),
        X,
        may_be_dynamic=name != "median",
    )
summing(
    "masked",
    "reduce",
    FLOATS,
    lambda x, m: (x.sum(1, where=m), x.max(1, where=m, initial=-1)),
    X,
    mask(6, 5),
)
case("any and all", "reduce", ("bool",), lambda x: (x.any(1), x.all(0), x.sum(1)), mask(6, 5))
case("reduce bits", "reduce", ("int32", "uint64"), lambda x: jnp.bitwise_xor.reduce(x, 1), X)
case(
    "argmax",
    "reduce",
    ALL,
    lambda x: [f(x, axis) for f in (jnp.argmax, jnp.argmin) for axis in (0, 1)],
    LONG,
)
case(
    "argmax of edges",
    "reduce",
    ALL,
    lambda a, b: [f(jnp.stack([a, b]), 0) for f in (jnp.argmax, jnp.argmin)],
    EVERY,
    EVERY,
)
summing(
    "max of edges",
    "reduce",
    (*NUMBERS, "bool"),
    lambda a, b: [f(jnp.stack([a, b], 1), 1) for f in (jnp.max, jnp.min)],
    EVERY,
    EVERY,
)
for name in "cumsum cumprod cummax cummin cumlogsumexp".split():
    summing(
        name,
        "reduce_window @stablehlo.dynamic_reduce_window",
        FLOATS if name == "cumlogsumexp" else NUMBERS,
        lambda x, name=name: [getattr(lax, name)(x, *how) for how in ((0, False), (1, True))],
        X,
    )


def sorts(x):
    return jnp.sort(x), jnp.argsort(x), jnp.argsort(x, 0, descending=True)


case("sort", "sort", ALL, sorts, LONG)
case("sort edges", "sort", ALL, lambda x: sorts(jnp.concatenate([x, x[::-1]])), EVERY)
case("sort by two keys", "sort", SOME, lambda a, b: lax.sort((a, b), num_keys=2), EVERY, EVERY)
case("top_k", "chlo.top_k", (*EVERY_FLOAT, *INTEGERS), lambda x: lax.top_k(x, 40), LONG)
case(
    "top_k of edges",
    "@stablehlo.dynamic_top_k",
    (*EVERY_FLOAT, *INTEGERS),
    lambda x: lax.top_k(x, x.shape[0]),
    EVERY,
)
# No ONNX op reads the sign of a NaN, by which XLA ranks it.
case(
    "top_k of negatives",
    "chlo.top_k",
    FLOATS,
    lambda x: lax.top_k(-x, 40),
    LONG,
    defined=without_nan,
)
case(
    "approx_max_k",
    "@ApproxTopK",
    FLOATS,
    lambda x: (lax.approx_max_k(x, 4)[0], lax.approx_min_k(x, 4)[0]),
    LONG,
    signs_zeros=False,
    defined=without_nan,
)
case(
    "approx_max_k of a size",
    "@stablehlo.dynamic_approx_top_k",
    FLOAT32,
    lambda x: lax.approx_max_k(x, x.shape[1] - 1)[0],
    LONG,
    signs_zeros=False,
    defined=without_nan,
)
case(
    "searchsorted",
    "",
    SOME[:-1],
    lambda x: [jnp.searchsorted(jnp.sort(x), x, side) for side in ("left", "right")],
    EVERY,
    may_be_dynamic=False,
)
case(
    "unique",
    "",
    USUAL,
    lambda x: jnp.unique(x, size=8, return_counts=True),
    X,
    may_be_dynamic=False,
)


def branches(x, places):
    return [lax.switch(i, [lambda: x, lambda: x[::-1], lambda: x * x]) for i in places]


def loops(x):
    last, rows = lax.scan(lambda c, row: (lax.max(c, row), c), x[0], x, reverse=True)
    return last, rows, lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x), (0, x))


def counted(start):
    return [lax.fori_loop(i, i + 3, lambda k, c: c + k // 7 + (k + 9 > 0), i * 0) for i in start]


case("switch", "case", SOME, branches, X, PLACES)
case("cond", "case", SOME, lambda x: lax.cond(x[0, 0] > x[0, 1], lambda: x, lambda: x[::-1]), X)
summing("loops", "while", SOME, loops, X)
case(
    "counters", "while", FLOAT32, counted, np.array([-9, 2**31 - 5, 2**31 - 2, -(2**31)], np.int32)
)
case(
    "counters as indices",
    "while",
    FLOAT32,
    lambda x, i: lax.fori_loop(i, 2, lambda k, c: c + x[k] * jnp.abs(k), x[0]),
    X,
    np.int32(-3),
)
case(
    "negative starts",
    "real_dynamic_slice",
    FLOAT32,
    lambda x, places: [
        lax.dynamic_slice_in_dim(x, i, x.shape[0] - 2, allow_negative_indices=False) for i in places
    ],
    X,
    PLACES,
)
case("long counters", "while", FLOAT32, counted, np.array([2**53, 2**63 - 5, 2**63 - 2], np.int64))
