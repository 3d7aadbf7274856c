"""Each fix that the audit gives for a padding is run in the target, beside the source's call."""

import ast
import re

import flax.linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import onnx.parser
import onnxruntime
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F

import dltypes

NAMES = {"np": np, "jnp": jnp, "tf": tf, "F": F, "features": 3}
NAMES |= {module.__name__: module for module in (flax, jax, keras, torch)}
RANDOM = np.random.default_rng(0)
# Below zero on the whole, so that a pooling that pads with zeros shows.
IMAGE = RANDOM.normal(-1, size=(1, 8, 6, 2)).astype("f4")
KERNEL = RANDOM.normal(size=(3, 3, 2, 3)).astype("f4")
EVERY = "numpy torch jax tensorflow keras onnx".split()


def call_of(framework, code, x=IMAGE, is_image=True):
    """Images have their channels last, outside the call."""
    is_first = is_image and framework == "torch"
    arrays = {"x": x.transpose(0, 3, 1, 2), "w": KERNEL.transpose(3, 2, 0, 1)}
    given = dltypes.convert(
        arrays if is_first else {"x": x, "w": KERNEL},
        "tensorflow" if framework == "keras" else framework,
    )

    def call():
        found = eval(code, NAMES | given)
        if isinstance(found, flax.linen.Module):
            found = found.apply({"params": {"kernel": KERNEL, "bias": np.zeros(3, "f4")}}, x)
        return np.moveaxis(np.asarray(found), 1, -1) if is_first else np.asarray(found)

    return call


def in_onnx(node, x):
    text = f'<ir_version: 9, opset_import: ["": 19]> g (float[a, b, c, d] x) => (y) {{{node}}}'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    return session.run(None, {"x": x})[0]


def fix_for(call, target):
    findings = dltypes.audit(call, to=target).findings
    hints = [finding.hint for finding in findings if finding.code == "other-default"]
    return (
        hints[0].removeprefix("write ").removesuffix(", with its other arguments") if hints else ""
    )


def agree(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-5)


UNEVEN = "((0, 0), (1, 2), (2, 0), (0, 0))"
OTHERS = "numpy jax tensorflow keras onnx"


@pytest.mark.parametrize(
    ("source", "code", "named"),
    [
        ("torch", "F.pad(x, (1, 2))", OTHERS),
        ("torch", "F.pad(x, (1, 0, 0, 2), value=-3.0)", OTHERS),
        ("torch", "torch.nn.ReflectionPad2d((1, 0, 2, 3))(x)", OTHERS),
        ("torch", "F.pad(x, (2, 0, 1, 3), 'replicate')", OTHERS),
        ("torch", "F.pad(x, (1, 0, 1, 3), mode='circular')", OTHERS),
        ("torch", "F.pad(x, (1,) * 8)", ""),
        ("torch", "F.pad(x, (0, 0))", ""),
        ("jax", f"jnp.pad(x, {UNEVEN}, constant_values=2)", "torch onnx"),
        ("jax", f"jnp.pad(x, {UNEVEN}, 'edge')", "torch tensorflow keras onnx"),
        ("jax", "jnp.pad(x, 1, 'wrap')", "torch tensorflow keras"),
        ("jax", "jnp.pad(x, 2)", ""),
        ("tensorflow", f"tf.pad(x, {UNEVEN}, 'SYMMETRIC')", "torch onnx"),
        ("keras", f"keras.ops.pad(x, {UNEVEN}, 'reflect')", "torch onnx"),
    ],
)
def test_a_pad_is_written_for_the_target(source, code, named):
    call = call_of(source, code, is_image=False)
    fixes = {target: fix for target in EVERY if (fix := fix_for(call, target))}
    assert list(fixes) == [target for target in EVERY if target in named]
    for target, fix in fixes.items():
        if target != "onnx":
            assert agree(call_of(target, fix, is_image=False)(), call()), fix
        elif parts := re.fullmatch(r"(Pad<.*>) with the pads (.*\])(?:.* (\S+))?", fix):
            pads, value = ast.literal_eval(parts[2]), float(parts[3] or 0)
            constants = f"p = Constant<value_ints={pads}>() v = Constant<value_float={value}>()"
            assert agree(in_onnx(f"{constants} y = {parts[1]}(x, p, v)", IMAGE), call()), fix


# A window of 3 with each framework's usual padding, to be given a stride.
USUAL = {
    "conv": {
        "torch": "F.conv2d(x, w, None, {0}, 1)",
        "jax": "flax.linen.Conv(3, (3, 3), {0})",
        "tensorflow": "tf.nn.conv2d(x, w, {0}, 'SAME')",
        "keras": "keras.ops.conv(x, w, {0}, 'same')",
    },
    "max_pool": {
        "torch": "torch.nn.MaxPool2d(3, {0}, 1)(x)",
        "jax": "flax.linen.max_pool(x, (3, 3), ({0}, {0}), 'SAME')",
        "tensorflow": "tf.nn.max_pool2d(x, [1, 3, 3, 1], {0}, 'SAME')",
        "keras": "keras.layers.MaxPooling2D(3, {0}, 'same')(x)",
    },
    "avg_pool": {
        "torch": "torch.nn.AvgPool2d(3, {0}, 1)(x)",
        "jax": "flax.linen.avg_pool(x, (3, 3), ({0}, {0}), 'SAME')",
        "tensorflow": "tf.nn.avg_pool(x, 3, {0}, 'SAME')",
        "keras": "keras.ops.average_pool(x, 3, {0}, 'same')",
    },
}


@pytest.mark.parametrize(
    ("stride", "x"),
    [
        pytest.param(1, IMAGE, marks=pytest.mark.full),
        (2, IMAGE),
        pytest.param(2, IMAGE[:, :7, :5], marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("op", USUAL)
def test_a_window_is_named_just_where_the_usual_ports_differ(op, stride, x):
    calls = {name: call_of(name, code.format(stride), x) for name, code in USUAL[op].items()}
    results = {name: call() for name, call in calls.items()}
    for source, call in calls.items():
        for target in calls.keys() - {source}:
            fix = fix_for(call, target)
            assert bool(fix) != agree(results[source], results[target]), (source, target)
            assert not fix or agree(call_of(target, fix, x)(), results[source]), fix


def test_onnx_s_average_needs_to_be_told_to_count_the_padding():
    call, x = call_of("torch", USUAL["avg_pool"]["torch"].format(1)), IMAGE.transpose(0, 3, 1, 2)
    rest = "kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)"
    nodes = "AveragePool<", fix_for(call, "onnx").replace(">", ", ")
    results = [np.moveaxis(in_onnx(f"y = {node}{rest}", x.copy()), 1, -1) for node in nodes]
    assert [agree(result, call()) for result in results] == [False, True]


@pytest.mark.parametrize(
    "code",
    [
        "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)",
        "F.avg_pool2d(x, 2)",
        "F.conv2d(x, w, stride=2)",
        "F.conv2d(x, w, stride=2, padding=2)",
        "F.conv2d(x, w, padding='same')",
    ],
)
def test_a_padding_that_is_no_convention_is_not_named(code):
    assert not any(fix_for(call_of("torch", code), target) for target in EVERY)


def test_each_default_on_a_line_is_named():
    (finding,) = dltypes.audit(lambda: F.gelu(torch.ones(4)).var(), to="jax").findings
    assert "approximate=False" in finding.hint and "ddof=1" in finding.hint


def test_promote_remarks_on_the_padding_of_a_convolution(run):
    shown = run("promote", "float32", "--op", "conv", "--mixed", "float16").stdout
    assert "all agree" not in shown and "pads both sides alike" in shown
