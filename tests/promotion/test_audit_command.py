"""`dltypes audit` on a project's own module."""

import json

import numpy as np
import pytest

SCRIPT = """
from typing import Annotated
import torch
print("noise")

def scale(x, gain):
    return x * gain

def typed(x: Annotated[torch.Tensor, "int32[n]"]):
    return x / 2

table = torch.nn.Embedding(4, 2)
"""


@pytest.fixture
def project(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write("torch_model.py", SCRIPT)


def test_the_command_has_the_formats_and_exit_codes_of_check(run, project, validate):
    inputs = "--input", "gain=float32[]", "--input", "x=float16[batch, 8]"
    result = run("audit", "torch_model:scale", "--to", "jax", *inputs)
    assert result.exit_code == 0
    assert result.stdout.startswith("warning[other-dtype] torch_model.py:7: `float16 * float32[]`")
    result = run("audit", "torch_model.py:typed", "--to", "numpy", "--strict", "--format", "json")
    assert result.exit_code == 1
    assert [f["line"] for f in validate("report", json.loads(result.stdout))["findings"]] == [10]
    assert list(project.parent.iterdir()) == [project]


def test_the_command_takes_real_batches_and_finds_indices_that_fit(run, project, tmp_path):
    (tmp_path / "batches").mkdir()
    for name, gain in (("a", 1), ("b", 1e5)):
        np.savez(tmp_path / "batches" / name, x=np.float16([1]), gain=np.float32(gain))
    result = run("audit", "torch_model:scale", "--to", "jax", "--data", "batches")
    assert (result.exit_code, result.stdout.count("torch_model.py:7")) == (1, 1)
    assert (
        run("audit", "torch_model:table", "--to", "jax", "--input", "ids=int64[n]").exit_code == 0
    )


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["torch_model"], "package.module:function"),
        (["absent:f"], "cannot import absent"),
        (["torch_model:scal"], "did you mean `scale`"),
        (["torch_model:scale", "--input", "x=float32[2]"], "missing a required argument"),
        (
            ["torch_model:scale", "--input", "x=f32[2]", "--input", "gain=f32[3]"],
            "torch_model.py:7: scale raised",
        ),
    ],
)
def test_the_command_refuses_bad_usage(run, project, args, text):
    result = run("audit", *args, "--to", "jax")
    assert result.exit_code == 2
    assert text in result.stderr
