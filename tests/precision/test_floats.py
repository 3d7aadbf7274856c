"""Conversions to float16, bfloat16 and float32, judged by ONNX's own evaluator."""

import numpy as np
import onnx
import pytest

from dltypes import ConversionError, DLTypesError, check, convert_model
from tests.precision.nets import (
    attention,
    conv_net,
    dtypes_by_node,
    evaluated,
    model_of,
    narrowed,
    normal,
    ran,
    rms_net,
    tokens,
    worst_cosine,
)
from tests.support.releases import since
from tests.support.reports import codes


def hold_against(model, result, unseen, cosine=0.9999):
    for want, have in zip(evaluated(model, unseen), evaluated(result, unseen), strict=True):
        assert have.dtype == want.dtype
        assert worst_cosine(want, have) >= cosine


@pytest.fixture
def converted(tmp_path):
    """The `Precision` of a conversion that holds on inputs that it never saw."""

    def convert(model, data, unseen, dtype="float16", cosine=0.9999):
        result, measured = narrowed(model, data, tmp_path, dtype)
        hold_against(model, result, unseen, cosine)
        if dtype == "float16":
            ran(result, unseen)
        return measured.precision

    return convert


def kept(precision):
    return {layer.name for layer in precision.kept}


X, UNSEEN = {"x": normal(32, 48)}, {"x": normal(20, 48, seed=5)}


def test_only_what_overflows_stays_in_float32():
    result = convert_model(rms_net(300), to="onnx", dtype="float16", data=X)
    onnx.checker.check_model(result.model, full_check=True)
    hold_against(rms_net(300), result.model, UNSEEN)
    measured = result.report.models[0].precision
    assert kept(measured) == {"Mul_square", "ReduceMean_mean", "Sqrt_rms"}
    dtypes = dtypes_by_node(result.model)
    assert (dtypes["MatMul_h"], dtypes["Mul_square"], dtypes["Div_normed"]) == (
        "float16",
        "float",
        "float16",
    )
    assert (measured.casts, measured.samples, measured.judged) == (4, 32, 8)
    assert measured.bytes_after < 0.55 * measured.bytes_before
    assert measured.headroom >= 4
    assert result.report.findings == check(result.model, data=UNSEEN).findings == ()


def test_the_same_ops_are_narrow_where_their_values_fit(converted):
    assert kept(converted(rms_net(3), X, UNSEEN)) == set()


def test_a_node_between_wide_ones_stays_wide_to_save_casts(converted):
    model = model_of(
        """g (float[n, 48] x) => (float[n, 48] y) {
            h = MatMul(x, w)  a = Mul(h, k)  b = Div(a, k)  c = Tanh(b)  d = Mul(c, k)
            e = Div(d, k)  y = MatMul(e, w) }""",
        w=(48, 48),
        k=50000.0,
    )
    result = converted(model, X, UNSEEN)
    assert "Tanh_c" in kept(result)
    assert result.casts == 4


def test_a_node_that_is_in_range_but_loses_its_digits_is_found_by_measuring(converted):
    model = model_of(
        """g (float[n, 48] x) => (float[n, 48] y) {
            h = MatMul(x, w1)  t = Tanh(h)  up = Add(t, k)  down = Sub(up, k)  r = Sin(down)
            y = MatMul(r, w2) }""",
        w1=(48, 48),
        w2=(48, 48),
        k=900.0,
    )
    result = converted(model, X, UNSEEN)
    assert {"Add_up", "Sub_down"} <= kept(result)
    assert not {"MatMul_h", "MatMul_y"} & kept(result)


@pytest.mark.parametrize(
    ("dtype", "cosine"),
    [
        ("float16", 0.9999),
        pytest.param("bfloat16", 0.998, marks=since("onnx", "1.19", "evaluating bfloat16")),
    ],
)
def test_a_mask_is_clamped(dtype, cosine, converted):
    result = converted(attention(np.finfo("f4").min), tokens(), tokens(seed=7), dtype, cosine)
    assert (result.clamped, kept(result)) == (("low",), set())


