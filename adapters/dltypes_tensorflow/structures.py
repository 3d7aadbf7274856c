from __future__ import annotations

from typing import Any

import tensorflow as tf

from dltypes.core.dtype import DTYPES
from dltypes.errors import ExchangeError
from dltypes.protocols.tensors import Parts
from dltypes_tensorflow import kernels

INDEX_DTYPES = dict.fromkeys(("coo", "ragged"), DTYPES["int64"])


def split(x: Any) -> Parts:
    if isinstance(x, tf.RaggedTensor):
        kind = "ragged" if x.ragged_rank == 1 else f"{x.ragged_rank} times ragged"
        return Parts(kind, (), x.flat_values, x.nested_row_splits, _ragged_rebuilder(x))
    if isinstance(x, tf.IndexedSlices):

        def slices(values: Any, indices: Any) -> Any:
            return tf.IndexedSlices(values, indices, x.dense_shape)

        return Parts("sliced", (), x.values, (x.indices,), slices)

    def rebuild(values: Any, indices: Any) -> Any:
        return tf.SparseTensor(indices, values, x.dense_shape)

    if not all(map(kernels.is_readable, (x.values, x.indices, x.dense_shape))):
        return Parts("coo", (), x.values, (x.indices,), rebuild)
    with kernels.computing_on(x.values):
        values, indices = _in_order(x)
    return Parts("coo", tuple(x.dense_shape.numpy().tolist()), values, (indices,), rebuild)


def _ragged_rebuilder(x: Any) -> Any:
    def rebuild(values: Any, *splits: Any) -> Any:
        if all(new is old for new, old in zip(splits, x.nested_row_splits, strict=True)):
            return x.with_flat_values(values)
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)

    return rebuild


def _in_order(x: Any) -> tuple[Any, Any]:
    """TensorFlow accepts any indices until it uses them."""
    positions = tf.range(x.indices.shape[0], dtype=tf.int64)
    order = tf.sparse.reorder(tf.SparseTensor(x.indices, positions, x.dense_shape))
    indices = order.indices
    if tf.reduce_any((indices < 0) | (indices >= x.dense_shape)):
        raise ExchangeError("the sparse tensor has an index outside its shape")
    if tf.reduce_any(tf.reduce_all(indices[1:] == indices[:-1], axis=1)):
        raise ExchangeError("the sparse tensor has an index twice", "sum or drop the duplicates")
    if tf.reduce_all(order.values == positions):
        return x.values, x.indices
    try:
        return tf.gather(x.values, order.values), indices
    except tf.errors.NotFoundError:  # It has no kernel for the narrowest types.
        return tf.constant(x.values.numpy()[order.values.numpy()]), indices


def build(kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any:
    with kernels.computing_on(values):
        if kind == "ragged":
            return tf.RaggedTensor.from_row_splits(values, *indices)
        return tf.SparseTensor(*indices, values, tf.constant(shape, tf.int64))


def how_to_densify(x: Any) -> str:
    if isinstance(x, tf.RaggedTensor):
        return "pad it with `x.to_tensor()`"
    if x.dtype.is_quantized:
        return "call `tf.quantization.dequantize`, or take its integers with `tf.bitcast`"
    name = "tf.sparse.to_dense" if isinstance(x, tf.SparseTensor) else "tf.convert_to_tensor"
    return f"call `{name}(x)`"
