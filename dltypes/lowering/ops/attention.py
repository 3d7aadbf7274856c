"""Attention and rotary embeddings: what their ops share, and the standard's own."""

from __future__ import annotations

import math

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.indexing import rows_at
from dltypes.lowering.ops.reductions import softmax_along
from dltypes.lowering.ops.shaping import tiled
from dltypes.lowering.primitives import Size
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import Tensor, concat, stack, where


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
    return x if sizes.is_same(x.shape[1], heads) else tiled(x, 1, heads // x.shape[1], each=True)


def scores_of(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """Scaled, capped, and in float32 at least."""
    query, key = query.widened(), for_each_head(key.widened(), query.shape[1])
    scale = node.get("scale") or 1 / query.like(query.shape[3]).unary("sqrt")
    scores = query @ key.move(-1, -2) * scale
    return (scores / cap).unary("tanh") * cap if (cap := node.get("softcap", 0)) > 0 else scores


def weights_of(scores: Tensor, is_visible: Tensor) -> Tensor:
    """A query that sees no key has weights of 0."""
    is_blind = is_visible.cast(scores.dtype).reduce("max", [-1]).equals(0)
    weights = softmax_along(where(is_visible | is_blind, scores, -math.inf), scores.rank - 1)
    return where(is_blind, 0, weights)


def attended(weights: Tensor, value: Tensor) -> Tensor:
    return (weights @ for_each_head(value.cast(weights.dtype), weights.shape[1])).cast(value.dtype)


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