def test_a_huge_factor_before_a_softmax_is_not_taken_for_a_mask(converted):
    model = model_of(
        "g (float[n, 48] x) => (float[n, 48] y) { s = Mul(x, k)  p = Softmax(s)  y = MatMul(p, w) }",
        w=(48, 48),
        k=1e5,
    )
    data, unseen = ({"x": each["x"] * 1e-5} for each in (X, UNSEEN))
    assert converted(model, data, unseen).clamped == ()


def test_sizes_stay_exact_at_lengths_that_no_sample_had(converted):
    model = model_of(
        """g (float[n, s, 48] x) => (float[n, s, 48] y) {
            shape = Shape(x)  length = Gather(shape, one)  places = Range(zero, length, one)
            floats = Cast<to = 1>(places)  column = Unsqueeze(floats, last)  angle = Mul(column, rate)
            wave = Sin(angle)  h = Add(x, wave)  y = MatMul(h, w) }""",
        one=1,
        zero=0,
        last=[-1],
        rate=np.linspace(0.1, 1, 48, dtype="f4"),
        w=(48, 48),
    )
    converted(model, {"x": normal(8, 5, 48)}, {"x": normal(1, 3000, 48)})


def test_subgraphs_are_converted_and_a_branch_that_no_sample_took_is_not(tmp_path):
    model = model_of(
        """g (float[n, 48] x, bool up) => (float[n, 48] y, float[3, n, 48] all) {
            h, all = Loop(steps, go, x) <body = b (int64 i, bool c, float[n, 48] s)
                => (bool d, float[n, 48] t, float[n, 48] seen) {
                d = Identity(c)  m = MatMul(s, w)  big = Mul(m, k)  t = Div(big, k)  seen = Tanh(t) }>
            y = If(up) <then_branch = p () => (float[n, 48] a) { a = MatMul(h, w) },
                else_branch = q () => (float[n, 48] e) { e = Mul(h, k) }> }""",
        steps=3,
        go=True,
        w=(48, 48),
        k=40000.0,
    )
    up = {"up": np.array(True)}
    result, _ = narrowed(model, X | up, tmp_path)
    dtypes = dtypes_by_node(result)
    assert [dtypes[n] for n in ("MatMul_m", "Mul_big", "MatMul_a", "Mul_e")] == [
        "float16",
        "float",
    ] * 2
    want, have = (evaluated(each, UNSEEN | up)[0] for each in (model, result))
    assert worst_cosine(want, have) > 0.9999


def test_existing_casts_and_an_overflowing_float16_source_are_mended(tmp_path):
    model = model_of(
        """g (float16[n, 48] x) => (float16[n, 48] y) {
            h = MatMul(x, w)  wide = Cast<to = 1>(h)  back = CastLike(wide, x)  big = Mul(back, k)
            square = Mul(big, big)  y = Div(square, big) }""",
        w=normal(48, 48, dtype=np.float16) / 7,
        k=np.array(300, np.float16),
    )
    x = UNSEEN["x"].astype(np.float16)
    assert np.isinf(evaluated(model, {"x": x})[0]).any()
    result, measured = narrowed(model, X, tmp_path)
    want = x.astype("f8") @ (normal(48, 48, dtype=np.float16) / 7).astype("f8")
    assert worst_cosine(want, evaluated(result, {"x": x})[0]) > 0.9999
    assert measured.precision.casts == 2


def test_bfloat16_raises_the_opset_that_convolutions_need():
    data, unseen = ({"x": normal(8, 3, 12, 12, seed=seed)} for seed in (1, 2))
    result = convert_model(conv_net(), to="onnx", dtype="bfloat16", data=data)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.opset_import[0].version == 22
    assert dtypes_by_node(result.model)["Conv_a"] == "bfloat16"
    assert codes(result.report) == ["runtime-unsupported"]
    assert codes(check(result.model, data=unseen)) == ["runtime-unsupported"]


def test_options_change_the_interface_and_keep_nodes():
    result = convert_model(
        attention(-1e9), to="onnx", dtype="float16", cast_io=True, int32_inputs=True, keep="wq"
    )
    assert [str(spec.dtype) for spec in result.signature.inputs.values()] == ["int32", "int32"]
    assert str(result.signature.outputs["y"]) == "float16[n, s, 40]"
    assert "MatMul_q" in kept(result.report.models[0].precision)
    assert codes(result.report) == ["few-samples"]
    narrow = {name: array.astype(np.int32) for name, array in tokens().items()}
    assert (
        worst_cosine(evaluated(attention(-1e9), tokens())[0], evaluated(result.model, narrow)[0])
        > 0.9999
    )


