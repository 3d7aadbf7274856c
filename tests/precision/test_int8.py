"""Conversions to int8, judged in ONNX Runtime and LiteRT on inputs that they never saw."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from dltypes import ConversionError, convert_model, signature
from dltypes.cli.precision import print_summary
from dltypes.core.precision import Latency, Precision
from tests.precision.nets import (
    attention,
    conv_net,
    detector,
    evaluated,
    model_of,
    narrowed,
    normal,
    ran,
    tokens,
    worst_cosine,
)
from tests.support.reports import codes


def first(model, feeds):
    return ran(model, feeds)[0]


def unfused(model, feeds):
    """As its ops are defined."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


@pytest.fixture
def quantized(tmp_path):
    def convert(model, data, unseen, min_cosine=0.99):
        result, measured = narrowed(model, data, tmp_path, "int8", min_cosine=min_cosine)
        assert worst_cosine(first(model, unseen), first(result, unseen)) >= min_cosine
        return result, Counter(node.op_type for node in result.graph.node), measured.precision

    return convert


def test_products_are_in_integers_and_a_table_is_widened_only_where_it_is_read(quantized):
    result, ops, _ = quantized(attention(-1e9), tokens(), tokens(seed=7))
    assert (ops["MatMulInteger"], ops["DequantizeLinear"]) == (2, 0)
    assert all(np.prod(t.dims) <= 50 for t in result.graph.initializer if t.data_type == 1)
    # The runtime's kernels give what the ops' definitions do, on this CPU as on any.
    np.testing.assert_allclose(first(result, tokens()), evaluated(result, tokens())[0], atol=0.02)


IMAGES, UNSEEN_IMAGES = ({"x": normal(32, 3, 12, 12, seed=seed)} for seed in (1, 2))


def test_convolutions_get_static_scales_that_the_runtime_fuses(quantized, tmp_path):
    result, ops, _ = quantized(conv_net(), IMAGES, UNSEEN_IMAGES)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(result.SerializeToString(), options)
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (fused["QLinearConv"], fused["Conv"], ops["MatMulInteger"]) == (2, 0, 1)
    assert str(signature(result).inputs["x"]) == "float32[n, 3, 12, 12]"


def chain(middle):
    return model_of(
        """g (float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, w1)  b = Mul(a, mute)  c = MatMul(b, w2)  y = MatMul(c, w3) }""",
        w1=(64, 64),
        mute=(np.arange(64) > 0).astype("f4"),
        w2=middle,
        w3=(64, 64),
    )


X, UNSEEN = ({"x": normal(64, 64, seed=seed)} for seed in (1, 2))


def test_the_sensitive_weight_is_the_one_that_stays(quantized):
    middle = normal(64, 64) / 8
    middle[0] = 400  # It meets only zeros, and takes all of each column's steps.
    _, ops, precision = quantized(chain(middle), X, UNSEEN, 0.999)
    assert [layer.name for layer in precision.kept] == ["MatMul_c"]
    assert ops["MatMulInteger"] == 2


def test_rows_of_very_different_sizes_have_their_own_scales(quantized):
    scales = np.where(np.arange(64) % 8, 1, 500).astype("f4")[:, None]
    data, unseen = ({"x": each["x"] * scales} for each in (X, UNSEEN))
    result, ops, _ = quantized(chain((64, 64)), data, unseen)
    assert (ops["MatMulInteger"], ops["DequantizeLinear"]) == (3, 0)
    assert result.ByteSize() < 0.4 * chain((64, 64)).ByteSize()
    alone = np.concatenate([first(result, {"x": row[None]}) for row in unseen["x"]])
    np.testing.assert_array_equal(alone, first(result, unseen))


