"""No written model tells of the machine that it was made on."""

import re
from pathlib import Path

import onnx
import onnx.parser
import pytest
import torch

from dltypes import check, convert_model

ROOT = Path(__file__).parents[2]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = torch.nn.Linear(4, 4)

    def forward(self, x):
        y = self.block(x)  # a private remark
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))


def leaks(path):
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    folders = (ROOT, Path(torch.__file__).parents[1], Path.home(), path.parent)
    marks = [b"private remark", *(f"{folder}/".encode() for folder in folders)]
    return [mark for file in files for mark in marks if mark in file.read_bytes()]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """As torch's own exporter writes it."""
    path = tmp_path_factory.mktemp("theirs") / "m.onnx"
    torch.onnx.export(Net().eval(), (torch.ones(3, 4),), dynamo=True, verbose=False).save(path)
    assert len(leaks(path)) >= 2
    return path


@pytest.mark.parametrize("limit", [1 << 30, 0], ids=["embedded", "external"])
def test_a_node_keeps_only_its_module_and_its_line(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("dltypes.ir.serialize.MAX_EMBEDDED_BYTES", limit)
    convert_model(Net().eval(), path := tmp_path / "m.onnx", inputs=["f32[n, 4]"], verify=False)
    assert leaks(path) == []
    about = {entry.key: entry.value for entry in onnx.load(path).graph.node[0].metadata_props}
    line = Net.forward.__code__.co_firstlineno + 1
    assert about["pkg.torch.onnx.stack_trace"] == f'File "test_leaks.py", line {line}'
    assert "block: torch.nn.modules.linear.Linear" in about["namespace"]
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    assert check(model).errors[0].source == f"test_leaks.py:{line}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.onnx", {}),
        ("half.onnx", {"dtype": "float16"}),
        ("m.pt2", {}),
        ("m.jaxexp", {}),
        pytest.param("m", {"to": "tensorflow"}, marks=pytest.mark.full),
        pytest.param("m.tflite", {}, marks=pytest.mark.full),
        pytest.param("m.so", {}, marks=pytest.mark.full),
    ],
)
def test_what_another_exporter_left_in_a_source_reaches_no_result(
    exported, tmp_path, name, options
):
    convert_model(exported, tmp_path / name, verify=False, **options)
    assert leaks(tmp_path / name) == []


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("trained on /home/ada/sets/coco.yaml, 3 epochs", "trained on coco.yaml, 3 epochs"),
        (r"converted from C:\Users\ada\saved", "converted from saved"),
        ("made in /Users/ada", "made in ~"),
        ("/gpfs/ada/net.py(12): forward\n    x = secret(x)", 'File "net.py", line 12'),
        ("cut at /encoder/layer.0/attn, see https://a.example/home/b", None),
    ],
)
def test_a_description_keeps_all_but_its_paths(text, left):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (float[n] y) {y = Abs(x)}'
    )
    model.doc_string = model.graph.node[0].doc_string = text
    model.metadata_props.add(key="description", value=text)
    result = convert_model(model, to="onnx", verify=False).model
    assert result.doc_string == result.graph.node[0].doc_string == (left or text)
    assert not re.search("ada|gpfs", result.metadata_props[0].value)
