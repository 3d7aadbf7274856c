"""Specs in each framework's own terms, put to that framework's own use."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import torch

from dltypes import DLTypesError, LossWarning, Quantization, signature, spec
from tests.support import graphs
from tests.support.models import module, texts

pytestmark = pytest.mark.filterwarnings("error::dltypes.LossWarning")

LIMITED = signature(
    inputs={"x": "float32[batch, h]", "extra": {"y": "int32[2*batch + 1]"}},
    require=["batch <= 8", "h % 4 == 0"],
)


@pytest.mark.parametrize(
    ("framework", "text"),
    [
        *((f, t) for f in ("tensorflow", "keras", "onnx") for t in ("bfloat16[?, 3]", "int32[]")),
        ("tensorflow", "string"),
        ("onnx", "uint4"),
        ("onnx", "float16[batch, past + seq, (h + 1)//2]"),
        ("jax", "bfloat16[batch, 2*seq + 1, 3]"),
        ("jax", "int8[n*n, min(n, 4), n//2, n % 3, 7 - n]"),
        ("jax", "bool[]"),
    ],
)
def test_a_spec_that_a_framework_can_hold_comes_back_whole(framework, text):
    assert spec(spec(text).to(framework)) == spec(text)


@pytest.mark.parametrize(
    ("framework", "flags"),
    [("onnx", ["optional", "sequence"]), ("tensorflow", ["optional"]), ("keras", ["optional"])],
)
def test_optional_and_sequence_types_come_back_whole(framework, flags):
    ours = replace(spec("float32[?, 2]"), **dict.fromkeys(flags, True))
    assert spec(ours.to(framework)) == ours


def test_native_specs_are_what_one_would_write_by_hand():
    ours = spec("float16[?, 3]")
    assert ours.to("tensorflow", name="x") == tf.TensorSpec([None, 3], tf.float16, "x")
    assert ours.to("onnx", name="x") == graphs.value("x", onnx.TensorProto.FLOAT16, [None, 3])
    assert keras.layers.Dense(2)(ours.to("keras")).shape == (None, 2)
    assert spec("int32[2]").to("jax") == jax.ShapeDtypeStruct((2,), jnp.int32)


@pytest.mark.parametrize(
    ("ours", "framework", "lost"),
    [
        (spec("float32[batch, 3]"), "tensorflow", "names of dims.*`batch`"),
        (spec("float32[batch, 3]"), "keras", "names of dims"),
        (spec("float32[..., 3]"), "onnx", "partly known shape"),
        (spec("int64[3]"), "jax", "computes in int32"),
        (spec("float32[a*b]"), "torch", "`a\\*b`"),
        (replace(spec("int8[3]"), quantization=Quantization((0.5,))), "onnx", "`scale`"),
        (replace(spec("int8[3]"), optional=True), "jax", "`optional`"),
        (signature(inputs=["f32[n]"], require="n <= 4"), "onnx", "n <= 4"),
        (signature(inputs=["f32[n]"], require="n != 4"), "jax", "n != 4"),
        (signature(inputs=["f32[n]"], require="n >= 0"), "jax", "n >= 0"),
        (signature(inputs=["f32[n, m]"], require="n <= m"), "torch", "m >= n"),
    ],
)
def test_a_loss_is_reported_at_the_callers_line(ours, framework, lost):
    with pytest.warns(LossWarning, match=lost) as caught:
        ours.to(framework)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("ours", "framework", "cause"),
    [
        (spec("floating[3]"), "tensorflow", "one dtype"),
        (spec("float32"), "jax", "number of dims"),
        (spec("float6_e2m3fn[3]"), "tensorflow", "nearest"),
        (replace(spec("int8[3]"), sequence=True), "jax", "no sequence type"),
        (spec("int8[3]"), "numpy", "no specs for numpy"),
    ],
)
def test_what_cannot_be_translated_is_refused(ours, framework, cause):
    with pytest.raises(DLTypesError, match=cause):
        ours.to(framework)


def test_64_bits_are_no_loss_in_the_x64_mode():
    assert spec("int64[3]").to("jax-x64").dtype == np.int64


def test_jax_specs_made_one_by_one_work_together():
    x, y = spec("float32[n, 2]").to("jax"), spec("float32[n, ?]").to("jax")
    exported = jax.export.export(jax.jit(lambda x, y: x.T @ y))(x, y)
    assert exported.call(np.ones((3, 2), "f"), np.ones((3, 5), "f")).shape == (2, 5)


def accepts(function, batch, h, wrap):
    try:
        function(x=wrap(np.ones((batch, h), "f")), extra={"y": wrap(np.ones(2 * batch + 1, "i"))})
    except (ValueError, AssertionError, RuntimeError):
        return False
    return True


def test_jax_enforces_the_limits():
    exported = jax.export.export(jax.jit(lambda x, extra: x + extra["y"][0]))(**LIMITED.to("jax"))
    sizes = [(8, 12), (9, 12), (8, 10)]
    assert [accepts(exported.call, *s, jnp.asarray) for s in sizes] == [True, False, False]
    back = signature(inputs=LIMITED.to("jax"))
    assert (back.inputs, set(back.constraints)) == (LIMITED.inputs, set(LIMITED.constraints))


def test_torch_enforces_the_limits():
    model = module(lambda self, x, extra: x.reshape(x.shape[0], -1, 4) + extra["y"][0])
    examples = {"x": torch.ones(3, 8), "extra": {"y": torch.ones(7, dtype=torch.int32)}}
    program = torch.export.export(model, (), examples, dynamic_shapes=LIMITED.to("torch"))
    sizes = [(8, 12), (9, 12), (8, 10)]
    assert [accepts(program.module(), *s, torch.tensor) for s in sizes] == [True, False, False]


@pytest.mark.parametrize("order", [1, -1])
def test_torch_exports_with_a_dim_that_is_less_than_another(order):
    shapes = signature(inputs=["f32[n]", "f32[n - 3]"][::order]).to("torch")
    examples = (torch.ones(8), torch.ones(5))[::order]
    program = torch.export.export(
        module(lambda self, x, y: (x, y)), examples, dynamic_shapes=shapes
    )
    assert len(program.module()(*(torch.ones(99), torch.ones(96))[::order])[0]) > 90
    assert not any("<=" in limit for limit in signature(program).to_dict()["constraints"])
    assert signature(inputs=["f32[n - 3]"], require="n <= 3").to("torch") == ({},)


def test_dynamic_shapes_give_a_signature_with_their_names_and_ranges():
    batch = torch.export.Dim("batch", min=2, max=64)
    made = signature(
        inputs=(torch.ones(3, 4), [torch.ones(7, 5, dtype=torch.half)]),
        dynamic_shapes=({0: batch}, [(2 * batch + 1, torch.export.Dim.AUTO)]),
    )
    assert texts(made.inputs) == {
        "input_0": "float32[batch, 4]",
        "input_1.0": "float16[2*batch + 1, ?]",
    }
    assert made.to_dict()["constraints"] == ["2 <= batch <= 64"]


def test_onnx_runtime_shows_the_value_infos():
    inputs = signature(inputs={"x": "float32[batch, 2*n]"}).to("onnx")
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    model = graphs.model(inputs, [spec("float32[batch, 2*n]").to("onnx", name="y")], [node])
    onnx.checker.check_model(model, full_check=True)
    argument = onnxruntime.InferenceSession(model.SerializeToString()).get_inputs()[0]
    assert (argument.name, argument.shape) == ("x", ["batch", "2*n"])
    assert texts(signature(inputs=inputs).inputs) == {"x": "float32[batch, 2*n]"}


def test_tensorflow_traces_with_the_nested_specs():
    with pytest.warns(LossWarning):
        native = LIMITED.to("tensorflow")
    traced = tf.function(lambda x, extra: extra["y"]).get_concrete_function(**native)
    assert (traced.output_dtypes, traced.output_shapes.as_list()) == (tf.int32, [None])
