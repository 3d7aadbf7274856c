"""`dltypes convert` on checkpoints. Each result is read back by its format's own library."""

import itertools
import json
import resource
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch
from huggingface_hub import hf_hub_download, load_torch_model, save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

from dltypes.casting.streaming import PIECE_ELEMENTS
from tests.support.models import encoder

torch.manual_seed(0)
STATE = {
    "layer.weight": torch.randn(3, PIECE_ELEMENTS - 5),
    "layer.norm": torch.randn(7, dtype=torch.float16),
    "scalar": torch.tensor(1.0001),
    "empty": torch.ones(0, 3),
    "steps": torch.tensor([2**40 + 1]),
    "flags": torch.tensor([True, False, True]),
    "phase": torch.tensor([1.0001 + 2j]),
}
SAVE = {
    ".safetensors": save_file,
    ".npz": lambda state, path: np.savez_compressed(
        path, **{k: v.numpy() for k, v in state.items()}
    ),
    ".pt": torch.save,
}
LOAD = {
    ".safetensors": load_file,
    ".npz": lambda path: {k: torch.from_numpy(v) for k, v in np.load(path).items()},
    ".pt": lambda path: torch.load(path, weights_only=True),
}


def cast(state, dtype, keep=()):
    return {
        k: v.to(dtype) if v.is_floating_point() and k not in keep else v for k, v in state.items()
    }


def assert_same_bits(actual, expected):
    def bits(state):
        return {
            k: (v.dtype, v.shape, v.reshape(-1).view(torch.uint8).numpy().tobytes())
            for k, v in state.items()
        }

    assert bits(actual) == bits(expected)


@pytest.fixture
def source(tmp_path):
    save_file(STATE, tmp_path / "in.safetensors", {"format": "pt", "license": "mit"})
    return tmp_path / "in.safetensors"


@pytest.mark.parametrize(("old", "new"), list(itertools.product(SAVE, repeat=2)))
def test_floats_get_torchs_bits_and_the_rest_is_left_alone(old, new, tmp_path, run):
    SAVE[old](STATE, tmp_path / f"in{old}")
    name = "float16" if new == ".npz" else "bfloat16"
    result = run("convert", tmp_path / f"in{old}", tmp_path / f"out{new}", "--dtype", name)
    assert (result.exit_code, result.stderr) == (0, "")
    assert_same_bits(LOAD[new](tmp_path / f"out{new}"), cast(STATE, getattr(torch, name)))
    assert len(list(tmp_path.iterdir())) == 2


def test_the_summary_gives_sizes_and_the_tensors_that_lost_most(source, run, validate):
    target = source.with_name("out.safetensors")
    result = run(
        "convert", source, target, "--dtype", "float8_e4m3fn", "--keep", "*norm", "--format", "json"
    )
    summary = validate("report", json.loads(result.stdout))["weights"]
    expected = cast(STATE, torch.float8_e4m3fn, keep=["layer.norm"])
    assert_same_bits(load_file(target), expected)
    assert safe_open(target, "pt").metadata() == {"format": "pt", "license": "mit"}
    sizes = [sum(tensor.nbytes for tensor in state.values()) for state in (STATE, expected)]
    assert [summary["bytes_before"], summary["bytes_after"]] == sizes
    before, after = STATE["layer.weight"].double(), expected["layer.weight"].double()
    assert summary["cast"][0] == {
        "name": "layer.weight",
        "relative_error": pytest.approx(float((before - after).norm() / before.norm()), 1e-4),
        "underflowed": int((after == 0).sum()),
        "overflowed": 0,
    }


def test_an_overflow_names_the_tensor_and_leaves_the_old_file(tmp_path, write, run):
    state = {**STATE, "layer.weight": STATE["layer.weight"].clone()}
    state["layer.weight"][2, 9] = 70000
    save_file(state, source := tmp_path / "in.safetensors")
    old = write("out.safetensors", b"old")
    arguments = ["convert", source, old, "--dtype", "float16", "--force"]
    result = run(*arguments)
    assert (result.exit_code, old.read_bytes(), len(list(tmp_path.iterdir()))) == (1, b"old", 2)
    assert "`layer.weight` has 70000 at [2, 9], and the largest float16 is 65504" in result.stdout
    assert "error[inexact]" in run(*arguments, "--casting", "exact").stdout
    for mode, value in (("saturate", 65504), ("native", float("inf"))):
        assert "warning[out-of-range]" in run(*arguments, "--casting", mode).stdout
        assert load_file(old)["layer.weight"][2, 9] == value


def test_tied_weights_are_stored_once_and_come_back_tied(tmp_path, run):
    model = encoder()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    run(
        "convert",
        tmp_path / "a.pt",
        tmp_path / "b.safetensors",
        "--dtype",
        "bf16",
        "--keep",
        "head.weight",
    )
    stored = safe_open(tmp_path / "b.safetensors", "pt")
    assert "head.weight" not in load_file(tmp_path / "b.safetensors")
    assert stored.metadata() == {"format": "pt", "head.weight": "tokens.weight"}
    assert load_model(encoder(), tmp_path / "b.safetensors") == (set(), [])
    assert stored.get_tensor("tokens.weight").dtype == torch.float32
    save_model(model, tmp_path / "c.safetensors")
    run("convert", tmp_path / "c.safetensors", tmp_path / "d.pt")
    state = torch.load(tmp_path / "d.pt")
    assert_same_bits(state, model.state_dict())
    assert state["head.weight"].data_ptr() == state["tokens.weight"].data_ptr()
    assert "became copies" in run("convert", tmp_path / "d.pt", tmp_path / "e.npz").stdout
    assert_same_bits(LOAD[".npz"](tmp_path / "e.npz"), state)


