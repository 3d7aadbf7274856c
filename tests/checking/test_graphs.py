"""What `check` says of an ONNX graph. Each broken model has a healthy twin."""

import json
import random

import jax
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from dltypes import DLTypesError, check, signature
from dltypes.checking import confirm
from dltypes.inference import facts
from tests.inference.test_ops import EXACT
from tests.support.graphs import parsed
from tests.support.models import module
from tests.support.proofs import prove

TOKENS, ROWS = "float[batch, seq, 4] x", "float[batch, 4] x"
CAPPED = "s = Shape<start=1, end=2>(x) p = Slice(W(12, 4), [0], s) y = Add(x, p)"
HALVED = "{0}d = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>({0}) "
DOUBLED = "{0}u = Resize({1}, , [1.0, 1.0, 2.0, 2.0]) {0}c = Concat<axis=1>({0}, {0}u) "
UNET = "".join(map(HALVED.format, ("x", "xd", "xdd"))) + "".join(
    DOUBLED.format(*pair) for pair in (("xdd", "xddd"), ("xd", "xddc"), ("x", "xdc"))
)


def found(model, **options):
    return [(f.code, f.where, f.witness, f.confirmed) for f in check(model, **options).findings]


@pytest.mark.parametrize(
    ("inputs", "body", "code", "where", "limits", "witness"),
    [
        (ROWS, "y = Reshape(x, [1, 4])", "frozen-dim", "Reshape_y", ["batch == 1"], [2]),
        (TOKENS, "y = Add(x, W(7, 4))", "frozen-dim", "Add_y", ["seq == 1 or seq == 7"], [1, 2]),
        (TOKENS, "y = Reshape(x, [2, 8, 4])", "frozen-dim", "Reshape_y", ["batch*seq == 16"], [1, 1]),
        (TOKENS, CAPPED, "hidden-limit", "Add_y", ["seq <= 12"], [1, 13]),
        (TOKENS, "y, i = TopK<axis=1>(x, [5])", "hidden-limit", "TopK_y", ["seq >= 5"], [1, 1]),
        ("float[1, 1, h, 8] x", UNET, "hidden-limit", "Concat_xddc", ["h % 8 == 0"], [1]),
        ("float[?, 4] x, float[?, 2] z", "y = Concat<axis=1>(x, z)", "hidden-tie", "Concat_y",
         ["x_0 == z_0"], [1, 2]),
        ("float[seq] x, float[past] p, float[total, 2] m",
         "k = Concat<axis=0>(p, x) y = MatMul(k, m)", "hidden-tie", "MatMul_y",
         ["total == past + seq"], [1, 1, 1]),
        (ROWS, "y = MatMul(x, W(3, 2))", "shape-conflict", "MatMul_y", ["False"], [1]),
        (ROWS, "a = Reshape(x, [2, 4]) y = Reshape(x, [3, 4])", "shape-conflict", "Reshape_y", ["False"], [2]),
    ],
)  # fmt: skip
def test_a_limit_names_its_node_and_the_smallest_input(inputs, body, code, where, limits, witness):
    report = check(parsed(inputs, body), strict=True)
    (finding,) = report.findings
    assert (finding.code, finding.where, finding.confirmed) == (code, where, True)
    assert list(finding.witness.values()) == witness and not report.ok
    assert list(report.models[0].constraints) == limits
    assert code == "shape-conflict" or all(limit in finding.message for limit in limits)


@pytest.mark.parametrize(
    ("inputs", "body", "outputs"),
    [
        (ROWS, "y = Reshape(x, [-1, 2, 2])", "float[batch, 2, 2] y"),
        (TOKENS, "y = Concat<axis=1>(x, x)", 'float[batch, "2*seq", 4] y'),
        (TOKENS, f"y = Slice(x, [0], [{2**31 - 1}], [1])", "float[batch, seq, 4] y"),
        (TOKENS, "y = Slice(x, [0], [512], [1])", "float[batch, kept, 4] y"),
        ("float[1, 1, h] x", "y = MaxPool<kernel_shape=[2], strides=[2]>(x)", 'float[1, 1, "h//2"] y'),
        (ROWS, "n = Size(x) d = Cast<to=11>(n) r = Sqrt(d) f = Cast<to=1>(r) y = Div(x, f)", None),
        ("double[n] x", "y = Add(x, x)", "double[n] y"),
        ("float[n] x", "y = Relu(x) z = Tile(x, [2])", "float[Reluy_dim_0] y, float[Reluy_dim_0] z"),
    ],
)  # fmt: skip
def test_a_healthy_graph_is_proved(inputs, body, outputs):
    report = check(parsed(inputs, body, outputs))
    assert (report.findings, report.models[0].verdict) == ((), "proved")
    assert len(set(report.models[0].coverage.values())) == 1


