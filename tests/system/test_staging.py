import itertools
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dltypes import DLTypesError
from dltypes.files.model_files import with_side_files_renamed
from dltypes.system import staging
from dltypes.system.staging import publish, staging_folder


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    destination = tmp_path / "m.onnx"
    with staging_folder(destination) as folder:
        for name in ("m.onnx", "m.onnx.data"):
            (folder / name).write_text("new")
        destination.write_text("another writer's")
        with pytest.raises(DLTypesError, match="already exists"):
            publish(folder / "m.onnx", destination, force=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "m.onnx": "another writer's"
    }


def stage(folder, name, is_folder):
    """Files, by their paths from the destination's folder."""
    names = [f"{name}/saved_model.pb", f"{name}/variables"] if is_folder else [name, f"{name}.data"]
    for each in names:
        (folder / each).parent.mkdir(exist_ok=True)
        (folder / each).write_text("new")
    return dict.fromkeys(names, "new")


def texts(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("kind", ["file", "new file", "folder", "folder in two steps"])
def test_ctrl_c_at_any_line_leaves_the_old_result_or_the_whole_new_one(kind, tmp_path, monkeypatch):
    if kind == "folder in two steps":  # As on any system but Linux.
        monkeypatch.setattr(staging, "_swap", lambda *_: False)
    is_folder, endings = "folder" in kind, set()
    old = {} if kind == "new file" else {"m/saved_model.pb" if is_folder else "m": "old"}
    for line in itertools.count():
        (root := tmp_path / str(line)).mkdir()
        for name in old:
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("old")
        steps = itertools.count()

        def trace(frame, event, _, steps=steps, line=line):
            if event == "line" and next(steps) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == staging.__file__ else None

        with suppress(KeyboardInterrupt), staging_folder(root / "m") as folder:
            new, previous = stage(folder, "m", is_folder), sys.gettrace()
            sys.settrace(trace)
            try:
                publish(folder / "m", root / "m", force=bool(old))
            finally:
                sys.settrace(previous)
        found = {name: text for name, text in texts(root).items() if not name.startswith("m.old/")}
        assert found in (old, new)
        endings.add(found == new)
        if next(steps) <= line:
            break
    assert (endings, texts(root)) == ({False, True}, new)


def test_at_every_line_the_index_names_whole_shards_though_the_new_take_the_old_names(tmp_path):
    def save(folder, text, shards):
        names = [f"m-{number}.safetensors" for number in range(shards)]
        for name in names:
            (folder / name).write_text(text)
        index = {"metadata": text, "weight_map": dict(enumerate(names))}
        (folder / "m.index.json").write_text(json.dumps(index))
        return [folder / name for name in names]

    def assert_whole(folder):
        index = json.loads((folder / "m.index.json").read_text())
        shards = {(folder / name).read_text() for name in index["weight_map"].values()}
        assert shards == {index["metadata"]}

    endings = []
    for line in itertools.count():
        (root := tmp_path / str(line)).mkdir()
        replaced, old, steps = save(root, "old", 2), texts(root), itertools.count()

        def trace(frame, event, _, steps=steps, line=line, root=root):
            if event == "line" and next(steps) == line:
                assert_whole(root)  # As after `kill -9`.
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == staging.__file__ else None

        with suppress(KeyboardInterrupt), staging_folder(root / "m") as folder:
            save(folder, "new", 1)
            new, previous = texts(folder), sys.gettrace()
            sys.settrace(trace)
            try:
                publish(
                    folder / "m.index.json",
                    root / "m.index.json",
                    True,
                    replaced,
                    with_side_files_renamed,
                )
            finally:
                sys.settrace(previous)
        assert texts(root) in (old, new)
        endings.append(texts(root) == new)
        if next(steps) <= line:
            break
    assert (endings[0], endings[-1]) == (False, True)


def test_only_a_folder_that_is_known_to_be_abandoned_is_cleared(tmp_path):
    def left_by_a_kill(name):
        (folder := tmp_path / name).mkdir()
        return shutil.copy(live.parent / "claim", folder)

    with staging_folder(tmp_path / "first") as live:
        left_by_a_kill(".dltypes-dead.tmp")
        Path(left_by_a_kill(".dltypes-remote.tmp")).write_text("another machine\n")
        left_by_a_kill("mine")
        (tmp_path / ".dltypes-link.tmp").symlink_to("mine")
        (tmp_path / ".dltypes-unclaimed.tmp").mkdir()
        before = {path.name for path in tmp_path.iterdir()}
        with staging_folder(tmp_path / "second"):
            pass
        assert before - {path.name for path in tmp_path.iterdir()} == {".dltypes-dead.tmp"}
        assert live.is_dir()
        assert (tmp_path / "mine" / "claim").exists()
