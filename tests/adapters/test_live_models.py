"""A live model has the signature of the file that it would be saved to."""

import jax
import keras
import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import tensorflow as tf
import torch

from dltypes import DLTypesError, check, signature
from dltypes_torch.tensors import from_numpy
from tests.support import models
from tests.support.models import texts
from tests.support.releases import at_least

LIVE = {
    "ModelProto": ("onnx", onnx.load),
    "onnx_ir.Model": ("onnx", onnx_ir.load),
    "InferenceSession": ("onnx", onnxruntime.InferenceSession),
    "ExportedProgram": ("pt2", lambda _: models.encoder_program()),
    "loaded ExportedProgram": ("pt2", torch.export.load),
    "Exported": ("jax", lambda _: models.jax_exported()),
    "loaded SavedModel": ("savedmodel", lambda path: tf.saved_model.load(str(path))),
}


@pytest.mark.parametrize("kind", LIVE)
def test_a_live_model_agrees_with_its_file(kind, files):
    format, load = LIVE[kind]
    live, stored = signature(load(files(format))), signature(files(format))
    assert (live.inputs, live.outputs) == (stored.inputs, stored.outputs)
    assert (live.constraints, live.assumed) == (stored.constraints, stored.assumed)
    has_unnamed_ties = format == "pt2" and not at_least("torch", "2.9")
    if kind != "InferenceSession" and not has_unnamed_ties:
        assert (
            live.to_dict()["parameters"]["by_dtype"] == stored.to_dict()["parameters"]["by_dtype"]
        )


def test_a_live_keras_model_also_knows_its_outputs(files):
    live = signature(models.keras_model())
    assert live.inputs == signature(files("keras")).inputs
    assert live.outputs == signature(files("savedmodel")).outputs
    sequential = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2, name="y")])
    assert texts(signature(sequential).outputs) == {"y": "float32[?, 2]"}


def test_a_module_is_traced_with_specs():
    made = signature(models.encoder(), inputs=dict.fromkeys(["mask", "ids"], "int64[batch, seq]"))
    assert list(made.inputs) == ["ids", "mask"]
    assert texts(made.outputs) == {
        "logits": "float32[batch, seq, 50]",
        "pooled": "float32[batch, 8]",
    }
    assert made.to_dict()["constraints"] == ["seq <= 64"]


def test_a_module_is_traced_with_examples_and_keeps_the_dims_names():
    model = models.module(lambda self, x, k, y: torch.cat([x, y]) * k)
    marks = ({0: torch.export.Dim("past")}, None, {0: torch.export.Dim("seq")})
    made = signature(model, inputs=(torch.ones(3), 2, torch.ones(4)), dynamic_shapes=marks)
    assert texts(made.outputs) == {"output_0": "float32[past + seq]"}


def test_a_big_endian_example_keeps_its_values():
    assert from_numpy(np.array([1, 2], ">f4"), "cpu").tolist() == [1, 2]


def test_an_untraced_module_shows_its_parameters():
    model = models.encoder()
    made = signature(model)
    assert made.to_dict()["parameters"]["count"] == sum(p.numel() for p in model.parameters())
    assert made.to_dict()["unknown"] == ["inputs", "outputs"]


def test_a_jitted_function_is_traced_with_specs():
    made = signature(jax.jit(lambda x: x[:, :4].T), inputs={"x": "f32[b, n]"}, require="n >= 4")
    assert texts(made.outputs) == {"output_0": "float32[4, b]"}


def test_a_tf_function_gives_its_input_signature_or_is_traced():
    declared = tf.function(lambda x: {"y": x[:, 0]}, input_signature=[tf.TensorSpec([None, 2])])
    assert texts(signature(declared).outputs) == {"y": "float32[?]"}
    made = signature(tf.function(lambda x: tf.cast(x, tf.half)), inputs={"x": "i32[batch, 2]"})
    assert texts(made.inputs) | texts(made.outputs) == {
        "x": "int32[batch, 2]",
        "output_0": "float16[?, 2]",
    }


def test_a_state_dict_is_a_parameter_set(files):
    state = {"weight": torch.ones(4, 3), "steps": np.arange(5)}
    assert check(state, against=files("safetensors")).ok
    assert list(signature({"layer": {"w": jax.numpy.ones(2)}}).parameters) == ["layer.w"]


@pytest.mark.parametrize("thing", [42, object(), torch.ones(2), {"a": "text"}], ids=type)
def test_anything_else_is_refused(thing):
    with pytest.raises(DLTypesError, match="not a model"):
        signature(thing)
