"""Ops on single elements. Each edge value of an operand meets each of the others'."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special

from tests.sweeps.jax_cases.table import (
    ALL,
    EVERY_FLOAT,
    FLOAT32,
    FLOATS,
    INTEGERS,
    NUMBERS,
    SIGNED,
    WIDE,
    case,
    summing,
)
from tests.sweeps.operands import EVERY, data

ONE_FLOAT = """ceil floor sqrt rsqrt cbrt log tanh tan sin:sine cos:cosine exp:exponential
    log1p:log_plus_one expm1:exponential_minus_one round:round_nearest_afz is_finite
    exp2:exponential logistic:exponential"""
for entry in ONE_FLOAT.split():
    name, _, op = entry.partition(":")
    case(name, op or name, EVERY_FLOAT, getattr(lax, name), EVERY)
for name in "erf sinh cosh asin acos asinh acosh atanh".split():
    case(name, f"composite chlo.{name}", EVERY_FLOAT, getattr(lax, name), EVERY)
for name in "atan erfc erf_inv digamma bessel_i0e bessel_i1e".split():
    case(name, "", FLOATS, getattr(lax, name), EVERY)
# At its roots, 1 and 2, JAX's formula leaves only its own rounding.
case("lgamma", "", FLOATS, lambda x: jnp.exp(lax.lgamma(x)), EVERY)
case("round to even", "round_nearest_even", EVERY_FLOAT, jnp.round, EVERY)
case("abs", "abs", (*EVERY_FLOAT, *SIGNED), lax.abs, EVERY)
case("neg", "negate", (*EVERY_FLOAT, *INTEGERS), lax.neg, EVERY)
case("sign", "sign", (*EVERY_FLOAT, *INTEGERS), lax.sign, EVERY)
case("powers", "multiply", NUMBERS, lambda x: [x**n for n in (0, 2, 3, 5)], EVERY)
case("negative powers", "divide", FLOATS, lambda x: [x**n for n in (-1, -2, 0.5, -0.5)], EVERY)
case("classes", "compare", EVERY_FLOAT, lambda x: (jnp.isnan(x), jnp.isinf(x)), EVERY)
for name in "signbit trunc nan_to_num frexp modf log2 log10 spacing".split():
    case(name, "", FLOATS, getattr(jnp, name), EVERY)

TWO_NUMBERS = "add sub:subtract mul:multiply div:divide rem:remainder max:maximum min:minimum"
for entry in TWO_NUMBERS.split():
    name, _, op = entry.partition(":")
    case(name, op or name, (*EVERY_FLOAT, *INTEGERS), getattr(lax, name), EVERY, EVERY)
case("pow", "power", EVERY_FLOAT, lax.pow, EVERY, EVERY)
case("atan2", "atan2", EVERY_FLOAT, lax.atan2, EVERY, EVERY)
for name in "floor_divide remainder true_divide".split():
    case(name, "", NUMBERS, getattr(jnp, name), EVERY, EVERY)
for name in "logaddexp hypot copysign nextafter fmax heaviside isclose".split():
    case(name, "", FLOATS, getattr(jnp, name), EVERY, EVERY)
case("integer power", "", INTEGERS, jnp.power, EVERY, EVERY)
case("gcd", "while", ("int32", "int64"), jnp.gcd, EVERY, EVERY)
case("xlogy", "", WIDE, special.xlogy, EVERY, EVERY)
case(
    "with constants",
    "",
    NUMBERS,
    lambda x: [x - 0, 0 - x, x * 1, x * 0, x // 1, x // 3, x % 3, x / 1, x / 3],
    EVERY,
)
case("negative divisors", "", SIGNED, lambda x: [x // -1, x // -3, x % -3, x % -1], EVERY)
case(
    "bounds",
    "maximum minimum",
    FLOATS,
    lambda x: [f(x, b) for f in (jnp.maximum, jnp.minimum) for b in (np.inf, -np.inf, np.nan, 1)],
    EVERY,
)


def comparisons(a, b):
    return [compare(a, b) for compare in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)]


case("comparisons", "compare", ALL, comparisons, EVERY, EVERY)
case("where", "select", ALL, lambda a, b: jnp.where(a < b, a, b), EVERY, EVERY)
case("where, as bits", "select", FLOATS, lambda a: jnp.signbit(jnp.where(a < 1, a, 2)), EVERY)
case(
    "where, as an angle",
    "select",
    WIDE,
    lambda a: lax.atan2(jnp.where(a < 1, a, 2), -abs(a)),
    EVERY,
)
case("clamp", "clamp", (*EVERY_FLOAT, *INTEGERS), lax.clamp, EVERY, EVERY, EVERY)

case(
    "bits",
    "and or xor not",
    (*INTEGERS, "bool"),
    lambda a, b: (a & b, a | b, a ^ b, ~a),
    EVERY,
    EVERY,
)
case("bool arithmetic", "", ("bool",), lambda a, b: (a + b, a * b, lax.max(a, b)), EVERY, EVERY)
for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic"):
    case(name, name, INTEGERS, getattr(lax, name), EVERY, EVERY)
case("population_count", "popcnt", INTEGERS, lax.population_count, EVERY)
case("clz", "count_leading_zeros", INTEGERS, lax.clz, EVERY)
case(
    "convert",
    "convert",
    ALL,
    lambda x, _: [x.astype(to) for to in (*NUMBERS, "bool")],
    EVERY,
    np.int64(0),
)
case(
    "convert and back",
    "convert",
    ALL,
    lambda x: [x.astype(to).astype(x.dtype) for to in ("int8", "int32", "bool")],
    EVERY,
)


def bit_casts(x):
    whole = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    parts = lax.bitcast_convert_type(x, "uint8")
    return whole, parts, lax.bitcast_convert_type(parts ^ 1, x.dtype)


case("bitcast", "bitcast_convert", (*EVERY_FLOAT, "uint32", "int64"), bit_casts, EVERY)
case(
    "reduce_precision",
    "reduce_precision",
    FLOATS,
    lambda x: [lax.reduce_precision(x, *bits) for bits in ((5, 10), (8, 7), (4, 3), (8, 23))],
    EVERY,
)

ACTIVATIONS = """relu relu6 sigmoid softplus soft_sign silu log_sigmoid leaky_relu hard_sigmoid
    hard_silu hard_tanh elu celu selu mish squareplus sparse_plus"""
for name in ACTIVATIONS.split():
    summing(name, "", FLOATS, getattr(nn, name), EVERY)
summing("gelu", "", FLOATS, lambda x: nn.gelu(x, approximate=False), EVERY)
summing("gelu with tanh", "tanh", FLOATS, nn.gelu, EVERY)
for name in "ndtr log_ndtr ndtri logit entr".split():
    summing(name, "", WIDE, getattr(special, name), EVERY)


def on_complex(function):
    def call(*parts):
        result = function(*map(lax.complex, parts[::2], parts[1::2]))
        return result.real, result.imag

    return call


PARTS = [data(6, 5)] * 4
summing("complex sums", "complex real imag", WIDE, on_complex(lambda a, b: -a + b - 1j), *PARTS)
summing("complex product", "", WIDE, on_complex(lax.mul), *PARTS)
summing("complex quotient", "", WIDE, on_complex(lax.div), *PARTS)
summing("complex abs", "", WIDE, lambda a, b: abs(lax.complex(a, b)), EVERY, EVERY)
summing("complex exp", "", WIDE, on_complex(lax.exp), EVERY, EVERY)
summing("complex sum", "", WIDE, on_complex(lambda a: a.sum(1)), *PARTS[:2])
summing("complex matmul", "", WIDE, on_complex(lambda a, b: a @ b.T), *PARTS)
case("1 / relu", "maximum", FLOATS, lambda x: (1 / nn.relu(x), 1 / lax.min(x * 0, -x)), EVERY)
case("complex as bool", "", WIDE, lambda a, b: lax.complex(a, b).astype(bool), EVERY, EVERY)


def draws(words):
    key, random = jax.random.wrap_key_data(words), jax.random
    return [
        random.uniform(key, (50,)),
        random.normal(key, (50,)),
        random.randint(key, (50,), -7, 2**31 - 1),
        random.bernoulli(key, 0.3, (50,)),
        random.categorical(key, jnp.arange(12.0).reshape(3, 4)),
        random.permutation(key, 20),
    ]


case("random", "", FLOAT32, draws, np.array([2**32 - 1, 42], np.uint32), may_be_dynamic=False)
