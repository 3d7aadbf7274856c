"""Published models, downloaded from Hugging Face and used through the command line."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.utils import _pytree as pytree

from dltypes import audit, convert_model
from dltypes.core.spec import with_symbols
from tests.formats.test_onnx import assert_agrees_with_onnx
from tests.inference.test_torch_exports import exported
from tests.support import published
from tests.support.models import module
from tests.support.proofs import assert_exact

pytestmark = pytest.mark.full

NAMES = ("input_ids", "attention_mask", "token_type_ids")


def dltypes(*args):
    command = [sys.executable, "-m", "dltypes", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def minilm_onnx():
    return published.minilm()


def test_minilm_converts_and_matches_torch_at_sizes_that_nothing_has_seen(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)

    def encode(*texts):
        return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))

    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("seq", max=512)}
    examples = encode("A short one.", "And a somewhat longer one.")
    program = torch.export.export(model, (), examples, dynamic_shapes=dict.fromkeys(NAMES, dims))
    source, target = tmp_path / "minilm.pt2", tmp_path / "minilm.onnx"
    torch.export.save(program, source)
    result = dltypes("convert", source, target, "--input", "input_ids=int64[batch, seq]")
    assert (result.returncode, result.stderr) == (0, "")
    session = onnxruntime.InferenceSession(target)
    assert {i.name: i.shape for i in session.get_inputs()} == {n: ["batch", "seq"] for n in NAMES}
    sentence = "Tensors have shapes, and shapes have limits. "
    for inputs in (
        encode("Hi"),
        encode(*(sentence * n for n in range(1, 7))),
        encode(sentence * 50),
    ):
        with torch.no_grad():
            expected = model(**inputs)
        actual = session.run(list(expected), {n: t.numpy() for n, t in inputs.items()})
        for want, have in zip(expected.values(), actual, strict=True):
            np.testing.assert_allclose(have, want, atol=1e-4, rtol=0)
    assert dltypes("check", target, "--against", source, "--strict").returncode == 0


def test_minilm_reads_as_in_onnx(minilm_onnx):
    assert_agrees_with_onnx(minilm_onnx)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("int64", "int32", [("dtype-mismatch", "input_ids")]),
        ("float32", "float16", [("dtype-mismatch", "last_hidden_state")]),
        (", sequence_length]", "]", [("rank-mismatch", "input_ids")]),
        ("sequence_length, 384", "384", [("rank-mismatch", "last_hidden_state")]),
        ("384", "768", [("dim-mismatch", "last_hidden_state")]),
        ("sequence_length, 384", "128, 384", [("dim-mismatch", "last_hidden_state")]),
        ("sequence_length]", "128]", [("dim-mismatch", "attention_mask")]),
    ],
)
def test_minilm_meets_its_contract_and_no_changed_one(old, new, expected, minilm_onnx, write):
    contract = dltypes("inspect", minilm_onnx, "--contract").stdout.replace(old, new, 1)
    result = dltypes(
        "check", minilm_onnx, "--against", write("c.toml", contract), "--strict", "--format", "json"
    )
    findings = json.loads(result.stdout)["findings"]
    assert [(f["code"], f["where"]) for f in findings if f["severity"] == "error"] == expected
    assert result.returncode == (1 if expected else 0)


def checked(path):
    report = json.loads(dltypes("check", path, "--format", "json").stdout)
    return report["findings"], report["models"][0]


def test_minilm_has_one_hidden_limit_and_every_shape_is_known(minilm_onnx):
    (finding,), model = checked(minilm_onnx)
    assert (finding["code"], finding["confirmed"]) == ("hidden-limit", True)
    assert (model["constraints"], model["verdict"]) == (["sequence_length <= 512"], "proved")
    assert model["coverage"] == {"tensors": 637, "resolved": 637}
    grid = {"batch_size": [1, 3], "sequence_length": [1, 7, 512, 513]}
    assert_exact(onnx.load(minilm_onnx), grid)


def test_piper_raises_no_alarm_and_its_shapes_are_the_real_ones():
    findings, model = checked(path := published.piper())
    assert [finding["code"] for finding in findings] == ["value-dependent"]
    assert model["coverage"]["resolved"] == model["coverage"]["tensors"]
    assert_exact(onnx.load(path), {"batch_size": [1, 2], "phonemes": [1, 4, 9]}, whole=False)


def resnet18():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    net = ResNetForImageClassification(ResNetConfig(**sizes))
    inputs = {"x": (torch.ones(2, 3, 224, 160), {0: "batch", 2: "h", 3: "w"})}
    return module(lambda self, x: self.net(x).logits, net=net), inputs, [1, 2, 33], 0


def distilgpt2_with_a_cache():
    from transformers import AutoModelForCausalLM, DynamicCache

    def forward(self, ids, mask, past):
        cache = DynamicCache([(keys, values) for keys, values in past])
        logits = self.net(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, torch.stack([torch.stack([c.keys, c.values]) for c in cache.layers])

    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    inputs = {
        "ids": (torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "seq"}),
        "mask": (torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "past": (torch.ones(6, 2, 2, 12, 5, 64), {2: "batch", 4: "cached"}),
    }
    return module(forward, net=net), inputs, [1, 2, 3], 2


def whisper_tiny():
    from transformers import WhisperForConditionalGeneration

    def forward(self, audio, ids):
        return self.net(
            audio,
            decoder_input_ids=ids,
            decoder_attention_mask=torch.ones_like(ids),
            use_cache=False,
        ).logits

    net = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = {
        "audio": (torch.ones(2, 80, 3000), {0: "batch"}),
        "ids": (torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "seq"}),
    }
    return module(forward, net=net), inputs, [1, 2], 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("build", [resnet18, distilgpt2_with_a_cache, whisper_tiny])
def test_an_export_gives_no_false_alarm(build, dynamo, tmp_path):
    model, inputs, sizes, real_limits = build()
    onnx.save(proto := exported(model, inputs, dynamo), path := tmp_path / "m.onnx")
    findings, result = checked(path)
    alarms = [finding for finding in findings if finding["severity"] != "note"]
    assert [(f["severity"], f["confirmed"]) for f in alarms] == [("warning", True)] * real_limits
    assert result["coverage"]["resolved"] == result["coverage"]["tensors"]
    assert_exact(proto, sizes, whole=False)


@pytest.mark.parametrize(
    ("name", "other_defaults"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ["gelu"]),
        ("distilbert/distilgpt2", ["layer_norm", "split", "layer_norm", "layer_norm"]),
    ],
)
def test_the_audit_of_a_float32_model_is_short_and_true(name, other_defaults):
    import jax.numpy as jnp
    from transformers import AutoModel

    ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
    model = AutoModel.from_pretrained(name).eval()
    report = audit(model, input_ids=ids, attention_mask=(ids > 0).long(), to="jax")
    namesakes = [finding for finding in report.findings if finding.code == "other-default"]
    assert [finding.message.split("`")[1] for finding in namesakes] == other_defaults
    notes = [finding for finding in report.findings if finding not in namesakes]
    assert 0 < len(notes) <= 6
    for finding in notes:
        assert (finding.severity, finding.code) == ("note", "narrower-integer")
        assert "torch.arange(" in finding.source or ".sum()" in finding.source
    assert (torch.arange(3).dtype, (ids > 0).sum().dtype) == (torch.int64, torch.int64)
    assert (jnp.arange(3).dtype, (jnp.arange(3) > 0).sum().dtype) == (jnp.int32, jnp.int32)


@pytest.mark.parametrize("to", ["torch", "jax", "tensorflow", "tflite", "tvm"])
def test_minilm_reaches_every_target(to, minilm_onnx, tmp_path):
    path = tmp_path / ("m.so" if to == "tvm" else "m")
    result = dltypes("convert", minilm_onnx, path, "--to", to, "--max-error", "1e-4")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "matches its source within" in result.stdout


def whole_distilgpt2():
    from transformers import AutoModelForCausalLM

    def forward(self, ids, mask):
        return self.net(ids, attention_mask=mask, use_cache=False).logits

    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = dict.fromkeys(("ids", "mask"), "int64[batch, seq]")
    ids = np.random.default_rng(0).integers(0, 50_000, (2, 19))
    return module(forward, net=net).eval(), inputs, (ids, np.ones_like(ids))


def whole_resnet18():
    image = np.random.default_rng(0).standard_normal((3, 3, 97, 130), np.float32)
    return resnet18()[0].eval(), {"x": "float32[batch, 3, h, w]"}, (image,)


@pytest.mark.parametrize("to", ["jax", "tensorflow"])
@pytest.mark.parametrize("build", [whole_resnet18, whole_distilgpt2])
def test_a_torch_model_reaches_jax_and_tensorflow(build, to):
    model, inputs, unseen = build()
    result = convert_model(model, to=to, inputs=inputs)
    assert "eager-only" not in [finding.code for finding in result.report.findings]
    expected = model(*map(torch.from_numpy, unseen)).detach()
    np.testing.assert_allclose(result.model(*unseen)[0], expected, 1e-4, 1e-4)


def unseen_inputs(signature, **sizes):
    """Inputs at sizes that verification does not plan. The first row is padded on the left."""
    random = np.random.default_rng(1)
    for port, spec in signature.inputs.items():
        shape = with_symbols(spec, sizes).shape
        if port == "attention_mask":
            mask = np.ones(shape, np.int64)
            mask[0, :2] = 0
            yield port, mask
        elif port == "input_ids":
            yield port, random.integers(1000, 20_000, shape)
        else:
            yield port, random.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "sizes", "limits"),
    [
        ("MiniLM", {"seq": 300}, ["seq <= 512"]),
        ("ResNet-18", {"h": 97, "w": 130}, []),
        ("DINOv2-small", {"h": 154, "w": 99}, ["h >= 14", "w >= 14"]),
        # At 1,369 patches the module takes a branch that was not traced, with the same result.
        ("DINOv2-small", {"h": 518, "w": 518}, ["h >= 14", "w >= 14"]),
        ("SmolLM2", {"seq": 9, "past": 0}, ["past >= 0"]),
    ],
)
def test_a_published_model_converts_with_the_default_tolerances(name, sizes, limits, tmp_path):
    model, arguments = published.live(name)
    result = convert_model(model, path := tmp_path / "m.onnx", **arguments)
    assert [f.code for f in result.report.findings if f.severity != "note"] == []
    assert sorted(map(str, result.signature.assumed)) == limits
    feeds = dict(unseen_inputs(result.signature, batch=3, **sizes))
    with torch.no_grad():
        expected = pytree.tree_leaves(published.call(model, feeds))
    for want, have in zip(
        expected, onnxruntime.InferenceSession(path).run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(have, want, atol=1e-3 * float(want.std()), rtol=1e-3)
