"""SavedModel, Keras and TFLite graphs get the proof that ONNX gets, in their own terms."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import dltypes
from dltypes.reports.text import in_lines
from dltypes.system import packages

RUNTIMES = {"savedmodel": "TensorFlow", "keras": "TensorFlow", "tflite": "LiteRT"}
layers = keras.layers


def contract(*limits, rest=""):
    return f'version = 1\nrequire = {list(limits)}\n[inputs]\nx = "float32[batch, seq, 4]"\n{rest}'


def frozen(x):
    return layers.Reshape((8, 2, 2), name="heads")(x)


def free(x):
    return layers.Reshape((-1, 2, 2), name="heads")(x)


def limited(x):
    return layers.Conv1D(2, 5, name="window")(x)


def padded(x):
    return layers.Conv1D(2, 5, padding="same", name="window")(x)


def saved(folder, format, body):
    model = keras.Model(x := keras.Input((None, 4), name="x"), layers.ReLU()(body(x)))
    if format == "keras":
        model.save(path := folder / "model.keras")
        return path
    model.export(path := folder / "model", verbose=False)
    return to_tflite(path) if format == "tflite" else path


def to_tflite(path):
    (file := path.with_suffix(".tflite")).write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
    )
    return file


def function(folder, body, **shapes):
    module, specs = tf.Module(), [tf.TensorSpec(shape, name=n) for n, shape in shapes.items()]
    module.call = tf.function(body, input_signature=specs)
    tf.saved_model.save(module, str(folder / "model"), signatures=module.call)
    return folder / "model"


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_frozen_size_is_found_at_its_node_and_confirmed(format, tmp_path):
    report = dltypes.check(saved(tmp_path, format, frozen))
    (finding,) = report.findings
    assert (finding.code, report.models[0].constraints) == ("frozen-dim", ("x_1 == 8",))
    assert "reshape of float32[x_0, x_1, 4]" in finding.node.lower()
    assert format == "tflite" or "heads/Reshape" in finding.where
    assert f"x = float32[1, 1, 4], confirmed in {RUNTIMES[format]}" in in_lines(finding)


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_hidden_limit_is_a_warning_and_breaks_a_contract(format, tmp_path, write):
    path = saved(tmp_path, format, limited)
    (finding,) = dltypes.check(path).findings
    assert (finding.code, finding.confirmed) == ("hidden-limit", True)
    assert "`x_1 >= 5`" in finding.message
    assert "window" in finding.where and "conv" in finding.node.partition(": ")[2].lower()
    (error,) = dltypes.check(path, against=write("wide.toml", contract())).findings
    assert (error.code, error.confirmed) == ("dim-range", True)
    narrow = write("narrow.toml", contract("seq >= 5"))
    assert dltypes.check(path, against=narrow).models[0].verdict == "proved"


@pytest.mark.parametrize("format", RUNTIMES)
def test_the_healthy_twins_are_proved(format, tmp_path, write):
    path = saved(tmp_path, format, lambda x: free(layers.Dense(4)(padded(x))))
    outputs = '[outputs]\noutput_0 = "float32[batch, seq, 2, 2]"\n'
    report = dltypes.check(path, against=write("contract.toml", contract(rest=outputs)))
    assert (report.findings, report.models[0].verdict) == ((), "proved")


def test_a_live_model_is_proved_and_keeps_its_variables():
    model = keras.Model(x := keras.Input((None, 4), name="x"), frozen(x))
    assert [(f.code, f.confirmed) for f in dltypes.check(model).findings] == [("frozen-dim", True)]
    calls = tf.Variable(0.0)
    counting = tf.function(
        lambda x: x + calls.assign_add(1), input_signature=[tf.TensorSpec([None])]
    )
    dltypes.check(counting)
    assert calls.numpy() == 0


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (lambda x: tf.slice(x, [0, 2, 0], [-1, 3, -1]), "x_1 >= 5"),
        (lambda x: tf.nn.max_pool1d(x, 3, 2, "VALID"), "x_1 >= 3"),
        (lambda x: x + tf.ones([16, 4])[: tf.shape(x)[1]], "x_1 <= 16"),
    ],
)
def test_a_limit_is_tensorflow_s_where_onnx_would_take_more(body, limit, tmp_path):
    report = dltypes.check(function(tmp_path, body, x=[None, None, 4]))
    assert [f.code for f in report.findings] == ["hidden-limit"]
    assert report.models[0].constraints == (limit,)


def test_dims_that_must_agree_are_no_fault_of_a_format_that_has_no_names(tmp_path, write):
    path = function(tmp_path, lambda x, y: tf.concat([x, y], 1), x=[None, 2], y=[None, 3])
    report = dltypes.check(path)
    assert (report.findings, len(report.models[0].constraints)) == ((), 1)
    stored = write("old.json", json.dumps(dltypes.signature(path).to_dict()))
    for older in (path, stored):
        assert dltypes.check(path, against=older).findings == ()
    apart = write("apart.toml", 'version = 1\n[inputs]\nx = "float32[a, 2]"\ny = "float32[b, 3]"\n')
    assert [f.code for f in dltypes.check(path, against=apart).errors] == ["dim-range"]


def test_a_graph_with_no_onnx_form_is_run_at_the_contract_s_sizes(tmp_path, write):
    def body(x):
        return tf.linalg.eigvalsh(x[:, :4] + np.eye(4, dtype="f4"))

    path = function(tmp_path, body, x=[None, None, 4])
    fitting = write("fitting.toml", contract("seq >= 4"))
    report = dltypes.check(path, against=fitting)
    assert report.models[0].verdict == "tested"
    assert "SelfAdjointEigV2" in report.findings[0].message
    (error,) = dltypes.check(path, against=write("wide.toml", contract())).errors
    assert (error.code, error.confirmed) == ("dim-range", True)
    assert error.witness["seq"] in (2, 3)


def test_a_recurrent_layer_is_proved(tmp_path):
    path = saved(tmp_path, "savedmodel", layers.Bidirectional(layers.GRU(2, return_sequences=True)))
    assert dltypes.check(path).models[0].verdict == "proved"


def test_without_tensorflow_it_stays_unchecked_and_the_extra_is_named(tmp_path, monkeypatch):
    path, is_installed = saved(tmp_path, "keras", frozen), packages.is_installed
    monkeypatch.setattr(packages, "is_installed", lambda m: m != "tensorflow" and is_installed(m))
    report = dltypes.check(path)
    assert report.models[0].verdict == "unchecked"
    assert "the extra `tensorflow`" in report.findings[0].hint


def test_a_file_that_could_run_code_is_not_loaded(tmp_path):
    model = keras.Model(x := keras.Input((None, 4)), layers.Lambda(lambda x: x * 2)(x))
    model.save(path := tmp_path / "model.keras")
    report = dltypes.check(path)
    assert (report.models[0].verdict, "--trust" in report.findings[0].hint) == ("unchecked", True)
    assert dltypes.check(path, trust=True).models[0].verdict == "proved"
