"""ONNX Runtime's quantized ops, apart from attention."""

from __future__ import annotations

from collections.abc import Iterable

from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DTYPES
from dltypes.formats.onnx.schemas import CONTRIB
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.rules.layers import (
    gemm,
    is_per_column,
    is_single,
    product_shape,
    recurrent_outputs,
)
from dltypes.inference.rules.shaping import joined
from dltypes.inference.values import Shape, Value, replaced, same_shape, size_of
from dltypes.symbolic.constraint import FALSE, TRUE, Constraint, all_of, any_of, at_least, equal
from dltypes.symbolic.dim import Dim

_UINT8 = DTYPES["uint8"]
_PER_COLUMN = "it needs one scale and zero point, or one for each column"
_PER_BLOCK = "each block needs a scale and a zero point"


def _presume_single(node: Node, settings: Iterable[Value | None]) -> None:
    for setting in filter(None, settings):
        node.presume(equal(size_of(setting.shape), 1), "a scale or a zero point is one number")


@rule("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", CONTRIB)
def activation(node: Node, x: Value, *parameters: Value | None) -> Result:
    if node.op == "QLinearSoftmax":
        node.axis(node.get("axis", -1), x.rank)
        _presume_single(node, parameters)
    elif len(parameters) < 4:
        node.unsupported(f"take a {node.op} without its last zero point", "give it one of 0")
    return Value(x.dtype, x.dims)


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat", CONTRIB)
def scaled_matmul(node: Node, a: Value, b: Value, *rest: Value | None) -> Result:
    if node.op == "DynamicQuantizeMatMul":
        scale, zero, bias = (*rest, None, None)[:3]
        scales = [scale]
    else:
        *scales, _, zero, bias = (*rest, None, None, None)[:5]
    shape = product_shape(node, a.shape, b.shape)
    if zero:
        node.require(is_per_column(zero, b), _PER_COLUMN)
    if bias:
        node.match(
            size_of(bias.shape), b.shape[-1] if b.rank > 1 else 1, "each column needs a bias"
        )
    for factor in filter(None, scales):
        node.broadcast(factor.shape, shape)
        node.presume(_broadcasts(factor.shape, shape), "its scales must broadcast to the result")
    return Value(rest[0].dtype if rest[0] else None, shape)


def _broadcasts(shape: Shape, target: Shape) -> Constraint:
    padded = (1,) * (len(shape) - len(target)) + target
    pairs = zip(reversed(shape), reversed(padded), strict=False)
    return all_of(any_of([equal(own, 1), equal(own, dim)]) for own, dim in pairs)


def _blocks(count: Dim, size: int) -> Dim:
    return (count + size - 1) // size


def _block_format(node: Node, default: int) -> tuple[int, int]:
    """The bits of a value, and the values of a block."""
    bits, size = node.get("bits", 4), node.get("block_size", default)
    if bits not in (2, 4, 8):
        node.invalid("`bits` must be 2, 4 or 8")
    if size < 16 or size & (size - 1):
        node.invalid("`block_size` must be a power of 2, and at least 16")
    return bits, size


