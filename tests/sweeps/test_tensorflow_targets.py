"""Each ONNX op is right at its edges in TensorFlow and in LiteRT, or is refused by name."""

import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import tensorflow as tf

import dltypes
from tests.lowering.graphs import model_of
from tests.sweeps.tensorflow_target_cases import CASES, NUMBERS
from tests.sweeps.tensorflow_targets import Sweep, trials_of

TRIALS = [trial for case in CASES for trial in trials_of(case)]
NAMES_AN_OP = re.compile(r"LiteRT has no builtin op for this use of TensorFlow's `\w+`")
_NO_SCATTER = r'"max"|"min"'
# The cases that TFLite is refused for. In the other dtypes, LiteRT lacks most ops.
REFUSED = {
    "float32": rf"A(cos|sin|tan)|Cosh|Sinh|Tan\(|fmod|to = 13|\[2, 2, 3\]|{_NO_SCATTER}",
    "int32": rf"Bitwise(And|Or)|to = 13|MatMul|Einsum|Range|{_NO_SCATTER}",
    "int64": rf'Bitwise(And|Or|Xor)|to = 13|MatMul|Einsum|Range|Pow|Arg|"mul"|{_NO_SCATTER}',
    "bool": "to = 13",
}
# dtype: cases that the converter or a kernel gets wrong, unless dltypes steps in.
SAMPLE = {
    "float32": r"= (Log|IsNaN|IsInf|Softplus|ReduceMax|Scan|ScatterND)\b.*[( ]a[,)]|Not\(p|Sqrt\(b"
    r"|Sigmoid\(a|Softmax\(a|Relu\([pq]"
    r"|(Max|Average)Pool<kernel_shape = \[3, 3|Conv<dilations = \[2, 2",
    "int32": r"Sin\(p",
    "int64": r"Div\(a, b",
}


def swept(to, trials, together):
    with Sweep(to) as sweep:
        waiting = iter(trials)
        while batch := [*islice(waiting, together)]:
            sweep.run(batch)
    assert [(t.case.nodes, t.dtype, why) for t, why in sweep.wrong.items()] == []
    return sweep.refused


@pytest.mark.full
@pytest.mark.parametrize("dtype", [*NUMBERS, "bool"])
def test_each_op_is_right_in_tensorflow(dtype):
    assert swept("tensorflow", [t for t in TRIALS if t.dtype == dtype], together=25) == {}


@pytest.mark.full
@pytest.mark.parametrize("dtype", REFUSED)
def test_each_op_is_right_in_litert_but_for_those_listed_as_refused(dtype):
    trials = [t for t in TRIALS if t.dtype == dtype]
    listed = [t for t in trials if re.search(REFUSED[dtype], t.case.nodes)]
    assert swept("tflite", [t for t in trials if t not in listed], together=20) == {}
    refused = swept("tflite", listed, together=1)
    assert [t.case.nodes for t in listed if not NAMES_AN_OP.match(refused.get(t, ""))] == []


@pytest.mark.full
@pytest.mark.listed
@pytest.mark.parametrize("dtype", [dtype for dtype in NUMBERS if dtype not in REFUSED])
def test_each_op_in_another_dtype_is_right_in_litert_or_refused_by_name(dtype, refusals):
    trials, counts = {}, Counter()
    for trial in (t for t in TRIALS if t.dtype == dtype):
        name = " ".join(trial.case.nodes.split()) + (", dynamic" if trial.is_dynamic else "")
        counts[name] += 1
        trials[name if counts[name] == 1 else f"{name}, case {counts[name]}"] = trial

    def is_refused(trial):
        sweep.run([trial])
        assert trial not in sweep.wrong, sweep.wrong[trial]
        why = sweep.refused.get(trial)
        assert why is None or NAMES_AN_OP.match(why), why
        return why is not None

    with Sweep("tflite") as sweep:
        refusals.check("litert", dtype, trials, is_refused)


@pytest.mark.parametrize("to", ["tensorflow", "tflite"])
def test_the_ops_that_lose_nan_or_large_integers_are_right(to):
    chosen = [t for t in TRIALS if t.is_dynamic and t.dtype in SAMPLE]
    trials = [t for t in chosen if re.search(SAMPLE[t.dtype], t.case.nodes)]
    assert swept(to, trials, together=len(trials)) == {}


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_clamp_still_fuses_and_an_int8_model_has_no_guard(dtype, tmp_path):
    model = model_of(
        """g (float[1, 3, 12, 12] x) => (float[1, 8, 4, 4] y) {
            a = Conv<dilations = [2, 2]>(x, w) b = Clip(a, low, high)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b) }""",
        w=(8, 3, 3, 3), low=np.float32(0), high=np.float32(6),
    )  # fmt: skip
    data = {"x": np.random.default_rng(0).standard_normal((32, 3, 12, 12), np.float32) / 2}
    dltypes.convert_model(model, path := tmp_path / "m.tflite", dtype=dtype, data=data)
    ops = {op["op_name"] for op in tf.lite.Interpreter(str(path))._get_ops_details()}
    guard = set() if dtype else {"TANH", "AVERAGE_POOL_2D", "SUB"}
    assert ops - {"TRANSPOSE", "QUANTIZE", "DEQUANTIZE"} == {"CONV_2D", "MAX_POOL_2D", *guard}


def test_the_guarded_relu_and_softmax_have_the_gradients_of_tensorflows_own():
    model = model_of("g (float[n] x) => (float[n] y) { r = Relu(x) y = Softmax(r) }")
    function = dltypes.convert_model(model, to="tensorflow", verify=False).model
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant([-1.0, 0, 0.5, 2]))
        ours, theirs = function(x)[0][1], tf.nn.softmax(tf.nn.relu(x))[1]
    np.testing.assert_allclose(tape.gradient(ours, x), tape.gradient(theirs, x), 1e-6)


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transA = 1>(x, w)"])
@pytest.mark.parametrize("bias", [(1, 4), (1, 1, 4)])
def test_a_bias_with_leading_axes_broadcasts_in_tensorflow(product, bias):
    dims = ", ".join(map(str, [*bias[:-2], 3, 4]))
    text = f"g (float[3, 3] x) => (float[{dims}] y) {{ p = {product} y = Add(p, b) }}"
    x, w, b = (np.random.default_rng(0).random(s, np.float32) for s in ((3, 3), (3, 4), bias))
    function = dltypes.convert_model(model_of(text, w=w, b=b), to="tensorflow", verify=False).model
    expected = (x.T if "transA" in product else x) @ w + b
    np.testing.assert_allclose(function(x)[0].numpy(), expected, 1e-5, strict=True)


def test_a_dilated_convolution_has_a_gradient_in_tensorflow():
    text = "g (float[1, 1, n] x) => (float[1, 1, ?] y) { y = Conv<dilations = [3]>(x, w) }"
    model = model_of(text, w=np.float32([[[2, 5]]]))
    function = dltypes.convert_model(model, to="tensorflow", verify=False).model
    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones((1, 1, 5)))
        (y,) = function(x)
    assert tape.gradient(y, x).numpy().ravel().tolist() == [2, 2, 0, 5, 5]
