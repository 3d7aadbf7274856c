"""TensorRT's verdict. With no GPU, the expected values come from its list and its source."""

import runpy
from pathlib import Path

import onnx
import pytest

from dltypes import check
from dltypes_tensorrt.operators import operators, table
from dltypes_tensorrt.restrictions import RULES
from tests.support.graphs import parsed

ROOT = Path(__file__).parents[2]
IMAGE, ROWS = "float[1, 2, 4, 4] x", "float[2, 4] x"

BRANCHES = """then_branch = a () => (p) { p = Relu(x) },
    else_branch = b () => (q) { q = Unsqueeze(x, [0]) }"""
_BODY = "body = b (int64 i, bool go{}) => (bool on, w) {{ on = Identity(go) w = {} }}"
GROWING = _BODY.format(", float[?] v", "Concat<axis = 0>(v, x)")
STACKING = _BODY.format("", "Relu(x)")


def found(model, target="tensorrt"):
    return [f for f in check(model, target=target).findings if f.target]


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        ("float[2, 2] x", "y = Det(x)", "no Det at opset 20"),
        ("int32[2] x", "y = BitwiseAnd(x, x)", "no BitwiseAnd"),
        (ROWS, "y = local.Mystery(x)", "no local::Mystery"),
        ("int32[2, 2] x", "y = MatMul(x, x)", "no MatMul on int32"),
        ("uint8[2] x", "y = Add(x, x)", "no Add on uint8"),
        ("int8[2] x", "y = Mul(x, x)", "no Mul on int8"),
        ("uint8[2] x, bool[2] c", "y = Where(c, x, x)", "no Where on uint8"),
        (IMAGE, "y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", "`dilations`"),
        (IMAGE, "y, at = MaxPool<kernel_shape = [2, 2]>(x)", "more than one output"),
        (IMAGE, 'y = Resize<mode = "linear", antialias = 1>(x, , , [1, 2, 2, 2])', "`antialias`"),
        ("float[1, 1, 2, 2, 2] x, float[1, 2, 2, 2, 3] g", "y = GridSample(x, g)", "rank 5"),
        (f"{ROWS}, int64[1] a", "y = ReduceSum(x, a)", "`axes` taken from"),
        ("float[5000] x", "y, i = TopK(x, [4000])", "`k` above 3840"),
        ("float[1] x", "y = Reshape(x, [1, 1, 1, 1, 1, 1, 1, 1, 1])", "more than 8 dims"),
        (ROWS, 'y = ScatterND<reduction = "add">(x, [0], W(4))', "`reduction` = add"),
        (ROWS, "z = Constant<value = int8 {3}>() y = QuantizeLinear(x, 0.5, z)", "zero point"),
        (ROWS, "a = Concat<axis = 0>([0], [1]) y = ReduceSum(x, a)", "that other nodes compute"),
        (ROWS, "t = Constant<value = bool {1}>() y = Dropout(x, 0.5, t)", "`training_mode` on"),
        ("float[1, 16, 2] x", "y = STFT<onesided = 0>(x, 4, W(8))", "a complex signal"),
        (f"{ROWS}, bool c", f"y = If(c) <{BRANCHES}>", "differ in rank"),
        ("float[2] x, int64 n", f"y = Loop(n, , x) <{GROWING}>", "a state whose shape changes"),
        (
            "float[2] x, int64 n, bool c",
            f"y = Loop(n, c) <{STACKING}>",
            "a scan output whose length",
        ),
    ],
)
def test_a_planted_node_is_listed(inputs, body, words):
    (finding,) = found(parsed(inputs, body, opset=20))
    assert (finding.code, finding.where[-2:]) == ("target-unsupported", "_y")
    assert finding.message.startswith("TensorRT 11.1 has ")
    assert words in finding.message


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("uint8[2] x", "a = Cast<to = 1>(x) y = Cast<to = 2>(a)"),
        ("int64[2] x", "a = CumSum(x, 0) y = Clip(a, 0, 5)"),
        ("bool[2] x", "a = Equal(x, x) y = NonZero(a)"),
        ("float[2] x", "y = Pow(x, 2)"),
        ("float[1, 2, 4] x", "y = MaxPool<kernel_shape = [2]>(x)"),
        (IMAGE, 'y = Resize<mode = "cubic">(x, , , [1, 2, 8, 8])'),
        (ROWS, "a = Cast<to = 11>(4) b = Sqrt(a) c = Cast<to = 1>(b) y = Div(x, c)"),
        (ROWS, "a = Concat<axis = 0>([0], [1]) y = Unsqueeze(x, a)"),
        (
            ROWS,
            """z = Constant<value = int8 {0}>() q = QuantizeLinear(x, 0.5, z)
            y = DequantizeLinear(q, 0.5, z)""",
        ),
    ],
)
def test_what_its_parser_takes_raises_no_alarm(inputs, body):
    assert found(parsed(inputs, body, opset=20)) == []


