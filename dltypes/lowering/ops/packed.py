"""ONNX Runtime's ops on quantized weights, which stay as small in the result as in the source."""

from __future__ import annotations

import numpy as np

from dltypes.core.dtype import DTYPES
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.layers import product
from dltypes.lowering.ops.quantized import matmul_integer
from dltypes.lowering.ops.shaping import tiled
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.rules import contrib
from dltypes.lowering.tensor import FLOAT32, INT32, INT64, Tensor, constant, fused, where

_UINT8 = DTYPES["uint8"]
# The `accuracy_level` at which the activations are rounded to int8, block by block.
_INT8_ACCURACY = 4


def _divided(a: Tensor, b: Tensor) -> Tensor:
    return fused("divide_exactly", [a, b]) or a / b


@contrib("MatMulIntegerToFloat", inputs=7)
def scaled_matmul(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None
) -> Tensor:
    a_zero, b_zero, bias = [*rest, None, None, None][:3]
    is_plain = sizes.is_same(sizes.product(a_scale.shape), 1) and b_scale.rank < 2
    if bias and not is_plain:  # The kernel would scale the bias too.
        raise Unsupported("there is no lowering for a bias beside scales that vary along the rows")
    total = matmul_integer(node, a, b, a_zero, b_zero).cast(FLOAT32)
    result = total * (a_scale.widened() * b_scale.widened())
    return (result + bias.widened().reshape([-1]) if bias else result).cast(a_scale.dtype)


@contrib("DynamicQuantizeMatMul", inputs=5)
def dynamic_matmul(node: Node, a: Tensor, b: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    low = a.reduce("min", range(a.rank)).reshape([]).minimum(0)
    high = a.reduce("max", range(a.rank)).reshape([]).maximum(0)
    step = where(high.equals(low), 1, _divided(high - low, low.like(255)))
    zero = (-low / step).clip(0, 255).unary("round")
    codes = (_divided(a, step).unary("round") + zero).clip(0, 255)
    return scaled_matmul(node, codes.cast(INT32), b, step, scale, zero.cast(INT32), *rest)


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """The values in each byte of the last axis, from the lowest bits up, as float32."""
    if bits == 8:
        return x.cast(FLOAT32)
    places = constant(np.array([1 << shift for shift in range(0, 8, bits)], np.int32))
    values = x.cast(INT32).unsqueeze(-1) // places % (1 << bits)
    return values.cast(FLOAT32).reshape([*x.shape[:-1], x.shape[-1] * (8 // bits)])


def _rounded_by_blocks(a: Tensor, size: int) -> Tensor:
    """As int8 holds it, with a scale for each block of the last axis."""
    depth, count = a.shape[-1], sizes.ceil_divide(a.shape[-1], size)
    blocks = a.pad([(0, count * size - depth)]).reshape([*a.shape[:-1], count, size])
    largest = abs(blocks).reduce("max", [-1])
    codes = (blocks * (127 / where(largest.equals(0), 1, largest))).unary("round")
    return (codes * (largest / 127)).reshape([*a.shape[:-1], count * size]).slice(-1, 0, depth)


@contrib(
    "MatMulNBits", inputs=6, attributes="K N accuracy_level bits block_size weight_prepacked=0"
)
def block_matmul(node: Node, a: Tensor, b: Tensor, scales: Tensor, *rest: Tensor | None) -> Tensor:
    zeros, groups, bias = [*rest, None, None, None][:3]
    depth, width, bits, size = node["K"], node["N"], node.get("bits", 4), node["block_size"]
    if any(sizes.is_same(dim, 0) for dim in b.shape):
        raise Unsupported("there is no lowering for its empty weights")
    count, x = sizes.ceil_divide(depth, size), a.widened()
    codes, steps = _unpacked(b, bits), scales.widened().reshape([width, count])
    is_packed = zeros is None or zeros.dtype is _UINT8
    if zeros is None:
        zeros = steps.like(1 << (bits - 1)).broadcast([width, count])
    elif is_packed:
        zeros = _unpacked(zeros.reshape([width, -1]), bits).slice(1, 0, count)
    zeros = zeros.widened().reshape([width, count])
    if groups:  # Each row of the weights names its block.
        codes, groups = codes.reshape([width, -1]).slice(1, 0, depth), groups.slice(0, 0, depth)
        weights = (codes - zeros.take(groups, 1)) * steps.take(groups, 1)
    else:
        weights = (codes - zeros.unsqueeze(-1)) * steps.unsqueeze(-1)
        weights = weights.reshape([width, count * size]).slice(1, 0, depth)
        has_kernel = is_packed and (bits > 2 or size in (32, 64, 128))
        if node.get("accuracy_level") == _INT8_ACCURACY and has_kernel:
            x = _rounded_by_blocks(x, size)
    result = product(x, weights.transpose(1, 0))
    return (result + bias.widened() if bias else result).cast(a.dtype)


@contrib("GatherBlockQuantized", inputs=4, attributes="bits block_size gather_axis quantize_axis")
def block_gather(
    node: Node, table: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    """An index out of range gives zeros."""
    if table.is_float:
        raise Unsupported(f"there is no lowering for a table of {table.dtype}")
    axis, along = table.axis(node.get("gather_axis", 0)), table.axis(node.get("quantize_axis", 1))
    size, rows = node.get("block_size", 128), table.shape[axis]
    bits = node.get("bits", 4) if table.dtype is _UINT8 else 8
    indices = indices.cast(INT64)
    places = where(indices < 0, indices.minimum(0) + rows, indices)
    is_inside, places = (places >= 0) & (places < rows), places.clip(0, rows - 1)
    codes = _unpacked(table.take(places, axis), bits)

    def spread(setting: Tensor, width: int) -> Tensor:
        """The scale or the zero point of each element that is gathered."""
        if along == axis:
            return _unpacked(setting.take(places // size, axis), 8)
        moved = along if along < axis else along + indices.rank - 1
        taken = _unpacked(setting.take(places, axis), width)
        return tiled(taken, moved, size, each=True).slice(moved, 0, codes.shape[moved])

    middle = 1 << (bits - 1) if table.dtype is _UINT8 else 0
    result = (codes - (spread(zeros, bits) if zeros else middle)) * spread(scales, 8)
    is_inside = is_inside.reshape([*indices.shape, *[1] * (table.rank - axis - 1)])
    return where(is_inside, result, 0).cast(scales.dtype)
