"""A restated constraint holds at the same sizes, and is the one that a person would write."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dltypes.symbolic.constraint import describe
from dltypes.symbolic.expression import parse_constraint
from dltypes.symbolic.simplify import simplest

DOMAIN = (parse_constraint("n >= 1"), parse_constraint("m >= 1"))
DIMS = st.recursive(
    st.sampled_from(["n", "m", "1", "3", "8"]),
    lambda dims: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "min({}, {})",
                "max({}, {})",
                "{}//2",
                "{} % 3",
                "4*{}",
                "(3 - {})//2",
                "{}*{}",
            ]
        ),
        dims,
        dims,
    ).map("({})".format),
    max_leaves=4,
)
COMPARISONS = st.builds("{} {} {}".format, DIMS, st.sampled_from(["==", "<=", "!="]), DIMS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("16*((n + 15)//16) == n", ["n % 16 == 0"]),
        ("n == min(n, 131072) or n == 1", ["n <= 131072"]),
        ("(n + 1)//2 == 1500", ["2999 <= n <= 3000"]),
        ("(n - 1)//2 - 2 >= 0", ["n >= 5"]),
        ("4*n*m == 28*m", ["n == 7"]),
        ("n % 2 == 0 and (n//2) % 2 == 0 and n <= 99", ["n <= 96", "n % 4 == 0"]),
        ("min(n + m, 1024) == n + m", ["m + n <= 1024"]),
        ("(-n)//2 <= -2", ["n >= 3"]),
        ("(-n)//2 + m == 0", ["m == (n + 1)//2"]),
        ("(n + 2)//3 == m + 2", ["m == (n + 2)//3 - 2"]),
        ("2*(n//2) == n or n <= 2", ["n == 1 or n % 2 == 0"]),
        ("n//160 == 3000 or n//160 == 1", ["160 <= n <= 319 or 480000 <= n <= 480159"]),
        ("(n//2 - 4)*(m//2 - 4) == 36", ["(m//2 - 4)*(n//2 - 4) == 36"]),
        ("max(n - 2, 0)*max(m - 2, 0) >= 9", ["m >= 3", "(m - 2)*(n - 2) >= 9"]),
        ("(m == 2*n or n <= 4) and (m == 2*n or n >= 5)", ["m == 2*n"]),
    ],
)
def test_the_usual_forms(text, expected):
    assert describe([simplest(parse_constraint(text), DOMAIN)]) == expected


@given(COMPARISONS, st.sampled_from(["and", "or"]), COMPARISONS)
def test_it_holds_where_python_says_that_the_original_does(a, word, b):
    text = f"{a} {word} {b}"
    restated, code = simplest(parse_constraint(text), DOMAIN), compile(text, "", "eval")
    printed = compile(str(restated), "", "eval")
    for n, m in itertools.product([*range(1, 14), 32, 1000], repeat=2):
        assert restated.holds({"n": n, "m": m}) == eval(code) == eval(printed), restated
