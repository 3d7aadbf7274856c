"""The standard's attention, rotary embedding and recurrent token mixers."""

from __future__ import annotations

from dltypes.inference import fallback
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.values import Shape, Value, same_shape, size_of
from dltypes.symbolic.constraint import all_of, any_of, at_least, at_most, equal

# From this opset ONNX Runtime has no kernel for Attention, and runs ONNX's definition of it.
_BY_DEFINITION = 25


def by_heads(node: Node, x: Value, heads: int | None) -> Shape:
    """As batch, heads, length and head size."""
    if len(node.ranked(x, 3, 4)) == 4:
        return x.shape
    batch, length, width = x.shape
    node.expect((heads or 0) > 0, "it needs the number of heads")
    node.require(equal(width % (heads or 1), 0), f"the width must divide into {heads} heads")
    return batch, heads or 1, length, width // (heads or 1)


def with_cache(node: Node, new: Shape, past: Value | None) -> Shape:
    if past is None:
        return new
    batch, heads, length, size = node.ranked(past, 4)
    node.match_shapes((batch, heads, size), (*new[:2], new[3]), "the cache must fit the new keys")
    return (*new[:2], length + new[2], new[3])


def attend(node: Node, query: Shape, key: Shape, value: Shape) -> None:
    node.match_shapes(key[:3], value[:3], "each key needs a value")
    node.match(query[0], key[0], "queries and keys must have one batch")
    node.match(query[3], key[3], "queries and keys must have one head size")
    node.require(equal(query[1] % key[1], 0), "the query heads must divide among the key heads")


@rule("Attention")
def attention(node: Node, q: Value, k: Value, v: Value, *rest: Value | None) -> list[Result]:
    mask, past_key, past_value, lengths = (*rest, None, None, None, None)[:4]
    node.expect(q.rank == k.rank == v.rank, "queries, keys and values must have one rank")
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        node.invalid("it takes past keys and past values together, and then no lengths")
    query = by_heads(node, q, node.get("q_num_heads"))
    key = with_cache(node, by_heads(node, k, node.get("kv_num_heads")), past_key)
    value = with_cache(node, by_heads(node, v, node.get("kv_num_heads")), past_value)
    for dim in (*query, *key[1:], value[3]):
        node.require(at_least(dim, 1), "its inputs cannot be empty")
    # The definition broadcasts or crops much that the kernel refuses.
    require = node.presume if node.opset >= _BY_DEFINITION else node.require
    require(same_shape((query[0], *key[:3]), (key[0], *value[:3])), "each key needs a value")
    attend(node, query, key, value)
    batch, heads, length, _ = query
    for name, count in (("q_num_heads", heads), ("kv_num_heads", key[1])):
        if node.get(name, 0) > 0:
            node.match(count, node[name], f"its heads must be as many as `{name}`")
    if mask:
        node.expect(mask.rank, "the mask cannot be a scalar")
        require(at_most(mask.rank, 4), "the mask has at most four axes")
        node.broadcast_to(mask.shape[:-1], query[:3], "the mask")
        what = "broadcast the mask of an Attention over the queries"
        hint = "expand the mask to a row for each query, or export at opset 22 or below"
        is_shared = mask.rank == 1 or (mask.shape[-2] == 1 and not node.facts.same(length, 1))
        if node.opset < _BY_DEFINITION and is_shared:
            node.unsupported(what, hint)
        elif node.opset < _BY_DEFINITION:
            node.runtime_requires(equal(mask.shape[-2], length), what, hint)
        # From opset 24, a shorter mask is padded.
        fits = at_most if node.opset >= 24 else equal
        require(fits(mask.shape[-1], key[2]), "the mask must fit the keys")
    if lengths:
        require(same_shape(lengths.shape, [batch]), "each row needs a length")
        if bounds := lengths.bounds():
            fits_keys = all_of([at_least(bounds[0], 0), at_most(bounds[1], key[2])])
            require(fits_keys, "a length must lie between 0 and the number of keys")
    if node.output_count > 3 and node.get("qk_matmul_output_mode", 0) not in range(4):
        node.invalid("`qk_matmul_output_mode` must be from 0 to 3")
    result = (batch, length, heads * value[3]) if q.rank == 3 else (*query[:3], value[3])
    return [result, key, value, (*query[:3], key[2])]


@rule("RotaryEmbedding")
def rotary(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Result:
    batch, _, length, size = by_heads(node, x, node.get("num_heads"))
    node.match_shapes(cos.shape, sin.shape, "its two tables must match")
    node.ranked(cos, 2 if positions else 3)
    turned = node.get("rotary_embedding_dim") or size
    node.require(at_most(turned, size), "it cannot rotate more than a head")
    node.presume(equal(turned % 2, 0), "it rotates pairs")
    node.match(cos.shape[-1], turned // 2, "its tables must fit the head size")
    rows = positions.shape if positions else cos.shape[:-1]
    node.match_shapes(rows, (batch, length), "each token needs a position")
    if positions:
        require_from_zero(node, positions, cos.shape[0])
    return x.shape


@rule("LinearAttention")
def linear_attention(node: Node, q: Value, k: Value, v: Value, *rest: Value | None) -> list[Result]:
    if node.opset >= 29:  # Only its definition says what the newer attributes mean.
        return [*fallback.infer(node)]
    state, decay, beta = (*rest, None, None, None)[:3]
    heads, shared, update = node["q_num_heads"], node["kv_num_heads"], node.get("update_rule")
    for x in (q, k, v):
        node.ranked(x, 3)
    node.presume(at_least(size_of(q.shape), 1), "its inputs cannot be empty")
    query, key, value = (
        by_heads(node, q, heads),
        by_heads(node, k, shared),
        by_heads(node, v, shared),
    )
    attend(node, query, key, value)
    batch, _, length, size = query
    node.match(length, key[2], "each query needs a key")
    node.presume(at_least(value[3], 1), "its inputs cannot be empty")
    kept = (batch, shared, size, value[3])
    if state:
        node.match_shapes(state.shape, kept, "the state must fit the keys and values")
    for given, word, widths in ((decay, "gated", (shared * size,)), (beta, "delta", (1,))):
        if (word in (update or "gated_delta")) != bool(given):
            node.invalid("its decay and beta must be those that its `update_rule` uses")
        if given:
            fits = (same_shape(given.shape, (batch, length, n)) for n in (shared, *widths))
            node.require(any_of(fits), "each token and head needs a decay and a beta")
    return [Value(q.dtype, (batch, length, heads * value[3])), Value((state or q).dtype, kept)]


@rule("CausalConvWithState")
def causal_conv(node: Node, x: Value, w: Value, *rest: Value | None) -> list[Result]:
    bias, past = (*rest, None, None)[:2]
    (batch, channels, _), taps = node.ranked(x, 3), node.ranked(w, 3)[2]
    node.require(at_least(channels * taps, 1), "its filters cannot be empty")
    node.match(w.shape[1], 1, "a filter has one channel")
    node.require(equal(w.shape[0] % channels, 0), "each channel needs one filter")
    node.presume(equal(w.shape[0], channels), "each channel needs one filter")
    if not (isinstance(channels, int) or isinstance(w.shape[0], int)):
        node.unsupported("take a CausalConvWithState with dynamic channels", "fix their number")
    if bias:
        node.match_shapes(bias.shape, [channels], "each filter needs a bias")
    state = (batch, channels, (taps - 1) * node.get("dilation", 1))
    if past:
        node.match_shapes(past.shape[:-1], state[:2], "each channel needs a state")
        node.presume(equal(past.shape[2], state[2]), "the state must fit the filters")
    return [x.shape, state]
