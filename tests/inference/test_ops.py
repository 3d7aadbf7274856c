"""Each op by itself, in ONNX's text syntax, against ONNX Runtime over a grid of sizes."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support.graphs import OPSET, parsed
from tests.support.proofs import assert_exact
from tests.support.releases import since

X1, X2, X3 = "float[n] x", "float[n, m] x", "float[b, 2, n] x"
XY = "float[n] x, float[m] y"
IMAGE = "float[1, 2, h, w] x"
BODY = "body = b(int64 i, bool c, float[] v) => (bool d, float[] w, float[] r)"
ROOT = "s = Shape(x) f = Cast<to=1>(s) q = Sqrt(f) i = Cast<to=7>(q) c = Concat<axis=0>([0], i)"

# `[1, 2]`, `3` and `0.5` are constants; `W(2, 3)` is a float weight of that shape.
EXACT = [
    (XY, "z = Add(x, y)"),
    (XY, "z = Add(x, y) c = Concat<axis=0>(z, x) d = Mul(c, W(5))"),
    (X2, "z = PRelu(x, W(3))"),
    (X2, "c = Less(x, x) z = Where(c, W(2, 1), W(3))"),
    (X2, "z = MatMul(x, x)"),
    (X2 + ", float[k] y", "z = MatMul(x, y) u = MatMul(y, x)"),
    ("float[n, 2, 3] x, float[m, 3, 2] y", "z = MatMul(x, y)"),
    (X2 + ", float[k] y", "z = Gemm<transA=1>(x, W(2, 3), y)"),
    (X2 + ", float[k, 3] y", 'z = Einsum<equation="ij,jk->ik">(x, y)'),
    (X2, 'z = Einsum<equation="ii">(x)'),
    (X2 + ", float[k] y", 'z = Einsum<equation="...i,i->...">(x, y)'),
    (X2, "z = Reshape(x, [-1, 4])"),
    (X2, "z = Reshape(x, [0, 2, -1])"),
    (X2, "z = Reshape(x, [3, 4])"),
    (X2, "s = Shape(x) t = Sub(s, [1, 0]) z = Reshape(x, t)"),
    (X2, "s = Shape(x) t = Gather(s, [1, 0]) z = Reshape(x, t)"),
    (X2, "s = Shape<start=1>(x) t = Concat<axis=0>([-1], s, [2]) z = Reshape(x, t)"),
    (X2, "z = Flatten<axis=0>(x) u = Squeeze(z, [1])"),
    (X2, "z = Squeeze(x) u = Unsqueeze(z, [-1])"),
    (X2, "z = Transpose(x) u = Concat<axis=0>(x, z)"),
    (X1, "a, b, c = Split<num_outputs=3>(x)"),
    (X1, "a, b = Split(x, [2, 3])"),
    (X2, "z = Expand(x, [2, 3, 1]) u = Tile(x, [2, 0])"),
    *((X1, f"z = Slice(x, [{a}], [{b}], [0], [{s}])") for a, b, s in [
        (0, 3, 1), (2, 2**63 - 1, 2), (-3, -1, 1), (-2, 2**31 - 1, 1), (1, -2, 3), (-1, -(2**63), -1),
        (4, 1, -2), (-9, -20, -1), (-2, 2**63 - 1, -1), (3, 2, 1),
    ]),
    (XY, "s = Shape(y) t = Sub(s, [3]) z = Slice(x, t, s) u = Slice(x, [0], t)"),
    *((X1, f'z = Pad<mode="{mode}">(x, [{a}, {b}])') for mode in ("constant", "reflect", "edge", "wrap")
      for a, b in [(3, 1), (-2, 2), (-1, -2)]),
    (X1, "z = Gather(x, [2, -4])"),
    (X1, "s = Size(x) r = Range(2, s, 2) z = Gather(W(5), r)"),
    (X1, "s = Size(x) r = Range(s, 0, -1) t = Sub(r, 3) z = Gather(W(3), t)"),
    (X1, "s = Shape(x) r = Slice([0, 1, 2, 3, 4, 5], [0], s) t = Add(r, 2) z = Gather(W(6), t)"),
    (XY, "a = Size(x) b = Size(y) r = Range(0, a, 1) c = Range(0, b, 1) u = Unsqueeze(r, [1]) "
         "f = Mul(u, b) i = Add(f, c) z = Gather(W(20), i) d = Sub(c, u) w = Gather(W(5), d)"),
    (X2, "s = Shape(x) i = ConstantOfShape<value=int64[1]{1}>(s) z = GatherElements(W(2, 3), i)"),
    (XY, "s = Shape(y) i = ConstantOfShape<value=int64[1]{1}>(s) z = ScatterElements(x, i, W(3))"),
    (X2, "i = Reshape([1, 2], [1, 2]) z = GatherND(x, i)"),
    (XY, "s = Size(y) r = Range(0, s, 1) i = Unsqueeze(r, [1]) z = ScatterND(x, i, y)"),
    (X2, "v, i = TopK(x, [3]) a = ArgMax(x)"),
    (X2, "s = Size(x) i = Cast<to=7>(x) z = OneHot<axis=0>(i, s, W(2))"),
    (X2, "r = Relu(x) i = NonZero(r) t = Transpose(i) z = GatherND(x, t) u, a, b, c = Unique(z)"),
    (X1, "c = Less([1, 5, 2], 3) i = NonZero(c) j = NonZero([0, 7, 0]) a = Cast<to=1>(i) z = Add(a, x)"),
    (XY, "c = Less(y, 0.5) z = Compress(x, c)"),
    (X2, "a = ReduceSum(x, [0]) b = ReduceMax<keepdims=0>(x) c = ReduceMean(x, [-1])"),
    (X2, "z = Det(x)"),
    (X1, "s = Shape(x) f = Cast<to=1>(s) d = Div(f, 3.0) c = Ceil(d) i = Cast<to=7>(c) "
         "t = Mul(i, 3) z = Reshape(x, t)"),
    (X1, "s = Shape(x) f = Cast<to=1>(s) d = Mul(f, 1.5) i = Cast<to=7>(d) z = ConstantOfShape(i)"),
    (X1, "s = Shape(x) d = Sub(s, 4) q = Div(d, 2) a = Abs(q) z = ConstantOfShape(a)"),
    (X1, "s = Shape(x) d = Sub(s, 4) z = ConstantOfShape(d) q = Div([9], d)"),
    (X1, "s = Shape(x) r = Mod(s, 4) d = Sub(4, r) p = Mod(d, 4) t = Concat<axis=0>([0], p) "
         "z = Pad(x, t) u = Reshape(z, [-1, 4])"),
    (X1, "s = Shape(x) c = Greater(s, 3) t = Where(c, [3], s) z = Slice(x, [0], t) u = Add(z, x)"),
    (X1, "s = Size(x) f = Cast<to=1>(s) z = Range(0.0, f, 0.5)"),
    *((X3, f"z = Conv<{options}>(x, W(3, 2, 3))") for options in [
        "strides=[1]", "strides=[3]", "dilations=[2], pads=[1, 0], strides=[2]",
        'auto_pad="SAME_UPPER", strides=[2]', 'auto_pad="VALID"',
    ]),
    ("float[1, c, n] x", "z = Conv<group=2>(x, W(4, 2, 1), W(4))"),
    *((X3, f"z = ConvTranspose<{options}>(x, W(2, 3, 2))") for options in [
        "strides=[2], output_padding=[1]", "pads=[2, 2]", 'auto_pad="SAME_UPPER", strides=[3]',
        'auto_pad="SAME_LOWER", strides=[2]', "strides=[2], output_shape=[7]",
    ]),
    *((X3, f"z = {op}<{options}>(x)") for op in ("MaxPool", "AveragePool") for options in [
        "kernel_shape=[2], strides=[2]", "kernel_shape=[4]", "kernel_shape=[6], strides=[2]",
        "kernel_shape=[3], strides=[2], ceil_mode=1", "kernel_shape=[2], strides=[3], ceil_mode=1",
        "kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1", "kernel_shape=[3], dilations=[2]",
        'kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER"',
        'kernel_shape=[3], strides=[2], auto_pad="VALID"', "kernel_shape=[6], strides=[2], ceil_mode=1",
    ]),
    (IMAGE, "z = Resize(x, , [1.0, 1.0, 1.5, 0.5]) u = GlobalAveragePool(x)"),
    (IMAGE, "s = Shape(x) t = Div(s, [1, 1, 2, 1]) z = Resize(x, , , t)"),
    (IMAGE, "z = SpaceToDepth<blocksize=2>(x) u = DepthToSpace<blocksize=2>(z)"),
    (IMAGE, "z = CenterCropPad<axes=[2]>(x, [3])"),
    (IMAGE + ", float[n, 2, 3, 2] g", "z = GridSample(x, g)"),
    ("float[1, 4, n] x", "z = Col2Im(x, [3, 3], [2, 2])"),
    ("float[1, n, 1] x", "z = STFT(x, 2, W(4)) u = DFT<onesided=1>(x)"),
    ("float[2, c, n] x", "z = BatchNormalization(x, W(3), W(3), W(3), W(3))"),
    ("float[2, c, n] x", "z = InstanceNormalization(x, W(3), W(3))"),
    (X2, "z, a, b = LayerNormalization(x, W(3), W(3))"),
    (X2, "z = RMSNormalization(x, W(3))"),
    (X2, "q = QuantizeLinear(x, W(3)) z = DequantizeLinear(q, 0.5) a, b, c = DynamicQuantizeLinear(x)"),
    ("float[n, b, k] x", "y, h, c = LSTM<hidden_size=2>(x, W(1, 8, 3), W(1, 8, 2), , , W(1, 2, 2))"),
    ("float[n, b, 3] x", 'y, h = GRU<hidden_size=2, direction="bidirectional">(x, W(2, 6, 3), W(2, 6, 2))'),
    ("float[1, 2, n, 4] q, float[1, 1, m, 4] k, float[n, t] mask",
     "y, a, b = Attention(q, k, k, mask, W(1, 1, 2, 4), W(1, 1, 2, 4))"),
    ("float[1, n, 8] x", "s = Shape<start=1, end=2>(x) l = Squeeze(s) r = Range(0, l, 1) "
     "p = Unsqueeze(r, [0]) y = RotaryEmbedding<num_heads=2>(x, W(5, 2), W(5, 2), p)"),
    (X2, "s = SplitToSequence<keepdims=0>(x) a = SequenceAt(s, 2) z = ConcatFromSequence<axis=0>(s)"),
    (X1, "s = SplitToSequence(x, 3) a = SequenceAt(s, 1) l = SequenceLength(s)"),
    (XY, "s = SequenceConstruct(x, y) t = SequenceInsert(s, x, 0) u = SequenceErase(t, 1) "
         "z = ConcatFromSequence<axis=0, new_axis=1>(u)"),
    (X2, """s = Shape<end=1>(x) c = Equal(s, [1]) z = If(c) <
        then_branch = t() => (float[] a) { a = Squeeze(x, [0]) },
        else_branch = e() => (float[] b) { b = Reshape(x, [2, -1]) }>"""),
    (X1, """s = Size(x) z, all = Loop(s, , x) <body = b(int64 i, bool c, float[] v) => (bool d, float[] w, float[] r) {
        d = Identity(c) w = Concat<axis=0>(v, W(2)) r = Gather(W(4, 3), i) }>"""),
    (X1, """s = Size(x) e = SequenceEmpty() q = Loop(s, , e) <body = b(int64 i, bool c, seq(float[]) v) => (bool d, seq(float[]) w) {
        d = Identity(c) w = SequenceInsert(v, x) }> z = ConcatFromSequence<axis=0>(q)"""),
    (X2 + ", float[k] y", """z, all = Scan(y, x) <num_scan_inputs=1, body = b(float[] v, float[] r) => (float[] w, float[] o) {
        w = Concat<axis=0>(v) p = Concat<axis=0>(v, r) o = Reshape(p, [2, -1]) }>"""),
    (X2, "z = com.microsoft.BiasGelu(x, W(3)) u = com.microsoft.FusedMatMul<transA=1>(x, W(2, 4))"),
    ("float[b, n, 4] x, float[c, m, 4] y", "z, , , s = com.microsoft.SkipLayerNormalization(x, y, W(4), W(4))"),
    ("int32[b, n] x", "z, i = com.microsoft.EmbedLayerNormalization(x, , W(3, 4), W(5, 4), , W(4), W(4))"),
    ("float[b, n, 4] x, int32[c, m] mask", "z = com.microsoft.Attention<num_heads=2>(x, W(4, 12), W(12), mask)"),
    ("float[1, n, 4] x, float[1, m, 4] y, int32[1, k] mask",
     "z = com.microsoft.MultiHeadAttention<num_heads=2>(x, y, y, , mask)"),
    ("float[1, n, 8] x", "z = com.microsoft.RotaryEmbedding(x, [0], W(5, 2), W(5, 2))"),
    ("float[1, n, 8] x", "z = com.microsoft.RotaryEmbedding(x, [2], W(5, 2), W(5, 2))"),
    ("float[b, n, 4] x, int32[c] y", "z = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, , y)"),
    ("float[1, n, 4] x, float[1, h, p, 2] y", "z = com.microsoft.MultiHeadAttention<num_heads=2>(x, y, y)"),
    ("float[n, 4] x, float[1, m, 4] y", "z = com.microsoft.SkipLayerNormalization(x, y, W(4))"),
    ("int32[b, n] x, int32[c, m] p", "z, i = com.microsoft.EmbedLayerNormalization(x, , W(3, 4), W(3, 4), , W(4), W(4), , p)"),
    ("float[1, 1, n, 2] x, float[1, 1, m, 2] y", 'z = com.microsoft.FusedConv<activation="Relu">(x, W(1, 1, 1, 1), W(1), y)'),
    ("float[a, n, 2] x, float[m, c, 2] y", "z = com.microsoft.FusedMatMul<transBatchA=1, transB=1>(x, y)"),
    ("uint8[n, m] x, uint8[k] y", "o = Cast<to=2>(0) z = com.microsoft.QLinearAdd(x, 0.5, o, y, 0.5, o, 0.5, o)"),
    ("uint8[n, m] x, uint8[k, 2] y", "o = Cast<to=2>(0) z = com.microsoft.QGemm(x, 0.5, o, y, 0.5, o)"),
    (X3, "s = Slice(x, [2], [99], [-1]) z = GlobalAveragePool(s)"),
    (X1, "z = CumSum(x, 1)"),
    (XY, "z = Clip(x, y)"),
    (XY, "z = Pad(x, [1, 1], y)"),
    ("int64[n] x, float[m] y", "z = OneHot(x, 3, y)"),
    ("float[n, 2] x, int64[m, 1] i", "z = GatherND<batch_dims=1>(x, i)"),
    ("float[1, 2, n] x, float[m] y", "z = ConvTranspose(x, W(2, 3, 2), y)"),
    ("float[1, n, 1] x, float[m] w", "z = STFT(x, 2, w, 3)"),
    ("float[1, 1, n] x", "y, i = MaxPool<kernel_shape=[2], strides=[2]>(x) z = MaxUnpool<kernel_shape=[2], strides=[2]>(y, i, [1, 1, 4])"),
    ("float[n, 2] x", "z = ReverseSequence(x, [3, 1])"),
    ("float[n, 1, 2] x", "l = Cast<to=6>([3]) y = GRU<hidden_size=2>(x, W(1, 6, 2), W(1, 6, 2), , l)"),
    ("float[2, c] x", "z = SoftmaxCrossEntropyLoss(x, [0, 2])"),
    (XY, "a = SplitToSequence(x) c = SplitToSequence(y) z = SequenceMap(a, c) <body = g(float[] p, float[] q) => (float[] r) { r = Add(p, q) }>"),
    (X1, f"s = Size(x) z, all = Loop(s, , x) <{BODY} {{ d = Less(i, 2) w = Concat<axis=0>(v, W(2)) r = Identity(x) }}>"),
    (X1, f"s = Size(x) k = Sub(s, 1) z, all = Loop(k, , x) <{BODY} {{ d = Identity(c) w = Identity(v) r = Identity(x) }}>"),
]  # fmt: skip

# The sizes are still never wrong, but values decide some of them or whether the node runs.
SOUND = [
    (X1, "a = Abs(x) m = ReduceMax<keepdims=0>(a) i = Cast<to=7>(m) z = Range(0, i, 1) u = Add(z, z)"),
    (X1, "z = Resize(x, , [0.7])"),
    (X1, """m = ReduceSum<keepdims=0>(x) c = Less(m, 0.0) z = If(c) <
        then_branch = t() => (float[] a) { a = Concat<axis=0>(x, x) },
        else_branch = e() => (float[] b) { b = Reshape(x, [3]) }>"""),
    (X1, """t = Less(0.0, 1.0) z = Loop(, t, x) <body = b(int64 i, bool c, float[] v) => (bool d, float[] w) {
        w = Concat<axis=0>(v, v) s = Size(w) d = Less(s, 9) }>"""),
    ("float[1, n, 4] x, float[1, 2, m] y", "z = NonMaxSuppression(x, y, [2])"),
    ("float[n, 2] x", 'z = ai.onnx.ml.Normalizer<norm="L1">(x) u = Concat<axis=0>(z, x)'),
    ("float[1, n, 32] q, float[1, n, 16] k, float[1, 1, p, 16] c",
     "a = Shape<start=1, end=2>(q) b = Shape<start=2, end=3>(c) s = Add(a, b) t = Cast<to=6>(s) "
     "r = Sub(s, 1) l = Cast<to=6>(r) "
     "z, d, e = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, k, c, c, l, t)"),
    (X1, f"s = Size(x) z, all = Loop(s, , x) <{BODY} {{ d = Identity(c) w = Identity(v) "
         "e = Min(i, 1) k = Add(e, [2]) r = ConstantOfShape(k) }>"),
    (X2, """z, all = Scan(0, x) <num_scan_inputs=1, body = b(int64 v, float[] r) => (int64 w, float[] o) {
        w = Add(v, 1) o = Gather(W(3), v) }>"""),
    ("int64[b, n] mask", "c = CumSum(mask, 1) p = Mul(mask, c) z = Gather(W(4, 2), p)"),
    ("int64[n] x", "s = Size(x) r = Range(0, s, 1) p = Mul(r, x) z = Gather(W(4, 2), p)"),
    (X1, f"{ROOT} z = Gather(W(2), c)"),
    (X1, f"{ROOT} z = GatherND(W(2, 2), c)"),
    (X3, 'z = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)'),
    (X3, 'z = MaxPool<kernel_shape=[2], strides=[3], auto_pad="SAME_UPPER">(x)'),
]  # fmt: skip


def grid(inputs):
    return range(1, 9 if inputs.count("[") + inputs.count(",") < 3 else 6)


def label(case):
    return " ".join(case[1].split())[:70]


# Older runtimes lack these ops, or read out of bounds where they should refuse.
NEWER = re.compile(
    r"Attention|RMSNorm|Rotary|Pad<|GatherND|num_outputs=3|Div\(\[9|ConvTranspose|Col2Im|LSTM"
)
CHECKED = since("onnxruntime", "1.32", "its ops and its checks of their shapes")


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=CHECKED if NEWER.search(c[1]) else (), id=label(c)) for c in EXACT],
)
def test_it_runs_exactly_where_the_constraints_hold(case):
    assert_exact(parsed(*case), grid(case[0]))


@pytest.mark.parametrize("case", SOUND, ids=label)
def test_what_values_decide_is_never_claimed(case):
    assert_exact(parsed(*case), grid(case[0]), whole=False)


@pytest.mark.parametrize(
    "case",
    [
        (XY, "z = Add(x, y) u = Concat<axis=0>(z, x)"),
        (X2, "s = Shape(x) t = Gather(s, [1, 0]) z = Reshape(x, t)"),
        (X2, "s = Shape<end=1>(x) t = Concat<axis=0>(s, [-1]) z = Reshape(x, t)"),
        (X2, "z = MatMul(x, W(2, 3)) a = ArgMax(z)"),
        (X1, "z = Slice(x, [-1], [-9], [0], [-1]) u = Gather(x, [0])"),
        (X3, "z = Conv<pads=[1, 1]>(x, W(3, 2, 3)) u = MaxPool<kernel_shape=[1]>(x)"),
    ],
    ids=label,
)
def test_sizes_of_zero_where_a_contract_allows_them(case):
    assert_exact(parsed(*case), range(4), from_zero=("b", "m", "n"))


@pytest.mark.parametrize(
    ("opset", "case"),
    [
        (9, (X2, "z = Slice<starts=[1], ends=[3]>(x) u = Pad<pads=[1, 0, 0, 2]>(z) v, i = TopK<k=4>(u)")),
        (9, (IMAGE, "z = Upsample(x, [1.0, 1.0, 2.0, 2.0])")),
        (11, (X2, "a, b = Split(x) z = Squeeze<axes=[0]>(a) u = Unsqueeze<axes=[1]>(z) v = ReduceSum<axes=[0]>(u)")),
    ],
)  # fmt: skip
def test_older_opsets_have_attributes_in_the_place_of_inputs(opset, case):
    assert_exact(parsed(*case, opset=opset), range(1, 6))


def test_a_local_function_takes_its_callers_attributes():
    model = parsed(X2, "z = local.Fold<width=[4]>(x) u = local.Fold(z)")
    text = (
        f'<domain: "local", opset_import: ["" : {OPSET}]>'
        + """
        Fold <width: ints = [2]> (a) => (b) {
            w = Constant<value_ints: ints = @width>() rest = Constant<value_ints = [-1]>()
            s = Concat<axis=0>(rest, w) b = Reshape(a, s) }"""
    )
    model.functions.append(onnx.parser.parse_function(text))
    assert str(assert_exact(model, range(1, 6)).signature.constraints) == "((m*n) % 4 == 0,)"


def test_a_deep_stack_of_convolutions_has_one_minimum_for_each_axis():
    layers = " ".join(f"x{i + 1} = Conv(x{i}, W(1, 1, 3, 3))" for i in range(30))
    assert_exact(parsed("float[1, 1, h, w] x0", layers), [60, 61])


def test_facts_on_the_last_of_many_symbols_are_used():
    inputs = ", ".join(f"float[a{i}] x{i}" for i in range(60))
    body = "p = Reshape(z, [-1, 4]) q = Reshape(z, [-1, 2])"
    model = parsed(f"{inputs}, float[n] z", body)
    proof = assert_exact(model, {f"a{i}": [1] for i in range(60)} | {"n": range(1, 9)})
    assert len(proof.analysis.needs) == 1


def test_positions_in_a_long_table_are_followed():
    model = parsed(X1, "s = Shape(x) p = Slice(table, [0], s) z = Gather(W(300), p)")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(2, 514), "table"))
    assert str(assert_exact(model, [1, 298, 299, 600]).signature.constraints) == "(n <= 298,)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Slice(x, [0], [999999999]) z = Add(s, x)", []),
        ("n = Shape(x) e = Sub([2147483647], n) s = Slice(x, [0], e) z = Add(s, x)", []),
        ("s = Slice(x, [0], [999999999], [0], [2]) z = Concat<axis=0>(s, s) n = Shape(x) r = Reshape(z, n)", ["n % 2 == 0"]),
        ("s = Slice(x, [0], [4096]) z = Add(s, x)", ["n <= 4096"]),
    ],
)  # fmt: skip
def test_a_bound_that_stands_for_the_end_is_no_limit(body, expected):
    proof = assert_exact(parsed(X1, body), [1, 2, 3, 4, 4096, 4097])
    assert list(map(str, proof.signature.constraints)) == expected


def test_a_classifier_on_pooled_features_has_a_short_limit():
    pool = "MaxPool<kernel_shape=[3, 3], strides=[2, 2]>"
    body = f"a = {pool}(x) c = {pool}(a) f = Flatten(c) z = MatMul(f, W(8, 2))"
    proof = assert_exact(parsed(IMAGE, body), range(1, 24))
    assert max(len(str(part)) for part in proof.signature.constraints) < 60
