"""What a checkpoint keeps: its nesting, its other values, and the values of its tensors."""

import json
import shlex
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dltypes.casting.streaming import PIECE_ELEMENTS

F8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
    if isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def training_checkpoint(dtype):
    torch.manual_seed(0)
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 4)).exp().sum().backward()
    optimizer.step()
    for state in optimizer.state.values():
        state["step"] += 1000  # bfloat16 has no 1001.
        state |= {name: state[name].to(dtype) for name in ("exp_avg", "exp_avg_sq")}
    return {
        "state_dict": model.to(dtype).state_dict(),
        "optimizer": optimizer.state_dict(),
        "ema": [(torch.nn.Parameter(torch.randn(2).to(dtype)), 0.999), None],
        "epoch": 2**70,
        7: {"name": "run", "milestones": Counter([3]), "tags": {"a"}, "raw": b"\0", "none": {}},
        "types": [torch.float16, torch.Size([2]), torch.device("cpu")],
    }


def test_a_torch_file_keeps_its_nesting_and_other_values(run, validate):
    torch.save(training_checkpoint(torch.float32), "a.pt")
    result = run("convert", "a.pt", "b.pt", "--dtype", "bfloat16", "--format", "json")
    report = validate("report", json.loads(result.stdout))
    assert_same(torch.load("b.pt"), training_checkpoint(torch.bfloat16))
    assert report["findings"] == []
    assert report["weights"]["subtrees"] == ["state_dict", "optimizer", "ema"]


@pytest.mark.parametrize("tree", [torch.ones(2), [torch.ones(2), 3], {"epoch": 3}])
def test_so_does_one_that_is_no_state_dict(tree, run):
    torch.save(tree, "a.pt")
    assert run("convert", "a.pt", "b.pt").exit_code == 0
    assert_same(torch.load("b.pt"), tree)


def test_the_summary_points_to_the_key_that_gives_a_state_dict(run):
    wrapper = torch.nn.ModuleDict({"net": net(), "net2": net()})
    torch.save({"state_dict": wrapper.state_dict(), "epoch": 3}, "a.pt")
    assert "--key state_dict takes one subtree" in run("convert", "a.pt", "all.safetensors").stdout
    for key, module in (("state_dict", wrapper), ("state_dict.net", wrapper.net)):
        result = run("convert", "a.pt", "b.pt", "--key", key, "--force")
        assert result.stdout.count("\n") == 1
        assert_same(torch.load("b.pt"), module.state_dict())
        run("convert", "all.safetensors", "b.safetensors", "--key", key, "--force")
        torch.testing.assert_close(load_file("b.safetensors"), dict(module.state_dict()))


def test_a_subtree_gets_the_tensor_that_it_shares_with_another(run):
    save_file({"a.w": torch.ones(2)}, "a.safetensors", {"b.w": "a.w", "b.v": "a.w"})
    run("convert", "a.safetensors", "b.pt", "--key", "b")
    state = torch.load("b.pt")
    torch.testing.assert_close(state, {"w": torch.ones(2), "v": torch.ones(2)})
    assert state["w"].data_ptr() == state["v"].data_ptr()


