from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.lowering import ratios, sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.subbyte import CARRIERS, carrier
from dltypes.lowering.tensor import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    Tensor,
    apply,
    full,
    fused,
    required,
    where,
)

# The primitives have them under the same names, in lower case.
_FUNCTIONS = """Exp Expm1 Log Log1p Sqrt Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh
    Erf Sigmoid IsNaN Floor Ceil Round""".split()
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Abs": lambda x: abs(x),
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "BitwiseNot": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x) if x.dtype.signed else x),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": lambda a, b: _offset("Add", a, b),
    "Sub": lambda a, b: _offset("Sub", a, b),
    "Mul": lambda a, b: ratios.noted(a * b, "Mul", a, b),
    "Equal": lambda a, b: a.equals(b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: ~a.equals(b),
    "BitwiseAnd": lambda a, b: a.binary("bitwise_and", b),
    "BitwiseOr": lambda a, b: a.binary("bitwise_or", b),
    "BitwiseXor": lambda a, b: a.binary("bitwise_xor", b),
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
}
_LARGEST_EPSILON = 1e-3


def _offset(op: str, a: Tensor, b: Tensor) -> Tensor:
    """XLA and Grappler fold `1 - p + 1e-8` to `(1 + 1e-8) - p`, which loses the epsilon. A select
    that changes no value keeps the two steps apart."""
    numbers = [x.numbers()[0] for x in (a, b) if x.is_float and x.is_constant and x.data.size == 1]
    if any(0 < abs(number) < _LARGEST_EPSILON for number in numbers):
        a, b = (where(x.unary("isnan"), math.nan, x) if x.is_offset else x for x in (a, b))
    result = ratios.noted(a + b if op == "Add" else a - b, op, a, b)
    result.is_offset = bool(numbers) and not result.is_host and result.ratio is None
    return result


def relu(x: Tensor) -> Tensor:
    return fused("relu", [x]) or x.maximum(0)


def softplus(x: Tensor) -> Tensor:
    """Neither branch overflows, so neither does the gradient."""
    tail = where(x > 0, -x, x).unary("exp").unary("log1p")
    return where(x > 0, x + tail, tail)


def _elu(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    return where(x > 0, x, (where(x > 0, 0, x) / width).unary("expm1") * alpha)


# op: (the function, its attributes with their defaults)
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "Relu": (relu, {}),
    "Softplus": (softplus, {}),
    "Softsign": (lambda x: x / (abs(x) + 1), {}),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), {"alpha": 0.01}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1.0}),
    "Elu": (_elu, {"alpha": 1.0}),
    "Celu": (lambda x, alpha: _elu(x, alpha, alpha), {"alpha": 1.0}),
    "Selu": (
        lambda x, a, g: _elu(x, a) * g,
        {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    ),
    "HardSigmoid": (lambda x, a, b: (x * a + b).clip(0, 1), {"alpha": 0.2, "beta": 0.5}),
    "Sigmoid": (lambda x: x.unary("sigmoid"), {}),
    "Tanh": (lambda x: x.unary("tanh"), {}),
}


@rule(*_FUNCTIONS)
def function(node: Node, x: Tensor) -> Tensor:
    name = node.op.lower()
    if name in ("floor", "ceil") and (whole := ratios.rounded(x, name)):
        return whole.cast(x.dtype)
    return x.unary(name) if x.is_float else x.widened().unary(name).cast(x.dtype)


@rule(*ACTIVATIONS.keys() - set(_FUNCTIONS))
def activation(node: Node, x: Tensor) -> Tensor:
    compute, defaults = ACTIVATIONS[node.op]
    return compute(x, *(node.get(name, default) for name, default in defaults.items()))


