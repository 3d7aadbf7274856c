"""Ops that move or combine elements. Each graph is made once, and run at several sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.stablehlo.differential import check, normal, ops_in, quick


def rows(x):
    return x.shape[0]


def pool(x, initial, combine, padding="SAME"):
    return lax.reduce_window(x, np.array(initial, x.dtype), combine, (2, 3), (2, 2), padding)


def recur(x, **options):
    return lax.scan(lambda c, row: (jnp.tanh(c + row), (c * row, c.sum())), x[0], x, **options)


FAMILIES = {
    "shapes": lambda x: (
        x.T,
        x.reshape(-1),
        x.reshape(x.shape[1], 1, -1),
        x[None, :, None],
        jnp.broadcast_to(x[:, None], (rows(x), 3, x.shape[1])),
        jnp.concatenate([x, x[:1], x * 2]),
        jnp.tile(x, (2, 1)),
        jnp.flip(x),
        jnp.roll(x, 2, 1),
        jnp.tril(x),
        jnp.arange(rows(x)) * x.shape[1],
        x / x.size,
        jnp.array([rows(x) // 2, -rows(x) // 2, x.shape[1] % 3]),
        jnp.zeros((rows(x), 2)),
    ),
    "slices": lambda x: (
        x[1:, :-1],
        x[::2, 1::3],
        x[-1],
        x[:, ::-2],
        x[:, :100],
        x[:0],
        lax.slice(x, (1, 0), x.shape, (1, 2)),
        jnp.split(x, [1], axis=1),
        x.at[1:, 0].set(5),
        x.at[-1].mul(2),
    ),
    "pads": lambda x: (
        lax.pad(x, x[0, 0], [(1, 2, 0), (0, 0, 2)]),
        lax.pad(x, 1.5, [(-1, 2, 1), (2, -3, 1)]),
        jnp.pad(x, [(0, -rows(x) % 4), (x.shape[1], 0)]),
        jnp.pad(x, 1, mode="edge"),
        jnp.pad(x, 1, mode="reflect"),
    ),
    "reductions": lambda x: (
        [f(x, axis) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.var) for axis in (0, None)],
        jnp.any(x > 1, 1),
        jnp.all(x > -1, 0),
        jnp.argmax(x, 1),
        jnp.argmin(x),
        jax.nn.softmax(x),
        jnp.max(x, 1, initial=0.5),
        lax.reduce((x * 99).astype("int32"), 0, lax.bitwise_xor, (1,)),
        lax.reduce((x, -x), (0.0, -np.inf), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (0,)),
    ),
    "cumulative": lambda x: [
        f(x, axis, reverse=backward)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp)
        for axis, backward in ((0, False), (1, True))
    ],
    "pools": lambda x: (
        pool(x, -np.inf, lax.max),
        pool(x, np.inf, lax.min, "VALID"),
        pool(x, 0, lax.add),
        pool(x, 1, lax.mul),
        pool(x, 5, lax.add),
        pool((x * 9).astype("int32"), 0, lax.add),
        lax.reduce_window(x, 0.0, lax.add, (rows(x), 2), (1, 1), "VALID"),
    ),
    "sorts": lambda x: (
        jnp.sort(x, 0),
        jnp.argsort(jnp.round(x)),
        jnp.argsort(jnp.round(x), descending=True),
        lax.sort((x > 0, jnp.round(x.T.reshape(x.shape)), x), num_keys=2),
        lax.top_k(x, 2),
        lax.top_k(x, x.shape[1] - 1),
        lax.approx_max_k(x, 2),
        lax.approx_min_k(x, 2, reduction_dimension=0),
    ),
    "products": lambda x: (
        x @ x.T,
        x @ x[0],
        x[0] @ x[0],
        jnp.einsum("ij,ij->i", x, x),
        jnp.einsum("ij,kl->ikjl", x, x),
        lax.conv(x[None, None], normal(2, 1, 2, 3), (2, 2), "SAME"),
        lax.conv_transpose(x[None, :, :, None], normal(3, 3, 1, 2), (2, 2), "SAME"),
        jax.image.resize(x, (2 * rows(x), 2 * x.shape[1]), "bilinear"),
        jax.image.resize(x, (2 * rows(x), 2 * x.shape[1]), "nearest"),
    ),
    "control": lambda x: (
        recur(x),
        recur(x, reverse=True),
        lax.fori_loop(1, rows(x), lambda i, c: c.at[i].add(c[i - 1]), x),
        lax.while_loop(lambda c: jnp.abs(c).sum() < 500, lambda c: c * 2, x),
        lax.cond(x[0, 0] > 0, lambda: x + 1, lambda: x),
        lax.map(lambda row: recur(jnp.outer(row, row))[0], x),
    ),
    "gradients": lambda x: jax.grad(lambda x: (jnp.tanh(x @ x.T)[1:, ::2] ** 2).mean())(x),
}


@pytest.mark.parametrize("family", quick(FAMILIES, 2))
def test_with_fixed_sizes(family):
    check(FAMILIES[family], normal(5, 7))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_symbolic_sizes(family, sample_size):
    more = [[normal(*shape)] for shape in sample_size([], [(2, 3), (3, 4), (17, 9), (8, 8)])]
    limits = ["n >= 2", "m >= 3"]
    check(FAMILIES[family], normal(4, 6), shapes=["n, m"], constraints=limits, more=more)


def test_nan_and_infinity_in_reductions_pools_and_sorts():
    x = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, -np.inf, 1, 2, -3], (40, 4))
    x[:4] = -np.inf

    def function(x):
        extremes = [
            f(x, axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for axis in (0, 1)
        ]
        pools = pool(x, -np.inf, lax.max), pool(x, np.inf, lax.min), pool(x, 0, lax.add)
        scattered = x[0].at[np.arange(40) % 3].max(x[:, 1])
        return extremes, pools, jnp.argsort(x, 0), lax.top_k(x.T, 20), lax.cummax(x, 1), scattered

    check(function, x.astype("float32"))


@pytest.mark.parametrize(
    "dtype", quick(["int32", "uint64", "int64", "uint8", "int16", "uint32"], 2)
)
def test_integer_reductions_wrap(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (5, 19), dtype)

    def function(x):
        sums = [f(x, 1, dtype=dtype) for f in (jnp.sum, jnp.prod, jnp.cumsum)]
        moved = jnp.pad(x, 1, constant_values=3), x.at[np.array([1, 1, 9])].add(x[0])
        return sums, x.max(1), x.min(0), x.argmax(1), jnp.sort(x), x @ x.T, moved

    check(function, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_floats_go_through_every_kind_of_op(dtype):
    weights = normal(20, 6).astype(jnp.dtype(dtype))

    def function(x):
        conv = lax.conv(x[None, None], weights[None, None, :2, :2], (1, 1), "SAME")
        moved = jnp.pad(x, 1), x.at[np.array([0, 0])].add(1), jnp.sort(x), jnp.tile(x[0], (3, 1))
        return x @ weights.T, conv, moved, x.max(0), pool(x, -np.inf, lax.max), recur(x)[0]

    check(function, normal(4, 6).astype(weights.dtype), absolute=4)


@pytest.mark.parametrize("shapes", [None, ["n, m", ""]])
def test_computed_positions_are_clamped_dropped_or_filled(shapes):
    def function(x, i):
        return (
            lax.dynamic_slice(x, (i, 1 - i), (2, 2)),
            lax.dynamic_slice_in_dim(x, i, rows(x) - 1),
            lax.dynamic_update_slice(x, x[:2, :2] * 2, (i, i)),
            lax.dynamic_update_slice(x, x[:, :1] * 2, (i, i)),
            x[i],
            jnp.take(x, i + np.arange(3), 1),
            jnp.take_along_axis(x, jnp.full((rows(x), 2), i), 1),
            x.at[i].set(0),
            x.at[i + np.arange(3), 1].add(1, mode="clip"),
            x.at[i + np.arange(2)].apply(jnp.sin),
            lax.switch(i, [lambda: x, lambda: -x, lambda: x * x]),
            lax.fori_loop(i, 4, lambda k, c: c + k, x),
        )

    more = [(normal(4, 5), np.int32(i)) for i in (-9, -1, 0, 3, 4, 50)]
    limits = ["n >= 2", "m >= 2"]
    check(function, normal(4, 5), np.int32(1), shapes=shapes, constraints=limits, more=more)


@pytest.mark.parametrize("dtype", quick(["float32", "float64"], 1))
def test_fourier_transforms_and_complex_numbers(dtype):
    def function(x):
        z = jnp.fft.fft(x) * (normal(6) + 1j * normal(4, 6)) + jnp.exp(1j * x)
        spectra = [
            jnp.fft.rfft(x),
            jnp.fft.rfft2(x),
            jnp.fft.ifft2(z),
            jnp.fft.rfft(x, 128) / (2 - 1j),
        ]
        spectra += [
            z.conj()[..., ::2].sum(1),
            z @ z[0].T,
            jnp.fft.rfft(x, 400) * np.exp(1j * normal(201)),
        ]
        back = [jnp.fft.irfft(z, 10), jnp.fft.irfft(z, 11), jnp.fft.irfft2(z)]
        return back, [(s.real, s.imag) for s in spectra], jnp.abs(z), jnp.angle(z)

    check(function, normal(2, 4, 6, dtype=dtype), shapes=["b, 4, 6"], absolute=10)


def test_top_k_puts_negative_zero_last():
    check(lambda x: lax.top_k(x * 0, 4), np.array([-1, 1, -1, 1, 1], "float32"))


def test_booleans_go_through_every_kind_of_op():
    def function(x):
        scattered = x.at[3].set(True), x.at[np.array([1, 2])].max(True)
        return x & (normal(300) > 0), scattered, jnp.sort(x), x.argmax(), x @ x, jnp.pad(x, 1)

    check(function, normal(300) < 0.3)


def test_a_symbolic_size_may_be_zero():
    def function(x):
        rest = x[1:]
        reduced = rest.sum(0), rest.max(0, initial=0.0), (rest > 0).all(), (rest > 0).any(0)
        moved = lax.pad(rest, 0.0, [(1, 1, 2), (0, 0, 0)]), x[1::2], rest.ravel(), jnp.flip(rest)
        return reduced, moved, rest.T @ rest, x.at[1:].add(rest), jnp.sort(rest, 0)

    check(function, normal(1, 3), shapes=["n, 3"], more=[[normal(4, 3)]])


def test_a_buffer_that_a_loop_reads_is_still_carried():
    def advance(i, state):
        buffer, total = state
        written = lax.dynamic_update_slice(buffer, total[None], (i,))
        return written, lax.cond(i > 1, buffer.sum, lambda: total)

    check(lambda x: lax.fori_loop(0, 4, advance, (x, x[0])), normal(4))


def test_a_nested_export_and_a_sharding_constraint():
    struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), "float32")
    inner = jax.export.export(jax.jit(jnp.ravel), platforms=["cuda", "cpu"])(struct)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("d",)), jax.P("d"))
    check(inner.call, normal(2, 3), shapes=["n, m"])
    check(lambda x: lax.with_sharding_constraint(x * 2, sharding), normal(4))


def test_search_and_counting():
    def function(x, i):
        found = jnp.searchsorted(jnp.sort(x), x + 0.1)
        return found, jnp.bincount(i, length=4), jnp.nonzero(x > 0, size=5), jnp.median(x)

    check(function, normal(9), np.array([0, 3, 3, 7, 1], "int32"))


def test_a_size_is_recovered_from_a_dim_that_is_an_expression():
    def function(x, y):
        return x.reshape(-1, 2).sum(1), jnp.arange(rows(y) - rows(x))

    more = [(normal(2), normal(4))]
    check(function, normal(6), normal(11), shapes=["2*n", "2*n + k + 1"], more=more)


def test_a_function_with_the_name_of_floor_division_is_not_taken_for_it():
    @jax.jit
    def remainder(a, b):
        return a + b

    check(lambda x: remainder(jnp.int32(rows(x)), jnp.int32(3)) + x, normal(5), shapes=["n"])


def test_a_scan_is_a_counted_loop_that_stacks_its_rows():
    model = check(recur, normal(5, 3), shapes=["n, 3"], more=[[normal(1, 3)]])
    (loop,) = (node for node in model.graph if node.op_type == "Loop")
    assert loop.inputs[0] is not None
    assert "ScatterND" not in ops_in(model)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: jax.nn.softmax(x, 1), "Softmax"),
        (lambda x: jax.nn.gelu(x, approximate=False) @ normal(5, 2), "Gelu"),
        (lambda x: x[:, ::2, 1::3], "Slice"),
    ],
)
def test_what_jax_spells_out_becomes_one_op_again(function, op):
    x = normal(3, 5, 5)
    x[0, :, 1], x[1, 2, 1], x[2, 2, 1] = -np.inf, np.nan, np.inf
    ops = set(ops_in(check(function, x, shapes=["b, n, 5"])))
    assert op in ops
    assert not ops & {"Exp", "Range", "GatherND"}


def test_what_only_resembles_a_pattern_stays_as_it_is():
    def function(x):
        top, counts = jnp.exp(x - x.max(1, keepdims=True)), jnp.arange(4)
        gelu = 0.5 * x * lax.erfc(-x.T * 0.5**0.5)
        return (
            top / top.sum(1),
            top / top.sum(0, keepdims=True),
            gelu,
            x[counts * 2],
            x[counts, counts],
        )

    check(function, normal(4, 4))


def test_a_loops_counter_wraps():
    check(lambda x: lax.fori_loop(70000, 70009, lambda i, c: c + (i * i) // 7, x), np.int32(0))


def test_a_dense_layer_is_two_nodes():
    model = check(lambda x: x @ normal(3, 4) + normal(4), normal(2, 5, 3), shapes=["b, n, 3"])
    assert ops_in(model) == ["MatMul", "Add"]
