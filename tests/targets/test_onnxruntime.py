"""The verdicts for ONNX Runtime. For the CPU, the oracle is a session of the runtime itself."""

import random
import re
import runpy
from pathlib import Path

import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import dltypes_onnx.providers as targets
from dltypes import DLTypesError, check
from dltypes.checking import confirm
from dltypes.core.signature import name_anonymous_dims
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.formats.onnx.reader import read_model
from dltypes.formats.protobuf import Message
from dltypes_onnx.providers import kernels
from tests.support.graphs import parsed
from tests.support.node_cases import node_cases
from tests.support.releases import since

ROOT = Path(__file__).parents[2]
CPU, CUDA = "onnxruntime-cpu", "onnxruntime-cuda"


def load_failure(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:
        return repr(error)
    return None


def loads(model):
    return load_failure(model) is None


def by_registry(model, build):
    """Without the session that `check` also makes."""
    message = Message(model.SerializeToString())
    signature = name_anonymous_dims(read_model(message))
    return targets.on_cpu(read_graph_model(message, None), signature, build).findings


def retyped(model, code):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    floats = [p for p in model.graph.input if p.type.tensor_type.elem_type == TensorProto.FLOAT]
    for port in floats:
        port.type.tensor_type.elem_type = code
    for port in model.graph.output:
        port.type.Clear()
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    return model if floats else None


def found(model, target):
    return [(f.code, f.where) for f in check(model, target=target).findings if f.target]


@pytest.mark.parametrize("dtype", [None, "FLOAT16", "BFLOAT16", "DOUBLE", "INT32"])
def test_the_registry_alone_agrees_with_a_session_on_the_node_tests(dtype, sample_size):
    cases = random.Random(0).sample(node_cases(), sample_size(200, len(node_cases())))
    models = {
        case.name: model
        for case in cases
        if (model := retyped(case.model, getattr(TensorProto, dtype)) if dtype else case.model)
    }
    build = kernels.installed()
    failures = {name: load_failure(model) for name, model in models.items()}
    assert {failure is None for failure in failures.values()} == {True, False}
    # Which locales there are depends on the machine.
    failing = {name for name, failure in failures.items() if failure and "locale" not in failure}
    refused = {
        name
        for name, model in models.items()
        if any(finding.severity == "error" for finding in by_registry(model, build))
    }
    assert refused == failing


@pytest.mark.full
def test_check_agrees_with_a_session_on_a_sample_of_the_node_tests():
    for case in random.Random(1).sample(node_cases(), 100):
        (result,) = check(case.model, target=CPU).models[0].targets
        assert (result.verdict == "supported") == loads(case.model), case.name


def nested():
    """Erf has no float64 kernel. One is in a branch that no input takes, and one in a function."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (double[n] x, float[n] f, int64 steps) => (double[n] y, float[n] z) {
            top = Erf(x)
            one = Size(x)
            always = Cast<to = 9>(one)
            chosen = If(always) <
                then_branch = a () => (double[n] kept) { kept = Abs(top) },
                else_branch = b () => (double[n] other) { other = Erf(top) }>
            looped = Loop(steps, always, chosen) <
                body = c (int64 i, bool go, double[n] v) => (bool on, double[n] w) {
                    on = Identity(go)
                    w = Erf(v)
                }>
            y = local.Wrap(looped)
            z = local.Wrap(f)
        }
        <domain: "local", opset_import: ["" : 18]> Wrap (a) => (b) { b = Erf(a) }""")
    assert not loads(model)
    return model


def test_every_node_is_listed_with_its_op_opset_dtype_and_remedy():
    report = check(nested(), target=CPU)
    assert [f.where for f in report.errors] == [
        "Erf -> top",
        "Erf -> other",
        "Erf -> w",
        "Wrap -> y/Erf -> b",
    ]
    for finding in report.errors:
        assert finding.message.endswith("has no CPU kernel for Erf on float64 at opset 18")
        assert (finding.code, finding.target) == ("target-unsupported", CPU)
        assert "float32" in finding.hint
    (result,) = report.models[0].targets
    assert (result.verdict, result.version) == ("unsupported", onnxruntime.__version__)


