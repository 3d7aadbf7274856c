"""A KV cache is verified as generation uses it."""

import numpy as np
import onnx
import pytest
import torch

import dltypes
from dltypes.ir import serialize
from tests.support.generation import Graph, greedy, greedy_from, tensors
from tests.support.tiny_transformers import tiny_model

PROMPTS = {
    "input_ids": np.array([[0, 0, 0, 9, 31, 77], [14, 90, 8, 55, 23, 61]]),
    "attention_mask": np.array([[0, 0, 0, 1, 1, 1], [1] * 6]),
}


def generated(model, count, **inputs):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(**tensors(inputs), **options)[:, -count:].tolist()


def test_a_padded_batch_generates_torch_s_tokens_past_a_sliding_window(tmp_path):
    model = tiny_model("mistral", "text-generation", sliding_window=20)
    result = dltypes.convert_model(model, path := tmp_path / "m.onnx")
    tokens, _ = greedy(Graph(path), PROMPTS["input_ids"], 24, PROMPTS["attention_mask"])
    assert tokens.tolist() == generated(model, 24, **PROMPTS)
    steps = [each for each in result.report.models[0].comparisons if "cache" in (each.values or "")]
    assert steps[0].sizes["past"] == 0 and "left-padded" in steps[0].values
    assert {each.sizes["past"] for each in steps} >= {18, 19, 20}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"require": ["seq <= 4", "batch <= 1"]},
        {"inputs": {"input_ids": "int64[n, 1]", "past_key_values.0.key": "float32[n, 2, old, 8]"}},
    ],
    ids=["plain", "limits", "specs"],
)
def test_a_model_whose_own_cache_does_more_than_the_graph_s_is_refused(options, tmp_path):
    """This one leaves its window to the cache, so the wrapper and its graph are both wrong."""
    model = tiny_model("llama", "text-generation")
    model.config.sliding_window = 4
    with pytest.raises(dltypes.ConversionError, match=r"step \d of .* own cache") as refusal:
        dltypes.convert_model(model, tmp_path / "m.onnx", task="text-generation", **options)
    assert refusal.value.report.errors[0].code == "output-mismatch"
    assert not list(tmp_path.iterdir())


def test_a_renamed_past_keeps_its_limit_and_one_that_is_never_empty_is_reported():
    result = dltypes.convert_model(
        tiny_model("gpt2", "text-generation"),
        to="onnx",
        task="text-generation",
        inputs={"past_key_values.0.key": "float32[batch, 4, p, 8]"},
        require="p >= 16",
    )
    assert "p + seq <= 64" in result.report.models[0].constraints
    assert "untested-size" in [finding.code for finding in result.report.findings]


def test_a_first_step_ignores_whatever_cache_it_is_given(saved, run, tmp_path):
    model, source = saved("bart", "text2text-generation")
    printed = run("convert", source, folder := tmp_path / "out", "--to", "onnx").stdout
    assert "encoder_model.onnx: matches" in printed and "merged.onnx: matches" in printed
    assert {"config.json", "generation_config.json"} <= {file.name for file in folder.iterdir()}
    inputs = {name: array[:, ::-1].copy() for name, array in PROMPTS.items()}
    start = np.full((2, 1), 7)
    tokens, logits = greedy_from(folder, inputs, start, 5)
    with torch.no_grad():
        whole = tensors(inputs | {"decoder_input_ids": np.c_[start, tokens[:, :-1]]})
        np.testing.assert_allclose(logits, model(**whole).logits, atol=1e-4)
    # Optimum 1 passes a made-up cache of length 1.
    decoder = Graph(folder / "decoder_model_merged.onnx")
    feeds = {n: np.ones((*x.shape[:2], 1, x.shape[3])) for n, x in decoder.empty_cache(2).items()}
    feeds |= {
        "input_ids": start,
        "encoder_hidden_states": Graph(folder / "encoder_model.onnx")(inputs)["last_hidden_state"],
        "encoder_attention_mask": inputs["attention_mask"],
        "use_cache_branch": [False],
    }
    np.testing.assert_allclose(decoder(feeds)["logits"][:, 0], logits[:, 0], atol=1e-5)


