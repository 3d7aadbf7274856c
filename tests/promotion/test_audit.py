import cProfile
import random
import sys
import threading

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn import functional

import dltypes
from dltypes import audit
from dltypes.promotion import probing, rules
from dltypes.promotion.operands import Outcome
from tests.support.audits import audited


def test_ordinary_float32_code_has_no_finding_but_for_another_epsilon():
    def in_torch(x):
        x = torch.nn.TransformerEncoderLayer(4, 2, 8)(x) * 2 - 1e-12
        x += torch.where(x > 0, x, 0.0).clamp(min=0) ** 2
        return (1 / x.masked_fill(x == 0.1, -1e9).softmax(-1)).mean(1) // 3

    def in_jax(x):
        x = jax.nn.standardize(jnp.einsum("ij,kj->ik", x, x)) * 2
        return jnp.concatenate([x, -x, x**2]).mean(axis=0) < 0.1

    def in_tensorflow(x):
        x = keras.layers.Dense(4)(x) * 2 + tf.Variable(tf.ones(4))
        return tf.reduce_sum(tf.where(x > 0, x, 0.0), axis=[0, 1]) == 1

    cases = {in_torch: torch.ones(3, 4), in_jax: jnp.ones((3, 4)), in_tensorflow: tf.ones((3, 4))}
    for fn, x in cases.items():
        for to in ("torch", "jax", "tensorflow", "keras", "onnx"):
            report = audit(fn, x, to=to)
            differs = fn is in_torch and to not in ("torch", "onnx")
            assert [f.code for f in report.findings] == ["other-default"] * differs
            assert report.models[0].verdict == "tested"


@pytest.mark.parametrize("source", ["torch", "jax", "tensorflow", "keras"])
def test_a_line_is_reported_exactly_where_the_rules_differ(source, sample_size):
    """Every op, as the probe calls it, with NumPy as the target."""
    probe = dltypes.protocols.registry.adapter(source).probe()
    by_op = {}
    for op, operands, mixed in probing.cells(source):
        is_plain = not mixed and all(rules.held(source, o.dtype) is o.dtype for o in operands)
        # TensorFlow has no shift operators; with a NumPy scalar, NumPy's run.
        is_plain &= not (source == "tensorflow" and "shift" in op)
        if is_plain and isinstance(rules.outcome(source, op, operands), Outcome):
            by_op.setdefault(op, []).append(operands)
    wrong, count = [], sample_size(1 if source == "jax" else 3, 60)
    for op, cells in by_op.items():
        for operands in random.Random(0).sample(cells, min(len(cells), count)):
            given = [
                o.value if o.form == "python" else probing._twos(source, op, o) for o in operands
            ]
            function = probe.function(op)
            report = audit(lambda: function(*given), to="numpy")  # noqa: B023
            here, there = (rules.outcome(mode, op, operands) for mode in (source, "numpy"))
            differs = not isinstance(there, Outcome) or there.dtype is not here.dtype
            is_reported = any(
                " numpy" in f.message.partition("by default")[0] for f in report.findings
            )
            is_by_value = any(
                " in numpy" in f.message and "gives the" in f.message for f in report.findings
            )
            if report.models[0].verdict == "unchecked" or (
                is_reported != differs and not is_by_value
            ):
                wrong.append((op, *map(str, operands), [f.message for f in report.findings]))
    assert not wrong, "\n".join(map(str, wrong))


def test_each_way_to_write_an_op_in_torch_is_seen():
    def fn(half, single, ints):
        half - single  # <- refused-op
        2 - ints
        0.5 / ints  # <- refused-op
        0.5**ints  # <- refused-op
        torch.add(input=half, other=single)  # <- refused-op
        torch.div(half, single, rounding_mode="floor")  # <- refused-op
        torch.max(half, single)  # <- refused-op
        half.where(half > 0, single)  # <- refused-op
        ints.clamp(max=0.5)  # <- refused-op
        torch.stack([half, half, single])  # <- refused-op
        torch.sqrt(ints)  # <- refused-op
        ints.sum(dtype=torch.int32)
        ints.sum(dim=0, keepdim=True)  # <- other-dtype
        torch.tensor([[1, 2]])  # <- narrower-integer
        torch.arange(0, 1, 0.5)
        torch.atan2(half, single)  # <- audit-unchecked
        single.to(torch.float8_e4m3fn).clone()

    audited(fn, torch.ones(2).half(), torch.ones(2), torch.ones(2).int(), to="tensorflow")


