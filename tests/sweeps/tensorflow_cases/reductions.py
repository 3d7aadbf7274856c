"""Reductions, orders, segments and scatters."""

from functools import partial

import tensorflow as tf

from tests.sweeps.operands import data, weights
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
    i32,
    i64,
    raw,
    without_nan,
)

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
