"""Folders as sources and as destinations, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import torch

import dltypes
from tests.support.generation import Graph, tensors
from tests.support.tiny_transformers import tiny_model

OWN_CODE = """
import pathlib
from transformers import BertConfig, BertForMaskedLM

pathlib.Path({witness!r}).touch()

class OwnConfig(BertConfig):
    model_type = "own"

class OwnForMaskedLM(BertForMaskedLM):
    config_class = OwnConfig
"""
BATCH = {
    "input_ids": np.array([[9, 31, 77, 0, 0], [14, 90, 8, 55, 23], [0, 0, 6, 44, 12]]),
    "attention_mask": np.array([[1, 1, 1, 0, 0], [1] * 5, [0, 0, 1, 1, 1]]),
    "token_type_ids": np.zeros((3, 5), int),
}


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "options", "said"),
    [
        ({}, ["--task", "fill-masks"], "did you mean `fill-mask`?"),
        ({}, ["--task", "object-detection"], "a bert model has no task `object-detection`"),
        ({}, ["--task", "question-answering"], "no weights for `qa_outputs.bias`"),
        ({}, ["--input", "input_id=int64[b, n]"], "did you mean `input_ids`?"),
        ({"architectures": None}, [], "pass --task"),
        ({"model_type": "berd"}, [], "has no architecture `berd`"),
        ({"model_type": None}, [], "no `model_type`"),
        ({"hidden_size": 64}, [], "transformers cannot load it"),
        ({"quantization_config": {"quant_method": "gptq"}}, [], "are gptq, and none is"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(changes, options, said, saved, run, tmp_path):
    source = edited(saved("bert", "fill-mask")[1], tmp_path / "source", **changes)
    result = run("convert", source, tmp_path / "m.onnx", *options)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_an_architecture_that_does_not_trace_is_named(tmp_path):
    model = tiny_model("bert", "fill-mask")
    model.cls.register_forward_hook(lambda _, __, x: x if x.sum() > 0 else -x)
    with pytest.raises(dltypes.ConversionError, match="cannot trace BertForMaskedLM"):
        dltypes.convert_model(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_encoder_decoder_needs_a_folder(saved, run, tmp_path):
    result = run("convert", saved("bart", "text2text-generation")[1], tmp_path / "bart.onnx")
    assert result.exit_code == 2
    assert f"{tmp_path / 'bart'} --to onnx" in result.stderr


def test_a_repository_s_own_code_runs_only_with_trust(saved, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForMaskedLM": "own.OwnForMaskedLM"}
    model, plain = saved("bert", "fill-mask")
    changes = {"model_type": "own", "architectures": ["OwnForMaskedLM"], "auto_map": classes}
    source, witness = edited(plain, tmp_path / "source", **changes), tmp_path / "ran"
    (source / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    refused = run("convert", source, path := tmp_path / "m.onnx")
    assert (refused.exit_code, "--trust" in refused.stderr, witness.exists()) == (2, True, False)
    assert run("convert", source, path, "--trust").exit_code == 0
    with torch.no_grad():
        expected = model(**tensors(BATCH)).logits
    np.testing.assert_allclose(Graph(path)(BATCH)["logits"], expected, atol=1e-4)


def test_a_folder_gets_the_tokenizer_and_loses_nothing_of_its_owner_s(saved, run, tmp_path):
    source, out = edited(saved("bert", "fill-mask")[1], tmp_path / "source"), tmp_path / "out"
    (source / "vocab.txt").write_text("new")
    (source / "secrets.json").write_text("{}")
    out.mkdir()
    (out / "1_run").mkdir()
    for name in ("encoder_model.onnx", "tokenizer.json", "vocab_notes.txt", "1_run/config.json"):
        (out / name).write_text("old")
    command = "convert", source, out, "--to", "onnx", "--task", "feature-extraction"
    assert "already exists" in run(*command).stderr
    assert "also the source" in run("convert", source, source, "--to", "onnx", "--force").stderr
    assert run(*command, "--force").exit_code == 0
    names = {file.name for file in out.iterdir()}
    assert names == {"model.onnx", "config.json", "vocab.txt", "vocab_notes.txt", "1_run"}
    assert (out / "1_run" / "config.json").read_text() == "old"
    # This checkpoint has no pooler, whose output would be random.
    assert Graph(out / "model.onnx").outputs == ["last_hidden_state"]


def test_a_folder_is_a_checkpoint_where_weights_are_asked_for(saved, run, tmp_path):
    _, source = saved("bert", "fill-mask")
    assert run("convert", source, path := tmp_path / "w.npz").exit_code == 0
    assert "bert.embeddings.word_embeddings.weight" in np.load(path)


def test_a_sentence_transformer_gives_that_library_s_embeddings(saved, tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    source = edited(saved("bert", "feature-extraction")[1], tmp_path / "bert")
    transformers.BertTokenizer(vocab={"[UNK]": 0, "[PAD]": 1}).save_pretrained(source)
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES)
    dense = modules.Dense(32 * len(pooling.POOLING_MODES), 8)
    parts = [modules.Transformer(str(source)), pooling, dense, modules.Normalize()]
    (model := SentenceTransformer(modules=parts, truncate_dim=6).eval()).save(
        str(folder := tmp_path / "saved")
    )
    with torch.no_grad():
        expected = model(tensors(BATCH))["sentence_embedding"][:, :6]
    for name, each in (("saved.onnx", folder), ("live.onnx", model)):
        dltypes.convert_model(each, tmp_path / name)
        outputs = Graph(tmp_path / name)(BATCH)
        assert [*outputs] == ["last_hidden_state", "sentence_embedding"]
        np.testing.assert_allclose(outputs["sentence_embedding"], expected, atol=1e-5)


def test_a_picture_has_its_processor_s_size_where_it_cannot_vary(saved, tmp_path):
    source = edited(saved("swin", "image-classification")[1], tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 96}}')
    result = dltypes.convert_model(source, tmp_path / "m.onnx")
    assert str(result.signature.inputs["pixel_values"]) == "float32[batch, 3, 64, 96]"
    assert [finding.code for finding in result.report.findings] == ["fixed-size"]


def test_a_config_with_a_mark_a_stranger_s_kernel_and_too_few_layers(saved, tmp_path):
    keys = "attn_implementation", "_attn_implementation", "_attn_implementation_internal"
    changes = dict.fromkeys(keys, "stranger/kernel") | {"num_hidden_layers": 1}
    source = edited(saved("bert", "fill-mask", num_hidden_layers=2)[1], tmp_path / "s", **changes)
    config = source / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    report = dltypes.convert_model(source, to="onnx").report
    assert [finding.code for finding in report.findings] == ["unused-weights", "lost-limit"]


def test_hidden_states_and_the_data_s_own_inputs_leave_a_live_model_as_it_was():
    model = tiny_model("bert", "fill-mask")
    data = {"input_ids": BATCH["input_ids"], "position_ids": np.tile(np.arange(5), (3, 1))}
    options = {"to": "onnx", "data": data | {"labels": BATCH["input_ids"]}}
    result = dltypes.convert_model(model, **options, kwargs={"output_hidden_states": True})
    assert [*result.signature.inputs] == [*data]
    assert [*result.signature.outputs] == ["logits", "hidden_states.0", "hidden_states.1"]
    assert not any(part._forward_hooks for part in model.modules())
    with pytest.raises(dltypes.DLTypesError, match="did you mean `output_hidden_states`"):
        dltypes.convert_model(model, **options, kwargs={"output_hiden_states": True})
