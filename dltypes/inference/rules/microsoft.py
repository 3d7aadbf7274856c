"""ONNX Runtime's fused and quantized ops, apart from attention. No table gives their dtypes."""

from __future__ import annotations

from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DTYPES
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_in_range
from dltypes.inference.rules.layers import gemm, product_shape, recurrent_outputs
from dltypes.inference.rules.shaping import joined
from dltypes.inference.values import Shape, Value, replaced
from dltypes.symbolic.constraint import at_most

_DOMAIN = "com.microsoft"


@rule("Gelu QuickGelu QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", _DOMAIN)
def activation(node: Node, x: Value, *parameters: Value | None) -> Result:
    return Value(x.dtype, x.dims)


def _per_feature(node: Node, x: Value, *parameters: Value | None) -> None:
    for parameter in filter(None, parameters):
        node.match_shapes(parameter.shape, x.shape[-1:], "each feature needs its own parameter")


@rule("BiasGelu FastGelu BiasAdd", _DOMAIN)
def with_bias(node: Node, x: Value, bias: Value | None = None, skip: Value | None = None) -> Result:
    _per_feature(node, x, bias)
    if skip:
        node.match_shapes(x.shape, skip.shape, "the skipped input must match")
    return Value(x.dtype, x.shape)


@rule("BiasSplitGelu", _DOMAIN)
def gated(node: Node, x: Value, bias: Value) -> Result:
    _per_feature(node, x, bias)
    return Value(x.dtype, (*x.shape[:-1], x.shape[-1] // 2))


@rule("GroupNorm", _DOMAIN)
def group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Result:
    channels = node.ranked(x, 4)[-1 if node.get("channels_last", 1) else 1]
    node.match_shapes(scale.shape, [channels], "each channel needs its own")
    return Value(x.dtype, x.shape)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", _DOMAIN)
def skip_layer_norm(node: Node, x: Value, skip: Value, *parameters: Value | None) -> list[Result]:
    node.match_shapes(node.ranked(x, 2, 3)[-2:], skip.shape[-2:], "the skipped input must match")
    node.expect(skip.rank <= x.rank, "the skipped input must match")
    _per_feature(node, x, *parameters)
    result, statistic = Value(x.dtype, x.shape), Value(FLOAT32, (*x.shape[:-1], 1))
    return [result, statistic, statistic, result]


@rule("EmbedLayerNormalization", _DOMAIN)
def embed(
    node: Node, ids: Value, segments: Value | None, words: Value, *rest: Value | None
) -> list[Result]:
    table, _, _, _, mask, positions = (*rest, None, None, None)[:6]
    batch, length = node.ranked(ids, 2)
    for other in filter(None, (segments, mask)):
        node.match_shapes(other.shape, ids.shape, "each token needs a segment and a mask")
    if positions and table:
        node.broadcast_to(positions.shape, ids.shape, "the positions")
        node.match(positions.shape[-1], length, "each token needs a position")
        require_in_range(node, positions, table.shape[0])
    elif table:
        node.require(at_most(length, table.shape[0]), "each token needs a row of positions")
    result = Value(words.dtype, (batch, length, words.shape[1]))
    return [result, Value(DTYPES["int32"], (batch,)), result]


@rule("FusedMatMul", _DOMAIN)
def fused_matmul(node: Node, a: Value, b: Value) -> Result:
    def arranged(shape: Shape, side: str) -> Shape:
        if node.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[-2:][::-1]) if node.get(f"trans{side}") else shape

    return Value(a.dtype, product_shape(node, arranged(a.shape, "A"), arranged(b.shape, "B")))


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat", _DOMAIN)
def scaled_matmul(node: Node, a: Value, b: Value, scale: Value, *rest: Value | None) -> Result:
    return Value(scale.dtype, product_shape(node, a.shape, b.shape))


@rule("MatMulNBits MatMulBnb4", _DOMAIN)
def packed_matmul(node: Node, a: Value, *packed: Value | None) -> Result:
    # The weight is stored as [N, K].
    shape = (node["K"], node["N"]) if node.get("transB", 1) else (node["N"], node["K"])
    return Value(a.dtype, product_shape(node, a.shape, shape))


@rule("QGemm", _DOMAIN)
def quantized_gemm(
    node: Node, a: Value, _: Value, __: Value, b: Value, *rest: Value | None
) -> Result:
    bias, _scale, zero = (*rest[2:], None, None, None)[:3]
    return Value(zero.dtype if zero else FLOAT32, gemm(node, a, b, bias).shape)


@rule("QLinearAdd QLinearMul", _DOMAIN)
def quantized_binary(node: Node, *inputs: Value) -> Result:
    return Value(inputs[0].dtype, node.broadcast(inputs[0].shape, inputs[3].shape))


@rule("QLinearConcat", _DOMAIN)
def quantized_concat(node: Node, *inputs: Value) -> Result:
    return Value(inputs[2].dtype, joined(node, inputs[2::3], node["axis"]).shape)


@rule("QLinearGlobalAveragePool", _DOMAIN)
def quantized_global_pool(node: Node, x: Value, *parameters: Value) -> Result:
    kept = (0, x.rank - 1 if node.get("channels_last") else 1)
    return Value(x.dtype, tuple(dim if axis in kept else 1 for axis, dim in enumerate(x.shape)))


@rule("DynamicQuantizeLSTM", _DOMAIN)
def quantized_lstm(node: Node, x: Value, w: Value, r: Value, *rest: Value | None) -> list[Result]:
    node.match(node.ranked(x, 3)[2], node.ranked(w, 3)[1], "the weights must fit")
    return recurrent_outputs(node, x, node["hidden_size"], rest[1:4])


@rule("GatherBlockQuantized", _DOMAIN)
def quantized_gather(
    node: Node, x: Value, indices: Value, scales: Value, *zeros: Value | None
) -> Result:
    axis, shape = node.axis(node.get("gather_axis", 0), x.rank), x.shape
    if x.dtype is DTYPES["uint8"]:  # Each byte holds several values.
        shape = (*shape[:-1], shape[-1] * (8 // node.get("bits", 4)))
    require_in_range(node, indices, shape[axis])
    return Value(scales.dtype, replaced(shape, axis, *indices.shape))
