"""What a refused conversion says: the worst difference, the first node, and a fix that works."""

import re
import shlex

import pytest
import torch

from dltypes import ConversionError, convert_model
from tests.support.models import module


def refusal(*args, **kwargs):
    with pytest.raises(ConversionError) as caught:
        convert_model(*args, **kwargs)
    return caught.value.report.errors[0]


def with_the_fix(hint, inputs, require=()):
    words = shlex.split(hint[hint.index("--") :].partition(", or ")[0])
    flags = list(zip(words[::2], words[1::2], strict=True))
    return {
        "inputs": inputs | dict(value.split("=") for flag, value in flags if flag == "--input"),
        "require": [*require, *(value for flag, value in flags if flag == "--require")],
    }


def test_a_wrong_translation_is_named_with_its_module_and_line(monkeypatch):
    from onnxscript import opset18

    from dltypes_torch.export import translations

    monkeypatch.setitem(
        translations.TRANSLATIONS, torch.ops.aten.atan.default, lambda x: opset18.Tanh(x)
    )

    def forward(self, x):
        return x.atan().exp()

    net = torch.nn.Sequential(torch.nn.Linear(4, 4), module(forward)).eval()
    error = refusal(net, to="onnx", inputs=["f32[n, 4]"])
    assert re.search(r"it is \S+, not \S+, which is the worst difference", error.message)
    assert "Tanh in `1`; the first to diverge is `atan`" in error.node
    assert re.fullmatch(r"test_refusals\.py:\d+", error.source)


def test_an_empty_cache_is_run_and_the_fix_works():
    def forward(self, x, past):
        return torch.cat([past, x + 100 if past.shape[1] == 0 else x], 1)

    inputs = {"x": "float32[b, seq]", "past": "float32[b, past]"}
    error = refusal(module(forward), to="onnx", inputs=inputs, require="past >= 0")
    assert (error.code, error.witness["past"]) == ("output-mismatch", 0)
    assert convert_model(module(forward), to="onnx", **with_the_fix(error.hint, inputs)).report.ok


def test_only_the_dims_that_an_export_needs_pinned_are_named():
    inputs = {"x": "float32[batch, n]"}
    model = module(lambda self, x: x * len(range(x.shape[1])))
    error = refusal(model, to="onnx", inputs=inputs)
    assert "it converts with `n` pinned" in error.hint
    result = convert_model(model, to="onnx", **with_the_fix(error.hint, inputs))
    assert str(result.signature.inputs["x"]) == "float32[batch, 32]"


@pytest.mark.parametrize("to", ["onnx", "torch"])
def test_no_limit_is_recorded_that_only_the_tracer_had(to):
    inputs = {"x": "f32[1, seq]", "past": "f32[1, past]", "mask": "f32[1, past + seq]"}
    model = module(lambda self, x, past, mask: torch.cat([past, x], 1) * mask)
    (result,) = convert_model(model, to=to, inputs=inputs, require="past >= 0").report.models
    assert result.constraints == ("past >= 0",)
    assert {"past": 0, "seq": 1} in [trial.sizes for trial in result.comparisons]


def test_a_limit_that_the_tracer_overstates_comes_down_to_the_models_own():
    net = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 24, 24), torch.nn.Flatten()).eval()
    (result,) = convert_model(net, to="onnx", inputs=["f32[b, 2, n]"]).report.models
    assert result.constraints == ("n >= 24",)
    assert net(torch.ones(1, 2, 24)).shape == (1, 2)
    with pytest.raises(RuntimeError):
        net(torch.ones(1, 2, 23))


def test_noise_and_near_ties_in_a_model_of_tokens_are_no_refusal():
    torch.manual_seed(0)

    def forward(self, ids):
        scores = self.head(self.table(ids) + 300) - self.head.weight.sum(1) * 300
        return scores, scores.argmax(-1)

    model = module(forward, table=torch.nn.Embedding(5000, 512), head=torch.nn.Linear(512, 200))
    (result,) = convert_model(model, to="onnx", inputs=["int64[b, n]"]).report.models
    assert result.verdict == "tested"
