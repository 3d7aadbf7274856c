"""JAX and TensorFlow keep the channels last from one convolution to the next."""

import jax
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from onnx import numpy_helper

import dltypes
from tests.lowering.graphs import RANDOM, ints, model_of

f32 = np.float32
NETWORK = model_of(
    """g (float[n, 3, 9, 8] x) => (float[n, 8, ?, ?] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
        b = BatchNormalization(a, gain, bias, bias, gain)
        c = Relu(b) d = MaxPool<kernel_shape = [3, 2], pads = [1, 0, 0, 1]>(c)
        e = Conv<pads = [0, 1, 2, 0], group = 2>(d, second) f = GlobalAveragePool(e) g = Sigmoid(f)
        h = Mul(e, g) i = InstanceNormalization(h, gain, bias) j = PRelu(i, slope)
        k = Slice(j, start, end, axes, steps) l = Slice(d, start, end, axes, steps)
        m = Concat<axis = 1>(k, l) o = Resize(m, "", scales)
        y = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(o) }""",
    first=(4, 3, 3, 3), second=(4, 2, 3, 2), bias=(4,), gain=f32([1, 2, 3, 4]), slope=(4, 1, 1),
    start=ints(1, -1), end=ints(6, 0), axes=ints(2, 3), steps=ints(1, -2), scales=f32([1, 1, 2, 3]),
)  # fmt: skip
X = RANDOM.standard_normal((2, 3, 9, 8), f32)


def in_onnx_runtime(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def test_jax_transposes_only_the_input_and_the_output():
    result = dltypes.convert_model(NETWORK, to="jax", verify=False)
    traced = jax.jit(result.model).trace(X, params=result.params)
    moved = (
        each.invars[0].aval.shape
        for each in traced.jaxpr.eqns
        if "transpose" in str(each.primitive)
    )
    assert len([shape for shape in moved if sum(size > 1 for size in shape) > 1]) == 2
    (y,) = traced.lower().compile()(X, params=result.params)
    np.testing.assert_allclose(y, in_onnx_runtime(NETWORK, X), 1e-4, 1e-4)


def test_tensorflow_transposes_only_the_input_and_the_output():
    model = dltypes.convert_model(NETWORK, to="tensorflow", verify=False).model
    ops = model.function.get_concrete_function().graph.get_operations()
    moved = (op.inputs[0].shape for op in ops if op.type == "Transpose")
    assert len([shape for shape in moved if sum(size != 1 for size in shape) > 1]) == 2
    np.testing.assert_allclose(model(X)[0], in_onnx_runtime(NETWORK, X), 1e-4, 1e-4)


def test_jax_has_its_kernels_as_hwio_and_also_takes_those_of_onnx():
    text = "g (float[n, 3, 9, 8] x) => (float[n, ?, ?, ?] y) { a = Conv(x, cube) y = Conv(a, w) }"
    model = model_of(text, cube=(3, 3, 3, 3), w=(4, 3, 2, 1))
    result = dltypes.convert_model(model, to="jax", verify=False)
    assert result.params["w"].shape == result.signature.parameters["w"].shape == (2, 1, 3, 4)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for params in (result.params, stored):
        (y,) = jax.jit(result.model)(X, params=params)
        np.testing.assert_allclose(y, in_onnx_runtime(model, X), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "to", ["jax", "tensorflow", pytest.param("tflite", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("bound", [0, 1])
def test_an_exported_max_pool_loses_its_guard_and_keeps_a_nan(to, bound, tmp_path):
    """With another bound than 0, the same nodes are no guard."""
    window = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"
    model = model_of(
        f"""g (float[1, 3, 9, 8] x) => (float[1, 2, 5, 4] y) {{ c = Conv(x, w, b) r = Relu(c)
            p = MaxPool<{window}>(r) z = Clip(r, k, k)
            a = AveragePool<{window}>(z) y = Sub(p, a) }}""",
        w=np.ones((2, 3, 1, 1), f32), b=f32([0, 0]), k=f32(bound),
    )  # fmt: skip
    x = X[:1].copy()
    x[0, 0, 3, 3] = np.nan
    summed = torch.from_numpy(x).sum(1, keepdim=True).repeat(1, 2, 1, 1)
    expected = torch.nn.functional.max_pool2d(summed.relu(), 3, 2, 1).numpy() - bound
    if to == "tflite":
        result = dltypes.convert_model(model, tmp_path / "m.tflite", data={"x": x})
        assert result.report.ok
        return
    function = dltypes.convert_model(model, to=to, verify=False).model
    np.testing.assert_allclose(function(x)[0], expected, 1e-5, 1e-5)
    if to == "jax":
        assert ("reduce_window_sum" in str(jax.make_jaxpr(function)(x))) == bool(bound)


def test_a_max_pool_has_a_gradient_in_tensorflow():
    text = "g (float[1, 1, n] x) => (float[1, 1, ?] y) { y = MaxPool<kernel_shape = [2]>(x) }"
    function = dltypes.convert_model(model_of(text), to="tensorflow", verify=False).model
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant([[[1.0, 3, 2, 0]]]))
        (y,) = function(x)
    assert tape.gradient(y, x).numpy().ravel().tolist() == [0, 2, 1, 0]


@pytest.mark.full
@pytest.mark.parametrize("before", ["Mul(x, k)", "Neg(x)", "Transpose(x)", "MatMul(x, w)"])
def test_a_gelu_converts_to_litert_whatever_comes_before_it(before, tmp_path):
    text = f"g (float[n, 4] x) => (float[?, ?] y) {{ a = {before} g = Gelu(a) y = Mul(g, k) }}"
    assert dltypes.convert_model(
        model_of(text, k=f32(3), w=(4, 4)), tmp_path / "m.tflite"
    ).report.ok
