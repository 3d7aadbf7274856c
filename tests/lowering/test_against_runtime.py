"""Corners of ops, and what exporters write, traced with symbolic dims and run at several sizes."""

import jax
import numpy as np
import onnxruntime
import pytest
import torch

import dltypes
from dltypes.lowering.program import Program
from dltypes_jax.primitives import JaxPrimitives
from dltypes_torch.primitives import TorchPrimitives
from tests.lowering.graphs import ints, model_of
from tests.lowering.test_graphs import results_of
from tests.support.releases import since

RANDOM = np.random.default_rng(0)
SIZES = ({"n": 1, "m": 4}, {"n": 5, "m": 10}, {"n": 3, "m": 15})
f32 = np.float32

TRACED = {
    "fractions of sizes": model_of(
        "g (float[n, m] x) => (float[?] a, float[?] b, float[?] c, float[?] d) {"
        "s = Shape<start=1>(x) f = Cast<to=1>(s)"
        "p = Mul(f, most) i = Cast<to=7>(p) a = ConstantOfShape(i)"
        "q = Div(f, three) r = Add(q, one) u = Ceil(r) j = Cast<to=7>(u) b = ConstantOfShape(j)"
        "v = Mul(some, f) w = Floor(v) k = Cast<to=7>(w) c = ConstantOfShape(k)"
        "z = Mod<fmod=1>(f, three) l = Cast<to=7>(z) d = ConstantOfShape(l)}",
        most=f32(0.7), some=f32(1.2), three=f32(3), one=f32(1),
    ),
    "a huge float chosen by a size": model_of(
        "g (float[n, m] x) => (float[2] y) {s = Shape(x) c = Greater(s, four)"
        "low = Constant<value_float=-3.0e38>() zero = Constant<value_float=0.0>()"
        "y = Where(c, low, zero)}",
        four=np.int64(4),
    ),
    "flattening what was cut": model_of(
        "g (float[n, m, m] x) => (float[n, ?] a, float[n, ?, ?] b) {c = Slice(x, twos, far, axes)"
        "a = Reshape(c, rows) s = Shape(c) b = Reshape(a, s)}",
        twos=ints(1, 2), far=ints(2**63 - 1, 2**63 - 1), axes=ints(1, 2), rows=ints(0, -1),
    ),
    "the skips of a U-Net": model_of(
        "g (float[n, 1, m] x) => (float[n, 3, m] y) {"
        "p = MaxPool<kernel_shape=[2], strides=[2]>(x) s = Shape(x)"
        'r = Resize<mode="linear">(p, "", "", s) t = ConvTranspose<strides=[2]>(p, w)'
        "h = Div(s, two) e = Mul(h, two) d = Sub(s, e) last = Mul(d, only)"
        "pads = Concat<axis=0>(none, last) u = Pad(t, pads) y = Concat<axis=1>(x, r, u)}",
        w=(1, 1, 2), two=ints(2), only=ints(0, 0, 1), none=ints(0, 0, 0),
    ),
    "sampling": model_of(
        "g (float[1, 2, n, m] x) => (float[1, 2, n, m] a, float[1, 2, n, m] b) {"
        "grid = Transpose<perm=[0, 2, 3, 1]>(x) a = GridSample(x, grid)"
        'b = GridSample<mode="nearest", padding_mode="reflection", align_corners=1>(x, grid)}'
    ),
    "spectra": model_of(
        "g (float[n, m, 1] x) => (float[n, ?, 2] a, float[n, ?, 3, 2] b) {"
        "a = DFT<onesided=1>(x) b = STFT(x, hop, window)}",
        hop=np.int64(3), window=(4,),
    ),
}  # fmt: skip

