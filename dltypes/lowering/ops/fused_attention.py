"""ONNX Runtime's own attention and rotary embedding ops, as its CPU kernels compute them."""

from __future__ import annotations

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.ops.attention import (
    attended,
    by_heads,
    capped,
    rotated,
    scores_of,
    weights_of,
    without_heads,
)
from dltypes.lowering.ops.indexing import rows_at
from dltypes.lowering.ops.packed import scaled_matmul
from dltypes.lowering.ops.reductions import softmax_along
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import contrib
from dltypes.lowering.tensor import INT64, Tensor, arange, concat, full, required, stack, where

_MASKED = "mask_filter_value num_heads scale unidirectional"


def _padded(inputs: tuple[Tensor | None, ...], count: int) -> tuple[Tensor | None, ...]:
    return (*inputs, *[None] * count)[:count]


@contrib(
    "RotaryEmbedding",
    inputs=4,
    attributes="interleaved is_packed_batching num_heads rotary_embedding_dim scale=1",
)
def rotary(node: Node, x: Tensor, places: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = node.get("rotary_embedding_dim")
    if turned and not sizes.is_same(cos.shape[1], turned // 2):
        raise Unsupported("its tables are wider than `rotary_embedding_dim` needs")
    heads = by_heads(x, node.get("num_heads") or x.shape[-1] // (2 * cos.shape[1]))
    if places.rank < 2:
        places = arange(heads.shape[2]) + places.reshape([])
    tables = rows_at(cos, places), rows_at(sin, places)
    result = rotated(heads, *tables, is_interleaved=node.get("interleaved") == 1)
    return result if x.rank == 4 else without_heads(result)


def _is_kept(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Which keys a mask keeps, in a shape that broadcasts to the scores."""
    if mask.rank == 4:
        raise Unsupported("there is no lowering for a mask of rank 4")
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    # It has where each row ends and then, if it is twice as long, where each starts.
    ends, starts = mask.cast(INT64).pad([(0, batch)]).split(0, [batch, batch])
    starts = where(ends.like(mask.shape[0]).equals(2 * batch), starts, 0)
    return (arange(keys) < ends.along(0, 4)) & (arange(keys) >= starts.along(0, 4))


def _masked_attention(
    node: Node,
    projected: list[Tensor],
    past: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and all the keys and values."""
    query, key, value = (by_heads(x, node["num_heads"]) for x in projected)
    if past:
        key, value = concat([past[0], key], 2), concat([past[1], value], 2)
    (batch, _, length, _), keys = query.shape, key.shape[2]
    scores = scores_of(node, query, key)
    scores = scores + bias.widened() if bias else scores
    if mask and not (mask.rank == 2 and sizes.is_same(mask.shape[1], 1)):
        penalty = scores.like(node.get("mask_filter_value", -10000.0))
        scores = scores + where(_is_kept(mask, batch, keys), 0, penalty)
    if node.get("unidirectional") != 1:
        return without_heads(attended(softmax_along(scores, 3), value)), key, value
    rows = arange(length).unsqueeze(1)
    # The kernel hides nothing from the last query, even if there are more keys than queries.
    is_visible = (arange(keys) <= rows + (past[0].shape[2] if past else 0)) | rows.equals(
        length - 1
    )
    return without_heads(attended(weights_of(scores, is_visible), value)), key, value


@contrib(
    "Attention",
    inputs=6,
    attributes=f"{_MASKED} qkv_hidden_sizes do_rotary=0 past_present_share_buffer=0 "
    "rotary_embedding_dim",
)
@contrib("QAttention", inputs=9, attributes=f"{_MASKED} do_rotary=0 past_present_share_buffer=0")
def attention(node: Node, x: Tensor, w: Tensor, *rest: Tensor | None) -> tuple[Tensor | None, ...]:
    offsets, *given = _padded(rest, 8)
    if node.op == "QAttention":
        x_scale, w_scale, mask, x_zero, w_zero, past = given[:6]
        assert x_scale
        assert w_scale
        joined, bias = scaled_matmul(node, x, w, x_scale, w_scale, x_zero, w_zero, offsets), None
    else:
        mask, past, bias = given[:3]
        joined = x @ w + offsets if offsets else x @ w
    projected = joined.split(2, node.get("qkv_hidden_sizes") or [w.shape[1] // 3] * 3)
    cached = [past.at(0, 0), past.at(0, 1)] if past else []
    result, key, value = _masked_attention(node, projected, cached, mask, bias)
    return result, stack([key, value]) if node.wants(1) else None


@contrib("MultiHeadAttention", inputs=8, attributes=_MASKED, outputs=(0, 1, 2))
def multi_head_attention(node: Node, q: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
    k, v, offsets, mask, bias, *past = _padded(rest, 7)
    if k is None or v is None:
        raise Unsupported("there is no lowering for packed queries, keys or values")
    if offsets:
        width = q.shape[2]
        q = q + offsets.slice(0, 0, width)
        if k.rank == 3:  # Those that come by heads are a cache, and have their bias already.
            k = k + offsets.slice(0, width, 2 * width)
            v = v + offsets.slice(0, 2 * width, offsets.shape[0])
    return _masked_attention(node, [q, k, v], [*filter(None, past)], mask, bias)


def _written(past: Tensor | None, new: Tensor, starts: Tensor, kept: Size) -> Tensor:
    """A cache of `kept` places. A row has its past up to its start, the new tokens, and zeros."""
    batch, heads, length, size = new.shape
    joined = concat([past, new], 2) if past else new
    count, places = joined.shape[2], arange(kept).unsqueeze(0)
    sources = where(places < starts, places, places - starts + (count - length))
    rows = sources.minimum(count - 1) + arange(batch).unsqueeze(1) * count
    taken = joined.transpose(0, 2, 1, 3).reshape([batch * count, heads, size]).take(rows)
    return where((sources < count).unsqueeze(2, 3), taken, 0).transpose(0, 2, 1, 3)


@contrib(
    "GroupQueryAttention",
    inputs=12,
    attributes="""do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale
    smooth_softmax softcap causal=1 k_quant_type=NONE qk_output=0 sliding_window_cache=0
    v_quant_type=NONE""",
    outputs=(0, 1, 2),
    shaping=(6,),
)
def group_query_attention(node: Node, q: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
    k, v, past_key, past_value, lasts, total, cos, sin, places, bias, sink = _padded(rest, 11)
    assert lasts
    assert total
    heads, shared = node["num_heads"], node["kv_num_heads"]
    if k and v:
        query, key, value = by_heads(q, heads), by_heads(k, shared), by_heads(v, shared)
    else:
        query, key, value = by_heads(q, heads + 2 * shared).split(1, [heads, shared, shared])
    (batch, _, length, _), (longest,) = query.shape, total.sizes()
    cached = past_key.shape[2] if past_key else 0
    kept = sizes.larger(cached, longest)
    # Rows are padded on the right, and only a first prompt has rows that end before its last token.
    ends = lasts.cast(INT64).reshape([batch, 1]) + 1
    starts = (ends - length).maximum(0)
    fault = "`seqlens_k` does not fit the cache"
    starts = required(starts, lambda: (ends > 0) & (ends <= kept) & (starts <= cached), fault)
    positions = starts + arange(length)
    if cos and sin and node.get("do_rotary") == 1:
        angles = positions if places is None else _given_positions(places, length, longest)
        tables, is_interleaved = (
            (rows_at(cos, angles), rows_at(sin, angles)),
            node.get("rotary_interleaved") == 1,
        )
        query, key = (rotated(x, *tables, is_interleaved=is_interleaved) for x in (query, key))
    key, value = _written(past_key, key, starts, kept), _written(past_value, value, starts, kept)
    scores = capped(node, scores_of(node, query, key))
    scores = scores + bias.widened().pad([(0, kept - bias.shape[3])]) if bias else scores
    columns, rows = arange(kept), positions.minimum(ends - 1).unsqueeze(1, 3)
    is_visible = columns <= rows
    if (window := node.get("local_window_size", -1)) >= 0:
        is_visible = is_visible & (columns > rows - window)
    if sink or node.get("smooth_softmax") == 1:  # One more score, whose weight goes to no value.
        extra = sink.widened().along(1, 4) if sink else scores.like(0)
        scores = concat([scores, extra.broadcast([batch, heads, length, 1])], 3)
        is_visible = concat([is_visible, full([batch, 1, length, 1], True, is_visible.dtype)], 3)
    weights = weights_of(scores, is_visible).slice(3, 0, kept)
    return without_heads(attended(weights, value)), key, value


def _given_positions(places: Tensor, length: Size, total: Size) -> Tensor:
    """A first prompt counts on from the first position that is given."""
    counted = places.slice(0, 0, 1).slice(1, 0, 1) + arange(length)
    return where(places.like(length).equals(total), counted, places)
