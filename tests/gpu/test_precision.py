"""The simulated 16-bit arithmetic, the verdict and the conversions, against a device's own."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from dltypes import convert_model
from dltypes.precision.options import GraphFile
from tests.gpu import halves
from tests.gpu.cuda import on_both, on_cuda
from tests.support.releases import since
from tests.support.tensors import device_of, make, numpy_dtype, onnx, read

# The simulation runs in ONNX Runtime's CPU provider.
NEEDS = ("onnx", "onnx_ir", "onnxruntime")
EVALUATED = since("onnx", "1.19", "evaluating bfloat16")
HALVES = ("float16", pytest.param("bfloat16", marks=EVALUATED))
BOTH = on_both([("torch",), ("onnx",)], NEEDS)
# ONNX's evaluator sums in 16 bits, so on a CPU only torch stands in for tensor cores.
SUMMING = [*on_both([("torch",)], NEEDS), on_cuda("onnx", values=["cuda"], needs=NEEDS)]


@pytest.fixture
def nets():
    from tests.precision import nets

    return nets


def simulated(case, dtype, x, w, folder):
    from dltypes import precision

    onnx.save(halves.graph(case, dtype, w), path := folder / "m.onnx")
    return precision.load(GraphFile(path)).runnable(widen=False).run({"given": x})[0]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("framework", "device"), BOTH)
@pytest.mark.parametrize("scale", [1, 100, 1e-3], ids=["ordinary", "overflowing", "subnormal"])
def test_elementwise_arithmetic_has_the_devices_bits(scale, framework, device, dtype, tmp_path):
    x, w = halves.operands("elementwise", dtype)
    real = halves.computed(framework, "elementwise", dtype, x * scale, w, device)
    np.testing.assert_array_equal(simulated("elementwise", dtype, x * scale, w, tmp_path), real)
    assert np.isinf(real).any() == ((dtype, scale) == ("float16", 100))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("framework", "device"), SUMMING)
@pytest.mark.parametrize("case", "Div MatMul Conv Softmax ReduceMean LayerNormalization".split())
def test_a_node_is_rounded_once_as_on_the_device(case, framework, device, dtype, tmp_path):
    """A float32 sum in another order may round the other way. A 16-bit sum would mostly differ."""
    x, w = halves.operands(case, dtype)
    real = halves.computed(framework, case, dtype, x, w, device)
    ours = simulated(case, dtype, x, w, tmp_path)
    step = float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)
    np.testing.assert_allclose(ours, real, step, 1e-5 * np.median(abs(real)) + 2.0**-24)
    assert (ours == real).mean() > 0.9


@pytest.mark.parametrize(("framework", "device"), BOTH)
@pytest.mark.parametrize(
    ("dtype", "gain", "expected"),
    [
        ("float16", 3, []),
        ("float16", 1000, ["precision-overflow"]),
        ("float16", 1e-5, ["precision-collapse"]),
        pytest.param("bfloat16", 1000, [], marks=EVALUATED),
    ],
)
def test_the_verdict_is_what_the_device_does(
    dtype, gain, expected, framework, device, nets, tmp_path
):
    x, w = halves.operands("norm", dtype)[0], np.full(48, gain, np.float32)
    found = nets.judged(halves.graph("norm", dtype, w), {"given": x}, tmp_path)
    assert [code for code, _ in found] == expected
    real = halves.computed(framework, "norm", dtype, x, w, device)
    right = x / np.sqrt((x * x).mean(-1, keepdims=True))
    assert (np.isfinite(real).all() and nets.worst_cosine(right, real) > 0.999) == (not expected)


@pytest.mark.parametrize(("dtype", "cosine"), [("float16", 0.9999), ("bfloat16", 0.999)])
@pytest.mark.parametrize(("to", "device"), on_both([("onnx",)], NEEDS, [pytest.mark.full]))
def test_a_narrow_onnx_file_holds_on_the_device(to, device, dtype, cosine, nets, run, tmp_path):
    model, unseen = nets.rms_net(300), {"x": nets.normal(20, 48, seed=5)}
    onnx.save(model, source := tmp_path / "m.onnx")
    np.savez(data := tmp_path / "x.npz", x=nets.normal(64, 48))
    options = "--dtype", dtype, "--data", data, "--device", device, "--format", "json"
    result = run("convert", source, written := tmp_path / f"narrow.{to}", *options)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["models"][0]["precision"]["worst_cosine"] >= cosine
    narrow = onnx.load(written)
    assert nets.dtypes_by_node(narrow)["MatMul_h"] == dtype
    real = halves.in_onnx(narrow, unseen, device)
    assert nets.worst_cosine(nets.ran(model, unseen)[0], real) >= cosine


@pytest.mark.parametrize(
    ("to", "device"), on_both([("torch",), ("jax",), ("tensorflow",)], NEEDS, [pytest.mark.full])
)
def test_a_float16_model_holds_in_each_framework_on_the_device(to, device, nets):
    model, unseen = nets.rms_net(300), nets.normal(20, 48, seed=5)
    data = {"x": nets.normal(64, 48)}
    result = convert_model(model, to=to, dtype="float16", data=data, device=device)
    (real,) = result.model(make(to, unseen, device))
    assert device_of(real) == device
    assert nets.worst_cosine(nets.ran(model, {"x": unseen})[0], read(real)) >= 0.9999


@pytest.mark.parametrize(
    ("framework", "device"), on_both([("torch",)], (*NEEDS, "onnxscript"), [pytest.mark.full])
)
@pytest.mark.parametrize("fault", [None, "norm", "scores", "mask", "mlp"])
def test_check_says_whether_a_transformer_survives_half(
    fault, framework, device, nets, run, tmp_path
):
    model, x = halves.transformer(fault), nets.normal(16, 12, 32)
    exported = convert_model(model, to="onnx", inputs={"x": make("torch", x)})
    onnx.save(exported.model, path := tmp_path / "m.onnx")
    np.savez(data := tmp_path / "x.npz", x=x)
    verdict = run("check", path, "--dtype", "float16", "--data", data)
    right = read(model(make("torch", x)).detach())
    real = read(model.to(device).half()(make("torch", x, device).half()).detach().float())
    survives = np.isfinite(real).all() and nets.worst_cosine(right, real) > 0.999
    assert survives == (fault is None)
    assert verdict.exit_code == (0 if survives else 1), verdict.output
    assert survives or re.search(r"error\[(precision-|infinite-mask)", verdict.output)