def test_an_op_in_place_keeps_its_dtype_in_torch_and_not_in_jax():
    def fn(x):
        x += x.float()  # <- other-dtype

    assert (
        "in place` is float16 in torch, and float32"
        in audited(fn, torch.ones(2).half(), to="jax")[0].message
    )
    assert audit(fn, torch.ones(2).half(), to="numpy").findings == ()


def test_64_bits_are_a_note_until_a_value_needs_them():
    def fn(ids):
        small = ids + 1  # <- narrower-integer
        small.double()  # <- other-dtype
        return small * 2**30  # <- other-value

    assert "jax_enable_x64" in audited(fn, torch.tensor([3]), to="jax")[2].hint
    assert audit(fn, torch.tensor([3]), to="jax-x64").findings == ()


def test_a_line_has_one_finding_however_often_it_runs_and_the_gravest():
    def fn():
        for size in (1.0, 1e5, 1.0):
            torch.ones(2).half() + torch.tensor(size)  # <- narrowing

    (finding,) = audited(fn, to="jax")
    assert "Also, " in finding.message
    assert finding.where == f"{finding.file}:{finding.line}"
    assert finding.source.startswith("torch.ones(2).half()")


def test_widening_is_reported_where_it_starts_unless_it_was_asked_for():
    table = torch.from_numpy(np.ones(2))

    def fn(x):
        y = x * table  # <- widening
        y[None] + x
        x.double().exp() + x
        table + table

    audited(fn, torch.ones(2), to="torch")


def test_a_cast_is_a_hazard_only_where_it_overflows():
    def fn(x):
        x.half()  # <- narrowing
        x.bfloat16()
        x.int()
        x.to(torch.uint8)  # <- narrowing
        x.bool()
        (x * torch.inf).half()
        torch.empty(2).half().zero_().copy_(x)  # <- narrowing
        torch.where(x > 0, x.clamp(max=1).half(), -1e9)
        torch.where(x < 0, x.clamp(max=1).half(), -1e9)  # <- narrowing
        functional.linear(x.clamp(max=300).half(), torch.full((2, 2), 300).half())  # <- narrowing

    audited(fn, torch.tensor([0.5, 1e5]), to="torch")


def test_a_long_sum_in_16_bits_is_measured():
    def running(x):
        total, other = torch.zeros(2).bfloat16(), torch.zeros(2).bfloat16()
        for step in range(600):
            total = total + x  # <- narrow-sum
            other += x  # <- narrow-sum
            x = x + 0 * step
        return x.expand(10_000, 2).sum(0)

    assert "and gets 256" in audited(running, torch.ones(2).bfloat16(), to="jax")[0].message

    def reduced(x):
        tf.cumsum(x[:100])
        return tf.cumsum(x)  # <- narrow-sum

    audited(reduced, tf.ones(10_000, tf.bfloat16), to="tensorflow")


def test_a_long_sum_that_the_target_keeps_in_16_bits():
    def fn(x):
        x[:100].sum()
        return x.sum()  # <- other-accumulator

    audited(fn, torch.ones(10_000).bfloat16(), to="numpy")
    assert np.ones(10_000, jnp.bfloat16).sum() == 256


def test_autocast_is_a_difference_for_a_framework_that_has_none():
    linear = torch.nn.Linear(2, 2)

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = linear(x)  # <- other-dtype
            x @ x  # <- other-dtype
            return functional.gelu(y @ y, approximate="tanh")

    audited(fn, torch.ones(2, 2), to="jax")


