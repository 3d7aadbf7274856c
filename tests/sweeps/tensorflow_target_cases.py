"""Uses of each ONNX op that is lowered into TensorFlow, and what LiteRT's converter rewrites."""

import numpy as np

from tests.sweeps.operands import EVERY, Data, channels, data, dividing, fitting, weights
from tests.sweeps.tensorflow_targets import Case, as_they_are

FLOAT32 = ("float32",)
FLOATS = ("float32", "float64", "float16")
SHORT_FLOATS = ("float32", "float16")
INDICES = ("int32", "int64")
SIGNED = (*INDICES, "int8", "int16")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
USUAL = ("float32", *INDICES)
SUMMED = (*FLOATS, *INDICES, "uint32", "uint64")
# For the ops that only move values.
SOME = (*USUAL, "uint8", "bool")

IMAGE, ROWS = channels(2, 4, 7, 6, axis=1), channels(5, 20)
i32, i64, f32 = np.int32, np.int64, np.float32

CASES = []


def case(nodes, dtypes, *operands, defined=as_they_are, **constants):
    CASES.append(Case(nodes, dtypes, operands, constants, defined))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).tolist()


def without_nan(x, *rest):
    return np.where(x != x, x.dtype.type(0), x), *rest


def finite(*arrays):
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in arrays]


def positive(x):
    """Where nothing cancels, the rounding of a kernel's coefficients does not show."""
    (sizes,) = finite(abs(x))
    return (sizes + sizes.max(),)


def without_overflow(x):
    """ONNX Runtime saturates a sum of integers' sizes, and other runtimes wrap."""
    return (x if x.dtype.kind == "f" else np.fmod(x, 2**14 if x.dtype == i32 else 2**25),)


def without_tail(x):
    """ONNX defines Gelu by `1 + erf`, of which only the rounding of `erf` is left there."""
    return (np.where(x < -2.5, x.dtype.type(0), x),)


def alike(x, rows, updates):
    """Which of two updates of one row stays is open."""
    return x, rows, updates[[0] * len(updates)]


# Elementwise ops.

for op in """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Exp Floor IsInf IsNaN Log Mish
    Reciprocal Round Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""".split():
    case(f"y = {op}(a)", FLOATS, EVERY)
# In float64, the reference has float32's constants or its `erf`.
for op in ("Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu"):
    case(f"y = {op}(a)", SHORT_FLOATS, EVERY)
case("y = Gelu(a)", SHORT_FLOATS, EVERY, defined=without_tail)
case("y = Celu<alpha = 2.0>(a)", FLOAT32, EVERY)
case('y = Gelu<approximate = "tanh">(a)', FLOAT32, EVERY)
for op in ("Abs", "Sign"):
    case(f"y = {op}(a)", NUMBERS, EVERY)
for op in ("Neg", "Relu"):
    case(f"y = {op}(a)", (*FLOATS, *SIGNED), EVERY)
for op in "Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual Max Min".split():
    case(f"y = {op}(a, b)", NUMBERS, EVERY, EVERY)
    case(f"y = {op}(a, k) y2 = {op}(k, a)", USUAL, EVERY, k=3)
for op in ("Div", "Mod<fmod = 1>"):
    case(f"y = {op}(a, b)", NUMBERS, EVERY, EVERY, defined=dividing)
    case(f"y = {op}(a, k)", USUAL, EVERY, k=-7)
case("y = Mod(a, b)", INTEGERS, EVERY, EVERY, defined=dividing)
for op in ("And", "Or", "Xor", "Equal"):
    case(f"y = {op}(a, b)", ("bool",), EVERY, EVERY)
case("y = Not(a)", ("bool",), EVERY)
for op in ("And", "Or", "Xor"):
    case(f"y = Bitwise{op}(a, b)", INTEGERS, EVERY, EVERY)
case("y = BitwiseNot(a)", INTEGERS, EVERY)
for way in ("LEFT", "RIGHT"):
    shift = f'y = BitShift<direction = "{way}">(a, b)'
    case(shift, UNSIGNED, EVERY, EVERY, defined=lambda x, y: (x, y % (8 * y.itemsize)))
case("y = Pow(a, b)", FLOATS, EVERY, EVERY)
case("y = Pow(a, b)", INDICES, EVERY, EVERY, defined=lambda x, y: (x % 19 - 9, y % 10))
for power in (0, 1, 2, 3, 4, -1, 1.5):
    case("y = Pow(a, k)", FLOAT32, EVERY, k=power)
