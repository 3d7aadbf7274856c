"""Casts in every framework against exact arithmetic, bit for bit."""

import itertools
import random

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.exchange.casting import COMMON, cast, check_pair, check_pairs, reals
from tests.support.exact import expect, hard_values
from tests.support.tensors import FRAMEWORKS, assert_same_bits, make, numpy_dtype


@pytest.mark.parametrize("source", reals("numpy"))
def test_numpy_casts_every_pair_exactly(source, sample_size):
    targets = [name for name in reals("numpy") if name != source]
    if numpy_dtype(source).itemsize > 1:
        targets = random.Random(source).sample(targets, sample_size(8, len(targets)))
    for target in targets:
        check_pair("numpy", source, target)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_each_framework_gives_the_same_bits(framework, sample_size):
    check_pairs(framework, "cpu", sample_size)


@pytest.mark.parametrize(("source", "target"), [("float32", "float8_e5m2"), ("int8", "uint4")])
def test_onnx_runtime_values_are_cast_on_the_host(source, target):
    check_pair("onnx", source, target)


def traced(framework, function, x):
    if framework == "jax":
        with jax.enable_x64(True):
            return jax.jit(function)(x)
    if framework == "torch":
        module = type("Cast", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        return torch.export.export(module, (x,), dynamic_shapes=shapes).module()(x)
    signature = [tf.TensorSpec([None], x.dtype)]
    return tf.function(function, signature, jit_compile=framework == "xla")(x)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "xla"])
def test_saturating_gives_the_same_bits_under_tracing(framework, sample_size):
    home = "tensorflow" if framework == "xla" else framework
    pairs = list(itertools.permutations(reals(home, True), 2))
    floats = list(itertools.permutations(COMMON[:4], 2))
    chosen = random.Random(1).sample(pairs, sample_size(3, 120))
    for source, target in [*floats, ("float32", "int32"), ("int64", "int32"), *chosen]:
        array = hard_values(source, target)
        result = traced(framework, lambda x, to=target: cast(x, to, "saturate"), make(home, array))
        assert_same_bits(result, expect(array, target).saturated, f"{source} to {target}")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_signalling_nan_trips_none_of_numpys_alarms(framework):
    x = make(framework, np.uint32([0x7F800001]).view(np.float32))
    with np.errstate(all="raise"):
        assert_same_bits(cast(x, "int32", "saturate"), np.int32([0]))
