"""TorchScript as a source."""

import numpy as np
import onnxruntime
import pytest
import torch

import dltypes
from dltypes.core.finding import ConversionError
from dltypes.errors import FileError, UsageError
from dltypes.protocols import Tracing
from dltypes_torch.sources import open_file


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
    with pytest.raises(FileError, match="--trust"), open_file(path, False, Tracing()):
        pass
    with pytest.raises(UsageError, match="`shift`.*--input"), open_file(path, True, Tracing()):
        pass


def converted(module, x):
    spec = f"float32[n, {x.shape[1]}]"
    model = dltypes.convert_model(torch.jit.script(module), to="onnx", inputs=[spec]).model
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})[0]


def test_an_op_that_the_older_exporter_gets_wrong_has_our_translation():
    class Tail(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.logsigmoid(x)

    x = torch.tensor([[-200.0, -20, 20]])
    np.testing.assert_allclose(converted(Tail(), x), Tail()(x), rtol=1e-5)


def test_a_loop_finds_the_nan_that_torch_finds():
    class Greedy(torch.nn.Module):
        def forward(self, x):
            chosen = x.argmin(-1)
            for step in range(x.shape[0]):
                chosen = chosen * 3 + (x + step).max(-1)[1]
            return chosen

    x = torch.tensor([[1, torch.nan, 3], [2, 1, torch.nan], [0, 5, 1]])
    assert converted(Greedy(), x).tolist() == Greedy()(x).tolist()


def test_such_an_op_in_a_loop_is_refused_by_name_and_nothing_is_printed(capfd):
    class Repeated(torch.nn.Module):
        def forward(self, x):
            for _ in range(x.shape[0]):
                x = x.abs().log1p()
            return x

    class Unknown(torch.nn.Module):
        def forward(self, x):
            return x.lgamma()

    for module, words in ((Repeated(), "gets `log1p` wrong.*as a .pt2"), (Unknown(), "lgamma")):
        with pytest.raises(ConversionError, match=words):
            converted(module, torch.ones(2, 3))
    assert capfd.readouterr().out == ""