def torch_step(scale):
    weights = torch.ones(8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = (torch.ones(4, 8) @ weights).float().mean() * 1e-8
    (loss * scale).backward()  # <- gradient-underflow
    return weights.grad.numpy()


def jax_step(scale):
    def loss(weights):
        product = jnp.ones((4, 8), jnp.float16) @ weights.astype(jnp.float16)
        return product.astype(jnp.float32).mean() * 1e-8 * scale, None

    return jax.grad(loss, has_aux=True)(jnp.ones((8, 8)))[0]  # <- gradient-underflow


def tensorflow_step(scale):
    weights = tf.Variable(tf.ones((8, 8)))
    with tf.GradientTape() as tape:
        product = tf.ones((4, 8), tf.float16) @ tf.cast(weights, tf.float16)
        loss = tf.reduce_mean(tf.cast(product, tf.float32)) * 1e-8 * scale
    return tape.gradient(loss, weights)  # <- gradient-underflow


@pytest.mark.parametrize("step", [torch_step, jax_step, tensorflow_step])
def test_gradients_that_underflow_are_saved_by_the_scale_that_is_named(step):
    to = step.__name__.removesuffix("_step")
    (finding,) = audited(step, 1.0, to=to)
    assert "64 of 64" in finding.message
    assert not np.any(step(1.0))
    scale = float(finding.hint.split()[4])
    np.testing.assert_allclose(np.asarray(step(scale)) / scale, 1e-8 / 8, rtol=0.01)
    assert audit(step, scale, to=to).findings == ()


def test_it_leaves_results_and_global_state_unchanged():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    results = []

    def fn(x):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = model(x) * random.random() * np.random.rand()
        y.float().sum().backward()
        results.append((y.tolist(), model[0].weight.grad.tolist()))

    def state():
        switches = jax.config.jax_disable_jit, tf.config.functions_run_eagerly(), sys.getprofile()
        randomness = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return switches, randomness, torch._C._len_torch_function_stack(), np.geterr()

    before = state()
    audit(fn, torch.ones(2, 4), to="jax")
    with pytest.raises(dltypes.DLTypesError, match=r"test_audit.py:\d+: fn raised RuntimeError"):
        audit(fn, torch.ones(2, 5), to="jax")
    assert state() == before
    fn(torch.ones(2, 4))
    assert results[0] == results[1]


def test_a_running_profiler_and_other_threads_go_on_undisturbed():
    def fn():
        thread = threading.Thread(target=lambda: jnp.full(2, 1e9).astype(jnp.float16))
        thread.start()
        thread.join()
        return jnp.ones(2)

    with cProfile.Profile() as profiler:
        assert audit(fn, to="torch").findings == ()
        assert sys.version_info >= (3, 12) or sys.getprofile() is profiler


def test_compiled_and_transformed_code_is_seen_through():
    def in_torch(x):
        return x * 70_000  # <- narrowing

    compiled = torch.compile(in_torch, backend="eager")
    compiled(torch.ones(2).half())
    audited(compiled, torch.ones(2).half(), to="torch", marked=in_torch)
    audited(
        torch.func.grad(lambda x: in_torch(x).float()),
        torch.ones(()).half(),
        to="torch",
        marked=in_torch,
    )

    def body(carry, x):
        return carry, x * 70_000  # <- narrowing

    x = jnp.ones((2, 2), jnp.float16)
    for fn in (
        lambda: jax.lax.scan(body, 0, x),
        lambda: jax.vmap(jax.vmap(body))(x, x),
        lambda: jax.grad(lambda x: body(0, x)[1].astype(jnp.float32).sum())(x),
    ):
        audited(fn, to="jax", marked=body)


def test_what_it_cannot_see_is_unchecked():
    for fn in (lambda: 1, lambda: torch.ones(2, device="meta").half() * 2):
        report = audit(fn, to="jax")
        assert ([f.code for f in report.findings], report.ok) == (["audit-unchecked"], True)
        assert report.models[0].verdict == "unchecked"


def test_a_model_with_no_line_of_the_users_is_reported_by_layer():
    layers = [keras.layers.Embedding(4, 2, dtype="mixed_float16", name="table")]
    (finding,) = audit(keras.Sequential(layers), tf.constant([[1]]), to="torch").findings
    assert (finding.where, finding.line) == ("table", None)
