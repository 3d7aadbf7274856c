"""The audit on the less common ways to write a step."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn import functional

from dltypes import DLTypesError, audit
from tests.support.audits import audited


def test_keywords_shapes_and_large_integers_are_no_alarm_in_torch():
    def step(half, ignored):
        assert torch.arange(start=0, end=1, step=0.1).dtype is torch.float32
        torch.ones(2, 2).view_as(half).expand_as(half)
        assert functional.cross_entropy(half.float(), ignored).isnan()
        functional.cross_entropy(half, ignored)
        assert half.sum(dim=()) == 4

    given = torch.ones(2, 2).half(), torch.full((2,), -100)
    audited(step, *given, to="jax")
    large = torch.tensor([2**62 + 1, -(2**62)])
    assert large.sum() == 1
    audited(lambda: large.sum(), to="numpy")


def test_an_empty_tensor_brings_no_warning():
    with warnings.catch_warnings(action="error"):
        audited(lambda x: x.mean(0), torch.zeros(0, 2).half(), to="numpy")


def test_overflow_is_found_in_assignments_norms_and_altered_sums():
    def step(x, wide):
        results = [x.clone()]
        results[0][:] = wide  # <- narrowing
        results += [x.norm()]  # <- narrowing
        results += [torch.linalg.vector_norm(x)]  # <- narrowing
        results += [x.var()]  # <- narrowing
        results += [torch.add(x, x, alpha=2)]  # <- narrowing
        results += [x.sum(dtype=torch.float16)]  # <- narrowing
        results += [(wide * 1e4).long().pow(1).mul(2**29).sum()]  # <- narrowing
        assert all(result.isinf().any() for result in results[:-1])
        assert results[-1] < 0
        x[0] = 0.5
        x[1] = -torch.inf

    x = torch.tensor([6e4, 6e4, 0]).half()
    findings = audited(step, x, torch.full((3,), 1e6), to="torch")
    assert findings[0].message == "`float32 to float16` gives inf for 1000000"
    assert findings[5].message.startswith("`sum(float16, dtype=float16)`")


def test_an_epsilon_that_float16_loses_is_found_in_adam():
    def step(weight):
        weight.grad = torch.tensor([1, 0]).half()
        torch.optim.Adam([weight]).step()  # <- narrowing

    weight = torch.ones(2).half()
    (finding,) = audited(step, weight, to="torch")
    assert weight[1].isnan()
    assert "gives 0 for `0 + 1e-08`, not 1e-08" in finding.message


def test_a_retained_gradient_is_left_as_torch_computes_it():
    def step(found):
        hidden = torch.ones(2, dtype=torch.float16, requires_grad=True) * 2
        hidden.retain_grad()
        for _ in range(2):
            hidden.sum().backward(retain_graph=True)
        found.append(hidden.grad.tolist())

    found = []
    step(found)
    audit(step, found, to="torch")
    assert found[0] == found[1]


def test_a_jax_loss_runs_once_and_its_gradients_are_seen_under_vmap():
    runs = []

    def loss(x):
        runs.append(x)
        return (x * 1e-4).astype(jnp.float32).sum() * 1e-5

    def step(x):
        assert not jax.vmap(jax.grad(loss))(x).any()  # <- gradient-underflow

    audited(step, jnp.ones((2, 2), jnp.float16), to="jax")
    assert len(runs) == 1


def test_a_line_that_widens_has_one_fix():
    x = jnp.ones(2, jnp.float16)
    (finding,) = audit(lambda: x * np.sqrt(2), to="torch").findings
    assert finding.hint == "pass the NumPy scalar as a Python number, with float()"
    assert (x * float(np.sqrt(2))).dtype == jnp.float16


def test_random_bits_are_no_narrowing():
    audited(lambda key: jax.random.normal(key, (2,), jnp.float16), jax.random.key(0), to="jax")


def test_a_compiled_function_gets_its_arguments_as_it_would_have():
    @partial(jax.jit, static_argnames="count")
    def in_jax(x, scale, count):
        assert type(count) is int
        return x * scale.astype(x.dtype)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32)])
    def in_tensorflow(x):
        return x * tf.ones(1)

    for fn, args in ((in_jax, (np.ones(2, "f"), 2.0, 3)), (in_tensorflow, (np.ones(2),))):
        fn(*args)
        assert audit(fn, *args, to="torch").findings == ()
    assert audit(in_tensorflow, x=np.ones(2), to="torch").findings == ()
    with pytest.raises(DLTypesError, match="stays a Python number"):
        audit(lambda: in_jax(jnp.ones(2), 2.0, 3), to="torch")


def test_tensorflow_and_keras_idioms_are_no_alarm():
    def step(x):
        assert tf.reduce_sum(x, axis=[]).shape == x.shape
        tf.stack([1, 2, tf.shape(x)[0]])
        tf.boolean_mask(x, [True, False])
        start = keras.Input((2,), dtype="float16")
        end = keras.ops.sum(keras.layers.Dense(2, dtype="float16")(start), 1)
        keras.Model(start, end)(x)

    for to in ("jax", "torch"):
        audited(step, tf.ones((2, 2), tf.float16), to=to)


def test_a_function_that_autograph_rewrites_is_reported_at_its_own_line():
    def halve(x):
        return x / 2  # <- widening

    rows = tf.data.Dataset.from_tensor_slices([1, 2])
    audited(lambda: rows.map(halve), to="torch", marked=halve)


def test_overflow_is_found_where_torch_makes_a_tensor_of_a_stated_dtype():
    def step(x):
        assert torch.arange(70_000, dtype=torch.half)[-1].isinf()  # <- narrowing
        assert torch.arange(100, 200, 50, dtype=torch.int8)[-1] < 0  # <- narrowing
        assert torch.tensor([[1, 1e6]], dtype=torch.half).isinf().any()  # <- narrowing
        x[0] = 70_000  # <- narrowing
        assert torch.arange(256, dtype=torch.uint8)[-1] == 255
        torch.arange(0, 1, 0.25, dtype=torch.half), torch.linspace(0, 1, 3, dtype=torch.half)
        torch.full((2,), -torch.inf, dtype=torch.half), torch.tensor([1, 2], dtype=torch.int8)

    findings = audited(step, torch.ones(2).half(), to="torch")
    assert findings[1].message == "`arange(100, 200, 50, dtype=int8)` gives -106 in place of 150"


@pytest.mark.filterwarnings("ignore:overflow", "ignore:scatter inputs")
def test_overflow_is_found_where_jax_makes_or_updates_an_array():
    def step(x, wide):
        results = [jnp.arange(70_000, dtype=jnp.float16)]  # <- narrowing
        results += [jnp.linspace(0, 1e5, 3, dtype=jnp.float16)]  # <- narrowing
        results += [jnp.full((2, 2), -1e9, jnp.float16)]  # <- narrowing
        results += [jnp.full_like(x, -1e9)]  # <- narrowing
        results += [x.at[0].set(1e6)]  # <- narrowing
        results += [x.at[:].set(wide)]  # <- narrowing
        results += [x.at[0].add(6e4)]  # <- narrowing
        assert all(jnp.isinf(result).any() for result in results)
        x.at[0].set(-jnp.inf).at[1].set(2).at[1].multiply(3).at[:].set(x)
        jnp.full_like(x, 0.5), jnp.arange(4, step=2, dtype=jnp.int8)

    audited(step, jnp.full(2, 6e4, jnp.float16), jnp.full(2, 1e6), to="jax")


def test_overflow_is_found_where_tensorflow_makes_a_tensor_of_a_stated_dtype():
    def step():
        results = [tf.constant(1e6, tf.half, (2,))]  # <- narrowing
        results += [keras.ops.full((2,), 1e6, "float16")]  # <- narrowing
        assert all(np.isinf(result).any() for result in results)
        tf.range(3, dtype=tf.half), tf.range(tf.constant(3), dtype=tf.float32)

    with np.errstate(over="ignore"):
        audited(step, to="tensorflow")


def test_a_list_of_traced_values_is_no_alarm():
    audited(lambda: jax.grad(lambda x: jnp.array([x, x]).sum())(1.0), to="jax")


def test_float8_is_judged_in_the_source_and_in_the_target():
    def step(x):
        x * x  # <- narrowing
        x - x  # <- refused-op
        abs(x)

    _, refused = audited(step, jnp.full(2, 30, jnp.float8_e4m3fn), to="torch")
    assert refused.hint.startswith("cast to float32 first")