def test_bfloat16_becomes_float32_with_tied_weights_once_in_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(serialize, "MAX_EMBEDDED_BYTES", 1000)
    model = tiny_model("llama", "text-generation", tie_word_embeddings=True).bfloat16()
    result = dltypes.convert_model(model, path := tmp_path / "m.onnx", dtype="float32")
    assert model.dtype == torch.bfloat16
    assert [finding.code for finding in result.report.findings] == ["widened-weights"]
    assert {str(spec.dtype) for spec in result.signature.outputs.values()} == {"float32"}
    stored = onnx.load(path).graph.initializer
    assert onnx.TensorProto.BFLOAT16 not in {tensor.data_type for tensor in stored}
    table = sorted(model.lm_head.weight.shape)
    assert [sorted(tensor.dims) for tensor in stored].count(table) == 1
    assert (tmp_path / "m.onnx.data").stat().st_size > 4 * model.lm_head.weight.numel()
    tokens, _ = greedy(Graph(path), PROMPTS["input_ids"], 8, PROMPTS["attention_mask"])
    assert tokens.tolist() == generated(model.float(), 8, **PROMPTS)


def test_prompts_alone_calibrate_a_decoder(tmp_path):
    model = tiny_model("gpt2", "text-generation")
    data = {"input_ids": np.random.default_rng(0).integers(5, 100, (48, 12))}
    result = dltypes.convert_model(model, tmp_path / "m.onnx", dtype="float16", data=data)
    assert result.report.models[0].precision.judged
    assert "few-samples" not in [finding.code for finding in result.report.findings]
    tokens, logits = greedy(Graph(tmp_path / "m.onnx"), data["input_ids"][:2], 3)
    with torch.no_grad():
        whole = torch.from_numpy(np.c_[data["input_ids"][:2], tokens[:, :-1]])
        np.testing.assert_allclose(logits, model(whole).logits[:, -3:], atol=0.05)


def test_a_decoder_converts_to_another_framework_with_the_caller_s_own_sizes():
    model = tiny_model("gpt2", "text-generation")
    inputs = {"input_ids": "int64[1, n]"}
    result = dltypes.convert_model(model, to="torch", task="text-generation", inputs=inputs)
    assert str(result.signature.inputs["attention_mask"]) == "int64[1, n + past]"
    tokens, empty = torch.tensor([[9, 31, 77]]), torch.zeros(1, 4, 0, 8)
    logits, *_ = result.model(tokens, torch.ones_like(tokens), torch.arange(3)[None], empty, empty)
    torch.testing.assert_close(logits, model(tokens).logits, atol=1e-4, rtol=0)
    assert any("own cache" in (each.values or "") for each in result.report.models[0].comparisons)


def test_use_cache_false_leaves_the_cache_out():
    result = dltypes.convert_model(
        tiny_model("gpt2", "text-generation"), to="onnx", kwargs={"use_cache": False}
    )
    assert [*result.signature.inputs] == ["input_ids", "attention_mask", "position_ids"]
    assert [*result.signature.outputs] == ["logits"]
    assert [finding.code for finding in result.report.findings] == ["lost-limit"]


def test_a_state_that_is_not_keys_and_values_is_reported():
    result = dltypes.convert_model(tiny_model("lfm2", "text-generation"), to="onnx")
    assert "no-cache" in [finding.code for finding in result.report.findings]
    assert [*result.signature.outputs] == ["logits"]


def test_each_expert_has_weights_of_its_own_that_a_quantizer_can_find(tmp_path):
    model = tiny_model("mixtral", "text-generation", intermediate_size=96)
    dltypes.convert_model(model, path := tmp_path / "m.onnx")
    stored = [list(tensor.dims) for tensor in onnx.load(path).graph.initializer]
    assert stored.count([96, 32]) == model.config.num_local_experts
    tokens, _ = greedy(Graph(path), PROMPTS["input_ids"], 8, PROMPTS["attention_mask"])
    assert tokens.tolist() == generated(model, 8, **PROMPTS)
    assert dltypes.check(path, strict=True).models[0].verdict == "proved"
