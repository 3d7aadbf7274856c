"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import digits

import tensorflow as tf

from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import onnx_op
from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, rule, setting
from dltypes_tensorflow.to_onnx.tensors import longs, rank_of, size_of, vector_of


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def product(op: Op, a: Tensor, b: Tensor) -> Tensor:
    """tf2onnx leaves out a transposition where it does not know the rank."""
    like = op.outputs[0]
    if like.dtype.is_complex:
        raise Unsupported("it takes complex numbers")
    wide = tf.int32 if like.dtype.is_integer and like.dtype.size < 4 else like.dtype
    operands = []
    for x, keys in ((a, ("transpose_a", "adj_x")), (b, ("transpose_b", "adj_y"))):
        if any(setting(op, key) for key in keys):
            rank = 2 if op.type == "MatMul" else rank_of(x)
            x = tf.transpose(x, [*range(rank - 2), rank - 1, rank - 2])
        operands.append(tf.cast(x, wide))
    return tf.cast(onnx_op("MatMul", *operands, like=tf.TensorSpec(like.shape, wide)), like.dtype)


@rule("Einsum")
def einsum(op: Op, *operands: Tensor) -> Tensor:
    """Use a matrix product. ONNX Runtime's Einsum ends the process on an empty batch."""
    terms, wanted = _spelt_out(op.get_attr("equation").decode(), operands)
    others = ["".join(terms[:place] + terms[place + 1 :]) + wanted for place in range(len(terms))]
    kept = [_summed(*each) for each in zip(operands, terms, others, strict=True)]
    if len(kept) == 1:
        return _ordered(*kept[0], wanted)
    (a, left), (b, right) = kept
    batch = [each for each in left if each in right and each in wanted]
    inner = [each for each in left if each not in wanted]
    rows = [each for each in left if each not in right]
    columns = [each for each in right if each not in left]
    sizes = {each: size_of(b, right.index(each)) for each in right}
    sizes |= {each: size_of(a, left.index(each)) for each in left}
    # Without a batch, the rows' axes can stay apart.
    outer = [[each] for each in batch]
    first = [*outer, rows] if batch or not rows else [[each] for each in rows]
    made = _grouped(a, left, [*first, inner], sizes) @ _grouped(
        b, right, [*outer, inner, columns], sizes
    )
    if any(len(group) != 1 for group in (*first, columns)):
        lead = [size_of(made, axis) for axis in range(len(batch))]
        made = tf.reshape(made, vector_of([*lead, *(sizes[each] for each in (*rows, *columns))]))
    return _ordered(made, "".join([*batch, *rows, *columns]), wanted)


def _spelt_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """Return the operands' terms and the result's, with a digit for each axis of `...`."""
    given, _, wanted = equation.partition("->")
    terms, longest = [], 0
    for term, x in zip(given.split(","), operands, strict=True):
        count = rank_of(x) - len(term) + len("...") if "..." in term else 0
        terms.append(term.replace("...", digits[:count][::-1]))
        longest = max(longest, count)
    return terms, wanted.replace("...", digits[:longest][::-1])


def _summed(x: Tensor, term: str, others: str) -> tuple[Tensor, str]:
    """Take the diagonals of repeated axes, and sum over those that no other term has."""
    while repeated := [each for each in term if term.count(each) > 1]:
        pair = term.index(repeated[0]), term.rindex(repeated[0])
        rest = [axis for axis in range(len(term)) if axis not in pair]
        x = tf.raw_ops.MatrixDiagPart(input=tf.transpose(x, [*rest, *pair]))
        term = "".join(term[axis] for axis in (*rest, pair[0]))
    if axes := [axis for axis, each in enumerate(term) if each not in others]:
        x = tf.reduce_sum(x, axes)
    return x, "".join(each for each in term if each in others)


def _ordered(x: Tensor, term: str, wanted: Sequence[str]) -> Tensor:
    return tf.transpose(x, [term.index(each) for each in wanted]) if wanted else x


def _grouped(x: Tensor, term: str, groups: list[list[str]], sizes: dict[str, Tensor]) -> Tensor:
    """Make each group one axis. One that is alone keeps its own size, which may broadcast."""
    x = _ordered(x, term, order := [each for group in groups for each in group])
    if all(len(group) == 1 for group in groups):
        return x
    shape = [
        size_of(x, order.index(group[0]))
        if len(group) == 1
        else math.prod((sizes[each] for each in group), start=longs(1))
        for group in groups
    ]
    return tf.reshape(x, vector_of(shape))
