"""What `check` does where the proof stops, and limits that are none."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import dltypes
from tests.support.graphs import parsed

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
