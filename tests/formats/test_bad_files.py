import itertools
import json
import os
import pickle
import random
import re
import tomllib
import zipfile

import onnx
import pytest
from onnx import helper

from dltypes import DLTypesError, signature
from scripts.fuzz.uses import timed
from tests.support import graphs
from tests.support.models import WRITERS

FILE_FORMATS = [kind for kind in WRITERS if kind != "savedmodel"]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90\n"


def main_file(path):
    return path / "saved_model.pb" if path.is_dir() else path


def assert_one_error(result, path, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("error:") == 1
    assert path.name in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS, "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"404: Not Found", "text file"),
    ],
)
def test_what_stands_in_for_a_model_is_named(kind, content, cause, files, write, run):
    path = write(main_file(files(kind)).name, content)
    assert_one_error(run("inspect", path), path, cause)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_anywhere_is_refused(kind, files, write, sample_size):
    original = main_file(files(kind))
    data = original.read_bytes()
    # Flatbuffers end in padding, and a cut that takes only that loses nothing.
    needed = len(data.rstrip(b"\0")) if kind in ("jax", "tflite") else len(data)
    ends = random.Random(0).sample(range(1, needed), min(needed - 1, sample_size(150, 3000)))
    for end in {*ends, *range(max(3, needed - 40), needed)} - {1, 2}:
        with pytest.raises(DLTypesError, match=r"cut short|damaged") as caught:
            signature(write(original.name, data[:end]))
        assert original.name in str(caught.value)


@pytest.mark.parametrize(("kind", "label"), list(itertools.permutations(FILE_FORMATS, 2)))
def test_a_mislabelled_file_is_told_its_real_suffix(kind, label, files, write, run):
    path = write("model" + files(label).suffix, files(kind).read_bytes())
    assert_one_error(run("inspect", path), path, f"rename it to {files(kind).suffix}")


@pytest.mark.parametrize("kind", FILE_FORMATS)
def test_a_file_with_no_suffix_is_known_by_its_content(kind, files, write):
    assert signature(write("blob", files(kind).read_bytes())) == signature(files(kind))


def test_torchs_other_files_get_the_way_to_a_readable_one(tmp_path, write, run):
    import torch

    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt2")
    write("b.pt", pickle.dumps({"w": 1}))
    for name in ("a.pt2", "b.pt"):
        assert_one_error(run("inspect", tmp_path / name), tmp_path / name, "torch.export.save")


def test_what_is_no_file_is_named(tmp_path, run):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "folder").mkdir()
    for name, cause in {
        "absent.onnx": "no such file",
        "pipe.onnx": "regular file",
        "folder": "no saved_model",
    }.items():
        assert_one_error(run("inspect", tmp_path / name), tmp_path / name, cause)


def test_a_member_that_unpacks_beyond_the_limit_is_not_unpacked(tmp_path, run):
    with (
        zipfile.ZipFile(
            tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("config.json", "w") as member,
    ):
        for _ in range(513):
            member.write(bytes(1 << 20))
    assert_one_error(run("inspect", tmp_path / "m.keras"), tmp_path / "m.keras", "the limit is")


def with_header(write, header, data=b""):
    text = json.dumps(header).encode()
    return write("w.safetensors", len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize(
    "entry", [{"shape": [True]}, {"shape": ""}, {"shape": [-1, -1]}, {"data_offsets": [0.0, 1.0]}]
)
def test_a_size_must_be_a_whole_number(entry, write, run):
    header = {"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} | entry}
    path = with_header(write, header, b"\0")
    assert_one_error(run("convert", path, path.with_suffix(".npz")), path, "`w`")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a\0b", "npz cannot hold"), ("a" * 70_000, "npz cannot hold"), ("\ud800", "not Unicode")],
    ids=["zero", "long", "surrogate"],
)
def test_a_name_that_would_not_survive_is_refused(name, cause, write, run):
    path = with_header(write, {name: {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}, b"\0")
    result = run("convert", path, path.with_suffix(".npz"))
    assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("description", ["'<f4,i4'", "'|b2'", r"[('a\d', '<f4')]"])
def test_an_arrays_type_is_not_judged_by_its_start(description, write):
    header = f"{{'descr': {description}, 'fortran_order': False, 'shape': ()}}".encode()
    path = write("a.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(8))
    assert signature(path).parameters["array"].dtype.kind == "opaque"


def test_a_printed_contract_limits_only_the_dims_that_it_shows(write, run):
    stored = signature(inputs=["int8[n]"], require="n <= 4").to_dict()
    stored["constraints"].append("m <= 2")
    printed = run("inspect", write("s.json", json.dumps(stored)), "--contract").stdout
    assert tomllib.loads(printed)["require"] == ["n <= 4"]


def test_control_characters_stay_text_wherever_a_name_is_printed(write, run):
    odd = "\x1b]0;x\x07\r\n\x9b\u202e\0\x7f"
    node = helper.make_node(f"Op{odd}", [f"x{odd}"], [f"y{odd}"], f"node{odd}", domain=odd)
    inputs = [graphs.value(f"x{odd}", graphs.FLOAT, [f"n{odd}"])]
    outputs = [onnx.ValueInfoProto(name=f"y{odd}")]
    path = graphs.save(write("m\x1b\n.onnx", ""), inputs, outputs, [node])
    for options in ([], ["--contract"], ["--format", "json"], ["--signature", odd]):
        # Not by `run`, whose output has had its escape sequences taken out.
        _, printed, _ = timed("inspect", path, *options)
        bare = re.sub(r"\x1b\[(0|1|31)m", "", printed)
        assert bare.replace("\n", "").isprintable()
        assert not re.search(r"^\\(x9b|u009b)", bare, re.M | re.I)
    assert list(tomllib.loads(run("inspect", path, "--contract").stdout)["inputs"]) == [f"x{odd}"]