@pytest.mark.parametrize("cast_io", [False, pytest.param(True, marks=pytest.mark.full)])
def test_float32_removes_float64(cast_io):
    model = model_of(
        """g (double[n, 48] x) => (float[n, 48] y) {
            h = MatMul(x, w)  c = Max(h, low)  y = Cast<to = 1>(c) }""",
        w=normal(48, 48, dtype=np.float64),
        low=np.array(np.finfo("f8").min),
    )
    result = convert_model(model, to="onnx", dtype="float32", cast_io=cast_io)
    assert set(dtypes_by_node(result.model).values()) == {"float"}
    assert codes(result.report) == ([] if cast_io else ["wide-interface"])
    x = normal(3, 48, dtype=np.float64)
    have = evaluated(result.model, {"x": x.astype("f4") if cast_io else x})[0]
    np.testing.assert_allclose(have, evaluated(model, {"x": x})[0], 1e-4, 1e-4)


def test_a_random_model_is_compared_on_the_same_noise(tmp_path):
    model = model_of(
        """g (float[n, 48] x) => (float[n, 48] y) {
            noise = RandomNormalLike(x)  h = Add(x, noise)  y = MatMul(h, w) }""",
        w=(48, 48),
    )
    result, measured = narrowed(model, X, tmp_path)
    assert measured.precision.worst_cosine > 0.9999
    assert "RandomNormalLike_noise" in dtypes_by_node(result)
    assert np.isfinite(ran(result, X)[0]).all()


def test_a_budget_that_cannot_be_met_writes_nothing_and_says_how_near_it_came(tmp_path):
    with pytest.raises(ConversionError, match=r"worst cosine of 0\.99999\d+.* an error of 1e-09"):
        convert_model(rms_net(3), tmp_path / "m.onnx", dtype="float16", data=X, max_error=1e-9)
    assert list(tmp_path.iterdir()) == []


def test_a_held_out_sample_that_overflows_is_learned_from(converted):
    x = normal(64, 48)
    x[60] *= 40
    assert "Mul_square" in kept(converted(rms_net(3), {"x": x}, {"x": UNSEEN["x"] * 40}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float8_e5m2"}, "cannot be converted to float8_e5m2"),
        ({"dtype": "int8"}, "needs real inputs"),
        ({"min_cosine": 0.9}, "pass --dtype"),
        ({"dtype": "float16", "min_cosine": 1.5}, "least cosine"),
        pytest.param(
            {"dtype": "float16", "keep": "nothing*"}, "matches no node", marks=pytest.mark.full
        ),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(DLTypesError, match=message):
        convert_model(rms_net(3), to="onnx", **options)


def test_a_torch_module_reaches_torch_in_float16():
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Linear(48, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)
    ).eval()
    data = {"input": X["x"]}
    result = convert_model(
        net, to="torch", dtype="float16", inputs={"input": "float32[n, 48]"}, data=data
    )
    assert {p.dtype for p in result.model.parameters() if p.ndim == 2} == {torch.float16}
    x = torch.from_numpy(UNSEEN["x"])
    assert worst_cosine(net(x).detach(), result.model(x)[0].detach()) > 0.9999


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("name", ["m.pt2", "m.jaxexp", "saved", "m.tflite", "m.so"])
def test_a_narrow_model_reaches_every_target(name, dtype, run, tmp_path):
    onnx.save(rms_net(3), source := tmp_path / "source.onnx")
    np.savez(data := tmp_path / "x.npz", **X)
    to = {"saved": ["--to", "tensorflow"], "m.so": ["--to", "tvm"]}.get(name, [])
    result = run("convert", source, tmp_path / name, "--dtype", dtype, "--data", data, *to)
    assert result.exit_code == 0, result.output
    assert f"{dtype} on 8 held-out samples: worst cosine 0.99" in result.output
