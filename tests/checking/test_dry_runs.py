"""What `check` does where the proof stops, and limits that are none."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import dltypes
from tests.support.graphs import parsed
from tests.support.releases import since

SHRUNK = "r = Resize(x, , [1.0, 1.0, 0.7, 0.7])"
CONTRACT = 'version = 1\nrequire = ["h >= 2", "w >= 2"]\n[inputs]\nx = "float32[1, 3, h, w]"\n'


def saved(tmp_path, inputs, body, outputs=None):
    onnx.save(parsed(inputs, body, outputs, opset=18), path := tmp_path / "m.onnx")
    return path


def test_an_unproved_graph_that_fails_within_its_contract_is_an_error(tmp_path, write):
    body = f"{SHRUNK} f = Flatten(r) y = MatMul(f, W(147, 4))"
    path = saved(tmp_path, "float[1, 3, h, w] x", body, "float[1, 4] y")
    (error,) = dltypes.check(path, against=write("c.toml", CONTRACT)).errors
    assert (error.code, error.confirmed) == ("dim-range", True)
    x = np.ones((1, 3, error.witness["h"], error.witness["w"]), np.float32)
    with pytest.raises(Exception, match="MatMul"):
        onnxruntime.InferenceSession(path).run(None, {"x": x})


def test_its_healthy_twin_is_tested_and_a_stronger_verdict_can_be_demanded(tmp_path, write, run):
    body = f"{SHRUNK} y = GlobalAveragePool(r)"
    path = saved(tmp_path, "float[1, 3, h, w] x", body, "float[1, 3, 1, 1] y")

    def check(*options):
        result = run("check", path, "--format", "json", *options)
        return result.exit_code, json.loads(result.stdout)["models"][0]["verdict"]

    against = "--against", write("c.toml", CONTRACT)
    assert check() == (0, "unchecked")
    assert check("--min-verdict", "tested") == (1, "unchecked")
    assert check(*against, "--min-verdict", "tested") == (0, "tested")
    assert check(*against, "--min-verdict", "proved") == (1, "tested")


@pytest.mark.parametrize(
    ("width", "end", "limits"),
    [(2, 10**9, ()), (1 << 20, 1 << 21, ()), (2, 1 << 21, ("n <= 2097152",))],
    ids=["to the end", "beyond any real tensor", "real"],
)
def test_a_limit_is_reported_only_if_a_real_tensor_reaches_it(width, end, limits, tmp_path):
    body = f"a = Slice(x, [0], [{end}], [0]) s = Shape(x) y = Reshape(a, s)"
    path = saved(tmp_path, f"float[n, {width}] x", body, f"float[n, {width}] y")
    assert dltypes.check(path).models[0].constraints == limits


def test_a_dim_that_is_named_by_a_number_is_that_size(tmp_path):
    model = parsed("float[n, heads, 4] x", "y = Reshape(x, [0, 8])", "float[n, 8] y", opset=18)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "2"
    assert str(dltypes.signature(model).inputs["x"]) == "float32[n, 2, 4]"
    assert dltypes.check(model, strict=True).ok


def fails_in_onnxruntime(model):
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString())
        session.run(None, {x.name: np.ones(x.shape, np.float32) for x in session.get_inputs()})
    except Exception:
        return True
    return False


@pytest.mark.parametrize("rows", [1, 4])
@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_a_mask_that_only_onnxruntime_does_not_broadcast(rows):
    inputs = f"float[2, 2, 4, 8] q, float[2, 1, {rows}, 4] m"
    model = parsed(inputs, "y = Attention(q, q, q, m)", "float[2, 2, 4, 8] y")
    fails = fails_in_onnxruntime(model)
    assert fails == (rows == 1)
    assert [f.code for f in dltypes.check(model).findings] == ["runtime-unsupported"] * fails
    assert dltypes.check(model, target="onnxruntime-cpu").ok != fails


@pytest.mark.parametrize("packed", [0, 1])
def test_packed_rows_may_be_longer_than_the_rotary_table(packed):
    body = f"""p = Unsqueeze([0, 1, 2, 0, 1, 2], [0])
        y = com.microsoft.RotaryEmbedding<is_packed_batching={packed}>(x, p, W(4, 4), W(4, 4))"""
    model = parsed("float[1, 6, 32] x", body, "float[1, 6, 32] y")
    assert dltypes.check(model).ok == bool(packed) != fails_in_onnxruntime(model)


@pytest.mark.parametrize(("width", "transposed"), [(16, 1), (32, 0), (32, 1), (16, 0)])
def test_a_4_bit_weight_is_multiplied_as_its_attribute_says(width, transposed):
    body = f"""f = Mul(W(256), 0.0) b = Cast<to=2>(f) y = com.microsoft.MatMulBnb4
        <K=16, N=32, block_size=16, quant_type=1, transB={transposed}>(x, b, W(32))"""
    model = parsed(f"float[2, {width}] x", body, "float[2, ?] y")
    assert dltypes.check(model).ok != fails_in_onnxruntime(model)


@pytest.mark.parametrize("window", [8, 9])
@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_a_sliding_cache_keeps_its_size_and_must_hold_a_window(window):
    body = f"""l = Cast<to=6>([19]) t = Cast<to=6>(20) y, a, b = com.microsoft.GroupQueryAttention
        <num_heads=4, kv_num_heads=2, sliding_window_cache=1, local_window_size={window}>
        (q, k, k, c, c, l, t)"""
    inputs = "float[1, 1, 64] q, float[1, 1, 32] k, float[1, 2, 8, 16] c"
    model = parsed(inputs, body, "float[1, 1, 64] y, float[1, 2, 8, 16] a, float[1, 2, 8, 16] b")
    assert dltypes.check(model).ok == (window == 8) != fails_in_onnxruntime(model)
