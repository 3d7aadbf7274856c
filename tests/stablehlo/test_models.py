"""Whole conversions of JAX models, run afterwards at sizes that the conversion never saw."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen, nnx
from jax import export, lax

import dltypes
from dltypes.core.finding import ConversionError
from dltypes.errors import RunError, UsageError
from dltypes_stablehlo import Input, Weight, translate
from tests.stablehlo.differential import assert_same, normal, runner
from tests.support.releases import since

KEY = jax.random.key(0)


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, ids, mask):
        positions = self.param("positions", linen.initializers.normal(), (64, 16))
        x = linen.Embed(50, 16)(ids) + positions[: ids.shape[1]]
        allowed = linen.make_causal_mask(ids, dtype=bool) & (mask > 0)[:, None, None]
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x), mask=allowed)
        x += linen.Dense(16)(linen.gelu(linen.Dense(32)(linen.LayerNorm()(x))))
        return {"logits": linen.Dense(50)(x), "pooled": x.mean(1)}


class UNet(linen.Module):
    @linen.compact
    def __call__(self, image):
        skip = linen.relu(linen.BatchNorm(True)(linen.Conv(4, (3, 3))(image)))
        x = linen.Conv(8, (3, 3), 2)(linen.max_pool(skip, (2, 2), (2, 2)))
        x = linen.ConvTranspose(4, (3, 3), (2, 2))(linen.GroupNorm(2)(x))
        x = jax.image.resize(x, skip.shape, "bilinear")
        return linen.Conv(1, (1, 1))(jnp.concatenate([x, skip], -1))


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def gru(params, x):
    def cell(h, row):
        update, reset = jnp.split(jax.nn.sigmoid(jnp.concatenate([row, h], 1) @ params["g"]), 2, 1)
        h += update * (jnp.tanh(jnp.concatenate([row, reset * h], 1) @ params["c"]) - h)
        return h, h

    last, states = lax.scan(cell, jnp.zeros((x.shape[0], 4)), x.swapaxes(0, 1))
    return states.swapaxes(0, 1), last


def random_variables(module, *examples):
    """Tracing `init` is faster than running it, and gives no zeros that would hide a mistake."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, KEY, *examples)
    made = jax.tree.map(lambda x: random.uniform(-0.5, 0.5, x.shape).astype(x.dtype), shapes)
    return made | jax.tree.map(np.abs, {k: v for k, v in made.items() if k == "batch_stats"})


def specs(ports):
    return {name: str(spec) for name, spec in ports.items()}


def codes(conversion):
    return [finding.code for finding in conversion.report.findings]


def saved(path, function, *specs, platforms=None):
    structs = [dltypes.spec(text).to("jax-x64") for text in specs]
    path.write_bytes(export.export(jax.jit(function), platforms=platforms)(*structs).serialize())
    return path


def test_a_linen_transformer_keeps_its_names_dims_and_limits(tmp_path):
    ids = np.random.default_rng(0).integers(0, 50, (5, 37), "int32")
    mask, model = (ids % 7 > 0).astype("int32"), Transformer()
    params = random_variables(model, ids, mask)
    inputs = {"ids": "int32[batch, seq]", "mask": "int32[batch, seq]"}
    path = tmp_path / "m.onnx"
    done = dltypes.convert_model(
        model.apply, path, inputs=inputs, params=params, require="seq <= 64"
    )
    assert codes(done) == ["lost-limit"]
    assert specs(done.signature.inputs) == inputs
    assert specs(done.signature.outputs) == {
        "logits": "float32[batch, seq, 50]",
        "pooled": "float32[batch, 16]",
    }
    assert "params.Embed_0.embedding" in done.signature.parameters
    assert_same(runner(done.model)(ids, mask), jax.jit(model.apply)(params, ids, mask))
    (proved,) = dltypes.check(path).models
    assert proved.verdict == "proved"
    assert proved.coverage["resolved"] == proved.coverage["tensors"]


