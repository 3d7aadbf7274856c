"""Attention and rotary embeddings: the standard ops, and ONNX Runtime's fused ones."""

from __future__ import annotations

from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_in_range
from dltypes.inference.values import Shape, Unknown, Value
from dltypes.symbolic.constraint import all_of, any_of, at_most, equal
from dltypes.symbolic.dim import Dim, Expr

_FUSED = "com.microsoft"


def _by_heads(node: Node, x: Value, heads: int | None) -> Shape:
    """As batch, heads, length and head size."""
    if len(node.ranked(x, 3, 4)) == 4:
        return x.shape
    batch, length, width = x.shape
    node.expect(heads, "it needs the number of heads")
    node.require(equal(width % (heads or 1), 0), f"the width must divide into {heads} heads")
    return batch, heads or 1, length, width // (heads or 1)


def _present(node: Node, new: Shape, past: Value | None) -> Shape:
    if past is None:
        return new
    batch, heads, length, size = node.ranked(past, 4)
    node.match_shapes((batch, heads, size), (*new[:2], new[3]), "the cache must fit the new keys")
    return (*new[:2], length + new[2], new[3])


def _attend(node: Node, query: Shape, key: Shape, value: Shape) -> None:
    node.match_shapes(key[:3], value[:3], "each key needs a value")
    node.match(query[0], key[0], "queries and keys must have one batch")
    node.match(query[3], key[3], "queries and keys must have one head size")
    node.require(equal(query[1] % key[1], 0), "the query heads must divide among the key heads")


@rule("Attention")
def attention(node: Node, q: Value, k: Value, v: Value, *rest: Value | None) -> list[Result]:
    mask, past_key, past_value, lengths = (*rest, None, None, None, None)[:4]
    query = _by_heads(node, q, node.get("q_num_heads"))
    key = _present(node, _by_heads(node, k, node.get("kv_num_heads")), past_key)
    value = _present(node, _by_heads(node, v, node.get("kv_num_heads")), past_value)
    _attend(node, query, key, value)
    batch, heads, length, _ = query
    if mask:
        node.broadcast_to(mask.shape[:-1], query[:3], "the mask")
        if mask.shape[-2:-1] == (1,) and not node.facts.same(length, 1):
            message = "ONNX Runtime does not broadcast the mask of an Attention over the queries"
            hint = "expand the mask to a row for each query, or export at opset 22 or below"
            node.walk.problems.add("mask", node, "runtime-unsupported", message, hint)
        # From opset 24, a shorter mask is padded.
        fits = at_most if node.opset >= 24 else equal
        node.require(fits(mask.shape[-1], key[2]), "the mask must fit the keys")
    if lengths:
        node.match_shapes(lengths.shape, [batch], "each row needs a length")
    result = (batch, length, heads * value[3]) if q.rank == 3 else (*query[:3], value[3])
    return [result, key, value, (*query[:3], key[2])]


