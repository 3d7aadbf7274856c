"""ONNX to ONNX: the caller's dims go in, and the inferred output shapes come out."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from dltypes import ConversionError, DLTypesError, check, convert_model
from tests.support.graphs import parsed
from tests.support.models import module


def dims(values):
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values]


def test_dims_are_renamed_tied_and_pinned(tmp_path, run):
    body = "c = Concat<axis=1>(a, b) y = MatMul(c, W(6, 300))"
    source = parsed("float[unk__1, ?] a, float[unk__2, 2] b", body, "float[unk__3, ?] y")
    (tmp_path / "in").mkdir()
    onnx.save(source, path := tmp_path / "in" / "m.onnx", save_as_external_data=True)
    specs = ["--input", "a=float32[batch, 4]", "--input", "b=float32[batch, 2]"]
    result = run("convert", path, out := tmp_path / "out.onnx", *specs)
    assert result.exit_code == 0, result.output
    (tmp_path / "in").rename(tmp_path / "gone")
    onnx.checker.check_model(written := onnx.load(out), full_check=True)
    assert dims([*written.graph.input, *written.graph.output]) == [
        ["batch", 4], ["batch", 2], ["batch", 300]
    ]  # fmt: skip
    assert check(out).findings == ()


def test_a_false_output_is_mended_and_the_callers_model_is_untouched():
    source = parsed("float[n] x", "y = Concat<axis=0>(x, x)", "float[n] y")
    before = source.SerializeToString()
    assert dims(convert_model(source, to="onnx").model.graph.output) == [["2*n"]]
    assert source.SerializeToString() == before


def test_all_else_in_the_file_stays_as_it_is():
    outputs = 'float["batch size", 4] y, float["batch size", 4] x, float["batch size", 4] y'
    source = parsed('float["batch size", 4] x', "y = Add(x, w)", outputs)
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([2]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    source.doc_string = "about it"
    helper.set_model_props(source, {"key": "value"})
    assert convert_model(source, to="onnx").model == source


def test_a_sequence_cannot_be_compared():
    source = parsed("float[n] x", "y = SequenceConstruct(x, x)", "seq(float[m]) y")
    with pytest.raises(DLTypesError, match="`y` is a sequence.*verify=False"):
        convert_model(source, to="onnx")
    assert convert_model(source, to="onnx", verify=False).signature.outputs["y"].sequence


def test_a_frozen_dim_must_be_pinned(tmp_path):
    source = parsed("float[n, 4] x", "y = Reshape(x, [2, 2, 2])")
    with pytest.raises(ConversionError, match="only runs at `n == 2`"):
        convert_model(source, tmp_path / "m.onnx")
    with pytest.raises(ConversionError, match="no input size"):
        convert_model(source, tmp_path / "m.onnx", inputs={"x": "float32[3, 4]"})
    assert list(tmp_path.iterdir()) == []
    assert convert_model(source, to="onnx", inputs={"x": "float32[2, 4]"}).report.findings == ()


def test_sizes_are_tried_inside_the_limits_and_at_their_edges():
    body = "s = Shape(x) p = Slice(W(20), [0], s) a = Add(x, p) r = RandomNormalLike(a) y = Reshape(r, [-1, 4])"  # noqa: E501
    report = convert_model(parsed("float[n] x", body, opset=18), to="onnx").report
    sizes = {trial.sizes["n"] for trial in report.models[0].comparisons}
    assert {4, 20} <= sizes <= {4, 8, 12, 16, 20}
    assert {finding.code for finding in report.findings} == {"hidden-limit"}


def test_a_limit_that_torch_does_not_trace_is_found_in_its_export():
    model = module(
        lambda self, x: x + self.table(torch.arange(x.shape[0]))[:, 0],
        table=torch.nn.Embedding(30, 1),
    )
    report = convert_model(model, to="onnx", inputs={"x": "float32[n]"}).report
    assert max(trial.sizes["n"] for trial in report.models[0].comparisons) == 30
    assert [(f.code, f.witness) for f in report.findings] == [("hidden-limit", {"n": 31})]