def test_one_cause_is_one_finding():
    layers = " ".join(f"v{i + 1} = Reshape(v{i}, [0, 7, 4])" for i in range(30))
    assert found(parsed("float[b, n, 4] v0", layers)) == [
        ("frozen-dim", "Reshape_v1", {"b": 1, "n": 1}, True)
    ]
    (finding,) = check(parsed("float[1, 1, h, w] x", UNET)).findings
    assert "h % 8 == 0 and w % 8 == 0" in finding.message
    mixed = " ".join(f"v{i + 1} = Add(v{i}, W(4))" for i in range(30))
    (finding,) = check(parsed("float16[4] v0", mixed)).findings
    assert (finding.code, finding.where) == (
        "mixed-types",
        "Add_v1",
    ) and "30 nodes" in finding.message


@pytest.mark.parametrize(
    ("body", "outputs", "message", "seq"),
    [
        ("y = Concat<axis=1>(x, x)", "float[batch, seq, 4] y", "gives `2*seq`", 1),
        ("y = Slice(x, [0], [9], [1])", "float[batch, seq, 4] y", "gives `min(seq, 9)`", 10),
        ("y = Relu(x)", "float[batch, 1, 4] y", "gives `seq`", 2),
        ("y = ReduceSum<keepdims=0>(x, [1])", "float[batch, 1, 4] y", "gives float32[batch, 4]", 1),
        ("z = Relu(x) y = Tile(x, [1, 2, 1])", "float[batch, n, 4] z, float[batch, n, 4] y", "elsewhere", 1),
    ],
)  # fmt: skip
def test_a_false_output_shape_is_found_though_nothing_raises(body, outputs, message, seq):
    (finding,) = check(parsed(TOKENS, body, outputs)).findings
    assert (finding.code, finding.where, finding.witness["seq"]) == ("false-declaration", "y", seq)
    assert message in finding.message and finding.confirmed


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "opset", "code", "where", "text"),
    [
        ("float16[4] x", "y = Add(x, W(4))", "float16[4] y", 18, "mixed-types", "Add_y", "float32"),
        ("float16[4] x, bool[4] m", "c = Cast<to=1>(m) y = Mul(x, c)", None, 18, "stale-cast", "Cast_c", "to float16"),
        ("int32[4] x", "y = Cast<to=1>(x)", "float16[4] y", 18, "stale-cast", "Cast_y", "to float16"),
        (ROWS, "y = Relu(x)", "int64[batch, 4] y", 18, "false-declaration", "Relu_y", "as float32"),
        ("bfloat16[1, 1, 4] x", "y = Conv(x, x)", None, 18, "unsupported-dtype", "Conv_y", "opset 22"),
        (ROWS, "y = Erfc(x)", None, 18, "invalid-graph", "Erfc_y", "no op Erfc"),
        (ROWS, "y = Gelu(x)", None, 18, "invalid-graph", "Gelu_y", "opset 20"),
        (ROWS, "y = ReduceMax(x, [0])", None, 17, "invalid-graph", "ReduceMax_y", "2 inputs"),
        (ROWS, "y = Add(x, gone)", None, 18, "invalid-graph", "Add_y", "`gone`"),
        (ROWS, "y = Relu(x)", None, 99, "too-new", None, "opset 99"),
        (ROWS, "d = Cast<to=11>(x) e = Mul(d, d) y = Cast<to=1>(e)", None, 18, "float64", "Cast_d", "float32"),
        ("double[1, 1, 4] x", "y = Conv(x, x)", None, 18, "runtime-unsupported", None, "Conv_y"),
    ],
)  # fmt: skip
def test_a_fault_that_no_size_decides(inputs, body, outputs, opset, code, where, text):
    (finding,) = check(parsed(inputs, body, outputs, opset)).findings
    assert (finding.code, finding.where) == (code, where)
    assert text in f"{finding.message} {finding.hint}"


