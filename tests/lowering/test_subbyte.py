"""Dtypes under 8 bits inside a model, which every target holds in a wider one."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import dltypes
from tests.lowering.graphs import RANDOM, model_of

f32 = np.float32


def converted(model, to, x):
    function = dltypes.convert_model(model, to=to, verify=False).model
    return dltypes.convert(function(dltypes.convert(x, to))[0], "numpy")


@pytest.mark.parametrize("to", ["tensorflow", "jax", pytest.param("torch", marks=pytest.mark.full)])
def test_fake_quantization_to_int4_is_as_in_onnx_runtime(to):
    model = model_of(
        """g (float[n, 40] x) => (float[n, 4] y) { q = QuantizeLinear(x, step, zero)
            a = DequantizeLinear(q, step, zero) b = DequantizeLinear(w, step) y = MatMul(a, b) }""",
        opset=21, step=f32(0.25), zero=np.array(-2, ml_dtypes.int4),
        w=RANDOM.integers(0, 16, (40, 4)).astype(ml_dtypes.uint4),
    )  # fmt: skip
    x = RANDOM.standard_normal((3, 40), f32) * 2
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"x": x}
    )
    np.testing.assert_array_equal(converted(model, to, x), expected)


def there_and_back(source, code):
    text = f"g ({source}[n] x) => (float[n] y) {{ a = Cast<to = {code}>(x) y = Cast<to = 1>(a) }}"
    return model_of(text, opset=23)


def test_a_cast_to_float4_rounds_as_ml_dtypes_does():
    x = np.append(np.arange(-8, 8, 0.125, f32), f32([np.inf, -np.inf, 0.2501, 4.999]))
    expected = x.astype(ml_dtypes.float4_e2m1fn).astype(f32)
    np.testing.assert_array_equal(converted(there_and_back("float", 23), "tensorflow", x), expected)


@pytest.mark.parametrize("code", [21, 22])
def test_a_cast_of_integers_to_4_bits_keeps_the_low_ones(code):
    x, model = np.arange(-40, 40) + (3 << 33), there_and_back("int64", code)
    expected = (x + 8) % 16 - 8 if code == 22 else x % 16
    np.testing.assert_array_equal(converted(model, "tensorflow", x), expected)
