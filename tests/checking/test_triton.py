"""Triton's config.pbtxt as a contract."""

import onnx
import onnx.parser
import pytest

import dltypes

CONFIG = """\
# As people write it: lists, a colon or none, and fields that say nothing of types.
name: "encoder"
platform: "onnxruntime_onnx"
max_batch_size : 16
input [
  { name: "ids", data_type: TYPE_INT64, dims: [ -1 ] },
  { name: 'mask' data_type: TYPE_INT64 format: FORMAT_NONE dims: -1 }
]
input { name: "scale" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
output [{ name: "y"  data_type: TYPE_FP32  dims: [ 1 ]  reshape { }  label_filename: "labels.txt" }]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
version_policy: { all { } }
parameters { key: "intra_op_thread_count" value: { string_value: "0" } }
"""


def model(tmp_path, limits="", batch="b"):
    made = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (int64[{batch}, s] ids, int64[{batch}, s] mask, float[{batch}] scale)
        => (float[{batch}] y)
        <int64[1] axes = {{1}}> {{
            kept = Mul(ids, mask)  total = ReduceSum<keepdims=0>(kept, axes)
            real = Cast<to=1>(total)  y = Mul(real, scale) }}""")
    if limits:
        onnx.helper.set_model_props(made, {"dltypes.require": f'["{limits}"]'})
    onnx.save(made, path := tmp_path / "m.onnx")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_has_the_batch_dim_and_the_reshape(encoding, write):
    signature = dltypes.signature(
        write("config.pbtxt", CONFIG.replace("\n", "\r\n").encode(encoding))
    )
    specs = {
        name: str(spec) for name, spec in (*signature.inputs.items(), *signature.outputs.items())
    }
    assert specs == {
        "ids": "int64[batch, ?]",
        "mask": "int64[batch, ?]",
        "scale": "float32[batch]",
        "y": "float32[batch]",
    }
    assert signature.to_dict()["constraints"] == ["batch <= 16"]


def test_ties_and_limits_that_a_config_cannot_state_are_no_errors(tmp_path, write):
    config = write("config.pbtxt", CONFIG)
    report = dltypes.check(model(tmp_path, "s <= 512"), against=config, strict=True)
    assert (report.findings, report.models[0].verdict) == ((), "proved")


@pytest.mark.parametrize(
    ("old", "new", "batch", "code"),
    [
        ("TYPE_INT64, dims", "TYPE_INT32, dims", "b", "dtype-mismatch"),
        ("reshape: { shape: [ ] }", "", "b", "rank-mismatch"),
        ("max_batch_size : 16", "max_batch_size: 0", "b", "rank-mismatch"),
        ('name: "y"', 'name: "logits"', "b", "missing-output"),
        ("", "", "1", "static-dim"),
    ],
)
def test_a_config_that_the_model_does_not_meet(old, new, batch, code, tmp_path, write):
    config = write("config.pbtxt", CONFIG.replace(old, new))
    report = dltypes.check(model(tmp_path, batch=batch), against=config)
    assert code in [finding.code for finding in report.errors]


def test_the_inputs_that_triton_adds_itself(write):
    text = """max_batch_size: 4
        input { name: "x" data_type: TYPE_FP16 dims: [-1] allow_ragged_batch: true }
        batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: TYPE_INT32 }
        sequence_batching {
          control_input { name: "START"
            control [{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }] }
          state { input_name: "h" output_name: "h2" data_type: TYPE_FP32 dims: [8] }
        }"""
    signature = dltypes.signature(write("config.pbtxt", text))
    assert [f"{name}: {spec}" for name, spec in signature.inputs.items()] == [
        "x: float16[?]",
        "n: int32[?]",
        "START: float32[batch, 1]",
        "h: float32[batch, 8]",
    ]


@pytest.mark.parametrize(
    ("limits", "batch", "most"), [("", "b", 8), ("b <= 3", "b", 3), ("", "2", 0)]
)
def test_a_written_config_is_one_that_its_model_meets(limits, batch, most, tmp_path, run, write):
    text = run("inspect", path := model(tmp_path, limits, batch), "--triton").stdout
    assert f"max_batch_size: {most}\n" in text
    report = dltypes.check(path, against=write("config.pbtxt", text), strict=True)
    assert (report.ok, report.models[0].verdict) == (True, "proved")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('input { name: "x" data_type: TYPE_FLOAT dims: 1 }', "no value named TYPE_FLOAT"),
        ('input { name: "x" dims: [1', "not a valid Triton config"),
        ('input { name: "x" datatype: TYPE_FP32 dims: 1 }', "`x` has no `data_type`"),
        ('input { name: "x" data_type: TYPE_FP32 dim: 1 }', "`x` has no `dims`"),
        ('backend: "onnxruntime"', "promises nothing"),
    ],
)
def test_a_bad_config_has_its_cause(text, said, write):
    with pytest.raises(dltypes.DLTypesError, match=said):
        dltypes.signature(write("config.pbtxt", text))


def test_a_list_that_is_cut_short_is_refused(write):
    path = write("config.pbtxt", CONFIG.partition("  { name: 'mask'")[0])
    with pytest.raises(dltypes.DLTypesError, match="the list `input` has no end"):
        dltypes.signature(path)