@rule("RotaryEmbedding")
def rotary(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Result:
    batch, _, length, size = _by_heads(node, x, node.get("num_heads"))
    node.match_shapes(cos.shape, sin.shape, "its two tables must match")
    half = (node.get("rotary_embedding_dim") or size) // 2
    node.match(cos.shape[-1], half, "its tables must fit the head size")
    rows = positions.shape if positions else cos.shape[:-1]
    node.match_shapes(rows, (batch, length), "each token needs a position")
    if positions:
        require_in_range(node, positions, cos.shape[0])
    return x.shape


@rule("RotaryEmbedding", _FUSED)
def fused_rotary(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Result:
    batch, length = x.shape[0], node.ranked(x, 3, 4)[-2]
    if not node.get("is_packed_batching"):  # Then a row holds several sequences.
        node.require(at_most(length, cos.shape[0]), "its tables must cover the sequence")
    if positions.rank == 2:
        node.match_shapes(positions.shape, (batch, length), "each token needs a position")
        require_in_range(node, positions, cos.shape[0])
    elif isinstance(first := node.scalar(positions), int | Expr):
        node.require(at_most(first + length, cos.shape[0]), "its tables must cover the sequence")
    return Value(x.dtype, x.shape)


def _check_masks(node: Node, scores: Shape, mask: Value | None, bias: Value | None) -> None:
    batch, _, length, keys = scores
    if mask and mask.rank == 1:
        counts = (batch, 3 * batch + 2, *([] if node.op == "MultiHeadAttention" else [2 * batch]))
        node.require(
            any_of(equal(mask.shape[0], count) for count in counts), "each row needs a length"
        )
    elif mask and mask.rank == 2:
        rows, columns = mask.shape
        fits = all_of([equal(rows, batch), equal(columns, keys)])
        if node.op != "MultiHeadAttention":  # A mask of one column is ignored.
            fits = any_of(
                [fits, *(all_of([equal(rows, n), equal(columns, 1)]) for n in (batch, 1))]
            )
        node.require(fits, "the mask must fit the keys")
    elif mask and mask.rank == 3:
        node.match_shapes(mask.shape, (batch, length, keys), "the mask must fit the scores")
    elif mask:
        node.unchecked("its mask has rank 4")
    if bias:
        node.broadcast_to(node.ranked(bias, 4)[:2], scores[:2], "the bias")
        node.match_shapes(bias.shape[2:], scores[2:], "the bias must fit the scores")


@rule("Attention QAttention", _FUSED)
def fused_attention(node: Node, x: Value, w: Value, *rest: Value | None) -> list[Result]:
    given = (*rest, *[None] * 7)
    is_quantized = node.op == "QAttention"
    mask, past, bias = (given[3], given[6], None) if is_quantized else given[1:4]
    (batch, length, width), heads = node.ranked(x, 3), node["num_heads"]
    node.match(width, node.ranked(w, 2)[0], "the width must fit the weights")
    hidden = (node.get("qkv_hidden_sizes") or [w.shape[1] // 3])[-1]
    if node.get("past_present_share_buffer"):
        raise Unknown("its cache is a shared buffer")
    cached = Value(None, node.ranked(past, 5)[1:]) if past else None
    present = _present(node, (batch, heads, length, hidden // heads), cached)
    _check_masks(node, (batch, heads, length, present[2]), mask, bias)
    dtype = given[0].dtype if is_quantized and given[0] else x.dtype
    return [Value(dtype, (batch, length, hidden)), Value(dtype, (2, *present))]


@rule("MultiHeadAttention", _FUSED)
def multi_head_attention(node: Node, q: Value, *rest: Value | None) -> list[Result]:
    k, v, _, mask, bias, past_key, past_value, shared_length = (*rest, *[None] * 8)[:8]
    if k is None or v is None or shared_length:
        raise Unknown("its inputs are packed, or its cache is a shared buffer")
    query, key, value = (_by_heads(node, x, node["num_heads"]) for x in (q, k, v))
    node.match(key[1], query[1], "queries and keys must have the same heads")
    key, value = _present(node, key, past_key), _present(node, value, past_value)
    _attend(node, query, key, value)
    scores = (*query[:3], key[2])
    _check_masks(node, scores, mask, bias)
    result = (query[0], query[2], query[1] * value[3])
    return [Value(q.dtype, shape) for shape in (result, key, value, scores)]


@rule("GroupQueryAttention", _FUSED)
def group_query_attention(node: Node, q: Value, *rest: Value | None) -> list[Result]:
    k, _, past_key, past_value, _, total, cos = (*rest, *[None] * 7)[:7]
    heads, shared = node["num_heads"], node["kv_num_heads"]
    batch, _, length, size = _by_heads(node, q, heads if k else heads + 2 * shared)
    keys: Dim = node.size(node.scalar(total)) if total else length
    if cos:
        node.require(at_most(keys, cos.shape[0]), "its rotary tables must cover the sequence")
    # Where the cache is a buffer of fixed size, the new keys are written into it.
    kept = node.facts.most(node.ranked(past_key, 4)[2], keys) if past_key else keys
    if past_key and node.get("sliding_window_cache"):  # It drops the oldest keys to make room.
        kept = past_key.shape[2]
        node.require(
            at_most(node.get("local_window_size", -1), kept), "the cache must hold a window"
        )
    caches = [Value(q.dtype, (batch, shared, kept, size))] * 2
    for index, past in enumerate(filter(None, (past_key, past_value))):
        node.match_shapes(past.shape[:2], (batch, shared), "the cache must fit the new keys")
        caches[index] = Value(past.dtype, (batch, shared, kept, past.shape[3]))
    node.depends_on_values()
    return [Value(q.dtype, (batch, length, heads * size)), *caches]
