"""SavedModel, .keras and .tflite, each against its own loader."""

import shutil
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from dltypes import DLTypesError, check, signature
from tests.support.models import texts


def described(ports):
    return {name: (spec.dtype.name, spec.shape) for name, spec in ports.items()}


def weight_types(weights):
    return Counter((tf.as_dtype(weight.dtype).name, tuple(weight.shape)) for weight in weights)


def assert_agrees_with_tensorflow(path):
    loaded = tf.saved_model.load(str(path))
    assert set(signature(path).available) == set(loaded.signatures)
    for name, function in loaded.signatures.items():
        ours = signature(path, name=name)
        theirs = function.structured_input_signature[1], function.structured_outputs
        for ports, specs in zip((ours.inputs, ours.outputs), theirs, strict=True):
            assert described(ports) == {
                key: (spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape))
                for key, spec in specs.items()
            }
    assert Counter(described(ours.parameters).values()) == weight_types(loaded.variables)


def test_a_saved_model_reads_as_tensorflow_loads_it(files):
    assert_agrees_with_tensorflow(files("savedmodel"))
    assert signature(files("savedmodel") / "saved_model.pb") == signature(files("savedmodel"))


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    model = tf.Module()
    model.weights = [tf.Variable([1.0, 2.0]), tf.Variable(tf.ones((3, 1), tf.half))]
    encode = tf.function(lambda text: {"n": tf.strings.length(text)})
    decode = tf.function(lambda x: [x * model.weights[0] + i for i in range(11)])
    signatures = {
        "encode": encode.get_concrete_function(tf.TensorSpec(None, tf.string)),
        "decode": decode.get_concrete_function(tf.TensorSpec([None, 2])),
    }
    path = tmp_path_factory.mktemp("saved") / "model"
    tf.saved_model.save(model, str(path), signatures)
    return path


def test_each_of_several_signatures_can_be_read(two_signatures):
    assert signature(two_signatures).available == ("decode", "encode")
    assert texts(signature(two_signatures, name="encode").inputs) == {"text": "string"}
    assert list(signature(two_signatures).outputs) == [f"output_{i}" for i in range(11)]
    assert texts(signature(two_signatures).parameters).keys() == {"Variable", "Variable:1"}
    with pytest.raises(DLTypesError, match="did you mean `encode`"):
        signature(two_signatures, name="encoder")


def test_a_contract_picks_one_of_several_signatures(two_signatures, files, write):
    contract = 'version = 1\n{}\n[inputs]\ntext = "string[n]"'
    assert check(
        two_signatures, against=write("a.toml", contract.format('signature = "encode"'))
    ).ok
    wrong = check(two_signatures, against=write("b.toml", contract.format('signature = "embed"')))
    assert [finding.code for finding in wrong.findings] == ["missing-signature"]
    with pytest.raises(DLTypesError, match="no default"):
        check(two_signatures, against=write("c.toml", contract.format("")))


def test_every_signature_of_an_older_model_must_survive(two_signatures, files):
    assert [m.signature for m in check(two_signatures, against=two_signatures).models] == [
        "decode",
        "encode",
    ]
    assert {f.where for f in check(files("savedmodel"), against=two_signatures).errors} == {
        "decode",
        "encode",
    }