def test_shards_are_kept_or_merged(tmp_path, run):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    save_torch_state_dict(model.state_dict(), tmp_path / "old", max_shard_size=300)
    for destination in ("new", "one.safetensors"):
        assert (
            run("convert", tmp_path / "old", tmp_path / destination, "--dtype", "f16").exit_code
            == 0
        )
    old, new = (
        json.loads((tmp_path / n / "model.safetensors.index.json").read_text())
        for n in ("old", "new")
    )
    assert (new["weight_map"], 2 * new["metadata"]["total_size"]) == (
        old["weight_map"],
        old["metadata"]["total_size"],
    )
    expected = cast(model.state_dict(), torch.float16)
    assert_same_bits(load_file(tmp_path / "one.safetensors"), expected)
    loaded = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).half()
    load_torch_model(loaded, tmp_path / "new")
    assert_same_bits(loaded.state_dict(), expected)


@pytest.mark.parametrize(
    "layout", [lambda a: a.T, lambda a: a.astype(">f8"), lambda a: (a * 1j).astype(">c8").T]
)
def test_numpys_other_layouts_keep_their_values(layout, tmp_path, run):
    array = layout(np.arange(6.0).reshape(2, 3))
    np.save(tmp_path / "w.npy", array)
    run("convert", tmp_path / "w.npy", tmp_path / "w.safetensors", "--dtype", "f32")
    run("convert", tmp_path / "w.safetensors", tmp_path / "back.npy")
    np.testing.assert_array_equal(load_file(tmp_path / "w.safetensors")["w"], array)
    np.testing.assert_array_equal(np.load(tmp_path / "back.npy"), array)


def test_torchs_views_and_nested_checkpoints_keep_their_values(tmp_path, run):
    base, phase = torch.arange(12.0).reshape(3, 4), torch.tensor([1 + 2j])
    views = {
        "t": base.T,
        "step": base[0, ::2],
        "one": base[:1, 1],
        "wide": base[0].expand(2, 4),
        "z": phase,
        "conj": phase.conj(),
    }
    torch.save({"model": views, "epoch": 3}, tmp_path / "in.pt")
    result = run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert "were left out: `epoch`" in result.stdout
    expected = {f"model.{name}": view for name, view in views.items()}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, atol=0, rtol=0)


def test_a_pickle_with_code_is_not_loaded(tmp_path, run):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "in.pt")
    result = run("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert (result.exit_code, "could run code" in result.stderr) == (2, True)


def test_a_tensorflow_checkpoint_is_read_without_tensorflow(tmp_path, run_without):
    variables = {
        f"layer_{i}": tf.Variable(tf.random.normal((i, 3), dtype=tf.bfloat16)) for i in range(40)
    }
    prefix = tf.train.Checkpoint(**variables).write(str(tmp_path / "ckpt"))
    hidden = ["tensorflow", "torch", "safetensors", "ml_dtypes"]
    result = run_without(hidden, "convert", prefix, tmp_path / "out.npz", "--dtype", "float32")
    assert result.returncode == 0, result.stderr
    expected = {name: torch.tensor(tf.cast(v, tf.float32).numpy()) for name, v in variables.items()}
    assert_same_bits(LOAD[".npz"](tmp_path / "out.npz"), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["out.npz", "--dtype", "bfloat16"], "as raw bytes"),
        (["out.safetensors", "--dtype", "float8_e4m3"], "safetensors has no float8_e4m3"),
        (["out.safetensors", "--dtype", "int8"], "need scales"),
        (["out.safetensors", "--dtype", "float"], "ambiguous"),
        (["out.safetensors", "--dtype", "f16", "--keep", "norm"], "matches no tensor"),
        (["out.safetensors", "--keep", "*"], "pass --dtype"),
        (["out.safetensors", "--data", "x.npz"], "--data does not apply"),
        (["out.npy"], "holds one array"),
        (["out.onnx"], "no graph"),
        (["in.safetensors", "--force"], "also the source"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(arguments, cause, source, run, monkeypatch):
    monkeypatch.chdir(source.parent)
    result = run("convert", source, *arguments)
    assert (result.exit_code, list(source.parent.iterdir())) == (2, [source])
    assert cause in result.stderr


def test_a_damaged_npz_member_is_refused(tmp_path, run):
    np.savez(path := tmp_path / "in.npz", w=np.zeros(100_000, "f"))
    data = bytearray(path.read_bytes())
    data[200_000] = 1
    path.write_bytes(data)
    result = run("convert", path, tmp_path / "out.safetensors")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [path])
    assert "in.npz" in result.stderr


@pytest.mark.parametrize("suffix", SAVE)
def test_a_failed_write_leaves_the_old_file(suffix, source, write):
    old = write(f"out{suffix}", b"old")
    result = subprocess.run(
        [sys.executable, "-m", "dltypes", "convert", source, old, "--force"],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        check=False,
    )
    assert (result.returncode, b"cannot write" in result.stderr) == (2, True), result.stderr
    assert (old.read_bytes(), len(list(old.parent.iterdir()))) == (b"old", 2)


@pytest.mark.full
def test_distilgpt2_gets_the_bits_of_torchs_cast(tmp_path, run):
    source = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    assert (
        run("convert", source, tmp_path / "out.safetensors", "--dtype", "bfloat16").exit_code == 0
    )
    assert_same_bits(
        load_file(tmp_path / "out.safetensors"), cast(load_file(source), torch.bfloat16)
    )