for power in (0.5, -0.5):  # Frameworks take a root, which differs from a power at -0 and -inf.
    case("y = Pow(a, k)", FLOAT32, EVERY, k=power, defined=lambda x: (abs(x),))
case("y = PRelu(a, k)", FLOAT32, channels(5, 3), k=[0.25, -1, 2])
case("y = Clip(a, low, high)", NUMBERS, EVERY, low=2, high=100)
case("y = Clip(a, low, high) y2 = Clip(a, low)", USUAL, EVERY, low=0, high=6)
case("y = Clip(a, low, high)", USUAL, EVERY, low=-1, high=1)
case("y = Clip(a, low, high)", USUAL, EVERY, low=0, high=1)
case("y = Sum(a, b, c) y2 = Mean(a, b, c)", FLOATS, ROWS, ROWS, ROWS)
case("y = Where(a, b, c)", (*NUMBERS, "bool"), Data((5, 20), (1,), "bool"), ROWS, weights(20))
for code, to in enumerate("float32 uint8 int8 uint16 int16 int32 int64".split(), 1):
    case(f"y = Cast<to = {code}>(a)", (*NUMBERS, "bool"), EVERY, defined=fitting(to))
for code, to in enumerate("bool float16 float64 uint32 uint64".split(), 9):
    case(f"y = Cast<to = {code}>(a)", (*USUAL, "bool"), EVERY, defined=fitting(to))
for op in ("Sin", "Cos"):  # No rounding of the input excuses these: it is an integer.
    case(f"p = Cast<to = 1>(a) y = {op}(p)", INDICES[:1], EVERY)
case("y = CastLike(a, k)", INDICES, EVERY, k=f32(0))

# What a converter may fold or fuse.

case("y = Mul(a, k)", FLOAT32, EVERY, k=0)
case("y = Mul(a, k)", FLOAT32, channels(5, 3), k=[0, 0, 0])
case("y = Max(a, k) y2 = Min(k, a)", FLOAT32, channels(5, 3), k=[0, 1, -1])
case("y = Sub(a, a) y2 = Div(a, a) y3 = Equal(a, a)", FLOAT32, EVERY)
case("p = Less(a, b) y = Not(p) q = GreaterOrEqual(a, b) y2 = Not(q)", FLOAT32, EVERY, EVERY)
case("p = Sqrt(a) y = Reciprocal(p)", FLOAT32, EVERY)
case("p = Sqrt(b) y = Div(a, p)", FLOAT32, EVERY, EVERY)
case("p = Sigmoid(a) y = Mul(a, p)", FLOAT32, EVERY)
case("p = Mul(a, k) y = Max(a, p)", FLOAT32, EVERY, k=0.125)
case("p = Sub(a, b) y = Mul(p, p)", USUAL, EVERY, EVERY)
case("p = Add(a, b) y = Relu(p)", USUAL, EVERY, EVERY)
case("p = Cast<to = 6>(a) y = Cast<to = 1>(p)", FLOAT32, EVERY, defined=fitting("int32"))
case("p = Cast<to = 6>(a) y = Cast<to = 7>(p)", INDICES[1:], EVERY)
case("p = Cast<to = 1>(a) y = Cast<to = 7>(p)", INDICES[:1], EVERY)
case("p = Cast<to = 10>(a) y = Cast<to = 1>(p)", FLOAT32, EVERY)
case("p = Greater(a, k) y = Where(p, a, k)", USUAL, EVERY, k=0)
case("p = Greater(a, k) y = Where(p, a, m)", FLOAT32, EVERY, k=0, m=-np.inf)
case(
    "p = Div(a, r) q = Erf(p) s = Add(q, one) t = Mul(a, s) y = Mul(t, half)",
    FLOAT32, data(40), r=2**0.5, one=1, half=0.5, defined=without_tail,
)  # fmt: skip

# Reductions.

