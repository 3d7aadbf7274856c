"""An If that a flag input decides, as in a decoder that is merged with its KV cache's."""

import itertools
import json

import numpy as np
import pytest

from tests.support.graphs import parsed
from tests.support.proofs import prove, session_of

INPUTS = "float[n] x, float[m] y, bool[1] flag"
SIZES = [{"n": n, "m": m} for n, m in itertools.product(range(1, 8), repeat=2)]


def merged(condition, after="", require=()):
    """`v` is `x`, behind `y` if the condition holds."""
    model = parsed(
        INPUTS,
        f"""s = Shape(y) long = Greater(s, 3) {condition} v = If(c) <
        then_branch = t() => (float[] a) {{ a = Concat<axis=0>(y, x) }},
        else_branch = e() => (float[] b) {{ b = Identity(x) }}> {after}""",
    )
    model.metadata_props.add(key="dltypes.require", value=json.dumps(list(require)))
    return model


def results(session, sizes):
    """For each value of the flag: the output, or None if the run fails."""
    feeds = {"x": np.ones(sizes["n"], np.float32), "y": np.ones(sizes["m"], np.float32)}
    for flag in (False, True):
        try:
            yield session.run(None, {**feeds, "flag": np.array([flag])})[0]
        except Exception:
            yield None


def assert_limits_are_where_both_flags_run(model):
    proof, session = prove(model), session_of(model)
    assert proof.is_whole, proof.findings
    for sizes in SIZES:
        runs = all(found is not None for found in results(session, sizes))
        assert runs == all(part.holds(sizes) for part in proof.signature.constraints), sizes


@pytest.mark.parametrize(
    ("condition", "is_guarded"),
    [
        ("c = And(flag, long)", True),
        ("k = And(long, flag) c = Squeeze(k)", True),
        ("c = Or(flag, long)", False),
        ("c = Xor(flag, long)", False),
        ("k = And(flag, long) c = Not(k)", False),
        ("k = And(flag, long) c = Or(k, flag)", False),
        ("k = And(flag, long) c = Equal(k, long)", False),
    ],
)
def test_a_flag_counts_only_where_the_sizes_beside_it_hold(condition, is_guarded):
    model = merged(condition)
    proof, session = prove(model), session_of(model)
    for sizes in SIZES:
        (case,) = (case for case in proof.analysis.cases if case.condition.holds(sizes))
        (dim,) = case.tensors["v"].shape
        is_known = dim.symbols <= sizes.keys()
        assert is_known == (is_guarded and sizes["m"] <= 3)
        assert not is_known or {len(v) for v in results(session, sizes)} == {dim.evaluate(sizes)}


POSITIONS = "l = Size(v) r = Range(0, l, 1) z = Gather(W(6), r)"


@pytest.mark.parametrize("require", [["m + n <= 6"], ["m <= 2", "n <= 3"]])
def test_a_need_after_an_if_is_proved_if_the_recorded_limits_cover_both_branches(require):
    assert_limits_are_where_both_flags_run(merged("c = Identity(flag)", POSITIONS, require))


def test_the_need_of_a_guarded_branch_holds_only_where_it_can_run():
    assert_limits_are_where_both_flags_run(merged("c = And(flag, long)", POSITIONS, ["m + n <= 6"]))


@pytest.mark.parametrize("require", [[], ["n <= 6"], ["m + n <= 7"]])
def test_a_need_after_an_if_is_otherwise_left_to_the_values(require):
    model = merged("c = Identity(flag)", POSITIONS, require)
    proof = prove(model)
    assert ([f.code for f in proof.findings], proof.limits) == (["value-dependent"], ())
    assert [v is None for v in results(session_of(model), {"n": 6, "m": 1})] == [False, True]


def test_recorded_limits_that_the_graph_contradicts_cover_nothing():
    model = merged("c = Identity(flag)", "w = Reshape(x, [2]) z = Reshape(v, [5])", ["n >= 4"])
    assert [f.code for f in prove(model).findings] == ["value-dependent"]
    assert [v is None for v in results(session_of(model), {"n": 2, "m": 3})] == [True, False]