@rule(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return _UNARY[node.op](x)


@rule(*_BINARY)
def binary(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return _BINARY[node.op](a, b)


@rule("Gelu")
def gelu(node: Node, x: Tensor) -> Tensor:
    return gelu_of(node, x, node.get("approximate", "none"))


def gelu_of(node: Node, x: Tensor, how: str) -> Tensor:
    if (result := fused("gelu", [x], how, node.is_only_summed)) is not None:
        return result
    if how == "none":
        return x * 0.5 * ((x * 0.5**0.5).unary("erf") + 1)
    return x * 0.5 * (((x + x * x * x * 0.044715) * (2 / math.pi) ** 0.5).unary("tanh") + 1)


@rule("IsInf")
def is_infinite(node: Node, x: Tensor) -> Tensor:
    found = full(x.shape, False, BOOL)
    for key, value in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        found = found | x.widened().equals(value) if node.get(key, 1) else found
    return found


def _rounds_the_other_way(a: Tensor, b: Tensor) -> Tensor:
    """Mark where truncating and flooring a quotient differ."""
    return ~(a < 0).equals(b < 0) & ~(a % b).equals(0)


def _divisor(b: Tensor) -> Tensor:
    if b.is_host and not b.is_constant:  # It must stay a size, for the shapes that follow from it.
        return b
    return required(b, lambda: ~b.equals(0), "an integer is divided by 0")


@rule("Div")
def divide(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.is_float:
        return ratios.noted(a / b, "Div", a, b)
    b = _divisor(b)
    return a // b + _rounds_the_other_way(a, b).cast(a.dtype) if a.dtype.signed else a // b


def _are_positive_sizes(a: Tensor, b: Tensor) -> bool:
    """Tell whether a symbolic size is divided by a positive whole number."""
    is_size = a.is_host and not a.is_constant and all(sizes.is_at_least(n, 0) for n in a.sizes())
    return is_size and b.is_constant and all(n >= 1 and n % 1 == 0 for n in b.numbers())


@rule("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if a.is_float and _are_positive_sizes(a, b):
        return a % b
    if not a.is_float:
        b, is_c = _divisor(b), node.get("fmod", 0) and a.dtype.signed
        return where(_rounds_the_other_way(a, b), a % b - b, a % b) if is_c else a % b
    rest = a.binary("fmod", b)
    if node.get("fmod", 0):
        return rest
    return where(~(rest < 0).equals(b < 0) & ~rest.equals(0), rest + b, rest)


def _by_squaring(base: Tensor, count: int) -> Tensor:
    result = base
    for bit in f"{count:b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


@rule("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_constant and exponent.rank == 0 and exponent.numbers() in ([2], [3]):
        return base * base if exponent.numbers() == [2] else base * base * base
    if base.is_float:
        wide = base if base.dtype is exponent.dtype else base.widened()
        result = wide.binary("pow", exponent.cast(wide.dtype))
        is_small = exponent.is_constant and (abs(exponent.data) <= 2**24).all()
        if not (exponent.is_float or is_small):  # As a float, a large odd number is even.
            result = where((wide < 0) & (exponent.cast(INT64) % 2).equals(1), -abs(result), result)
        return result.cast(base.dtype)
    if exponent.is_float:
        return base.cast(FLOAT64).binary("pow", exponent.cast(FLOAT64)).cast(base.dtype)
    if exponent.is_constant and exponent.rank == 0 and exponent.numbers()[0] > 0:
        return _by_squaring(base, exponent.numbers()[0])
    # A negative power of an integer is a fraction, unless that is 1 or -1.
    count = exponent.cast(base.dtype)
    result = base.binary("pow", abs(count))
    return where((count < 0) & ~abs(base).equals(1), 0, result)


@rule("BitShift")
def shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    """Frameworks differ on a count outside the width, where every bit is shifted out."""
    bits = x.dtype.bits or 0
    is_inside = (count >= 0) & (count < bits)
    name = "bitwise_left_shift" if node["direction"] == "LEFT" else "bitwise_right_shift"
    shifted = x.binary(name, where(is_inside, count, bits - 1))
    keeps_sign = node["direction"] == "RIGHT" and x.dtype.signed
    return shifted if keeps_sign else where(is_inside, shifted, 0)


@rule("Sum", "Mean", "Max", "Min")
def variadic(node: Node, *parts: Tensor) -> Tensor:
    name = {"Max": "maximum", "Min": "minimum"}.get(node.op, "add")
    result = reduce(lambda a, b: a.binary(name, b), parts)
    return result / len(parts) if node.op == "Mean" else result


@rule("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for name, bound in (("maximum", low or node.get("min")), ("minimum", high or node.get("max"))):
        x = x if bound is None else x.binary(name, bound)
    return x


@rule("Where")
def choose(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


def _under_8_bits(x: Tensor, dtype: DType) -> Tensor:
    """Round to the values of that dtype."""
    low, high = int(dtype.min or 0), int(dtype.max or 0)
    if dtype.eps:
        x = where(x.widened().unary("isnan"), -0.0, x.widened().clip(low, high))
        step = where(abs(x) < 2, 0.5, where(abs(x) < 4, 1, x.like(2)))
        return (x / step).unary("round") * step
    if not x.is_float:
        return (x.cast(INT32) - low) % (high - low + 1) + low
    # A half is rounded away from 0, as in ONNX Runtime. What does not fit is undefined.
    x = x.widened()
    whole = abs(x).unary("floor")
    whole = where(abs(x) - whole >= 0.5, whole + 1, whole)
    whole = where(x < 0, -whole, whole)
    return where((whole >= low) & (whole <= high), whole, 0)


def converted(x: Tensor, dtype: DType, saturate: bool = True) -> Tensor:
    if x.dtype is dtype:
        return x
    x = x.cast(carrier(x.dtype))
    if dtype in CARRIERS:
        return _under_8_bits(x, dtype).cast(dtype)
    if dtype.kind == "integer" and (whole := ratios.rounded(x, "trunc")):
        return whole.cast(dtype)
    if x.is_float and x.dtype.bits == 8:
        x = x.widened()
    if dtype is BOOL:
        return ~x.equals(0)
    if dtype.kind == "floating" and dtype.bits == 8:
        x, largest = x.widened(), float(dtype.max or 0)
        if saturate:
            x = x.clip(-largest, largest)
        elif not dtype.has_inf:
            # What would round past the largest value is NaN, which some frameworks' casts clamp.
            half_step = 2.0 ** math.floor(math.log2(largest)) * (dtype.eps or 0) / 2
            x = where(abs(x) > largest + half_step, math.nan, x)
    return x.cast(dtype)


@rule("Cast", "CastLike")
def cast(node: Node, x: Tensor, like: Tensor | None = None) -> Tensor:
    return converted(x, like.dtype if like else ONNX_CODES[node["to"]], node.get("saturate", 1))


@rule("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = ONNX_CODES[node["to"]]
    if dtype in CARRIERS:
        raise Unsupported(f"there is no lowering for it in {dtype}")
    x = x.cast(DTYPES["uint8"]) if x.dtype is BOOL else x
    return ~x.equals(0) if dtype is BOOL else apply("view", [x], dtype, dtype)
