"""Elementwise ops on the values at which ONNX and StableHLO differ."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.stablehlo.differential import check, normal, quick
from tests.support.releases import at_least

FLOATS = ["float32", "bfloat16", "float64", "float16"]
INTEGERS = ["int32", "uint32", "int64", "uint64", "int8", "uint8", "int16", "uint16"]
EDGES = [
    0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    1e-3,
    -0.2,
    0.3,
    7.25,
    -9,
    np.inf,
    -np.inf,
    np.nan,
]


def floats(dtype):
    return np.array(EDGES).astype(jnp.dtype(dtype))


def integers(dtype):
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 33, 64, 100, -1, -2, -7, 3 << 30]).astype(dtype)
    return np.concatenate([small, np.array([limits.min, limits.max, limits.max - 1], dtype)])


def pairs(x):
    return np.repeat(x, len(x)), np.tile(x, len(x))


@pytest.mark.parametrize("dtype", quick(FLOATS, 1))
def test_functions_of_one_float(dtype):
    names = """abs neg sign floor ceil round exp expm1 log log1p sqrt rsqrt cbrt sin cos tan tanh
        logistic is_finite erf erfc sinh cosh asin acos atan asinh acosh atanh square""".split()
    if not at_least("onnxruntime", "1.32"):  # Its Erf of NaN was 1.
        names.remove("erf")
    functions = [getattr(lax, name) for name in names] + [jnp.round, jnp.isnan, jnp.isinf]
    check(lambda x: [f(x) for f in functions], floats(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log1p_and_expm1_keep_their_precision_near_zero(dtype):
    x = np.outer([1, -1], 10.0 ** -np.arange(0.25, 20, 0.25)).astype(dtype)
    check(lambda x: (lax.log1p(x), lax.expm1(x), lax.logistic(60 * x)), x, absolute=0)


@pytest.mark.parametrize("dtype", quick(FLOATS, 2))
def test_functions_of_two_floats(dtype):
    names = "add sub mul div rem pow max min atan2 eq ne lt le gt ge".split()
    check(lambda a, b: [getattr(lax, name)(a, b) for name in names], *pairs(floats(dtype)))


@pytest.mark.parametrize("dtype", quick(INTEGERS, 1))
def test_integers_wrap_and_divide_by_zero_as_in_xla(dtype):
    names = """add sub mul div rem max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor
        shift_left shift_right_logical shift_right_arithmetic""".split()
    unary = [lax.neg, lax.sign, lax.bitwise_not, lax.population_count, lax.clz, jnp.abs]

    def function(a, b):
        binary = [getattr(lax, name)(a, b) for name in names]
        return binary, [f(a) for f in unary], a // b, a % b, jnp.where(a < b, a, b), a**3

    check(function, *pairs(integers(dtype)))


def test_booleans():
    def function(a, b):
        return a & b, a | b, a ^ b, ~a, a < b, a >= b, a == b, lax.max(a, b), jnp.where(a, b, ~b)

    check(function, *pairs(np.array([False, True])))


@pytest.mark.parametrize("dtype", quick(FLOATS, 2))
def test_floats_saturate_in_integer_types(dtype):
    large = [127.9, 128, -129, 255.5, 300, 6e4, 2.0**31, -(2.0**31), 3e9, 5e9, 2.0**63, 1e19, -1e30]
    with np.errstate(over="ignore"):
        x = np.array(EDGES + large).astype(jnp.dtype(dtype))
    check(lambda x, _: [x.astype(to) for to in [*INTEGERS, "bool"]], x, np.int64(0))


@pytest.mark.parametrize("dtype", quick(["int64", "uint32", "int8", "uint64"], 2))
def test_integers_wrap_in_other_types(dtype):
    targets = [*INTEGERS, "bool", "float32", "float64"]
    check(lambda x, _: [x.astype(to) for to in targets], integers(dtype), np.int64(0))


@pytest.mark.parametrize("dtype", quick(FLOATS, 2))
def test_bit_casts_are_exact(dtype):
    limits = jnp.finfo(dtype)
    extremes = np.array([limits.max, limits.tiny, limits.smallest_subnormal], limits.dtype)
    x = np.concatenate([floats(dtype)[:-1], extremes, normal(50).astype(limits.dtype)])
    bits = x.view(f"int{limits.bits}")

    def function(x, bits):
        halves = lax.bitcast_convert_type(x, "uint8")
        back = lax.bitcast_convert_type(bits, dtype)
        whole = lax.bitcast_convert_type(halves, bits.dtype)
        return lax.bitcast_convert_type(x, bits.dtype), halves, whole, back, jnp.signbit(x)

    check(function, x, bits, absolute=0)


def test_reduce_precision():
    x = np.concatenate(
        [floats("float32"), normal(40) * 10.0 ** np.arange(-20, 20, dtype="float32")]
    )
    check(lambda x: [lax.reduce_precision(x, *p) for p in ((5, 10), (8, 7), (4, 3))], x, absolute=0)
