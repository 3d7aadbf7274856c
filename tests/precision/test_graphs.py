"""Graphs of every build, converted in this process and judged in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from dltypes import DLTypesError, check, convert_model
from tests.precision.nets import (
    dtypes_by_node,
    evaluated,
    judged,
    model_of,
    narrowed,
    normal,
    ran,
    worst_cosine,
)
from tests.support.releases import since
from tests.support.reports import codes

H = np.float16
X, UNSEEN = {"x": normal(16, 48)}, {"x": normal(5, 48, seed=5)}


def net(body, outputs="float[n, 48] y", opset=18, **weights):
    return model_of(f"g (float[n, 48] x) => ({outputs}) {{ {body} }}", opset, w=(48, 48), **weights)


BUILDS = {
    "input-returned": net("y = MatMul(x, w)", "float[n, 48] y, float[n, 48] x"),
    "output-twice": net("y = MatMul(x, w)", "float[n, 48] y, float[n, 48] y"),
    "old-opset": net("h = Gemm(x, w, b)  y = Clip<min = -1.0>(h)", opset=7, b=normal(48)),
    "sequence": net(
        """h = MatMul(x, w)  s = SplitToSequence<axis = 1>(h)
        t = SequenceMap(s) <body = b (float[n, 1] a) => (float[n, 1] r) { r = Tanh(a) }>
        y = ConcatFromSequence<axis = 1>(t)"""
    ),
    "scan": net(
        """last, y = Scan(start, x) <num_scan_inputs = 1, body = b (float[48] s, float[48] r)
            => (float[48] t, float[48] o) { m = MatMul(r, w)  o = Add(m, s)  t = Tanh(o) }>""",
        start=np.zeros(48, "f4"),
    ),
    "nested": net(
        """y = Loop(two, go, x) <body = b (int64 i, bool c, float[n, 48] s) => (bool c, float[n, 48] t) {
            first = Less(i, one)
            t = If(first) <then_branch = p () => (float[n, 48] a) { a = MatMul(s, w) },
                else_branch = q () => (float[n, 48] e) { e = Tanh(s) }> }>""",
        two=2,
        one=1,
        go=True,
    ),
    "fused": net(
        "a = com.microsoft.FusedMatMul(x, w)  y = com.microsoft.BiasGelu(a, b)", b=normal(48)
    ),
}


@pytest.mark.parametrize(("dtype", "cosine"), [("float16", 0.9999), ("int8", 0.99)])
@pytest.mark.parametrize("name", BUILDS)
def test_each_build_shrinks_and_keeps_its_values(name, dtype, cosine, tmp_path):
    result, measured = narrowed(BUILDS[name], X, tmp_path, dtype)
    assert measured.findings == []
    assert result.ByteSize() < 0.6 * BUILDS[name].ByteSize()
    for want, have in zip(ran(BUILDS[name], UNSEEN), ran(result, UNSEEN), strict=True):
        assert worst_cosine(want, have) > cosine


def half(body, outputs="float16[n, 48] y", **weights):
    return model_of(f"g (float16[n, 48] x) => ({outputs}) {{ {body} }}", **weights)


def test_an_overflow_behind_the_runtimes_own_ops_is_found(tmp_path):
    model = half("a = com.microsoft.FastGelu(x)  b = Mul(a, a)  y = Sqrt(b)")
    assert judged(model, {"x": X["x"] * 400}, tmp_path) == [("precision-overflow", "Mul_b")]


@pytest.mark.parametrize(
    "model",
    [
        half("b = Mul(x, x)  y = SplitToSequence(b)", "seq(float16[1, 48]) y"),
        half("b = Mul(x, x)  y = Dropout(b, rate, on)", rate=0.1, on=True),
    ],
    ids=["sequence", "random"],
)
def test_an_overflow_is_an_error_in_an_output_that_is_no_plain_tensor(model, tmp_path):
    assert judged(model, {"x": X["x"] * 400}, tmp_path) == [("precision-overflow", "Mul_b")]
    assert judged(model, X, tmp_path) == []


def test_a_model_with_no_standard_op_is_judged(tmp_path):
    model = net('y = ai.onnx.ml.Normalizer<norm = "L2">(x)')
    model.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    assert judged(model, X, tmp_path, "float16") == []


def test_an_output_that_numpy_lacks_is_compared(tmp_path):
    model = net(
        "h = Add(x, k)  b = Sub(h, k)  y = Cast<to = 19>(b)", "float8e5m2[n, 48] y", 19, k=4e3
    )
    assert [code for code, _ in judged(model, X, tmp_path, "float16")] == ["budget-missed"]


def test_a_bound_is_lowered_only_for_a_node_that_is_narrow(tmp_path):
    body = (
        "h = MatMul(x, w)  a = Mul(h, k)  b = Clip(a, low, high)  c = Div(b, k)"
        " d = MatMul(c, w)  y = Min(d, high)"
    )
    model = net(body, k=6000.0, low=-1e7, high=1e7)
    result, measured = narrowed(model, X, tmp_path)
    assert measured.precision.clamped == ("high",)
    unseen = {"x": UNSEEN["x"] * 50}
    assert worst_cosine(evaluated(model, unseen)[0], evaluated(result, unseen)[0]) > 0.9999


def test_a_huge_floor_is_no_bound(tmp_path):
    found = judged(net("y = Max(x, floor)", floor=1e9), X, tmp_path, "float16")
    assert found == [("precision-overflow", "Max_y")]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_kept_weight_keeps_the_product_that_reads_it_transposed(dtype, tmp_path):
    model = net("t = Transpose(v)  h = MatMul(x, t)  y = MatMul(h, w)", v=(48, 48))
    result, _ = narrowed(model, X, tmp_path, dtype, keep="v")
    assert dtypes_by_node(result)["MatMul_h"] == "float"
    assert "DequantizeLinear" not in {node.op_type for node in result.graph.node}


def test_a_kept_loop_keeps_its_body(tmp_path):
    result, _ = narrowed(BUILDS["nested"], X, tmp_path, keep="Tanh_e")
    assert dtypes_by_node(result)["MatMul_a"] == "float16"
    result, measured = narrowed(BUILDS["nested"], X, tmp_path, keep="Loop_y")
    assert result is None
    assert "--keep Loop_y" in measured.findings[0].message


def test_the_scales_of_a_resize_are_not_its_weights(tmp_path):
    model = net("y = Resize(x, , s)", "float[n, 96] y", s=np.array([1, 2], "f4"))
    result, measured = narrowed(model, X, tmp_path)
    assert (dtypes_by_node(result)["Resize_y"], measured.findings) == ("float16", [])


@since("onnxruntime", "1.26", "BitCast")
def test_the_bits_of_a_float_are_left_alone(tmp_path):
    model = net("z = BitCast<to = 6>(x)  y = MatMul(x, w)", "float[n, 48] y, int32[n, 48] z", 26)
    result, _ = narrowed(model, X, tmp_path)
    np.testing.assert_array_equal(ran(result, UNSEEN)[1], UNSEEN["x"].view(np.int32))
    model = model_of("g (float16[n, 48] x) => (int16[n, 48] y) { y = BitCast<to = 5>(x) }", 26)
    with pytest.raises(DLTypesError, match="needs the bits of a float16"):
        judged(model, X, tmp_path)


LOOKUP = model_of(
    """g (int64[n] ids) => (float16[n, 48] y, int64[n] ids) {
        row = Mod(ids, count)  h = Gather(table, row)  big = Add(h, k)  y = Sub(big, k) }""",
    table=normal(9, 48, dtype=H),
    count=9,
    k=np.array(200, H),
)


def test_int32_inputs_alone_leave_a_narrow_model_as_it_computes(tmp_path):
    result, _ = narrowed(LOOKUP, {"ids": np.arange(9)}, tmp_path, None, int32_inputs=True)
    want, have = (
        evaluated(m, {"ids": np.arange(9, dtype=t)}) for m, t in ((LOOKUP, "i8"), (result, "i4"))
    )
    np.testing.assert_array_equal(want[0], have[0])
    assert result.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT32


def test_an_id_that_int32_cannot_hold_is_named(tmp_path):
    with pytest.raises(DLTypesError, match="has 4294967296, which int32 cannot hold"):
        narrowed(LOOKUP, {"ids": np.array([1, 2**32])}, tmp_path, None, int32_inputs=True)


@pytest.mark.full
def test_a_bfloat16_model_becomes_float32_though_its_outputs_are_still_rounded():
    model = model_of(
        "g (bfloat16[n, 48] x) => (bfloat16[n, 48] y) { a = Mul(x, x)  y = Add(a, x) }"
    )
    result = convert_model(model, to="onnx", dtype="float32", data=X)
    assert dtypes_by_node(result.model)["Mul_a"] == "float"


def test_data_that_the_model_fails_on_is_an_error(tmp_path):
    model = model_of("g (int64[n] i) => (float[n, 48] y) { y = Gather(w, i) }", w=(48, 48))
    assert judged(model, {"i": np.array([48])}, tmp_path) == [("run-failed", None)]


@pytest.mark.full
def test_a_model_that_cannot_be_loaded_is_unchecked_and_its_constants_are_still_judged():
    model = net("h = Mul(x, k)  y = mine.Op(h)", k=1e6)
    model.opset_import.append(helper.make_opsetid("mine", 1))
    found = codes(check(model, data=X, dtype="float16"))
    assert {"constant-overflow", "precision-unchecked"} <= set(found)
    assert "run-failed" not in found


def test_a_harmless_overflow_is_not_blamed_for_what_rounding_did(tmp_path):
    model = half(
        """steep = Mul(x, nine)  e = Exp(steep)  d = Add(e, nine)  gate = Div(nine, d)
        up = Add(gate, k)  y = Sub(up, k)""",
        nine=np.array(9, H),
        k=np.array(200, H),
    )
    x = X["x"].astype(H)
    loss = 1 - worst_cosine(9 / (np.exp(9 * x.astype("f8")) + 9), evaluated(model, {"x": x})[0])
    assert 1e-4 < loss < 1e-2
    assert judged(model, X, tmp_path) == [("precision-risk", "Exp_e")]


def test_an_overflow_that_does_mild_harm_is_still_an_error(tmp_path):
    model = half("b = Mul(x, x)  r = Sqrt(b)  y = Min(r, top)", top=np.array(400, H))
    x = np.abs(X["x"]) * 10 + 100
    x[3, 3] = 300
    assert judged(model, {"x": x}, tmp_path) == [("precision-overflow", "Mul_b")]


def test_an_input_that_overflows_is_named_at_its_first_reader(tmp_path):
    model = net("y = Tanh(x)")
    assert judged(model, {"x": X["x"] * 1e6}, tmp_path, "float16") == [("precision-risk", "Tanh_y")]
    model = net("h = Div(x, k)  y = MatMul(h, w)", k=1e3)
    assert judged(model, {"x": X["x"] * 1e6}, tmp_path, "float16") == [
        ("precision-overflow", "Div_h")
    ]


@pytest.mark.parametrize(
    ("model", "options", "hint"),
    [
        (net("h = MatMul(x, w)  y = Mul(h, k)", k=4e4), {"cast_io": True}, "leave out --cast-io"),
        (half("y = Mul(x, k)", k=np.array(4e4, H)), {"dtype": "float32"}, "float32 --cast-io"),
    ],
)
def test_an_output_too_large_for_its_own_dtype_is_the_cause(model, options, hint, tmp_path):
    (finding,) = narrowed(model, X, tmp_path, **options)[1].findings
    assert (finding.code, finding.where) == ("precision-overflow", "y")
    assert hint in finding.hint


def test_random_numbers_are_drawn_where_the_runtime_can(tmp_path):
    model = net("r = RandomUniform<shape = [48]>()  h = Mul(x, r)  y = MatMul(h, w)")
    assert np.isfinite(ran(narrowed(model, X, tmp_path)[0], X)[0]).all()


def test_samples_that_give_only_zeros_prove_nothing(tmp_path):
    _, measured = narrowed(net("y = MatMul(x, w)"), {"x": X["x"] * 0}, tmp_path)
    assert [finding.code for finding in measured.findings] == ["few-samples"]


def test_the_hint_for_changed_integers_is_one_that_helps(tmp_path):
    model = net("h = MatMul(x, w)  m = Mul(h, k)  y = Cast<to = 7>(m)", "int64[n, 48] y", k=1e3)
    (finding,) = narrowed(model, X, tmp_path, "int8")[1].findings
    assert "at most 1% of the integers" in finding.message
    assert "--max-error alone" in finding.hint


@pytest.mark.full
def test_a_model_too_large_to_run_unasked_says_so(monkeypatch):
    monkeypatch.setattr("dltypes.checking.arithmetic.MAX_RUN", 100)
    model = half("y = MatMul(x, w)", w=normal(48, 48, dtype=H))
    assert codes(check(model)) == ["precision-unchecked"]


def test_a_seeded_dropout_is_known_to_be_random(tmp_path):
    model = net("h = MatMul(x, w)  y = Dropout<seed = 0>(h, rate, on)", rate=0.5, on=True)
    assert [f.code for f in narrowed(model, X, tmp_path)[1].findings] == ["random-output"]


def test_an_op_with_thresholds_in_its_attributes_keeps_their_dtype(tmp_path):
    model = net(
        """h = MatMul(x, w)  y = ai.onnx.ml.TreeEnsemble<n_targets = 1, tree_roots = [0],
            nodes_modes = uint8[1] {0}, nodes_featureids = [0], nodes_splits = float[1] {100},
            nodes_truenodeids = [0], nodes_trueleafs = [1], nodes_falsenodeids = [1],
            nodes_falseleafs = [1], leaf_targetids = [0, 0], leaf_weights = float[2] {1, 2}>(h)""",
        "float[n, 1] y",
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 5))
    np.testing.assert_array_equal(ran(narrowed(model, X, tmp_path)[0], X)[0], ran(model, X)[0])


def test_weights_that_were_read_from_a_file_are_fed_to_a_session_and_not_copied_into_it(tmp_path):
    from dltypes.precision import files
    from dltypes.precision.options import GraphFile
    from dltypes.precision.runner import Runner

    onnx.save(net("y = MatMul(x, w)"), path := tmp_path / "m.onnx")
    assert list(Runner(files.load(GraphFile(path)))._weights) == ["w"]
