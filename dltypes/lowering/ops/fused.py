"""ONNX Runtime's fused activations, normalizations and products."""

from __future__ import annotations

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.elementwise import ACTIVATIONS, gelu_of
from dltypes.lowering.ops.indexing import rows_at
from dltypes.lowering.ops.layers import gemm, product
from dltypes.lowering.ops.windows import conv
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import contrib, rule
from dltypes.lowering.tensor import INT32, Tensor, arange, full, fused

_WINDOW = "auto_pad dilations group kernel_shape pads strides"


@contrib("Gelu", "BiasGelu", "FastGelu", inputs=2)
def biased_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu_of(node, x + bias if bias else x, "tanh" if node.op == "FastGelu" else "none")


@contrib("QuickGelu", inputs=1, attributes="alpha")
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return x * (x * node.get("alpha", 1.702)).unary("sigmoid")


def _inverse_root(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return 1 / ((x * x).reduce("mean", range(x.axis(axis), x.rank)) + epsilon).unary("sqrt")


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if result := fused("layer_norm", [x, scale, bias], x.rank - 1, epsilon):
        return result
    deviations = x.widened() - x.widened().reduce("mean", [-1])
    result = deviations * _inverse_root(deviations, -1, epsilon) * scale.widened()
    return (result + bias.widened() if bias else result).cast(x.dtype)


@rule("SimplifiedLayerNormalization")
def rms_norm(node: Node, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    inverse = _inverse_root(wide := x.widened(), node.get("axis", -1), node.get("epsilon", 1e-5))
    return (wide * inverse * scale.cast(wide.dtype)).cast(scale.dtype), inverse


@contrib("SkipLayerNormalization", inputs=5, attributes="epsilon", outputs=(0, 3))
@contrib("SkipSimplifiedLayerNormalization", inputs=4, attributes="epsilon", outputs=(0, 3))
def skip_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, *rest: Tensor | None
) -> tuple[Tensor | None, ...]:
    is_simplified, epsilon = "Simplified" in node.op, node.get("epsilon", 1e-12)
    shift, bias = [*([None] if is_simplified else []), *rest, None, None][:2]
    if (
        skip.rank == 3
        and sizes.is_fixed(skip.shape[0], x.shape[0])
        and skip.shape[0] not in (1, x.shape[0])
    ):
        raise Unsupported("there is no lowering for a skipped input with another batch")
    total = x.widened() + skip.widened()
    total = total + bias.widened() if bias else total
    if is_simplified:
        result = total * _inverse_root(total, -1, epsilon) * scale.widened()
    else:
        result = _layer_norm(total, scale.widened(), shift and shift.widened(), epsilon)
    return result.cast(x.dtype), None, None, total.cast(x.dtype)


@contrib("EmbedLayerNormalization", inputs=9, attributes="epsilon mask_index_type")
def embed(
    node: Node, ids: Tensor, segments: Tensor | None, words: Tensor, table: Tensor, *rest: Tensor
) -> tuple[Tensor, ...]:
    kinds, scale, bias, mask, positions = [*rest, None, None][:5]
    assert scale
    total = rows_at(words, ids) + rows_at(table, positions or arange(ids.shape[1]))
    total = total + rows_at(kinds, segments) if kinds and segments else total
    lengths = full(ids.shape[:1], 0, INT32)
    if mask:
        lengths = mask.equals(1).cast(INT32).reduce("sum", [1]).squeeze(1)
    return _layer_norm(total, scale, bias, node.get("epsilon", 1e-12)), lengths, total


@contrib("FusedMatMul", inputs=2, attributes="alpha transA transB transBatchA transBatchB")
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = x.move(0, -2) if node.get(f"transBatch{side}") else x
        return x.move(-1, -2) if node.get(f"trans{side}") and x.rank > 1 else x

    result = product(arranged(a, "A"), arranged(b, "B"))
    return result if node.get("alpha", 1) == 1 else result * node["alpha"]


def _activated(x: Tensor, name: str | None, parameters: list[float]) -> Tensor:
    if name is None:
        return x
    if name == "Clip":
        return x.clip(*parameters)
    if name not in ACTIVATIONS:
        raise Unsupported(f"there is no lowering for its activation `{name}`")
    compute, defaults = ACTIVATIONS[name]
    return compute(x, *parameters[: len(defaults)])


_PARAMETERS = ("activation_alpha", "activation_beta", "activation_gamma")


@contrib(
    "FusedGemm", inputs=3, attributes=f"activation alpha beta transA transB {' '.join(_PARAMETERS)}"
)
def fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    parameters = [node[name] for name in _PARAMETERS if name in node.attributes]
    return _activated(gemm(node, a, b, c), node["activation"], parameters)


@contrib("FusedConv", inputs=4, attributes=f"activation activation_params {_WINDOW}")
def fused_conv(
    node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, added: Tensor | None = None
) -> Tensor:
    result = conv(node, x, weights, bias)
    result = result + added if added else result
    return _activated(result, node.get("activation"), node.get("activation_params", []))
