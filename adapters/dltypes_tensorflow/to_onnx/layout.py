"""Keep an image's channels first between the ops that need them there, as ONNX's windows do.

Such an op ends in a Transpose back to TensorFlow's layout. An op that works in any layout moves
that behind itself, until the Transpose before the next window cancels it.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from dltypes.lowering.layout import to_first, to_last
from dltypes_tensorflow.to_onnx.region import known
from dltypes_tensorflow.windows import channels_first, channels_last

_ELEMENTWISE = frozenset(
    """Abs Add AddN AddV2 Cast Ceil Elu Equal Erf Erfc Exp Expm1 Floor Greater GreaterEqual IsNan
    LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg
    NotEqual Pow RealDiv Reciprocal Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Softplus
    Softsign Sqrt Square SquaredDifference Sub Tanh""".split()
)
_REDUCTIONS = ("Max", "Mean", "Min", "Sum")


def kept_first(x: tf.Tensor) -> tf.Tensor | None:
    """Return the tensor with its channels first, if it is made from that."""
    if x.op.type != "Transpose" or (order := known(x.op.inputs[1])) is None or order.size < 4:
        return None
    return x.op.inputs[0] if tuple(order) == to_last(order.size) else None


def with_channels_first(op: tf.Operation, *inputs: tf.Tensor) -> tf.Tensor | None:
    if op.type == "Transpose":
        return _composed(*inputs)
    first = next((x for x in map(kept_first, inputs) if x is not None), None)
    if first is None or any(x.shape.rank is None for x in inputs):
        return None
    rank, x = first.shape.rank, inputs[0]

    def again(*operands: tf.Tensor) -> tf.Tensor:
        return op.graph.create_op(op.type, [*operands], attrs=dict(op.node_def.attr)).outputs[0]

    if op.type in _ELEMENTWISE and op.outputs[0].shape.rank == rank:
        return channels_last(again(*(_aligned(each, rank) for each in inputs)))
    if op.type == "Shape":
        return tf.gather(again(first), to_last(rank))
    if op.type in ("Pad", "PadV2", "MirrorPad"):
        return channels_last(again(first, tf.gather(inputs[1], to_first(rank)), *inputs[2:]))
    if op.type not in ("ConcatV2", *_REDUCTIONS) or (axes := known(inputs[-1])) is None:
        return None
    moved = tf.constant(np.array(to_last(rank))[axes], inputs[-1].dtype)
    if op.type == "ConcatV2":
        return channels_last(again(*map(channels_first, inputs[:-1]), moved))
    if op.get_attr("keep_dims"):
        return channels_last(again(first, moved))
    over_space = set(range(1, x.shape.rank - 1)) <= set((axes % rank).flat)
    return again(first, moved) if over_space else None


def _aligned(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Make an operand broadcast against channels first as it did against channels last."""
    if x.shape.num_elements() == 1:
        return x
    if x.shape.rank == 1 and x.shape[0] is not None:
        return tf.reshape(x, [x.shape[0], *[1] * (rank - 2)])
    for _ in range(rank - x.shape.rank):
        x = tf.expand_dims(x, 0)
    return channels_first(x)


def _composed(x: tf.Tensor, perm: tf.Tensor) -> tf.Tensor | None:
    if (given := known(perm)) is None:
        return None
    order = given % max(given.size, 1)
    if x.op.type == "Transpose" and (earlier := known(x.op.inputs[1])) is not None:
        return tf.transpose(x.op.inputs[0], earlier[order])
    if (order == np.arange(order.size)).all():
        return x
    return None if (order == given).all() else tf.transpose(x, order)
