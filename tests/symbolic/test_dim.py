import math
import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dltypes import DLTypesError
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import describe
from dltypes.symbolic.dim import evaluate, maximum, substitute, symbol
from dltypes.symbolic.expression import parse_constraint, parse_dim, parse_exported_dim
from dltypes.symbolic.interval import interval_of
from tests.support.expressions import NAMES, RELATIONS, dim_texts, python_value, sizes


def test_a_chain_of_clamped_steps_stays_short():
    dim = symbol("n")
    for _ in range(1000):
        dim = maximum(dim - 1, 0)
    assert str(dim) == "max(n - 1000, 0)"


@given(dim_texts(), sizes())
def test_simplifying_a_dim_keeps_its_value(text, sizes):
    expected = python_value(text, sizes)
    assume(expected is not None)
    dim = parse_dim(text)
    assert evaluate(dim, sizes) == expected
    assert python_value(str(dim), sizes) == expected
    assert parse_dim(str(dim)) == dim


@given(dim_texts(), dim_texts(), sizes())
def test_substituting_is_evaluating_in_two_steps(text, inner, sizes):
    value = python_value(inner, sizes)
    assume(value is not None)
    expected = python_value(text, sizes | {"a": value})
    assume(expected is not None)
    assert evaluate(substitute(parse_dim(text), {"a": parse_dim(inner)}), sizes) == expected


@given(dim_texts(), sizes(), sizes(0, 9), sizes(0, 9), st.booleans())
def test_an_interval_contains_every_value(text, sizes, below, above, open_ended):
    expected = python_value(text, sizes)
    assume(expected is not None)
    ranges = {
        n: (sizes[n] - below[n], math.inf if open_ended else sizes[n] + above[n]) for n in NAMES
    }
    low, high = interval_of(parse_dim(text), ranges)
    assert low <= expected <= high


@given(dim_texts(), st.sampled_from(RELATIONS), dim_texts(), sizes())
def test_a_constraint_and_its_text_mean_what_python_means(left, relation, right, sizes):
    text = f"{left} {relation} {right}"
    expected = python_value(text, sizes)
    assume(expected is not None)
    constraint = parse_constraint(text)
    assert constraint.holds(sizes) == expected
    assert all(python_value(part, sizes) for part in describe([constraint])) == expected


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("1 + seq*2", "2*seq + 1"),
        ("n - n", "0"),
        ("(h - 1)//2 + 1", "(h + 1)//2"),
        ("h//2//2", "h//4"),
        ("(batch*seq*64)//(batch*16)", "4*seq"),
        ("(b*s + b)//(s + 1)", "b"),
        ("(4*n + 6) % 4", "2"),
        ("min(512, min(n, 600), n + 1)", "min(n, 512)"),
        ("-seq + 512", "512 - seq"),
    ],
)
def test_equal_dims_have_one_form(text, normal):
    assert str(parse_dim(text)) == normal


def test_a_nested_modulo_is_not_merged():
    assert parse_dim("(2*(x % 3)) % 5").evaluate({"x": 2}) == 4


def test_a_dim_survives_pickling():
    dim = parse_dim("min(n, 4)*(h//2)")
    assert pickle.loads(pickle.dumps(dim)).evaluate({"n": 9, "h": 7}) == 12


def test_constraints_read_as_people_write_them():
    texts = ["batch >= 1", "65 > batch", "h % 16 == 0", "past + seq == total", "n in (1, 8)"]
    assert describe(map(parse_constraint, texts)) == [
        "1 <= batch <= 64",
        "h % 16 == 0",
        "total == past + seq",
        "n == 1 or n == 8",
    ]


@pytest.mark.parametrize(
    ("exported", "meaning"),
    [
        ("floor(h/2 - 1/2) + 1", "(h + 1)//2"),
        ("CeilToInt(IntTrueDiv(n, 4))", "(n + 3)//4"),
        ("Add(Mul(Integer(2), Symbol('n', positive=True)), Integer(1))", "2*n + 1"),
        ("min(floordiv(2*n + 2, 3), 7)", "min((2*n + 2)//3, 7)"),
        ("Max(1, Mod(n, 3))*h**2", "max(1, n % 3)*h*h"),
    ],
)
def test_exporters_dims_are_understood(exported, meaning):
    for n in range(1, 20):
        sizes = {"n": n, "h": 21 - n}
        assert evaluate(parse_exported_dim(exported), sizes) == python_value(meaning, sizes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n / 2", "write `//`"),
        ("2n", r"write `2\*n`"),
        ("n // 0", "divides by zero"),
        ("1.5", "not a size"),
        ("n # m", "not an expression"),
        ("open('x')", "not a size"),
        ("n.real", "not a size"),
        ("n ** n", "power"),
        ("((9**16)**16)**16", "too large"),
        ("(a + b + c + d + e + f)**16", "too large"),
        ("(" * 1000 + "n" + ")" * 1000, "nested"),
        ("-" * 4000 + "n", "nested"),
        ("n" * 5000, "longer"),
    ],
)
def test_a_bad_dim_is_refused_with_its_cause(text, cause):
    with pytest.raises(DLTypesError, match=cause):
        parse_dim(text)


@pytest.mark.parametrize("order", [1, -1])
def test_binding_does_not_depend_on_order(order):
    pairs = [("n + m", 12), ("n + 1", 6), ("2*k", 8), ("p*q", 6)][::order]
    assert bind((parse_dim(text), size) for text, size in pairs) == {"n": 5, "m": 7, "k": 4}


@pytest.mark.parametrize("signs", [["+"], ["-", "+", "-"], ["*"], ["*", "-", "*", "+"]])
def test_a_long_sum_or_product_is_not_deep(signs):
    sizes = {f"n{i}": i + 2 for i in range(300)}
    text = (
        "min("
        + "".join(f"{name} {signs[i % len(signs)]} " for i, name in enumerate(sizes))
        + "7, n0*n1)//2"
    )
    dim = parse_dim(text)
    assert dim.evaluate(sizes) == eval(text, {}, sizes)
    assert parse_dim(str(dim)) == dim
