"""The ONNX nodes whose lowerings are swept."""

import math

import numpy as np
from onnx import helper

from tests.sweeps.lowered_ops import Case, Fixed, as_they_are
from tests.sweeps.operands import EVERY, channels, data, dividing, fitting, mask, weights

FLOAT32 = ("float32",)
WIDE = ("float32", "float64")
FLOATS = (*WIDE, "float16")
INDICES = ("int32", "int64")
SIGNED = (*INDICES, "int8")
UNSIGNED = ("uint8", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
SUMMED = (*FLOATS, *INDICES)
USUAL = ("float32", "int64")

X, LONG, IMAGE = data(6, 5), data(3, 70), channels(2, 4, 7, 6, axis=1)
CASES = {}
REFUSED = {
    "torch": {f"{name} in uint64" for name in ("Div", "Mod", "Mod, as in C", "BitShift, RIGHT")},
    "jax": set(),
    "tvm": {f"Pow, of integers in {dtype}" for dtype in INDICES},
}


def case(name, dtypes, *operands, outputs=1, defined=as_they_are, exact=None, **attributes):
    """The name is the op's, and then a comma and what sets the case apart."""
    assert name not in CASES
    CASES[name] = Case(name, dtypes, operands, attributes, outputs, defined, exact)


def in_float64(function):
    return lambda x: [function(x.astype(np.float64)).astype(x.dtype)]


def finite(*arrays):
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in arrays]


def finite_weights(x, *others):
    """Whether a weight that is not finite meets a zero of the padding is up to the kernel."""
    return x, *finite(*others)


def without_nan(x):
    """ONNX does not say where a NaN ranks."""
    return [np.where(x != x, x.dtype.type(0), x)]


def whole_power(base, exponent):
    """It wraps, and a negative power of all but 1 and -1 is a fraction, which is cut to 0."""
    span = 1 << 8 * base.itemsize
    pairs = zip(base.tolist(), exponent.tolist(), strict=True)
    powers = [pow(a, abs(n), span) if n >= 0 or abs(a) == 1 else 0 for a, n in pairs]
    return [np.array(powers, f"u{base.itemsize}").view(base.dtype)]


def whole_remainder(a, b):
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return [np.array([abs(p) % abs(q) * (-1 if p < 0 else 1) for p, q in pairs], a.dtype)]


def above_the_tail(x):
    """ONNX defines Gelu through `1 + erf`, which leaves only rounding below that."""
    return [np.maximum(x, -3)]


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def gelu_with_tanh(x):
    return x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


