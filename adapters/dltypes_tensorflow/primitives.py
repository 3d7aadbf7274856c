"""The primitives of the ONNX lowering, in TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import TENSORFLOW_CODES
from dltypes.lowering.measured import Measured, low
from dltypes.lowering.primitives import Branch, Flat, Size, Step, Unsupported
from dltypes.protocols import Array
from dltypes_tensorflow.sizes import fixed, scalar, vector
from dltypes_tensorflow.tensors import to_numpy
from dltypes_tensorflow.windows import convolved, exact_max_pool, max_pool, sum_pool

_FUNCTIONS = {
    "isnan": tf.math.is_nan,
    # Grappler and LiteRT's converter take `not (a < b)` for `a >= b`, which is false for a NaN.
    "logical_not": lambda x: tf.not_equal(x, True),
    "round": tf.math.round,
    "floor_divide": tf.math.floordiv,
    "remainder": tf.math.floormod,
    "divide": tf.realdiv,
    "fmod": tf.truncatemod,
    "bitwise_invert": tf.bitwise.invert,
    "bitwise_left_shift": tf.bitwise.left_shift,
    "bitwise_right_shift": tf.bitwise.right_shift,
    **{f"bitwise_{how}": getattr(tf.bitwise, f"bitwise_{how}") for how in ("and", "or", "xor")},
}
# TensorFlow only stores these, so NumPy casts them, in a model that runs eagerly.
WITHOUT_KERNELS = frozenset("float8_e4m3fnuz float8_e5m2fnuz float4_e2m1fn int2 uint2".split())
_HALVES = (tf.float16, tf.bfloat16)
# TensorFlow's kernels broadcast over at most this many dims.
_MAX_BROADCAST_RANK = 5


def _in_float32(compute: Callable[..., Any], *operands: Any) -> Any:
    """Where a 16-bit kernel is missing, or would keep its sums in 16 bits."""
    if operands[0].dtype not in _HALVES:
        return compute(*operands)
    return tf.cast(compute(*(tf.cast(x, tf.float32) for x in operands)), operands[0].dtype)


def _pool(pool: Callable[..., Any], x: tf.Tensor, *window: Sequence[int]) -> tf.Tensor:
    kernel, strides, dilations = window
    if x.dtype != tf.float32 or len(kernel) > 3 or set(dilations) != {1}:
        return None
    return pool(x, kernel, strides)


def _linear(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Grappler fuses the bias only into a product of two matrices."""
    fits = (x.dtype, x.shape.rank) == (tf.float32, 2) and bias.shape[0] == (weights.shape[1] or -1)
    return tf.nn.bias_add(tf.matmul(x, weights), bias) if fits else None


