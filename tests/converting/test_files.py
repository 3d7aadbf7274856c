"""`dltypes convert`. Each conversion that gets as far as torch starts a worker process."""

import json
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import save_file
from torch.export import Dim

from dltypes import signature
from tests.support.containers import Pair, Result
from tests.support.models import encoder, module, save_program, texts

NAMES = ["--input", "ids=int64[batch, seq]"]


def tokens(batch, seq):
    ids = np.random.default_rng(0).integers(0, 50, (batch, seq))
    return {"ids": ids, "mask": np.ones_like(ids)}


def test_a_program_converts_and_stands_in_for_its_source(files, tmp_path, run, validate):
    (data := tmp_path / "data").mkdir()
    np.savez(data / "a.npz", **tokens(4, 10), labels=np.ones(4))
    save_file(tokens(1, 30), data / "b.safetensors")
    target = tmp_path / "out" / "encoder.onnx"
    target.parent.mkdir()
    result = run("convert", files("pt2"), target, *NAMES, "--data", data, "--format", "json")
    assert (result.exit_code, result.stderr, list(target.parent.iterdir())) == (0, "", [target])
    report = validate("report", json.loads(result.stdout))
    assert validate("signature", report["signature"]) == signature(target).to_dict()
    trials = report["models"][0]["comparisons"]
    assert [t["sizes"] for t in trials if t["data"]] == [
        {"batch": 4, "seq": 10},
        {"batch": 1, "seq": 30},
    ]
    assert {1, 64} < {trial["sizes"]["seq"] for trial in trials}
    feeds = tokens(13, 41)
    expected = encoder()(*map(torch.tensor, feeds.values()))
    actual = onnxruntime.InferenceSession(target).run(list(expected), feeds)
    for want, have in zip(expected.values(), actual, strict=True):
        np.testing.assert_allclose(have, want.detach(), atol=1e-4)
    for new, old in ((target, files("pt2")), (files("pt2"), target)):
        assert run("check", new, "--against", old, "--strict").exit_code == 0


def test_output_classes_and_derived_dims_need_nothing_from_the_exporting_process(tmp_path, run):
    model = module(lambda self, x: Pair(Result(x.reshape(-1, 2)), x.sum()))
    source = save_program(
        tmp_path / "m.pt2", model, (torch.randn(8),), ({0: 2 * Dim("k", max=50)},)
    )
    result = run("convert", source, tmp_path / "m.onnx", "--input", "x=f32[2*k]")
    assert result.exit_code == 0, result.output
    assert result.stdout.count("wrote") == 1
    assert texts(signature(tmp_path / "m.onnx").outputs) == {
        "first.total": "float32[k, 2]",
        "second": "float32[]",
    }


def test_a_mismatch_exits_1_and_writes_nothing(tmp_path, run):
    model = module(lambda self, x: x.tanh().softmax(-1))
    source = save_program(tmp_path / "m.pt2", model, (torch.randn(3, 40),))
    result = run("convert", source, tmp_path / "m.onnx", "--max-error", "1e-15")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [source]), result.output
    assert "error[output-mismatch]" in result.stdout and "x = float32[3, 40]" in result.stdout


def test_trust_loads_what_the_screen_refuses(tmp_path, run):
    model = module(lambda self, pair: pair.first + pair.second)
    source = save_program(tmp_path / "m.pt2", model, (Pair(torch.randn(2), torch.randn(2)),))
    assert run("convert", source, tmp_path / "m.onnx").exit_code == 2
    result = run("convert", source, tmp_path / "m.onnx", "--trust")
    assert result.exit_code == 0, result.output
    assert list(signature(tmp_path / "m.onnx").inputs) == ["pair.first", "pair.second"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["old.onnx"], "--force"),
        (["absent/m.onnx"], "does not exist"),
        (["m.keras"], "cannot convert a model to .keras"),
        (["m.bin"], "--to with one of onnx"),
        (["m.onnx", "--input", "int64[b, s]"], "has no name"),
        (["m.onnx", "--input", "idz=int64[b, s]"], "did you mean `ids`"),
        (["m.onnx", "--input", "ids=int32[b, s]"], "the model takes int64"),
        (["m.onnx", *NAMES, "--require", "seq > 64"], "no input meets"),
        (["m.onnx", "--max-error", "nan"], "from 0 up"),
        (["m.onnx", "--data", "absent.npz"], "absent.npz: no such file"),
        (["m.onnx", "--data", "names.npz"], "rename `masks` to `mask`"),
        (["m.onnx", "--data", "dtype.npz"], "save it as int64"),
        (["m.onnx", "--data", "shape.npz"], "`mask` is int64[2, 4]"),
        (["m.onnx", *NAMES, "--data", "long.npz"], "seq = 65, but the model needs `seq <= 64`"),
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(arguments, cause, files, tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = tokens(2, 3)
    np.savez("names.npz", ids=good["ids"], masks=good["mask"])
    np.savez("dtype.npz", ids=good["ids"], mask=good["mask"].astype(float))
    np.savez("shape.npz", ids=good["ids"], mask=tokens(2, 4)["mask"])
    np.savez("long.npz", **tokens(1, 65))
    (tmp_path / "old.onnx").write_bytes(b"old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("convert", files("pt2"), *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_missing_packages_come_with_the_command_that_installs_them(files, tmp_path, run_without):
    result = run_without(["onnxruntime", "onnx_ir"], "convert", files("pt2"), tmp_path / "m.onnx")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "pip install onnx-ir onnxruntime" in result.stderr


def start(source, target, **options):
    command = [sys.executable, "-m", "dltypes", "convert", str(source), str(target), "--force"]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_an_interrupted_conversion_leaves_only_the_old_file(number, files, write):
    old = write("m.onnx", b"old")
    process = start(
        files("pt2"), old, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while not list(old.parent.glob(".dltypes-*/*/m.onnx")):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(number)
    assert (process.communicate(), process.returncode) == (("", ""), 128 + number)
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_a_failed_write_leaves_only_the_old_file(files, write):
    old = write("m.onnx", b"old")
    process = start(
        files("pt2"),
        old,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    _, stderr = process.communicate()
    assert (process.returncode, f"cannot write {old}" in stderr) == (2, True), stderr
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])