def whole_mean(x):
    sums = x.astype(object).sum(1, keepdims=True)
    return [(abs(sums) // x.shape[1] * np.sign(sums)).astype(x.dtype)]


FUNCTIONS = {
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    **{op: getattr(np, op.lower()) for op in "Exp Log Sqrt Sin Cos Tan Sinh Cosh Tanh".split()},
    **{op: getattr(np, op.lower()) for op in "Asin Acos Atan Asinh Acosh Atanh".split()},
}
for op, function in FUNCTIONS.items():
    case(op, FLOATS, EVERY, exact=in_float64(function))
for op in """Floor Ceil Round Reciprocal IsNaN IsInf Softsign LeakyRelu ThresholdedRelu Selu
        HardSigmoid HardSwish Shrink""".split():
    case(op, FLOATS, EVERY)
case("Celu", FLOAT32, EVERY, alpha=2.0)
case("Gelu", FLOATS, EVERY, defined=above_the_tail, exact=in_float64(gelu))
case(
    "Gelu, tanh",
    FLOATS,
    EVERY,
    defined=above_the_tail,
    exact=in_float64(gelu_with_tanh),
    approximate="tanh",
)
case("PRelu", FLOATS, EVERY, EVERY, exact=lambda x, slope: [np.where(x < 0, x * slope, x)])
for op in ("Neg", "Relu"):
    case(op, (*FLOATS, *SIGNED), EVERY)
for op in ("Abs", "Sign"):
    case(op, NUMBERS, EVERY)
for op in "Add Sub Mul Max Min Equal Less LessOrEqual Greater GreaterOrEqual".split():
    case(op, NUMBERS, EVERY, EVERY)
for op in ("Sum", "Mean", "Pow"):
    case(op, FLOATS, EVERY, EVERY)
case("Div", NUMBERS, EVERY, EVERY, defined=dividing)
case("Div, by a constant", SUMMED, EVERY, Fixed(-3, None))
for op, function in (("Div", np.floor_divide), ("Mod", np.mod)):
    lowest = np.array([-(2**63)] * 20), np.array([-1] * 20)
    case(
        f"{op}, of the lowest integer",
        ("int64",),
        *lowest,
        exact=lambda a, b, f=function: [f(a, b)],
    )
case("Mod", INTEGERS, EVERY, EVERY, defined=dividing)
case("Mod, of floats", FLOATS, EVERY, EVERY, fmod=1)
case("Mod, as in C", INTEGERS, EVERY, EVERY, defined=dividing, exact=whole_remainder, fmod=1)
case("Pow, of integers", INDICES, EVERY, EVERY, exact=whole_power)
for exponent in (2, 3, 0.5, -1, 0):
    case(f"Pow, to {exponent}", WIDE, EVERY, Fixed(exponent, None))
case("Pow, to an odd integer", WIDE, EVERY, Fixed(2**24 + 1))
case("Pow, of integers to 5", INDICES, EVERY, Fixed(5))
case("Clip", NUMBERS, EVERY, Fixed(1, None), Fixed(100, None))
case("Clip, from below", USUAL, EVERY, Fixed(-1, None))
case("Where", (*NUMBERS, "bool"), mask(6, 5), X, X)
case("Not", ("bool",), EVERY)
case("BitwiseNot", INTEGERS, EVERY)
for op in ("And", "Or", "Xor"):
    case(op, ("bool",), EVERY, EVERY)
    case(f"Bitwise{op}", INTEGERS, EVERY, EVERY)
for way, shift in (("LEFT", np.left_shift), ("RIGHT", np.right_shift)):
    case(
        f"BitShift, {way}",
        UNSIGNED,
        EVERY,
        EVERY,
        exact=lambda a, b, f=shift: [f(a, b)],
        direction=way,
    )
for dtype in ("float32", "float16", "int64", "int8", "uint32", "uint64", "bool"):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    case(
        f"Cast, to {dtype}",
        (*FLOATS, "int64", "uint64", "int8", "bool"),
        EVERY,
        defined=fitting(dtype),
        to=code,
    )

for op in "Sum Prod Max Min L1".split():
    case(f"Reduce{op}", SUMMED, X, Fixed([1]))
for op in "Mean SumSquare L2 LogSum LogSumExp".split():
    case(f"Reduce{op}", FLOATS, X, Fixed([1]))
case("ReduceMean, of integers", INDICES, X, Fixed([1]), exact=whole_mean)
case(
    "ReduceSumSquare, of integers",
    INDICES,
    X,
    Fixed([1]),
    exact=lambda x: [(x * x).sum(1, x.dtype, keepdims=True)],
)
case("ReduceMax, of long rows", (*NUMBERS, "bool"), LONG, Fixed([1]))
for op in ("ArgMax", "ArgMin"):
    case(op, NUMBERS, LONG, defined=without_nan, axis=1)
    case(f"{op}, the last", USUAL, LONG, defined=without_nan, axis=1, select_last_index=1)
case("Hardmax", FLOAT32, X, defined=without_nan)
case("TopK", NUMBERS, weights(3, 70), Fixed([40]), outputs=2, defined=without_nan)
case(
    "TopK, the smallest",
    NUMBERS,
    weights(3, 70),
    Fixed([40]),
    outputs=2,
    defined=without_nan,
    largest=0,
)
case("CumSum", SUMMED, X, Fixed(1))
case("CumSum, backward", USUAL, X, Fixed(0), reverse=1, exclusive=1)
for op in ("Softmax", "LogSoftmax"):
    case(op, FLOATS, X)

PLACES = np.array([[0, -1, 4, -5, 2], [1, 1, 1, 0, -2]])
PAIRS, APART = np.array([[0, 1], [-1, -5], [0, 1], [5, 4]]), np.array([[0, 1], [-1, -5], [5, 4]])
MOVED = ("float32", "float16", "int64", "uint64", "bool")
case("Gather", MOVED, X, PLACES, axis=1)
case("GatherElements", MOVED, X, PLACES, axis=1)
case("GatherND", MOVED, X, PAIRS)
case("ScatterND", MOVED, X, APART, weights(3))
for how in ("add", "mul", "max", "min"):
    case(f"ScatterND, {how}", (*WIDE, "int64", "uint64"), X, PAIRS, weights(4), reduction=how)
case("ScatterElements", USUAL, X, PLACES, weights(2, 5), axis=1, reduction="add")
case("ReverseSequence", USUAL, weights(6, 3), np.array([6, 1, 3]))
case("OneHot", USUAL, np.array([0, -1, 4, 5, -5, -6, 2**32]), Fixed(5), weights(2))
case("Trilu", MOVED, X, Fixed(1))
case("Pad", MOVED, X, Fixed([1, -1, 0, 2]), weights())
case(
    "Pad, with a large constant",
    ("int64", "uint64", "float64"),
    X,
    Fixed([1, 0, 0, 2]),
    Fixed(2**62 + 1, None),
)
for mode in ("reflect", "edge", "wrap"):
    case(f"Pad, {mode}", FLOAT32, X, Fixed([1, 3, 2, 2]), mode=mode)
case(
    "Slice",
    USUAL,
    X,
    Fixed([2**63 - 1, -9]),
    Fixed([-(2**63), 2**40]),
    Fixed([0, 1]),
    Fixed([-2, 2]),
)
case("Concat", MOVED, X, X, axis=1)
case("Transpose", USUAL, X)
case("Tile", USUAL, X, Fixed([2, 1]))

case("MatMul", SUMMED, X, data(5, 3))
case("Gemm", FLOATS, X, X, weights(), transB=1, alpha=0.5, beta=2.0)
case("Einsum", (*WIDE, "int64"), X, X, equation="ij,kj->ik")
case("Det", FLOAT32, weights(2, 3, 3), defined=finite)
case("Conv", FLOATS, IMAGE, weights(2, 2, 3, 2), defined=finite_weights, group=2, pads=[1, 0, 2, 1])
case("ConvTranspose", FLOAT32, IMAGE, weights(4, 2, 3, 2), defined=finite_weights, strides=[2, 3])
for mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
    window = {"auto_pad": mode, "strides": [2, 3]}
    case(f"Conv, {mode}", FLOAT32, IMAGE, weights(2, 4, 3, 2), defined=finite_weights, **window)
    for op in ("MaxPool", "AveragePool", "LpPool"):
        case(f"{op}, {mode}", FLOAT32, IMAGE, kernel_shape=[3, 4], **window)
for mode in ("SAME_UPPER", "SAME_LOWER"):
    window = {"auto_pad": mode, "strides": [7, 6]}
    case(f"Conv, {mode} with gaps", FLOAT32, IMAGE, weights(2, 4, 1, 2), defined=finite, **window)
    case(f"AveragePool, {mode} with gaps", FLOAT32, IMAGE, kernel_shape=[1, 2], **window)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
case("MaxPool", (*FLOATS, "int8"), IMAGE, **WINDOW)
case("MaxPool, with indices", FLOAT32, IMAGE, outputs=2, defined=finite, **WINDOW)
case("AveragePool", FLOAT32, IMAGE, **WINDOW)
for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
    case(op, FLOAT32, IMAGE)
case("LayerNormalization", FLOATS, channels(6, 5), weights(5), weights(5))
case("InstanceNormalization", FLOAT32, IMAGE, weights(4), weights(4), defined=finite_weights)
case(
    "BatchNormalization",
    FLOAT32,
    IMAGE,
    *[weights(4)] * 3,
    Fixed([0, 1e-9, 2, 1e9], None),
    defined=finite_weights,
)
case("LpNormalization", WIDE, X)
case("LRN", FLOAT32, IMAGE, size=3)
for mode in ("nearest", "linear", "cubic"):
    case(
        f"Resize, {mode}",
        FLOAT32,
        IMAGE,
        None,
        Fixed([1, 1, 2, 0.5], "float32"),
        defined=as_they_are if mode == "nearest" else finite,
        mode=mode,
    )
for mode in ("zeros", "border", "reflection"):
    case(
        f"GridSample, {mode}",
        FLOAT32,
        weights(1, 2, 4, 5),
        weights(1, 3, 3, 2),
        defined=finite,
        padding_mode=mode,
    )
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(
        op,
        FLOAT32,
        channels(4, 2, 3),
        weights(1, 2 * gates, 3),
        weights(1, 2 * gates, 2),
        defined=finite,
        hidden_size=2,
    )
for dtype in ("int8", "uint8", "int16"):
    case(
        f"QuantizeLinear, to {dtype}",
        FLOAT32,
        EVERY,
        Fixed(0.2, None),
        Fixed(3, dtype),
        defined=without_nan,
    )
case("DequantizeLinear", ("int8", "uint8", "int32"), EVERY, Fixed(0.2, "float32"))
case("DynamicQuantizeLinear", FLOAT32, X, outputs=3, defined=finite)
case("MatMulInteger", ("uint8",), X, data(5, 3), Fixed(200, None), Fixed(3, None))
