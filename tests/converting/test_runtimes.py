"""To TVM and LiteRT. Each file is run without dltypes, at sizes that its conversion never saw."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import dltypes
from dltypes.core.finding import ConversionError

RUNNERS = {
    "tvm": """
import tvm.relax
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
results = [x.numpy() for x in machine["main"](*map(tvm.runtime.tensor, feeds.values()))]
""",
    "tflite": """
from ai_edge_litert.interpreter import Interpreter
named = Interpreter(model_path=path).get_signature_runner("serving_default")(**feeds)
results = [named[name] for name in outputs]
""",
}
SUFFIXES = {"tvm": ".so", "tflite": ".tflite"}
TVM_IN_FULL = ["tflite", pytest.param("tvm", marks=pytest.mark.full)]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def model(folder, text, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(proto, folder / "source.onnx")
    return folder / "source.onnx"


def assert_runs_alike(source, to, folder, feeds, **options):
    path = folder / f"result{SUFFIXES[to]}"
    dltypes.convert_model(source, path, to=to, **options)
    session = onnxruntime.InferenceSession(source)
    np.savez(folder / "in.npz", **feeds)
    code = f"""
import sys, numpy
sys.modules["dltypes"] = None
path, outputs, feeds = sys.argv[1], sys.argv[2:], dict(numpy.load("in.npz"))
{RUNNERS[to]}
numpy.savez("out.npz", *results)
"""
    names = [output.name for output in session.get_outputs()]
    subprocess.run([sys.executable, "-c", code, path, *names], cwd=folder, check=True)
    for a, b in zip(np.load(folder / "out.npz").values(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("to", TVM_IN_FULL)
def test_a_conv_net_with_upsampling_keeps_its_height_and_width_dynamic(to, tmp_path):
    text = """net (float[n, 3, h, w] x) => (float[n, 2, ?, ?] y, float[n, 4, ?, ?] small) {
        c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, down)
        small = Erf(c)
        large = Resize <mode = "linear"> (small, , twice)
        y = ConvTranspose <strides = [2, 2]> (large, up)
    }"""
    weights = {"down": normal(4, 3, 3, 3) / 4, "up": normal(4, 2, 2, 2)}
    source = model(tmp_path, text, twice=np.float32([1, 1, 2, 2]), **weights)
    assert_runs_alike(source, to, tmp_path, {"x": normal(6, 3, 19, 22)})


@pytest.mark.full
@pytest.mark.parametrize("to", RUNNERS)
def test_a_recurrent_net_keeps_its_length_dynamic(to, tmp_path):
    text = """net (float[seq, n, 4] x) => (float[seq, 2, n, 3] y, float[2, n, 3] last) {
        y, last = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r)
    }"""
    source = model(tmp_path, text, w=normal(2, 12, 4), r=normal(2, 12, 3) / 2)
    assert_runs_alike(source, to, tmp_path, {"x": normal(19, 6, 4)})


@pytest.mark.parametrize("to", TVM_IN_FULL)
def test_large_integers_divide_exactly(to, tmp_path):
    text = "net (int64[n] a) => (int64[n, 4] y) { b = Unsqueeze(a, one) y = Div(b, by) }"
    source = model(tmp_path, text, one=np.int64([1]), by=np.int64([1, 3, -7, 2**40 + 1]))
    path, a = tmp_path / f"result{SUFFIXES[to]}", np.int64([2**62 + 12345, -(2**61) - 1, 0, -5])
    result = dltypes.convert_model(source, path, to=to, data={"a": a})
    assert result.report.models[0].verdict == "tested"


@pytest.mark.full
def test_branches_and_loops_compile_for_tvm(tmp_path):
    text = """net (float[n] x) => (float[n] y) {
        total = ReduceSum <keepdims = 0> (x)
        up = Greater(total, zero)
        z = If(up) <
            then_branch = a () => (float[n] p) { p = Abs(x) },
            else_branch = b () => (float[n] q) { q = Mul(x, x) }
        >
        y = Loop(, yes, z) <body = step (int64 i, bool on, float[n] v) => (bool more, float[n] w) {
            w = Add(v, one)
            least = ReduceMin <keepdims = 0> (w)
            more = Less(least, five)
        }>
    }"""
    numbers = {"zero": np.float32(0), "one": np.float32(1), "five": np.float32(5), "yes": np.True_}
    assert_runs_alike(model(tmp_path, text, **numbers), "tvm", tmp_path, {"x": normal(19)})


@pytest.mark.parametrize(
    ("to", "ops"), [("tflite", ("Acosh", "Asinh")), ("tvm", ("NonZero", "NonZero"))]
)
def test_every_op_that_a_runtime_cannot_take_is_named(to, ops, tmp_path):
    kind = "float[n]" if to == "tflite" else "int64[1, ?]"
    text = f"net (float[n] x) => ({kind} y, {kind} z) {{ y = {ops[0]}(x) z = {ops[1]}(x) }}"
    path = tmp_path / f"result{SUFFIXES[to]}"
    with pytest.raises(ConversionError) as caught:
        dltypes.convert_model(model(tmp_path, text), path, to=to)
    said = " ".join(finding.message for finding in caught.value.report.errors)
    assert all(op in said for op in ops)
    assert not path.exists()


@pytest.mark.parametrize("to", RUNNERS)
def test_another_device_is_an_error(to, tmp_path):
    source = model(tmp_path, "net (float[n] x) => (float[n] y) { y = Neg(x) }")
    with pytest.raises(dltypes.DLTypesError, match="cuda"):
        dltypes.convert_model(source, tmp_path / f"result{SUFFIXES[to]}", to=to, device="cuda")


@pytest.mark.full
@pytest.mark.parametrize("to", RUNNERS)
def test_minilm_is_within_1e_4(to, tmp_path):
    from tests.support import published

    ids = np.random.default_rng(0).integers(1000, 20000, (6, 19))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    feeds["attention_mask"][0, 15:] = 0
    source = published.minilm()
    assert_runs_alike(source, to, tmp_path, feeds)


@pytest.mark.full
@pytest.mark.parametrize("how", ["none", "add", "mul", "max"])
def test_tvm_scatters_only_into_the_named_rows(how, tmp_path):
    text = f"""net (float[4, n] x, float[2, n] new) => (float[4, n] y) {{
        y = ScatterND <reduction = "{how}"> (x, rows, new)
    }}"""
    source = model(tmp_path, text, rows=np.int64([[3], [1]]))
    assert_runs_alike(source, "tvm", tmp_path, {"x": normal(4, 19), "new": normal(2, 19) + 1})
