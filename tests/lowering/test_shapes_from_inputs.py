"""One converted model is right for every value of an input that decides a shape."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch

import dltypes
from tests.lowering.graphs import RANDOM, model_of

LOWEST, HIGHEST = -(2**63), 2**63 - 1
ONE = "one = Constant<value_ints = [1]>()"
# name: the nodes, the rank of `y`, and values of `s`. `x` is float[n, 6], with n = 4.
CASES = {
    "reshape": ("y = Reshape(x, s)", 2, [[3, 8], [-1, 2], [2, -1], [0, -1], [-1, 0], [0, 0]]),
    "reshape to one dim": ("y = Reshape(x, s)", 1, [[24], [-1]]),
    "reshape to more dims": ("y = Reshape(x, s)", 3, [[0, -1, 2], [1, 1, -1], [2, 0, 2]]),
    "reshape with zeros": ("y = Reshape<allowzero = 1>(x, s)", 2, [[-1, 12], [24, 1]]),
    "reshape of nothing": (
        f"{ONE} e = Slice(x, one, one) y = Reshape<allowzero = 1>(e, s)", 2, [[5, 0], [-1, 3]],
    ),
    "reshape and go on": (
        "r = Reshape(x, s) t = Transpose(r) p = MatMul(r, t) y = Softmax(p)", 2, [[-1, 2], [1, -1]],
    ),
    "expand": ("y = Expand(x, s)", 3, [[2, 4, 6], [3, 1, 1], [1, 1, 6], [0, 4, 1]]),
    "expand a dim of 1": (
        f"{ONE} m = ReduceMax(x, one) y = Expand(m, s)", 2, [[1, 5], [4, 1], [1, 0]],
    ),
    "fill": ("y = ConstantOfShape(s)", 2, [[2, 3], [0, 1], [1, 1]]),
    "tile": ("y = Tile(x, s)", 2, [[2, 3], [1, 1], [0, 2]]),
    "slice": (
        "a, b = Split<num_outputs = 2>(s) y = Slice(x, a, b)", 2,
        [[1, 3], [-3, -1], [3, 1], [0, HIGHEST], [LOWEST, 2], [HIGHEST, LOWEST]],
    ),
    "slice backwards": (
        f"{ONE} m = Constant<value_ints = [-2]>() a, b = Split<num_outputs = 2>(s)"
        " y = Slice(x, a, b, one, m)", 2,
        [[4, 0], [-1, LOWEST], [HIGHEST, -3], [1, 3], [-1, HIGHEST]],
    ),
    "pad": ("y = Pad(x, s)", 2, [[1, 0, 2, 3], [0, 0, 0, 0], [-1, 2, 0, -3]]),
    "reflect": ('y = Pad<mode = "reflect">(x, s)', 2, [[1, 0, 2, 3], [0, 0, 0, 0], [-1, 2, 0, -1]]),
    "split": ("a, y = Split<axis = 1>(x, s)", 2, [[2, 4], [0, 6], [6, 0], [5, 1]]),
    "top": ("y, i = TopK(x, s)", 2, [[2], [1], [6], [0]]),
    "range": (
        "d = Constant<value_int = 2>() p, q = Split<num_outputs = 2>(s) a = Squeeze(p)"
        " b = Squeeze(q) r = Range(a, b, d) y = Cast<to = 1>(r)", 1, [[0, 5], [-3, -2], [4, 1]],
    ),
    "one hot": (
        "v = Constant<value_floats = [0.0, 1.0]>() i = Cast<to = 7>(x) y = OneHot(i, s, v)", 3,
        [[3], [1]],
    ),
    "resize": ('y = Resize<mode = "linear">(x, , , s)', 2, [[8, 3], [4, 6], [1, 1]]),
    "crop or pad": ("y = CenterCropPad(x, s)", 2, [[2, 9], [4, 6], [7, 1]]),
}  # fmt: skip
QUICK = ("reshape", "slice")


def loaded(model, to, folder):
    path = folder / {"torch": "model.pt2", "tensorflow": "model"}[to]
    dltypes.convert_model(model, path, to=to, verify=False)
    if to == "torch":
        module = torch.export.load(path).module()
        return lambda x, s: module(torch.from_numpy(x), torch.from_numpy(s))["y"]
    module = tf.saved_model.load(str(path))
    return lambda x, s: module(x, s)[0]


def live(model, to, folder):
    function = dltypes.convert_model(model, to=to, verify=False).model
    return lambda x, s: function(*([x, s] if to == "jax-x64" else dltypes.convert([x, s], to)))[0]


@pytest.mark.parametrize(
    ("to", "convert"),
    [
        ("torch", live),
        ("tensorflow", live),
        pytest.param("jax-x64", live, marks=pytest.mark.full),
        pytest.param("torch", loaded, marks=pytest.mark.full),
        pytest.param("tensorflow", loaded, marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in CASES]
)
def test_each_value_gives_what_onnx_runtime_gives(name, to, convert, tmp_path):
    nodes, rank, values = CASES[name]
    ports = f"(float[n, 6] x, int64[{len(values[0])}] s) => (float[{', '.join('?' * rank)}] y)"
    model = model_of(f"g {ports} {{ {nodes} }}")
    function, x = convert(model, to, tmp_path), RANDOM.standard_normal((4, 6), np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for s in np.array(values):
        (expected,) = session.run(None, {"x": x, "s": s})
        actual = dltypes.convert(function(x, s), "numpy")
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=str(s), strict=True)


@pytest.mark.parametrize("to", ["torch", "tensorflow"])
def test_a_shape_that_does_not_fit_is_an_error(to):
    model = model_of("g (float[n, 6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    function = live(model, to, None)
    for s in ([5, -1], [-1, -1], [-2, -12], [-2, 12], [3, 3]):
        with pytest.raises((RuntimeError, tf.errors.InvalidArgumentError)):
            function(np.ones((4, 6), np.float32), np.array(s))
