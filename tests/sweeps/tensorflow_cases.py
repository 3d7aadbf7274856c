"""Uses of each TensorFlow op that converts, with the attributes that change its result."""

import inspect
import itertools
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tests.sweeps.operands import EVERY, Data, channels, data, mask, weights
from tests.sweeps.tensorflow_ops import Case, as_they_are

raw = tf.raw_ops
i32, i64, f32 = np.int32, np.int64, np.float32

FLOAT32 = ("float32",)
FLOATS = ("float32", "float64", "float16")
INDICES = ("int32", "int64")
INTEGERS = (*INDICES, "int8", "int16", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bool")
# For a further use of an op, and for those that only move values.
USUAL = ("float32", "int64")
SOME = ("float32", "float64", "int64", "int16", "bool")

CASES = []


def case(op, dtypes, call, *operands, **options):
    CASES.append(Case(op, call, operands, dtypes, **options))


def by_position(op, **attributes):
    call = getattr(raw, op)
    names = list(inspect.signature(call).parameters)
    return lambda *tensors: call(**dict(zip(names, tensors, strict=False)), **attributes)


# What TensorFlow leaves open.


def without_nan(x, *rest):
    """It sorts by comparing, so where a NaN ends up depends on where it was."""
    return np.where(x != x, x.dtype.type(0), x), *rest


def finite(*arrays):
    """For ops whose kernels index by what they compute, or multiply what they skip by 0."""
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in arrays]


def finite_weights(x, *others):
    """Whether a weight that is not finite meets a zero or its own opposite is up to the kernel."""
    return x, *finite(*others)


def without_ties(scores, *rest):
    """Equal scores of different classes come out of an unstable sort."""
    _, firsts = np.unique(scores, return_index=True)
    is_first = np.isin(np.arange(scores.size), firsts).reshape(scores.shape)
    return np.where(is_first, scores, scores.dtype.type(np.nan)), *rest


def unsigned_unless_float32(x, *rest):
    """It computes in float32 whatever the dtype, so what cancels leaves that rounding behind."""
    return x if x.dtype == f32 else np.abs(x), *rest


def dividing(x, y):
    """An integer has no quotient by 0, and the lowest has none by -1."""
    return x, y if y.dtype.kind == "f" else np.where(y == 0, y.dtype.type(1), y)


def fitting(dtype):
    """A float that the integer type cannot hold casts differently within one tensor."""

    def defined(x):
        if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
            return (x,)
        wide, limits = x.astype(np.float64), np.iinfo(dtype)
        return (np.where((wide > limits.min - 1) & (wide < limits.max), x, x.dtype.type(0)),)

    return defined


# Elementwise.

