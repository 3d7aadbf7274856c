"""Quantized checkpoints are shown, checked and decoded as their own libraries read them."""

import json
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dltypes
from dltypes.casting import streaming
from tests.casting.quantized import F8, LAYERS, block_fp8, gptq, in_words, quantized_as
from tests.support.releases import since

SOURCE = Path("in")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def decoded(run):
    def convert(source=SOURCE, dtype="float32", *options):
        result = run("convert", source, "out.safetensors", "--dtype", dtype, "--force", *options)
        assert result.exit_code == 0, result.output
        return load_file("out.safetensors")

    return convert


@pytest.fixture
def refused(run):
    def convert(source=SOURCE):
        result = run("convert", source, "out.safetensors", "--dtype", "bfloat16")
        assert (result.exit_code, Path("out.safetensors").exists()) == (1, False), result.output
        return result.stdout

    return convert


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_stride=False)


NEEDS = {
    f"compressed-tensors {kind}": since("compressed_tensors", "0.21", feature)
    for kind, feature in (("mxfp4", "decompressing MXFP4"), ("fp8 block", "partial blocks"))
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=NEEDS.get(n, ())) for n in LAYERS])
def test_a_layer_has_its_library_s_values(name, decoded, monkeypatch, validate):
    layer = LAYERS[name]()
    layer.save(SOURCE)
    for elements in (streaming.PIECE_ELEMENTS, 500):
        monkeypatch.setattr(streaming, "PIECE_ELEMENTS", elements)
        assert_equal(decoded(), {layer.name: layer.weight, "l.bias": torch.ones(3)})
    # torch rounds twice here, which changes only a value that float32 has made a tie.
    is_tie = layer.weight.view(torch.int32) & 0xFFFF == 0x8000
    assert_equal(decoded(SOURCE, "bfloat16")[layer.name][~is_tie], layer.weight.bfloat16()[~is_tie])
    assert not safe_open("out.safetensors", "pt").metadata()
    signature = dltypes.signature(SOURCE / "model.safetensors")
    assert signature.parameters[layer.name].sizes == layer.weight.shape
    document = validate("signature", signature.to_dict())["parameters"]
    assert document["bytes"] == 12 + sum(x.nbytes for x in layer.tensors.values())
    assert dltypes.check(SOURCE).findings == ()