@pytest.mark.parametrize("source", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize(
    ("key", "cause"),
    [("modle", "did you mean `model`"), ("epoch", "it has `model`"), ("model.w", "one tensor")],
)
def test_a_key_that_names_no_subtree_is_refused(source, key, cause, run):
    torch.save({"model": {"w": torch.ones(1)}, "epoch": 3}, "a.pt")
    save_file({"model.w": torch.ones(1)}, "a.safetensors")
    result = run("convert", source, "b.pt", "--key", key)
    assert (result.exit_code, cause in result.stderr, Path("b.pt").exists()) == (2, True, False)


def test_an_npz_keeps_its_text(run):
    np.savez("a.npz", w=np.ones(2), labels=["cat", "dog"])
    assert "not-carried" not in run("convert", "a.npz", "b.npz", "--dtype", "float16").stdout
    with np.load("b.npz") as result:
        assert (result["labels"].tolist(), result["w"].dtype) == (["cat", "dog"], np.float16)
    assert "left out: `labels`" in run("convert", "a.npz", "b.safetensors").stdout


def test_shards_in_torchs_format_are_read_by_their_index_or_folder(run):
    state, index = net().state_dict(), Path("in/pytorch_model.bin.index.json")
    index.parent.mkdir()
    shard_of = {name: f"pytorch_model-0000{int(name[0]) + 1}-of-00002.bin" for name in state}
    for file in set(shard_of.values()):
        torch.save({k: v for k, v in state.items() if shard_of[k] == file}, index.with_name(file))
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert run("convert", index, "one.pt").exit_code == run("convert", "in", "out/").exit_code == 0
    assert_same(torch.load("one.pt"), OrderedDict(state))
    second = {name: tensor for name, tensor in state.items() if name[0] == "1"}
    torch.testing.assert_close(load_file("out/model-00002-of-00002.safetensors"), second)
    assert "torch.save pickle" in run("inspect", index).stderr
    index.with_name(shard_of["1.bias"]).unlink()
    assert "00002.bin, which is missing" in run("convert", index, "two.pt").stderr


def test_float4_goes_to_torch_in_pairs_and_back(run):
    codes = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    save_file({"w": codes.view(torch.float4_e2m1fn_x2)}, "a.safetensors")
    run("convert", "a.safetensors", "b.pt")
    run("convert", "b.pt", "c.safetensors")
    for weight in (torch.load("b.pt")["w"], load_file("c.safetensors")["w"]):
        assert weight.dtype == torch.float4_e2m1fn_x2
        assert weight.view(torch.uint8).tolist() == codes.tolist()


def tensors(text):
    """`name:dtype` is a matrix, and a name alone a float32 vector."""
    dtypes = {"f8": F8, "i8": torch.int8, "u8": torch.uint8, "i32": torch.int32}
    dtypes |= {"i64": torch.int64, "f32": torch.float32, "bf16": torch.bfloat16}
    return {
        name: (torch.rand(2, 2) + 1).to(dtypes[dtype]) if dtype else torch.rand(2) + 1
        for name, _, dtype in (word.partition(":") for word in text.split())
    }


QUANTIZED = {
    "block fp8": "l.0.weight:f8 l.0.weight_scale_inv l.0.activation_scale",
    "deepseek's own": "l.weight:f8 l.scale",
    "int8": "l.weight:i8 l.weight_scale",
    "packed": "l.weight_packed:i32 l.weight_scale l.weight_zero_point:i32 l.weight_shape:i64",
    "nvfp4": "l.weight_packed:u8 l.weight_scale:f8 l.weight_global_scale l.input_global_scale",
    "modelopt": "l.weight:u8 l.weight_scale:f8 l.weight_scale_2 l.input_scale l.k_scale",
    "mxfp8": "l.weight:f8 l.weight_scale:u8",
    "experts": "e.gate_up_proj:f8 e.gate_up_proj_scale_inv",
    "gptq and awq": "l.qweight:i32 l.qzeros:i32 l.scales l.g_idx:i32",
    "nf4": "l.weight:u8 l.weight.absmax l.weight.quant_map l.weight.nested_absmax",
    "nf4 stored as floats": "l.weight:bf16 l.weight.absmax l.weight.quant_map",
    "llm.int8": "l.weight:i8 l.SCB",
    "mlx": "l.weight:i32 l.scales l.biases",
    "comfyui with no marker": "l.weight:f8 l.scale_weight l.scale_input",
    "quanto": "l.weight._data:i8 l.weight._scale l.weight._shift",
    "hqq": "l.W_q:u8 l.scale l.zero",
    "keras": "dense/kernel:i8 dense/kernel_scale",
    "two trees": "weights.fc:i8 scales.fc",
}


@pytest.mark.parametrize("text", QUANTIZED.values(), ids=QUANTIZED)
def test_a_weight_is_not_cast_apart_from_its_scales_and_the_fix_works(text, run):
    layer, rest = tensors(text), tensors("norm.weight l.bias")
    save_file(layer | rest, "a.safetensors")
    command = "convert", "a.safetensors", "b.safetensors", "--dtype", "float16"
    result = run(*command)
    assert (result.exit_code, Path("b.safetensors").exists()) == (1, False)
    assert "error[quantized-weight]" in result.stdout
    fix = shlex.split(result.stdout.partition("only the rest with")[2].splitlines()[0])
    assert run(*command, *fix).exit_code == 0
    expected = layer | {name: tensor.half() for name, tensor in rest.items()}
    torch.testing.assert_close(load_file("b.safetensors"), expected, atol=0, rtol=0)
    assert run("convert", "a.safetensors", "b.pt").exit_code == 0


@pytest.mark.parametrize("source", ["index", "weight", "scale", "weight with no index"])
def test_nor_where_the_scales_are_in_another_shard(source, run):
    files = {"weight": "m-00001-of-00002.safetensors", "scale": "m-00002-of-00002.safetensors"}
    save_file(tensors("l.weight:f8"), files["weight"])
    save_file(tensors("l.weight_scale_inv"), files["scale"])
    if "no index" not in source:
        shard_of = {"l.weight": files["weight"], "l.weight_scale_inv": files["scale"]}
        Path("m.index.json").write_text(json.dumps({"weight_map": shard_of}))
    result = run("convert", files.get(source.split()[0], "m.index.json"), "b.pt", "--dtype", "bf16")
    assert (result.exit_code, "error[quantized-weight]" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    "text",
    [
        "LayerNorm_0/scale LayerNorm_0/bias Dense_0/kernel:f32",
        "logit_scale text_projection:f8 positional_embedding:f8 token_embedding.weight:f8",
        "attn.logit_scale attn.relative_position_index:i32 attn.bias:u8 attn.q_scale",
        "block.layer_scale block.weight:f32 block.scale",
        "l.weight:f8 l.scale:f8 norm.scale:f8",
        "l.weight_loc:f32 l.weight_scale:f32",
        "fc.weight:i8 norm.scale",
    ],
)
def test_an_ordinary_parameter_called_scale_is_cast(text, run):
    save_file(state := tensors(text), "a.safetensors")
    assert run("convert", "a.safetensors", "b.safetensors", "--dtype", "float16").exit_code == 0
    expected = {k: v.half() if v.is_floating_point() else v for k, v in state.items()}
    torch.testing.assert_close(load_file("b.safetensors"), expected, atol=0, rtol=0)


def test_quantized_weights_that_a_cast_does_not_touch_pass_only_by_request(run):
    save_file(tensors("e.down_proj_blocks:u8 e.down_proj_scales:u8 norm"), "a.safetensors")
    command = "convert", "a.safetensors", "b.safetensors", "--dtype", "float16"
    assert "error[quantized-weight]" in run(*command).stdout
    result = run(*command, "--keep", "*_scales")
    assert "e.down_proj_blocks  uint8  it is quantized" in result.stdout


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_a_tensor_that_a_cast_would_mostly_destroy_keeps_its_dtype(suffix, run, validate):
    fragile = {
        "eps": torch.tensor(1e-6),
        "variance": torch.cat([torch.ones(PIECE_ELEMENTS), torch.full([PIECE_ELEMENTS + 1], 1e-5)]),
        "coarse": torch.full([4], 1.4e-3),
    }
    sound = {
        "weight": torch.randn(64, 64) * 0.02,
        "zeros": torch.zeros(4),
        "pruned": torch.tensor([0, 0, 0, 0, 1e-9, 1, 2]),
    }
    save_file(fragile | sound, "a.safetensors")
    command = "convert", "a.safetensors", f"b{suffix}", "--dtype", "float8_e4m3fn", "--force"
    load = load_file if suffix == ".safetensors" else torch.load
    summary = validate("report", json.loads(run(*command, "--format", "json").stdout))["weights"]
    expected = fragile | {name: tensor.to(F8) for name, tensor in sound.items()}
    torch.testing.assert_close(load(f"b{suffix}"), expected, atol=0, rtol=0)
    assert {each["name"] for each in summary["kept"]} == fragile.keys()
    assert {each["name"] for each in summary["cast"]} == sound.keys()
    assert "would turn 1 of its 1 values into 0" in run(*command, "--casting", "saturate").stdout
    run(*command, "--casting", "native")
    assert load(f"b{suffix}")["eps"].dtype == F8
