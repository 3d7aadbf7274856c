"""Known traps: what the frameworks really do, what the rules say, and the audit of a model in
which each is planted."""

import math
import operator

import jax
import jax.numpy as jnp
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import dltypes
from dltypes import DLTypesError, promote
from dltypes_onnx import probe as onnx_probe
from tests.support.audits import audited
from tests.support.releases import at_least

MAKERS = {"numpy": np.asarray, "torch": lambda a: dltypes.convert(np.asarray(a), "torch"),
          "jax": jnp.asarray, "tensorflow": tf.constant}  # fmt: skip
OPERATORS = {"add": operator.add, "multiply": operator.mul, "divide": operator.truediv}
SUMS = {"numpy": np.sum, "torch": torch.sum, "jax": jnp.sum, "tensorflow": tf.reduce_sum}
MEANS = {"numpy": np.mean, "jax": jnp.mean, "tensorflow": tf.reduce_mean}
BFLOAT16 = np.ones(1, ml_dtypes.bfloat16)
INF, NAN = math.inf, math.nan
# ONNX Runtime 1.22 wraps an integer sum, and 1.30 saturates it.
ONNX_SUM = 2**31 - 1 if at_least("onnxruntime", "1.30") else 0


@pytest.mark.parametrize(
    ("op", "operands", "results"),
    [
        ("divide", (np.int32([-7]), 2), {"torch jax": ("float32", -3.5), "numpy tensorflow": ("float64", -3.5), "onnx": ("int32", -3)}),
        ("add", (np.float16([1]), np.array(1e5, "f4")), {"torch": ("float16", INF), "jax numpy": ("float32", 100_001)}),
        ("add", (np.int8([100]), np.array(100, "i4")), {"torch": ("int8", -56), "jax numpy": ("int32", 200)}),
        ("add", (np.int32([70_000]), np.float16([1])), {"torch jax": ("float16", INF), "numpy": ("float64", 70_001)}),
        ("add", (np.uint32([3e9]), np.int32([1])), {"jax": ("int32", 3_000_000_001 - 2**32), "numpy": ("int64", 3_000_000_001)}),
        ("multiply", (np.float16([0]), -1e9), {"torch": ("float16", 0), "numpy jax tensorflow onnx": ("float16", NAN)}),
        ("multiply", (np.int32([3]), np.float32(0.5)), {"tensorflow": ("int32", 0), "torch jax": ("float32", 1.5)}),
        ("multiply", (BFLOAT16, np.sqrt(2)), {"torch tensorflow": ("bfloat16", 1.4140625), "jax": ("float32", np.float32(2**0.5)), "numpy": ("float64", 2**0.5)}),
        ("sum", (np.int32([2**30] * 4),), {"jax tensorflow": ("int32", 0), "onnx": ("int32", ONNX_SUM), "numpy torch": ("int64", 2**32)}),
        ("mean", (np.int32([1, 2]),), {"tensorflow onnx": ("int32", 1), "jax": ("float32", 1.5), "numpy": ("float64", 1.5)}),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_rules_name_the_dtype_of_each_trap(op, operands, results):
    for names, (dtype, value) in results.items():
        for framework in names.split():
            if framework == "onnx":
                real = onnx_probe.function(op)(*operands)
            else:
                given = [MAKERS[framework](x) if type(x) is np.ndarray else x for x in operands]
                real = (OPERATORS.get(op) or {"sum": SUMS, "mean": MEANS}[op][framework])(*given)
            assert dltypes.dtype(real).name == dtype
            assert promote(*operands, op=op, framework=framework).name == dtype
            number = dltypes.convert(real, "numpy").astype(np.float64).item()
            np.testing.assert_array_equal(number, value)


def test_the_rules_follow_the_op_where_the_frameworks_own_answer_does_not():
    ints, flags = torch.ones(2, dtype=torch.int32), torch.ones(2, dtype=torch.bool)
    assert torch.result_type(ints, ints) != (ints / ints).dtype
    assert promote(ints, ints, op="divide", framework="torch") is dltypes.dtype(ints / ints)
    assert torch.result_type(flags, flags) == torch.bool
    wide = torch.ones(2, dtype=torch.uint32)
    assert (wide.to("meta") + wide.to("meta")).dtype == torch.uint32
    for a, op, function in ((flags, "subtract", operator.sub), (wide, "add", operator.add)):
        with pytest.raises(RuntimeError):
            function(a, a)
        with pytest.raises(DLTypesError):
            promote(a, a, op=op, framework="torch")
    x = jnp.ones(2, bool)
    assert jnp.result_type(x, x) != (x // x).dtype
    assert promote(x, x, op="floor_divide", framework="jax") is dltypes.dtype(x // x)


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2).half()
        self.register_buffer("scale", torch.tensor(1e5))

    def forward(self, x, counts, mask):
        hidden = self.linear(x)
        return (
            hidden + self.scale,  # <- narrowing
            counts.to(torch.int8) + counts.max(),  # <- narrowing
            counts * 700 + hidden,  # <- narrowing
            hidden + (1 - mask) * -1e9,  # <- other-value
            hidden.bfloat16() * np.sqrt(2),  # <- other-dtype
            (counts // 100 * 2**30).sum(),  # <- other-value
            counts / 2,
        )


def torch_inputs():
    return torch.ones(2, 2).half(), torch.full((2, 2), 100).int(), torch.ones(2, 2).half()


def test_the_audit_finds_the_traps_in_a_torch_model():
    found = audited(TorchModel(), *torch_inputs(), to="jax", marked=TorchModel.forward)
    messages = [finding.message for finding in found]
    assert "gives inf" in messages[0]
    assert "gives -56 for `100 + 100`, not 200" in messages[1]
    assert "0 in torch for `0 * -1000000000`, and the float16 nan in jax" in messages[3]
    assert "is bfloat16 in torch, and float32 in jax" in messages[4]
    assert "4294967296 in torch for these inputs, and the int32 0 in jax" in messages[5]


@pytest.mark.parametrize(
    ("to", "code", "text"),
    [
        ("numpy", "other-dtype", "float32 in torch, and float64 in numpy"),
        ("tensorflow", "other-dtype", "float32 in torch, and float64 in tensorflow"),
        ("onnx", "other-value", "-3.5 in torch for `-7 / 2`, and the int32 -3 in onnx"),
    ],
)
def test_the_audit_finds_integer_division(to, code, text):
    (finding,) = dltypes.audit(lambda x: x / 2, torch.tensor([-7]).int(), to=to).findings
    assert finding.code == code
    assert text in finding.message
    assert "float32" in finding.hint


@pytest.mark.parametrize(
    ("to", "text"), [("tensorflow", "int32 0 in tensorflow"), ("onnx", "onnx takes only one dtype")]
)
def test_the_audit_finds_a_numpy_scalar_that_the_target_truncates(to, text):
    (finding,) = dltypes.audit(lambda x: x * np.float32(0.5), torch.ones(2).int(), to=to).findings
    assert text in finding.message


@pytest.mark.parametrize("to", ["tensorflow", "onnx"])
def test_the_audit_finds_a_mean_that_the_target_truncates(to):
    (finding,) = dltypes.audit(lambda x: x.mean(), jnp.array([1, 2]), to=to).findings
    assert f"1.5 in jax for these inputs, and the int32 1 in {to}" in finding.message


def test_the_audit_finds_the_traps_in_a_jax_model():
    @jax.jit
    def model(weights, x, counts, ids):
        hidden = x @ weights
        return (
            counts * 700 + hidden,  # <- narrowing
            ids + counts,  # <- narrowing
            (hidden * 0) * -1e9,  # <- narrowing
            hidden.astype(jnp.bfloat16) * np.sqrt(2),  # <- widening
            jnp.sum(counts // 100 * 2**30),  # <- narrowing
            (counts - 93) // (counts - 100),  # <- zero-division
        )

    x, ids = jnp.ones((2, 2), jnp.float16), np.full(2, 3e9, np.uint32)
    arguments = x, x, jnp.full((2, 2), 100, jnp.int32), ids
    model(*arguments)  # Once it is compiled, calling it runs none of its Python.
    found = audited(model, *arguments, to="jax")
    assert "gives -2 for `7 // 0`" in found[-1].message


def test_the_audit_finds_the_traps_in_a_tensorflow_model():
    @tf.function
    def model(x, counts):
        hidden = tf.matmul(x, x)
        return (
            counts / 2,  # <- widening
            (hidden * 0) * -1e9,  # <- narrowing
            counts * np.float32(0.5),  # <- narrowing
            tf.reduce_sum(tf.ones_like(counts) * 2**30),  # <- narrowing
            tf.reduce_mean(counts),  # <- narrowing
            hidden * (counts > 1),  # <- narrowing
        )

    arguments = tf.ones((2, 2), tf.float16), tf.constant([[1, 2], [1, 2]])
    model(*arguments)
    found = audited(model, *arguments, to="tensorflow", marked=model.python_function)
    assert "gives 1 for these inputs, not 1.5" in found[4].message


def test_the_audit_finds_layers_that_keras_lowers_and_autocast_does_not():
    table, norm, linear = torch.nn.Embedding(4, 2), torch.nn.LayerNorm(2), torch.nn.Linear(2, 2)

    @torch.autocast("cpu", torch.bfloat16)
    def in_torch(ids):
        x = table(ids)  # <- other-dtype
        x = norm(x)  # <- other-dtype
        return linear(x)

    found = audited(in_torch, torch.tensor([1]), to="keras")
    assert all("is float32 in torch, and bfloat16 in keras" in f.message for f in found)

    layers, policy = keras.layers, {"dtype": "mixed_bfloat16"}

    def in_keras(ids):
        x = layers.Embedding(4, 2, **policy)(ids)  # <- other-dtype
        x = layers.LayerNormalization(**policy)(tf.cast(x, tf.float32))  # <- other-dtype
        return layers.Dense(2, **policy)(x)

    found = audited(in_keras, tf.constant([1]), to="torch")
    assert all("is bfloat16 in keras, and float32 in torch" in f.message for f in found)
