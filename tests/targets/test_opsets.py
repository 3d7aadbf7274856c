"""`convert --opset` and `--target`. The oracle is the source, in ONNX Runtime or in NumPy."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from dltypes import ConversionError, DLTypesError, check, convert_model
from tests.support.graphs import parsed
from tests.support.releases import since

ROWS = "float[n, 4] x"
X = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
OLD = "onnxruntime-cpu@1.16"


def outputs(model, **feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source).run(None, feeds)


def versions(model):
    return model.ir_version, {entry.domain: entry.version for entry in model.opset_import}


def ops(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return {node.op_type for node in graph.node}.union(*map(ops, inner))


def converted(model, **options):
    return convert_model(model, to="onnx", **options).model


def assert_alike(source, result, **feeds):
    onnx.checker.check_model(result, full_check=True)
    for want, have in zip(outputs(source, **feeds), outputs(result, **feeds), strict=True):
        np.testing.assert_allclose(have, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (17, 8), (25, 13)])
@since("onnx", "1.20", "opset 25")
def test_newer_ops_are_expanded_and_the_ir_version_is_the_lowest(opset, ir_version):
    source = parsed(
        ROWS,
        """a = Gelu(x) b = RMSNormalization(a, W(4)) c = LayerNormalization(b, W(4), W(4))
        p = Pad(c, [1, 1], 0.5, [0]) d, e = Split<axis = 0, num_outputs = 2>(p)
        s = Softmax<axis = 0>(d) y = ReduceMax(s, [1])""",
    )
    result = converted(source, opset=opset)
    assert versions(result) == (ir_version, {"": opset})
    assert_alike(source, result, x=X)


def test_subgraphs_functions_and_external_weights_are_converted_too(tmp_path, run):
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g (float[n, 4] x, bool c) => (float[n, 1] y) {
            h = MatMul(x, w)
            y = If(c) <then_branch = a () => (float[n, 1] p) { p = local.Pool<keep = 1>(h) },
                       else_branch = b () => (float[n, 1] p) { q = Gelu(h) p = local.Pool(q) }>
        }
        <domain: "local", opset_import: ["" : 21]> Pool <keep: int = 1> (a) => (b) {
            axes = Constant<value_ints = [1]>()
            g = Gelu<approximate = "tanh">(a)
            b = ReduceMean<keepdims: int = @keep>(g, axes)
        }""")
    weight = np.random.default_rng(1).normal(size=(4, 512)).astype("f4")
    source.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "out").mkdir()
    done = run("convert", tmp_path / "m.onnx", path := tmp_path / "out" / "o.onnx", "--opset", 17)
    assert done.exit_code == 0, done.output
    assert {file.name for file in path.parent.iterdir()} == {"o.onnx", "o.onnx.data"}
    result = onnx.load(path)
    assert versions(result) == (8, {"": 17})
    assert not result.functions
    for c in (True, False):
        assert_alike(str(tmp_path / "m.onnx"), result, x=X, c=np.array(c))


def test_sizes_that_change_in_a_loop_are_not_taken_for_constants():
    body = """body = b (int64 i, bool go, float[?] v) => (bool on, float[?] w) {
        on = Identity(go)
        s, t = Split<num_outputs = 2>(v)
        w = Concat<axis = 0>(t, v, s) }"""
    source = parsed("float[3] x", f"y = Loop(3, , x) <{body}>", "float[?] y", opset=18)
    assert_alike(source, converted(source, opset=12), x=X[:, 0].copy())


def test_a_reshape_keeps_its_meaning_for_an_empty_cache():
    body = """s = Shape<end = 2>(x) t = Gather(s, [1, 0]) y = Reshape<allowzero = 1>(x, t)"""
    source = parsed("float[3, past] x", body, opset=20)
    result = converted(source, opset=13, require="past >= 0")
    for past in (0, 2):
        assert_alike(source, result, x=X[:, :past].copy())
    assert ops(converted(source, opset=13).graph).isdisjoint({"Not", "Equal"})


def test_packed_and_blocked_weights_become_older_forms():
    source = parsed(
        ROWS, "w = DequantizeLinear<axis = 0, block_size = 2>(q, W(2, 3)) y = MatMul(x, w)"
    )
    source.graph.initializer.append(
        onnx.helper.make_tensor("q", TensorProto.INT4, [4, 3], range(-6, 6))
    )
    result = converted(source, target=OLD)
    assert versions(result) == (9, {"": 19})
    assert TensorProto.INT4 not in {tensor.data_type for tensor in result.graph.initializer}
    assert_alike(source, result, x=X)


@since("onnx", "1.24", "opset 29")
def test_a_source_that_the_installed_runtime_cannot_load_is_still_verified():
    for body, expected in (("y = Relu(x)", np.maximum(X, 0)), ("y = Expm1(x)", np.expm1(X))):
        source = parsed(ROWS, body, opset=29)
        with pytest.raises(Exception, match="opset"):
            outputs(source, x=X)
        conversion = convert_model(source, to="onnx", target=OLD)
        assert conversion.report.models[0].verdict == "tested"
        np.testing.assert_allclose(outputs(conversion.model, x=X)[0], expected, rtol=1e-6)


