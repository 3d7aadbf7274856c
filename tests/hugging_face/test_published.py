"""Published models, converted by the command and held to their own libraries."""

import json
import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dltypes
from tests.support.generation import Graph, greedy, greedy_from, tensors
from tests.support.published import MINILM, SMOLLM, sentences

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
GPT2, T5, WHISPER = "openai-community/gpt2", "google-t5/t5-small", "openai/whisper-tiny"
PROMPTS = ["The capital of France is", "Once upon a time, in a town by the sea, there lived"]
TO_GERMAN = [f"translate English to German: {text}" for text in sentences()[:2]]
GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": 24}
WITH_OPTIMUM = """
import json, sys
from optimum import onnxruntime
from transformers import AutoTokenizer
kind, folder, texts, options = json.loads(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(folder)
model = getattr(onnxruntime, kind).from_pretrained(folder)
runs = (model.generate(**tokenizer(text, return_tensors="pt"), **options) for text in texts)
print(json.dumps([tokens[0].tolist() for tokens in runs]))
"""
WITH_TIMM = """
import sys, numpy, onnxruntime, torch, transformers, dltypes
name, path = "facebook/detr-resnet-50", sys.argv[1]
dltypes.convert_model(f"hf://{name}", path)
assert dltypes.check(path, strict=True).ok
model = transformers.AutoModelForObjectDetection.from_pretrained(name)
pixels = torch.randn(2, 3, 25, 34, generator=torch.Generator().manual_seed(0))
pixels = torch.nn.functional.interpolate(pixels, (800, 1066), mode="bilinear")
inputs = {"pixel_values": pixels, "pixel_mask": torch.ones(2, 800, 1066, dtype=torch.int64)}
inputs["pixel_mask"][1, :, 900:] = 0
with torch.no_grad():
    expected = model(**inputs)
session = onnxruntime.InferenceSession(path)
logits, boxes = session.run(None, {key: value.numpy() for key, value in inputs.items()})
numpy.testing.assert_allclose(logits, expected.logits, atol=5e-3)
numpy.testing.assert_allclose(boxes, expected.pred_boxes, atol=1e-3)
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(name):
        folder = tmp_path_factory.mktemp("published") / "out"
        command = [
            sys.executable,
            "-m",
            "dltypes",
            "convert",
            f"hf://{name}",
            folder,
            "--to",
            "onnx",
        ]
        subprocess.run(command, check=True)
        for file in folder.glob("*.onnx"):
            report = dltypes.check(file, strict=True)
            assert (report.ok, report.models[0].verdict) == (True, "proved"), report.findings
        return folder

    return convert


def python_with(name, *installs):
    """An environment of its own, which is kept for the next run."""
    folder = ROOT / f".venv-{name}"
    if not (done := folder / ".installed").exists():
        venv.create(folder, with_pip=True)
        for packages in installs:
            subprocess.run(
                [folder / "bin" / "pip", "install", "--no-compile", *packages], check=True
            )
        done.touch()
    return folder / "bin" / "python"


@pytest.mark.parametrize(("name", "limits"), [(SMOLLM, []), (GPT2, ["past + seq <= 1024"])])
def test_a_decoder_generates_torch_s_tokens(name, limits, converted):
    path = converted(name) / "model.onnx"
    assert dltypes.signature(path).to_dict()["assumed"] == ["past >= 0", *limits]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="np")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**tensors(inputs), **GREEDY, eos_token_id=None)[:, -24:]
    tokens, _ = greedy(Graph(path), inputs["input_ids"], 24, inputs["attention_mask"])
    assert tokens.tolist() == expected.tolist()
    assert path.stat().st_size < 1.02 * 4 * model.num_parameters()


def test_t5_generates_torch_s_tokens(converted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := converted(T5))
    inputs = dict(tokenizer(TO_GERMAN, padding=True, return_tensors="np"))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    expected = model.generate(**tensors(inputs), **GREEDY, eos_token_id=None)
    assert greedy_from(folder, inputs, expected[:, :1], 24)[0].tolist() == expected[:, 1:].tolist()


def test_whisper_generates_torch_s_tokens(converted):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder := converted(WHISPER))
    sound = np.sin(np.arange(48000) ** 1.3 / 300) / 4
    inputs = {"input_features": extractor(sound, sampling_rate=16000)["input_features"]}
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    tokens = torch.tensor([[50258, 50259, 50359, 50363]])  # Transcribe English, with no times.
    with torch.no_grad():
        for _ in range(24):
            logits = model(**tensors(inputs), decoder_input_ids=tokens).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    assert greedy_from(folder, inputs, tokens[:, :4], 24)[0].tolist() == tokens[:, 4:].tolist()


def test_minilm_gives_its_library_s_embeddings(converted):
    from sentence_transformers import SentenceTransformer

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := converted(MINILM))
    texts = sentences()[:16]
    outputs = Graph(folder / "model.onnx")(tokenizer(texts, padding=True, return_tensors="np"))
    expected = SentenceTransformer(MINILM).encode(texts)
    np.testing.assert_allclose(outputs["sentence_embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "head", "shapes", "limits"),
    [
        ("facebook/dinov2-small", "", [(2, 3, 224, 224), (1, 3, 518, 518)], 2),
        ("facebook/wav2vec2-base-960h", "ForCTC", [(2, 160000)], 1),
    ],
)
def test_an_encoder_matches_at_its_real_sizes(name, head, shapes, limits, converted):
    graph = Graph(converted(name) / "model.onnx")
    assert len(dltypes.signature(graph.path).assumed) == limits  # Only the smallest sizes.
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name)
    for shape in shapes:
        inputs = dict.fromkeys(graph.inputs, np.random.default_rng(0).standard_normal(shape, "f4"))
        with torch.no_grad():
            expected = model(**tensors(inputs))
        for key, actual in graph(inputs).items():
            np.testing.assert_allclose(actual, expected[key], atol=5e-3)


def test_detr_matches_at_its_real_size(tmp_path):
    """Its backbone needs timm, and so a torchvision that the tests' own torch cannot load."""
    packages = ["torch==2.14.1", "torchvision==0.29.1", "timm"]
    python = python_with("timm", [*packages, "--editable", f"{ROOT}[transformers,onnxruntime]"])
    subprocess.run([python, "-c", WITH_TIMM, tmp_path / "detr.onnx"], check=True)


@pytest.mark.parametrize(
    ("name", "head", "texts"),
    [(SMOLLM, "CausalLM", PROMPTS), (GPT2, "CausalLM", PROMPTS), (T5, "Seq2SeqLM", TO_GERMAN)],
)
def test_optimum_loads_a_folder_and_generates(name, head, texts, converted):
    python = python_with("optimum", ["torch==2.13.0"], ["optimum-onnx[onnxruntime]==0.1.0"])
    request = json.dumps([f"ORTModelFor{head}", str(converted(name)), texts, GREEDY])
    printed = subprocess.check_output([python, "-c", WITH_OPTIMUM, request], text=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32)
    runs = (model.generate(**tokenizer(text, return_tensors="pt"), **GREEDY) for text in texts)
    assert json.loads(printed.splitlines()[-1]) == [tokens[0].tolist() for tokens in runs]