LAST = i64([-1])
for op in ("Max", "Min"):
    case(f"y = Reduce{op}(a, k) y2 = Reduce{op}(a)", (*SUMMED, "int8", "uint8"), ROWS, k=LAST)
    case(f"y = Reduce{op}(a, k)", ("bool",), data(8, 3), k=LAST)
    case(f"y = Reduce{op}<keepdims = 0>(a, k)", FLOAT32, IMAGE, k=i64([0, 2]))
    for last in (0, 1):
        arg = f"y = Arg{op}<axis = 1, select_last_index = {last}>(a) y2 = Arg{op}(a)"
        case(arg, USUAL if last else NUMBERS, ROWS, defined=without_nan)
for op in ("Sum", "Prod"):
    case(f"y = Reduce{op}(a, k)", SUMMED if op == "Sum" else USUAL, data(5, 3), k=LAST)
for op in ("L1", "SumSquare"):
    case(f"y = Reduce{op}(a, k)", USUAL, data(5, 3), k=LAST, defined=without_overflow)
for op in ("Mean", "L2", "LogSum", "LogSumExp"):
    case(f"y = Reduce{op}(a, k)", FLOATS, ROWS, k=LAST)
case("y = ReduceMean(a, k)", INDICES, data(5, 3), k=LAST, defined=lambda x: (x // 4,))
for op in ("Softmax", "LogSoftmax"):
    case(f"y = {op}(a) y2 = {op}<axis = 0>(a)", FLOATS, ROWS)
case("y = Hardmax(a)", FLOAT32, ROWS, defined=without_nan)
case("y = CumSum(a, k) y2 = CumSum<exclusive = 1, reverse = 1>(a, k)", SUMMED, ROWS, k=i64(1))
for largest in (0, 1):
    top = f"y, y2 = TopK<largest = {largest}>(a, k)"
    case(top, NUMBERS, ROWS, k=i64([4]), defined=without_nan)

# Layers.

case("y = MatMul(a, b)", SUMMED, channels(2, 5, 4), weights(4, 3))
case("p = MatMul(a, w) q = Add(p, k) y = Relu(q)", FLOAT32, ROWS, w=normal(20, 3), k=normal(3))
case("y = Gemm<transB = 1, alpha = 0.5>(a, w, k)", FLOATS, ROWS, w=normal(3, 20), k=normal(3))
case('y = Einsum<equation = "bij,bkj->bik">(a, b)', USUAL, channels(2, 5, 4), channels(2, 3, 4))
case("y = Det(a)", FLOAT32, Data((4, 3, 3), (1, 2)), defined=finite)
KERNEL, FOUR = {"w": normal(4, 4, 3, 2), "k": normal(4)}, {"w": normal(4), "k": normal(4)}
case("y = Conv<pads = [1, 0, 1, 1], strides = [2, 1]>(a, w, k)", FLOATS, IMAGE, **KERNEL)
case("p = Conv(a, w, k) y = Relu(p)", FLOAT32, IMAGE, **KERNEL)
case("p = Conv(a, w, k) y = Clip(p, low, high)", FLOAT32, IMAGE, **KERNEL, low=0, high=6)
case("y = Conv<dilations = [2, 2]>(a, w, k)", FLOAT32, IMAGE, **KERNEL)
case("y = Conv<group = 4>(a, w)", FLOAT32, IMAGE, w=normal(8, 1, 3, 3))
case("y = Conv<group = 4, dilations = [2, 1]>(a, w)", FLOAT32, IMAGE, w=normal(4, 1, 3, 3))
case("y = Conv<dilations = [2, 3], strides = [2, 1]>(a, w)", FLOAT32, IMAGE, w=normal(2, 4, 2, 2))
case("y = Conv<group = 2>(a, w)", FLOAT32, IMAGE, w=normal(6, 2, 3, 3))
case("y = Conv<dilations = [3]>(a, w)", FLOAT32, channels(2, 3, 9, axis=1), w=normal(2, 3, 2))
VOLUME = channels(2, 3, 5, 4, 6, axis=1)
case("y = Conv<strides = [2, 1, 2]>(a, w)", FLOAT32, VOLUME, w=normal(2, 3, 3, 1, 2))
case("y = Conv<dilations = [3, 2, 1]>(a, w)", FLOAT32, VOLUME, w=normal(2, 3, 2, 2, 2))
case("y = ConvTranspose<strides = [2, 2]>(a, w, k)", FLOAT32, IMAGE, **KERNEL)
for op in ("MaxPool", "AveragePool", "LpPool"):
    case(f"y = {op}<kernel_shape = [2, 2], strides = [2, 2]>(a)", SHORT_FLOATS, IMAGE)
    case(f"y = {op}<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)", FLOAT32, IMAGE)
    case(f"y = {op}<kernel_shape = [3, 2], strides = [1, 2]>(a)", FLOAT32, data(2, 4, 7, 6))
    case(f"y = {op}<kernel_shape = [3]>(a)", FLOAT32, channels(2, 3, 9, axis=1))
    case(f"y = {op}<kernel_shape = [2, 2, 3]>(a)", FLOAT32, VOLUME)
    case(f"y = Global{op}(a)", FLOAT32, IMAGE)
case("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 1]>(a)", ("float32", "int8"), IMAGE)
LOWEST = f32([np.finfo(f32).min, -np.inf, -np.inf, np.nan, np.inf, 0]).reshape(1, 1, 1, 6)
case("y = MaxPool<kernel_shape = [1, 2]>(a)", FLOAT32, LOWEST)
case("y, y2 = MaxPool<kernel_shape = [2, 2]>(a)", FLOAT32, IMAGE, defined=finite)
case("y = LayerNormalization(a, w, k)", FLOATS, channels(5, 4), **FOUR)
case("y = InstanceNormalization(a, w, k)", FLOAT32, IMAGE, w=[0] * 4, k=normal(4))
case("y = InstanceNormalization(a, w, k)", FLOAT32, IMAGE, **FOUR)
case("y = BatchNormalization(a, w, k, k, v)", FLOAT32, IMAGE, **FOUR, v=[1, 2, 1e-6, 9])
case("y = LpNormalization(a) y2 = LpNormalization<p = 1>(a)", FLOAT32, ROWS)
case("y = LRN<size = 3>(a)", FLOAT32, IMAGE, defined=finite)
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    matrices = {"w": normal(1, 3 * gates, 4), "r": normal(1, 3 * gates, 3)}
    recur = f"y, y2 = {op}<hidden_size = 3>(a, w, r)"
    case(recur, FLOAT32, channels(5, 2, 4), **matrices, defined=finite)
for mode in ("nearest", "linear", "cubic"):
    resize = f'y = Resize<mode = "{mode}">(a, , k)'
    case(resize, FLOAT32, IMAGE, k=f32([1, 1, 2, 1.5]), defined=positive)
GRID = np.random.default_rng(0).uniform(-1.2, 1.2, (2, 3, 3, 2)).astype(f32)
case("y = GridSample(a, b)", FLOAT32, Data(IMAGE.shape, (0, 1)), GRID, defined=finite)
case("y = DFT(a)", FLOAT32, weights(2, 6, 1), defined=finite)
STEPS = {"s": f32(0.5), "z": np.int8(3)}
case("y = QuantizeLinear(a, s, z)", FLOAT32, EVERY, **STEPS, defined=without_nan)
case("y = DequantizeLinear(a, s, z)", ("int8",), EVERY, **STEPS)
case("y = MatMulInteger(a, b)", ("uint8", "int8"), ROWS, weights(20, 3))
case("y = ConvInteger(a, b)", ("uint8",), IMAGE, weights(2, 4, 2, 2))

BYTES = {"s": f32(0.05), "z": np.uint8(7), "t": f32(4)}
case("y = QLinearMatMul(a, s, z, b, s, z, t, z)", ("uint8",), ROWS, weights(20, 3), **BYTES)
case("y = STFT(a, k, w)", FLOAT32, weights(2, 12, 1), k=i64(3), w=normal(4), defined=finite)
case("y = Col2Im(a, k, m)", FLOAT32, weights(2, 8, 6), k=i64([3, 4]), m=i64([2, 2]))
unpool = "y = MaxUnpool<kernel_shape = [2]>(a, b)"
case(unpool, FLOAT32, weights(1, 1, 3), i64([[[0, 1, 3]]]))
# Attention as torch exports it, where some rows are wholly masked.
case(
    "p = Where(b, a, low) q = Softmax(p) r = IsNaN(q) y = Where(r, zero, q)",
    FLOAT32, channels(8, 5), Data((8, 5), (1,), "bool"), low=-np.inf, zero=0,
)  # fmt: skip

# Moving values.

AT = i64([[4, -1, 0], [0, 2, 0]])
case("y = Gather(a, b) y2 = Gather<axis = 1>(a, k)", (*NUMBERS, "bool"), ROWS, AT, k=i64(-2))
case("y = GatherElements(a, b)", SOME, ROWS, AT)
case("y = GatherND(a, b)", SOME, ROWS, i64([[4, -1], [0, 2]]))
case("y = ScatterND(a, b, c)", SOME, ROWS, i64([[3], [-1]]), weights(2, 20))
case("y = ScatterND(a, b, c)", SOME, ROWS, i64([[3], [3]]), weights(2, 20), defined=alike)
for how in ("add", "mul", "max", "min"):
    scatter = f'y = ScatterElements<reduction = "{how}">(a, b, c)'
    # ONNX Runtime lets the later of two updates replace a NaN.
    places = AT if how in ("add", "mul") else i64([[4, -1, 0], [0, 2, 1]])
    case(scatter, USUAL, ROWS, places, weights(2, 3), defined=without_nan)
case("y = NonZero(a)", SOME, ROWS)
case("y = Compress<axis = 0>(a, b)", SOME, ROWS, np.array([True, False, True]))
case("y = ReverseSequence(a, b)", SOME, Data((5, 2), (1,)), i64([3, 5]))
case("y = Concat<axis = 1>(a, b)", (*NUMBERS, "bool"), ROWS, ROWS)
case("y, y2 = Split<axis = 1, num_outputs = 2>(a)", SOME, ROWS)
case("y = Slice(a, k, m, , s)", SOME, ROWS, k=i64([-1, 1]), m=i64([-99, 9]), s=i64([-2, 3]))
case("y = Transpose(a)", (*NUMBERS, "bool"), IMAGE)
case("y = Expand(a, k) y2 = Tile(a, m)", SOME, data(5, 3), k=i64([2, 1, 1]), m=i64([2, 3]))
case("y = Reshape(a, k) y2 = Flatten(a) y3 = Identity(a)", SOME, IMAGE, k=i64([0, -1, 2]))
case("p = Unsqueeze(a, k) y = Squeeze(p, k) y2 = Shape(p) y3 = Size(p)", USUAL, ROWS, k=LAST)
for mode in ("constant", "reflect", "edge", "wrap"):
    case(f'y = Pad<mode = "{mode}">(a, k)', SOME, ROWS, k=i64([1, 2, 0, 3]))
case("y = Pad(a, k, v)", INDICES, ROWS, k=i64([1, 2, 0, -3]), v=1700000050)
case("y = Pad(a, k, v)", INDICES[1:], ROWS, k=i64([1, 2, 0, 3]), v=2**53 + 1)
case("y = DepthToSpace<blocksize = 2>(a)", FLOAT32, IMAGE)
case("y = SpaceToDepth<blocksize = 2>(a)", FLOAT32, weights(1, 2, 4, 6))
case("y = Trilu(a) y2 = EyeLike(a)", USUAL, ROWS)
case("y = OneHot(a, k, v)", FLOAT32, AT, k=i64(5), v=[-np.inf, 2])
case("p = Shape(a) y = ConstantOfShape<value = int64[1] {9007199254740993}>(p)", FLOAT32, ROWS)
case("y = Range(a, b, k)", INDICES[1:], i64(2**53 + 1), i64(2**53 + 8), k=3)
case("y = Range(a, b, k)", INDICES[:1], i32(1700000050), i32(1700000000), k=-7)

# Control flow. The length of a loop may be fixed while the size of what it stacks is not.

for steps in (channels(5, 2, 4), Data((5, 2, 4), (0, 2))):
    body = "s (float[?, 4] v, float[?, 4] x) => (float[?, 4] m, float[?, 4] o)"
    scan = f"y, y2 = Scan<num_scan_inputs = 1, body = {body} {{ m = Max(v, x) o = Exp(m) }}>(b, a)"
    case(scan, FLOAT32, steps, channels(2, 4))
case(
    """y = If(b) <then_branch = t () => (float[?] p) { p = Exp(a) },
        else_branch = e () => (float[?] q) { q = Log(a) }>""",
    FLOAT32, data(40), data(dtype="bool"),
)  # fmt: skip
case(
    """y = Loop(k, , a) <body = s (int64 i, bool on, float[?] v) => (bool more, float[?] w) {
        more = Identity(on) w = Min(v, b) }>""",
    FLOAT32, data(40), data(40), k=i64(3),
)  # fmt: skip
