import itertools
import random
from collections import Counter

import numpy as np
import pytest

from dltypes.symbolic.expression import parse_constraint
from dltypes.symbolic.solve import prove, simplify, smallest_sizes
from tests.support.expressions import NAMES, python_value, random_constraint

BOX = 7
POINTS = [dict(zip(NAMES, p, strict=True)) for p in itertools.product(range(BOX + 1), repeat=3)]


def ask(claim, *given, **options):
    return prove(parse_constraint(claim), map(parse_constraint, given), **options)


def brute_force(claim, given):
    breaks = compile(" and ".join(f"({text})" for text in [*given, f"not ({claim})"]), "", "eval")
    return [point for point in POINTS if python_value(breaks, point)]


@pytest.mark.parametrize("bounds", ["bounded", pytest.param("unbounded", marks=pytest.mark.listed)])
@pytest.mark.parametrize("kind", ["linear", "nonlinear"])
def test_no_answer_contradicts_brute_force(kind, bounds, sample_size, refusals):
    linear, bounded = kind == "linear", bounds == "bounded"
    rng, questions, answers = random.Random(f"{linear}{bounded}"), {}, Counter()
    for index in range(sample_size(150, 5000)):
        claim = random_constraint(rng, linear, depth=3)
        given = [random_constraint(rng, linear) for _ in range(rng.randint(0, 2))]
        given += [f"0 <= {name} <= {BOX}" if bounded else f"{name} >= 0" for name in NAMES]
        questions[str(index)] = claim, given

    def is_unknown(question):
        claim, given = question
        answer = ask(claim, *given)
        answers[answer.status] += 1
        if answer.status == "proved":
            assert not brute_force(claim, given), question
        elif answer.status == "refuted":
            witness = dict.fromkeys(NAMES, 0) | answer.witness
            assert all(python_value(text, witness) for text in given), question
            assert python_value(claim, witness) is False, question
            if bounded:
                assert witness == brute_force(claim, given)[0], question
        return answer.status == "unknown"

    if bounded:
        assert [question for question in questions.values() if is_unknown(question)] == []
    else:
        refusals.check("solver", kind, questions, is_unknown)
    # The questions are a fair mix of true and false ones. A resumed rewrite may ask none.
    assert min(answers["proved"], answers["refuted"]) > 0.15 * answers.total() or not answers, (
        answers
    )


@pytest.mark.listed
def test_a_limit_on_a_product_is_nearly_always_decided_to_the_last_size(sample_size, refusals):
    rng, questions = random.Random(0), {}
    for index in range(sample_size(40, 400)):
        most_a, most_b = rng.choice([12, 32, 64, 256]), rng.choice([12, 512, 4096])
        given = [f"a*b <= {rng.randint(40, most_a * most_b)}", f"a <= {most_a}", f"b <= {most_b}"]
        given += ["a >= 1", "b >= 1", rng.choice(["a <= b", "a != 3", "b % 8 == 0", "b >= 2"])]
        dim = rng.choice(["a*b", "2*a + b", "a + b//2"])
        grid = dict(zip("ab", np.indices((most_a + 1, most_b + 1)), strict=True))
        largest = eval(dim, grid)[np.all([eval(text, grid) for text in given], axis=0)].max()
        given.append(f"n == {dim}")
        questions[str(2 * index)] = f"n <= {largest}", given, "proved"
        questions[str(2 * index + 1)] = f"n < {largest}", given, "refuted"

    def is_unknown(question):
        claim, given, right = question
        status = ask(claim, *given).status
        assert status in (right, "unknown"), question
        return status == "unknown"

    refusals.check("solver", "products", questions, is_unknown)


@pytest.mark.parametrize(
    ("claim", "given"),
    [
        ("2*(h//2) == h", ["h % 16 == 0"]),
        ("h % 4 == 0", ["h % 16 == 0"]),
        ("h % 6 == 0", ["h % 2 == 0", "h % 3 == 0"]),
        ("n//2 + (n + 1)//2 == n", []),
        ("min(n, 512) == n", ["n <= 512"]),
        ("min(a, b) + max(a, b) == a + b", []),
        ("total >= seq + 1", ["total == past + seq", "past >= 1"]),
        ("batch*seq <= 32768", ["batch <= 64", "seq <= 512"]),
        ("batch*seq >= seq", ["batch >= 1"]),
        ("a*c == b*c", ["a == b"]),
        ("a//b <= a", ["b >= 1"]),
        ("a % b < b", ["b >= 1"]),
        ("(4*s*b) % (8*b) == 0", ["s % 2 == 0", "b >= 1"]),
        ("6*a + 10*b != 7", []),
        ("3*a + 5*b != 7", []),
        ("n == 0 or 12 % n != 13", []),
        ("((h + 31)//32)*32 >= h", []),
    ],
)
def test_facts_about_all_sizes_are_proved(claim, given):
    assert ask(claim, *given).status == "proved"


@pytest.mark.parametrize(
    ("claim", "given", "witness"),
    [
        ("min(n, 512) == n", [], {"n": 513}),
        ("seq <= 1000000007", ["seq >= 1"], {"seq": 1000000008}),
        ("h % 32 == 0", ["h % 16 == 0", "h >= 1"], {"h": 16}),
        ("a == b", ["a >= 1", "b >= 1"], {"a": 1, "b": 2}),
        ("b*s <= 4096", ["1 <= b <= 64", "1 <= s <= 512"], {"b": 9, "s": 456}),
        ("n % 97 != 5 or n % 101 != 7", [], {"n": 4855}),
        ("12 % n < 13", [], {"n": 0}),
        ("n >= 1", ["n == 0 or 12 % n == 0"], {"n": 0}),
    ],
)
def test_a_false_claim_gets_its_smallest_witness(claim, given, witness):
    answer = ask(claim, *given)
    assert (answer.status, answer.witness) == ("refuted", witness)
    assert not python_value(claim, witness)


def test_a_question_beyond_the_solver_is_unknown():
    assert ask("a*a*a + b*b*b != c*c*c", "a >= 1", "b >= 1").status == "unknown"


def test_a_spent_budget_gives_unknown():
    assert ask("n % 97 != 5 or n % 101 != 7", budget=3).status == "unknown"


def test_hundreds_of_unrelated_symbols_are_no_obstacle():
    given = [f"1 <= n{index} <= {index + 1}" for index in range(400)]
    answer = ask("n399 <= 300", *given)
    assert answer.witness == {f"n{index}": 1 for index in range(399)} | {"n399": 301}


def test_smallest_sizes_are_none_where_there_are_none():
    assert smallest_sizes([parse_constraint("n % 4 == 2 and n % 8 == 0")]) is None


def test_simplify_drops_only_what_is_implied():
    constraints = map(parse_constraint, ["n % 8 == 0", "n % 16 == 0 or n % 16 == 8", "n <= 64"])
    assert list(map(str, simplify(constraints))) == ["n % 8 == 0", "n <= 64"]
