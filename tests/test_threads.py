"""Calls from many threads give what they give from one, and leave the process as it was."""

import gc
import logging
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf
import torch

import dltypes
from dltypes.annotations import checker
from dltypes.annotations.patterns import pattern_of
from tests.support import models
from tests.support.graphs import parsed

THREADS = 4


def settings():
    streams, eager = (sys.stdout, sys.stderr), tf.config.functions_run_eagerly()
    return list(warnings.filters), logging.root.manager.disable, streams, eager


def assert_same_together(*calls, rounds=1):
    expected, start = [call() for call in calls], threading.Barrier(THREADS)

    def work(_):
        start.wait()
        return [[call() for call in calls] for _ in range(rounds)]

    before, interval = settings(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            assert list(pool.map(work, range(THREADS))) == [[expected] * rounds] * THREADS
    finally:
        sys.setswitchinterval(interval)
    assert settings() == before


def test_reading_and_solving(files):
    model = dltypes.signature(inputs=["int8[a, b]"], outputs=["int8[a*b]"], require="a + b <= 9")
    wanted = dltypes.signature(inputs=["int8[n, n]"], outputs=["int8[n]"], require="n <= 5")
    assert_same_together(
        *(lambda kind=kind: dltypes.signature(files(kind)) for kind in ("npz", "safetensors")),
        lambda: dltypes.signature(parsed("float[n, m] x", "y = Relu(x)")),
        lambda: dltypes.check(model, against=wanted).to_dict(),
        lambda: dltypes.promote("int8", "float16", framework="jax"),
        rounds=10,
    )


def test_parsing_while_the_collector_lets_other_threads_in():
    def let_others_in(*_):
        time.sleep(1e-3)

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_others_in)
    gc.set_threshold(20, 10**9, 10**9)
    try:
        assert_same_together(
            lambda: dltypes.spec(f"int8[{'n + ' * 20}1]"), let_others_in, rounds=15
        )
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_others_in)


def test_tensors_and_one_threads_64_bit_mode():
    x, spec = np.linspace(-1, 1, 50), dltypes.spec("int8", scale=0.01)

    def through(framework, **options):
        return lambda: dltypes.convert(dltypes.convert(x, framework, **options), "numpy").tobytes()

    def refused_by_jax():
        with pytest.raises(dltypes.DLTypesError) as caught:
            dltypes.convert(x, "jax")
        return caught.value.message

    assert_same_together(
        *(through(name, dtype="float16") for name in ("torch", "jax", "tensorflow", "onnx")),
        through("jax-x64"),
        refused_by_jax,
        lambda: dltypes.quantize(torch.tensor(x), spec).tolist(),
        rounds=10,
    )


def test_a_typed_function_checks_a_call_that_comes_while_its_hints_are_read(monkeypatch):
    @dltypes.typed
    def function(x: "Later"):  # noqa: F821
        return x

    def is_refused(delay):
        time.sleep(delay)
        try:
            function(np.ones(2))
        except dltypes.DLTypesError:
            return True

    def slowly(*arguments):
        time.sleep(0.1)
        return pattern_of(*arguments)

    monkeypatch.setitem(globals(), "Later", Annotated[np.ndarray, "int8[n]"])
    monkeypatch.setattr(checker, "pattern_of", slowly)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(is_refused, [0, 0.05]))


def test_audits():
    def function(x):
        time.sleep(0.02)
        return x / 2

    assert_same_together(
        lambda: dltypes.audit(function, tf.constant([7]), to="torch").to_dict(),
        lambda: dltypes.audit(function, torch.tensor([7]), to="tensorflow").to_dict(),
    )


def test_tracing_one_live_model():
    model = models.module(lambda self, x: self.layer(x), layer=torch.nn.Linear(4, 2)).train()
    assert_same_together(lambda: dltypes.signature(model, inputs=["float32[n, 4]"]))
    assert model.training


@pytest.mark.full
def test_live_models_convert_at_once():
    def convert():
        model = torch.nn.Linear(4, 2).eval()
        return dltypes.convert_model(model, to="onnx", inputs=["float32[n, 4]"]).report.ok

    assert_same_together(convert)


def test_the_first_calls_may_come_at_once(files):
    code = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import dltypes

x = np.ones(2, "f4")
calls = [
    lambda: dltypes.convert({"x": x}, dtype="bfloat16"),
    lambda: dltypes.quantize(x, dltypes.spec("int8", scale=1)),
    lambda: dltypes.spec("float32[n]").to("onnx"),
    lambda: dltypes.check(sys.argv[1]),
    lambda: dltypes.signature(sys.argv[1]).to_dict(),
    lambda: dltypes.promote("int8", "int16", framework="torch"),
    lambda: dltypes.testing.assert_spec(x, "float32[2]"),
    lambda: (dltypes.convert_model, dltypes.audit, dltypes.typed),
]
sys.setswitchinterval(1e-5)
start = threading.Barrier(len(calls))
with ThreadPoolExecutor(len(calls)) as pool:
    list(pool.map(lambda call: (start.wait(), call()), calls))
"""
    subprocess.run([sys.executable, "-c", code, files("npz")], check=True)