def test_a_target_takes_the_place_of_the_warning_about_the_installed_runtime():
    model = parsed("double[1, 1, 4] x", "y = Conv(x, x)", opset=18)
    assert [f.code for f in check(model).findings] == ["runtime-unsupported"]
    assert [f.code for f in check(model, target=CPU).findings] == ["target-unsupported"]
    assert check(model, target=CUDA).findings == ()


@since("onnxruntime", "1.32", "its own kernels")
def test_the_opset_that_a_remedy_names_does_load():
    def swish(opset):
        return parsed("float[n] x", "y = Swish(x)", opset=opset)

    (finding,) = by_registry(swish(28), None)
    assert not loads(swish(28))
    assert loads(swish(int(re.match(r"convert with `--opset (\d+)`", finding.hint)[1])))


def test_the_other_branch_of_a_constant_condition_is_not_loaded():
    model = parsed(
        "double[n] x",
        """c = Constant<value = bool {1}>()
        y = If(c) <then_branch = a () => (double[n] p) { p = Abs(x) },
                   else_branch = b () => (double[n] q) { q = Atanh(x) }>""",
    )
    assert loads(model)
    assert by_registry(model, None) == found(model, CUDA) == []


@since("onnxruntime", "1.32", "its own kernels")
def test_a_session_has_the_last_word_in_both_directions():
    # The optimiser drops a Dropout, and only a kernel itself knows the modes that it lacks.
    dropped = parsed("bfloat16[n] x", "a = Dropout(x) y = Shape(a)")
    refused = parsed("float[1, 1, 2, 2] x", 'y = DepthToSpace<blocksize = 1, mode = "odd">(x)')
    assert (loads(dropped), loads(refused)) == (True, False)
    assert (len(by_registry(dropped, None)), by_registry(refused, None)) == (1, [])
    assert found(dropped, CPU) == []
    assert found(refused, CPU) == [("target-unsupported", None)]


def test_dtypes_are_followed_through_the_runtimes_own_ops():
    model = parsed("float[n] x", "a = com.microsoft.QuickGelu(x) b = Cast<to = 11>(a) y = Erf(b)")
    inverse = parsed("double[2, 2] x", "a = com.microsoft.Inverse(x) y = Erf(a)")
    for each in (model, inverse):
        assert not loads(each)
        assert [f.where for f in by_registry(each, None)] == ["Erf_y"]


def test_an_opset_beyond_the_runtime_is_one_finding():
    model = parsed("float[n] x", "a = Relu(x) y = Relu(a)", opset=29)
    assert not loads(model)
    (finding,) = check(model, target=CUDA).errors
    assert finding.hint == "run `dltypes convert` with `--target onnxruntime-cuda@1.32`"


def test_cuda_lists_what_falls_back_and_what_runs_nowhere():
    model = parsed(
        "float[n, 2, 2] x, double[n] d",
        "a = Relu(x) b = Det(a) c = Atanh(d) e = local.Mystery(b) y = Cast<to = 1>(c)",
        opset=18,
    )
    report = check(model, target=CUDA)
    assert [(f.code, f.where) for f in report.findings if f.target] == [
        ("target-unsupported", "Atanh_c"),
        ("target-unsupported", "Mystery_e"),
        ("cpu-fallback", "Det_b"),
    ]
    assert all("ONNX Runtime 1.32.0" in f.message for f in report.findings if f.target)


def test_cuda_raises_no_alarm_for_arithmetic_on_shapes_or_for_constants():
    def angle(name):
        return f"u = Cast<to = 1>({name}) m = Atan(u)"

    body = f"s = Shape(x) {angle('s')} k = Det(W(3, 2, 2)) y = Add(x, k)"
    assert found(parsed("float[n, 3] x", body, opset=18), CUDA) == []
    fallback = [("cpu-fallback", "Atan_m")]
    assert found(parsed("int64[2] x", angle("x"), opset=18), CUDA) == fallback
    # It comes from a shape alone, but it is as large as the input.
    large = f"s = Shape(x) a = ConstantOfShape(s) {angle('a')}"
    assert found(parsed("float[n, 3] x", large, opset=18), CUDA) == fallback