@pytest.mark.full
def test_a_conv_net_with_upsampling():
    image, model = normal(3, 44, 20, 3), UNet()
    params = random_variables(model, image)
    done = dltypes.convert_model(
        model, to="onnx", inputs=["float32[n, 4*h, 4*w, 3]"], params=params
    )
    assert codes(done) == []
    assert specs(done.signature.inputs) == {"image": "float32[n, 4*h, 4*w, 3]"}
    assert_same(runner(done.model)(image), jax.jit(model.apply)(params, image))


def test_a_recurrent_net_from_a_file_for_two_platforms(tmp_path, run):
    params, x = {"g": normal(7, 8), "c": normal(7, 4)}, normal(6, 53, 3)
    path, result = tmp_path / "m.jaxexp", tmp_path / "m.onnx"
    saved(path, lambda x: gru(params, x), "float32[b, steps, 3]", platforms=["cuda", "cpu"])
    done = run("convert", path, result, "--format", "json")
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["findings"] == []
    assert list(specs(dltypes.signature(result).outputs).values()) == [
        "float32[b, steps, 4]",
        "float32[b, 4]",
    ]
    assert_same(runner(onnx.load(result))(x), jax.jit(gru)(params, x))


def test_an_nnx_module_is_converted_in_eval_mode_and_left_as_it_was():
    model, x = Classifier(nnx.Rngs(0)), normal(11, 3)
    done = dltypes.convert_model(model, to="onnx", inputs={"x": "float32[n, 3]"}, verify=False)
    assert codes(done) == ["eval-mode", "unverified"]
    assert {"hidden.kernel", "norm.mean"} <= set(done.signature.parameters)
    assert not model.dropout.deterministic
    model.eval()
    assert_same(runner(done.model)(x), model(x))


def test_an_nnx_module_that_changes_its_state_is_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return x * self.calls[...]

    with pytest.raises(ConversionError, match="updates `calls`"):
        dltypes.convert_model(Counter(), to="onnx", inputs=["float32[n]"], verify=False)


def test_a_random_stream_that_no_output_uses_is_no_lost_state():
    model, x = nnx.RNN(nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0))), normal(2, 9, 3)
    done = dltypes.convert_model(model, to="onnx", inputs=["float32[b, n, 3]"], verify=False)
    assert_same(runner(done.model)(x), nnx.jit(type(model).__call__)(model, x))


def test_that_a_window_fits_becomes_a_limit():
    def function(x):
        return linen.avg_pool(lax.conv(x, normal(2, 2, 3), (1,), "VALID").mT, (2,), (2,))

    done = dltypes.convert_model(function, to="onnx", inputs=["float32[1, 2, n]"], verify=False)
    assert done.report.models[0].constraints == ("n >= 4",)
    assert_same(runner(done.model)(normal(1, 2, 4)), function(normal(1, 2, 4)))


def test_64_bit_models_keep_their_types_and_jax_stays_in_32_bits():
    with jax.enable_x64(True):
        struct = jax.ShapeDtypeStruct(export.symbolic_shape("n"), "int64")
        exported = export.export(jax.jit(lambda i: i * 2**33), platforms=["tpu"])(struct)
    for source, inputs in ((exported, None), (lambda i: i * 2**33, ["int64[n]"])):
        done = dltypes.convert_model(source, to="onnx", inputs=inputs)
        assert runner(done.model)(np.array([3]))[0].tolist() == [3 * 2**33]
    assert not jax.config.jax_enable_x64


def test_examples_can_be_nested_unused_or_no_arrays():
    def function(batch, unused, scale):
        return {"sum": batch["b"] + batch["a"] * scale, "same": [batch["a"], batch["a"]]}

    a, b = normal(2, 3), normal(3)
    examples = ({"b": b, "a": a}, normal(1), 2.0)
    done = dltypes.convert_model(jax.jit(function), to="onnx", inputs=examples, verify=False)
    assert list(done.signature.inputs) == ["batch.b", "batch.a", "unused"]
    assert list(done.signature.outputs) == ["same.0", "same.1", "sum"]
    assert codes(done) == ["fixed-argument", "unverified"]
    assert_same(runner(done.model)(b, a, normal(1)), function(*examples))


