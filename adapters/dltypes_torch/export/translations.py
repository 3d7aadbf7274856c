"""The torch ops that are written here in ONNX's own, since no other torch op stands for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import nn

from dltypes.errors import RunError

aten = torch.ops.aten
op: Any = opset18


def _like(x: Any, number: float) -> Any:
    return op.Constant(value=ir.tensor(np.array(number, x.dtype.numpy())))


def reshape(x: Any, shape: Any) -> Any:
    """A size of 0 means 0, and not the size that the axis had."""
    return op.Reshape(x, _vector(shape), allowzero=True)


def _vector(sizes: Any) -> Any:
    if not any(isinstance(size, ir.Value) for size in sizes):
        return op.Constant(value=ir.tensor(np.array(sizes, np.int64)))
    parts = (
        op.Reshape(size, [1]) if isinstance(size, ir.Value) else _vector([size]) for size in sizes
    )
    return op.Concat(*parts, axis=0)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may attend to no key gives 0. The mask tells which, so the scores, which are
    far larger, need no second pass."""
    rank = len(key.shape)
    if enable_gqa:
        key, value = (_with_heads_of(query, x) for x in (key, value))
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(op.CastLike(op.Shape(query, start=-1), query)))
    scale = _like(query, scale) if isinstance(scale, int | float) else op.CastLike(scale, query)
    columns = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.MatMul(op.Mul(query, scale), columns)
    # In 16 bits, a score can make up for the lowest finite number.
    lowest = _like(query, -np.inf if query.dtype.bitwidth < 32 else query.dtype.min)
    zero, has_keys = _like(query, 0), None
    if is_causal:
        ones = op.Expand(1, op.Shape(scores, start=-2))
        scores = op.Where(op.Equal(op.Trilu(ones, upper=0), 1), scores, lowest)
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        has_keys = _any(attn_mask)
        scores = op.Add(scores, op.Where(op.Or(attn_mask, op.Not(has_keys)), zero, lowest))
    elif attn_mask is not None:
        bias = op.CastLike(attn_mask, query)
        has_keys = _any(op.Not(op.Equal(bias, _like(query, -np.inf))))
        scores = op.Add(scores, op.Where(has_keys, bias, zero))
    weights = op.Softmax(scores, axis=-1)
    if dropout_p:
        kept = op.GreaterOrEqual(
            op.RandomUniformLike(op.Cast(weights, to=ir.DataType.FLOAT)), dropout_p
        )
        weights = op.Where(kept, op.Div(weights, _like(query, 1 - dropout_p)), zero)
    result = op.MatMul(weights, value)
    return result if has_keys is None else op.Mul(result, op.CastLike(has_keys, query))


def _with_heads_of(query: Any, x: Any) -> Any:
    """Each head of grouped keys or values, repeated for the queries that share it."""
    if query.shape[-3] == x.shape[-3]:
        return x
    heads, rest = op.Shape(query, start=-3, end=-2), op.Shape(x, start=-2)
    repeats = op.Div(heads, op.Shape(x, start=-3, end=-2))
    repeated = op.Expand(op.Unsqueeze(x, [-3]), op.Concat(repeats, _vector([1, 1]), axis=0))
    return op.Reshape(repeated, op.Concat(op.Shape(x, end=-3), heads, rest, axis=0), allowzero=True)


def _any(mask: Any) -> Any:
    found = op.ReduceMax(op.Cast(mask, to=ir.DataType.INT32), [-1])
    return op.Cast(found, to=ir.DataType.BOOL)


def attention_on_a_cpu(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    """As a decomposed program has it. The second result serves only gradients."""
    _, unused = nn.aten__scaled_dot_product_flash_attention_for_cpu(query, key, value)
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale, True), unused


def interpolation(**attributes: Any) -> Callable[..., Any]:
    def translation(x: Any, sizes: Any, align_corners: bool, *factors: Any, **named: Any) -> Any:
        """Where torch has factors, it samples by them, and not by the ratio of the sizes."""
        given = [by for by in (*factors, *named.values()) if by is not None]
        shape = op.Concat(op.Shape(x, end=2), _vector(sizes), axis=0)
        mode = "align_corners" if align_corners else "half_pixel"
        options = attributes | {"coordinate_transformation_mode": mode}
        if align_corners or len(given) < len(sizes):
            return op.Resize(x, None, None, shape, **options)
        # Rounded up, so that the result is never one short.
        near = np.array([1, 1, *given], np.float32)
        scales = np.where(near == [1, 1, *given], near, np.nextafter(near, np.inf))
        resized = op.Resize(x, None, op.Constant(value=ir.tensor(scales)), None, **options)
        return op.Slice(resized, [0] * len(scales), shape)

    return translation


def grouped_matmul(
    rows: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each run of rows times its own matrix, as the experts of a mixture compute them."""
    if (
        offs is None
        or bias is not None
        or out_dtype
        or (len(rows.shape), len(weights.shape)) != (2, 3)
    ):
        raise RunError(
            "`aten._grouped_mm` has a translation to ONNX only for runs of rows, with no bias",
            "write it with `torch.bmm`",
        )
    ends, start, products = op.Cast(offs, to=ir.DataType.INT64), _vector([0]), []
    for group in range(weights.shape[0]):
        end = op.Slice(ends, [group], [group + 1])
        products.append(op.MatMul(op.Slice(rows, start, end, [0]), op.Gather(weights, group)))
        start = end
    # Rows after the last run give 0. This also shows shape inference how many rows there are.
    count = op.Shape(rows, end=1)
    zeros = op.Expand(_like(rows, 0), op.Concat(count, _vector([weights.shape[2]]), axis=0))
    return op.Slice(op.Concat(*products, zeros, axis=0), [0], count, [0])


_ANTIALIASED = {"antialias": 1, "exclude_outside": 1}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.reshape.default: reshape,
    aten._grouped_mm.default: grouped_matmul,
    aten.view_copy.default: reshape,
    aten.scaled_dot_product_attention.default: attention,
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention_on_a_cpu,
    aten.upsample_linear1d.default: interpolation(mode="linear"),
    aten.upsample_bilinear2d.default: interpolation(mode="linear"),
    aten.upsample_trilinear3d.default: interpolation(mode="linear"),
    aten.upsample_bicubic2d.default: interpolation(mode="cubic"),
    aten._upsample_bilinear2d_aa.default: interpolation(mode="linear", **_ANTIALIASED),
    aten._upsample_bicubic2d_aa.default: interpolation(
        mode="cubic", cubic_coeff_a=-0.5, **_ANTIALIASED
    ),
}