def test_a_dtype_that_it_lacks_is_listed_at_each_node_and_port():
    model = parsed("int16[2] x", "a = Abs(x) b = Cast<to = 12>(a) y = Cast<to = 1>(b)", opset=20)
    assert [(f.where, f.hint) for f in found(model)] == [
        ("x", "export it as int32"),
        ("Abs_a", "use int32"),
        ("Cast_b", "use int32"),
        ("Cast_y", "use int64"),
    ]


@pytest.mark.parametrize(
    ("inputs", "body", "opset", "code"),
    [
        ("double[2] x", "a = Relu(x) y = Relu(a)", 20, "target-risk"),
        (ROWS, "y = Relu(x)", 26, "target-risk"),
        (ROWS, "y = com.microsoft.Gelu(x)", 20, "target-risk"),
        ("bool[2] x", "y = Pad(x, [1, 1])", 20, "target-risk"),
        (ROWS, "y = EfficientNMS_TRT(x)", 20, "target-unchecked"),
        (f"{ROWS}, int64[2] s", "t = Add(s, 1) y = Reshape(x, t)", 20, "target-unchecked"),
    ],
)
def test_what_is_not_sure_is_no_error_but_fails_strict(inputs, body, opset, code):
    model = parsed(inputs, body, opset=opset)
    assert [f.code for f in found(model)] == [code]
    assert check(model, target="tensorrt").ok
    assert not check(model, target="tensorrt", strict=True).ok


def test_functions_and_subgraphs_are_gone_into_and_standard_ops_are_not_unfolded():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20, "local" : 1]>
        g (float[2, 2] x, bool c) => (float y, float[2, 2] z) {
            y = If(c) <then_branch = a () => (float p) { p = local.Volume(x) },
                       else_branch = b () => (float q) { q = Det(x) }>
            z = Bernoulli(x)
        }
        <domain: "local", opset_import: ["" : 20]> Volume (a) => (b) { d = Det(a) b = Abs(d) }""")
    assert {f.where for f in found(model)} == {"Volume -> p/Det -> d", "Det -> q", "Bernoulli -> z"}


@pytest.mark.parametrize(
    ("inputs", "body", "opset", "verdicts"),
    [
        (ROWS, "y = Hardmax(x)", 17, {"8.6": "no Hardmax", "10.0": None}),
        (
            "float[2, 2] x",
            'y = Einsum<equation = "ii->i">(x)',
            17,
            {"8.6": "diagonal", "10.0": None},
        ),
        ("bfloat16[2] x", "y = Identity(x)", 17, {"8.6": "bfloat16", "10.0": None}),
        ("int64[2] x", "y = Add(x, x)", 17, {"8.6": "computes int64 in int32", "10.0": None}),
        ("int32[2] x", "y = Pow(x, x)", 17, {"10.1": "no Pow on int32", "10.12": None}),
        (ROWS, "y = Relu(x)", 21, {"10.1": "lists 9 to 20", "10.12": None}),
        (ROWS, "y = RMSNormalization(x, W(4))", 23, {"10.14": "no RMSNorm", "10.15": None}),
        (ROWS, "y = Swish(x)", 24, {"10.16": "no Swish", "11.0": None}),
        (ROWS, "y, i = TopK<sorted = 0>(x, [1])", 17, {"10.0": "does not say", "10.1": "`sorted`"}),
        (ROWS, "y = RandomNormalLike<seed = 1.0>(x)", 17, {"8.6": "ignores", "11.1": "ignores"}),
        (
            ROWS,
            "a = Concat<axis = 0>([0], [1]) y = Unsqueeze(x, a)",
            17,
            {"10.1": "that other nodes compute", "10.12": None},
        ),
    ],
)
def test_each_release_is_judged_by_its_own_list(inputs, body, opset, verdicts):
    for release, words in verdicts.items():
        messages = [
            f.message for f in found(parsed(inputs, body, opset=opset), f"tensorrt@{release}")
        ]
        assert words in " ".join(messages) if words else messages == [], release


def test_every_stored_restriction_has_a_rule():
    stated = (operators(release).restrictions.values() for release in table().releases)
    assert {name.partition(":")[0] for own in stated for row in own for name in row} == set(RULES)


def test_the_script_keeps_the_facts_of_the_published_list():
    page = """TensorRT 9.9 covers opset 9 to opset 20.
The data types: FLOAT32, INT4, and BOOL
| Abs   | Y | FP32, INF64 | `a` and `b` must be an initializer. Input must be real-valued.
| Det   | N |
| Xor   | Y | BOOL
"""
    script = runpy.run_path(str(ROOT / "scripts" / "tensorrt_operators.py"))
    assert list(script["rows"](page)) == [
        "Abs float32 int64 ; initializer:a initializer:b real",
        "Xor bool",
        "opsets 9 20",
        "dtypes bool float32 int4 int64",
        "narrows",
    ]
    for old, new in (("FP32", "FP2"), ("real-valued", "small")):
        with pytest.raises(SystemExit, match=new):
            list(script["rows"](page.replace(old, new)))
