"""What `inspect` shows is held to what ONNX Runtime computes with it."""

import json
import tomllib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import dltypes
from dltypes import Quantization, check, dequantize, quantize, signature
from tests.support.graphs import parsed
from tests.support.releases import since, tensor_proto

RNG = np.random.default_rng(0)


def constant(name, values, dtype):
    return tensor_proto(np.array(values, dltypes.dtype(dtype).to("numpy")), name)


def with_constants(model, *constants):
    model.graph.initializer.extend(constants)
    return model


def integer_model(scale=0.25):
    body = "f = DequantizeLinear(x, s, z) g = Relu(f) y = QuantizeLinear<axis = -1>(g, t, u)"
    return with_constants(
        parsed("uint8[n, 2] x", body, "int8[n, 2] y"),
        constant("s", scale, "float32"),
        constant("z", 100, "uint8"),
        constant("t", [0.3, 0.7], "float32"),
        constant("u", [-3, 4], "int8"),
    )


def test_the_shown_values_are_those_that_the_model_computes_with(write):
    path = write("m.onnx", integer_model().SerializeToString())
    found, x = signature(path), RNG.integers(0, 256, (50, 2), np.uint8)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    expected = quantize(np.maximum(dequantize(x, found.inputs["x"]), 0), found.outputs["y"])
    np.testing.assert_array_equal(y, expected)
    assert found == signature(integer_model())


def test_inspect_shows_them_and_a_contract_pins_them(write, run, validate):
    path = write("m.onnx", integer_model().SerializeToString())
    assert "uint8[n, 2], scale 0.25, zero_point 100" in run("inspect", path).stdout
    stored = validate("signature", json.loads(run("inspect", path, "--format", "json").stdout))
    assert (stored["outputs"][0]["zero_point"], stored["outputs"][0]["axis"]) == ([-3, 4], 1)
    contract = write("c.toml", run("inspect", path, "--contract").stdout)
    validate("contract", tomllib.loads(contract.read_text()))
    assert check(path, against=contract, strict=True).ok
    changed = write("new.onnx", integer_model(scale=0.5).SerializeToString())
    for old in (contract, path):
        assert [e.code for e in check(changed, against=old).errors] == ["quantization-mismatch"]


@pytest.mark.filterwarnings("error::dltypes.LossWarning")
@pytest.mark.full
@pytest.mark.parametrize("to", ["onnx", "torch", "jax", "tensorflow"])
def test_a_quantized_interface_converts_as_any_other(to):
    assert dltypes.convert_model(integer_model(), to=to).report.ok


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_weights_from_onnx_runtimes_quantizer_dequantize_to_the_originals(form, tmp_path):
    model = parsed("float[1, 3, 5, 4] x", "c = Conv(x, W(300, 3, 1, 1)) y = MatMul(c, W(4, 6))")
    model = onnx.shape_inference.infer_shapes(model)
    del model.opset_import[1:]

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": RNG.random((1, 3, 5, 4), np.float32)}])

        def get_next(self):
            return next(self.left, None)

    originals = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    path, form = tmp_path / "m.onnx", quantization.QuantFormat[form]
    onnx.save(model, path)
    quantization.quantize_static(path, path, Samples(), form, per_channel=True)
    stored = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    model = onnx.load(path)
    for tensor in model.graph.initializer:  # Only raw data is moved to another file.
        tensor.CopyFrom(tensor_proto(stored[tensor.name], tensor.name))
    onnx.save(model, path, save_as_external_data=True, location="w", size_threshold=0)
    for axis, (name, original) in enumerate(originals.items()):
        spec = signature(path).parameters[f"{name}_quantized"]
        assert spec.quantization.axis == axis
        real = dequantize(stored[f"{name}_quantized"], spec)
        np.testing.assert_allclose(real, original, atol=max(spec.quantization.scale) * 0.51)
    path.with_name("w").unlink()
    assert signature(path).parameters["c0_quantized"].quantization is None


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    ("stored", "real", "zeros"),
    [
        ("int4", "float16", (-8, 7, -1)),
        ("uint4", "bfloat16", (0, 15, 3)),
        pytest.param("int2", "float32", (-2, 1, 0), marks=since("onnx", "1.20", "int2")),
        ("int16", "float32", (-300, 0, 9)),
        ("float8_e4m3fn", "float16", (0, 0, 0)),
    ],
)
def test_every_way_to_store_them_is_read(stored, real, zeros, raw):
    scales, model = (0.5, 0.375, 3.0), parsed("int8[n, 3] x", "y = DequantizeLinear(x, s, z)")
    model.graph.input[0].type.tensor_type.elem_type = dltypes.dtype(stored).to("onnx")
    for name, values, dtype in (("s", scales, real), ("z", zeros, stored)):
        typed = helper.make_tensor(name, dltypes.dtype(dtype).to("onnx"), [3], values)
        model.graph.initializer.append(constant(name, values, dtype) if raw else typed)
    assert signature(model).inputs["x"].quantization == Quantization(scales, zeros, 1)


HALF = Quantization((0.5,), (0,))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Constant<value_float = 0.5>() y = DequantizeLinear(x, s)", HALF),
        ("s = Constant<value = float {0.5}>() t = Identity(s) y = DequantizeLinear(x, t)", HALF),
        ("t = Transpose(x) y = DequantizeLinear(t, 0.5)", HALF),
        ("a = DequantizeLinear(x, 0.5) y = DequantizeLinear(x, 0.5)", HALF),
        ("a = DequantizeLinear(x, 0.5) y = DequantizeLinear(x, 0.25)", None),
        ("a = DequantizeLinear(x, 0.5) y = DequantizeLinear(x, given)", None),
        ("t = Transpose(x) y = DequantizeLinear(t, [0.5, 0.25])", None),
        ("y = DequantizeLinear<block_size = 2>(x, W(2, 1))", None),
        ("y = DequantizeLinear<axis = 5>(x, [0.5, 0.25])", None),
        ("y = DequantizeLinear(x, [0.5, 0.25, 1.0])", None),
        ("y = DequantizeLinear(x, -0.5)", None),
        ("y = DequantizeLinear(x)", None),
    ],
)
def test_only_what_is_certain_is_shown(body, expected):
    model = parsed("int8[2, 2] x, float given", body)
    assert signature(model).inputs["x"].quantization == expected
