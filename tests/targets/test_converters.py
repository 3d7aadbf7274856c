"""Targets that are judged by converting, sources that have to be, and a published model."""

import onnx
import pytest

from dltypes import ConversionError, check, convert_model, signature
from tests.support.graphs import parsed


def verdicts(report):
    return {result.name: result.verdict for result in report.models[0].targets}


def test_every_node_without_a_lowering_is_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain = " ".join(f"v{i + 1} = local.Mystery(v{i})" for i in range(10))
    report = check(parsed("float[n] v0", chain, "float[n] v10", opset=18), target="tvm")
    assert [f.where for f in report.errors] == [f"Mystery_v{i + 1}" for i in range(10)]
    assert {(f.code, f.target) for f in report.errors} == {("target-unsupported", "tvm")}
    assert (verdicts(report), list(tmp_path.iterdir())) == ({"tvm": "unsupported"}, [])


def test_a_file_that_does_not_reach_onnx_is_unchecked(files):
    report = check(files("safetensors"), target=["tensorrt", "litert"])
    assert verdicts(report) == {"tensorrt": "unchecked", "litert": "unchecked"}
    assert report.ok
    assert not check(files("safetensors"), target="tensorrt", strict=True).ok


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "refusing"),
    [
        ("a = MatMul(x, W(4, 3)) y = Relu(a)", {}),
        ("a = Relu(x) y = Acosh(a)", {"litert": "Acosh_y"}),
        ("a = NonZero(x) y = Cast<to = 1>(a)", {"tvm": "NonZero_a"}),
    ],
)
def test_the_verdict_is_what_converting_gives(body, refusing, tmp_path):
    onnx.save(parsed("float[n, 4] x", body, "float[?, ?] y", 18), path := tmp_path / "m.onnx")
    report = check(path, target=["litert", "tvm"])
    assert {f.target: f.where for f in report.errors} == refusing
    for target, name in (("litert", "m.tflite"), ("tvm", "m.so")):
        try:
            convert_model(path, tmp_path / name)
        except ConversionError:
            assert verdicts(report)[target] == "unsupported"
        else:
            assert verdicts(report)[target] == "supported"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["pt2", "jax", "savedmodel", "keras"])
def test_another_format_is_judged_by_its_onnx_form(kind, files):
    report = check(files(kind), target=["onnxruntime-cpu", "onnxruntime-cuda"])
    assert set(verdicts(report).values()) == {"supported"}


@pytest.mark.full
def test_a_live_module_is_judged_by_its_onnx_form():
    import torch

    class Volume(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    program = torch.export.export(Volume(), (torch.ones(2, 3, 3),))
    (finding,) = check(program, target="tensorrt").errors
    assert "has no Det" in finding.message


@pytest.mark.full
def test_minilm_passes_with_its_profile_and_planted_nodes_are_listed():
    from tests.support import published

    path = published.minilm()
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = dict.fromkeys(names, "int64[batch, seq]")
    contract = signature(inputs=inputs, require=["batch <= 32", "seq <= 256"])
    targets = ("tensorrt", "onnxruntime-cuda", "onnxruntime-cpu")
    report = check(path, against=contract, target=targets, strict=True)
    assert (report.findings, set(verdicts(report).values())) == ((), {"supported"})
    largest = ",".join(f"{name}:32x256" for name in names)
    assert report.models[0].targets[0].command.endswith(f" --maxShapes={largest}")

    model = onnx.load(path)
    for op, given, made, attributes in (
        ("Cast", "input_ids", "short", {"to": onnx.TensorProto.INT16}),
        ("Cast", "last_hidden_state", "wide", {"to": onnx.TensorProto.DOUBLE}),
        ("Atanh", "wide", "angle", {}),
        ("Unique", "input_ids", "distinct", {}),
    ):
        model.graph.node.append(onnx.helper.make_node(op, [given], [made], made, **attributes))
    report = check(model, against=contract, target=targets[:2])
    assert {(f.target, f.code, f.where) for f in report.findings if f.target} == {
        ("tensorrt", "target-unsupported", "short"),
        ("tensorrt", "target-unsupported", "distinct"),
        ("tensorrt", "target-risk", "wide"),
        ("onnxruntime-cuda", "target-unsupported", "angle"),
        ("onnxruntime-cuda", "cpu-fallback", "distinct"),
    }
