"""Real exports, by both of torch's exporters, against ONNX Runtime over a grid of sizes."""

import io
import linecache

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import dltypes
from tests.support.proofs import assert_exact

pytestmark = pytest.mark.filterwarnings("ignore")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 8), nn.Embedding(10, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids):
        x = self.words(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.layer(x).mean(1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(1, 1, 3, padding=1), nn.ConvTranspose2d(2, 1, 2, 2)

    def forward(self, x):
        half = functional.max_pool2d(self.conv(x), 2)
        quarter = functional.avg_pool2d(half, 2)
        half = torch.cat([half, functional.interpolate(quarter, scale_factor=2)], 1)
        return torch.cat([x, self.up(half)], 1)


class Cached(nn.Module):
    def forward(self, x, past, mask):
        keys = torch.cat([past, x], 1)
        return ((x @ keys.transpose(1, 2)) + mask[:, None]).softmax(-1) @ keys, keys


class Windows(nn.Module):
    def forward(self, x):
        padded = functional.pad(x, (0, 0, 0, -x.shape[1] % 4))
        return padded.view(x.shape[0], -1, 4, 2).sum(2), x[:, -3:], x[:, 1::2].flip(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(2, 3, 3, 2), nn.LSTM(3, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(self.conv(x).transpose(1, 2))[0][:, -1]


class Masked(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[x > 0] = 1.0
        y[:, 0] = 2.0
        return y, x[x > 0].sum(), x.topk(2).values


IDS, TOKENS = torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "seq"}
CASES = {
    Encoder: ({"ids": (IDS, TOKENS)}, [1, 2, 5, 10, 11]),
    UNet: ({"x": (torch.ones(1, 1, 16, 12), {2: "h", 3: "w"})}, range(1, 13)),
    Cached: (
        {
            "x": (torch.ones(2, 3, 4), {1: "seq"}),
            "past": (torch.ones(2, 5, 4), {1: "past"}),
            "mask": (torch.ones(2, 8), {1: "total"}),
        },
        range(1, 6),
    ),
    Windows: ({"x": (torch.ones(2, 10, 2), TOKENS)}, range(1, 10)),
    Recurrent: ({"x": (torch.ones(1, 2, 9), {2: "samples"})}, range(1, 9)),
    Masked: ({"x": (torch.ones(2, 5), TOKENS)}, range(1, 5)),
}


def exported(module, inputs, dynamo):
    examples = tuple(example for example, _ in inputs.values())
    if dynamo:
        shapes = [axes for _, axes in inputs.values()]
        return torch.onnx.export(
            module.eval(), examples, dynamic_shapes=shapes, dynamo=True, verbose=False
        ).model_proto
    axes = {name: names for name, (_, names) in inputs.items()}
    options = {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(module.eval(), examples, file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_constraints_and_shapes_are_those_of_the_runtime(kind, dynamo):
    inputs, sizes = CASES[kind]
    proof = assert_exact(exported(kind(), inputs, dynamo), sizes, whole=kind is not Masked)
    tensors, resolved = proof.analysis.coverage
    assert resolved == tensors


def test_a_size_that_tracing_froze_is_found():
    model = exported(Encoder(), CASES[Encoder][0], dynamo=False)
    (finding,) = dltypes.check(model).findings
    assert (finding.code, finding.witness["seq"], finding.confirmed) == ("frozen-dim", 1, True)
    assert "`seq == 5`" in finding.message and "self_attn/Reshape" in finding.where


def test_a_finding_names_the_line_that_the_node_came_from():
    model = exported(UNet(), CASES[UNet][0], dynamo=True)
    finding = dltypes.check(model).findings[0]
    file, _, line = finding.source.rpartition(":")
    assert file == __file__ and "torch.cat" in linecache.getline(file, int(line))