def test_no_sum_saturates_on_any_cpu(quantized):
    """Without VNNI, x86 adds two neighbouring products in 16 bits."""
    model = model_of(
        "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=np.sign(normal(64, 64))
    )
    data, unseen = ({"x": np.sign(each["x"])} for each in (X, UNSEEN))
    result, _, _ = quantized(model, data, unseen)
    (weight,) = (t for t in result.graph.initializer if list(t.dims) == [64, 64])
    values = onnx.numpy_helper.to_array(weight)
    assert values.dtype == np.int8
    assert 255 * np.abs(values[::2].astype(int) + values[1::2]).max() < 1 << 15
    np.testing.assert_allclose(first(result, unseen), evaluated(result, unseen)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("target", "op"),
    [("onnxruntime-cpu", "MatMulIntegerToFloat"), ("tensorrt", "DequantizeLinear")],
)
def test_the_target_picks_the_form(target, op):
    source = attention(-1e9)
    result = convert_model(source, to="onnx", dtype="int8", data=tokens(), target=target)
    ops = Counter(node.op_type for node in result.model.graph.node)
    assert (ops[op] >= 2, ops["MatMulInteger"]) == (True, 0)
    assert result.report.models[0].targets[0].verdict == "supported"
    assert (
        worst_cosine(first(source, tokens(seed=7)), unfused(result.model, tokens(seed=7))) >= 0.99
    )
    assert (result.report.models[0].precision.latency is None) == (target == "tensorrt")


def test_convolutions_for_tensorrt_are_symmetric():
    result = convert_model(conv_net(), to="onnx", dtype="int8", data=IMAGES, target="tensorrt")
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in result.model.graph.initializer}
    zeros = [stored[n.input[2]] for n in result.model.graph.node if n.op_type.endswith("zeLinear")]
    assert len(zeros) == 9
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert (
        worst_cosine(first(conv_net(), UNSEEN_IMAGES), unfused(result.model, UNSEEN_IMAGES)) >= 0.99
    )


@pytest.mark.parametrize(("after", "is_said"), [(0.004, False), (0.00505, False), (0.006, True)])
def test_the_summary_says_first_that_a_model_is_slower(after, is_said, capsys):
    precision = Precision("int8", 8, 2, latency=Latency(0.005, after, "a batch of 2"))
    print_summary("m.onnx", precision)
    assert capsys.readouterr().out.startswith("wrote m.onnx: slower than its source") == is_said


def test_samples_are_still_held_out_after_a_second_search(tmp_path):
    """The held-out rows alone use the second half of the channels."""
    model = model_of(
        "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w1)  y = MatMul(a, w2) }",
        w1=normal(64, 64) * np.where(np.arange(64) < 32, 1, 1e-3).astype("f4")[:, None],
        w2=(64, 64),
    )
    x = X["x"].copy()
    x[:48, 32:], x[48:, :32] = 0, 0
    result, measured = narrowed(model, {"x": x}, tmp_path, "int8")
    assert measured.precision.judged == 16
    assert worst_cosine(first(model, {"x": x}), first(result, {"x": x})) >= 0.99


def test_one_large_channel_does_not_cost_the_integer_product(quantized):
    model = model_of(
        "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }",
        w=normal(64, 64) * np.where(np.arange(64), 1, 1 / 300).astype("f4")[:, None],
    )
    data, unseen = (
        {"x": each["x"] * np.where(np.arange(64), 1, 300).astype("f4")} for each in (X, UNSEEN)
    )
    assert quantized(model, data, unseen)[1]["MatMulInteger"] == 1


def test_an_impossible_budget_writes_nothing(tmp_path):
    with pytest.raises(ConversionError, match=r"worst cosine of 0\.9999") as refusal:
        convert_model(
            chain((64, 64)), tmp_path / "m.onnx", dtype="int8", data=X, min_cosine=0.9999999
        )
    assert (codes(refusal.value.report), list(tmp_path.iterdir())) == (["budget-missed"], [])


def test_a_single_sample_cannot_be_held_out():
    result = convert_model(chain((64, 64)), to="onnx", dtype="int8", data={"x": X["x"][:1]})
    assert codes(result.report) == ["few-samples"]


MAPS, UNSEEN_MAPS = ({"x": normal(32, 16, 8, 8, seed=seed)} for seed in (1, 2))


