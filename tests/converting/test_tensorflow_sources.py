"""TensorFlow and Keras to ONNX. Each result is run at sizes that its conversion never saw."""

import os
import subprocess
import sys

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

import dltypes
from tests.support.releases import since

ROWS = tf.TensorSpec([None, 4], name="x")


def in_onnx(model, **feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source).run(None, feeds)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    for a, b in zip(actual, tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, np.asarray(b), rtol=1e-4, atol=1e-5, strict=True)


def stack(shape, *parts, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *parts])


def refusal(*args, **options):
    with pytest.raises(dltypes.DLTypesError) as caught:
        dltypes.convert_model(*args, **{"to": "onnx", **options})
    return str(caught.value)


def in_full_but(names, *quick):
    """The sweep of single ops covers the kinds of the others."""
    return [n if n in quick else pytest.param(n, marks=pytest.mark.full) for n in names]


def transformer():
    ids = keras.Input((None,), dtype="int32", name="x")
    x = layers.Embedding(50, 16, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return keras.Model(ids, {"hidden": layers.Dense(8, activation="gelu")(x)})


def recurrent():
    return stack((None, 4), layers.LSTM(5, return_sequences=True), layers.GRU(3))


IDS = np.random.default_rng(0).integers(1, 20, (6, 19), np.int32) * (np.arange(19) < 15)
IDS = IDS.astype(np.int32)
NETS = {
    "transformer": (transformer, IDS),
    "recurrent": (recurrent, normal(6, 19, 4)),
    "masked and backwards": (
        lambda: stack(
            (None,),
            layers.Embedding(20, 4, mask_zero=True),
            layers.GRU(3, go_backwards=True, return_sequences=True),
            dtype="int32",
        ),
        IDS,
    ),
    "upsampling": (
        lambda: stack(
            (None, None, 3),
            layers.Conv2D(4, 3, padding="same", strides=2),
            layers.BatchNormalization(),
            layers.UpSampling2D(),
            layers.Conv2DTranspose(2, 3, strides=2, padding="same"),
        ),
        normal(6, 19, 22, 3),
    ),
    "windows that must fit": (
        lambda: stack(
            (None, None, 3),
            layers.Conv2D(4, 3, dilation_rate=2),
            layers.MaxPooling2D(),
            layers.Conv2DTranspose(2, 2, strides=3),
            layers.UpSampling2D(interpolation="bilinear"),
        ),
        normal(6, 19, 22, 3),
    ),
}


@pytest.mark.parametrize("name", in_full_but(NETS, "transformer", "recurrent", "upsampling"))
def test_a_keras_net_converts_with_every_dim_dynamic(name):
    make, x = NETS[name]
    model = make()
    result = dltypes.convert_model(model, to="onnx")
    onnx.checker.check_model(result.model, full_check=True)
    assert_close(in_onnx(result.model, x=x), model(x))


def test_outputs_have_their_names_and_the_dims_of_the_inputs():
    inputs = {"x": "int32[batch, seq]"}
    result = dltypes.convert_model(transformer(), to="onnx", inputs=inputs, verify=False)
    assert {n: str(s) for n, s in result.signature.outputs.items()} == {
        "hidden": "float32[batch, seq, 8]"
    }


@pytest.mark.parametrize("layer", [layers.Conv1D, layers.SeparableConv2D])
def test_dilated_convolutions_keep_the_dims_plain(layer):
    space = ["h"] if layer is layers.Conv1D else ["h", "w"]
    parts = [layer(2, 2, padding="same", dilation_rate=rate) for rate in (2, 3)]
    model, spec = stack((*[None] * len(space), 2), *parts), f"float32[n, {', '.join(space)}, 2]"
    result = dltypes.convert_model(model, to="onnx", inputs={"x": spec}, verify=False)
    assert [*map(str, result.signature.outputs.values())] == [spec]
    x = normal(3, *[11] * len(space), 2)
    assert_close(in_onnx(result.model, x=x), model(x))


@pytest.mark.full
def test_a_recurrent_net_reaches_jax_with_a_symbolic_length():
    model, x = recurrent(), normal(6, 19, 4)
    result = dltypes.convert_model(model, to="jax", verify=False)
    assert "eager-only" not in [finding.code for finding in result.report.findings]
    assert_close(result.model(x), model(x))


@pytest.mark.full
def test_a_recurrent_net_of_fixed_length_reaches_tflite_with_any_batch(tmp_path):
    model = stack((6, 3), layers.LSTM(4), layers.Dense(1))
    result = dltypes.convert_model(model, tmp_path / "m.tflite", data={"x": normal(5, 6, 3)})
    assert result.report.models[0].verdict == "tested"
    assert not isinstance(result.signature.inputs["x"].shape[0], int)


def grows(x):
    while tf.reduce_sum(tf.abs(x)) < 1000:
        x = x * 2 + 1
    return x


def strides(x):
    for i in tf.range(1, tf.shape(x)[0], 2):
        x += tf.cast(i, x.dtype)
    return x


def integers(x):
    n = tf.cast(x * 100, tf.int32)
    return n // 7, n % -7, n & 3


def far_limit(x):
    state = (tf.constant(0, tf.int64), 0, x)
    return tf.while_loop(
        lambda i, j, _: (i < 2**40) & (j < 3), lambda i, j, x: (i + 1, j + 1, x * 2), state
    )[2]


def repeated_places(x):
    ids = tf.cast(x[:, 0] * 3, tf.int32) % 4
    gaps, places = tf.range(tf.shape(x)[0]) // 2 * 2, ids[:, None] // 4
    return (
        tf.scatter_nd(tf.stack([ids % 2, ids], 1), x[:, 0], [2, 4]),
        tf.tensor_scatter_nd_sub(x, places, x),
        tf.math.unsorted_segment_max(x, ids - 1, 5),
        tf.math.segment_min(x, gaps),
        tf.math.segment_mean(x, gaps),
        tf.dynamic_stitch([tf.range(tf.shape(x)[0]), [0]], [x, -x[:1]]),
        tf.math.invert_permutation(tf.argsort(x[:, 0])),
    )


def corners(x):
    n, rows = tf.cast(x * 3, tf.int32), tf.shape(x)[0]
    return (
        x[-99::-1],
        x[rows - 2 : 0 : -2],
        tf.split(x, [1, -1]),
        tf.one_hot(n, 3, axis=1),
        tf.linalg.band_part(1 / tf.floor(x), 1, -1),
        tf.truncatediv(x * 20, 3.0),
        tf.range(0.0, tf.cast(rows - 16, tf.float32), 0.7),
        tf.nn.sparse_softmax_cross_entropy_with_logits(n[:, 0] % 4, x * 100),
        tf.add_n([n, n]),
        tf.argmax(x > 0, 1),
        tf.where(x > 0, tf.cast(n, tf.int16), -1),
    )


def same_padding(x):
    image, kernel = x[None, :, :, None], normal(3, 2, 1, 2)
    return (
        tf.nn.conv2d(image, kernel, 1, "SAME", dilations=2),
        tf.nn.conv2d(image, kernel[:1, :1], 4, "SAME"),
        tf.nn.max_pool2d(image, 2, 6, "SAME"),
        tf.nn.avg_pool2d(image, 3, [11, 2], "SAME"),
    )


FUNCTIONS = {
    "while": grows,
    "for": strides,
    "a limit beyond int32": far_limit,
    "repeated places": repeated_places,
    "where ONNX's op of that name differs": corners,
    "same padding": same_padding,
    "if": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: -x),
    "arrays": lambda x: (tf.map_fn(tf.sin, x), tf.scan(tf.add, x)),
    "negative integers": integers,
    "slices": lambda x: (x[::-1, None, ..., -1], x[: tf.shape(x)[0] // 2 + 1], x),
    "masked NaN": lambda x: tf.where(x > 0, tf.math.log(x), 0.0),
    "small values": lambda x: (tf.math.expm1(x * 1e-6) * 1e6, tf.math.log1p(x * 1e-6) * 1e6),
}


@pytest.mark.parametrize("name", in_full_but(FUNCTIONS, "while", "for", "if", "arrays", "slices"))
def test_a_function_keeps_its_meaning(name):
    function, x = tf.function(FUNCTIONS[name], input_signature=[ROWS]), normal(23, 4)
    assert_close(in_onnx(dltypes.convert_model(function, to="onnx").model, x=x), function(x))


def test_named_arguments_are_not_mixed_up():
    function = tf.function(lambda z, a: {"y": z - a["q"], "b": a["q"] * a["c"]})
    examples = {"z": normal(3), "a": {"q": normal(3) + 1, "c": normal(3) + 2}}
    result = dltypes.convert_model(function, to="onnx", inputs=examples)
    feeds = {"z": np.float32([5, 5, 5]), "a.q": np.float32([2, 2, 2]), "a.c": np.float32([7, 7, 7])}
    found = dict(zip(result.signature.outputs, in_onnx(result.model, **feeds), strict=True))
    assert (found["y"][0], found["b"][0]) == (3, 14)


def test_a_subclassed_model_is_traced_with_the_given_inputs():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model, x = Net(), normal(23, 4)
    assert "not built" in refusal(model, inputs=["float32[n, 4]"])
    expected = model(x)
    assert "inputs=" in refusal(model)
    result = dltypes.convert_model(model, to="onnx", inputs={"x": "float32[n, 4]"})
    assert_close(in_onnx(result.model, x=x), expected)


def test_all_that_cannot_convert_is_listed_at_once():
    def function(x):
        return tf.linalg.svd(x, name="split")[0], tf.numpy_function(np.sin, [x], tf.float32)

    message = refusal(tf.function(function, input_signature=[ROWS]))
    assert "`Svd` at `split`" in message
    assert "ONNX cannot call Python" in message


def test_bfloat16_inside_a_model_never_becomes_float16():
    model = stack((4,), layers.Dense(2, dtype="mixed_bfloat16"), layers.Dense(1))
    assert "bfloat16" in refusal(model, verify=False)


def test_a_model_that_updates_its_variables_is_refused():
    total = tf.Variable(0.0)
    function = tf.function(lambda x: x + total.assign_add(1.0), input_signature=[ROWS])
    assert "updates variables" in refusal(function)
    assert total.numpy() == 0


def test_a_sparse_input_is_refused():
    spec = tf.SparseTensorSpec([None, 4])
    assert "sparse" in refusal(tf.function(tf.sparse.to_dense, input_signature=[spec]))


def test_a_saved_model_converts_by_the_signature_that_is_named(tmp_path, run):
    module = tf.Module()
    module.scale = tf.Variable([1.0, 2.0, 3.0, 4.0])
    both = tf.function(lambda z, a: {"y": z * module.scale - a, "b": a})
    signatures = {
        "both": both.get_concrete_function(tf.TensorSpec([None, 4]), tf.TensorSpec([4])),
        "other": tf.function(lambda x: -x).get_concrete_function(ROWS),
    }
    tf.saved_model.save(module, source := tmp_path / "saved", signatures)
    assert "--signature" in refusal(source)
    done = run("convert", source, tmp_path / "m.onnx", "--signature", "both")
    assert done.exit_code == 0, done.output
    z, a = normal(23, 4), normal(4)
    assert_close(in_onnx(tmp_path / "m.onnx", z=z, a=a), [a, z * np.float32([1, 2, 3, 4]) - a])


@pytest.mark.full
def test_a_keras_file_converts_quietly_whatever_the_backend(tmp_path):
    model, x = recurrent(), normal(6, 19, 4)
    model.save(tmp_path / "m.keras")
    command = [
        sys.executable,
        "-m",
        "dltypes",
        "convert",
        tmp_path / "m.keras",
        tmp_path / "m.onnx",
    ]
    settings = {**os.environ, "KERAS_BACKEND": "jax", "TF_CPP_MIN_LOG_LEVEL": "0"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert_close(in_onnx(tmp_path / "m.onnx", x=x), model(x))


@pytest.mark.full
@pytest.mark.parametrize("name", ["recurrent", "transformer"])
def test_what_keras_exports_and_what_dltypes_saves_convert_back(name, tmp_path):
    make, x = NETS[name]
    (model := make()).export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    dltypes.convert_model(exported, tmp_path / "saved", to="tensorflow", verify=False)
    result = dltypes.convert_model(tf.saved_model.load(tmp_path / "saved"), to="onnx")
    assert_close(in_onnx(result.model, x=x), model(x))


@since("tensorflow", "2.20", "what JAX 0.8 writes")
def test_what_jax2tf_wrote_converts(tmp_path):
    import jax
    from jax.experimental import jax2tf

    module, x = tf.Module(), normal(23, 4)
    module.weights = tf.Variable(normal(4, 3))
    inner = jax2tf.convert(lambda w, x: jax.nn.softmax(x @ w), polymorphic_shapes=[None, "n, 4"])
    module.serve = tf.function(lambda x: inner(module.weights, x), [ROWS], autograph=False)
    tf.saved_model.save(module, tmp_path, module.serve)
    result = dltypes.convert_model(tf.saved_model.load(tmp_path), to="onnx")
    assert_close(in_onnx(result.model, x=x), module.serve(x))


@pytest.mark.full
def test_a_live_model_on_another_backend_is_told_to_go_through_a_file():
    code = """
import dltypes, keras
try:
    dltypes.convert_model(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), to="onnx")
except dltypes.DLTypesError as error:
    print(error)
"""
    settings = {**os.environ, "KERAS_BACKEND": "jax"}
    assert "model.save" in subprocess.check_output(
        [sys.executable, "-c", code], env=settings, text=True
    )


@pytest.mark.full
def test_a_model_over_2_gb_gets_external_data(tmp_path):
    table = tf.Variable(tf.fill([560_000, 1024], 0.5))
    function = tf.function(lambda ids: tf.gather(table, ids), [tf.TensorSpec([None], tf.int32)])
    dltypes.convert_model(function, tmp_path / "m.onnx", verify=False)
    assert (tmp_path / "m.onnx.data").stat().st_size > 2**31
    assert_close(in_onnx(tmp_path / "m.onnx", ids=np.int32([559_999])), table[-1:])
