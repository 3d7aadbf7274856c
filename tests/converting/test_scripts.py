"""TorchScript as a source."""

import numpy as np
import onnxruntime
import pytest
import torch

import dltypes
from dltypes.core.errors import FileError, UsageError
from dltypes.protocols import Tracing
from dltypes_torch.scripts import open_script


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 2)

    def forward(self, x, unused, shift):
        y = self.linear(x)
        for _ in range(x.shape[0]):
            y = torch.tanh(y + shift)
        return y, y.sum(0)


INPUTS = {"shift": "float32[2]", "x": "float32[n, 4]", "unused": "int64[]"}


def test_a_saved_script_keeps_its_loop_and_its_names(tmp_path):
    torch.jit.script(net := Net()).save(tmp_path / "m.pt")
    dltypes.convert_model(torch.jit.load(tmp_path / "m.pt"), tmp_path / "m.onnx", inputs=INPUTS)
    tensors = {"x": torch.randn(23, 4), "unused": torch.tensor(1), "shift": torch.randn(2)}
    feeds = {name: x.numpy() for name, x in tensors.items()}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    for a, b in zip(found, net(**tensors), strict=True):
        np.testing.assert_allclose(a, b.detach(), atol=1e-4)


def test_a_script_file_needs_trust_and_inputs(tmp_path):
    torch.jit.script(Net()).save(path := tmp_path / "m.pt")
    with pytest.raises(FileError, match="--trust"), open_script(path, False, Tracing()):
        pass
    with pytest.raises(UsageError, match="`shift`.*--input"), open_script(path, True, Tracing()):
        pass
