"""A `.tflite` file under `check`, as a subject of `--target litert`, and as a source."""

import numpy as np
import onnx
import onnxruntime
import pytest

import dltypes
from dltypes.system import packages
from tests.litert.cases import CASES, R, bias_for, bytes_, quantized, w, x
from tests.litert.files import File
from tests.litert.oracle import LiteRT


def with_custom_op(path, name="Unheard"):
    main = (file := File()).graph()
    main.returns(main.op("TANH", [main.op(name, [x(-2, 3)], R(2), called="odd")], R(2)))
    return file.save(path)


def convolutions(path, depth, is_quantized):
    main = (file := File()).graph()
    source = bytes_(-1, 8, 8, 16) if is_quantized else x(-1, 8, 8, 16)
    tensor = main.tensor(source, "image")
    for _ in range(depth):
        kernel = quantized(16, 3, 3, 16)
        kernel.scale /= 6
        weights = [kernel, bias_for(kernel, source)] if is_quantized else [w(16, 3, 3, 16), w(16)]
        result = R(4, "int8", source.scale, source.zero) if is_quantized else R(4)
        tensor = main.op("CONV_2D", [tensor, *weights], result, "Conv2D", strideW=1, strideH=1)
        tensor = main.op("ADD", [tensor, tensor], result, "Add", fusedActivationFunction=2)
    main.returns(tensor)
    return file.save(path)


def test_it_is_proved_without_any_runtime(tmp_path, monkeypatch):
    absent, is_installed = ("ai_edge_litert", "tensorflow"), packages.is_installed
    monkeypatch.setattr(packages, "is_installed", lambda m: m not in absent and is_installed(m))
    (finding,) = dltypes.check(CASES["RESHAPE 1"]().save(tmp_path / "m.tflite")).findings
    assert (finding.code, finding.confirmed) == ("frozen-dim", False)


def test_an_output_that_is_declared_falsely_is_found(tmp_path):
    main = (file := File()).graph()
    main.returns(main.op("TILE", [x(2, 3), [2, 1]], R(2, sizes=[2, 3])))
    (finding,) = dltypes.check(file.save(tmp_path / "m.tflite")).findings
    assert (finding.code, finding.confirmed) == ("false-declaration", True)


def test_a_graph_that_never_runs_is_confirmed(tmp_path):
    main = (file := File()).graph()
    main.returns(main.op("ADD", [x(2, 3), w(4)], R(2), called="sum"))
    (finding,) = dltypes.check(file.save(tmp_path / "m.tflite")).findings
    assert (finding.code, finding.where, finding.confirmed) == ("shape-conflict", "sum", True)


