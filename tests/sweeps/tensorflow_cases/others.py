"""Sparse and ragged tensors, text, random numbers and control flow."""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweeps.edges import every_edge
from tests.sweeps.operands import channels, data, mask
from tests.sweeps.tensorflow_cases.table import (
    ALL,
    FLOAT32,
    FLOATS,
    INDICES,
    SOME,
    SORTED,
    USUAL,
    by_position,
    case,
    f32,
    finite,
    i32,
    i64,
    raw,
)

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
    lambda x, y, at: by_position("SparseFillEmptyRows")(at, x, i64([6, 4]), y),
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

SCALE = tf.Variable([1.0, -2.0, 0.5])
case("Const", ALL, lambda x: tf.constant(every_edge(x.dtype.name)), data())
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


case("If", FLOAT32, lambda x, flag: tf.cond(flag, lambda: x * SCALE, lambda: x), data(3), mask())
case("While", FLOAT32, lambda x: tf.scan(lambda a, b: a * SCALE + b, x), channels(5, 3))
case("Placeholder", ALL, lambda x: x, data(3))
case("PartitionedCall", USUAL, tf.function(tf.negative), data(3))
case("StatefulPartitionedCall", FLOAT32, tf.function(lambda x: x * SCALE), data(3))
case("ReadVariableOp", FLOAT32, lambda x: x * SCALE, data(3))
case("ResourceGather", FLOAT32, lambda at: tf.gather(SCALE, at), i32([[2, 0]]))
case("ResourceGatherNd", FLOAT32, lambda at: tf.gather_nd(SCALE, at), i32([[2], [0]]))
case(
    "VariableShape", FLOAT32, lambda x: (x * SCALE, raw.VariableShape(input=SCALE.handle)), data(3)
)


def through_lists(x, at):
    items = tf.TensorArray(x.dtype, 5).unstack(x).write(at[0], x[0])
    return (
        items.read(at[1]),
        items.gather(at),
        items.stack(),
        tf.TensorArray(x.dtype, tf.shape(x)[0]).write(1, x[0]).stack(),
        raw.TensorListLength(input_handle=items.flow),
    )


for op in "FromTensor Gather GetItem Length Reserve SetItem Stack".split():
    case(f"TensorList{op}", USUAL, tf.function(through_lists), channels(5, 3), i32([3, 1]))
