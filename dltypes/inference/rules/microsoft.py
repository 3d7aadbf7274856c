"""ONNX Runtime's fused ops, apart from attention. No table gives their dtypes."""

from __future__ import annotations

from itertools import takewhile

from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DTYPES
from dltypes.formats.onnx.schemas import CONTRIB
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.rules.layers import gemm, product_shape
from dltypes.inference.rules.windows import conv
from dltypes.inference.values import Shape, Unknown, Value
from dltypes.symbolic.constraint import at_least, at_most, equal

# With the number of parameters that each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], 0),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], 1),
    **dict.fromkeys(["Clip", "HardSigmoid", "Selu"], 2),
}


@rule("Gelu QuickGelu", CONTRIB)
def activation(node: Node, x: Value) -> Result:
    return Value(x.dtype, x.dims)


def _per_feature(node: Node, x: Value, *parameters: Value | None) -> None:
    for parameter in filter(None, parameters):
        node.match_shapes(parameter.shape, x.shape[-1:], "each feature needs its own parameter")


@rule("BiasGelu FastGelu BiasAdd", CONTRIB)
def with_bias(node: Node, x: Value, bias: Value | None = None, skip: Value | None = None) -> Result:
    node.expect(x.rank, "its input cannot be a scalar")
    _per_feature(node, x, bias)
    if skip:
        node.match_shapes(x.shape, skip.shape, "the skipped input must match")
    return Value(x.dtype, x.shape)


@rule("BiasSplitGelu", CONTRIB)
def gated(node: Node, x: Value, bias: Value) -> Result:
    _per_feature(node, x, bias)
    return Value(x.dtype, (*x.shape[:-1], x.shape[-1] // 2))


@rule("GroupNorm", CONTRIB)
def group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Result:
    channels = node.ranked(x, 4)[-1 if node.get("channels_last", 1) else 1]
    node.match_shapes(scale.shape, [channels], "each channel needs its own")
    return Value(x.dtype, x.shape)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", CONTRIB)
def skip_layer_norm(node: Node, x: Value, skip: Value, *parameters: Value | None) -> list[Result]:
    node.match_shapes(node.ranked(x, 2, 3)[-2:], skip.shape[-2:], "the skipped input must match")
    node.expect(skip.rank <= x.rank, "the skipped input must match")
    node.require(at_least(x.shape[-1], 1), "there must be something to normalise")
    _per_feature(node, x, *parameters)
    result, statistic = Value(x.dtype, x.shape), Value(FLOAT32, (*x.shape[:-1], 1))
    return [result, statistic, statistic, result]


@rule("EmbedLayerNormalization", CONTRIB)
def embed(
    node: Node, ids: Value, segments: Value | None, words: Value, *rest: Value | None
) -> list[Result]:
    table, kinds, scale, bias, mask, positions = (*rest, None, None)[:6]
    assert table
    (batch, length), (count, width) = node.ranked(ids, 2), node.ranked(words, 2)
    if bool(segments) != bool(kinds):
        node.invalid("it takes segments and their embedding together")
    for other in filter(None, (segments, mask)):
        node.match_shapes(other.shape, ids.shape, "each token needs a segment and a mask")
    for other in filter(None, (table, kinds)):
        node.match(node.ranked(other, 2)[1], width, "its embeddings must have one width")
    _per_feature(node, words, scale, bias)
    require_from_zero(node, ids, count)
    if segments and kinds:
        require_from_zero(node, segments, kinds.shape[0])
    if positions:
        node.presume(equal(positions.rank, 2), "its positions must have rank 2")
        node.broadcast_to(positions.shape, ids.shape, "the positions")
        node.match(positions.shape[-1], length, "each token needs a position")
        require_from_zero(node, positions, table.shape[0])
    else:
        node.require(at_most(length, table.shape[0]), "each token needs a row of positions")
    result = Value(words.dtype, (batch, length, width))
    return [result, Value(DTYPES["int32"], (batch,)), result]


@rule("FusedMatMul", CONTRIB)
def fused_matmul(node: Node, a: Value, b: Value) -> Result:
    def arranged(shape: Shape, side: str) -> Shape:
        if node.get(f"transBatch{side}"):
            node.expect(a.rank == b.rank > 2, "to move a batch, it needs two stacks of one rank")
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[-2:][::-1]) if node.get(f"trans{side}") else shape

    return Value(a.dtype, product_shape(node, arranged(a.shape, "A"), arranged(b.shape, "B")))


def _check_activation(node: Node, count: int) -> None:
    """`count` is how many parameters the node gives its activation."""
    name = node["activation"]
    if name not in _ACTIVATIONS:
        raise Unknown(f"dltypes does not know the activation `{name}`")
    if count < _ACTIVATIONS[name] or (node.op == "FusedConv" and 0 < _ACTIVATIONS[name] < count):
        node.invalid(f"the activation {name} takes {_ACTIVATIONS[name]} parameters")


@rule("FusedGemm", CONTRIB)
def fused_gemm(node: Node, a: Value, b: Value, bias: Value | None = None) -> Result:
    names = ("activation_alpha", "activation_beta")
    _check_activation(node, len(list(takewhile(node.attributes.__contains__, names))))
    return gemm(node, a, b, bias)


@rule("FusedConv", CONTRIB)
def fused_conv(
    node: Node, x: Value, w: Value, bias: Value | None = None, added: Value | None = None
) -> Result:
    if "activation" in node.attributes:
        _check_activation(node, len(node.get("activation_params", ())))
    result = conv(node, x, w, bias)
    if added:
        node.match_shapes(added.shape, result.shape, "what it adds must match the result")
    return result
