from __future__ import annotations

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.elementwise import converted
from dltypes.lowering.ops.layers import product
from dltypes.lowering.ops.shaping import tiled
from dltypes.lowering.ops.windows import conv
from dltypes.lowering.primitives import Unsupported, target
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import FLOAT32, FLOAT64, INT32, INT64, Tensor, fused


def _aligned(node: Node, setting: Tensor, x: Tensor) -> Tensor:
    """Align a scale or a zero point that is per tensor, per axis or per block."""
    if block := node.get("block_size"):
        axis = x.axis(node.get("axis", 1))
        return tiled(setting, axis, block, each=True).slice(axis, 0, x.shape[axis])
    is_single = sizes.is_same(sizes.product(setting.shape), 1)
    return setting.reshape([]) if is_single else setting.along(node.get("axis", 1), x.rank)


def _rounded(scaled: Tensor, zero: Tensor | None, dtype: DType, saturate: bool = True) -> Tensor:
    scaled = scaled.widened() if dtype.eps else scaled.widened().unary("round")
    shifted = scaled + converted(zero, scaled.dtype) if zero else scaled
    return converted(shifted if dtype.eps else shifted.clip(dtype.min, dtype.max), dtype, saturate)


@rule("QuantizeLinear")
def quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = zero.dtype if zero else ONNX_CODES.get(node.get("output_dtype"), DTYPES["uint8"])
    precision = ONNX_CODES.get(node.get("precision"), scale.dtype)
    x, step = x.cast(precision), _aligned(node, scale, x).cast(precision)
    scaled = fused("divide_exactly", [x, step]) or x / step
    return _rounded(scaled, zero and _aligned(node, zero, x), dtype, node.get("saturate", 1))


@rule("DequantizeLinear")
def dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    steps = x.widened() - _aligned(node, zero.widened(), x) if zero else x.widened()
    result = steps * _aligned(node, scale.widened(), x)
    return result.cast(ONNX_CODES.get(node.get("output_dtype"), scale.dtype))


def _centred(x: Tensor, zero: Tensor | None, axis: int = -1) -> Tensor:
    if x.is_float:
        raise Unsupported(f"there is no lowering for it in {x.dtype}")
    return x.cast(INT32) - _along(zero, axis, x.rank).cast(INT32) if zero else x.cast(INT32)


def _along(setting: Tensor, axis: int, rank: int) -> Tensor:
    return setting.along(axis, rank) if setting.rank == 1 and rank > 1 else setting


@rule("MatMulInteger")
def matmul_integer(node: Node, a: Tensor, b: Tensor, *zeros: Tensor | None) -> Tensor:
    a_zero, b_zero = [*zeros, None, None][:2]
    a, b = _centred(a, a_zero, -2), _centred(b, b_zero)
    if target.get().multiplies_integers:
        return product(a, b)
    # Bytes need no pieces.
    return product(a.cast(FLOAT64), b.cast(FLOAT64)).cast(INT64).cast(INT32)


@rule("ConvInteger")
def conv_integer(node: Node, x: Tensor, weights: Tensor, *zeros: Tensor | None) -> Tensor:
    """Few frameworks convolve integers, and float64 holds these sums exactly."""
    x_zero, weights_zero = [*zeros, None, None][:2]
    operands = _centred(x, x_zero).cast(FLOAT64), _centred(weights, weights_zero, 0).cast(FLOAT64)
    return conv(node, *operands).unary("round").cast(INT32)


@rule("QLinearMatMul", "QLinearConv")
def quantized_product(node: Node, *given: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = given
    if node.op == "QLinearConv":
        total = conv_integer(node, a, b, a_zero, b_zero)
        total = total + bias[0].along(1, total.rank) if bias and bias[0] else total
        b_scale = _along(b_scale, 1, total.rank)
    else:
        total = matmul_integer(node, a, b, a_zero, b_zero)
        a_scale, scale, zero = (_along(x, -2, total.rank) for x in (a_scale, scale, zero))
    factor = a_scale.widened() * b_scale.widened() / scale.widened()
    return _rounded(total.cast(FLOAT32) * factor, zero, zero.dtype)