def test_what_cannot_be_lowered_is_refused_with_its_node_and_nothing_is_written(tmp_path):
    body = 'a = Relu(x) y = Resize<mode = "linear", antialias = 1>(a, , , [1, 1, 2, 2])'
    with pytest.raises(ConversionError) as caught:
        convert_model(parsed("float[1, 1, 4, 4] x", body), tmp_path / "o.onnx", opset=17)
    (finding,) = caught.value.report.errors
    assert (finding.code, finding.where) == ("opset-unsupported", "Resize_y")
    assert "`antialias`" in finding.message
    assert "--opset 18" in finding.hint
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("target", "dtype", "body", "expected"),
    [
        (OLD, "int16", "c = Less(x, x) y = Where(c, x, x)", lambda x: x),
        (OLD, "uint8", "y = Mul(x, x)", lambda x: x * x),
        (OLD, "int64", "y = Relu(x)", lambda x: np.maximum(x, 0)),
        (OLD, "bool", "y = ReduceMax<keepdims = 0>(x, [1])", lambda x: x.any(1)),
        ("tensorrt@10.1", "uint8", "y = Max(x, x)", lambda x: x),
    ],
)
def test_a_dtype_with_no_kernel_is_computed_in_one_that_is_exact(target, dtype, body, expected):
    source = parsed(f"{dtype}[3, 4] x", body, opset=20)
    assert not check(source, target=target).ok
    result = converted(source, target=target)
    assert check(result, target=target).ok
    x = (X * 100).astype("i8").astype(dtype)
    np.testing.assert_array_equal(outputs(result, x=x)[0], expected(x), strict=True)


def test_a_node_with_no_exact_equivalent_is_refused_for_the_target():
    with pytest.raises(ConversionError) as caught:
        converted(parsed("float[2, 2] x", "y = Det(x)"), target="tensorrt@8.6.1")
    (finding,) = caught.value.report.errors
    assert (finding.code, finding.where) == ("target-unsupported", "Det_y")
    assert finding.target == "tensorrt@8.6"


def test_axes_are_folded_for_a_parser_that_wants_constants():
    source = parsed("float[3, 4] x", "a = Concat<axis = 0>([0], [1]) y = ReduceSum(x, a)", opset=18)
    assert not check(source, target="tensorrt@10.1").ok
    result = converted(source, target="tensorrt@10.1")
    assert ops(result.graph) == {"Constant", "ReduceSum"}
    assert_alike(source, result, x=X)


def test_the_opset_is_one_at_which_the_release_has_its_cuda_kernels():
    source = parsed("float[1, 1, 4, 4] x", "y = Resize(x, , , [1, 1, 8, 8])", opset=19)
    target = "onnxruntime-cuda@1.20"
    assert [f.code for f in check(source, target=target).findings] == ["cpu-fallback"]
    assert check(converted(source, target=target), target=target).findings == ()


def test_a_change_of_precision_stays_within_the_opset():
    source = parsed("float[n, 2, 6] x", "a = Conv(x, W(2, 2, 3)) y = Gelu(a)", opset=20)
    data = {"x": np.random.default_rng(0).random((32, 2, 6), "f4")}
    conversion = convert_model(source, to="onnx", dtype="bfloat16", target=OLD, data=data)
    assert versions(conversion.model)[1][""] <= 19
    assert check(conversion.model, target=OLD).ok
    assert TensorProto.BFLOAT16 in {t.data_type for t in conversion.model.graph.initializer}
    np.testing.assert_allclose(outputs(conversion.model, **data), outputs(source, **data), 0.05)


def test_a_form_that_one_release_does_not_load_is_avoided():
    source = parsed("float16[n, 4] x", "y = Softmax(x)", opset=19)
    assert versions(converted(source, target=OLD)) == (8, {"": 17})
    assert versions(converted(source, target="onnxruntime-cpu@1.17")) == (9, {"": 19})


def test_the_command_reports_the_target(tmp_path, run):
    onnx.save(parsed(ROWS, "y = Gelu(x)"), source := tmp_path / "m.onnx")
    refused = run("check", source, "--target", "onnxruntime-cpu@1.16.1")
    assert refused.exit_code == 1
    assert f"`--target {OLD}`" in refused.stdout
    done = run("convert", source, tmp_path / "a.onnx", "--target", OLD)
    assert "target onnxruntime-cpu 1.16.3: supported" in done.stdout
    done = run("convert", source, tmp_path / "b.onnx", "--target", OLD, "--format", "json")
    (result,) = json.loads(done.stdout)["models"][0]["targets"]
    assert (result["name"], result["verdict"]) == (OLD, "supported")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opset": 7}, "from 11 to"),
        ({"opset": "17"}, "cannot write opset '17'"),
        ({"opset": 21, "target": OLD}, "up to 19"),
        ({"opset": 17, "to": "torch"}, "about an ONNX file"),
        ({"target": "litert"}, "--to litert"),
        ({"target": [OLD, "tensorrt"]}, "one target"),
        ({"target": "tensorrt@9.3"}, "name 8.6"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(options, words):
    with pytest.raises(DLTypesError, match=words):
        convert_model(parsed(ROWS, "y = Relu(x)"), **{"to": "onnx"} | options)