def test_a_new_ir_version_and_a_short_weight():
    new, short = parsed(ROWS, "y = Relu(x)"), parsed(ROWS, "y = Add(x, W(4))")
    new.ir_version, short.graph.initializer[0].raw_data = 99, b"1234"
    assert [f[0] for f in found(new) + found(short)] == ["too-new", "missing-weights"]


def test_what_is_not_understood_is_unchecked_and_raises_no_alarm():
    model = parsed(TOKENS, "z = local.Mystery(x) y = Reshape(z, [7, 4])", "float[7, 4] y")
    model.graph.value_info.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, [1, 2, 3]))
    report = check(model)
    assert [f.code for f in report.findings] == ["runtime-unsupported", "graph-unchecked"]
    assert (report.ok, report.models[0].verdict) == (True, "unchecked")
    assert report.models[0].coverage == {"tensors": 2, "resolved": 1}
    assert [f[0] for f in found(parsed("float[] x", "y = Relu(x)"))] == ["graph-unchecked"]


def test_a_need_that_values_decide_is_a_note():
    report = check(parsed("float[n] x", "i = NonZero(x) y = Reshape(i, [3])"), strict=True)
    assert report.ok and [f.code for f in report.findings] == ["value-dependent"]
    assert report.models[0].coverage == {"tensors": 2, "resolved": 2}


def test_past_its_budget_the_solver_answers_unknown(monkeypatch):
    monkeypatch.setattr(
        "dltypes.inference.engine.Allowance", lambda: facts.Allowance(solver_steps=0)
    )
    report = check(parsed(TOKENS, CAPPED))
    assert report.models[0].verdict == "unchecked" and "budget" in report.findings[0].message


def test_dozens_of_dims_that_broadcast_together_are_given_up_on():
    inputs = ", ".join(f"float[n{i}] x{i}" for i in range(40))
    body = " ".join(f"v{i} = Add({f'v{i - 1}' if i else 'x0'}, x{i})" for i in range(40))
    assert {f[0] for f in found(parsed(inputs, body))} == {"hidden-tie", "graph-unchecked"}


def test_nodes_may_come_in_any_order():
    model = parsed(TOKENS, CAPPED)
    model.graph.node.reverse()
    assert [f[:2] for f in found(model)] == [("hidden-limit", "Add_y")]


def test_a_contract_clears_a_limit_or_is_broken_by_it():
    def contract(*require):
        tokens = "float32[b, n, 4]"
        return signature(inputs={"x": tokens}, outputs={"y": tokens}, require=require)

    model = parsed(TOKENS, CAPPED, "float[?, ?, ?] y")
    report = check(model, against=contract("n <= 12"), strict=True)
    assert (report.findings, report.models[0].verdict) == ((), "proved")
    witness = {"batch": 1, "seq": 13, "b": 1, "n": 13}
    assert found(model, against=contract("n <= 20")) == [("dim-range", "Add_y", witness, True)]
    frozen = parsed(TOKENS, "y = Reshape(x, [0, 7, 4])")
    assert found(frozen, against=contract("n == 7")) == []
    assert [f[0] for f in found(frozen, against=contract())] == ["frozen-dim"]


def test_a_contract_is_held_to_the_inferred_outputs_and_to_a_size_of_zero():
    model = parsed("float[n] x", "y = Slice(x, [0], [4]) z = Gather(x, 0)", "float[m] y, float z")

    def codes(output, *require):
        wanted = signature(inputs={"x": "float32[n]"}, outputs={"y": output}, require=require)
        return [(f[0], f[2]) for f in found(model, against=wanted)]

    assert codes("float32[min(n, 4)]") == codes("float32[n]", "n <= 4") == []
    assert codes("float32[n]") == [("dim-mismatch", {"n": 5})]
    assert codes("float32[?]", "n >= 0") == [("dim-range", {"n": 0})]


def test_a_size_that_values_decide_proves_no_clause():
    model = parsed("float[n] x", "y = NonZero(x)", "int64[1, n] y")
    wanted = signature(inputs={"x": "float32[n]"}, outputs={"y": "int64[1, n]"})
    report = check(model, against=wanted, strict=True)
    assert not report.ok and [f.code for f in report.findings] == ["value-dependent", "unproved"]


def test_an_older_model_allows_what_its_graph_runs():
    old, new = (parsed(TOKENS, CAPPED.replace("12", rows)) for rows in ("12", "9"))
    assert found(old, against=old) == found(old, against=new) == []
    assert [(f[0], f[2]["seq"]) for f in found(new, against=old)] == [("dim-range", 10)]


