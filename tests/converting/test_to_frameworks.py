"""Converting to torch, JAX and TensorFlow: what is kept, reported and refused."""

import json

import jax
import numpy as np
import onnx
import onnx.parser
import pytest
import tensorflow as tf
import torch

import dltypes
from dltypes import ConversionError, DLTypesError, convert_model, register_lowering
from dltypes.lowering import custom
from tests.lowering.graphs import ints, model_of
from tests.support.reports import codes

FILES = {"torch": "m.pt2", "jax": "m.jaxexp", "tensorflow": "saved"}
LOOKUP = model_of(
    'g (int64[batch, seq] "the ids", float[batch, seq] Scale) => (float[batch, seq] "z/0", int64[batch] a) {'
    's = Shape<start=1>("the ids") p = Slice(table, zero, s) t = Gather(table, "the ids") u = Add(t, p)'
    '"z/0" = Mul(u, Scale) a = ArgMax<axis=1, keepdims=0>(Scale)}',
    table=(300,), zero=ints(0),
)  # fmt: skip


@pytest.fixture(autouse=True)
def no_custom_lowerings(monkeypatch):
    monkeypatch.setattr(custom, "_registered", {})


@pytest.mark.parametrize("to", FILES)
def test_a_file_keeps_names_dims_and_limits_or_reports_their_loss(to, tmp_path):
    result = convert_model(LOOKUP, tmp_path / FILES[to], to=to)
    stored, found = dltypes.signature(tmp_path / FILES[to]), codes(result.report)
    assert result.report.models[0].verdict == "tested"
    assert set(stored.outputs) == {"z/0", "a"}
    assert set(stored.inputs) == {"the ids" if to == "jax" else "the_ids", "Scale"}
    assert not any(isinstance(dim, int) for spec in stored.inputs.values() for dim in spec.shape)
    assert any(str(limit).endswith("<= 300") for limit in stored.constraints) != (
        "lost-limit" in found
    )
    assert ("lost-name" in found, "narrowed" in found) == (to != "jax", to == "jax")
    assert stored.outputs["a"].dtype.name == ("int32" if to == "jax" else "int64")
    assert [path.name for path in tmp_path.iterdir()] == [FILES[to]]


def test_the_signature_of_a_live_jax_model_has_the_dtypes_that_it_returns():
    model = model_of("g (double[n] x) => (double[n] y, int64[1] i) {y = Neg(x) i = ArgMax(x)}")
    result = convert_model(model, to="jax")
    returned = [str(output.dtype) for output in result.model(np.ones(3, np.float32))]
    assert [spec.dtype.name for spec in result.signature.outputs.values()] == returned
    assert (returned, result.signature.inputs["x"].dtype.name) == (["float32", "int32"], "float32")


def test_jax_x64_keeps_64_bits_and_leaves_the_flag_alone(tmp_path):
    result = convert_model(LOOKUP, tmp_path / "m.jaxexp", to="jax-x64")
    assert "narrowed" not in codes(result.report)
    assert jax.export.deserialize(bytearray((tmp_path / "m.jaxexp").read_bytes())).platforms == (
        "cpu",
        "cuda",
    )
    inputs = np.ones((1, 2), np.int64), np.ones((1, 2), np.float32)
    assert result.model(*inputs)[1].dtype == np.int64
    assert not jax.config.jax_enable_x64
    with pytest.raises(DLTypesError, match="enable_x64"):
        jax.jit(result.model)(*inputs)


def test_all_that_cannot_convert_is_listed_before_any_work(tmp_path):
    model = model_of(
        "g (float[n, n] x) => (int32[n, 1] a, float[n, n] b, float c, int64[?, ?] d) {"
        "[first] a = Multinomial(x) [second] b = own.Mine(x) c = own.Other(x) [third] d = NonZero(x)}"
    )
    with pytest.raises(ConversionError) as refusal:
        convert_model(model, tmp_path / "m.jaxexp")
    errors = refusal.value.report.errors
    assert [(f.code, f.where) for f in errors] == [
        ("no-lowering", "first"),
        ("no-lowering", "second"),
        ("no-lowering", "c"),
        ("value-shaped", "third"),
    ]
    assert list(tmp_path.iterdir()) == []


def test_a_shape_from_values_is_eager_in_jax_and_traced_in_the_others(tmp_path):
    model = model_of(
        "g (float[n] x) => (float[?] y) {c = Greater(x, k) y = Compress(x, c)}", k=np.float32(0)
    )
    in_jax = convert_model(model, to="jax")
    assert "eager-only" in codes(in_jax.report)
    assert in_jax.model(np.float32([1, -1, 2]))[0].tolist() == [1, 2]
    for to in ("torch", "tensorflow"):
        assert convert_model(model, tmp_path / FILES[to], to=to).report.ok


