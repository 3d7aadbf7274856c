"""`check` finds what true 16-bit arithmetic does, which ONNX Runtime's CPU provider hides."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from dltypes import DLTypesError, check, precision
from dltypes.precision.options import GraphFile
from tests.precision.nets import (
    attention,
    evaluated,
    judged,
    model_of,
    normal,
    rms_net,
    tokens,
)
from tests.support.reports import codes

H = np.float16


@pytest.mark.parametrize(("text", "dtype"), [("float16", H), ("bfloat16", ml_dtypes.bfloat16)])
def test_each_node_is_rounded_as_torch_rounds_it(text, dtype, tmp_path):
    import torch

    model = model_of(
        f"""g ({text}[n, 64] x) => ({text}[n, 64] y, {text}[n, 64] z) {{
            a = Mul(x, x)  b = Add(a, x)  y = Div(b, x)  z = MatMul(x, w) }}""",
        w=(w := normal(64, 64, seed=2, dtype=dtype)),
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    x = (normal(500, 64) * 100).astype(dtype)
    y, z = precision.load(GraphFile(path)).runnable(widen=False).run({"x": x})
    t, u = (torch.from_numpy(a.astype("f4")).to(getattr(torch, text)) for a in (x, w))
    np.testing.assert_array_equal(y.astype("f4"), ((t * t + t) / t).float())
    assert np.isinf(y.astype("f4")).any() == (dtype is H)
    # A sum in another order may round the other way.
    assert (z.astype("f4") == (t.float() @ u.float()).to(t.dtype).float().numpy()).mean() > 0.995


def norm(gain, inner="float16"):
    to = {"float16": 10, "float": 1}[inner]
    return model_of(
        f"""g (float16[n, 8] x) => (float16[n, 8] y) {{
            big = Mul(x, gain)  h = Cast<to = {to}>(big)  square = Mul(h, h)
            mean = ReduceMean(square, last)  rms = Sqrt(mean)  normed = Div(h, rms)
            y = Cast<to = 10>(normed) }}""",
        gain=np.array(gain, H),
        last=[-1],
    )


def test_an_overflow_that_onnx_runtime_hides_is_an_error_at_its_node(run, validate, tmp_path):
    x = normal(8, 8, dtype=H)
    onnx.save(model := norm(1000), path := tmp_path / "m.onnx")
    np.savez(data := tmp_path / "x.npz", x=x)
    assert onnxruntime.InferenceSession(path).run(None, {"x": x})[0].all()
    assert not evaluated(model, {"x": x})[0].any()
    result = run("check", path, "--data", data, "--format", "json")
    report = validate("report", json.loads(result.stdout))
    assert [(f["code"], f["where"]) for f in report["findings"]] == [
        ("precision-overflow", "Mul_square")
    ]
    measured = report["models"][0]["precision"]
    peak = float(np.square(x.astype("f4") * 1000).max())
    assert (result.exit_code, measured["tightest"]) == (1, "Mul_square")
    assert measured["headroom"] == pytest.approx(65504 / peak, rel=1e-3)


def test_with_no_data_it_is_a_warning_and_a_healthy_model_stays_proved():
    assert codes(check(norm(1000))) == ["precision-risk"]
    healthy = check(norm(1000, "float"))
    assert (healthy.findings, healthy.models[0].verdict) == ((), "proved")
    assert check(norm(1000, "float"), data={"x": normal(8, 8)}).models[0].verdict == "tested"


@pytest.mark.full
def test_a_dtype_that_was_asked_about_is_judged_on_generated_inputs_too():
    model = model_of("g (float[n, 8] x) => (float[n, 8] y) { a = Add(x, k)  y = Sub(a, k) }", k=4e3)
    (error,) = check(model, dtype="float16").errors
    assert (error.code, "--data" in error.hint) == ("budget-missed", True)


def half(body, **weights):
    return model_of(f"g (float16[n, 8] x) => (float16[n, 8] y) {{ {body} }}", **weights)


LOOP = """y = Loop(steps, go, x) <body = b (int64 i, bool c, float16[n, 8] s) => (bool d, float16[n, 8] t)
    { d = Identity(c)  t = Mul(s, ten) }>"""
BRANCH = """y = If(go) <then_branch = a () => (float16[n, 8] p) { p = Exp(x) },
    else_branch = b () => (float16[n, 8] q) { q = Neg(x) }>"""
TEN = np.array(10, H)


@pytest.mark.parametrize(
    ("model", "scale", "expected"),
    [
        (norm(1e-5), 1, [("precision-collapse", "Mul_square")]),
        (half(LOOP, steps=6, go=True, ten=TEN), 1, [("precision-overflow", "Mul_t")]),
        (half(LOOP, steps=2, go=True, ten=TEN), 1, []),
        (half(LOOP, steps=0, go=True, ten=TEN), 1, []),
        (half(BRANCH, go=True), 20, [("precision-overflow", "Exp_p")]),
        (half(BRANCH, go=False), 20, []),
        # The infinity gives the right 0.
        (
            half("e = Exp(x)  d = Add(e, ten)  y = Div(ten, d)", ten=TEN),
            9,
            [("precision-risk", "Exp_e")],
        ),
        (
            half("a = Add(x, big)  y = Sub(a, big)", big=np.array(3000, H)),
            1,
            [("budget-missed", "Sub_y")],
        ),
        (half("y = Log(x)"), 1, [("no-reference", "Log_y")]),
        (
            half(
                "a = Add(x, big)  b = Sub(a, big)  c = Abs(x)  d = Abs(b)  e = Sub(c, d)"
                "f = Add(e, bit)  y = Sqrt(f)",
                big=np.array(3000, H),
                bit=np.array(0.01, H),
            ),
            1,
            [("precision-nan", "Sqrt_y")],
        ),
    ],
)
def test_each_kind_of_fault_is_named_at_its_first_node(model, scale, expected, tmp_path):
    assert judged(model, {"x": normal(16, 8) * scale}, tmp_path) == expected


def test_one_bad_sample_among_many_is_found_and_named():
    x = normal(200, 8)
    x[137] *= 1000
    (finding,) = check(norm(1), data={"x": x}).findings
    assert finding.code == "precision-overflow"
    assert "samples 128 to 143" in finding.message


@pytest.mark.parametrize(
    ("gain", "dtype", "expected"),
    [
        (300, "float16", [("precision-overflow", "Mul_square")]),
        (3, "float16", []),
        (300, "bfloat16", []),
    ],
)
def test_would_a_float32_model_survive(gain, dtype, expected, tmp_path):
    assert judged(rms_net(gain), {"x": normal(16, 48)}, tmp_path, dtype) == expected


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("model", "dtype", "expected"),
    [
        (attention(-1e9), "float16", [("infinite-mask", "Mul_bias")]),
        (attention(LOWEST), "bfloat16", [("infinite-mask", "Mul_bias")]),
        (attention(-1e9), "bfloat16", []),
        (attention(-1e4), "float16", []),
        (attention(-1e9, "Where"), "float16", [("precision-risk", "Where_bias")]),
        (attention(-np.inf, "Where"), "float16", []),
        (rms_net(1e6), "float16", [("constant-overflow", "Mul_big")]),
        (rms_net(1e-9), "float16", [("precision-risk", "Mul_big")]),
        (half("y = Mul(x, low)", low=np.array(-np.inf, H)), None, [("infinite-mask", "Mul_y")]),
        (half("y = Max(x, low)", low=np.array(-np.inf, H)), None, []),
        (
            half("c = Cast<to = 10>(big)  y = Div(x, c)", big=1e6),
            None,
            [("constant-overflow", "Div_y")],
        ),
        (
            half("y = MatMul(x, w)", w=np.where(np.eye(8), np.inf, normal(8, 8)).astype(H)),
            None,
            [("constant-overflow", "MatMul_y")],
        ),
    ],
)
def test_constants_are_judged_with_no_run(model, dtype, expected, tmp_path):
    assert judged(model, None, tmp_path, dtype) == expected


def test_an_infinite_mask_hides_nothing_and_adds_nothing(tmp_path):
    assert judged(attention(-1e9), tokens(), tmp_path, "float16") == [("infinite-mask", "Mul_bias")]


def test_a_torch_program_is_judged_through_onnx():
    import torch

    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x / x

    program = torch.export.export(Square(), (torch.ones(2, 4),))
    report = check(program, data={"x": normal(8, 4) * 400}, dtype=torch.float16)
    assert "precision-overflow" in codes(report)


def test_a_question_that_cannot_be_put_is_refused():
    with pytest.raises(DLTypesError, match="not in int8"):
        check(rms_net(1), dtype="int8")
    with pytest.raises(DLTypesError, match="no array for the input `x`"):
        check(rms_net(1), data={"z": normal(4, 48)})
    with pytest.raises(DLTypesError, match="float16 cannot hold"):
        check(norm(1), data={"x": normal(4, 8) * 1e6})


@pytest.mark.full
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_samples(save, tmp_path):
    model = model_of("g (float16[n, 32768] x) => (float16[n, 32768] y) { y = Add(x, x) }")
    onnx.save(model, tmp_path / "m.onnx")
    # A process inherits its peak from its parent, so a small one stands between.
    code = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "dltypes", "check", "m.onnx", "--data", "x.npz"], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""

    def peak(count):
        save(tmp_path / "x.npz", x=np.ones((count, 32768), np.float32))
        return int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()[-1])

    assert peak(1024) < 1.15 * peak(64)
