"""Small graphs at fixed sizes. NumPy says what each must give at other sizes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import dltypes
from dltypes.cli import cli
from tests.support.graphs import parsed

BATCH, SEQ, BOTH = "float32[batch, 6, 8]", "float32[4, seq, 8]", "float32[batch, seq, 8]"
ARANGE = "[0, 1, 2, 3, 4, 5]"


def frozen(body, shape="4, 6, 8", opset=20, **constants):
    model = parsed(f"float[{shape}] x", body, opset=opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return onnx.shape_inference.infer_shapes(model)


def unfrozen(model, spec, **options):
    return dltypes.convert_model(model, to="onnx", inputs={"x": spec}, unfreeze=True, **options)


def run(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def sample(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def codes(conversion):
    return {finding.code for finding in conversion.report.findings}


def heads(x, count):
    apart = x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)
    return apart @ apart.swapaxes(2, 3)


def attention(batch):
    return f"""a = Reshape(x, [{batch}, 4, 4, 2])  b = Transpose<perm=[0, 2, 1, 3]>(a)
    c = Reshape(b, [{4 * batch}, 4, 2])  d = Transpose<perm=[0, 2, 1]>(c)  e = MatMul(c, d)
    y = Reshape(e, [{batch}, 4, 4, 4])"""


def steps(x):
    return np.arange(x.shape[1])


# Each has a graph, the same in NumPy, and whether a number in it has to be guessed.
FREED = {
    "batch, length and heads all 4": (
        frozen(attention(4), "4, 4, 8"),
        lambda x: heads(x, 4),
        False,
    ),
    "heads at batch 1": (frozen(attention(1), "1, 4, 8"), lambda x: heads(x, 4), False),
    "a batch of 1 that hides behind the length": (
        frozen(
            "a = Transpose<perm=[1, 0, 2]>(x)  b = Reshape(a, [6, 8])  y = Gemm(b, w)",
            "1, 6, 8",
            w=np.eye(8, 3, dtype="f4"),
        ),
        lambda x: x.swapaxes(0, 1).reshape(-1, 8)[:, :3],
        False,
    ),
    "a class token": (
        frozen("y = Concat<axis=1>(t, x)", "1, 6, 8", t=np.full((1, 1, 8), 2, "f4")),
        lambda x: np.pad(x, ((0, 0), (1, 0), (0, 0)), constant_values=2),
        False,
    ),
    "folded positions": (
        frozen(f"p = Gather(w, {ARANGE})  y = Add(x, p)", w=sample(20, 8)),
        lambda x: x + sample(20, 8)[: x.shape[1]],
        False,
    ),
    "a slice of a table": (
        frozen("p = Slice(w, [0], [6], [0])  y = Add(x, p)", w=sample(20, 8)),
        lambda x: x + sample(20, 8)[: x.shape[1]],
        False,
    ),
    "a causal mask": (
        frozen(
            "t = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, t)  y = Mul(s, m)",
            m=np.tile(np.tri(6, dtype="f4"), (4, 1, 1)),
        ),
        lambda x: np.tril(x @ x.swapaxes(1, 2)),
        False,
    ),
    "a sliding window": (
        frozen(
            "t = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, t)  y = Where(m, s, 0.0)",
            m=np.triu(np.tri(6, dtype=bool), -2),
        ),
        lambda x: np.triu(np.tril(x @ x.swapaxes(1, 2)), -2),
        False,
    ),
    "coordinates of one row": (
        frozen(
            "g = GatherND(x, i)  y = Add(g, x)", "1, 6, 8", i=np.indices((1, 6)).transpose(1, 2, 0)
        ),
        lambda x: 2 * x,
        False,
    ),
    "flat indices": (
        frozen(
            "f = Reshape(x, [24, 8])  g = Gather(f, i)  y = Add(g, x)",
            i=np.arange(24).reshape(4, 6),
        ),
        lambda x: 2 * x,
        False,
    ),
    "a flip": (frozen("y = Gather<axis=1>(x, [5, 4, 3, 2, 1, 0])"), lambda x: x[:, ::-1], False),
    "a shift": (
        frozen("a = Slice(x, [1], [6], [1])  b = Slice(x, [0], [5], [1])  y = Sub(a, b)"),
        lambda x: np.diff(x, axis=1),
        False,
    ),
    "a split": (frozen("a, b = Split<axis=1>(x, [1, 5])  y = Neg(b)"), lambda x: -x[:, 1:], False),
    "a Range": (
        frozen("r = Range(0.0, 6.0, 1.0)  u = Unsqueeze(r, [1])  y = Add(x, u)"),
        lambda x: x + steps(x)[:, None],
        False,
    ),
    "the last token": (frozen("y = Gather<axis=1>(x, 5)"), lambda x: x[:, -1], True),
    "a mean": (
        frozen("s = ReduceSum<keepdims=0>(x, [1])  y = Div(s, 6.0)"),
        lambda x: x.mean(1),
        True,
    ),
}


RARER = {
    "row numbers of one row": (
        frozen(
            "f = Reshape(x, [6, 8])  g = Gather(f, i)  y = Add(g, x)",
            "1, 6, 8",
            i=np.arange(6)[None],
        ),
        lambda x: 2 * x,
        False,
    ),
    "a squeeze with no axes": (
        frozen("m = ReduceMax(x, [1])  y = Squeeze(m)"),
        lambda x: x.max(1),
        False,
    ),
    "a pool over all": (
        frozen("t = Transpose<perm=[0, 2, 1]>(x)  y = AveragePool<kernel_shape=[6]>(t)"),
        lambda x: x.mean(1)[..., None],
        True,
    ),
    "a bias for each head of each row": (
        frozen(
            "t = Transpose<perm=[0, 2, 1]>(x)  r = Reshape(t, [32, 6])  y = Add(r, b)",
            b=np.tile(sample(8, 1), (4, 1)),
        ),
        lambda x: (x.swapaxes(1, 2) + sample(8, 1)).reshape(-1, x.shape[1]),
        False,
    ),
    "a bias for each head of one row": (
        frozen(
            "t = Transpose<perm=[0, 2, 1]>(x)  r = Reshape(t, [8, 6])  y = Add(r, b)",
            "1, 6, 8",
            b=sample(8, 1),
        ),
        lambda x: (x.swapaxes(1, 2) + sample(8, 1)).reshape(-1, x.shape[1]),
        False,
    ),
    "an old opset": (frozen("y = Reshape(x, [24, 8])", opset=9), lambda x: x.reshape(-1, 8), False),
    "a branch": (
        frozen(
            """m = ReduceMax<keepdims=0>(w)  c = Greater(m, 0.0)  y = If(c) <
            then_branch = a () => (float[24, 8] p) { p = Reshape(x, s) },
            else_branch = b () => (float[24, 8] q) { n = Neg(x)  q = Reshape(n, s) }>""",
            w=np.ones(100, "f4"),
            s=np.array([24, 8]),
        ),
        lambda x: x.reshape(-1, 8),
        False,
    ),
    "a loop": (
        frozen(
            """z = Expand(zero, k)
            y = Loop(n, , z) <body = b (int64 i, bool c, float[4, 8] s) => (bool d, float[4, 8] t)
            { d = Identity(c)  e = Gather<axis=1>(x, i)  t = Add(s, e) }>""",
            n=np.array(6),
            zero=np.zeros(1, "f4"),
            k=np.array([4, 8]),
        ),
        lambda x: x.sum(1),
        False,
    ),
}
RARER |= {
    name: FREED.pop(name)
    for name in (
        "a class token",
        "a flip",
        "a split",
        "a Range",
        "a slice of a table",
        "a sliding window",
        "flat indices",
        "the last token",
    )
}


@pytest.mark.parametrize(
    "name", [*FREED, *(pytest.param(n, marks=pytest.mark.full) for n in RARER)]
)
def test_the_result_is_right_at_other_sizes(name):
    model, oracle, is_guessed = (FREED | RARER)[name]
    result = unfrozen(model, BOTH)
    for x in (sample(7, 11, 8), sample(1, 3, 8)):
        np.testing.assert_allclose(run(result.model, x), oracle(x), atol=1e-5)
    assert codes(result) == {"untested-size", *(["unfreeze-assumed"] if is_guessed else [])}


def test_a_table_limits_the_length_and_the_file_records_that():
    result = unfrozen(FREED["folded positions"][0], SEQ)
    assert result.report.models[0].constraints == ("seq <= 20",)


def test_a_batch_is_compared_at_the_old_size_and_in_parts():
    result = unfrozen(frozen(attention(4), "4, 4, 8"), "float32[batch, 4, 8]")
    assert {1, 3, 4} <= {trial.sizes["batch"] for trial in result.report.models[0].comparisons}
    assert (codes(result), result.report.models[0].verdict) == (set(), "tested")


def test_a_picture_s_sides_are_told_apart():
    body = """p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)  r = Resize(p, , , [1, 3, 8, 8])
    s = Add(r, x)  y = Reshape(s, [1, 3, 64])"""
    result, x = unfrozen(frozen(body, "1, 3, 8, 8"), "float32[n, 3, h, w]"), sample(2, 3, 4, 10)
    pooled = x.reshape(2, 3, 2, 2, 5, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    np.testing.assert_allclose(run(result.model, x), (pooled + x).reshape(2, 3, 40))


REFUSED = {
    "a weight": ("y = Add(x, W(6, 8))", SEQ, "Add_y", "a weight of shape [6, 8]"),
    "a layer": ("f = Reshape(x, [4, 48])  y = MatMul(f, W(48, 2))", SEQ, "MatMul_y", "a weight"),
    "a weight for each row": ("y = Add(x, W(4, 1, 8))", BATCH, "Add_y", "a weight"),
    "a linspace": (
        "u = Unsqueeze([0.0, 0.2, 0.4, 0.6, 0.8, 1.0], [1])  y = Add(x, u)",
        SEQ,
        "Add_y",
        "a weight",
    ),
    "an unrolled loop": (
        "  ".join(f"s{i} = Gather<axis=1>(x, {i})" for i in range(6))
        + "  y = Sum(s0, s1, s2, s3, s4, s5)",
        SEQ,
        "Gather_s3",
        "unrolled",
    ),
    "a permutation": ("y = Gather<axis=1>(x, [2, 0, 5, 1, 4, 3])", SEQ, "Gather_y", "old size"),
    "windows": ("y = Reshape(x, [4, 2, 3, 8])", SEQ, "Reshape_y", "which axis"),
    "a softmax over rows": ("y = Softmax<axis=0>(x)", BATCH, "Softmax_y", "mixes the rows"),
    "the first row": ("y = Gather(x, 0)", BATCH, "Gather_y", "only some rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_freed_is_refused_with_its_node(name, tmp_path):
    body, spec, node, cause = REFUSED[name]
    with pytest.raises(dltypes.ConversionError) as caught:
        dltypes.convert_model(
            frozen(body), tmp_path / "out.onnx", inputs={"x": spec}, unfreeze=True
        )
    (finding,) = caught.value.report.findings
    assert (finding.code, finding.where) == ("cannot-unfreeze", node)
    assert cause in finding.message
    assert list(tmp_path.iterdir()) == []


def test_rows_that_differ_by_their_place_are_caught_by_the_runs_in_parts():
    model = frozen("y = Add(x, r)", r=np.arange(4, dtype="f4").reshape(4, 1, 1))
    with pytest.raises(dltypes.ConversionError, match="run on each part"):
        unfrozen(model, BATCH)


def test_a_length_of_one_is_refused():
    with pytest.raises(dltypes.ConversionError, match="exported at size 1"):
        unfrozen(frozen("y = Relu(x)", "4, 1, 8"), SEQ)


@pytest.mark.full
def test_the_fixes_that_refusals_name_work():
    x, table = sample(4, 3, 8), frozen("y = Add(x, w)", w=sample(6, 8))
    cut = unfrozen(table, SEQ, require="seq <= 6")
    np.testing.assert_allclose(run(cut.model, x), x + sample(6, 8)[:3])
    windows = unfrozen(frozen("y = Reshape(x, [4, 2, 3, 8])"), "float32[4, 3*parts, 8]")
    assert run(windows.model, sample(4, 15, 8)).shape == (4, 5, 3, 8)
    mixed = unfrozen(frozen("y = ReduceMax<keepdims=0>(x, [0])"), "float32[items, 6, 8]")
    np.testing.assert_array_equal(run(mixed.model, sample(9, 6, 8)), sample(9, 6, 8).max(0))


@pytest.mark.parametrize(("last", "is_named"), [("Relu(r)", True), ("Add(r, W(6, 4, 2))", False)])
def test_a_frozen_dim_names_this_fix_only_where_it_works(last, is_named):
    model = frozen(f"r = Reshape(x, [2, 6, 4, 2])  y = {last}", "batch, seq, 8")
    (finding,) = [f for f in dltypes.check(model).findings if f.code == "frozen-dim"]
    assert ("--unfreeze" in finding.hint) == is_named
    if is_named:
        result, x = dltypes.convert_model(model, to="onnx", unfreeze=True), sample(3, 5, 8)
        np.testing.assert_array_equal(run(result.model, x), x.clip(0).reshape(3, 5, 4, 2))


def test_bad_requests_say_what_to_do():
    model = frozen("y = Relu(x)")
    with pytest.raises(dltypes.DLTypesError, match=r"x=float32\[batch, 6, 8\]"):
        dltypes.convert_model(model, to="onnx", unfreeze=True)
    with pytest.raises(dltypes.DLTypesError, match="different names"):
        unfrozen(model, "float32[n, n, 8]")
    with pytest.raises(dltypes.DLTypesError, match="--unfreeze"):
        dltypes.convert_model(model, to="onnx", inputs={"x": BATCH})


@pytest.mark.full
def test_the_command_keeps_external_weights_and_goes_on_to_other_steps(tmp_path):
    source, out, w = tmp_path / "in.onnx", tmp_path / "out.onnx", sample(8, 300)
    onnx.save(
        frozen("r = Reshape(x, [24, 8])  y = MatMul(r, w)", w=w), source, save_as_external_data=True
    )
    words = ["convert", str(source), str(out), "--unfreeze", f"--input=x={BATCH}", "--opset=17"]
    outcome, x = CliRunner().invoke(cli, words), sample(7, 6, 8)
    assert outcome.exit_code == 0, outcome.output
    assert (tmp_path / "out.onnx.data").exists()
    np.testing.assert_allclose(run(onnx.load(out), x), x.reshape(-1, 8) @ w, atol=1e-5)


@pytest.mark.full
def test_a_cache_and_its_mask_follow_two_lengths():
    body = """k = Concat<axis=1>(past, x)  t = Transpose<perm=[0, 2, 1]>(k)
    s = MatMul(x, t)  y = Mul(s, m)"""
    model = parsed("float[1, 3, 8] x, float[1, 5, 8] past", body, opset=20)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.tri(3, 8, 5, "f4"), "m"))
    specs = {"x": "float32[batch, seq, 8]", "past": "float32[batch, past, 8]"}
    data = [{"x": sample(2, n, 8), "past": sample(2, 5, 8)} for n in (3, 4)]
    result = dltypes.convert_model(model, to="onnx", inputs=specs, unfreeze=True, data=data)
    assert sum(trial.data is not None for trial in result.report.models[0].comparisons) == 1
    x, past = sample(2, 4, 8), sample(2, 9, 8)
    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    scores = x @ np.concatenate([past, x], 1).swapaxes(1, 2)
    np.testing.assert_allclose(
        session.run(None, {"x": x, "past": past})[0], np.tril(scores, 9), atol=1e-5
    )


@pytest.mark.full
def test_a_function_is_freed_for_each_call():
    model = frozen("a = local.F(x)  y = Neg(a)")
    text = """<domain: "local", opset_import: ["" : 20]>
    F (x) => (y) { s = Constant<value = int64[2] {24, 8}>()  y = Reshape(x, s) }"""
    model.functions.append(onnx.parser.parse_function(text))
    x = sample(7, 6, 8)
    np.testing.assert_array_equal(run(unfrozen(model, BATCH).model, x), -x.reshape(-1, 8))


@pytest.mark.full
def test_a_file_whose_weights_are_inputs_too():
    model = frozen("y = Reshape(x, [24, 8])", opset=9)
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("c0", onnx.TensorProto.INT64, [2]))
    result = unfrozen(model, BATCH)
    onnx.checker.check_model(result.model)
    assert run(result.model, sample(7, 6, 8)).shape == (42, 8)


def test_an_input_that_was_left_fixed_is_named():
    body = "g = Gather(mask, [0, 1, 2, 3])  y = Add(x, g)"
    with pytest.raises(dltypes.ConversionError, match="if `mask` has that dim too"):
        unfrozen(parsed("float[4, 6, 8] x, float[4, 6, 8] mask", body, opset=20), BATCH)
