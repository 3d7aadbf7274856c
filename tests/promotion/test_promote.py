"""`promote`, `promotion_diff` and the command, as a user meets them."""

import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from click.testing import CliRunner

import dltypes
from dltypes import DLTypesError, promote, promotion_diff
from dltypes.cli import cli
from dltypes.promotion.operands import STANDARD
from dltypes.promotion.ops import OPS


def test_an_operand_may_be_written_in_any_form():
    tensor, scalar = torch.ones(2, dtype=torch.float16), torch.tensor(1.0)
    expected = dltypes.dtype(tensor + scalar)
    firsts = ("f16", torch.float16, np.float16, tensor, "float16[n, 3]", dltypes.dtype("f16"))
    seconds = ("float32[]", dltypes.spec("float32[]"), scalar, tf.constant(1.0), 0.5, "0.5")
    for a, b in itertools.product(firsts, seconds):
        assert promote(a, b, framework="torch") is expected
    assert promote(tensor, "float32", framework="torch") is dltypes.dtype(tensor + torch.ones(2))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (jnp.asarray(2.0), "weak-float32[]"),
        (jnp.float32(2), "float32[]"),
        (np.float64(2), "np.float64(2)"),
        (2.0, "2.0"),
        (True, "True"),
        (2j, "2j"),
    ],
    ids=str,
)
def test_a_scalar_counts_as_what_it_is(value, text):
    real = dltypes.dtype(jnp.ones(2, jnp.bfloat16) * value)
    for given in (value, text):
        assert promote("bfloat16", given, op="*", framework="jax") is real


def test_ops_with_fewer_operands():
    assert promote("int8", op="sum", framework="torch").name == "int64"
    assert promote(op="zeros", framework="numpy").name == "float64"
    assert promote(3, op="arange", framework="tensorflow").name == "int32"


def test_a_refusal_names_its_cause_and_a_cast_that_works():
    with pytest.raises(DLTypesError, match=r"only one dtype.*tf.cast\(x, tf.float32\)"):
        promote("int16", "float16", framework="tensorflow")


@pytest.mark.parametrize(
    ("args", "options", "text"),
    [
        (("int8", "int8"), {"framework": "jaxx"}, "did you mean `jax`"),
        (("int8", "int8"), {"op": "mul"}, "no promotion rules for the op"),
        (("int8",), {}, "add takes two operands"),
        ((), {}, "add takes two operands"),
        (("int8", "np.void(2)"), {}, "is not a number"),
        (("int8", "np.object_(2)"), {}, "is not a number"),
        (("int8", "int8"), {"op": "sum"}, "sum takes one operand"),
        (("float4_e2m1fn", "float32"), {}, "none for float4_e2m1fn"),
        (("float", "int8"), {}, "ambiguous"),
        (("floating", "int8"), {}, "one dtype"),
        ((1, 2), {}, "no tensor"),
        (("int8", 2**70), {}, "beyond 64 bits"),
        (("int8", "np.int8(300)"), {}, "not a value of int8"),
        (("int8", "weak-int8"), {}, "no weak int8"),
        (("int8", [1]), {}, "a list"),
        (("int8[]", "int8"), {"op": "matmul"}, "tensors with dims"),
        (("float32",), {"op": "linear"}, "under mixed precision"),
        (("float32",), {"op": "linear", "mixed": "float32"}, "float16 or bfloat16"),
        (("float32",), {"op": "linear", "mixed": "f16", "framework": "jax"}, "no mixed-precision"),
    ],
)
def test_a_question_with_no_answer_says_why(args, options, text):
    with pytest.raises(DLTypesError, match=text):
        promote(*args, **{"framework": "torch", **options})


def test_a_diff_has_a_witness_that_the_frameworks_bear_out():
    diff = promotion_diff("int32", "float16", frameworks=["numpy", "torch", "tensorflow"])
    assert not diff.agree
    assert [d and d.name for d in diff.results.values()] == ["float64", "float16", None]
    assert list(diff.refusals) == ["tensorflow"]
    a, b = np.int32([diff.witness[0]]), np.float16([diff.witness[1]])
    assert diff.values == {
        "numpy": (a + b).item(),
        "torch": (torch.tensor(a) + torch.tensor(b)).item(),
    }
    assert diff.values["numpy"] != diff.values["torch"]
    assert diff.cast.name == "float64"


def test_where_all_agree_there_is_nothing_to_fix():
    diff = promotion_diff("float32", 0.5, op="multiply")
    assert (diff.agree, diff.witness, diff.values, diff.cast) == (True, None, {}, None)


@pytest.mark.parametrize("op", ["add", "divide", "less", "maximum", "matmul"])
def test_the_cast_makes_the_frameworks_agree(op):
    casts = set()
    for a, b in itertools.combinations(STANDARD[::2], 2):
        if cast := promotion_diff(a, b, op=op, frameworks=["torch", "jax", "numpy"]).cast:
            casts.add(cast)
            assert promotion_diff(cast, cast, op=op, frameworks=["torch", "jax", "numpy"]).agree
    assert casts


def test_the_command_answers_with_no_framework_installed(run_without):
    result = run_without(["torch", "jax", "tensorflow", "keras", "onnx"], "promote", "i32", "f16")
    assert (result.returncode, result.stderr) == (0, "")
    assert "torch             inf" in result.stdout


def test_the_command_takes_a_negative_number_and_refuses_an_unknown_option(run):
    found = json.loads(run("promote", "f16", "-1e9", "--op", "*", "--format", "json").stdout)
    assert [found["frameworks"][name]["value"] for name in ("torch", "jax")] == ["0", "nan"]
    assert run("promote", "f16", "f16", "--framwork").exit_code == 2


def test_what_comes_from_documentation_alone_is_marked(run):
    for operands in (["float16"], []):
        printed = run("promote", *operands, "--op", "softmax", "--mixed", "f16").stdout
        (line,) = [line for line in printed.splitlines() if "documentation" in line]
        assert "torch-cuda" in line


def test_the_matrix_marks_differences_with_and_without_colour(run):
    args = ["promote", "--framework", "torch", "--framework", "jax"]
    rows = {line.split()[0]: line.split()[1:] for line in run(*args).stdout.splitlines()[3:18]}
    assert (rows["i32"][3], rows["i32"][4], rows["u32"][3]) == ("i32", "i64/i32", "-/i32")
    coloured = CliRunner().invoke(cli, args, color=True).stdout
    assert "\x1b[33mi64/i32" in coloured
    assert "\x1b[33mi32" not in coloured
    assert run("promote").exit_code == 2


@pytest.mark.parametrize("op", OPS)
def test_every_op_has_a_table(run, op):
    mixed = ["--mixed", "bfloat16"] * (OPS[op] == "layer")
    args = ["promote", "--op", op, "--framework", "torch", "--framework", "keras", *mixed]
    assert run(*args).exit_code == 0
    assert json.loads(run(*args, "--format", "json").stdout)["version"] == 1


def test_a_result_that_is_refused_is_not_to_be_cast(run):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.ones(1, dtype=torch.int32) // 0
    assert "use another op or other operands" in run("promote", "int32", "0", "--op", "//").stdout


def test_a_numpy_scalar_that_overflows_is_refused():
    with pytest.raises(DLTypesError, match="is not a value of float16"):
        promote("float16", "np.float16(1e9)", framework="torch")
