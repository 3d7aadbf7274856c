"""ONNX Runtime's own attention and rotary embedding ops, as its CPU kernels take them."""

from __future__ import annotations

from dltypes.formats.onnx.schemas import CONTRIB
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.attention import attend, by_heads, with_cache
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.rules.layers import is_single
from dltypes.inference.values import Shape, Unknown, Value, same_shape, size_of
from dltypes.symbolic.constraint import all_of, any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Dim, Expr

_COVER = "its rotary tables must cover the sequence"
_CACHE = "the cache must fit the new keys"


@rule("RotaryEmbedding", CONTRIB)
def rotary(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Result:
    batch, length = node.ranked(x, 3, 4)[0], x.shape[-2]
    rows, half = node.match_shapes(node.ranked(cos, 2), sin.shape, "its two tables must match")
    heads, turned = node.get("num_heads"), node.get("rotary_embedding_dim")
    if turned and not heads:
        node.invalid("`rotary_embedding_dim` needs `num_heads`")
    node.presume(at_least(size_of(x.shape), 1), "its input cannot be empty")
    if x.rank == 3 and not heads:
        node.require(at_least(half, 1), "its tables cannot be empty")
        node.require(equal(x.shape[2] % (2 * half), 0), "the width must divide into heads")
    else:
        size = by_heads(node, x, heads)[3]
        node.require(at_most(turned or 0, size), "it cannot rotate more than a head")
        node.presume(equal((turned or size) % 2, 0), "it rotates pairs")
        fits = any_of(equal(2 * half, width) for width in (turned or size, size))
        node.require(fits, "its tables must fit the head size")
        if x.rank == 4 and heads:
            node.presume(equal(x.shape[1], heads), "its heads must be as many as `num_heads`")
    if not node.get("is_packed_batching"):  # Then a row holds several sequences.
        node.require(at_most(length, rows), _COVER)
    if positions.rank == 2:
        node.match_shapes(positions.shape, (batch, length), "each token needs a position")
        require_from_zero(node, positions, rows)
    else:
        node.require(is_single(positions), "it needs a position for each token, or the first alone")
        if isinstance(first := (positions.items or [None])[0], int | Expr):
            node.require(all_of([at_least(first, 0), at_most(first + length, rows)]), _COVER)
    return Value(x.dtype, x.shape)


def _check_mask(node: Node, scores: Shape, mask: Value) -> None:
    batch, _, length, keys = scores
    is_projected = node.op == "MultiHeadAttention"
    shapes: list[Shape] = [(batch,), (3 * batch + 2,), (batch, keys), (batch, length, keys)]
    if not is_projected:  # A mask of one column is ignored.
        shapes += [(2 * batch,), (batch, 1), (1, 1)]
    if mask.rank == 4 and not is_projected:
        node.unsupported("take a mask of rank 4 on the CPU", "give the mask rank 3")
    else:
        node.require(
            any_of(same_shape(mask.shape, s) for s in shapes), "the mask must fit the keys"
        )


def _check_bias(node: Node, scores: Shape, bias: Value) -> None:
    node.broadcast_to(node.ranked(bias, 4)[:2], scores[:2], "the bias")
    node.match_shapes(bias.shape[2:], scores[2:], "the bias must fit the scores")


@rule("Attention QAttention", CONTRIB)
def attention(node: Node, x: Value, w: Value, *rest: Value | None) -> list[Result]:
    given = (*rest, *[None] * 7)
    is_quantized = node.op == "QAttention"
    mask, past, bias = (given[3], given[6], None) if is_quantized else given[1:4]
    (batch, length, width), (rows, columns) = node.ranked(x, 3), node.ranked(w, 2)
    if (heads := node["num_heads"]) < 1:
        node.invalid("`num_heads` must be at least 1")
    node.match(width, rows, "the width must fit the weights")
    widths = node.get("qkv_hidden_sizes") or [columns // 3] * 3
    if len(widths) != 3 or widths[0] != widths[1]:
        node.invalid("`qkv_hidden_sizes` needs three widths, of which the first two are equal")
    node.match(columns, sum(widths), "the weights must hold queries, keys and values")
    for each in widths:
        fits = all_of([at_least(each, 1), equal(each % heads, 0)])
        node.require(fits, f"each width must divide into {heads} heads")
    for vector in filter(None, given[:1]):
        node.match(vector.shape[0], columns, "each column of the weights needs a bias")
    for setting in filter(None, (given[2], given[5]) if is_quantized else ()):
        fits = any_of([is_single(setting), same_shape(setting.shape, [columns])])
        node.require(fits, "it needs one scale and zero point, or one for each column")
    if node.get("do_rotary"):
        node.unsupported("rotate inside an Attention on the CPU", "use a RotaryEmbedding node")
    if node.get("past_present_share_buffer"):
        raise Unknown("its cache is a shared buffer")
    cached = None
    if past:
        node.match(node.ranked(past, 5)[0], 2, "the cache must hold keys and values")
        node.match(widths[1], widths[2], "cached keys and values must have one width")
        node.expect(node.output_count > 1, "with a past it needs the output `present`")
        node.expect(bias is None, "it takes a past or a bias, and not both")
        cached = Value(None, past.shape[1:])
    present = with_cache(node, (batch, heads, length, widths[2] // heads), cached)
    if mask:
        _check_mask(node, (batch, heads, length, present[2]), mask)
    if bias:
        _check_bias(node, (batch, heads, length, present[2]), bias)
    dtype = given[0].dtype if is_quantized and given[0] else x.dtype
    return [Value(dtype, (batch, length, widths[2])), Value(dtype, (2, *present))]


@rule("MultiHeadAttention", CONTRIB)
def multi_head_attention(node: Node, q: Value, *rest: Value | None) -> list[Result]:
    k, v, offsets, mask, bias, past_key, past_value, shared_length = (*rest, *[None] * 8)[:8]
    if shared_length:
        raise Unknown("its cache is a shared buffer")
    if 5 in (q.rank, k and k.rank):
        node.unsupported("take packed queries, keys or values on the CPU", "give them apart")
        raise Unknown("its inputs are packed")
    if k is None or v is None or bool(past_key) != bool(past_value):
        node.invalid("it takes keys and values together, in the past too")
    node.ranked(q, 3)
    node.expect(k.rank == v.rank, "keys and values must have one rank")
    query, key, value = (by_heads(node, x, node["num_heads"]) for x in (q, k, v))
    node.match(key[1], query[1], "queries and keys must have the same heads")
    if offsets:
        width = query[1] * (2 * query[3] + value[3])
        node.match(offsets.shape[0], width, "each column needs a bias")
    if past_key:
        node.expect(k.rank == 3, "keys that come by heads are the cache, so it takes no past")
    key, value = with_cache(node, key, past_key), with_cache(node, value, past_value)
    attend(node, query, key, value)
    scores = (*query[:3], key[2])
    if mask:
        _check_mask(node, scores, mask)
    if bias:
        _check_bias(node, scores, bias)
    result = (query[0], query[2], query[1] * value[3])
    return [Value(q.dtype, shape) for shape in (result, key, value, scores)]


@rule("GroupQueryAttention", CONTRIB)
def group_query_attention(node: Node, q: Value, *rest: Value | None) -> list[Result]:
    k, v, past_key, past_value, ends, total, cos, sin, places, bias, sink = (*rest, *[None] * 6)[
        :11
    ]
    assert ends
    assert total
    heads, shared = node["num_heads"], node["kv_num_heads"]
    if heads % shared:
        node.invalid("`num_heads` must be a multiple of `kv_num_heads`")
    if bool(k) != bool(v) or bool(past_key) != bool(past_value) or bool(cos) != bool(sin):
        node.invalid("it takes keys with values, in the past too, and cosines with sines")
    node.ranked(q, 3)
    batch, _, length, size = by_heads(node, q, heads if k else heads + 2 * shared)
    node.require(all_of([at_least(size, 8), equal(size % 8, 0)]), "a head is a multiple of 8 wide")
    for x in filter(None, (k, v)):
        if node.facts.same(node.ranked(x, 3)[1], 0):
            raise Unknown("it shares the keys of another layer")
        node.match_shapes(x.shape, (batch, length, shared * size), "each query needs a key")
    keys = node.size(node.scalar(total))
    node.require(at_least(keys, length), "the total length must count the new tokens")
    node.require(
        any_of([equal(batch, 1), equal(length, 1), at_least(length, keys)]),
        "only a batch of 1 can add several tokens to a cache",
    )
    kept, is_plain = keys, not any(rest[11:])
    if past_key and past_value:
        kept = _check_cache(node, (batch, shared, keys, size), length, past_key, past_value)
    elif node.get("sliding_window_cache"):
        node.invalid("`sliding_window_cache` needs a cache")
    else:
        node.require(at_least(length, keys), "with no cache, all its tokens must be new")
    if cos and sin:
        _check_tables(node, size, keys, cos, sin)
    elif node.get("do_rotary") == 1:
        node.invalid("`do_rotary` needs the tables of cosines and sines")
    if places:
        node.presume(equal(places.rank, 2), "its positions must have rank 2")
        node.match(places.shape[0], batch, "each row needs its positions")
        node.require(at_least(places.shape[1], length), "each token needs a position")
        node.presume(equal(places.shape[1], length), "each position needs a token")
        if cos and node.get("do_rotary"):
            require_from_zero(node, places, cos.shape[0])
    if bias:
        _check_bias(node, (batch, heads, length, keys), bias)
    if sink:
        node.match(sink.shape[0], heads, "each head needs a sink")
    cached = past_key.shape[2] if past_key else 0
    _check_ends(node, ends, (batch, length, cached, keys, kept), cos)
    if not is_plain:
        node.unchecked("it quantizes its cache, normalises its heads or pads its queries")
    caches = (
        Value((past or q).dtype, (batch, shared, kept, past.shape[3] if past else size))
        for past in (past_key, past_value)
    )
    scores = Value(q.dtype, (batch, heads, length, keys))
    return [Value(q.dtype, (batch, length, heads * size)), *caches, scores]


def _check_cache(node: Node, wanted: Shape, length: Dim, past_key: Value, past_value: Value) -> Dim:
    """Give the length of the new cache. The past may be a buffer that the keys are written into."""
    batch, shared, keys, size = wanted
    cached = node.ranked(past_key, 4)[2]
    width = (size + 1) // 2 if node.get("kv_cache_bit_width") == 4 else size
    for past in (past_key, past_value):
        node.match_shapes(past.shape, (batch, shared, cached, width), _CACHE)
    if not node.get("sliding_window_cache"):
        fits = any_of([equal(keys, cached + length), at_most(keys, cached)])
        node.require(fits, "the cache must hold just the past, or be a buffer for the total length")
        return node.facts.most(cached, keys)
    if (window := node.get("local_window_size", -1)) < 1:
        node.invalid("`sliding_window_cache` needs a `local_window_size`")
    node.require(at_most(window, cached), "the cache must hold a window")
    return cached


def _check_tables(node: Node, size: Dim, keys: Dim, cos: Value, sin: Value) -> None:
    rows, half = node.match_shapes(node.ranked(cos, 2), sin.shape, "its two tables must match")
    node.require(equal(size % 16, 0), "a rotated head is a multiple of 16 wide")
    fits = all_of([at_most(2 * half, size), equal(half % 8, 0)])
    node.require(fits, "its tables are a multiple of 8 wide, and at most half a head")
    node.require(at_most(keys, rows), _COVER)


def _check_ends(node: Node, ends: Value, sizes: Shape, cos: Value | None) -> None:
    """`ends` has the place of each row's last token."""
    batch, length, cached, keys, kept = sizes
    node.match(size_of(ends.shape), batch, "each row needs a length")
    node.expect(ends.rank, "each row needs a length")
    if (bounds := ends.bounds()) is None:
        if not ends.from_data:  # Which lengths a caller sends is its own business.
            node.unchecked(
                "its lengths are computed from sizes in a way that dltypes cannot follow"
            )
        return
    shortest, longest = (end + 1 for end in bounds)
    is_prompt = equal(length, keys)
    node.require(at_least(shortest, 1), "a row cannot be empty")
    node.require(any_of([is_prompt, at_least(shortest, length)]), "a row must count its new tokens")
    if cos and node.get("do_rotary"):
        node.require(at_most(longest, cos.shape[0]), _COVER)
    if not node.get("sliding_window_cache"):
        node.require(at_most(longest, kept), "a row cannot be longer than the total length")
        fits = any_of([is_prompt, at_most(longest - length, cached)])
        node.require(fits, "the cache must hold each row's past")
