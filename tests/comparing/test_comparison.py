"""Small graphs with a known difference. ONNX Runtime and NumPy give the expected errors."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import dltypes
from dltypes.errors import DLTypesError
from tests.support.graphs import parsed

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(0, 0.3, (16, 16)).astype("f4") for name in ("w1", "w2", "w3")}
WEIGHTS["bias"] = RANDOM.normal(size=16).astype("f4")
X = RANDOM.normal(size=(5, 16)).astype("f4")
MLP = """h1 = MatMul(x, w1) a1 = Tanh(h1) h2 = MatMul(a1, w2) s = Add(h2, bias)
    a2 = LeakyRelu<alpha = 0.1>(s) y = MatMul(a2, w3)"""
# The same function with other names and fusions, and transposed in the middle.
OTHER = """p = Gemm(x, w1) q = Transpose(p) r = Tanh(q) t = Gemm<transA = 1>(r, w2, bias)
    u = LeakyRelu<alpha = 0.1>(t) y = Gemm(u, w3)"""


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, body=MLP, inputs="float[batch, 16] x", outputs="float[batch, 16] y", **weights):
        model = parsed(inputs, body, outputs, opset=18)
        used = {name for node in model.graph.node for name in node.input}
        arrays = ((key, x) for key, x in (WEIGHTS | weights).items() if key in used)
        model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in arrays)
        onnx.save(model, name)
        return name

    return save


def outputs_of(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def codes(report):
    return [finding.code for finding in report.findings]


def faults(report):
    return report.models[0].differences.faults


def test_the_same_function_in_other_ops_passes(save, run):
    result = run("compare", save("a.onnx"), save("b.onnx", OTHER), "--reduce", "small")
    assert result.exit_code == 0
    assert "ok a.onnx and b.onnx: the outputs match within float32 rounding" in result.stdout
    assert "small was not written" in result.stdout


@pytest.mark.parametrize(
    ("body", "weights", "cause", "node", "detail"),
    [
        (OTHER, {"w2": WEIGHTS["w2"].T}, "weight", "MatMul_h2", "`w2` is transposed"),
        (OTHER, {"bias": WEIGHTS["bias"] + np.eye(16, dtype="f4")[3]}, "weight", "Add_s", "1 of"),
        (OTHER.replace("0.1", "0.2"), {}, "attribute", "LeakyRelu_a2", "`alpha` is 0.1 in a.onnx"),
        (OTHER.replace("Tanh", "Erf"), {}, "op", "Tanh_a1", "has Tanh where b.onnx has Erf"),
        (MLP.replace("y =", "z =") + " y = Softmax(z)", {}, "op", "MatMul_y", "has this Softmax"),
        (OTHER.replace(", bias", ""), {}, "weight", "Add_s", "`bias`, which b.onnx lacks"),
    ],
)
def test_a_fault_is_named_and_reduced(save, run, body, weights, cause, node, detail):
    files = save("a.onnx"), save("b.onnx", body, **weights)
    result = run("compare", *files, "--reduce", "small", "--format", "json")
    (fault,) = json.loads(result.stdout)["models"][0]["differences"]["faults"]
    assert (result.exit_code, fault["cause"], fault["a"]["node"]) == (1, cause, node)
    assert detail in fault["detail"]
    a, b = (outputs_of(f"small/{n}.onnx", **np.load("small/inputs.npz"))[0] for n in "ab")
    assert a.shape == b.shape
    assert np.abs(a - b).max() > 0.01
    ops = [each.op_type for each in onnx.load("small/a.onnx").graph.node]
    assert len(ops) <= 3


def test_the_errors_are_those_of_the_runtime_and_limits_replace_the_tolerance(save, validate):
    a, b = save("a.onnx"), save("b.onnx", w3=WEIGHTS["w3"] + 1e-3)
    (want,), (have,) = outputs_of(a, x=X), outputs_of(b, x=X)
    error = np.abs(want - have).max()
    cosine = min(
        p @ q / np.linalg.norm(p) / np.linalg.norm(q) for p, q in zip(want, have, strict=True)
    )
    report = dltypes.compare(a, b, data={"x": X}, max_error=error * 0.9)
    (output,) = validate("report", report.to_dict())["models"][0]["differences"]["outputs"]
    assert output["max_error"] == pytest.approx(error, rel=1e-3)
    assert output["worst_cosine"] == pytest.approx(cosine, abs=1e-6)
    assert codes(report) == ["outputs-differ", "layer-differs"]
    assert dltypes.compare(a, b, data={"x": X}, max_error=error * 1.1, min_cosine=0.999).ok


@pytest.mark.full
def test_a_cosine_does_not_excuse_another_scale(save):
    a, b = save("a.onnx"), save("b.onnx", w3=WEIGHTS["w3"] * 2)
    assert not dltypes.compare(a, b, data={"x": X}, min_cosine=0.99).ok


@pytest.mark.full
def test_an_attribute_of_a_fused_op_is_held_to_the_constant_that_it_was(save):
    a = save("a.onnx", "h = MatMul(x, w1) y = Div(h, 4.0)")
    (fault,) = faults(dltypes.compare(a, save("b.onnx", "y = Gemm<alpha = 0.5>(x, w1)")))
    assert (fault.cause, fault.a.node) == ("attribute", "Div_y")
    assert "`alpha` is 0.25 in a.onnx and 0.5 in b.onnx" in fault.detail


def test_a_later_tensor_that_hides_the_fault_does_not_clear_it(save):
    body = "h = MatMul(x, w1) sign = Sign(h) g = MatMul(h, w2) e = Erf(g) y = Add(e, sign)"
    b = save("b.onnx", body, w1=WEIGHTS["w1"] * np.float32(1.01))
    (first,) = dltypes.compare(save("a.onnx", body), b).models[0].differences.faults
    assert first.a.node == "MatMul_h"
    assert first.own_error == pytest.approx(0.01, rel=0.3)


@pytest.mark.full
def test_each_of_two_faults_is_found(save):
    b = save("b.onnx", w1=WEIGHTS["w3"], w3=WEIGHTS["w1"])
    found = faults(dltypes.compare(save("a.onnx"), b))
    assert [fault.a.node for fault in found] == ["MatMul_h1", "MatMul_y"]


def test_rounding_that_grows_is_no_fault(save):
    chain = "".join(f" m{n} = Mul(s{n}, 30.0) s{n + 1} = Sin(m{n})" for n in range(4))
    a = save("a.onnx", f"s0 = Div(x, 3.0) {chain} y = Neg(s4)")
    b = save("b.onnx", f"s0 = Mul(x, 0.33333334) {chain} y = Neg(s4)")
    report = dltypes.compare(a, b, data={"x": X}, max_error=1e-4)
    assert codes(report) == ["outputs-differ", "rounding-grows"]
    last = report.models[0].differences.layers[-1]
    assert last.own_error == 0
    assert last.error > 1e-3


@pytest.mark.full
def test_a_stray_cast_does_not_widen_the_tolerance(save):
    body = MLP.replace("a1 = Tanh(h1)", "t = Tanh(h1) c = Cast<to = 16>(t) a1 = Cast<to = 1>(c)")
    report = dltypes.compare(save("a.onnx"), save("b.onnx", body))
    assert codes(report) == ["outputs-differ", "rounding-grows"]
    assert "bfloat16 rounding" in report.findings[1].message
    assert "Cast_c" in report.findings[1].node


@pytest.mark.full
def test_a_fault_inside_a_branch_is_named(save):
    body = """y = If(flag) <then_branch = t () => (float[batch, 16] r) {{ e = Exp(x) r = {}(e) }},
        else_branch = f () => (float[batch, 16] r) {{ r = Neg(x) }}>"""
    inputs = "float[batch, 16] x, bool flag"
    a, b = (save(f"{op}.onnx", body.format(op), inputs) for op in ("Sqrt", "Log"))
    (fault,) = faults(dltypes.compare(a, b, data={"x": X, "flag": np.array(True)}))
    assert (fault.a.op, fault.b.op) == ("Sqrt", "Log")


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("s = SplitToSequence<axis = 1>(x) p = SequenceAt(s, 1) y = {}(p)", "float[batch, 1] y"),
        ("t = {}(x) y = ArgMin<axis = 1, keepdims = 0>(t)", "int64[batch] y"),
        ("t = {}(x) y = ReduceSum<keepdims = 0>(t)", "float y"),
        ("t = {}(x) r = Sqrt(t) y = Neg(r)", "float[batch, 16] y"),
        ("t = {}(x) y = Cast<to = 10>(t)", "float16[batch, 16] y"),
        ("t = {}(x) y = Cast<to = 16>(t)", "bfloat16[batch, 16] y"),
        ("t = {}(x) y = Cast<to = 8>(t)", "string[batch, 16] y"),
        ("t = {}(x) g = Greater(t, 0.5) y = NonZero(g)", "int64[2, n] y"),
    ],
)
def test_a_fault_is_found_whatever_follows_it(save, run, body, outputs):
    a, b = (save(f"{op}.onnx", body.format(op), outputs=outputs) for op in ("Abs", "Neg"))
    result = run("compare", a, b, "--format", "json", "--reduce", "small", "--report", "r.html")
    (fault,) = json.loads(result.stdout)["models"][0]["differences"]["faults"]
    assert (fault["a"]["op"], fault["b"]["op"]) == ("Abs", "Neg")
    assert not dltypes.compare("small/a.onnx", "small/b.onnx", data="small/inputs.npz").ok
    assert run("compare", a, a, "--report", "r.html").exit_code == 0


@pytest.mark.full
def test_a_weight_is_found_inside_a_joined_one(save):
    a = save("a.onnx", "q = MatMul(x, w1) k = MatMul(x, w2) y = Mul(q, k)")
    joined = np.concatenate([WEIGHTS["w1"], WEIGHTS["w2"] + np.eye(16, dtype="f4")], 1)
    body = "h = MatMul(x, w3) p, r = Split<axis = 1, num_outputs = 2>(h) y = Mul(p, r)"
    (fault,) = faults(dltypes.compare(a, save("b.onnx", body, w3=joined)))
    assert (fault.cause, fault.a.node) == ("weight", "MatMul_k")


@pytest.mark.full
def test_a_random_output_is_no_difference(save):
    body = "n = RandomNormalLike<seed = {}.0>(x) y = Add(x, n)"
    report = dltypes.compare(save("a.onnx", body.format(1)), save("b.onnx", body.format(2)))
    assert (codes(report), report.models[0].verdict) == (["random-output"], "unchecked")


def test_a_quantized_port_is_compared_by_its_real_values():
    from dataclasses import replace

    from dltypes.comparing.pairing import Link

    stored = replace(dltypes.spec("int8[3]"), quantization=dltypes.Quantization((0.5,), (10,)))
    link = Link("x", "x", dltypes.spec("float32[3]"), stored)
    codes = link.to_b(np.array([-1, 0.3, 100], "f4"))
    assert (codes.dtype, codes.tolist()) == (np.int8, [8, 11, 127])
    assert link.from_b(codes).tolist() == [-1, 0.5, 58.5]


def test_ports_are_paired_across_names_layouts_and_dtypes(save):
    first, last = "float[n, 3, 4, 5]", "double[m, 4, 5, 3]"
    a = save("a.onnx", "y = Tanh(x) extra = Neg(x)", f"{first} x", f"{first} y, {first} extra")
    b = save("b.onnx", "y = Tanh(image)", f"{last} image", f"{last} y")
    report = dltypes.compare(a, b, data={"image": RANDOM.normal(size=(2, 4, 5, 3))})
    assert report.ok
    assert codes(report) == ["adapted-port", "adapted-port", "unpaired-output"]


def test_ports_that_cannot_be_paired_are_listed(save, run):
    b = save("b.onnx", "y = Mul(x, gain)", "float[batch, 16] x, float[1] gain")
    result = run("compare", save("a.onnx"), b)
    assert result.exit_code == 2
    assert "only b.onnx takes `gain`: a.onnx takes `x` float32[batch, 16] and" in result.stderr
    assert "b.onnx takes `x` float32[batch, 16], `gain` float32[1] and returns `y`" in result.stderr


def test_a_frozen_dim_is_a_difference_unless_it_is_pinned(save):
    a, b = save("a.onnx", "y = Relu(x)"), save("b.onnx", "r = Reshape(x, [1, 16]) y = Relu(r)")
    (finding,) = dltypes.compare(a, b).findings
    assert (finding.code, finding.node.partition(":")[0]) == ("run-failed", "Reshape_r")
    assert dltypes.compare(a, b, inputs={"x": "float32[1, 16]"}).ok


@pytest.mark.parametrize("form", ["run", "pair", "npy", "zoo"])
def test_saved_inputs_and_outputs_are_a_side(save, tmp_path, form):
    (y,) = outputs_of(save("a.onnx"), x=X)
    (folder := tmp_path / "saved" / ("test_data_set_0" if form == "zoo" else "")).mkdir(
        parents=True
    )
    if form == "run":
        np.savez(folder / "0.npz", x=X, y=y)
        np.savez(folder / "1.npz", x=X[:2], y=y[:2])
    for role, name, array in (("input", "x", X), ("output", "y", y)):
        if form == "pair":
            np.savez(folder / f"{role}s.npz", array)
        elif form == "npy":
            np.save(folder / f"{name}.npy", array)
        elif form == "zoo":
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"{role}_0.pb")
    assert dltypes.compare("saved", "a.onnx").ok
    if form == "run":
        report = dltypes.compare(save("b.onnx", w1=WEIGHTS["w2"]), "saved")
        assert codes(report) == ["outputs-differ", "not-located"]


def test_the_page_draws_each_layer_and_keeps_names_as_text(save, run, tmp_path):
    model = onnx.load(save("a.onnx"))
    model.graph.node[0].name = "<script>\x1b[2J"
    onnx.save(model, "a.onnx")
    result = run("compare", "a.onnx", save("b.onnx", w1=WEIGHTS["w2"]), "--report", "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "\x1b" not in result.stdout + page
    assert "<script" not in page
    assert (page.count('"mark over"'), page.count('"mark wide"')) == (1, 6)


def test_large_weights_are_read_in_place(save, tmp_path):
    from dltypes.comparing.onnx_files import Sessions, without_weights

    wide = RANDOM.normal(size=(16, 2048)).astype("f4")
    path = tmp_path / save("a.onnx", "y = MatMul(x, w1)", outputs="float[batch, 2048] y", w1=wide)
    assert len(without_weights(path)[0]) < 1000
    np.testing.assert_allclose(Sessions(True).run(path, {"x": X})[0], X @ wide, atol=1e-4)
    b = save("b.onnx", "y = MatMul(x, w1)", outputs="float[batch, 2048] y", w1=wide[::-1])
    assert "in another order" in faults(dltypes.compare(path, b))[0].detail


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "missing.onnx: no such file"),
        (["cut.onnx"], "cut.onnx: cannot read it"),
        (["empty"], "the folder is no model"),
        (["c.toml"], "cannot be run"),
        (["a.onnx", "--reduce", "."], "is not an empty folder"),
        (["a.onnx", "--report", "a.onnx"], "also the source"),
        (["a.onnx", "--min-cosine", "2"], "the least cosine is 2.0"),
        (["a.onnx", "--input", "z=float32[1]"], "no input `z`"),
    ],
)
def test_bad_input_is_refused(save, run, tmp_path, arguments, message):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / save("a.onnx")).read_bytes()[:900])
    (tmp_path / "c.toml").write_text("version = 1")
    (tmp_path / "empty").mkdir()
    result = run("compare", "a.onnx", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_what_is_no_model_is_refused(save):
    with pytest.raises(DLTypesError, match="cannot compare a int"):
        dltypes.compare(save("a.onnx"), 3)


def test_check_says_that_it_compared_no_values(save, run):
    result = run("check", save("b.onnx", w1=WEIGHTS["w2"]), "--against", save("a.onnx"))
    assert result.exit_code == 0
    assert "not values; for those, run `dltypes compare a.onnx b.onnx`" in result.stdout


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jax", "savedmodel", "keras", "tflite"])
def test_a_file_of_each_format_matches_its_conversion(files, run, tmp_path, kind):
    onnx_file = tmp_path / "m.onnx"
    assert run("convert", files(kind), onnx_file).exit_code == 0
    result = run("compare", onnx_file, files(kind), "--report", tmp_path / "r.html")
    assert result.exit_code == 0, result.output
    assert "not-located" not in result.output
