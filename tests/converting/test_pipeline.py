"""No route exports or proves a graph twice, or starts more than four processes."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from dltypes import convert_model, signature

# Every Python process that the command starts runs this first.
SPY = """
import os, wrapt

def note(event):
    with open(os.environ["EVENTS"], "a") as log:
        print(event, file=log)

def count(event, module, function):
    def wrapper(wrapped, _, args, kwargs):
        note(event)
        return wrapped(*args, **kwargs)

    wrap = lambda loaded: wrapt.wrap_function_wrapper(loaded, function, wrapper)
    wrapt.register_post_import_hook(wrap, module)

note("process")
count("export", "dltypes_torch.sources", "TorchSource.export_onnx")
count("proof", "dltypes.inference.engine", "analyse")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
    dims = ({0: torch.export.Dim("n", max=64)},)
    program = torch.export.export(model.eval(), (torch.ones(2, 64),), dynamic_shapes=dims)
    torch.export.save(program, folder / "m.pt2")
    convert_model(program, folder / "m.onnx", verify=False)
    np.savez(folder / "data.npz", input=np.random.default_rng(0).standard_normal((48, 64), "f"))
    (folder / "sitecustomize.py").write_text(SPY)
    return folder


def counted(folder, command):
    """The command's report, and how many exports, proofs and child processes it took."""
    (log := folder / "events").write_text("")
    path = os.pathsep.join([str(folder), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "dltypes", *command.split(), "--format", "json"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "EVENTS": str(log)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    events = Counter(log.read_text().split())
    return json.loads(done.stdout), (events["export"], events["proof"], events["process"] - 1)


def test_pt2_to_int8_tflite_exports_once_and_proves_each_of_its_two_graphs_once(folder):
    report, counts = counted(folder, "convert m.pt2 m.tflite --dtype int8 --data data.npz")
    assert counts == (1, 2, 4)
    assert (report["models"][0]["verdict"], report["signature"]["format"]) == ("tested", "tflite")


@pytest.mark.parametrize(
    ("command", "counts"),
    [
        ("convert m.onnx again.onnx", (0, 1, 2)),
        ("convert m.onnx half.onnx --dtype float16 --data data.npz", (0, 2, 1)),
        ("check m.pt2 --dtype float16 --data data.npz --target tensorrt", (1, 1, 2)),
    ],
)
def test_another_route_repeats_nothing(folder, command, counts):
    assert counted(folder, command)[1] == counts


class Same(torch.nn.Module):
    def forward(self, x):
        return {"x": x + 1}


def test_an_output_keeps_its_name_or_the_report_says_that_it_did_not(tmp_path):
    for name, outputs, codes in (("m.onnx", ["x_out"], ["renamed-output"]), ("m.pt2", ["x"], [])):
        result = convert_model(Same().eval(), tmp_path / name, inputs={"x": "float32[3]"})
        assert list(signature(tmp_path / name).outputs) == outputs
        assert [finding.code for finding in result.report.findings] == codes
