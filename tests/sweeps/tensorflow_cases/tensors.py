"""Products, shapes and parts of tensors."""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweeps.operands import Data, channels, data, weights
from tests.sweeps.tensorflow_cases.table import (
    ALL,
    FLOAT32,
    FLOATS,
    INDICES,
    NUMBERS,
    PLACES,
    SOME,
    SORTED,
    UNSORTED,
    USUAL,
    by_position,
    case,
    f32,
    finite,
    i32,
    i64,
    raw,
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
    ("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6)),
    ("bijx,bk->kjib", (2, 3, 4, 5), (2, 6)),
    ("b...,...b->b...", (2, 3, 1), (4, 2)),
    ("i,->i", (3,), ()),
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
        channels(2, 3, 4) if k in (0, -1) else weights(2, 3, 4),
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


# A Squeeze without axes hides the rank of a tensor with dynamic dims.

for function in (
    lambda x: x[1:, 0],
    lambda x: tf.reduce_mean(x, -1),
    lambda x: tf.argmax(x, -1),
    lambda x: tf.gather(x, [1], axis=-1),
    lambda x: tf.pad(x, [[1, 0], [0, 1]]),
    lambda x: tf.math.top_k(tf.where(x > 0, x, 0)),
):
    case("Squeeze", FLOAT32, lambda x, f=function: f(tf.squeeze(x)), data(3, 1, 4))
case("MatrixSetDiag", USUAL, by_position("MatrixSetDiag"), channels(2, 3, 4), channels(2, 3))
case(
    "MatrixSetDiagV2",
    USUAL,
    by_position("MatrixSetDiagV2", k=(-1, 2)),
    weights(2, 3, 4),
    weights(2, 4, 3),
)