def test_a_tensorflow_1_model_reads_as_tensorflow_loads_it(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        y = x @ v1.get_variable("w", [3, 2])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": y})
    assert_agrees_with_tensorflow(tmp_path / "old")


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_cut_variables_are_an_error(name, files, tmp_path):
    copy = shutil.copytree(files("savedmodel"), tmp_path / "copy")
    assert check(copy).ok
    cut = copy / "variables" / name
    cut.write_bytes(cut.read_bytes()[:-1])
    assert [(f.code, name in f.message) for f in check(copy).findings] == [
        ("missing-weights", True)
    ]


def trained():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(np.ones((2, 3)), np.ones((2, 2)), verbose=0)
    return model


def deep():
    layers = [
        keras.layers.Dense(n + 1, dtype="bfloat16" if n % 2 else "float16") for n in range(150)
    ]
    return keras.Sequential([keras.Input((None, 3), batch_size=8, dtype="float16"), *layers])


def recurrent():
    x, mask = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    return keras.Model((x, mask), keras.layers.LSTM(2, return_state=True)(x, mask=mask))


def quantized():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.quantize("int8")
    return model


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("build", [trained, deep, recurrent, quantized])
def test_a_keras_model_reads_as_keras_loads_it(build, zipped, tmp_path):
    path = tmp_path / ("m.keras" if zipped else "folder")
    build().save(path, zipped=zipped)
    ours, theirs = signature(path), keras.saving.load_model(path)
    assert described(ours.inputs) == {x.name: (x.dtype, x.shape) for x in theirs.inputs}
    assert list(texts(ours.outputs).values()) == ["any"] * len(theirs.outputs)
    assert Counter(described(ours.parameters).values()) == weight_types(theirs.weights)


def test_a_subclassed_keras_model_has_no_known_inputs(tmp_path):
    class Custom(keras.Model):
        def call(self, x):
            return x

    model = Custom()
    model(np.ones((2, 3)))
    model.save(tmp_path / "m.keras")
    report = check(tmp_path / "m.keras", against=signature(inputs={"x": "f32[n, 3]"}), strict=True)
    assert (report.errors, report.ok) == ((), False)


def assert_agrees_with_litert(path):
    ours, interpreter = signature(path), Interpreter(str(path))
    owner = interpreter.get_signature_runner() if interpreter.get_signature_list() else interpreter
    for ports, details in (
        (ours.inputs, owner.get_input_details()),
        (ours.outputs, owner.get_output_details()),
    ):
        details = details if isinstance(details, dict) else {d["name"]: d for d in details}
        assert described(ports) == {
            name: (
                np.dtype(d["dtype"]).name,
                tuple(None if n < 0 else n for n in d["shape_signature"]),
            )
            for name, d in details.items()
        }
        for name, d in details.items():
            stored = ports[name].quantization
            assert ((*stored.scale, *stored.zero_point) if stored else (0, 0)) == d["quantization"]
    buffers = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    used = {tensor.buffer for graph in buffers.subgraphs for tensor in graph.tensors}
    sizes = [len(buffers.buffers[i].data) for i in used if buffers.buffers[i].data is not None]
    assert ours.to_dict()["parameters"]["bytes"] == sum(sizes) > 0


def test_a_tflite_model_reads_as_litert_loads_it(files):
    assert_agrees_with_litert(files("tflite"))
    assert str(signature(files("tflite")).inputs["image"]) == "float32[?, ?, 4]"


def test_a_quantized_tflite_model_shows_and_is_held_to_its_parameters(write):
    weight = tf.constant(np.linspace(-1, 1, 12, dtype="f").reshape(4, 3))
    function = tf.function(lambda x: x @ weight).get_concrete_function(tf.TensorSpec([None, 4]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([np.full((1, 4), n, "f")] for n in (-1, 2))
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path = write("m.tflite", converter.convert())
    assert_agrees_with_litert(path)
    scale, zero = Interpreter(str(path)).get_input_details()[0]["quantization"]
    contract = 'version = 1\n[inputs]\nx = {{spec = "int8[n, 4]", scale = {:.9g}, zero_point = {}}}'
    assert check(path, against=write("a.toml", contract.format(scale, zero)), strict=True).ok
    for wrong in ((scale * 1.001, zero), (scale, zero + 1)):
        errors = check(path, against=write("b.toml", contract.format(*wrong))).errors
        assert [error.code for error in errors] == ["quantization-mismatch"]


def test_the_tflite_dtype_codes_are_those_of_the_schema():
    from dltypes.formats.tflite.tensor import DTYPE_CODES

    theirs = {
        code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()
    }
    assert {code: ours.name for code, ours in DTYPE_CODES.items()} == theirs


def test_an_optimizers_state_is_no_parameter_of_a_saved_model(tmp_path):
    model = trained()
    tf.saved_model.save(model, str(tmp_path / "model"))
    floats = signature(tmp_path / "model").to_dict()["parameters"]["by_dtype"]["float32"]
    assert floats["count"] == model.count_params()