def in_padded_words(bits, columns):
    """A layer as compressed-tensors 0.15 writes it."""
    layer, lanes = LAYERS[f"compressed-tensors int{bits} group"](), 32 // bits
    codes, zeros = torch.randint(2**bits, (44, columns)), torch.randint(2**bits, (44, 5))
    zeros = zeros[:, : -(-columns // 32)]
    scales = layer.tensors["l.weight_scale"][:, : zeros.shape[1]]

    def packed(x):
        return torch.cat([in_words(run, bits) for run in x.split(lanes, 1)], 1)

    tensors = {
        "l.weight_packed": packed(codes),
        "l.weight_zero_point": packed(zeros.T).T,
        "l.weight_scale": scales,
        "l.weight_shape": torch.tensor(codes.shape),
    }
    group = torch.arange(columns) // 32
    return layer._replace(tensors=tensors, weight=(codes - zeros[:, group]) * scales[:, group])


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_the_padded_words_of_an_older_compressed_tensors_are_read(bits, decoded, monkeypatch):
    layer = in_padded_words(bits, 160)
    monkeypatch.setattr(streaming, "PIECE_ELEMENTS", 500)
    assert_equal(decoded(layer.save(SOURCE))["l.weight"], layer.weight)


def test_rows_that_may_be_packed_in_either_way_are_refused(refused):
    in_padded_words(3, 30).save(SOURCE)
    assert "pack in two ways" in refused()


@pytest.mark.parametrize("shape", [(4, 4), (128, 128)], ids=["computed", "by table"])
def test_a_value_is_rounded_once(shape, decoded):
    """Just above a tie of bfloat16, by less than float32 resolves."""
    ties = [1 + Fraction(odd, 256) for odd in range(1, 256, 4)]
    scale, code, tie = next(
        (scale, code, tie)
        for tie in ties
        for code in (1.125, 1.375, 1.625, 1.875)
        for scale in [torch.tensor(float(tie) / code)]
        if 0 < Fraction(scale.item()) * Fraction(code) - tie < 2**-24
    )
    assert (scale * code).bfloat16().item() == tie - 2**-8
    save_file({"weight": torch.full(shape, code).to(F8), "weight_scale": scale}, "a.safetensors")
    assert decoded("a.safetensors", "bfloat16")["weight"].unique().item() == tie + 2**-8


def test_inspect_shows_the_scheme_and_its_bits(run):
    LAYERS["modelopt nvfp4"]().save(SOURCE)
    shown = run("inspect", SOURCE).stdout
    assert "float4_e2m1fn[20, 48], nvfp4" in shown and "weight_scale" not in shown
    assert "float8_e4m3fn scales for blocks of 1 x 16, a global scale" in shown
    assert f"{4.5 + 32 / 960:.2f} bits" in shown


def test_a_contract_may_list_the_weights_or_the_tensors_that_store_them(run, write):
    layer = gptq(4, "gptq", 64)
    save_file({name: x.contiguous() for name, x in layer.tensors.items()}, "raw.safetensors")
    layer.save(SOURCE)
    for model in ("raw.safetensors", SOURCE):
        contract = write("contract.toml", run("inspect", model, "--contract").stdout)
        assert dltypes.check(SOURCE, against=contract).findings == ()
    stored = write("old.json", run("inspect", SOURCE, "--format", "json").stdout)
    assert dltypes.check(SOURCE, against=stored).findings == ()
    gptq(4, "gptq", -1).save(SOURCE)
    assert [f.code for f in dltypes.check(SOURCE, against=stored).errors] == [
        "quantization-mismatch"
    ]


SCALES = {
    "block fp8 float32": "l.weight_scale_inv",
    "compressed-tensors int4 group": "l.weight_scale",
    "compressed-tensors nvfp4": "l.weight_global_scale",
    "awq": "l.scales",
    "gptq 4 gptq 64": "l.scales",
    "bitsandbytes nf4 False uint8": "l.weight.absmax",
    "mlx affine 4 32": "l.scales",
    "comfyui float8_e4m3fn": "l.weight_scale",
}


def with_first(scales, value):
    changed = scales.clone()
    changed.view(-1)[0] = value
    return changed


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (None, "missing-scale"),
        (lambda x: torch.cat([x.reshape(-1), x.reshape(-1)[:1]]), "bad-scale"),
        (lambda x: with_first(x, torch.nan), "bad-scale"),
        (lambda x: with_first(x, 0), "bad-scale"),
    ],
    ids=["missing", "misshapen", "NaN", "zero"],
)
def test_a_damaged_scale_is_found_and_refused(name, damage, code, refused):
    layer = LAYERS[name]()
    scales = layer.tensors.pop(SCALES[name])
    layer.save(SOURCE, layer.tensors | ({SCALES[name]: damage(scales)} if damage else {}))
    assert [(f.code, f.where) for f in dltypes.check(SOURCE).findings] == [(code, "l.weight")]
    assert f"error[{code}]" in refused()


def test_a_block_of_zeros_may_have_a_scale_of_zero():
    layer = block_fp8("float32")
    layer.tensors["l.weight"].view(torch.uint8)[:128, :128] = 0
    layer.tensors["l.weight_scale_inv"][0, 0] = 0
    assert dltypes.check(layer.save(SOURCE)).findings == ()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("block fp8 float32", {"weight_block_size": [64, 64]}),
        ("awq", {"group_size": 128}),
        ("gptq 4 gptq 64", {"bits": 8}),
        ("gptq 4 gptq 64", {"quant_method": "awq"}),
        ("bitsandbytes nf4 False uint8", {"bnb_4bit_quant_type": "fp4"}),
    ],
)
def test_a_config_that_disagrees_with_its_tensors_is_found(name, change, refused):
    layer = LAYERS[name]()
    layer.config["quantization_config"] |= change
    (error,) = dltypes.check(layer.save(SOURCE)).findings
    assert error.code in ("bad-scale", "scheme-mismatch") and error.code in refused()


