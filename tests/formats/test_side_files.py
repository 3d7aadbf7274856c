"""A model's other files stay in its folder, by name and by link. A cache's links still work."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

from dltypes import DLTypesError, signature
from tests.support.graphs import parsed

KINDS = ["onnx", "constant", "shards", "savedmodel"]


@pytest.fixture
def model(request, files, tmp_path):
    """The model, alone in a folder, and one of its other files."""
    (folder := tmp_path / "repo" / "snapshots" / "main").mkdir(parents=True)
    if request.param == "savedmodel":
        shutil.copytree(files("savedmodel"), folder, dirs_exist_ok=True)
        return folder, next(folder.glob("variables/*.data-*"))
    if request.param == "shards":
        save_file({"w": np.ones(3)}, folder / "part")
        index = folder / "m.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {"w": "part"}}))
        return index, folder / "part"
    graph = parsed("float[n, 20] x", "y = MatMul(x, W(20, 20))", "float[n, 20] y")
    if request.param == "constant":
        weight = graph.graph.initializer.pop()
        graph.graph.node.insert(0, helper.make_node("Constant", [], [weight.name], value=weight))
    options = {"save_as_external_data": True, "convert_attribute": True, "location": "part"}
    onnx.save(graph, folder / "m.onnx", **options)
    return folder / "m.onnx", folder / "part"


def link_to(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(target)


@pytest.mark.parametrize("model", KINDS, indirect=True)
@pytest.mark.parametrize("cache", ["hugging face", "with shared blobs", "another"])
def test_a_caches_links_are_followed(model, cache, tmp_path):
    path, _ = model
    before, store = signature(path), tmp_path / ("store" if cache == "another" else "repo/blobs")
    for number, file in enumerate([f for f in tmp_path.rglob("*") if f.is_file()]):
        link_to(file, store / str(number))
        if cache == "with shared blobs":
            link_to(store / str(number), tmp_path / "blobs" / f"{number:02}" / "hash")
    assert signature(path).to_dict() == before.to_dict()


@pytest.mark.parametrize("model", KINDS, indirect=True)
def test_a_link_within_the_folder_is_followed_and_so_is_one_to_the_folder(model, tmp_path):
    path, side = model
    link_to(side, side.parent / "kept" / "here")
    (tmp_path / "short").symlink_to(tmp_path / "repo")
    linked = tmp_path / "short" / path.relative_to(tmp_path / "repo")
    assert not signature(linked).to_dict()["notes"]


@pytest.mark.parametrize("model", KINDS, indirect=True)
@pytest.mark.parametrize("by_way_of_blobs", [False, True])
def test_a_link_out_of_the_folder_is_refused(model, by_way_of_blobs, tmp_path, run):
    path, side = model
    if by_way_of_blobs:
        link_to(side, side := tmp_path / "repo" / "blobs" / "hash")
    link_to(side, tmp_path / "private" / "key")
    result = tmp_path / ("out.safetensors" if path.suffix == ".json" else "out.onnx")
    for command in (["inspect", path], ["check", path], ["convert", path, result]):
        done = run(*command)
        assert (done.exit_code, "outside its folder" in done.stdout + done.stderr) == (2, True)
    assert not result.exists()


@pytest.mark.parametrize("model", ["savedmodel"], indirect=True)
def test_a_checkpoints_data_cannot_be_a_link_out_of_the_folder(model, tmp_path, run):
    link_to(model[1], tmp_path / "private" / "key")
    done = run("convert", model[1].with_name("variables"), tmp_path / "out.safetensors")
    assert (done.exit_code, "outside its folder" in done.stderr) == (2, True)


@pytest.mark.parametrize("place", ["constant", "subgraph", "function", "indices"])
def test_a_tensor_cannot_name_a_file_outside_wherever_it_stands(place, write):
    tensor = numpy_helper.from_array(np.ones(2000, np.int64), "w")
    onnx.external_data_helper.set_external_data(tensor, "../key")
    tensor.ClearField("raw_data")
    model, node = (
        parsed("float x", "y = Relu(x)"),
        helper.make_node("Constant", [], ["w"], value=tensor),
    )
    if place == "function":
        model.functions.append(helper.make_function("local", "F", [], ["w"], [node], []))
    elif place == "indices":
        values = numpy_helper.from_array(np.ones(2000), "v")
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, tensor, [9999]))
    elif place == "subgraph":
        body = helper.make_graph([node], "body", [], [])
        model.graph.node.append(helper.make_node("Custom", [], [], body=body))
    else:
        model.graph.node.append(node)
    with pytest.raises(DLTypesError, match="outside its folder"):
        signature(write("m.onnx", model.SerializeToString()))
