"""Ten kinds of difference, each planted in one block of a 12-block transformer."""

import re
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dltypes
from dltypes.comparing import comparison, sides
from dltypes.comparing.request import Request
from dltypes.protocols import Tracing

pytestmark = pytest.mark.full

BLOCKS, WIDTH, HEADS, LENGTH, WORDS = 12, 32, 4, 10, 50
# kind: the block that has it
KINDS = {
    "noisy weight": 7,
    "transposed weight": 3,
    "lost bias": 11,
    "epsilon": 5,
    "attention scale": 0,
    "softmax axis": 8,
    "activation": 2,
    "lost residual": 9,
    "swapped projections": 6,
    "head layout": 4,
}
CASES = [None, *KINDS]


def settings(kind, block):
    """A block's weights and what is planted in it."""
    random, planted = np.random.default_rng(block), kind if KINDS.get(kind) == block else None
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, 64), "down": (64, WIDTH)}
    weights = {
        name: [random.normal(0, shape[0] ** -0.5, shape), random.normal(0, 0.1, shape[1])]
        for name, shape in shapes.items()
    }
    for name in ("norm1", "norm2"):
        weights[name] = [random.normal(1, 0.1, WIDTH), random.normal(0, 0.1, WIDTH)]
    if planted == "noisy weight":
        weights["up"][0] += random.normal(0, 0.003, shapes["up"])
    elif planted == "transposed weight":
        weights["o"][0] = weights["o"][0].T
    elif planted == "lost bias":
        weights["down"][1] *= 0
    elif planted == "swapped projections":
        weights["q"], weights["k"] = weights["k"], weights["q"]
    return {name: [x.astype("f4") for x in pair] for name, pair in weights.items()}, planted


def table():
    return np.random.default_rng(99).normal(size=(WORDS, WIDTH)).astype("f4")


def block_output(x, layer, planted, ops):
    """The same arithmetic in either framework."""
    split = (-1, LENGTH, HEADS, WIDTH // HEADS)
    q, k, v = (ops.transpose(ops.reshape(layer(n)(x), split), (0, 2, 1, 3)) for n in "qkv")
    scale = (WIDTH if planted == "attention scale" else WIDTH // HEADS) ** -0.5
    scores = ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))) * scale
    mixed = ops.matmul(ops.softmax(scores, -2 if planted == "softmax axis" else -1), v)
    mixed = mixed if planted == "head layout" else ops.transpose(mixed, (0, 2, 1, 3))
    x = layer("norm1")(x + layer("o")(ops.reshape(mixed, (-1, LENGTH, WIDTH))))
    change = layer("down")((ops.relu if planted == "activation" else ops.gelu)(layer("up")(x)))
    return layer("norm2")(change if planted == "lost residual" else x + change)


def epsilon(name, planted):
    return 1e-2 if (name, planted) == ("norm1", "epsilon") else 1e-5


def torch_model(kind):
    import torch
    from torch import nn

    class Ops:
        transpose, reshape, matmul = torch.permute, torch.reshape, torch.matmul
        softmax, relu, gelu = torch.softmax, torch.relu, nn.functional.gelu

    class Block(nn.Module):
        def __init__(self, number):
            super().__init__()
            weights, self.planted = settings(kind, number)
            for name, (weight, bias) in weights.items():
                own = nn.Linear(*weight.shape) if weight.ndim > 1 else None
                own = own or nn.LayerNorm(WIDTH, epsilon(name, self.planted))
                own.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
                self.add_module(name, own)

        def forward(self, x):
            return block_output(x, self.get_submodule, self.planted, Ops)

    model = nn.Sequential()
    model.add_module("tokens", nn.Embedding.from_pretrained(torch.tensor(table())))
    for number in range(BLOCKS):
        model.add_module(f"block{number}", Block(number))
    return model.eval(), (torch.arange(2 * LENGTH).reshape(2, LENGTH),)


def keras_model(kind):
    import keras

    class Block(keras.layers.Layer):
        def __init__(self, number):
            super().__init__(name=f"block{number}")
            self.values, self.planted = settings(kind, number)

        def call(self, x):
            return block_output(x, self.parts.__getitem__, self.planted, keras.ops)

        def build(self, shape):
            parts = {}
            for name, (weight, bias) in self.values.items():
                if weight.ndim > 1:
                    parts[name] = keras.layers.Dense(len(bias), name=name)
                else:
                    own = epsilon(name, self.planted)
                    parts[name] = keras.layers.LayerNormalization(epsilon=own, name=name)
                parts[name].build((*shape[:-1], len(weight)))
                parts[name].set_weights([weight, bias])
            self.parts = parts

    x = ids = keras.Input((LENGTH,), batch_size=2, dtype="int32", name="ids")
    x = keras.layers.Embedding(WORDS, WIDTH, weights=[table()], name="tokens")(x)
    for number in range(BLOCKS):
        x = Block(number)(x)
    return keras.Model(ids, x)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("transformers")


def exported(kind, folder):
    """By torch's TorchScript exporter, whose graph is not the one that dltypes makes."""
    import torch

    if not (path := folder / f"{kind}.onnx").exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(*torch_model(kind), path, dynamo=False, opset_version=14)
    return path


@contextmanager
def opened_once(source):
    """`compare` with a reference that is loaded and exported only for the first case."""
    with ExitStack() as stack:
        side = sides.FrameworkSide("source", source, Request(None, None, Tracing()), stack)
        side.open(None, "")
        side.open = side.close = lambda *_: None

        def side_of(label, given, *others):
            return side if given is source else sides.side_of(label, given, *others)

        def compare(other):
            with mock.patch.object(comparison, "side_of", side_of):
                return dltypes.compare(source, other)

        yield compare


def assert_named(report, kind):
    print(kind, *(f"\n  {f.code}: {f.message}\n    {f.node} {f.source}" for f in report.findings))
    assert report.ok == (kind is None)
    if kind is None:
        return None
    (fault,) = report.models[0].differences.faults
    assert re.findall(r"block(\d+)", str(fault.a))[:1] == [str(KINDS[kind])]
    assert (fault.cause == "weight") == ("weight" in kind or "bias" in kind) or "swapped" in kind
    return fault


@pytest.fixture(scope="module")
def against_program(folder):
    import torch

    torch.export.save(torch.export.export(*torch_model(None)), path := folder / "source.pt2")
    with opened_once(path) as compare:
        yield compare


@pytest.mark.parametrize("kind", CASES)
def test_onnx_against_its_optimized_form(kind, folder):
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = path = str(folder / f"{kind}-optimized.onnx")
    onnxruntime.InferenceSession(exported(kind, folder), options)
    assert any(node.domain == "com.microsoft" for node in onnx.load(path).graph.node)
    assert_named(dltypes.compare(exported(None, folder), path), kind)


@pytest.mark.parametrize("kind", CASES)
def test_a_program_against_onnx(kind, folder, against_program):
    fault = assert_named(against_program(exported(kind, folder)), kind)
    assert fault is None or (fault.a.module and f"{Path(__file__).name}:" in fault.a.source)


@pytest.fixture(scope="module")
def against_keras():
    with opened_once(keras_model(None)) as compare:
        yield compare


@pytest.mark.parametrize("kind", CASES)
def test_keras_against_tflite(kind, folder, against_keras):
    import tensorflow as tf

    converted = tf.lite.TFLiteConverter.from_keras_model(keras_model(kind)).convert()
    (path := folder / f"{kind}.tflite").write_bytes(converted)
    assert_named(against_keras(path), kind)
