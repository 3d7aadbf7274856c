import math
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from dltypes import DLTypesError, check, dtype, signature
from dltypes.formats.protobuf import encoded
from tests.support.graphs import FLOAT, parsed, save, value
from tests.support.models import texts
from tests.support.releases import tensor_proto


def assert_agrees_with_onnx(path):
    graph, ours = onnx.load(path).graph, signature(path).to_dict()
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for key, values in (("inputs", graph.input), ("outputs", graph.output)):
        expected = [
            {
                "name": info.name,
                "dtype": helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).name,
                "shape": [d.dim_param or d.dim_value for d in info.type.tensor_type.shape.dim],
            }
            for info in values
        ]
        assert ours[key] == expected
    assert ours["parameters"]["count"] == sum(array.size for array in weights.values())
    assert ours["parameters"]["bytes"] == sum(array.nbytes for array in weights.values())


def test_an_exported_model_reads_as_in_onnx(files):
    assert_agrees_with_onnx(files("onnx"))


@pytest.mark.full
def test_every_model_of_onnxs_node_tests_reads_as_in_onnx(tmp_path):
    from onnx.backend.test.loader import load_model_tests

    cases = load_model_tests(kind="node")
    assert len(cases) > 1000
    for case in cases:
        onnx.save(case.model, tmp_path / "case.onnx")
        ours = signature(tmp_path / "case.onnx")
        for info in (*case.model.graph.input, *case.model.graph.output):
            spec, kind = {**ours.inputs, **ours.outputs}[info.name], info.type.tensor_type
            if kind.elem_type:
                sizes = [d.dim_value if d.HasField("dim_value") else None for d in kind.shape.dim]
                assert spec.dtype is dtype(kind.elem_type, "onnx"), case.name
                assert [d if isinstance(d, int) else None for d in spec.shape or ()] == sizes


def test_an_initializer_that_is_listed_as_an_input_is_not_one(tmp_path):
    path = save(
        tmp_path / "m.onnx",
        [value("x", FLOAT, [2]), value("w", FLOAT, [2])],
        [value("y", FLOAT, [2])],
        [helper.make_node("Add", ["x", "w"], ["y"])],
        [tensor_proto(np.ones(2, "f"), "w")],
    )
    assert list(signature(path).inputs) == [
        i.name for i in onnxruntime.InferenceSession(path).get_inputs()
    ]
    assert check(path, against=signature(inputs={"x": "f32[2]", "w": "f32[2]"})).ok


def test_dim_params_are_free_text(tmp_path):
    first = ["batch size", "past", "seq", "batch-size", "?", "lambda", -1, None, "7"]
    second = ["batch size", "past + seq", "?", "2*k"]
    inputs = [value("a/b:0", FLOAT, first), value("y", FLOAT, second)]
    ours = signature(save(tmp_path / "m.onnx", inputs, [value("z", FLOAT, ["floor(k/2)", "a+b"])]))
    assert texts(ours.inputs) | texts(ours.outputs) == {
        "a/b:0": "float32[a_b_0_0, past, seq, a_b_0_3, ?, a_b_0_5, ?, ?, 7]",
        "y": "float32[a_b_0_0, past + seq, ?, 2*k]",
        "z": "float32[k//2, z_1]",
    }
    assert ours.to_dict()["symbols"]["a_b_0_0"] == {
        "input": "a/b:0",
        "axis": 0,
        "text": "batch size",
    }


def test_unknown_rank_scalars_sequences_optionals_and_maps(tmp_path):
    element = helper.make_tensor_type_proto(FLOAT, ["n"])
    optional = helper.make_optional_type_proto(helper.make_sequence_type_proto(element))
    inputs = [
        value("any", FLOAT, None),
        value("one", FLOAT, []),
        helper.make_value_info("o", optional),
    ]
    mapping = helper.make_value_info("m", helper.make_map_type_proto(FLOAT, element))
    ours = signature(save(tmp_path / "m.onnx", inputs, [mapping])).to_dict()
    assert [port["shape"] for port in ours["inputs"]] == [None, [], ["n"]]
    assert (ours["inputs"][2]["optional"], ours["inputs"][2]["sequence"]) == (True, True)
    assert ours["outputs"] == [{"name": "m", "dtype": "any", "shape": None}]


def test_packed_sparse_and_subgraph_weights_are_counted(tmp_path):
    packed = tensor_proto(np.ones(5, dtype("int4").to("numpy")), "w")
    branch = helper.make_graph([], "branch", [], [], [packed])
    node = helper.make_node("If", ["c"], [], then_branch=branch, else_branch=branch)
    model = onnx.load(save(tmp_path / "m.onnx", [], [], [node]))
    values, indices = (
        tensor_proto(np.ones(1, "f"), "s"),
        tensor_proto(np.array([0])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    onnx.save(model, tmp_path / "m.onnx")
    assert signature(tmp_path / "m.onnx").to_dict()["parameters"]["by_dtype"] == {
        "int4": {"tensors": 2, "count": 10, "bytes": 2 * len(packed.raw_data)},
        "float32": {"tensors": 1, "count": 6, "bytes": 4 * math.prod([2, 3])},
    }


@pytest.fixture
def external(files, tmp_path):
    model = onnx.load(files("onnx"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    "damage", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-1])]
)
def test_absent_or_short_external_weights_are_an_error(external, damage):
    damage(external.with_name("w.bin"))
    assert [(f.code, "w.bin" in f.message) for f in check(external).errors] == [
        ("missing-weights", True)
    ]


@pytest.mark.parametrize("location", ["../w.bin", "/w.bin", "a/../../w.bin", "C:\\w.bin", ""])
def test_external_weights_cannot_leave_the_folder(external, location):
    model = onnx.load(external, load_external_data=False)
    next(t for t in model.graph.initializer if t.external_data).external_data[0].value = location
    external.write_bytes(model.SerializeToString())
    with pytest.raises(DLTypesError, match="outside its folder"):
        signature(external)


def test_absurdly_nested_subgraphs_are_refused(write):
    graph = b""
    for _ in range(2000):
        graph = encoded(1, encoded(4, b"If") + encoded(5, encoded(6, graph)))
    with pytest.raises(DLTypesError, match="nested more than 32"):
        signature(write("m.onnx", b"\x08\x09" + encoded(7, graph) + encoded(8, b"")))


@pytest.mark.parametrize("body", ["y = Reshape(x, [2, 3])", "y = Mish(x)", "y = Det(x)"])
def test_a_long_node_is_judged_in_a_file_as_it_is_in_memory(body, write):
    model = parsed("float[n, 3] x", body)
    model.graph.node[0].doc_string = 'File "net.py", line 7' + " " * 9000
    from_file, live = (check(m) for m in (write("m.onnx", model.SerializeToString()), model))
    assert [replace(finding, file=None) for finding in from_file.findings] == list(live.findings)
