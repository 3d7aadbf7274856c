"""One tiny model of each kind. `scripts/architecture_table.py` runs all the others."""

import pytest

import dltypes
from tests.support.generation import Graph, worst_error
from tests.support.tiny_transformers import tiny_model

TEXT = ["input_ids", "attention_mask"]
DECODER = [*TEXT, "position_ids", "past_key_values.0.key", "past_key_values.0.value"]
PRESENT = ["logits", "present.0.key", "present.0.value"]
SIDES = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
MERGED = [*(f"past_key_values.{name}" for name in SIDES), "use_cache_branch"]
CROSS = ["input_ids", "encoder_hidden_states"]
BOTH = ["logits", *(f"present.{name}" for name in SIDES)]
# model type, task: the last file's inputs and outputs, and the limits that it records
CASES = {
    ("gpt2", "text-generation"): (DECODER, PRESENT, ["past >= 0", "past + seq <= 64"]),
    ("qwen2", "text-generation"): (DECODER, PRESENT, ["past >= 0"]),
    ("t5", "text2text-generation"): ([*CROSS, "encoder_attention_mask", *MERGED], BOTH, None),
    ("whisper", "automatic-speech-recognition"): ([*CROSS, *MERGED], BOTH, None),
    ("vision-encoder-decoder", "image-to-text"): ([*CROSS, *MERGED], BOTH, None),
    ("bert", "fill-mask"): ([*TEXT, "token_type_ids"], ["logits"], ["seq <= 64"]),
    ("distilbert", "question-answering"): (TEXT, ["start_logits", "end_logits"], ["seq <= 64"]),
    ("electra", "token-classification"): ([*TEXT, "token_type_ids"], ["logits"], None),
    ("vit", "image-classification"): (["pixel_values"], ["logits"], []),
    ("audio-spectrogram-transformer", "audio-classification"): (["input_values"], ["logits"], []),
    ("wav2vec2", "automatic-speech-recognition"): (["input_values"], ["logits"], None),
    ("yolos", "object-detection"): (["pixel_values"], ["logits", "pred_boxes"], None),
}


@pytest.mark.parametrize(("model_type", "task"), CASES)
def test_a_model_converts_with_no_inputs_given_and_is_proved(model_type, task, tmp_path):
    inputs, outputs, limits = CASES[model_type, task]
    model, folder = tiny_model(model_type, task), tmp_path / "out"
    results = dltypes.convert_model(model, folder, to="onnx").report.models
    graph = Graph(results[-1].file)
    assert ([*graph.inputs], graph.outputs) == (inputs, outputs)
    assert limits is None or list(results[-1].constraints) == limits
    assert worst_error(model, folder) < 1e-5
    for result in results:
        report = dltypes.check(result.file, strict=True)
        assert (report.ok, report.models[0].verdict) == (True, "proved"), report.findings
