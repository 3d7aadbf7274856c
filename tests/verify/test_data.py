"""Every command reads data alike, and says why where it cannot."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import pytest

import dltypes
from dltypes import DLTypesError, signature
from dltypes.core.signature import name_anonymous_dims
from dltypes.promotion.audit.entry import audited_batches
from dltypes.verify.data import fit
from dltypes.verify.samples import as_saved, split

RANDOM = np.random.default_rng(0)
readers = pytest.mark.parametrize("read", [split, as_saved])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taking(*require, **inputs):
    return name_anonymous_dims(signature(inputs=inputs, require=require))


def save_model(text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}'), "m.onnx")


@readers
@pytest.mark.parametrize(
    ("values", "stored", "taken"),
    [
        ([[0, 2**31 - 1]], "int32", "int64"),
        ([[-(2**31), 5]], "int64", "int32"),
        ([[0.1, np.inf]], "float64", "float32"),
        ([[0.5, 2]], ">f2", "float32"),
        ([[1, 0]], "int64", "bool"),
        ([[1, 0]], "bool", "int64"),
    ],
)
def test_values_that_fit_take_the_inputs_dtype(read, values, stored, taken):
    np.savez("d.npz", x=np.array(values, stored), names=np.array([None], object))
    (batch,) = read("d.npz", taking(x=f"{taken}[n, 2]"))
    np.testing.assert_array_equal(batch.load()["x"], np.array(values, taken), strict=True)


@readers
@pytest.mark.parametrize(
    ("spec", "array", "cause"),
    [
        ("int32[n]", np.int64([2**31]), "2147483648, which int32 cannot hold"),
        ("uint64[n]", np.int64([-1]), "-1, which uint64 cannot hold"),
        ("bool[n]", np.int64([2]), "2, which bool cannot hold"),
        ("float32[n]", np.float64([1e39]), r"1e\+39, which float32 cannot hold"),
        ("float32[n]", np.uint8([255]), "save it as float32"),
        ("float32[1, 8]", np.ones((4, 8), "u1"), "save it as float32"),
        ("float32[1, 8]", np.ones((4, 1, 8), "u1"), "save it as float32"),
        ("float32[n, 8]", np.ones(8), "it has no batch axis"),
        ("float32[n, 8]", np.ones((4, 7)), "axis 1 has size 7, not 8"),
        ("float32[1, 8]", np.ones((4, 7)), "axis 1 has size 7, not 8"),
        ("float32[n, 8]", np.ones((4, 2, 4)), "its rank is 3, not 2"),
        ("float32[n, 3, 5, 5]", np.ones((4, 5, 5, 3)), r"transpose\(0, 3, 1, 2\)"),
        ("float32[n, 5, 5, 3]", np.ones((4, 3, 5, 5)), r"transpose\(0, 2, 3, 1\)"),
        ("float32[1, 2*k]", np.ones((1, 7)), "which no size gives"),
        ("float32[1, k, k]", np.ones((1, 2, 3)), "k = 3 on axis 2, and `x` has k = 2 on axis 1"),
        ("float32[n, 8]", np.array([np.ones(8), np.ones(3)], object), "different lengths"),
        ("float32[n]", np.zeros(2, "f4,i4"), "holds records"),
    ],
)
def test_an_array_that_does_not_fit_gets_its_true_cause(read, spec, array, cause):
    np.savez("d.npz", x=array)
    with pytest.raises(DLTypesError, match=f"d.npz: .*{cause}"):
        read("d.npz", taking(x=spec))[0].load()


@pytest.mark.parametrize("command", ["check m.onnx", "convert m.onnx o.onnx"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("d.json", "it is JSON"),
        ("d.npy", "one array with no name"),
        ("m.onnx", "it is an ONNX model"),
        ("unnamed.npz", "its arrays have no names"),
        ("cut.npz", "cut short"),
        ("empty", "the folder has no .npz"),
    ],
)
def test_so_does_a_file(command, name, cause, run):
    save_model("g (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }")
    Path("d.json").write_text('{"x": [[1, 2]]}')
    np.save("d.npy", np.ones((1, 2)))
    np.savez("unnamed.npz", np.ones((1, 2)))
    Path("cut.npz").write_bytes(Path("unnamed.npz").read_bytes()[:99])
    Path("empty").mkdir()
    result = run(*command.split(), "--data", name)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output


@pytest.mark.parametrize("save", [np.savez_compressed, None])
@pytest.mark.parametrize(
    ("x", "state", "axis", "count"),
    [
        ("[batch, 5]", "[2, batch, 3]", 0, 4),
        ("[n, 5]", "[2, n, 3]", 0, 4),
        ("[?, 5]", "[2, ?, 3]", 0, 4),
        ("[?, 5]", "[?, ?, 3]", 0, 4),
        ("[1, 5]", "[2, 1, 3]", 0, 8),
        ("[seq, batch]", "[layers, batch, 3]", 1, 4),
        ("[n, 5]", "[2, m, 3]", 0, 1),
    ],
)
def test_a_state_stays_with_its_samples(save, x, state, axis, count):
    data = {"x": RANDOM.normal(size=(5, 8) if axis else (8, 5)), "h": RANDOM.normal(size=(2, 8, 3))}
    if save:
        save("d.npz", **data)
    model = taking(x=f"float64{x}", h=f"float64{state}")
    batches = [batch.load() for batch in split("d.npz" if save else data, model)]
    pieces = zip(np.split(data["x"], count, axis), np.split(data["h"], count, 1), strict=True)
    np.testing.assert_equal(batches, [{"x": x, "h": h} for x, h in pieces])


def test_every_symbol_gets_a_size_though_no_one_dim_settles_it():
    _, sizes = fit("data", {"x": np.ones((2, 6))}, taking(x="float64[n, h*w]"))
    assert (sizes["n"], sizes["h"] * sizes["w"]) == (2, 6)


def test_an_unnamed_state_that_comes_first_is_not_cut_into_layers():
    data = {"h": np.ones((2, 8, 3)), "x": np.ones((8, 5))}
    (batch,) = split(data, taking(h="float64[?, ?, 3]", x="float64[?, 5]"))
    np.testing.assert_equal(batch.load(), data)


def test_a_file_is_cut_for_a_plain_conversion_only_if_the_model_cannot_take_it():
    data = {"x": np.ones((64, 2))}
    for limit, count in (("n <= 64", 1), ("n <= 16", 4), ("n <= 2", 64)):
        assert len(as_saved(data, taking(limit, x="float32[n, 2]"))) == count


@pytest.mark.parametrize(
    "line",
    [
        "check m.onnx",
        "convert m.onnx o.onnx",
        pytest.param("convert m.onnx o.onnx --dtype float16", marks=pytest.mark.full),
        pytest.param("check m.onnx --target tvm", marks=pytest.mark.full),
        pytest.param("convert m.onnx o.pt2", marks=pytest.mark.full),
    ],
)
def test_every_command_takes_the_same_file(line, run):
    save_model(
        "g (int64[1, 3] ids, float[2, 1, 3] h) => (float[2, 1, 3] y) "
        "{ f = Cast<to=1>(ids) w = Constant<value=float[3, 3]{1, 2, 3, 4, 5, 6, 7, 9, 8}>() "
        "p = MatMul(h, w) y = Add(f, p) }"
    )
    np.savez("d.npz", ids=RANDOM.integers(0, 9, (4, 3), "i4"), h=RANDOM.normal(size=(2, 4, 3)))
    result = run(*line.split(), "--data", "d.npz", "--format", "json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["models"][0]["verdict"] == "tested"


@pytest.mark.full
def test_so_does_the_library_with_a_live_module():
    import torch

    data = {"input": RANDOM.normal(size=(6, 4))}
    inputs = {"input": "float32[n, 4]"}
    result = dltypes.convert_model(torch.nn.Linear(4, 2), to="onnx", inputs=inputs, data=data)
    assert [t.sizes for t in result.report.models[0].comparisons if t.data] == [{"n": 6}]


@pytest.mark.parametrize("declared", [None, signature(inputs={"x": "float16[?]"})])
def test_the_audit_fits_data_to_an_annotation_or_to_what_is_declared(declared):
    def typed(x: Annotated[np.ndarray, "float16[n]"]): ...

    np.savez("d.npz", x=[0.1, 2.0], labels=np.array([None], object))
    (batch,) = audited_batches("d.npz", declared, typed)
    assert batch.keys() == {"x"}
    np.testing.assert_array_equal(batch["x"], np.float16([0.1, 2]), strict=True)
