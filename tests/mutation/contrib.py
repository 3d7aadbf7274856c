"""Valid nodes of ONNX Runtime's own ops, in the forms that its optimizers and quantizers write."""

import itertools

import ml_dtypes
import numpy as np

from tests.mutation.specimens import Weight, single

_random = np.random.default_rng(0)


def data(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def weight(*shape):
    return Weight(data(*shape) / 2)


def scales(*shape):
    return Weight(_random.uniform(0.01, 0.1, shape), np.float32)


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.asarray(_random.integers(low, high, shape)).astype(dtype)


def packed(*shape, **limits):
    return Weight(codes(*shape, **limits))


def signed(*shape):
    """Of 7 bits, since a CPU without VNNI saturates the sums of larger products."""
    return packed(*shape, dtype=np.int8, low=-64, high=64)


def int32(values):
    return Weight(values, np.int32)


def padding_mask(*shape):
    mask = np.ones(shape, np.int32)
    mask[-1, ..., -1] = 0
    return mask


def activations():
    for op in ("Gelu", "QuickGelu", "FastGelu"):
        yield single(op, data(2, 3, 4))
    yield single("QuickGelu", data(2, 3), alpha=1.0)
    yield single("FastGelu", data(2, 3, 4), weight(4))
    yield single("BiasGelu", data(2, 3, 4), weight(4))


def normalizations():
    x, all_four = data(2, 3, 4), [True, False, False, True]
    for skip in (data(2, 3, 4), data(1, 3, 4), data(3, 4)):
        yield single("SkipLayerNormalization", x, skip, weight(4), weight(4), epsilon=1e-5)
        yield single("SkipSimplifiedLayerNormalization", x, skip, weight(4), outputs=all_four)
    yield single("SkipLayerNormalization", x, x + 1, *(weight(4) for _ in "abc"), outputs=all_four)
    yield single("SkipLayerNormalization", data(3, 4), data(3, 4), weight(4))
    yield single("SkipSimplifiedLayerNormalization", x, x * 2, weight(4), weight(4), epsilon=0.1)
    yield single("SimplifiedLayerNormalization", x, weight(4), domain="", version=17, epsilon=1e-6)
    yield single("SimplifiedLayerNormalization", x, weight(3, 4), domain="", outputs=2, axis=1)
    ids, kinds = codes(2, 3, dtype=np.int32, high=7), codes(2, 3, dtype=np.int32, high=2)
    words, places, norm = weight(7, 4), weight(5, 4), (weight(4), weight(4))
    op, mask = "EmbedLayerNormalization", padding_mask(2, 3)
    yield single(op, ids, kinds, words, places, weight(2, 4), *norm, mask, outputs=2)
    yield single(op, ids, None, words, places, None, *norm, outputs=2, epsilon=1e-3)
    for positions in (int32([[2, 0, 4]]), codes(2, 3, dtype=np.int32, high=5)):
        yield single(op, ids, None, words, places, None, *norm, None, positions, outputs=3)


def products():
    yield single("FusedMatMul", data(2, 3, 4), data(2, 5, 4), transB=1, alpha=0.5)
    yield single("FusedMatMul", data(4, 3), weight(4, 5), transA=1)
    yield single("FusedMatMul", data(4), data(2, 4, 5))
    yield single("FusedMatMul", data(3, 2, 4), data(4, 2, 5), transBatchA=1, transBatchB=1)
    yield single("FusedMatMul", data(4, 2, 6, 3), data(2, 6, 4, 5), transBatchA=1, transA=1)
    yield single("FusedGemm", data(3, 4), weight(5, 4), weight(5), transB=1, activation="Relu")
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    yield single("FusedGemm", data(3, 4), weight(4, 5), weight(5), alpha=0.5, **leaky)
    hard = {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4}
    yield single("FusedGemm", data(3, 4), weight(4, 5), **hard)
    x, w = data(2, 3, 6, 7), weight(4, 3, 3, 3)
    for name in ("Relu", "Tanh", "Sigmoid"):
        yield single("FusedConv", x, w, weight(4), activation=name, pads=[1, 1, 1, 1])
    for name, given in (("Clip", [0.0, 1.5]), ("LeakyRelu", [0.1]), ("HardSigmoid", [0.2, 0.6])):
        yield single("FusedConv", x, w, activation=name, activation_params=given, strides=[2, 1])
    yield single("FusedConv", x, w, weight(4), data(2, 4, 4, 5), activation="Relu")


def integer_products():
    x, zero = data(2, 3, 4), Weight(120, np.uint8)
    yield single("DynamicQuantizeMatMul", x, signed(4, 5), scales())
    yield single("DynamicQuantizeMatMul", x, packed(4, 5), scales(5), packed(5), weight(5))
    op, a = "MatMulIntegerToFloat", codes(2, 3, 4)
    yield single(op, a, signed(4, 5), scales(), scales(), zero)
    yield single(op, a, packed(4, 5), scales(1), scales(5), zero, packed(5), weight(5))


def block_products():
    for bits, depth, zeros in itertools.product((2, 4, 8), (32, 40), ("none", "packed")):
        blocks = -(-depth // 16)
        given = [packed(5, blocks, 2 * bits), scales(5, blocks)]
        given += [packed(5, -(-blocks * bits // 8))] if zeros == "packed" else []
        yield single(
            "MatMulNBits", data(2, 3, depth), *given, K=depth, N=5, bits=bits, block_size=16
        )
    x, w, sizes = data(3, 80), packed(4, 3, 16), {"K": 80, "N": 4, "bits": 4, "block_size": 32}
    yield single("MatMulNBits", x, w, scales(12), packed(8), None, weight(4), **sizes)
    yield single("MatMulNBits", x, w, scales(4, 3), weight(4, 3), **sizes)
    yield single("MatMulNBits", x, w, scales(4, 3), None, int32(np.arange(80) % 3), **sizes)
    yield single("MatMulNBits", data(80), w, scales(4, 3), **sizes, accuracy_level=1)
    yield single("MatMulNBits", x, w, scales(4, 3), packed(4, 2), **sizes, accuracy_level=4)
    for bits in (2, 8):
        given = packed(4, 3, 4 * bits), scales(4, 3)
        yield single("MatMulNBits", x, *given, **sizes | {"bits": bits}, accuracy_level=4)


def block_gathers():
    op, ids = "GatherBlockQuantized", codes(2, 3, dtype=np.int64, low=-6, high=6)
    for bits in (2, 4, 8):
        table, sizes = packed(6, 5 * bits), {"bits": bits, "block_size": 16}
        yield single(op, table, ids, scales(6, 3), **sizes)
        yield single(op, table, ids, scales(6, 3), packed(6, -(-3 * bits // 8)), **sizes)
    for dtype, low in ((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)):
        table, zeros = (packed(6, n, dtype=dtype, low=low, high=low + 16) for n in (40, 3))
        yield single(op, table, ids, scales(6, 3), block_size=16)
        yield single(op, table, ids, scales(6, 3), zeros, block_size=16)
    table = packed(20, 6, dtype=ml_dtypes.int4, low=-8, high=8)
    yield single(op, table, ids, scales(2, 6), block_size=16, gather_axis=1, quantize_axis=0)


def rotations():
    op, places = "RotaryEmbedding", codes(2, 3, dtype=np.int64, high=7)
    whole, part = (weight(7, 4), weight(7, 4)), (weight(7, 2), weight(7, 2))
    for interleaved in (0, 1):
        yield single(op, data(2, 3, 16), places, *whole, interleaved=interleaved)
        yield single(op, data(2, 5, 3, 8), Weight([2]), *whole, interleaved=interleaved)
        some = {"rotary_embedding_dim": 4, "num_heads": 2, "interleaved": interleaved}
        yield single(op, data(2, 3, 16), places, *part, **some)
    yield single(op, data(2, 3, 16), Weight([[0, 1, 2], [4, 5, 6]]), *whole, num_heads=2)


def attentions():
    op, x, layer = "Attention", data(2, 3, 6), (weight(6, 24), weight(24))
    masks = [np.int32([3, 2]), np.int32([3, 3, 0, 1]), padding_mask(2, 3), padding_mask(2, 3, 3)]
    for mask in (None, *masks):
        yield single(op, x, *layer, mask, num_heads=2)
    yield single(op, x, *layer, masks[2], None, data(1, 2, 3, 3), num_heads=2, scale=0.3)
    yield single(op, x, *layer, masks[2], num_heads=2, unidirectional=1, mask_filter_value=-2.0)
    yield single(op, x, weight(6, 20), weight(20), num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    past, causal = data(2, 2, 2, 5, 4), {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    yield single(op, x, *layer, padding_mask(2, 8), past, **causal)
    yield single(op, x, *layer, **causal)
    op, x, zero = "QAttention", codes(2, 3, 6), Weight(120, np.uint8)
    layer = (signed(6, 24), weight(24), Weight(0.01, np.float32))
    yield single(op, x, *layer, Weight(0.02, np.float32), masks[2], zero, num_heads=2)
    yield single(op, x, *layer, scales(24), None, zero, signed(24), past, **causal)


def multi_head_attentions():
    op, q, k, v = "MultiHeadAttention", data(2, 3, 8), data(2, 5, 8), data(2, 5, 4)
    for mask in (None, np.int32([5, 2]), padding_mask(2, 5), padding_mask(2, 3, 5)):
        yield single(op, q, k, v, weight(20), mask, num_heads=2)
    yield single(op, q, k, v, None, None, data(2, 1, 3, 5), num_heads=2, scale=0.7)
    yield single(op, q, data(2, 2, 5, 4), data(2, 2, 5, 4), num_heads=2)
    yield single(op, q, data(2, 2, 5, 4), data(2, 2, 5, 4), weight(24), num_heads=2)
    yield single(op, q, q + 1, q * 2, num_heads=2, unidirectional=1, outputs=3)
    past = data(2, 2, 5, 4), data(2, 2, 5, 4)
    for causal in (0, 1):
        given = (q, q + 1, q * 2, None, padding_mask(2, 8), None, *past)
        yield single(op, *given, num_heads=2, unidirectional=causal, outputs=3)


def group_query(batch, length, cached, ends, *rest, is_packed=False, **attributes):
    """`ends` has each row's length, with the new tokens."""
    widths = (64, 32, 32)
    given = [data(batch, length, width) for width in widths]
    given = [data(batch, length, sum(widths)), None, None] if is_packed else given
    given += [data(batch, 2, cached, 16) if cached else None for _ in "kv"]
    given += [int32(np.array(ends) - 1), int32(max(ends)), *rest]
    return single(
        "GroupQueryAttention", *given, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


def group_query_attentions():
    tables = weight(12, 8), weight(12, 8)
    # A prompt, a padded prompt, a step, a later prompt, and a step into a buffer of fixed size.
    calls = [(2, 3, 0, [3, 3]), (2, 3, 0, [3, 2]), (2, 1, 5, [6, 4]), (1, 3, 5, [8])]
    for call in [*calls, (2, 1, 9, [3, 6])]:
        yield group_query(*call)
        yield group_query(*call, *tables, do_rotary=1, is_packed=True)
        yield group_query(*call, local_window_size=2, softcap=1.5, scale=0.5)
    for batch, length, cached, ends in calls:
        call, bias = (batch, length, cached, ends), data(1, 4, length, max(ends))
        places = codes(batch, length, dtype=np.int64, high=9)
        yield group_query(*call, *tables, places, do_rotary=1, rotary_interleaved=1)
        yield group_query(*call, None, None, None, bias, weight(4))
    yield group_query(*calls[0], smooth_softmax=1)
    yield group_query(2, 5, 0, [5, 1], local_window_size=2)


def lowered():
    """Those of the ops that dltypes converts."""
    families = [activations, normalizations, products, integer_products, block_products]
    families += [block_gathers, rotations, attentions, multi_head_attentions]
    return [specimen for family in (*families, group_query_attentions) for specimen in family()]


def only_checked():
    scale, zero = Weight(0.1, np.float32), Weight(120, np.uint8)
    each, x = (scale, zero), codes(2, 3, 4, 5)
    yield single("QLinearSigmoid", x, *each, *each)
    yield single("QLinearLeakyRelu", x, *each, *each, alpha=0.1)
    yield single("QLinearSoftmax", x, *each, *each, axis=-1, opset=13)
    yield single("QLinearAdd", x, *each, codes(4, 1), *each, *each)
    yield single("QLinearMul", x, *each, codes(5), *each, *each)
    yield single("QLinearConcat", *each, x, *each, codes(2, 6, 4, 5), *each, axis=1)
    yield single("QLinearGlobalAveragePool", x, *each, *each, channels_last=0)
    a, bias = codes(3, 4), packed(5, dtype=np.int32)
    yield single("QGemm", a, *each, packed(4, 5), *each, bias, *each)
    yield single("QGemm", a, *each, packed(5, 4), scales(5), packed(5), transB=1)
    sizes = {"K": 16, "N": 4, "block_size": 16, "quant_type": 1}
    yield single("MatMulBnb4", data(3, 16), packed(32), scales(4), **sizes)
    layer = (signed(1, 3, 8), signed(1, 2, 8), weight(1, 16), None, data(1, 5, 2), None, None)
    steps = (scales(1), Weight([0], np.int8))
    yield single("DynamicQuantizeLSTM", data(4, 5, 3), *layer, *steps, *steps, hidden_size=2)
    yield group_query(1, 1, 4, [7], local_window_size=3, sliding_window_cache=1)
