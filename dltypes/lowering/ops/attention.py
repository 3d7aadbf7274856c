"""Attention and rotary embeddings: what their ops share, and the standard's own."""

from __future__ import annotations

import math
from functools import reduce

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.indexing import rows_at
from dltypes.lowering.ops.reductions import softmax_along
from dltypes.lowering.ops.shaping import tiled
from dltypes.lowering.primitives import Size
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import BOOL, Tensor, arange, concat, stack, where


def by_heads(x: Tensor, heads: Size) -> Tensor:
    """As batch, heads, length and head size."""
    if x.rank == 4:
        return x
    batch, length, width = x.shape
    return x.reshape([batch, length, heads, width // heads]).transpose(0, 2, 1, 3)


def without_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape([batch, length, heads * size])


def for_each_head(x: Tensor, heads: Size) -> Tensor:
    """Repeat keys or values for the query heads that share them."""
    if sizes.is_same(x.shape[1], heads):
        return x
    if sizes.is_fixed(x.shape[1], heads):
        return tiled(x, 1, heads // x.shape[1], each=True)
    return x.take(arange(heads) * x.shape[1] // heads, 1)


def scores_of(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """Scaled, and in float32 at least."""
    query, key = query.widened(), for_each_head(key.widened(), query.shape[1])
    scale = node.get("scale") or 1 / query.like(query.shape[3]).unary("sqrt")
    return query @ key.move(-1, -2) * scale


def capped(node: Node, scores: Tensor) -> Tensor:
    return (scores / cap).unary("tanh") * cap if (cap := node.get("softcap", 0)) > 0 else scores


def weights_of(scores: Tensor, is_visible: Tensor) -> Tensor:
    """A query that sees no key has weights of 0."""
    is_blind = is_visible.cast(scores.dtype).reduce("max", [-1]).equals(0)
    weights = softmax_along(where(is_visible | is_blind, scores, -math.inf), scores.rank - 1)
    return where(is_blind, 0, weights)


def attended(weights: Tensor, value: Tensor) -> Tensor:
    return (weights @ for_each_head(value.cast(weights.dtype), weights.shape[1])).cast(value.dtype)


def _visibility(node: Node, scores: Tensor, cached: Size, lengths: Tensor | None) -> list[Tensor]:
    """What the causal mask, the window and the rows' lengths each let a query see."""
    (length, keys), found = scores.shape[2:], []
    columns, rows = arange(keys), arange(length).unsqueeze(1)
    if lengths:
        found.append(columns < lengths.along(0, 4))
    rows = rows + (lengths.along(0, 4) - length if lengths else cached)
    if node.get("is_causal"):
        found.append(columns <= rows)
    if (left := node.get("left_window_size", -1)) >= 0:
        found.append(columns >= rows - left)
    if (right := node.get("right_window_size", -1)) >= 0:
        found.append(columns <= rows + right)
    return found


@rule("Attention")
def attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None
) -> tuple[Tensor | None, ...]:
    mask, past_key, past_value, lengths = (*rest, None, None, None, None)[:4]
    key, value = (by_heads(x, node.get("kv_num_heads")) for x in (k, v))
    if past_key and past_value:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    raw = scores_of(node, by_heads(q, node.get("q_num_heads")), key)
    scores = bounded = capped(node, raw)
    conditions = _visibility(node, raw, past_key.shape[2] if past_key else 0, lengths)
    if mask:
        bias = where(mask, 0, raw.like(-math.inf)) if mask.dtype is BOOL else mask.cast(raw.dtype)
        if node.opset >= 24 and not sizes.is_same(bias.shape[-1], key.shape[2]):
            bias = bias.pad([(0, key.shape[2] - bias.shape[-1])], -math.inf)
        scores = scores + bias
        conditions.append(~bias.equals(-math.inf))
    is_visible = reduce(Tensor.__and__, conditions) if conditions else None
    stated = ONNX_CODES.get(node.get("softmax_precision"), q.dtype)
    precision = stated if (stated.bits or 0) < (q.dtype.bits or 0) else scores.dtype
    rounded = scores.cast(precision)
    weights = weights_of(rounded, is_visible) if is_visible else softmax_along(rounded, 3)
    result, shown = attended(weights.cast(raw.dtype), value).cast(q.dtype), None
    if node.wants(3):
        masked = where(is_visible, scores, -math.inf) if is_visible else scores
        shown = (raw, bounded, masked, weights)[node.get("qk_matmul_output_mode", 0)].cast(q.dtype)
    return result if q.rank == 4 else without_heads(result), key, value, shown


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, is_interleaved: object) -> Tensor:
    """`x` is by heads. The tables have a row for each token, and an angle for each pair."""
    half, size = cos.shape[-1], x.shape[3]
    wide, cos, sin = x.widened(), cos.widened().unsqueeze(-3), sin.widened().unsqueeze(-3)
    if is_interleaved:
        pairs = wide.slice(3, 0, 2 * half).reshape([*x.shape[:3], half, 2])
        real, imaginary = pairs.at(4, 0), pairs.at(4, 1)
    else:
        real, imaginary = wide.split(3, [half, half])
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    parts = [stack(parts, 4).reshape([*x.shape[:3], 2 * half])] if is_interleaved else parts
    parts += [] if sizes.is_same(2 * half, size) else [wide.slice(3, 2 * half, size)]
    return concat(parts, 3).cast(x.dtype)


@rule("RotaryEmbedding")
def rotary(node: Node, x: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None = None) -> Tensor:
    cos, sin = (rows_at(table, places) if places else table for table in (cos, sin))
    heads = by_heads(x, node.get("num_heads"))
    result = rotated(heads, cos, sin, is_interleaved=node.get("interleaved"))
    return result if x.rank == 4 else without_heads(result)
