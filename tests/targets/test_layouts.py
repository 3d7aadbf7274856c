"""`convert --channels-last`. The oracle is the source, with NumPy's transposes around it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dltypes import DLTypesError, convert_model
from tests.support.graphs import parsed

IMAGE, LAST, FIRST = "float[n, 3, h, w] x", (0, 2, 3, 1), (0, 3, 1, 2)
CONV = "y = Conv(x, W(5, 3, 2, 2))"
X = np.random.default_rng(0).random((8, 3, 4, 6), "f4")


def output(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def transposes(model):
    return sum(node.op_type == "Transpose" for node in model.graph.node)


def test_inputs_and_outputs_get_the_layout_and_keep_their_names_and_limits():
    source = parsed(IMAGE, CONV, opset=18)
    done = convert_model(
        source,
        to="onnx",
        channels_last=["x", "y"],
        inputs={"x": "float32[batch, 3, rows, 6]"},
        require="rows <= 40",
        data={"x": X},
    )
    assert str(done.signature.inputs["x"]) == "float32[batch, rows, 6, 3]"
    assert str(done.signature.outputs["y"]) == "float32[batch, rows - 1, 5, 5]"
    assert any("rows <= 40" in limit for limit in done.report.models[0].constraints)
    assert done.report.models[0].comparisons[0].data == "`data`"
    expected = output(source, X).transpose(LAST)
    np.testing.assert_allclose(output(done.model, X.transpose(LAST).copy()), expected, rtol=1e-5)


def test_data_in_the_new_layout_is_refused_with_the_transpose_to_apply():
    with pytest.raises(DLTypesError, match=r"array.transpose\(0, 3, 1, 2\)"):
        convert_model(
            parsed(IMAGE, CONV), to="onnx", channels_last="x", data={"x": X.transpose(LAST)}
        )


def test_transposes_that_undo_each_other_are_dropped():
    body = """a = Transpose<perm = [0, 2, 3, 1]>(x) b = MatMul(a, W(3, 2))
        y = Transpose<perm = [0, 3, 1, 2]>(b)"""
    source = parsed(IMAGE, body)
    done = convert_model(source, to="onnx", channels_last=("x", "y"))
    assert transposes(done.model) == 0
    assert [f.where for f in done.report.findings if f.code == "layout-assumed"] == ["x", "y"]
    expected = output(source, X).transpose(LAST)
    np.testing.assert_allclose(output(done.model, X.transpose(LAST).copy()), expected, rtol=1e-5)


def test_a_tensor_that_has_its_channels_last_is_left_as_it_is():
    body = """s = Mul(x, 0.5) a = Transpose<perm = [0, 3, 1, 2]>(s) b = Conv(a, W(5, 3, 1, 1))
        c = Transpose<perm = [0, 2, 3, 1]>(b) y = Relu(c)"""
    source = parsed("float[n, h, w, 3] x", body)
    done = convert_model(source, to="onnx", channels_last=("x", "y"))
    assert [f.code for f in done.report.findings] == ["layout-kept"] * 2
    assert str(done.signature.inputs["x"]) == "float32[n, h, w, 3]"


def test_an_image_with_no_batch_axis_has_its_channels_in_front():
    source = parsed("float[3, 4, 6] x", "a = Unsqueeze(x, [0]) y = Conv(a, W(5, 3, 2, 2))")
    result = convert_model(source, to="onnx", channels_last="x").model
    np.testing.assert_allclose(output(result, X[0].transpose(1, 2, 0).copy()), output(source, X[0]))


@pytest.mark.parametrize(
    ("names", "words"), [("z", "no input or output `z`"), ("y", "3 axes or more"), ([0], "names")]
)
def test_a_name_that_is_no_image_is_refused(names, words):
    with pytest.raises(DLTypesError, match=words):
        convert_model(parsed(IMAGE, "y = Flatten(x)"), to="onnx", channels_last=names)


def test_a_module_built_from_onnx_gets_the_layout():
    source = parsed(IMAGE, CONV, opset=18)
    module = convert_model(source, to="torch", channels_last="x").model
    (actual,) = module(torch.from_numpy(X.transpose(LAST).copy()))
    np.testing.assert_allclose(actual.detach().numpy(), output(source, X), rtol=1e-5)


def test_a_module_gets_the_layout_and_the_opset_in_one_conversion():
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.GELU()).eval()
    done = convert_model(
        net,
        to="onnx",
        inputs={"input": "float32[n, 3, 4, 6]"},
        channels_last=["input", "output_0"],
        opset=13,
    )
    assert done.model.opset_import[0].version == 13
    session = onnxruntime.InferenceSession(done.model.SerializeToString())
    (actual,) = session.run(None, {"input": X.transpose(LAST).copy()})
    expected = net(torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(actual.transpose(FIRST), expected, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_tflite_file_needs_no_transpose(dtype, tmp_path, run):
    from ai_edge_litert.interpreter import Interpreter

    onnx.save(source := parsed("float[1, 3, 4, 6] x", CONV, opset=18), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=X)
    flags = ["--channels-last", "x", "--channels-last", "y", "--data", tmp_path / "d.npz"]
    flags += ["--dtype", dtype] if dtype else []
    done = run("convert", tmp_path / "m.onnx", path := tmp_path / "m.tflite", *flags)
    assert done.exit_code == 0, done.output
    interpreter = Interpreter(str(path))
    assert "TRANSPOSE" not in {op["op_name"] for op in interpreter._get_ops_details()}
    actual = interpreter.get_signature_runner()(x=X[:1].transpose(LAST).copy())["y"]
    np.testing.assert_allclose(
        actual.transpose(FIRST), output(source, X[:1]), 0.03 if dtype else 1e-5
    )
