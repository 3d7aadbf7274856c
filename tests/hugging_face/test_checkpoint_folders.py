"""A model's folder converts to one that `from_pretrained` loads, and a quantized one to ONNX."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import dltypes
from tests.support.generation import Graph, greedy

IDS = torch.tensor([[9, 31, 77, 14]])


@pytest.fixture(scope="module")
def fp8(saved, tmp_path_factory):
    """A folder in block FP8 whose scales have a shard of their own, and the model that it is."""
    _, plain = saved("llama", "text-generation")
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("fp8") / "model")
    weights, scales = load_file(folder / "model.safetensors"), {}
    model = AutoModelForCausalLM.from_pretrained(plain)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        scale = (
            (torch.rand(-(-rows // 24), -(-columns // 24)) + 1) * weights[name].abs().max() / 448
        )
        spread = torch.kron(scale, torch.ones(24, 24))[:rows, :columns]
        weights[name], scales[f"{name}_scale_inv"] = (
            (weights[name] / spread).to(torch.float8_e4m3fn),
            scale,
        )
        model.get_parameter(name).data = weights[name].float() * spread
    (folder / "model.safetensors").unlink()
    shard_of = {}
    for number, tensors in enumerate((weights, scales), 1):
        save_file(tensors, folder / (file := f"model-0000{number}-of-00002.safetensors"))
        shard_of |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [24, 24]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    return model, folder


@pytest.mark.parametrize("name", ["out", "out/"])
def test_a_quantized_folder_becomes_a_plain_one(name, fp8, run, tmp_path):
    model, folder = fp8
    assert run("convert", folder, f"{tmp_path}/{name}", "--dtype", "bfloat16").exit_code == 0
    loaded, about = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert (loaded.dtype, any(about.values())) == (torch.bfloat16, False)
    torch.testing.assert_close(
        loaded.state_dict(), {k: v.bfloat16() for k, v in model.state_dict().items()}
    )
    assert "quantization" not in (tmp_path / "out" / "config.json").read_text()
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_a_copy_keeps_its_config_and_a_mixed_one_is_refused(fp8, run, tmp_path):
    _, folder = fp8
    assert run("convert", folder, tmp_path / "copy").exit_code == 0
    assert (tmp_path / "copy" / "config.json").read_bytes() == (folder / "config.json").read_bytes()
    result = run("convert", folder, tmp_path / "mixed", "--dtype", "bf16", "--keep", "*q_proj*")
    assert "no config describes" in result.stderr and not (tmp_path / "mixed").exists()


def test_only_force_replaces_a_model_and_other_files_stay(fp8, saved, run, tmp_path):
    plain, out = saved("llama", "text-generation")[1], tmp_path / "out"
    out.mkdir()
    (out / "notes.pdf").write_text("mine")
    assert run("convert", fp8[1], out, "--dtype", "float16").exit_code == 0
    assert "already exists" in run("convert", plain, out).stderr
    assert run("convert", plain, out, "--force").exit_code == 0
    assert {file.name for file in out.iterdir()} == {
        "notes.pdf",
        *(f.name for f in plain.iterdir()),
    }
    assert "also the source" in run("convert", out, out, "--force").stderr


def test_a_link_out_of_the_folder_is_not_copied(saved, run, tmp_path):
    source = shutil.copytree(saved("llama", "text-generation")[1], tmp_path / "source")
    (tmp_path / "secret").write_text("secret")
    (source / "vocab.txt").symlink_to(tmp_path / "secret")
    assert "outside its folder" in run("convert", source, tmp_path / "out").stderr
    assert not (tmp_path / "out").exists()


def test_a_quantized_folder_converts_to_onnx(fp8, tmp_path):
    model, folder = fp8
    made = dltypes.convert_model(folder, tmp_path / "out", to="onnx")
    assert "dequantized" in [finding.code for finding in made.report.findings]
    assert "quantization" not in (tmp_path / "out" / "config.json").read_text()
    _, logits = greedy(Graph(tmp_path / "out" / "model.onnx"), IDS.numpy(), 1)
    np.testing.assert_allclose(logits[0], model(IDS).logits[:, -1].detach(), atol=1e-4)