def test_a_stale_config_is_found_but_says_nothing_of_another_file():
    awq = LAYERS["awq"]()
    awq.save(SOURCE, {"l.weight": awq.weight})
    assert [f.code for f in dltypes.check(SOURCE).findings] == ["scheme-mismatch"]
    other = (SOURCE / "model.safetensors").rename(SOURCE / "adapter_model.safetensors")
    assert dltypes.check(other).findings == ()


@pytest.mark.parametrize("name", ["block fp8 float32", "modelopt nvfp4", "awq", "mlx affine 4 32"])
def test_names_alone_are_not_trusted(name, refused):
    LAYERS[name]()._replace(config=None).save(SOURCE)
    assert "no config.json beside it" in refused()
    assert dltypes.check(SOURCE).models[0].verdict == "unchecked"


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "hqq"},
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "checkpoint_format": "marlin"},
        {"quant_method": "compressed-tensors", "config_groups": [1]},
        {"quant_method": "fp8", "weight_block_size": "large"},
    ],
)
def test_an_unknown_scheme_is_never_cast_as_if_it_were_plain(settings, refused):
    awq = LAYERS["awq"]()._replace(config=quantized_as(**settings))
    awq.save(SOURCE, {"l.trellis": torch.ones(4, 4, dtype=torch.int16), "l.suh": torch.ones(4)})
    assert "dltypes does not know" in refused()


def test_gptq_s_ambiguous_zero_point_is_reported(run):
    layer = gptq(4, "gptq", 64, least_zero=0)
    result = run("convert", layer.save(SOURCE), "out.safetensors", "--dtype", "float32")
    assert "warning[ambiguous-zero-point]" in result.stdout
    assert_equal(load_file("out.safetensors")["l.weight"], layer.weight)


def test_an_overflow_is_refused_at_its_place(run):
    layer = block_fp8("float32")
    layer.tensors["l.weight_scale_inv"][1, 2] = 1e38
    for dtype in ("float16", "bfloat16", "float32"):
        result = run("convert", layer.save(SOURCE), "out.safetensors", "--dtype", dtype)
        assert "error[overflow]" in result.stdout and "at [128, 25" in result.stdout


def test_a_scale_may_lie_in_another_shard(decoded, refused):
    layer = block_fp8("float32")
    (layer.save(SOURCE) / "model.safetensors").unlink()
    shard_of = {
        name: f"model-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in layer.tensors
    }
    first, second = (SOURCE / name for name in sorted(set(shard_of.values())))
    for file in (first, second):
        save_file({n: x for n, x in layer.tensors.items() if shard_of[n] == file.name}, file)
    (SOURCE / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    for source in (SOURCE, first):
        assert_equal(decoded(source), {"l.weight": layer.weight})
    assert decoded(second) == {}
    for file in (second, Path("out.safetensors")):
        file.unlink()
    assert "shards are missing" in refused(first)


def test_a_subtree_and_a_torch_file_are_decoded_and_kept_weights_stay_whole(decoded):
    layer = LAYERS["mlx affine 8 32"]()
    assert_equal(decoded(layer.save(SOURCE), "float32", "--key", "l")["weight"], layer.weight)
    kept = decoded(SOURCE, "bfloat16", "--keep", "l.weight")
    assert (kept["l.scales"].dtype, kept["l.bias"].dtype) == (torch.float16, torch.bfloat16)
    layer = gptq(4, "gptq", 64)
    torch.save(layer.tensors, layer.save(SOURCE) / "pytorch_model.bin")
    assert_equal(decoded(SOURCE / "pytorch_model.bin"), {"l.weight": layer.weight})


def test_fp8_lists_the_float8_dtypes(run):
    hint = run("convert", LAYERS["awq"]().save(SOURCE), "o.safetensors", "--dtype", "fp8").stderr
    assert "float8_e4m3fn" in hint and "float8_e5m2" in hint and "float128" not in hint