@rule("MatMulNBits", CONTRIB)
def block_matmul(node: Node, a: Value, b: Value, scales: Value, *rest: Value | None) -> Result:
    zeros, groups, bias = (*rest, None, None, None)[:3]
    (bits, size), depth, width = _block_format(node, 0), node["K"], node["N"]
    count, result = (
        _blocks(depth, size),
        Value(a.dtype, product_shape(node, a.shape, (depth, width))),
    )
    if bias:
        node.match(bias.shape[0], width, "each column needs a bias")
    if node.get("weight_prepacked"):
        node.unsupported("take weights that are packed for CUDA on the CPU", "quantize it again")
        return result
    wanted = (width, count, size * bits // 8)
    if 0 in node.ranked(b, 3):  # The weights are left out, and the product is 0.
        pairs = zip(b.shape, wanted, strict=True)
        node.match_shapes(b.shape, [own and dim for own, dim in pairs], "the weights must fit")
        node.unchecked("its weights are empty")
        return result
    node.match_shapes(b.shape, wanted, "the weights must fit `K`, `N`, `bits` and `block_size`")
    for setting in filter(None, (scales, zeros)):
        each = _blocks(count * bits, 8) if setting.dtype is _UINT8 else count
        shapes = ([width, each], [width * each])
        node.require(any_of(same_shape(setting.shape, shape) for shape in shapes), _PER_BLOCK)
    if groups:
        fits = any_of(equal(groups.shape[0], rows) for rows in (depth, count * size))
        node.require(fits, "each row of the weights needs a group")
        require_from_zero(node, groups, count)
    if bits == 2 and size > 256:
        node.unsupported("take blocks of over 256 weights of 2 bits", "use smaller blocks")
    if bits != 4 and (groups or (bits == 8 and zeros and zeros.dtype is not _UINT8)):
        what = f"take groups or float zero points for weights of {bits} bits"
        node.unsupported(what, "quantize to 4 bits, or with packed zero points")
    return result


@rule("MatMulBnb4", CONTRIB)
def bnb_matmul(node: Node, a: Value, b: Value, scales: Value) -> Result:
    count = node["K"] * node["N"]
    node.require(at_least(size_of(b.shape), _blocks(count, 2)), "the weights must fit `K` and `N`")
    node.require(at_least(size_of(scales.shape), _blocks(count, node["block_size"])), _PER_BLOCK)
    if node["block_size"] not in (16, 32, 64, 128, 256):
        node.unsupported(f"take blocks of {node['block_size']}", "use a power of 2 from 16 to 256")
    # The weight is stored as [N, K].
    shape = (node["K"], node["N"]) if node.get("transB", 1) else (node["N"], node["K"])
    return Value(a.dtype, product_shape(node, a.shape, shape))


@rule("GatherBlockQuantized", CONTRIB)
def block_gather(
    node: Node, x: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Result:
    """An index out of range gives zeros, or fails in older releases."""
    node.expect(x.rank > 1, "its table needs two axes or more")
    axis = node.axis(node.get("gather_axis", 0), x.rank)
    along = node.axis(node.get("quantize_axis", 1), x.rank)
    if x.dtype is None or x.dtype.kind != "integer":
        node.unchecked("its table is not of integers")
        return Value(scales.dtype, replaced(x.shape, axis, *indices.shape))
    bits, size = _block_format(node, 128)
    # Each byte of uint8 holds several values.
    packed = 8 // bits if x.dtype is _UINT8 else 1
    if x.dtype is _UINT8 and (axis != 0 or along != x.rank - 1):
        node.invalid("a table of uint8 is gathered on its first axis, and quantized on its last")
    if x.dtype is not _UINT8 and bits != 4:
        node.invalid(f"`bits` must be 4 for {x.dtype}")
    shape = (*x.shape[:-1], x.shape[-1] * packed)
    count = _blocks(shape[along], size)
    node.match_shapes(scales.shape, replaced(shape, along, count), _PER_BLOCK)
    if zeros:
        node.match_shapes(zeros.shape, replaced(shape, along, _blocks(count, packed)), _PER_BLOCK)
    return Value(scales.dtype, replaced(shape, axis, *indices.shape))


@rule("QGemm", CONTRIB)
def quantized_gemm(node: Node, *inputs: Value) -> Result:
    bias, scale, zero = (*inputs[6:], None, None, None)[:3]
    shape = gemm(node, inputs[0], inputs[3], bias).shape
    node.match_shapes(inputs[4].shape, inputs[5].shape, "each scale needs a zero point")
    node.require(
        any_of([is_single(inputs[4]), same_shape(inputs[4].shape, shape[1:])]), _PER_COLUMN
    )
    node.presume(
        TRUE if bool(scale) == bool(zero) else FALSE, "the result's scale needs a zero point"
    )
    return Value(zero.dtype if zero else FLOAT32, shape)


@rule("QLinearAdd QLinearMul", CONTRIB)
def quantized_binary(node: Node, *inputs: Value) -> Result:
    if None in inputs:
        node.unsupported(f"take a {node.op} without its inputs' zero points", "give it zeros")
    return Value(inputs[0].dtype, node.broadcast(inputs[0].shape, inputs[3].shape))


@rule("QLinearConcat", CONTRIB)
def quantized_concat(node: Node, *inputs: Value) -> Result:
    if len(inputs) < 5 or len(inputs) % 3 != 2:
        node.invalid("each input needs a scale and a zero point")
    _presume_single(node, (*inputs[0::3], *inputs[1::3]))
    return Value(inputs[2].dtype, joined(node, inputs[2::3], node["axis"]).shape)


@rule("QLinearGlobalAveragePool", CONTRIB)
def quantized_global_pool(node: Node, x: Value, *parameters: Value) -> Result:
    node.expect(x.rank >= 3, "it needs a batch, channels and at least one more axis")
    kept = (0, x.rank - 1 if node.get("channels_last") else 1)
    for dim in (dim for axis, dim in enumerate(x.shape) if axis not in kept):
        node.require(at_least(dim, 1), "the image cannot be empty")
    return Value(x.dtype, tuple(dim if axis in kept else 1 for axis, dim in enumerate(x.shape)))


@rule("DynamicQuantizeLSTM", CONTRIB)
def quantized_lstm(node: Node, x: Value, w: Value, r: Value, *rest: Value | None) -> list[Result]:
    hidden, directions = node["hidden_size"], 2 if node.get("direction") == "bidirectional" else 1
    for weights, rows in ((w, node.ranked(x, 3)[2]), (r, hidden)):
        node.match_shapes(weights.shape, (directions, rows, 4 * hidden), "the weights must fit")
    for setting in filter(None, rest[5:]):
        shapes = ([directions], [directions, 4 * hidden])
        node.require(any_of(same_shape(setting.shape, shape) for shape in shapes), _PER_COLUMN)
    return recurrent_outputs(node, x, hidden, rest[:5])