def test_a_guard_that_leaves_one_size_is_a_frozen_dim():
    model = module(lambda self, x: x + 1 if x.shape[0] % 8 == 0 else x)
    shapes = [{0: torch.export.Dim.DYNAMIC(min=3, max=12)}]
    program = torch.export.export(model, (torch.ones(8),), dynamic_shapes=shapes)
    assert [f[0] for f in found(program)] == ["frozen-dim"]
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 3", "n <= 9", "mod(n, 8) == 0"])
    exported = jax.export.export(jax.jit(abs))(jax.ShapeDtypeStruct((n,), np.float32))
    assert [f[0] for f in found(exported)] == ["frozen-dim"]


def test_the_command_shows_the_node_and_writes_the_limit(tmp_path, write, run, validate):
    onnx.save(parsed(TOKENS, CAPPED, "float[?, ?, ?] y"), path := tmp_path / "m.onnx")
    result = run("check", path)
    assert result.exit_code == 0 and run("check", path, "--strict").exit_code == 1
    assert "node   Add_y: Add of float32[batch, seq, 4], float32[min(seq, 12), 4]" in result.stdout
    assert "fails  x = float32[1, 13, 4], confirmed in ONNX Runtime" in result.stdout
    report = validate("report", json.loads(run("check", path, "--format", "json").stdout))
    assert report["models"][0]["coverage"] == {"tensors": 3, "resolved": 3}
    printed = run("inspect", path, "--contract").stdout
    assert 'require = ["seq <= 12"]' in printed and 'y = "float32[batch, seq, 4]"' in printed
    assert run("check", path, "--against", write("c.toml", printed), "--strict").exit_code == 0


def test_the_proof_needs_no_package(tmp_path, run_without):
    onnx.save(parsed(TOKENS, CAPPED), path := tmp_path / "m.onnx")
    result = run_without(["onnx", "onnxruntime", "numpy", "ml_dtypes"], "check", path)
    assert "`seq <= 12`" in result.stdout and "confirmed" not in result.stdout


def test_large_weights_are_never_read(tmp_path):
    model = parsed(TOKENS, CAPPED + " z = MatMul(y, wide)")
    wide = model.graph.initializer.add(name="wide", dims=[4, 1 << 36], data_type=TensorProto.FLOAT)
    wide.data_location = TensorProto.EXTERNAL
    wide.external_data.add(key="location", value="terabyte")
    with (tmp_path / "terabyte").open("wb") as file:
        file.truncate(1 << 40)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert found(path) == [("hidden-limit", "Add_y", {"batch": 1, "seq": 13}, False)]


def test_small_external_tensors_are_read(tmp_path):
    model = parsed(TOKENS, "y = Reshape(x, [0, 7, 4]) z = MatMul(y, wide)")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((4, 1 << 17), "f4"), "wide"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert found(path) == [("frozen-dim", "Reshape_y", {"batch": 1, "seq": 1}, True)]


def test_a_witness_that_is_too_large_is_not_run(monkeypatch):
    monkeypatch.setattr(confirm, "MAX_ELEMENTS", 100)
    assert [f[3] for f in found(parsed(TOKENS, CAPPED))] == [False]


def test_a_damaged_graph_gets_findings_or_an_error_but_never_a_crash(write, sample_size):
    generator, outcomes = random.Random(0), set()
    files = [parsed(*case).SerializeToString() for case in EXACT]
    for _ in range(sample_size(500, 10_000)):
        data = bytearray(generator.choice(files))
        data[generator.randrange(len(data))] = generator.choice([0, 1, 2, 7, 127, 255])
        try:
            outcomes |= {finding.code for finding in prove(write("m.onnx", bytes(data))).findings}
        except DLTypesError:
            outcomes.add("refused")
    assert outcomes >= {"refused", "invalid-graph", "shape-conflict", "graph-unchecked"}


def test_a_live_model_whose_nodes_are_out_of_order_is_proved():
    import onnx_ir

    text = '<ir_version: 10, opset_import: ["" : 20]> g (float[n] x) => (float[n] y) {%s}'
    model = onnx_ir.from_proto(onnx.parser.parse_model(text % "y = Relu(a)  a = Neg(x)"))
    assert check(model).models[0].verdict == "proved"