def _add_rows(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """With oneDNN, Grappler takes a `[1, ..., 1, n]` for the bias of a product. The fused op then
    fails, or drops those axes from the result. So they are put back after the sum."""

    def row(x: tf.Tensor) -> tf.Tensor:
        lead = x.shape.as_list()[:-1]
        return tf.squeeze(x, [*range(len(lead))]) if set(lead) == {1} else x

    total = tf.add(row(a), row(b))
    while total.shape.rank < max(a.shape.rank, b.shape.rank):
        total = tf.expand_dims(total, 0)
    return total


def _exact_relu(x: tf.Tensor) -> tf.Tensor:
    """Grappler would fuse a Relu op into the layer before it, where oneDNN makes a NaN 0."""
    return tf.maximum(tf.constant(0, x.dtype), x)  # In this order its gradient at 0 is 0 too.


def _exact_softmax(x: tf.Tensor) -> tf.Tensor:
    """Beside a NaN, oneDNN's kernel gives 0 for the rest of the row."""
    weights = tf.nn.softmax(x)
    total = tf.reduce_sum(tf.stop_gradient(weights), -1, keepdims=True)
    return weights + (total - total)


def _shaped(x: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
    if tf.is_symbolic_tensor(x):
        x.set_shape(fixed(shape))
    return x


class TensorFlowPrimitives:
    is_channels_last = multiplies_integers = True

    def __init__(self, for_litert: bool = False) -> None:
        """LiteRT has other kernels, and its adapter guards them."""
        softmax = tf.nn.softmax if for_litert else _exact_softmax
        self.fused: dict[str, Callable[..., Any]] = {
            "relu": tf.nn.relu if for_litert else _exact_relu,
            "gelu": lambda x, how, _: (
                tf.nn.gelu(x, how == "tanh") if x.dtype == tf.float32 else None
            ),
            "linear": _linear,
            "softmax": lambda x, axis: (
                _in_float32(softmax, x) if axis == x.shape.rank - 1 else None
            ),
            "max_pool": partial(_pool, max_pool if for_litert else exact_max_pool),
            "sum_pool": partial(_pool, sum_pool),
        }
        # LiteRT's kernel for three dims loses NaN and infinity, and takes no dilation.
        self.convolves_volumes = not for_litert
        self._add = tf.add if for_litert else _add_rows

    def is_at_least(self, a: Size, b: Size) -> bool:
        return isinstance(b, int) and low(a) >= b

    def smaller(self, a: Size, b: Size) -> Size:
        return Measured(tf.minimum(scalar(a), scalar(b)), min(low(a), low(b)))

    def larger(self, a: Size, b: Size) -> Size:
        return Measured(tf.maximum(scalar(a), scalar(b)), max(low(a), low(b)))

    def constant(self, array: Array, dtype: DType) -> Any:
        return tf.constant(np.array(array, order="C"), dtype.to("tensorflow"))

    def from_size(self, size: Size, dtype: DType) -> Any:
        return tf.cast(scalar(size), dtype.to("tensorflow"))

    def is_traced(self, x: tf.Tensor) -> bool:
        return not tf.executing_eagerly()

    def read(self, x: tf.Tensor) -> Array | None:
        return None if self.is_traced(x) else to_numpy(x)

    def sizes_in(self, x: tf.Tensor) -> list[Size] | None:
        return None if x.shape[0] is None else [Measured(item) for item in tf.unstack(x)]

    def shape(self, x: tf.Tensor) -> tuple[Size, ...]:
        dims = x.shape.as_list()
        measured = tf.shape(x, tf.int64) if None in dims else ()
        return tuple(Measured(measured[i], 0) if n is None else n for i, n in enumerate(dims))

    def dtype(self, x: tf.Tensor) -> DType:
        return TENSORFLOW_CODES[x.dtype.as_datatype_enum]

    def refine(self, x: tf.Tensor, dims: Sequence[int | None]) -> None:
        if tf.is_symbolic_tensor(x) and x.shape.is_compatible_with(dims):
            x.set_shape(dims)

    def unary(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return (_FUNCTIONS.get(name) or getattr(tf.math, name))(x)

    def binary(self, a: Any, b: Any, name: str) -> Any:
        function = self._add if name == "add" else _FUNCTIONS.get(name) or getattr(tf.math, name)
        a, b = _broadcastable(a, b)
        return _in_float32(function, a, b) if name == "fmod" else function(a, b)

    def where(self, condition: tf.Tensor, a: Any, b: Any) -> tf.Tensor:
        return tf.where(*_broadcastable(condition, a, b))

    def cast(self, x: tf.Tensor, dtype: DType) -> tf.Tensor:
        if lacking := {x.dtype.name, dtype.name} & WITHOUT_KERNELS:
            if self.is_traced(x):
                raise Unsupported(f"TensorFlow has no kernel that casts {min(lacking)}")
            return self.constant(to_numpy(x).astype(dtype.to("numpy")), dtype)
        return tf.cast(x, dtype.to("tensorflow"))

    def view(self, x: tf.Tensor, dtype: DType) -> tf.Tensor:
        return tf.bitcast(x, dtype.to("tensorflow"))

    def reshape(self, x: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        return _shaped(tf.reshape(x, vector(shape)), shape)

    def broadcast(self, x: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        spread = tf.broadcast_to(x, vector(shape)) if x.shape.rank else tf.fill(vector(shape), x)
        return _shaped(spread, shape)

    def transpose(self, x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
        return tf.transpose(x, order)

    def concat(self, *parts: Any, axis: int) -> Any:
        return tf.concat(parts, axis)

    def slice(self, x: tf.Tensor, axis: int, start: Size, stop: Size, step: int) -> tf.Tensor:
        whole = (1 << axis) - 1
        begin, end, steps = ([*[n] * axis, last] for n, last in ((0, start), (0, stop), (1, step)))
        result = tf.strided_slice(x, vector(begin), vector(end), steps, whole, whole)
        dims = x.shape.as_list()
        dims[axis] = (stop - start + step - 1) // step if None not in fixed([start, stop]) else None
        return _shaped(result, dims)

    def flip(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.reverse(x, [axis])

    def pad(self, x: tf.Tensor, widths: Sequence[tuple[Size, Size]], value: float) -> tf.Tensor:
        amounts = tf.reshape(vector([n for pair in widths for n in pair]), [-1, 2])
        fill = np.array(value).astype(x.dtype.as_numpy_dtype)
        parts = (fixed([size, *pair]) for size, pair in zip(x.shape, widths, strict=True))
        dims = [None if None in part else sum(filter(None, part)) for part in parts]
        return _shaped(tf.pad(x, amounts, constant_values=fill), dims)

    def take(self, x: tf.Tensor, indices: Any, axis: int) -> tf.Tensor:
        return tf.gather(x, indices, axis=axis)

    def scatter(self, x: tf.Tensor, rows: Any, updates: tf.Tensor, how: str) -> tf.Tensor:
        if how == "mul":
            return x * tf.math.unsorted_segment_prod(updates, rows, tf.shape(x)[0])
        scatter = getattr(tf, f"tensor_scatter_nd_{'update' if how == 'none' else how}")
        result = scatter(x, rows[:, None], updates)
        if how not in ("max", "min") or not x.dtype.is_floating:
            return result
        # These two skip a NaN, and a sum does not.
        nans = tf.tensor_scatter_nd_add(tf.nn.relu6(x), rows[:, None], tf.nn.relu6(updates))
        return tf.where(tf.math.is_nan(nans), tf.constant(math.nan, x.dtype), result)

    def arange(self, count: Size) -> Any:
        return tf.cast(tf.range(tf.cast(scalar(count), tf.int32)), tf.int64)

    def nonzero(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(x)[:, 0]

    def reduce(self, x: tf.Tensor, name: str, axes: Sequence[int]) -> tf.Tensor:
        return _in_float32(partial(getattr(tf, f"reduce_{name}"), axis=axes, keepdims=True), x)

    def argmax(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.argmax(x, axis)

    def accumulate(self, x: tf.Tensor, name: str, axis: int) -> tf.Tensor:
        return _in_float32(partial(getattr(tf.math, f"cum{name}"), axis=axis), x)

    def top_indices(self, x: tf.Tensor, count: Size) -> tf.Tensor:
        return tf.cast(tf.math.top_k(x, tf.cast(scalar(count), tf.int32)).indices, tf.int64)

    def matmul(self, a: Any, b: Any) -> Any:
        if a.dtype.is_unsigned:  # It has no kernel for these, and sums wrap alike in int64.
            return tf.cast(tf.matmul(tf.cast(a, tf.int64), tf.cast(b, tf.int64)), a.dtype)
        return _in_float32(tf.matmul, a, b)

    def einsum(self, *operands: Any, equation: str) -> Any:
        return _in_float32(partial(tf.einsum, equation), *operands)

    def conv(
        self,
        x: tf.Tensor,
        weights: tf.Tensor,
        *bias: Any,
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
        groups: int,
    ) -> tf.Tensor:
        is_same = len(pads) == 2 and weights.shape[:2] == [2 * pad + 1 for pad in pads]
        if is_same and {groups, *strides, *dilations} == {1}:  # This saves a padded copy.
            convolve = partial(tf.nn.conv2d, strides=1, padding="SAME")
        else:
            x = tf.pad(x, [(0, 0), *((n, n) for n in pads), (0, 0)]) if any(pads) else x
            convolve = partial(convolved, strides=strides, dilations=dilations, groups=groups)
        result = _in_float32(convolve, x, weights)
        return tf.nn.bias_add(result, bias[0]) if bias else result

    def random(self, name: str, shape: Sequence[Size], dtype: DType) -> Any:
        return _shaped(getattr(tf.random, name)(vector(shape), dtype=dtype.to("tensorflow")), shape)

    def cond(self, condition: tf.Tensor, branches: Sequence[Branch], captured: Flat) -> Flat:
        return list(tf.nest.flatten(tf.cond(condition, *(partial(b, captured) for b in branches))))

    def scan(self, body: Step, state: Flat, sequences: Flat, captured: Flat) -> tuple[Flat, Flat]:
        # A list needs its items' type before the loop, and LiteRT their sizes too. A trial of the
        # first step gives both, and is pruned from the graph where the sizes are fixed.
        length = tf.shape(sequences[0])[0]
        _, made = body(state, [*map(_first, sequences)], captured)
        shapes = [vector(self.shape(x)) for x in made]
        lists = [
            tf.raw_ops.TensorListReserve(
                element_shape=s, num_elements=length, element_dtype=x.dtype
            )
            for x, s in zip(made, shapes, strict=True)
        ]

        def step(index: Any, held: Flat, lists: Flat) -> Any:
            new, row = body(held, [tf.gather(x, index) for x in sequences], captured)
            written = [
                tf.raw_ops.TensorListSetItem(input_handle=items, index=index, item=x)
                for items, x in zip(lists, row, strict=True)
            ]
            return index + 1, _like(new, state), written

        _, last, lists = tf.while_loop(lambda index, *_: index < length, step, (0, state, lists))
        # LiteRT's converter fails unless the stack states a length that it can infer.
        count = -1 if sequences[0].shape[0] is None else sequences[0].shape[0]
        return last, [
            _shaped(
                tf.raw_ops.TensorListStack(
                    input_handle=items, element_shape=s, element_dtype=x.dtype, num_elements=count
                ),
                [sequences[0].shape[0], *x.shape],
            )
            for items, s, x in zip(lists, shapes, made, strict=True)
        ]

    def loop(self, body: Callable[[Flat, Flat], Flat], state: Flat, captured: Flat) -> Flat:
        def step(held: Flat) -> Flat:
            return [_like(body(held, captured), state)]

        return list(tf.while_loop(lambda held: held[0], step, [state])[0])


def _first(x: tf.Tensor) -> tf.Tensor:
    """The first item, or zeros if there is none."""
    blank = tf.zeros(tf.concat([[1], tf.shape(x)[1:]], 0), x.dtype)
    return _shaped(tf.concat([x[:1], blank], 0)[0], x.shape[1:])


def _like(new: Flat, old: Flat) -> Flat:
    """A loop's state keeps its shape, and this fails when it runs if it does not."""
    return [tf.ensure_shape(a, b.shape) for a, b in zip(new, old, strict=True)]


def _broadcastable(*operands: Any) -> Sequence[Any]:
    if max(x.shape.rank for x in operands) <= _MAX_BROADCAST_RANK:
        return operands
    shape, known = tf.shape(operands[0]), operands[0].shape
    for x in operands[1:]:
        shape = tf.broadcast_dynamic_shape(shape, tf.shape(x))
        known = tf.broadcast_static_shape(known, x.shape)
    return [_shaped(_spread(x, shape, known.rank), known.as_list()) for x in operands]


def _spread(x: tf.Tensor, shape: Any, rank: int) -> tf.Tensor:
    lifted = x[(None,) * (rank - x.shape.rank)] if x.shape.rank < rank else x
    return tf.tile(lifted, shape // tf.maximum(tf.shape(lifted), 1))