@pytest.mark.parametrize(
    ("body", "form"),
    [
        ("y = ArgMax<select_last_index = 1>(x)", "`select_last_index`"),
        ("y = ConvTranspose<pads = [0, 1]>(x, W(2, 2, 3))", "uneven `pads`"),
        ("y = GRU<hidden_size = 1>(x, W(1, 3, 4), W(1, 3, 1))", "`linear_before_reset` off"),
        ("y = GRU<hidden_size = 1, linear_before_reset = 1>(x, W(1, 3, 4), W(1, 3, 1))", None),
    ],
)
def test_cuda_passes_some_forms_of_its_own_ops_to_the_cpu(body, form):
    report = check(parsed("float[1, 2, 4] x", body, opset=18), target=CUDA)
    assert [form in f.message for f in report.findings] == [True] * bool(form)
    assert report.ok


@since("onnxruntime", "1.32", "its own kernels")
def test_the_stored_cpu_kernels_are_those_of_the_installed_version():
    def merged(build):
        found = {}
        for (domain, op), own in build.cpu.items():
            for k in own if domain in ("", "ai.onnx.ml", "com.microsoft") else ():
                for name, types in k.types.items():
                    found.setdefault((domain, op, k.first, k.last, name), set()).update(types)
        return found

    stored = kernels.stored(onnxruntime.__version__.rpartition(".")[0])
    assert stored.version == onnxruntime.__version__
    assert merged(stored) == merged(kernels.installed())


def test_the_script_joins_kernels_only_where_that_adds_no_pair_of_dtypes():
    def cast(source, result):
        return [
            "",
            "Cast",
            13,
            18,
            {"T1": [f"tensor({source})"], "T2": [f"tensor({result})"]},
            None,
        ]

    odd = ["com.microsoft", "Odd", 1, 2**31 - 1, {"T": ["seq(tensor(float))"]}, [["T", "x(y)"], []]]
    listed = [cast("float", "uint8"), cast("float", "int8"), cast("uint8", "float"), odd]
    script = runpy.run_path(str(ROOT / "scripts" / "onnxruntime_kernels.py"))
    assert set(script["kernel_rows"]("cuda", listed)) == {
        f"cuda Cast 13-18 T1=2,T2={1 << TensorProto.UINT8 | 1 << TensorProto.INT8:x}",
        "cuda Cast 13-18 T1=4,T2=2",
        "cuda com.microsoft:Odd 1 T=0/2 T,- -",
    }


def test_a_runtime_that_aborts_is_a_finding(tmp_path, run):
    """The lowest int32 over -1 traps. It is computed from the input, so it is not folded."""
    model = parsed(
        "int32[n] x",
        """low = Constant<value = int32 {-2147483648}>()
        a = Mul(x, low) b = Neg(x) q = Div(a, b) y = Reshape(q, [4])""",
    )
    onnx.save(model, tmp_path / "m.onnx")
    result = run("check", tmp_path / "m.onnx")
    assert result.exit_code == 1
    assert "error[frozen-dim]" in result.stdout
    assert "warning[runtime-aborted]" in result.stdout
    assert "SIGFPE" in result.stdout


def test_a_model_too_large_for_a_session_is_judged_by_the_registry(monkeypatch):
    monkeypatch.setattr(confirm, "MAX_NODES", 0)
    model = parsed("double[n] x", "y = Erf(x)")
    assert found(model, CPU) == [("target-unsupported", "Erf_y")]


def test_a_map_is_unchecked_and_raises_no_alarm():
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0])
    model = parsed("float[n, 1] x", "y = Relu(x)")
    model.graph.node[0].CopyFrom(node)
    assert loads(model)
    assert check(model, target=CUDA).ok


@pytest.mark.parametrize(
    ("target", "hint"), [("trt", "`tensorrt`"), (["litert", 3], "the targets are"), (3, "tvm")]
)
def test_an_unknown_target_is_refused_with_the_known_ones(target, hint):
    with pytest.raises(DLTypesError, match=hint):
        check(parsed("float[n] x", "y = Relu(x)"), target=target)


def test_the_tables_need_no_other_package(tmp_path, run_without):
    onnx.save(parsed("float[2, 2] x", "y = Det(x)", opset=18), path := tmp_path / "m.onnx")
    hidden = ["numpy", "ml_dtypes", "onnx", "onnxruntime"]
    result = run_without(hidden, "check", path, "--target", CUDA, "--target", "tensorrt")
    assert (result.returncode, result.stderr) == (1, "")
    assert "supported, with 1 node on the CPU" in result.stdout
    result = run_without(hidden, "check", path, "--target", CPU)
    assert (result.returncode, "pip install onnxruntime" in result.stderr) == (2, True)
