"""Nothing replaces a file that the command reads, or one that is not the older model's."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from dltypes import DLTypesError, convert_model
from dltypes.files.destination import Destination

INDEX = "model.safetensors.index.json"
X = np.ones((1, 4), np.float32)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(name, weights=None, value=1.0):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, value, "f"), "w"))
    onnx.save(model, name, save_as_external_data=bool(weights), location=weights, size_threshold=0)


def factor(name):
    return onnxruntime.InferenceSession(name).run(None, {"x": X})[0][0, 0]


def save_shards(folder, count, value=1.0):
    Path(folder).mkdir(exist_ok=True)
    shards = {f"w{n}": f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)}
    for name, file in shards.items():
        save_file({name: np.full(2, value)}, Path(folder, file))
    Path(folder, INDEX).write_text(json.dumps({"weight_map": shards}))


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("alias", [None, os.symlink, os.link], ids=["name", "symlink", "hard link"])
@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("convert m.onnx {} --to onnx --force", "m.onnx"),
        ("convert m.onnx {} --to onnx --force", "w.bin"),
        ("convert m.onnx {} --to onnx --force --data samples", "samples"),
        ("convert m.onnx out.onnx --force --report {}", "w.bin"),
        ("convert m.onnx out.onnx --force --data d.npz --report {}", "d.npz"),
        ("convert m.onnx out.onnx --force --data data --report {}", "data/0.npz"),
        ("convert shards {} --to safetensors --force", "shards/model-00002-of-00002.safetensors"),
        (f"convert shards/{INDEX} {{}} --to safetensors --force", f"shards/{INDEX}"),
        ("check m.onnx --report {}", "w.bin"),
        ("check m.onnx --against c.toml --report {}", "c.toml"),
        ("check --report {}", "pyproject.toml"),
        ("convert m.onnx out.onnx --force --report {}", "notes.html"),
    ],
)
def test_an_input_or_a_strangers_file_is_not_replaced(line, victim, alias, run):
    save_model("m.onnx", "w.bin")
    save_shards("shards", 2)
    np.savez("d.npz", x=X)
    Path("data").mkdir()
    for copy in ("data/0.npz", "samples"):
        shutil.copy("d.npz", copy)
    Path("c.toml").write_text('version = 1\n[inputs]\nx = "float32[n, 4]"\n')
    Path("pyproject.toml").write_text('[tool.dltypes]\nmodels = ["m.onnx"]\n')
    Path("notes.html").write_text("mine")
    if alias:
        alias(victim, victim := "alias")
    before = contents()
    result = run(*line.format(victim).split())
    assert (result.exit_code, contents()) == (2, before)
    assert "this command reads" in result.stderr or "not a report" in result.stderr


@pytest.mark.parametrize("name", ["out.onnx", "out.onnx.data", "./out.onnx.1.data"])
def test_a_report_does_not_take_a_name_of_the_result(name, run):
    save_model("m.onnx", "w.bin")
    result = run("convert", "m.onnx", "out.onnx", "--report", name)
    assert (result.exit_code, contents().keys()) == (2, {"m.onnx", "w.bin"})


def test_force_reuses_or_removes_the_external_weights_of_the_older_model():
    save_model("a.onnx", "a.bin", 2)
    save_model("b.onnx", "b.bin", 3)
    save_model("c.onnx", None, 4)
    save_model("out.onnx", "older_weights")
    sources = contents().keys() - {"out.onnx", "older_weights"}
    for source, value, side in (("a", 2, True), ("b", 3, True), ("c", 4, False)):
        convert_model(f"{source}.onnx", "out.onnx", force=True, verify=False)
        expected = {"out.onnx", "out.onnx.data"} if side else {"out.onnx"}
        assert (contents().keys() - sources, factor("out.onnx")) == (expected, value)


def test_the_twin_that_stands_in_meanwhile_is_a_whole_model(monkeypatch):
    save_model("a.onnx", "a.bin", 2)
    save_model("é.onnx", "é.onnx.data", 1)
    seen, replace = [], Path.replace

    def watched(path, target):
        replace(path, target)
        seen.append(factor("é.onnx"))

    monkeypatch.setattr(Path, "replace", watched)
    convert_model("a.onnx", "é.onnx", force=True, verify=False)
    assert seen == [2, 2, 2]


@pytest.mark.parametrize("user", ["source", "backup", "link", "nobody"])
def test_force_leaves_weights_that_are_not_the_older_models_alone(user):
    save_model("a.onnx", "a.bin", 2)
    save_model("out.onnx", "out.onnx.data", 5)
    if user == "nobody":
        save_model("out.onnx")
    else:
        Path("out.onnx").rename("copy")
        (os.symlink if user == "link" else shutil.copy)("copy", "out.onnx")
    weights = Path("out.onnx.data").read_bytes()
    source, value = ("copy", 5) if user == "source" else ("a.onnx", 2)
    convert_model(source, "out.onnx", force=True, verify=False)
    assert (Path("out.onnx.data").read_bytes(), factor("out.onnx")) == (weights, value)


@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (0, 2), (2, 0)])
def test_force_leaves_one_checkpoint_in_a_folder_and_all_other_files(old, new, run):
    for folder, count, value in (("out", old, 1), ("in", new, 7)):
        Path(folder).mkdir()
        if count:
            save_shards(folder, count, value)
        else:
            save_file({"w0": np.full(2, value)}, f"{folder}/model.safetensors")
    others = {"config.json", "adapter.safetensors"}
    for name in others:
        Path("out", name).write_text("mine")
    before = contents()
    assert (run("convert", "in", "out").exit_code, contents()) == (2, before)
    assert run("convert", "in", "out", "--force").exit_code == 0
    assert contents("out").keys() == contents("in").keys() | others
    for file in Path("out").glob("model*.safetensors"):
        assert [array.tolist() for array in load_file(file).values()] == [[7, 7]]


def test_shards_are_not_merged_over_their_own_folder(run):
    save_shards("in", 2)
    before = contents()
    assert (run("convert", "in", "in/", "--force").exit_code, contents()) == (2, before)


def test_a_name_that_ends_in_a_slash_is_a_folder(run):
    save_model("m.onnx", "w.bin", 3)
    save_file({"w": np.float32([1e9])}, "w.safetensors")
    report = convert_model("m.onnx", "graph.v1/", to="onnx", verify=False).report
    assert (report.models[0].file, factor("graph.v1/model.onnx")) == ("graph.v1/model.onnx", 3)
    assert run("convert", "w.safetensors", "a/").exit_code == 0
    assert run("convert", "w.safetensors", "a/", "--to", "npz").exit_code == 0
    assert contents("a").keys() == {"model.safetensors", "model.npz"}
    before = sorted(Path().rglob("*")), contents()
    assert run("convert", "w.safetensors", "b/", "--dtype", "float16").exit_code == 1
    assert "not a folder" in run("convert", "w.safetensors", "m.onnx/", "--force").stderr
    assert "--to" in run("convert", "m.onnx", "out.onnx/").stderr
    assert "is a folder" in run("check", "m.onnx", "--report", "pages/").stderr
    assert (sorted(Path().rglob("*")), contents()) == before


def replace_saved_model(reads=()):
    destination = Destination(Path("served"), True, list(map(Path, reads)), "saved_model.pb")
    destination.check()
    with destination.staging_folder() as folder:
        (folder / "served" / "variables").mkdir(parents=True)
        for name in ("saved_model.pb", "variables/variables.index"):
            (folder / "served" / name).write_text("new")
        destination.publish(folder / "served")


def test_a_saved_model_gives_up_only_its_own_files(monkeypatch):
    own = ["saved_model.pb", "fingerprint.pb", "variables/variables.data-00001-of-00002"]
    others = ["m.onnx", "assets.extra/warmup", "variables/notes", ".git/HEAD"]
    for name in own + others:
        Path("served", name).parent.mkdir(parents=True, exist_ok=True)
        Path("served", name).write_text("old")
    Path("served/latest").symlink_to("m.onnx")
    for read in ("served", f"served/{own[2]}"):
        with pytest.raises(DLTypesError, match="this command reads"):
            replace_saved_model([read])
    replace_saved_model(["served/m.onnx"])
    new = dict.fromkeys(["saved_model.pb", "variables/variables.index"], b"new")
    assert contents("served") == dict.fromkeys([*others, "latest"], b"old") | new
    assert Path("served/latest").readlink() == Path("m.onnx")
    monkeypatch.chdir("served/variables")
    with pytest.raises(DLTypesError, match="runs inside this folder"):
        Destination(Path.cwd().parent, True, marker="saved_model.pb").check()


@pytest.mark.full
def test_of_tensorflows_own_saved_model_only_what_the_user_added_stays(run):
    import tensorflow as tf

    Path("vocabulary.txt").write_text("a")
    old = tf.Module()
    old.words, old.weight = tf.saved_model.Asset("vocabulary.txt"), tf.Variable(1.0)
    tf.saved_model.save(old, "served")
    Path("served/assets/mine.txt").write_text("mine")
    save_model("served/m.onnx", "w.bin", 3)
    Path("fresh").mkdir()
    for name in ("served", "fresh/"):
        options = ["--force"] if name == "served" else []
        assert run("convert", "served/m.onnx", name, "--to", "tensorflow", *options).exit_code == 0
    added = {"assets/mine.txt", "m.onnx", "w.bin"}
    assert contents("served").keys() == contents("fresh").keys() | added
    assert np.ravel(tf.saved_model.load("served")(X))[0] == 3