@pytest.mark.parametrize("to", FILES)
def test_a_registered_lowering_is_traced_into_the_result(to, tmp_path):
    model = model_of("g (float[n] x) => (float[n] y) {y = own.Scale<by=3.0>(x)}")
    register_lowering("own", "Scale")(lambda x, by: x * by)
    register_lowering("own", "Scale", framework="jax")(lambda x, by: x * -by)
    result = convert_model(model, tmp_path / FILES[to], to=to, verify=False)
    (y,) = result.model(dltypes.convert(np.float32([2]), to, copy=True))
    assert float(y[0]) == (-6 if to == "jax" else 6)
    assert result.report.models[0].verdict == "unchecked"


def test_a_mismatch_names_the_first_tensor_that_diverges_and_writes_nothing(tmp_path):
    model = model_of("g (float[n] x) => (float[n] y) {a = Neg(x) wrong = Tanh(a) y = Exp(wrong)}")
    register_lowering("", "Tanh")(torch.sin)
    with pytest.raises(ConversionError) as refusal:
        convert_model(model, tmp_path / "m.pt2")
    (error,) = refusal.value.report.errors
    assert (error.code, error.where) == ("output-mismatch", "y")
    assert "the first to diverge is `wrong`" in error.node
    assert list(tmp_path.iterdir()) == []


def test_a_random_model_is_compared_on_what_is_deterministic():
    model = model_of(
        "g (float[n] x) => (float[n] noise, float[n] y) {noise = RandomNormalLike(x) y = Tanh(x)}"
    )
    result = convert_model(model, to="jax")
    assert [f.where for f in result.report.findings if f.code == "random-output"] == [None, "noise"]
    draws = (result.model(np.ones(3, "f4"), key=jax.random.key(k))[0].tolist() for k in (1, 2))
    assert next(draws) != next(draws)
    register_lowering("", "Tanh")(torch.sin)
    with pytest.raises(ConversionError, match="output `y`"):
        convert_model(model, to="torch")


def test_dims_that_must_agree_become_one():
    model = model_of(
        "g (float[?, 2] a, float[?, 2] b) => (float[?, ?] y) {y = Concat<axis=1>(a, b)}"
    )
    signature = convert_model(model, to="jax").signature
    assert signature.inputs["a"] == signature.inputs["b"]


def test_external_weights_are_read_and_keep_their_dotted_names(tmp_path):
    model = model_of(
        'g (float[n, 64] x) => (float[n, 64] y) {y = MatMul(x, "net.0.weight")}',
        **{"net.0.weight": (64, 64)},
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    assert list(convert_model(tmp_path / "m.onnx", to="torch").model.state_dict()) == [
        "net.0.weight"
    ]


def test_a_folder_is_replaced_only_if_asked_and_only_if_it_is_a_saved_model(tmp_path):
    model, saved = model_of("g (float[n] x) => (float[n] y) {y = Neg(x)}"), tmp_path / "saved"
    saved.mkdir()
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(DLTypesError, match="not a folder with a saved_model.pb"):
        convert_model(model, saved, to="tensorflow", force=True)
    (saved / "saved_model.pb").touch()
    with pytest.raises(DLTypesError, match="already exists"):
        convert_model(model, saved, to="tensorflow")
    convert_model(model, saved, to="tensorflow", force=True, verify=False)
    assert tf.saved_model.load(saved)(tf.ones(1))[0] == -1
    assert list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["m.pt2", "--to", "jax"], "should not be named .pt2"),
        (["m", "--to", "tourch"], "did you mean `torch`"),
        (["m", "--to", "tvm"], "without a suffix"),
        (["m"], "the target format is not clear"),
        (["m.keras"], "cannot convert a model to .keras"),
        (["m.pt2", "--device", "tpu"], "no device tpu"),
        (["m.onnx", "--device", "tpu"], "cannot run on tpu"),
    ],
)
def test_the_command_refuses_a_target_or_device_that_it_does_not_have(run, tmp_path, args, text):
    onnx.save(LOOKUP, source := tmp_path / "source.onnx")
    result = run("convert", source, tmp_path / args[0], *args[1:])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [source])
    assert text in result.stderr