def test_everything_that_cannot_be_translated_is_listed_at_once(tmp_path):
    def function(x):
        inverse = jnp.linalg.cholesky(x)
        return jnp.tanh(jnp.fft.fft(inverse))

    with pytest.raises(ConversionError) as caught:
        dltypes.convert_model(function, tmp_path / "m.onnx", inputs=["float32[3, 3]"], verify=False)
    line, error = function.__code__.co_firstlineno, caught.value
    assert f"(linear algebra) at `{__file__}:{line + 1}`" in error.message
    assert f"`tanh` of complex numbers at `{__file__}:{line + 2}`" in error.message
    assert "complex numbers at `output_0`" in error.message
    assert "outside the model" in error.hint
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "options", "error", "words"),
    [
        (lambda x: x, {}, UsageError, "nothing says what it takes"),
        (gru, {"inputs": ["float32[n]"]}, UsageError, "pass them as `params`"),
        (UNet(), {"inputs": ["float32[n]"]}, UsageError, "params=model.init"),
        (lambda image: image, {"inputs": {"imag": "int8[]"}}, dltypes.DLTypesError, "`image`\\?"),
        (lambda x: x.reshape(2, -1), {"inputs": ["int8[n]"]}, ConversionError, "require="),
        (lambda x: jax.debug.print("{}", x), {"inputs": ["int8[]"]}, ConversionError, "remove"),
        (jax.random.uniform, {"inputs": [KEY]}, ConversionError, "key_data"),
        (lambda x: None, {"inputs": ["int8[]"]}, ConversionError, "returns no array"),
    ],
)
def test_a_mistake_is_named_with_its_fix(function, options, error, words):
    with pytest.raises(error, match=words):
        dltypes.convert_model(function, to="onnx", verify=False, **options)


@since("tensorflow", "2.20", "what JAX 0.8 writes")
def test_the_module_that_jax2tf_writes_is_translated_without_copying_weights():
    import tensorflow as tf
    from jax.experimental import jax2tf

    table = normal(100, 3)
    function = jax2tf.convert(
        lambda table, ids, weights: (table[ids] * weights[..., None]).reshape(-1, 3),
        polymorphic_shapes=[None, "b, 2*n", "b, 2*n"],
        native_serialization_platforms=["cuda", "cpu"],
    )
    given = [
        tf.TensorSpec((100, 3)),
        tf.TensorSpec((None, None), tf.int32),
        tf.TensorSpec((None, None)),
    ]
    graph = tf.function(function, autograph=False).get_concrete_function(*given).graph
    (op,) = (op for op in graph.get_operations() if op.type == "XlaCallModule")
    arguments = [
        Weight("table", table),
        Input("ids", np.dtype("int32"), [None, None]),
        Input("weights", np.dtype("float32"), [None, None]),
    ]
    platforms = [name.decode() for name in op.get_attr("platforms")]
    done = translate(op.get_attr("module"), arguments, platforms=platforms)
    assert np.shares_memory(done.model.graph.initializers["table"].const_value.numpy(), table)
    assert done.index_limits == {"ids": 100}
    sizes = {"ids_0": 2, "ids_1": 4, "weights_0": 2, "weights_1": 4}
    for change, fits in (
        ({}, True),
        ({"weights_0": 3}, False),
        ({"ids_1": 3, "weights_1": 3}, False),
    ):
        assert all(limit.holds(sizes | change) for limit in done.limits) == fits
    ids, weights = np.arange(8, dtype="int32").reshape(2, 4), normal(2, 4)
    assert_same(runner(done.model)(ids, weights), (table[ids] * weights[..., None]).reshape(-1, 3))
    with pytest.raises(RunError, match="takes 3 arguments"):
        translate(op.get_attr("module"), arguments[1:], platforms=platforms)
    with pytest.raises(RunError, match="cannot be read"):
        translate(op.get_attr("module")[:200], arguments)