@pytest.mark.parametrize(("op", "said"), [("Unheard", "custom op Unheard"), ("FlexErf", "Erf")])
def test_a_custom_op_is_unchecked_unsupported_and_not_converted(op, said, tmp_path):
    path = with_custom_op(tmp_path / "m.tflite", op)
    report = dltypes.check(path)
    assert {f.code for f in report.findings} == {"graph-unchecked", "runtime-unsupported"}
    report = dltypes.check(path, target="litert")
    assert [(f.code, f.where) for f in report.errors] == [("target-unsupported", "odd")]
    assert said in report.errors[0].message
    with pytest.raises(dltypes.ConversionError, match=f"the custom op {op} at `odd`"):
        dltypes.convert_model(path, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_the_target_litert_needs_no_tensorflow_for_its_own_files(tmp_path, monkeypatch):
    is_installed = packages.is_installed
    monkeypatch.setattr(packages, "is_installed", lambda m: m != "tensorflow" and is_installed(m))
    path = convolutions(tmp_path / "m.tflite", 1, False)
    report = dltypes.check(path, target=["litert", "onnxruntime-cpu"])
    assert [target.verdict for target in report.models[0].targets] == ["supported"] * 2


@pytest.mark.parametrize("is_quantized", [False, True])
def test_it_converts_to_onnx_with_its_quantization_and_two_transposes(is_quantized, tmp_path):
    path, result = convolutions(tmp_path / "m.tflite", 3, is_quantized), tmp_path / "m.onnx"
    made = dltypes.convert_model(path, result)
    assert made.report.models[0].verdict == "tested"
    assert made.signature.inputs["image"].quantization == (
        dltypes.signature(path).inputs["image"].quantization
    )
    assert [node.op_type for node in onnx.load(result).graph.node].count("Transpose") == 2
    image = np.random.default_rng(0).uniform(-100, 100, (5, 8, 8, 16))
    feeds = {"image": image.astype("i1") if is_quantized else image.astype("f4") / 100}
    with LiteRT() as litert:
        (expected,) = litert.run(path, feeds)
    (actual,) = onnxruntime.InferenceSession(result).run(None, feeds)
    assert np.abs(actual.astype(float) - expected).mean() < (0.1 if is_quantized else 1e-4)


def test_a_quantized_model_that_is_converted_wrongly_is_refused(tmp_path):
    """LiteRT copies the bytes of a RESHAPE, whatever the scales say."""
    main = (file := File()).graph()
    main.returns(main.op("RESHAPE", [bytes_(4, 8), [-1]], R(1, "int8", 0.03, 9)))
    with pytest.raises(dltypes.ConversionError) as raised:
        dltypes.convert_model(file.save(tmp_path / "m.tflite"), tmp_path / "m.onnx")
    assert raised.value.report.errors[0].code == "output-mismatch"


def test_state_that_lasts_between_calls_is_never_dropped_silently(tmp_path):
    sequence = CASES["UNIDIRECTIONAL_SEQUENCE_RNN 0"]().save(tmp_path / "whole.tflite")
    made = dltypes.convert_model(
        sequence, tmp_path / "whole.onnx", inputs={"t0_0": "float32[2, steps, 3]"}
    )
    assert "reset-state" in [finding.code for finding in made.report.findings]
    for name in ("SVDF 0", "ASSIGN_VARIABLE 0"):
        with pytest.raises(dltypes.ConversionError) as raised:
            dltypes.convert_model(CASES[name]().save(tmp_path / "m.tflite"), tmp_path / "m.onnx")
        assert raised.value.report.errors[0].code == "lost-state"


@pytest.mark.parametrize("blocks", [[1, 0, 2], [1, 0, -1], [1, 0]])
def test_a_sparse_weight_with_wrong_indices_is_reported_as_damage(blocks, run, tmp_path):
    file = CASES["DENSIFY 0"]()
    (sparse,) = (tensor for tensor in file.model.subgraphs[0].tensors if tensor.sparsity)
    sparse.sparsity.dimMetadata[1].arrayIndices.values = blocks
    path = file.save(tmp_path / "m.tflite")
    with pytest.raises(dltypes.DLTypesError, match="the indices of the sparse weight"):
        dltypes.convert_model(path, tmp_path / "m.onnx", verify=False)
    result = run("check", path)
    assert "the indices of the sparse weight" in result.stdout + result.stderr


def test_a_damaged_graph_gives_a_finding_or_an_error_of_ours(tmp_path, sample_size):
    from dltypes.core.signature import name_anonymous_dims
    from dltypes.files import read_signatures
    from dltypes.inference.translations import prove_translation
    from dltypes_litert.sources import open_provable

    random, path, proved = np.random.default_rng(0), tmp_path / "m.tflite", 0
    for name in random.choice(list(CASES), sample_size(300, 10_000)):
        data = bytearray(CASES[name]().save(path).read_bytes())
        for place in random.integers(8, len(data), 2):
            data[place] = random.choice([0, 1, 2, 127, 255])
        path.write_bytes(data)
        try:
            signature = name_anonymous_dims(read_signatures(path)[0])
            with open_provable(path, signature, False) as source:
                proved += prove_translation(source.translation(), signature, ()).is_whole
        except dltypes.DLTypesError:
            continue
    assert proved