for op in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Invert
    IsFinite IsInf IsNan LeakyRelu Log Log1p LogicalNot Neg OnesLike Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh
    ZerosLike""".split():
    case(op, ALL, by_position(op), EVERY)
for op in """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor DivNoNan Equal Greater GreaterEqual
    Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual SquaredDifference Sub
    Xdivy Xlogy""".split():
    case(op, ALL, by_position(op), EVERY, EVERY)
for op in "Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod".split():
    case(op, NUMBERS, by_position(op), EVERY, EVERY, defined=dividing)
for op in ("LeftShift", "RightShift"):
    case(op, INTEGERS, by_position(op), EVERY, EVERY)
for to in ALL:
    case("Cast", ALL, partial(by_position("Cast", DstT=to)), EVERY, defined=fitting(to))
case("Cast", ("float64", "float32"), by_position("Cast", DstT="float16", Truncate=True), EVERY)
case("Pow", FLOATS, tf.pow, EVERY, EVERY)
case("Pow", INTEGERS, tf.pow, EVERY, EVERY, defined=lambda x, y: (x, y % 70))
case("Pow", FLOAT32, lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1)], EVERY)
case("Pow", INDICES, lambda x: [x**n for n in (0, 1, 2, 3)], EVERY)
case("LeakyRelu", FLOAT32, lambda x: [tf.nn.leaky_relu(x, a) for a in (0, 0.01, -1, 3)], EVERY)
case("Equal", FLOAT32, lambda x: (tf.equal(x, x), tf.not_equal(x, x)), EVERY)
case("Equal", FLOAT32, by_position("Equal", incompatible_shape_error=False), data(3), data(3))


case("AddN", NUMBERS, lambda *x: tf.add_n(x), data(4, 5), data(4, 5), data(4, 5))
case("ClipByValue", NUMBERS, by_position("ClipByValue"), data(4, 5), data(4, 5), data(4, 5))
case("ClipByValue", NUMBERS, by_position("ClipByValue"), data(4, 5), data(), data())
case("Select", SOME, by_position("Select"), mask(4), data(4, 5), data(4, 5))
case("SelectV2", ALL, tf.where, mask(4, 5), data(4, 5), data(5))
case("Where", ALL, tf.where, data(4, 5))
case("Reciprocal", FLOAT32, lambda x: [1 / y for y in (-x, abs(x), tf.round(x), x * 0)], EVERY)

# What tf2onnx takes for one op of ONNX's.

case("Maximum", USUAL, lambda x: [tf.maximum(x * a, x) for a in (0, -2)], EVERY)
case("Mul", USUAL, lambda x: x * tf.cast(x > 1, x.dtype), EVERY)
case("Reshape", FLOAT32, lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), data(4, 3, 2))
case("Reshape", FLOAT32, lambda x, y: tf.reshape(x, [tf.shape(y)[0], -1]), data(4, 3), data(2))
case("MatrixDiagV3", FLOAT32, lambda x: tf.eye(tf.shape(x)[0], batch_shape=[2]), data(4))
case("MatrixSetDiagV3", FLOAT32, lambda x: tf.eye(tf.shape(x)[0], 3, batch_shape=[2]), data(4))

# Reductions and orders.

for op in "All Any Max Mean Min Prod Sum".split():
    reduce = getattr(tf, f"reduce_{op.lower()}")
    case(op, ALL, lambda x, f=reduce: (f(x, -1), f(x, [0, 2], True), f(x), f(x, [])), data(3, 4, 5))
    case(
        op, FLOAT32 if op == "Prod" else ("float32", "int32", "bool"), reduce, data(3, 40), i32([1])
    )
case("Mean", ("int32", "uint8"), lambda x: tf.reduce_mean(x, 1), data(2, 700))
for op, find in (("ArgMax", tf.argmax), ("ArgMin", tf.argmin)):
    case(op, ALL, lambda x, f=find: (f(x, 0, tf.int32), f(x, -1), f(x[0], 0)), data(6, 37))
for op, scan in (("Cumsum", tf.cumsum), ("Cumprod", tf.math.cumprod)):
    case(op, NUMBERS, partial(scan, axis=-1), data(3, 7))
    for flags in ((True, False), (False, True), (True, True)):
        case(op, USUAL, lambda x, f=scan, flags=flags: f(x, 0, *flags), data(6, 3))
case("Cumsum", FLOAT32, tf.cumsum, data(3, 7), i32(1))
for op in ("Softmax", "LogSoftmax"):
    case(op, FLOATS, by_position(op), data(8, 5))
    case(op, FLOAT32, by_position(op), data(2, 6, 37))
case(
    "TopKV2",
    NUMBERS,
    lambda x: [tf.math.top_k(x, k) for k in (1, 3)],
    data(4, 9),
    defined=without_nan,
)
case(
    "TopKV2",
    USUAL,
    partial(tf.math.top_k, index_type=tf.int64),
    data(40),
    i32(0),
    defined=without_nan,
)
for direction in ("ASCENDING", "DESCENDING"):
    for sort in (tf.sort, tf.argsort):
        case(
            "TopKV2",
            ("float32", *INDICES),
            partial(sort, axis=0, direction=direction),
            data(9, 3),
            defined=without_nan,
        )
case("Unique", ALL, tf.unique, data(20))
case("UniqueWithCounts", USUAL, partial(tf.unique_with_counts, out_idx=tf.int64), data(20))
case("InvertPermutation", INDICES[:1], tf.math.invert_permutation, i32([2, 0, 3, 1]))
case(
    "SoftmaxCrossEntropyWithLogits",
    FLOATS,
    by_position("SoftmaxCrossEntropyWithLogits"),
    data(6, 4),
    data(6, 4),
)
case(
    "SparseSoftmaxCrossEntropyWithLogits",
    FLOATS,
    by_position("SparseSoftmaxCrossEntropyWithLogits"),
    data(6, 4),
    i64([0, 3, 1, 1, 2, 0]),
)

# Segments and scatters.

SORTED, UNSORTED = i32([0, 0, 0, 2, 3, 3]), i64([3, -1, 0, 3, 3, 0])
for how in ("Sum", "Prod", "Max", "Min", "Mean"):
    case(f"Segment{how}", NUMBERS, by_position(f"Segment{how}"), data(6, 3), SORTED)
    if how != "Mean":
        op = f"UnsortedSegment{how}"
        case(op, NUMBERS, by_position(op), data(6, 3), UNSORTED, i32(5))
        case(op, FLOAT32, by_position(op), data(2, 3, 2), UNSORTED.reshape(2, 3), i32(5))
for how in ("Sum", "Mean", "SqrtN"):
    op, rows = f"SparseSegment{how}", i32([3, 1, 1, 0, 2, 3])
    case(op, (*FLOATS, *INDICES), by_position(op), data(4, 3), rows, SORTED)
    case(op := f"{op}WithNumSegments", FLOATS, by_position(op), data(4, 3), rows, SORTED, i32(6))
PLACES = i32([[0, 1], [2, 0], [0, 1], [1, 1]])
for how in ("Add", "Sub", "Max", "Min"):
    case(op := f"TensorScatter{how}", ALL, by_position(op), data(3, 2, 5), PLACES, data(4, 5))
case(
    "TensorScatterUpdate", SOME, tf.tensor_scatter_nd_update, data(3, 2, 5), PLACES[1:], data(3, 5)
)
case("ScatterNd", ALL, lambda x, at: tf.scatter_nd(at, x, [3, 2, 5]), data(4, 5), PLACES)
case(
    "SparseToDense",
    SOME,
    lambda x, y, at: raw.SparseToDense(
        sparse_indices=at, output_shape=[3, 2], sparse_values=x, default_value=y
    ),
    data(2),
    data(),
    PLACES[:2],
)
case(
    "SparseToDense",
    USUAL,
    lambda x, y, at: raw.SparseToDense(
        sparse_indices=at, output_shape=[5], sparse_values=x, default_value=y
    ),
    data(),
    data(),
    i32([1, 3]),
)
case(
    "DynamicStitch",
    SOME,
    lambda x, y, at: tf.dynamic_stitch([at, [1, 3]], [x, y]),
    data(3, 2),
    data(2, 2),
    i32([2, 0, 1]),
)
case(
    "ParallelDynamicStitch",
    SOME,
    lambda x, y, at: raw.ParallelDynamicStitch(indices=[at, [1, 3]], data=[x, y]),
    data(3, 2),
    data(2, 2),
    i32([2, 0, 4]),
)
case(
    "DynamicPartition", SOME, lambda x, at: tf.dynamic_partition(x, at, 5), data(6, 2), SORTED[::-1]
)
case(
    "Bincount",
    ("float32", *INDICES),
    lambda x, at: raw.Bincount(arr=at, size=3, weights=x[:0]),
    weights(6),
    SORTED,
)
case(
    "Bincount",
    FLOAT32,
    lambda at: raw.Bincount(arr=at, size=3, weights=f32([])),
    SORTED.reshape(2, 3),
)
case("Bincount", USUAL, lambda x, at: raw.Bincount(arr=at, size=3, weights=x), data(6), SORTED)
for binary in (False, True):
    for ids in (SORTED, SORTED.reshape(2, 3)):
        case(
            "DenseBincount",
            FLOAT32,
            lambda at, b=binary: raw.DenseBincount(
                input=at, size=3, weights=i32([]), binary_output=b
            ),
            ids,
        )

# Products.

case("MatMul", NUMBERS, tf.matmul, data(3, 4), data(4, 5))
case(
    "MatMul", USUAL, partial(tf.matmul, transpose_a=True, transpose_b=True), data(4, 3), data(5, 4)
)
case(
    "MatMul",
    USUAL,
    lambda a, b, c: (a @ b + c, 2 * (a @ b) + 3 * c),
    data(3, 4),
    data(4, 5),
    data(5),
)
case("BatchMatMul", USUAL, by_position("BatchMatMul", adj_x=True), data(2, 4, 3), data(2, 4, 5))
case("BatchMatMulV2", NUMBERS, partial(tf.matmul, adjoint_b=True), data(2, 1, 3, 4), data(3, 5, 4))
case(
    "BatchMatMulV3",
    ("int8", "uint8"),
    by_position("BatchMatMulV3", Tout=tf.int32),
    data(2, 3, 40),
    data(40, 5),
)
case("Einsum", NUMBERS, partial(tf.einsum, "abc,cde->abde"), data(2, 3, 4), data(4, 2, 3))
for equation, *shapes in (
    ("aA,Ab->ab", (2, 3), (3, 4)),
    ("...ij,kj->...ik", (2, 3, 4), (5, 4)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (3, 4, 2)),
    ("ij,ij->", (3, 4), (3, 4)),
    ("bii->bi", (2, 3, 3)),
    ("jii->j", (2, 3, 3)),
    ("i,j->ji", (3,), (4,)),
):
    case("Einsum", USUAL, partial(tf.einsum, equation), *(data(*shape) for shape in shapes))
case("MatrixDeterminant", FLOATS, tf.linalg.det, data(5, 3, 3), defined=finite)

# Shapes.

case("Shape", FLOAT32, lambda x: (tf.shape(x), tf.shape(x, tf.int64)), data(3, 4))
case("Size", ALL, tf.size, data(3, 4))
case("Reshape", SOME, lambda x: tf.reshape(x, [-1, 2]), data(3, 4))
case("Reshape", FLOAT32, lambda x: tf.reshape(x, [tf.shape(x)[1], tf.shape(x)[0]]), data(3, 4))
case("Reshape", FLOAT32, lambda x: tf.reshape(x, [2, tf.shape(x)[0], -1]), channels(3, 4))
case("Reshape", FLOAT32, lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 2]), data(3, 4))
case("Reshape", FLOAT32, tf.reshape, data(3, 0), i32([0, 5]))
case("Reshape", FLOAT32, tf.reshape, data(3, 4), i32([-1, 6]))
case("Squeeze", SOME, lambda x: tf.squeeze(x, [-1, 1]), data(3, 1, 4, 1))
case("Squeeze", FLOAT32, tf.squeeze, weights(3, 1, 4, 1))
case("ExpandDims", SOME, lambda x: [tf.expand_dims(x, axis) for axis in (0, -1)], data(3, 4))
case("Transpose", SOME, lambda x: (tf.transpose(x), tf.transpose(x, [1, 0, 2])), data(3, 1, 4))
case("Transpose", FLOAT32, lambda x: tf.transpose(x, [-1, 0, 1]), data(3, 2, 4))
case("Concat", USUAL, lambda *x: raw.Concat(concat_dim=1, values=x), data(3, 4), data(3, 2))
case("ConcatV2", SOME, lambda *x: tf.concat(x, -1), data(3, 4), data(3, 0), data(3, 2))
case("Pack", SOME, lambda *x: [tf.stack(x, axis) for axis in (0, -1)], data(3, 4), data(3, 4))
case("Unpack", SOME, lambda x: tf.unstack(x, 4, -1), data(3, 4))
case("Split", SOME, lambda x: tf.split(x, 2, -1) + tf.split(x, 2), data(2, 4))
case("SplitV", SOME, lambda x: tf.split(x, [1, 0, 3], -1) + tf.split(x, [-1, 1], 1), data(3, 4))
case("SplitV", FLOAT32, lambda x, sizes: tf.split(x, sizes, 1, 2), data(3, 4), i32([-1, 1]))
case("Tile", ALL, lambda x: (tf.tile(x, [2, 3]), tf.tile(x, [0, 1])), data(3, 4))
case("BroadcastTo", SOME, tf.broadcast_to, data(3, 1), i32([2, 3, 4]))
case("BroadcastTo", FLOAT32, tf.broadcast_to, data(3, 1), i32([3, 0]))
case("Fill", ALL, lambda x, dims: tf.fill(dims, x), data(), i32([2, 3]))
for bounds in (
    (0, 7, 1),
    (7, -3, -2),
    (3, 3, 1),
    (2**24 + 1, 2**24 + 9, 3),
    (-(2**31) + 1, 2**31 - 1, 2**30),
):
    case("Range", INDICES[:1], tf.range, *i32(bounds))
for bounds in ((2**53 + 1, 2**53 + 8, 1), (2**62, -(2**60), -(2**61) - 1)):
    case("Range", INDICES[1:], tf.range, *i64(bounds))
for bounds in ((0, 2.1, 0.7), (1, 0, -0.1), (1e-3, 300, 0.1), (2**24, 2**24 + 8, 1)):
    case("Range", FLOAT32, tf.range, *f32(bounds))
    case("Range", FLOAT32, lambda a, b, step=bounds[2]: tf.range(a, b, step), *f32(bounds[:2]))
    case("Range", ("float64",), tf.range, *np.float64(bounds))
for axis in (-1, 0, 1):
    case(
        "OneHot",
        SOME,
        lambda on, off, at, axis=axis: tf.one_hot(at, 3, on, off, axis),
        data(),
        data(),
        UNSORTED.reshape(2, 3),
    )
case("OneHot", ("uint8", *INDICES), lambda at: tf.one_hot(at, 3), data(9))

# Parts of a tensor.

case("Slice", SOME, lambda x: tf.slice(x, [1, 2], [-1, 2]), data(3, 5))
case("Slice", FLOAT32, tf.slice, data(3, 5), i32([1, 5]), i32([-1, 0]))
case("Slice", FLOAT32, lambda x, at: tf.slice(x, at, [1, -1]), data(3, 5), i64([1, 2]))
case(
    "StridedSlice",
    SOME,
    lambda x: (x[::-1, None, ..., -1], x[-9::-1], x[:, 5:1:-2], x[9:]),
    data(3, 5, 2),
)
case(
    "StridedSlice",
    FLOAT32,
    lambda x, at: (x[at[0] : at[1]], x[at[2] :: -1], x[:, at[1]]),
    data(3, 5),
    i32([-9, -1, -7]),
)
for steps in ([2, -1], [-2, 1]):
    case("StridedSlice", FLOAT32, lambda x, by: x[:: by[0], :: by[1]], data(3, 5), i32(steps))
    case(
        "StridedSlice", FLOAT32, lambda x, by: x[-9 :: by[0], 1 : 9 : by[1]], data(3, 5), i32(steps)
    )
case("Gather", SOME, by_position("Gather"), data(4, 3), SORTED)
case("GatherV2", ALL, partial(tf.gather, axis=-1), data(3, 4), SORTED.reshape(2, 3))
for axis, batch_dims in ((1, 1), (2, 1), (-1, 1), (-2, -1), (2, 2)):
    case(
        "GatherV2",
        FLOAT32,
        lambda x, at, axis=axis, n=batch_dims: raw.GatherV2(
            params=x, indices=at, axis=axis, batch_dims=n
        ),
        data(2, 4, 5),
        i32([[0, 3, 1, 1], [2, 2, 0, 3]]),
    )
case("GatherNd", SOME, tf.gather_nd, data(3, 2, 5), PLACES)
case("GatherNd", FLOAT32, partial(tf.gather_nd, batch_dims=1), data(4, 3, 2), PLACES)
case("GatherNd", FLOAT32, tf.gather_nd, data(3, 2), PLACES[:, :0])
case("ReverseV2", SOME, lambda x: (tf.reverse(x, [0, -1]), tf.reverse(x, i32([]))), data(3, 4))

for batch, time in ((0, 1), (1, 0), (2, 0), (0, 2)):
    case(
        "ReverseSequence",
        SOME,
        partial(tf.reverse_sequence, seq_axis=time, batch_axis=batch),
        data(4, 4, 4),
        i32([4, 0, 1, 3]),
    )
case(
    "Roll",
    SOME,
    lambda x: (tf.roll(x, -7, -1), tf.roll(x, [1, 2, 1], [0, 1, 0]), tf.roll(x, [1], [1])),
    data(3, 5),
)
case("Roll", FLOAT32, lambda x, by: tf.roll(x, by, 1), data(3, 5), i32(12))
case("Pad", ALL, lambda x: tf.pad(x, [[1, 0], [2, 3]]), data(3, 4))
case(
    "PadV2",
    ALL,
    lambda x, value, pads: tf.pad(x, pads, constant_values=value),
    data(3, 4),
    data(),
    i32([[0, 1], [2, 0]]),
)
for mode, most in (("REFLECT", 2), ("SYMMETRIC", 3)):
    case(
        "MirrorPad",
        ALL,
        partial(tf.pad, paddings=[[0, 0], [most, 1], [0, most]], mode=mode),
        data(2, 3, 4),
    )
    case("MirrorPad", FLOAT32, partial(tf.pad, mode=mode), data(3, 4), i32([[most, 0], [1, 2]]))
case(
    "MatrixBandPart",
    SOME,
    lambda x: [tf.linalg.band_part(x, *band) for band in ((0, -1), (-1, 0), (1, 2))],
    data(2, 4, 5),
)
case("MatrixDiag", SOME, by_position("MatrixDiag"), data(2, 3))
case("MatrixDiagPart", SOME, by_position("MatrixDiagPart"), data(2, 3, 4))
case(
    "MatrixDiagV2",
    USUAL,
    lambda x, y: raw.MatrixDiagV2(diagonal=x, k=(-1, 1), num_rows=-1, num_cols=-1, padding_value=y),
    channels(2, 3, 4, axis=1),
    data(),
)
case(
    "MatrixDiagPartV2",
    USUAL,
    lambda x, y: raw.MatrixDiagPartV2(input=x, k=(-1, 2), padding_value=y),
    data(2, 3, 4),
    data(),
)
for k, align in (
    (0, "RIGHT_LEFT"),
    (-1, "RIGHT_LEFT"),
    ((-1, 2), "RIGHT_LEFT"),
    ((-2, 1), "LEFT_RIGHT"),
    ((1, 2), "RIGHT_RIGHT"),
):
    dtypes, options = SOME if k == 0 else FLOAT32, {"k": k, "align": align}
    band = tf.linalg.diag_part(np.zeros((2, 3, 4)), **options).shape
    case(
        "MatrixDiagPartV3",
        dtypes,
        lambda x, y, o=options: raw.MatrixDiagPartV3(input=x, padding_value=y, **o),
        data(2, 3, 4),
        data(),
    )
    case(
        "MatrixSetDiagV3",
        dtypes,
        partial(tf.linalg.set_diag, **options),
        channels(2, 3, 4),
        Data(tuple(band), range(1, len(band))),
    )
    for rows, columns in ((-1, -1), (3, 4), (-1, 6)):
        size = {"num_rows": rows, "num_cols": columns}
        case(
            "MatrixDiagV3",
            FLOAT32 if columns > 0 else dtypes,
            lambda x, y, o=options | size: raw.MatrixDiagV3(diagonal=x, padding_value=y, **o),
            Data(tuple(band), range(1, len(band))),
            data(),
        )

# Layers.

IMAGE, VOLUME = channels(2, 7, 6, 4), channels(2, 5, 4, 6, 4)
PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
WINDOWS = [
    (1, "SAME", 1),
    (2, "SAME", 1),
    (4, "SAME", 1),
    (2, "VALID", 1),
    (1, "SAME", 2),
    (2, PADS, 1),
]
for strides, padding, dilations in WINDOWS:
    dtypes = (*FLOATS, "int32") if (strides, dilations) == (1, 1) else FLOAT32
    options = {"strides": strides, "padding": padding, "dilations": dilations}
    case("Conv2D", dtypes, partial(tf.nn.conv2d, **options), IMAGE, weights(3, 2, 4, 3))
    options = {
        "strides": [1, strides, strides, 1],
        "padding": padding,
        "dilations": [1, dilations, dilations, 1],
    }
    if dilations == 1:
        case(
            "DepthwiseConv2dNative",
            dtypes,
            partial(tf.compat.v1.nn.depthwise_conv2d_native, **options),
            IMAGE,
            weights(3, 2, 4, 2),
        )
        size = tf.nn.conv2d(np.zeros(IMAGE.shape), np.zeros((3, 2, 4, 3)), **options).shape
        case(
            "Conv2DBackpropInput",
            dtypes,
            partial(tf.nn.conv2d_transpose, output_shape=IMAGE.shape, **options),
            channels(*size),
            weights(3, 2, 4, 3),
        )
        case(
            "MaxPool",
            NUMBERS if strides == 1 else FLOAT32,
            partial(tf.nn.max_pool2d, ksize=[3, 2], strides=strides, padding=padding),
            IMAGE,
        )
    if dilations == 1 and padding != PADS:
        options = {"strides": [1, strides, 1, strides, 1], "padding": padding}
        case("Conv3D", dtypes, partial(tf.nn.conv3d, **options), VOLUME, weights(2, 3, 2, 4, 3))
        size = tf.nn.conv3d(np.zeros(VOLUME.shape), np.zeros((2, 3, 2, 4, 3)), **options).shape
        case(
            "Conv3DBackpropInputV2",
            FLOAT32,
            partial(tf.nn.conv3d_transpose, output_shape=VOLUME.shape, **options),
            channels(*size),
            weights(2, 3, 2, 4, 3),
            defined=finite_weights,
        )
        case(
            "AvgPool",
            dtypes,
            partial(tf.nn.avg_pool2d, ksize=[3, 2], strides=strides, padding=padding),
            IMAGE,
        )
        case("AvgPool3D", FLOAT32, partial(tf.nn.avg_pool3d, ksize=2, **options), VOLUME)
        case("MaxPool3D", FLOAT32, partial(tf.nn.max_pool3d, ksize=2, **options), VOLUME)
        options = {"ksize": [1, 3, 2, 1], "strides": [1, strides, strides, 1], "padding": padding}
        case(
            "MaxPoolV2",
            FLOAT32,
            partial(lambda x, **o: raw.MaxPoolV2(input=x, **o), **options),
            IMAGE,
        )
        case(
            "MaxPoolWithArgmax",
            USUAL,
            partial(tf.nn.max_pool_with_argmax, include_batch_in_index=strides == 2, **options),
            IMAGE,
            defined=finite,
        )
        options = {
            "sizes": [1, 3, 2, 1],
            "strides": options["strides"],
            "rates": [1, 1, strides, 1],
            "padding": padding,
        }
        case("ExtractImagePatches", USUAL, partial(tf.image.extract_patches, **options), IMAGE)
case(
    "Conv2D", FLOAT32, partial(tf.nn.conv2d, strides=1, padding="SAME"), IMAGE, weights(3, 2, 2, 6)
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w: [tf.nn.conv2d(tf.pad(x, PADS), w, 1, p) for p in ("VALID", "SAME", PADS)],
    IMAGE,
    weights(3, 2, 4, 3),
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w: tf.nn.conv2d(x, w, 1, "VALID") + f32([1, 2, 3, 4, 5])[:, None],
    IMAGE,
    weights(3, 2, 4, 5),
)
case(
    "Conv2D",
    FLOAT32,
    lambda x, w, b: tf.nn.bias_add(tf.nn.conv1d(x, w, 2, "SAME"), b),
    channels(2, 7, 3),
    weights(3, 3, 4),
    weights(4),
)
case(
    "Conv3D",
    FLOAT32,
    tf.function(partial(tf.nn.conv3d, strides=[1] * 5, padding="SAME"), jit_compile=True),
    VOLUME,
    weights(2, 3, 2, 2, 6),
)

for padding in ("SAME", "VALID"):
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(tf.nn.convolution, padding=padding, dilations=2),
        IMAGE,
        weights(3, 2, 4, 3),
    )
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(tf.nn.convolution, padding=padding, dilations=3),
        channels(2, 8, 3),
        weights(2, 3, 4),
    )
    case(
        "BatchToSpaceND",
        FLOAT32,
        partial(
            tf.nn.pool, window_shape=[2, 2], pooling_type="MAX", padding="VALID", dilations=[2, 3]
        ),
        IMAGE,
    )
for block in ([2, 2], [3, 2], [2]):
    rest = [[0, 0]] * (len(block) - 1)
    case(
        "SpaceToBatchND",
        SOME,
        partial(tf.space_to_batch_nd, block_shape=block, paddings=[[3, 2], *rest]),
        IMAGE,
    )
    case(
        "BatchToSpaceND",
        SOME,
        partial(tf.batch_to_space, block_shape=block, crops=[[1, 2], *rest]),
        data(12, 3, 2, 2),
    )
case("SpaceToDepth", SOME, partial(tf.nn.space_to_depth, block_size=2), channels(2, 4, 6, 3))
case("DepthToSpace", SOME, partial(tf.nn.depth_to_space, block_size=2), channels(2, 3, 2, 12))
case("BiasAdd", NUMBERS, tf.nn.bias_add, data(2, 3, 3), data(3))
case("BiasAdd", FLOAT32, partial(tf.nn.bias_add, data_format="NCHW"), data(2, 3, 3, 3), data(3))
case("BiasAddV1", USUAL, by_position("BiasAddV1"), data(2, 3, 3), data(3))
VECTORS = [weights(4, dtype="float32")] * 4
for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    for options in (
        {"is_training": False},
        {},
        {"exponential_avg_factor": 0.25},
        {"data_format": "NCHW", "is_training": False},
    ):
        normalize = by_position(op, epsilon=1e-3, **options)
        image = channels(2, 4, 3, 4, axis=1) if "data_format" in options else IMAGE
        case(
            op,
            ("float32", "float16"),
            lambda x, a, b, c, d, f=normalize: f(x, a, b, c, abs(d))[0],
            image,
            *VECTORS,
            defined=finite_weights,
        )
        case(
            op,
            FLOAT32,
            lambda x, a, b, c, d, f=normalize: f(x, a, b, c, abs(d))[1:3],
            image,
            *VECTORS,
        )
for options in ({}, {"depth_radius": 1, "bias": 2.0, "alpha": 0.1, "beta": 0.75}):
    case("LRN", FLOATS, partial(tf.nn.lrn, **options), IMAGE, defined=finite)
for options in ({}, {"use_peephole": True, "cell_clip": -1.0, "forget_bias": 0.5}):
    operands = [
        channels(3, 2),
        channels(3, 4),
        channels(3, 4),
        weights(6, 16),
        *[weights(4)] * 3,
        weights(16),
    ]
    case(
        "LSTMBlockCell",
        FLOAT32,
        by_position("LSTMBlockCell", **options),
        *operands,
        defined=finite_weights,
    )

# Images.

pixels = {
    "ResizeBilinear": lambda *arrays: unsigned_unless_float32(*finite(*arrays)),
    "ResizeNearestNeighbor": as_they_are,
    "ResizeBicubic": as_they_are,
    "ResizeArea": unsigned_unless_float32,
}

for op, size in itertools.product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
    ([14, 12], [3, 4], [10, 1], [7, 6], [23, 41]),
):
    dtypes = NUMBERS if size == [3, 4] else FLOAT32
    for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})[
        : 2 if op == "ResizeArea" else 3
    ]:
        case(
            op,
            FLOAT32 if options else dtypes,
            lambda x, f=by_position(op, **options), size=size: f(x, size),
            IMAGE,
            defined=pixels[op],
        )
    if size == [23, 41]:
        case(op, FLOAT32, by_position(op), IMAGE, i32(size), defined=pixels[op])
for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    nearest = by_position("ResizeNearestNeighbor", **options)
    case(
        "ResizeNearestNeighbor",
        FLOAT32,
        lambda x, f=nearest: [f(x, [n, 1]) for n in range(1, 50, 3)],
        channels(1, 26, 1, 1),
    )
BOXES = f32([[0, 0, 1, 1], [0.1, 0.25, 0.8, 0.75], [0.9, 1.2, -0.2, 0.3], [0.25, 0.5, 0.25, 0.5]])
for method, size in itertools.product(("bilinear", "nearest"), ([3, 5], [1, 2])):
    case(
        "CropAndResize",
        ("float32", "uint8"),
        partial(tf.image.crop_and_resize, crop_size=size, method=method, extrapolation_value=7),
        IMAGE,
        BOXES,
        i32([1, 0, 1, 0]),
    )
case(
    "CropAndResize",
    FLOAT32,
    partial(tf.image.crop_and_resize, crop_size=[2, 2]),
    IMAGE,
    BOXES[:0],
    i32([]),
)
COLOURS = channels(2, 5, 4, 3)
case("AdjustContrastv2", FLOATS, by_position("AdjustContrastv2"), COLOURS, f32(1.7))
for amount in (0.3, 1.0):
    case(
        "AdjustSaturation",
        FLOATS,
        by_position("AdjustSaturation"),
        COLOURS,
        f32(amount * 2),
        defined=finite,
    )
    case("AdjustHue", FLOATS, by_position("AdjustHue"), COLOURS, f32(0.6 - amount), defined=finite)

_CORNERS = np.random.default_rng(0).integers(0, 5, (24, 4)).astype(f32)
for overlap, least in ((0.5, -np.inf), (0.0, 0.0), (0.25, 1.0)):
    limits = i32(9), f32(overlap), f32(least)
    case(
        "NonMaxSuppressionV2",
        FLOAT32,
        lambda x, boxes, *rest: by_position("NonMaxSuppressionV2")(boxes, x, *rest),
        data(24),
        _CORNERS,
        *limits[:2],
    )
    for op, options in (("V3", {}), ("V4", {}), ("V4", {"pad_to_max_output_size": True})):
        suppress = by_position(op := f"NonMaxSuppression{op}", **options)
        case(
            op,
            FLOAT32,
            lambda x, boxes, *rest, f=suppress: f(boxes, x, *rest),
            data(24),
            _CORNERS,
            *limits,
        )
    for options in ({}, {"pad_to_max_output_size": True}):
        suppress = by_position("NonMaxSuppressionV5", **options)
        case(
            "NonMaxSuppressionV5",
            FLOAT32,
            lambda x, boxes, *rest, f=suppress: f(boxes, x, *rest, 0.0),
            data(24),
            _CORNERS,
            *limits,
        )
    for options in ({}, {"pad_per_class": True, "clip_boxes": False}):
        suppress = partial(
            tf.image.combined_non_max_suppression,
            max_output_size_per_class=3,
            max_total_size=8,
            iou_threshold=overlap,
            score_threshold=least,
            **options,
        )
        case(
            "CombinedNonMaxSuppression",
            FLOAT32,
            lambda x, boxes, f=suppress: f(boxes, x),
            weights(2, 12, 2),
            _CORNERS.reshape(2, 12, 1, 4) / 3,
            defined=without_ties,
        )

# Quantization.

for options in (
    {},
    {"min": -1.3, "max": 2.0},
    {"min": 0.5, "max": 3.0},
    {"num_bits": 4},
    {"narrow_range": True},
    {"min": -64.0, "max": 63.5},
):
    case(
        "FakeQuantWithMinMaxArgs", FLOAT32, by_position("FakeQuantWithMinMaxArgs", **options), EVERY
    )
    case(
        "FakeQuantWithMinMaxArgs",
        FLOAT32,
        by_position("FakeQuantWithMinMaxArgs", **options),
        f32(np.arange(-40, 40) / 4),
    )
case(
    "FakeQuantWithMinMaxVars",
    FLOAT32,
    lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.3, 2.0),
    EVERY,
)
case(
    "FakeQuantWithMinMaxVars",
    FLOAT32,
    tf.quantization.fake_quant_with_min_max_vars,
    data(30),
    f32(-1.3),
    f32(2),
)
for options in (
    {},
    {"range_given": False},
    {"signed_input": False},
    {"narrow_range": True},
    {"num_bits": 4},
    {"round_mode": "HALF_UP"},
    {"range_given": False, "axis": 1},
):
    for op in ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"):
        low, high = (
            (f32([0] * 5),) * 2
            if "axis" in options
            else (-1.3 * ("signed_input" not in options), 2.0)
        )
        quantize = by_position(op, **{"range_given": True, **options})
        case(
            op,
            FLOAT32,
            lambda x, f=quantize, low=low, high=high: f(x, low, high),
            channels(6, 5),
            defined=finite,
        )
case(
    "QuantizeAndDequantizeV3",
    FLOAT32,
    lambda x: by_position("QuantizeAndDequantizeV3")(x, -1.3, 2.0, 8),
    data(30),
    defined=finite,
)

# Spectra, of which the magnitudes convert.

for length in (16, 10, 24):
    case(
        "RFFT",
        FLOATS,
        lambda x, n=length: abs(tf.signal.rfft(x, [n])),
        channels(2, 3, 16),
        defined=finite,
    )
case("RFFT", FLOAT32, lambda x: abs(tf.signal.stft(x, 400, 160)), data(2, 900), defined=finite)
case(
    "FFT",
    FLOAT32,
    lambda x: abs(tf.signal.fft(tf.cast(x, tf.complex64))),
    channels(3, 200),
    defined=finite,
)
case(
    "RFFT2D",
    FLOAT32,
    lambda x: [abs(tf.signal.rfft2d(x, n)) for n in ([6, 8], [4, 5])],
    weights(2, 6, 8),
    defined=finite,
)
case("ComplexAbs", FLOAT32, lambda x: abs(tf.cast(x, tf.complex64)), EVERY)

# Sparse and ragged tensors inside a function.

SPLITS, ENTRIES = i64([0, 2, 2, 5, 6, 6]), i64([[0, 1], [0, 3], [2, 0], [3, 2]])
ragged = partial(tf.RaggedTensor.from_row_splits, validate=False)
for shape in (None, [3, 2], [7, 4]):
    case(
        "RaggedTensorToTensor",
        USUAL,
        lambda x, y, at, shape=shape: ragged(x, at).to_tensor(y, shape=shape),
        data(6),
        data(),
        SPLITS,
    )
case(
    "RaggedTensorToTensor",
    FLOAT32,
    lambda x, at: ragged(ragged(x, at), [0, 1, 5]).to_tensor(),
    data(6, 2),
    SPLITS,
)
case(
    "RaggedTensorToTensor",
    FLOAT32,
    lambda x, at: tf.RaggedTensor.from_value_rowids(x, at, 6, validate=False).to_tensor(),
    data(6),
    i64(SORTED),
)
case(
    "RaggedTensorToSparse",
    USUAL,
    lambda x, at: raw.RaggedTensorToSparse(rt_nested_splits=[at], rt_dense_values=x),
    data(6),
    SPLITS,
)

case(
    "RaggedGather",
    USUAL,
    lambda x, at, rows: raw.RaggedGather(
        params_nested_splits=[at], params_dense_values=x, indices=rows, OUTPUT_RAGGED_RANK=1
    ),
    data(6),
    SPLITS,
    i32([2, 1, 0, 2]),
)
for bounds in (([0, 5, 3], [4, 0, 3], [3, -2, 1]), ([2**24 + 1], [2**24 + 6], [2]), (2, [1, 5], 1)):
    case("RaggedRange", INDICES[:1], by_position("RaggedRange"), *map(i32, bounds))
case(
    "RaggedRange", FLOAT32, by_position("RaggedRange"), f32([0, 1]), f32([2.1, 0]), f32([0.7, -0.3])
)
case(
    "SparseReshape",
    INDICES[1:],
    by_position("SparseReshape"),
    ENTRIES,
    i64([6, 4]),
    i64([2, -1, 3]),
)
case(
    "SparseFillEmptyRows",
    USUAL,
    lambda x, y, at: by_position("SparseFillEmptyRows")(at, x, i64([6, 4]), y)[:3],
    data(4),
    data(),
    ENTRIES,
)
for how in ("a-b", "b-a", "intersection", "union"):
    case(
        "DenseToDenseSetOperation",
        INDICES,
        by_position("DenseToDenseSetOperation", set_operation=how),
        data(1, 6),
        data(1, 5),
    )
    case(
        "DenseToDenseSetOperation",
        INDICES[:1],
        by_position("DenseToDenseSetOperation", set_operation=how),
        data(3, 6),
        data(3, 5),
    )
for options in ({}, {"merge_repeated": True}, {"blank_index": 0}):
    case(
        "CTCGreedyDecoder",
        FLOAT32,
        by_position("CTCGreedyDecoder", **options),
        data(7, 3, 4),
        i32([7, 0, 4]),
        defined=finite,
    )

# Text.


case("AsString", (*INDICES, "float32", "bool"), tf.as_string, data(5))
case(
    "StringToNumber",
    FLOAT32,
    tf.strings.to_number,
    np.array([b"1.5", b"-1e-3", b" 7", b"inf"], object),
)
case(
    "StringToNumber",
    INDICES[1:],
    partial(tf.strings.to_number, out_type=tf.int64),
    np.array([b"9007199254740993", b"-7"], object),
)


# Random numbers. Their distributions have tests of their own.

for op, draw in (("RandomUniform", tf.random.uniform), ("RandomStandardNormal", tf.random.normal)):
    case(
        op,
        FLOATS,
        lambda x, f=draw: (f(tf.shape(x), dtype=x.dtype), f([], dtype=x.dtype)),
        data(3, 4),
        is_random=True,
    )
case(
    "RandomUniformInt",
    INDICES,
    lambda x: tf.random.uniform(tf.shape(x), -2, 9, x.dtype),
    data(3, 4),
    is_random=True,
)
case("RandomShuffle", SOME, tf.random.shuffle, data(3, 4), is_random=True)
case("Multinomial", FLOATS, lambda x: tf.random.categorical(x, 5), data(3, 4), is_random=True)

# Values that are passed on, and control flow.

case("Const", ALL, lambda x: tf.constant(edges_of(x.dtype)), data())
case("Identity", SOME, tf.identity, data(3))
case("IdentityN", USUAL, lambda *x: tf.identity_n(x), data(3), data(2))
case("StopGradient", USUAL, tf.stop_gradient, data(3))
case("EnsureShape", USUAL, lambda x: tf.ensure_shape(x, [None]), data(3))
case("CheckNumerics", FLOAT32, lambda x: tf.debugging.check_numerics(x, ""), data(3))
case(
    "PlaceholderWithDefault",
    USUAL,
    lambda x: raw.PlaceholderWithDefault(input=x, shape=[None]),
    data(3),
)
case(
    "StatelessIf",
    SOME,
    lambda x, y, flag: tf.cond(flag, lambda: x, lambda: y),
    data(3),
    data(3),
    mask(),
)
case("StatelessWhile", USUAL, lambda x: tf.scan(tf.maximum, x), data(5, 3))
case("StatelessWhile", USUAL, tf.function(lambda x: tf.map_fn(tf.negative, x)), channels(5, 3))
for first, last in ((2**24 + 1, 2**24 + 6), (5, 2), (-7, 0)):
    case(
        "StatelessWhile",
        FLOAT32,
        lambda x, i, n: tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 2, x + x), (i, x)),
        data(3),
        i32(first),
        i32(last),
    )
    case(
        "StatelessWhile",
        FLOAT32,
        lambda x, i, n: tf.while_loop(lambda i, _: n > i, lambda i, x: (i + 2, x + x), (i, x)),
        data(3),
        i32(first),
        i32(last),
    )


def edges_of(dtype):
    from tests.sweeps.edges import every_edge

    return every_edge(dtype.name)


# Keras.

for name in sorted({f.__name__ for f in keras.src.activations.ALL_OBJECTS} - {"threshold"}):
    is_elementwise = name not in ("softmax", "log_softmax", "sparsemax", "glu")
    case(
        f"keras.{name}",
        FLOAT32,
        keras.activations.get(name),
        EVERY if is_elementwise else channels(8, 6),
        defined=without_nan if name == "sparsemax" else as_they_are,
    )
case("keras.gelu", FLOAT32, partial(keras.activations.gelu, approximate=True), EVERY)
case("keras.threshold", FLOAT32, lambda x: keras.activations.threshold(x, 1.0, -2.0), EVERY)
case(
    "keras.relu",
    FLOAT32,
    partial(keras.activations.relu, negative_slope=0.1, max_value=5, threshold=1),
    EVERY,
)
case("keras.elu", FLOAT32, partial(keras.activations.elu, alpha=0.5), EVERY)
