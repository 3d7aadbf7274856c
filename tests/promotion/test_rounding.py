"""Rounding, remainders and indexed updates, each held to the real frameworks."""

import ast
from itertools import count, permutations

import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import torch

import dltypes
from dltypes.promotion.namesakes import VALUE_TOPICS
from tests.support.audits import audited

NAMES = {"np": np, "jnp": jnp, "tf": tf, **{m.__name__: m for m in (jax, keras, torch)}}
WHOLE = {"x": np.int32([-7, 7, -7, 7, 6]), "y": np.int32([2, -2, -2, 2, -3])}
# For each topic: values that tell the settings apart, and values that cannot.
VALUES = {
    "remainder": (
        {name: x.astype("f4") for name, x in WHOLE.items()},
        {"x": np.float32([7, -6]), "y": np.float32([2, 3])},
    ),
    **dict.fromkeys(
        ("floor_divide", "fmod", "lax.rem"),
        (WHOLE, {"x": np.int32([7, -6]), "y": np.int32([2, 3])}),
    ),
    "lax.div": (WHOLE, {"x": np.int32([8, -6]), "y": np.int32([2, 3])}),
    "lax.round": ({"x": np.float32([0.5, 1.5, -2.5, 2.4])}, {"x": np.float32([1.5, 2.4])}),
    "at[].add": (
        {"x": np.zeros(2, "f4"), "y": np.float32([1, 2]), "i": np.int32([0, 0])},
        {"x": np.zeros(2, "f4"), "y": np.float32([1, 2]), "i": np.int32([1, 0])},
    ),
}
SOURCES = {"remainder": "torch jax tensorflow keras", "floor_divide": "torch jax tensorflow"}
SOURCES["fmod"] = "torch jax"


def in_onnx(code, arrays):
    nodes, names = [], (f"t{number}" for number in count())

    def add(call):
        if isinstance(call, ast.Name):
            return call.id
        if isinstance(call, ast.Constant):
            op, inputs, options = "Constant", [], {"value_float": call.value}
        else:
            op, *flags = call.func.id.split("_")
            inputs, options = [add(part) for part in call.args], dict.fromkeys(flags, 1)
        nodes.append(onnx.helper.make_node(op, inputs, [next(names)], **options))
        return nodes[-1].output[0]

    tree = ast.parse(code.replace("<fmod=1>", "_fmod"), mode="eval")
    kind = onnx.helper.np_dtype_to_tensor_dtype(arrays["x"].dtype)
    ports = [onnx.helper.make_tensor_value_info(n, kind, [None]) for n in (add(tree.body), *arrays)]
    graph = onnx.helper.make_graph(nodes, "g", ports[1:], ports[:1])
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=opsets)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0]


def call_of(framework, code, arrays):
    given = dltypes.convert(arrays, "tensorflow" if framework == "keras" else framework, copy=True)

    def call():
        if "+=" not in code and "add.at" not in code:
            return eval(code, NAMES | given)
        exec(code, NAMES | given)
        return given["x"]

    return call


def values_of(framework, code, arrays):
    found = in_onnx(code, arrays) if framework == "onnx" else call_of(framework, code, arrays)()
    return np.asarray(found).tolist()


@pytest.mark.parametrize("topic", VALUE_TOPICS)
def test_the_defaults_differ_as_stated_and_each_fix_agrees(topic):
    frameworks, (telling, neutral) = VALUE_TOPICS[topic].frameworks, VALUES[topic]
    plain, alike = (
        {n: values_of(n, own.spellings[own.default], arrays) for n, own in frameworks.items()}
        for arrays in (telling, neutral)
    )
    sources = SOURCES.get(topic, "jax").split()
    for (source, here), (target, there) in permutations(frameworks.items(), 2):
        assert (plain[source] == plain[target]) == (here.default == there.default)
        assert alike[source] == alike[target]
        if source in sources:
            assert values_of(target, there.spellings[here.default], telling) == plain[source]


@pytest.mark.parametrize("topic", VALUE_TOPICS)
def test_the_audit_names_a_default_only_on_values_that_it_changes(topic):
    frameworks = VALUE_TOPICS[topic].frameworks
    for source in SOURCES.get(topic, "jax").split():
        here = frameworks[source]
        for target, there in frameworks.items():
            calls = (call_of(source, here.spellings[here.default], each) for each in VALUES[topic])
            telling, neutral = (
                [f for f in dltypes.audit(call, to=target).findings if "by default" in f.message]
                for call in calls
            )
            assert (len(telling), neutral) == (here.default != there.default, []), (source, target)
            assert all(there.spellings[here.default] in finding.hint for finding in telling)


def test_a_stated_rounding_and_a_library_s_own_are_not_named():
    def step(x):
        jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
        return jnp.round(x), jnp.remainder(x, 2.0), jax.lax.div(x, x), jnp.mean(x)

    audited(step, jnp.array([0.5, -2.5]), to="torch")


def test_a_fraction_that_is_set_into_integers_is_named():
    def step(counts):
        counts.at[0].set(0.5)  # <- narrowing
        counts.at[0].set(2.0)

    audited(step, jnp.array([1, 2]), to="jax")


@pytest.mark.full
def test_an_indexed_update_that_loses_a_value_is_named():
    def step(counts, small, brain, places):
        small.at[0].set(counts[1])  # <- narrowing
        small.at[places].add(1)  # <- narrowing
        small.at[0].subtract(127).at[0].subtract(127)  # <- narrowing
        counts.at[1].multiply(2**20)  # <- narrowing
        counts.at[0].max(7.5)  # <- narrowing
        brain.at[places].add(1)  # <- narrow-sum
        counts.at[0].set(2.0).at[places].add(1).at[9].add(2**31 - 1).at[0].divide(2)
        small.at[places[:20]].add(1).at[0].min(3), brain.at[places[:20]].add(1.0)
        jax.vmap(lambda i: small.at[i].add(2))(places[:3])
        jax.grad(lambda x: x.at[places[:3]].add(2 * x[1]).sum().astype("f4"))(brain)

    arrays = jnp.array([1, 70_000]), jnp.ones(2, jnp.int8), jnp.zeros(2, jnp.bfloat16)
    findings = audited(step, *arrays, jnp.zeros(400, int), to="jax")
    assert "`at[].add(int8, 1)` keeps the dtype int8, and gives -111 in place of 401" in str(
        findings
    )


@pytest.mark.parametrize(
    ("arguments", "remark"),
    [
        ("float32 float32 --op %", "takes the sign of the dividend"),
        ("int32 int32 --op //", "rounds toward zero"),
        ("int32 int32 --op %", None),
        ("uint8 uint8 --op //", None),
        ("--op //", "rounds toward zero"),
    ],
)
def test_promote_remarks_on_onnx_s_division(run, arguments, remark):
    shown = run("promote", *arguments.split(), "--framework", "torch", "--framework", "onnx").stdout
    assert ("all agree" in shown) == (remark is None)
    assert (remark or "all agree") in shown
