"""`MODULE:NAME` on the command line, and `kwargs` in the library."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import dltypes

MODULE = """
import torch

print("noise")

def build():
    layer = torch.nn.Linear(2, 1, bias=False).eval()
    layer.weight.data.fill_(3)
    return layer

def broken():
    raise ValueError("no weights")
"""


@pytest.fixture
def convert(tmp_path):
    (tmp_path / "nets.py").write_text(MODULE)

    def run(*args):
        command = [sys.executable, "-P", "-m", "dltypes", "convert", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_function_that_returns_a_model_is_converted(convert, tmp_path):
    done = convert("nets:build", "m.onnx", "--input", "input=float32[n, 2]", "--format", "json")
    assert json.loads(done.stdout)["ok"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert session.run(None, {"input": np.float32([[1, 2]])})[0].tolist() == [[9]]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("nets.py:broken", "calling nets.py:broken raised ValueError: no weights"),
        ("knets:build", "cannot import knets"),
    ],
)
def test_a_name_that_gives_no_model_has_its_cause(name, said, convert):
    done = convert(name, "m.onnx")
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (2, True, False)


class Scaled(torch.nn.Module):
    def forward(self, x, *, by, mode="up"):
        return x * by if mode == "up" else x / by


def test_kwargs_reach_a_module_and_are_no_inputs():
    kwargs = {"by": 4, "mode": "down"}
    result = dltypes.convert_model(Scaled().eval(), to="onnx", inputs=["f32[n]"], kwargs=kwargs)
    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    assert session.run(None, {"x": np.float32([2])})[0].tolist() == [0.5]
    with pytest.raises(dltypes.DLTypesError, match="yet to be traced"):
        dltypes.convert_model(result.model, to="torch", kwargs=kwargs)
