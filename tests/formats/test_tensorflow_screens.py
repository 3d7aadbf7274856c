"""Ordinary SavedModels and Keras files pass their screens, and ones that can run code do not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import dltypes
from dltypes.errors import FileError
from dltypes.formats.keras import screen as keras_screen
from dltypes.formats.tensorflow import screen as saved_model_screen
from dltypes.protocols import Tracing
from dltypes_tensorflow import sources


def saved(folder, body):
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    module.serve = tf.function(lambda x: body(x * module.scale), [tf.TensorSpec([None])])
    tf.saved_model.save(module, folder, module.serve)
    return folder


def written(path, *parts):
    model = keras.Sequential([keras.Input((None, 4)), *parts])
    model.compile("adam", "mse", metrics=["mae"])
    model.save(path)
    return path


def test_an_ordinary_saved_model_passes(tmp_path):
    def body(x):
        tf.print(x)
        tf.debugging.assert_all_finite(x, "x")
        return tf.map_fn(tf.math.lgamma, x)

    saved_model_screen.screen(saved(tmp_path, body))


def test_what_keras_exports_passes(tmp_path):
    keras.Sequential([keras.Input((None, 4)), layers.LSTM(2)]).export(tmp_path, verbose=False)
    saved_model_screen.screen(tmp_path)


EFFECTS = {
    "WriteFile": lambda path, x: tf.io.write_file(path, "text"),
    "ReadFile": lambda path, x: tf.io.read_file(path),
    "PyFunc": lambda path, x: tf.numpy_function(np.sin, [x], tf.float32),
    "PrintV2": lambda path, x: tf.print(x, output_stream=f"file://{path}"),
    "SaveV2": lambda path, x: tf.raw_ops.SaveV2(
        prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[x]
    ),
}


@pytest.mark.parametrize("op", EFFECTS)
def test_an_op_with_an_effect_needs_trust_even_deep_in_a_branch(op, tmp_path):
    def branch(x):
        EFFECTS[op](str(tmp_path / "touched"), x)
        return x

    folder = saved(tmp_path / "m", lambda x: tf.cond(x[0] > 0, lambda: branch(x), lambda: x))
    with pytest.raises(FileError, match=f"could run code.*`{op}`.*--trust"):
        saved_model_screen.screen(folder)


def test_a_table_that_reads_a_file_when_it_is_loaded_needs_trust(tmp_path):
    (words := tmp_path / "words").write_text("a\n")
    module = tf.Module()
    reader = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(reader, 0)
    tf.saved_model.save(module, tmp_path / "m")
    with pytest.raises(FileError, match="InitializeTableFromTextFile"):
        saved_model_screen.screen(tmp_path / "m")


def test_a_conversion_screens_a_saved_model_before_it_runs_it(tmp_path):
    def body(x):
        tf.io.write_file(str(tmp_path / "touched"), "text")
        return x

    folder = saved(tmp_path / "m", body)
    with pytest.raises(FileError, match="--trust"), sources.open_file(folder, False, Tracing()):
        pass
    assert not (tmp_path / "touched").exists()


def test_ordinary_keras_models_pass(tmp_path):
    inner = keras.Sequential(
        [layers.Dense(4, "gelu", kernel_regularizer="l2", dtype="mixed_float16")]
    )
    parts = layers.Bidirectional(layers.GRU(2, return_sequences=True)), inner
    keras_screen.screen(written(tmp_path / "a.keras", *parts, layers.Activation("hard_silu")))
    x = keras.Input((None, 4))
    y = keras.ops.tanh(layers.MultiHeadAttention(1, 2)(x, x) * 2 + x)[..., :1]
    keras.Model({"x": x}, (y, keras.ops.nn.relu(y))).save(tmp_path / "b.keras")
    keras_screen.screen(tmp_path / "b.keras")


class Own(layers.Layer):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: layers.Lambda(lambda x: x), "a Lambda layer"),
        (lambda: layers.TimeDistributed(layers.Lambda(lambda x: x)), "a Lambda layer"),
        (Own, "Own`, which is not one of Keras's"),
    ],
)
def test_a_keras_model_with_code_needs_trust(make, named, tmp_path):
    with pytest.raises(FileError, match=f"could run code.*{named}.*--trust"):
        keras_screen.screen(written(tmp_path / "m.keras", make()))


@pytest.mark.full
def test_a_lambda_layer_converts_only_with_trust(tmp_path):
    path = written(tmp_path / "m.keras", layers.Lambda(lambda x: x * 2, (None, 4)))
    with pytest.raises(FileError, match="--trust"):
        dltypes.convert_model(path, to="onnx")
    assert dltypes.convert_model(path, to="onnx", trust=True).report.ok
