"""GGUF files, against gguf-py."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

import dltypes
from dltypes.casting import streaming
from dltypes.formats.gguf import BLOCK_TYPES
from dltypes.system import packages

DECODED = [Type(code) for code in BLOCK_TYPES if Type(code) in gguf.quants._type_traits]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_blocks(kind, rows=5, count=3):
    """Any bits, of those whose values are of an ordinary size."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (60 * rows * count, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.quants.dequantize(blocks, kind)).max(1)
    return blocks[(peaks < 1e4) & (peaks > 1e-3)][: rows * count].reshape(rows, -1)


def written(tensors, name="m.gguf", **options):
    writer = gguf.GGUFWriter(name, "llama", **options)
    writer.add_token_list(["a", "bc", ""])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_block_count(2)
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(name)


def test_the_block_types_have_gguf_s_sizes():
    for code, kind in BLOCK_TYPES.items():
        assert (kind.name, kind.elements, kind.nbytes) == (
            Type(code).name,
            *gguf.GGML_QUANT_SIZES[code],
        )
    assert len(DECODED) == len(gguf.quants._type_traits) - 1  # BF16 is plain.


@pytest.mark.parametrize("kind", DECODED, ids=lambda kind: kind.name)
def test_a_type_has_gguf_s_values(kind, run, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_ELEMENTS", 1024)
    blocks, norm = random_blocks(kind), np.arange(4, dtype="f2")
    expected = gguf.quants.dequantize(blocks, kind)
    path = written({"w": (blocks, kind), "norm": (norm, None)})
    result = run("convert", path, "a.safetensors", "--dtype", "float32")
    assert "`tokenizer.ggml.tokens`" in result.stdout
    np.testing.assert_equal(load_file("a.safetensors"), {"w": expected, "norm": norm.astype("f4")})
    assert run("convert", path, "b.safetensors", "--dtype", "bfloat16").exit_code == 0
    is_tie = expected.view("u4") & 0xFFFF == 0x8000
    narrow = load_file("b.safetensors")["w"]
    assert (narrow == expected.astype(ml_dtypes.bfloat16))[~is_tie].all()
    spec = dltypes.signature(path).parameters["w"]
    assert (spec.sizes, spec.scheme.name, spec.scheme.nbytes) == (
        expected.shape,
        kind.name,
        blocks.size,
    )
    assert dltypes.check(path).findings == ()


def test_a_split_model_is_read_whole(run):
    tensors = {name: (random_blocks(Type.Q8_0), Type.Q8_0) for name in "abc"}
    written(tensors, split_max_tensors=2)
    assert list(dltypes.signature("m-00001-of-00002.gguf").parameters) == list("abc")
    Path("m-00001-of-00002.gguf").rename("alone.gguf")
    assert "one part of a split model" in run("inspect", "alone.gguf").stderr
    assert "which is missing" in run("inspect", "m-00002-of-00002.gguf").stderr


@pytest.mark.parametrize("value", [np.nan, 0])
def test_a_damaged_scale_is_found_and_a_block_of_zeros_is_not(value):
    weights = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    weights[1] = 0
    blocks = gguf.quants.quantize(weights, Type.Q4_0)
    assert dltypes.check(written({"w": (blocks, Type.Q4_0)})).findings == ()
    blocks[2, :2] = np.array([value], "f2").view("u1")
    assert [f.code for f in dltypes.check(written({"w": (blocks, Type.Q4_0)})).findings] == [
        "bad-scale"
    ]


def test_its_blocks_are_never_written_as_they_are(run, monkeypatch):
    path = written({"w": (random_blocks(Type.IQ2_XS), Type.IQ2_XS)})
    assert "pass --dtype" in run("convert", path, "a.safetensors").stderr
    monkeypatch.setattr(packages, "is_installed", lambda module: module != "gguf")
    assert "pip install gguf" in run("convert", path, "a.safetensors", "--dtype", "f16").stderr
    assert not Path("a.safetensors").exists()


def test_a_cut_or_damaged_file_is_refused_or_read_and_never_crashes(run, sample_size):
    path, random = written({"w": (random_blocks(Type.Q4_K), Type.Q4_K)}), np.random.default_rng(0)
    whole = path.read_bytes()
    for end in (*range(0, 260, 3), len(whole) - 32):
        path.write_bytes(whole[:end])
        with pytest.raises(dltypes.DLTypesError):
            dltypes.signature(path)
    for _ in range(sample_size(150, 5000)):
        data = bytearray(whole)
        data[random.integers(260)] = random.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        result = run("convert", path, "a.safetensors", "--dtype", "float32", "--force")
        assert result.exception is None or isinstance(result.exception, SystemExit)