CORNERS = {
    "a backward slice to the largest integer": model_of(
        "g (float[5] x) => (float[?] y) {y = Slice(x, back, far, zero, back)}",
        back=ints(-2), far=ints(2**63 - 1), zero=ints(0),
    ),
    "a scale that adds no element": model_of(
        'g (float[1, 8] x) => (float[1, 8] y) {y = Resize<mode="linear">(x, "", scales)}',
        scales=f32([1, 1.1]),
    ),
    "a crop": model_of(
        'g (float[5, 6] x) => (float[?, ?] y) {y = Resize<mode="linear", extrapolation_value=7.0,'
        'coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", new)}',
        roi=f32([-0.1, 0.2, 0.8, 1.1]), new=ints(4, 9),
    ),
    "ceil_mode without pads": model_of(
        "g (float[1, 1, 4] x) => (float[1, 1, ?] y) {"
        'y = MaxPool<kernel_shape=[3], strides=[3], auto_pad="VALID", ceil_mode=1>(x)}'
    ),
    "a transposed kernel shorter than its stride": model_of(
        "g (float[1, 1, 4] x) => (float[1, 1, ?] y) {"
        'y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)}',
        w=(1, 1, 2),
    ),
    "an empty sequence in a batch": model_of(
        "g (float[3, 2, 1] x) => (float[3, 1, 2, 2] y, float[1, 2, 2] h) {"
        'y, h = GRU<hidden_size=2>(x, w, r, "", lengths, first)}',
        w=(1, 6, 1), r=(1, 6, 2), lengths=np.int32([2, 0]), first=(1, 2, 2),
    ),
    "a loop that only its body ends": model_of(
        'g (float[2] x) => (float[2] y) {y = Loop("", "", x) <body = b '
        "(int64 i, bool on, float[2] v) => (bool still, float[2] new) {"
        "new = Add(v, v) still = Less(i, three)}>}",
        three=np.int64(3),
    ),
    "determinants": model_of("g (float[3, 5, 5] x) => (float[3] y) {y = Det(x)}"),
    "overlapping columns": model_of(
        "g (float[2, 8, 9] x) => (float[2, 2, 5, 4] y) {"
        "y = Col2Im<strides=[2, 1], pads=[1, 0, 0, 1], dilations=[1, 2]>(x, image, block)}",
        image=ints(5, 4), block=ints(2, 2),
    ),
    "the largest of nothing": model_of("g (float[2, 0] x) => (float[2, 0] y) {y = Hardmax(x)}"),
}  # fmt: skip


def input_of(model, sizes):
    (spec,) = dltypes.signature(model).inputs.values()
    return RANDOM.standard_normal([sizes.get(str(dim), dim) for dim in spec.shape], f32)


def run_eagerly(model, primitives, native, x):
    program = Program(model)
    weights = {name: native(array) for name, array, _ in program.weights()}
    return program.run(primitives, [native(x)], weights)


def assert_as_in_onnx_runtime(results, model, x):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(actual), wanted, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("to", ["torch", "tensorflow"])
@pytest.mark.parametrize("name", TRACED)
def test_a_traced_graph_is_right_at_other_sizes(name, to):
    result = dltypes.convert_model(TRACED[name], to=to, verify=False)
    assert [f.message for f in result.report.findings if f.code == "eager-only"] == []
    for x in (input_of(TRACED[name], sizes) for sizes in SIZES):
        assert_as_in_onnx_runtime(results_of(result.model, to, [x]), TRACED[name], x)


PRODUCTS = since("jax", "0.10", "bounds on products of dims")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=PRODUCTS if n == "flattening what was cut" else ()) for n in TRACED],
)
def test_a_jax_export_with_symbolic_dims_is_right(name):
    model = TRACED[name]
    (spec,) = dltypes.signature(model).inputs.values()
    shape = jax.export.symbolic_shape(", ".join(map(str, spec.shape)), constraints=["m >= 4"])
    function = jax.jit(lambda x: run_eagerly(model, JaxPrimitives(), jax.numpy.asarray, x))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(shape, f32))
    for x in (input_of(model, sizes) for sizes in SIZES[1:]):
        assert_as_in_onnx_runtime(exported.call(x), model, x)


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_of_an_op_is_as_in_onnx_runtime(name):
    x = input_of(CORNERS[name], {})
    results = run_eagerly(CORNERS[name], TorchPrimitives(torch.zeros(())), torch.tensor, x)
    assert_as_in_onnx_runtime(results, CORNERS[name], x)


def test_resizing_a_long_axis_does_not_overflow_in_32_bit_jax():
    model = model_of(
        'g (float[1, 160000] x) => (float[1, ?] y) {y = Resize<mode="linear">(x, "", "", new)}',
        new=ints(1, 40000),
    )
    x = input_of(model, {})
    function = jax.jit(dltypes.convert_model(model, to="jax", verify=False).model)
    assert_as_in_onnx_runtime(function(x), model, x)