def test_the_command_needs_no_framework_in_its_own_process(run_without, tmp_path, validate):
    onnx.save(LOOKUP, source := tmp_path / "source.onnx")
    result = run_without(
        ["torch", "tensorflow"], "convert", source, tmp_path / "m.jaxexp", "--format", "json"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert validate("report", json.loads(result.stdout))["models"][0]["verdict"] == "tested"


def test_an_output_is_declared_truly_if_it_is_so_within_the_recorded_limits():
    model = model_of(
        "g (float[n] x) => (float[2] y) {y = Slice(x, zero, two)}", zero=ints(0), two=ints(2)
    )
    assert "false-declaration" in codes(dltypes.check(model))
    model.metadata_props.add(key="dltypes.require", value='["n >= 2"]')
    assert "false-declaration" not in codes(dltypes.check(model))


def test_torchscript_converts_only_with_trust_and_inputs(run, tmp_path):
    torch.jit.script(torch.nn.Linear(3, 2)).save(source := tmp_path / "script.pt")
    args = "convert", source, tmp_path / "m.jaxexp", "--input", "input=float32[n, 3]"
    assert "--trust" in run(*args).stderr
    assert run(*args, "--trust").exit_code == 0
    assert str(dltypes.signature(args[2]).inputs["input"]) == "float32[n, 3]"


@pytest.mark.full
@pytest.mark.parametrize("to", FILES)
def test_a_model_over_2_gb_goes_through_external_data(to, tmp_path, run):
    rows, width = 1 << 20, 288
    model = model_of(
        f"g (int32[n] i) => (float[n, {width}] y) {{p = Gather(a, i) q = Gather(b, i) y = Sub(p, q)}}"
    )
    with (tmp_path / "weights").open("wb") as file:
        for name in "ab":
            tensor = model.graph.initializer.add(name=name, dims=[rows, width], data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights"),
                ("offset", file.tell()),
                ("length", rows * width * 4),
            ):
                tensor.external_data.add(key=key, value=str(value))
            np.random.default_rng(ord(name)).random((rows, width), np.float32).tofile(file)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    result = run("convert", tmp_path / "m.onnx", tmp_path / FILES[to], "--to", to)
    assert ("cannot pass 2 GB" if to == "jax" else "matches its source") in result.stdout
    if to == "jax":
        assert convert_model(tmp_path / "m.onnx", to="jax").report.models[0].verdict == "tested"
    for path in tmp_path.rglob("*"):  # pytest keeps its folders.
        path.unlink() if path.is_file() else None


@pytest.mark.parametrize(
    "graph",
    [
        """g (float[n, 64] x) => (float[n, 64] y) <float one = {1}, float tiny = {1e-6}> {
        t = Tanh(x) s = Mul(t, t) d = Sub(one, s) e = Add(d, tiny) y = Log(e)}""",
        """g (int64[b, n, 1] t) => (float[b, n, 4] y)
        <float[1, 4] w = {-0.0075, 0.53, -0.82, 0.0031}, float[4] c = {-0.88, 0.26, -0.3, 0.19}> {
        f = Cast<to=1>(t) p = MatMul(f, w) q = Add(p, c) y = Sin(q)}""",
    ],
    ids=["saturated", "large angle"],
)
def test_a_value_that_hangs_on_last_bits_is_no_mismatch(graph):
    assert convert_model(model_of(graph), to="jax").report.models[0].comparisons[-1].values


@pytest.mark.parametrize("to", ["jax", "tensorflow"])
def test_a_compiler_does_not_fold_an_epsilon_away(to):
    model = model_of(
        """g (float[n] p) => (float[n] y) <float one = {1}, float tiny = {1e-8}> {
        d = Sub(one, p) e = Add(d, tiny) y = Log(e)}"""
    )
    compiled = (jax.jit if to == "jax" else tf.function)(convert_model(model, to=to).model)
    np.testing.assert_allclose(compiled(np.float32([1, 0.5]))[0], np.log([1e-8, 0.5]), rtol=1e-5)


def test_the_tolerance_is_that_of_the_coarsest_float_in_the_graph():
    model = model_of(
        "g (float[n] x) => (float[n] y) {h = Cast<to=10>(x) e = Exp(h) s = Tanh(e) m = Mul(s, e)"
        "y = Cast<to=1>(m)}"
    )
    trials = convert_model(model, to="torch").report.models[0].comparisons
    assert 1e-4 < max(trial.max_error for trial in trials) < 1e-1


def test_a_saved_jax_function_takes_an_empty_cache(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[past] a, float[seq] b) => (float[n] y) { y = Concat<axis=0>(a, b) }""")
    dltypes.convert_model(model, path := tmp_path / "m.jaxexp", require="past >= 0")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    assert exported.call(np.float32([]), np.float32([4]))["y"].tolist() == [4]
