"""Casts within a framework keep gradients, and work while it traces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dltypes import DLTypesError, cast_report, convert
from tests.support.tensors import make, read


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = lambda x: function(x)


TRACERS = {
    "jax.jit": ("jax", lambda f, x: jax.jit(f)(x)),
    "jax.vmap": ("jax", lambda f, x: jax.vmap(f)(x)),
    "tf.function": ("tensorflow", lambda f, x: tf.function(f)(x)),
    "torch.export": ("torch", lambda f, x: torch.export.export(Calling(f), (x,)).module()(x)),
    "torch.jit.trace": ("torch", lambda f, x: torch.jit.trace(f, x)(x)),
    "torch.vmap": ("torch", lambda f, x: torch.vmap(f)(x)),
    "make_fx": ("torch", lambda f, x: make_fx(f)(x)(x)),
}


@pytest.mark.parametrize(("framework", "trace"), TRACERS.values(), ids=TRACERS)
def test_tracing_allows_what_is_safe_for_every_value(framework, trace):
    def run(values, **options):
        return read(trace(lambda x: convert(x, **options), make(framework, values))).tolist()

    assert run(np.float16([1.5]), dtype="float32", casting="exact") == [1.5]
    assert run(np.int32([2**24 + 1]), dtype="float32") == [2**24]
    assert run(np.float32([1e5]), dtype="float16", casting="saturate") == [65504]
    assert run(np.float32([1e5]), dtype="float16", casting="native") == [np.inf]
    if trace is TRACERS["torch.jit.trace"][1]:
        with pytest.raises(DLTypesError, match="use `torch.export`"):
            run(np.float32([1e5]), dtype="float8_e5m2", casting="saturate")
    else:
        assert run(np.float32([1e5]), dtype="float8_e5m2", casting="saturate") == [57344]
    assert run(np.float32([1]), copy=True) == run(np.float32([1]), device="cpu") == [1]
    for options, message in (
        ({"dtype": "float16"}, '"saturate".*"native"'),
        ({"to": "numpy"}, "outside the traced function"),
        ({"to": "numpy", "dtype": "float16"}, "outside the traced function"),
    ):
        with pytest.raises(DLTypesError, match=message):
            run(np.float32([1]), **options)


@pytest.mark.parametrize("name", ["jax.jit", "tf.function"])
def test_a_constant_in_a_traced_function_is_still_checked(name):
    framework, trace = TRACERS[name]
    x, constant = (make(framework, np.float32([value])) for value in (1, 2049))

    def function(x):
        assert cast_report(constant, "float16").inexact == 1
        assert convert(constant, "numpy").tolist() == [2049]
        offset = convert(np.float64([0.5]), like=x)
        return x + offset + convert(convert(constant, dtype="float16"), like=x)

    assert read(trace(function, x)).tolist() == [2049.5]


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
def test_torch_compiles_a_cast_with_no_graph_break(dtype):
    x = torch.tensor([1e5, -3.0], requires_grad=True)
    expected = convert(x, dtype=dtype, casting="saturate")
    compiled = torch.compile(
        lambda x: convert(x, dtype=dtype, casting="saturate"), backend="aot_eager", fullgraph=True
    )
    assert compiled(x).float().equal(expected.float())


def test_a_compiled_torch_function_hands_a_tensor_over_only_outside_its_graph():
    def compiled(call):
        return torch.compile(lambda x: call(x + 1, "jax"), backend="eager")

    x = torch.ones(2, dtype=torch.bfloat16)
    assert compiled(torch.compiler.disable(convert))(x).tolist() == [2, 2]
    with pytest.raises(DLTypesError, match="outside the traced function"):
        compiled(convert)(x)


def gradient(framework, function, array):
    """Of twice the sum."""
    x = make(framework, array)
    if framework == "torch":
        return torch.autograd.grad(2 * function(x.requires_grad_()).float().sum(), x)[0]
    if framework == "jax":
        with jax.enable_x64(True):
            return jax.grad(lambda x: 2 * function(x).astype("float32").sum())(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = 2 * tf.reduce_sum(tf.cast(function(x), tf.float32))
    return tape.gradient(total, x)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_float_cast_passes_gradients_on(framework, source):
    array = np.array([0.1, -3, 1e-40], source)
    float8 = [] if framework == "tensorflow" else ["float8_e5m2"]  # It has no such gradients.
    for target in ("float16", "bfloat16", "float32", "float64", *float8):
        for casting in ("checked", "saturate", "native"):
            options = {"dtype": target, "casting": casting, "copy": True}
            found = read(gradient(framework, lambda x, o=options: convert(x, **o), array))
            assert (found.dtype, found.tolist()) == (array.dtype, [2, 2, 2]), (target, casting)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_clamped_value_has_no_gradient(framework, source):
    def clamp(x):
        return convert(x, dtype="float16", casting="saturate")

    compiled = {"torch": clamp, "jax": jax.jit(clamp), "tensorflow": tf.function(clamp)}[framework]
    for function in (clamp, compiled):
        assert read(gradient(framework, function, np.array([1, 1e5], source))).tolist() == [2, 0]
    with pytest.raises(DLTypesError, match=r"100000 at \[1\]"):
        gradient(framework, lambda x: convert(x, dtype="float16"), np.array([1, 1e5], source))


def test_torchs_functional_transforms():
    x = torch.tensor([0.1, 3], dtype=torch.float64)

    def half(x):
        return convert(x, dtype="float16")

    assert torch.func.grad(lambda x: half(x).sum())(x).tolist() == [1, 1]
    assert torch.func.jvp(half, (x,), (x * 0 + 2,))[1].tolist() == [2, 2]
    with pytest.raises(DLTypesError, match=r"300000 at \[1\]"):
        torch.func.grad(lambda x: half(x).sum())(x * 1e5)


def test_across_frameworks_the_result_is_detached():
    x = torch.ones(2, requires_grad=True)
    assert not convert(convert(x * 2, "jax"), "torch").requires_grad


def test_jax_debugging_modes_raise_no_false_alarm():
    x = jnp.array([np.nan, np.inf, 1e5])
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True), jax.debug_infs(True):
        results = [convert(x, dtype=dtype, casting="saturate") for dtype in ("int32", "float16")]
        assert cast_report(x, "int8").overflowed == 2
    assert [result[2] for result in results] == [100000, 65504]


@pytest.mark.parametrize("number", [float, np.float32])
def test_jax_differentiates_at_a_number_that_is_not_an_array(number):
    def narrowed(x):
        return convert(x, dtype="bfloat16").astype("float32") * cast_report(x, "int8").truncated

    assert jax.grad(narrowed)(number(1.5)) == 1
    with pytest.raises(DLTypesError, match="70000 is outside float16"):
        jax.grad(lambda x: convert(x, dtype="float16"))(number(7e4))


def test_torch_compiles_the_cast_of_a_container():
    def clamp(x):
        y = x - 1e5
        return convert(
            {"a": [x, 1], "b": {"c": [[y, y], (2,)]}}, dtype="float16", casting="saturate"
        )

    result = torch.compile(clamp, backend="eager", fullgraph=True)(torch.tensor([1e5]))
    first, tied = result["b"]["c"][0]
    assert (result["a"][0].tolist(), first.tolist(), first is tied) == ([65504], [0], True)