@pytest.mark.parametrize(("layout", "axis"), [("last", 3), ("first", 1)])
def test_a_detector_keeps_its_scores(layout, axis, quantized):
    result, ops, precision = quantized(detector(layout), MAPS, UNSEEN_MAPS)
    want, have = (first(each, UNSEEN_MAPS) for each in (detector(layout), result))
    assert np.abs(want - have).take([4, 5], axis).max() < 0.02
    assert (ops["DequantizeLinear"], precision.kl_divergence) == (1, None)


def in_litert(path, x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    code = f"""import numpy as np
from ai_edge_litert.interpreter import Interpreter
model = Interpreter({str(path)!r})
np.save("y.npy", model.get_signature_runner()(x=np.load("x.npy"))["y"])"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    return np.load(tmp_path / "y.npy")


def test_an_int8_convolutional_net_runs_in_litert(tmp_path):
    result = convert_model(conv_net(), path := tmp_path / "m.tflite", dtype="int8", data=IMAGES)
    layers = result.report.models[0].precision.layers
    assert [layer.dtype for layer in layers if layer.op == "CONV_2D"] == ["int8", "int8"]
    have = in_litert(path, UNSEEN_IMAGES["x"], tmp_path)
    assert worst_cosine(first(conv_net(), UNSEEN_IMAGES), have) >= 0.99


def test_a_padded_max_pool_does_not_spoil_the_scales_in_litert(tmp_path):
    model = model_of(
        """g (float[n, 4, 8, 8] x) => (float[n, 16, 4, 4] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w)
            p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a)
            y = Conv<pads=[1, 1, 1, 1]>(p, v)
        }""",
        w=(32, 4, 3, 3),
        v=(16, 32, 3, 3),
    )
    seen, unseen = np.random.default_rng(0).standard_normal((2, 32, 4, 8, 8), np.float32)
    convert_model(model, path := tmp_path / "m.tflite", dtype="int8", data={"x": seen})
    import tensorflow as tf

    tensors = tf.lite.Interpreter(str(path)).get_tensor_details()
    (scale,) = (each["quantization"][0] for each in tensors if each["name"].startswith("MaxPool"))
    assert 0 < scale < 1
    assert worst_cosine(first(model, {"x": unseen}), in_litert(path, unseen, tmp_path)) >= 0.99


@pytest.mark.full
def test_a_detector_keeps_its_scores_in_litert(tmp_path):
    result = convert_model(detector(), path := tmp_path / "m.tflite", dtype="int8", data=MAPS)
    errors = first(detector(), UNSEEN_MAPS) - in_litert(path, UNSEEN_MAPS["x"], tmp_path)
    assert np.abs(errors[..., 4:]).max() < 0.05
    measured = result.report.models[0].precision
    assert measured.channel_error < 0.1
    assert [layer.dtype for layer in measured.layers] != ["float32"]


@pytest.mark.full
def test_litert_does_not_pass_off_the_float32_model_as_int8(tmp_path):
    model = model_of(
        "g (float[n, 64] x) => (float[n, 4] y) { y = MatMul(x, w) }",
        w=normal(64, 4) * np.array([1, 1, 1, 1e-5], "f4"),
    )
    with pytest.raises(ConversionError, match="of the spread of channel 3"):
        convert_model(model, tmp_path / "m.tflite", dtype="int8", data=X)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
def test_litert_backs_off_its_sensitive_op(tmp_path):
    first, middle = normal(64, 64, seed=3) / 8, normal(64, 64) / 8
    first[:, 0], middle[0] = 0, 400
    model = model_of(
        """g (float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, w1)  b = Tanh(a)  c = MatMul(b, w2)  d = Tanh(c)  y = MatMul(d, w3) }""",
        w1=first,
        w2=middle,
        w3=(64, 64),
    )
    result = convert_model(model, path := tmp_path / "m.tflite", dtype="int8", data=X)
    assert len(result.report.models[0].precision.kept) == 1
    assert worst_cosine(ran(model, UNSEEN), in_litert(path, UNSEEN["x"], tmp_path)) >= 0.99
