"""Indices that are computed element by element: what is proved runs in ONNX Runtime."""

import random

import numpy as np
import pytest

from dltypes.core.dtype import DTYPES
from dltypes.inference.bounds import are_in_range
from dltypes.inference.facts import Allowance, Facts
from dltypes.inference.values import Formula, Value
from tests.support.graphs import parsed
from tests.support.proofs import assert_exact, prove, session_of
from tests.support.releases import at_least

INPUTS = "float[n] x, float[m] y"
POSITIONS = """a = Size(x) b = Size(y) r = Range(0, a, 1) c = Range(0, b, 1)
    u = Unsqueeze(r, [1]) d = Sub(c, u)"""
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
GRID = [1, 2, 9, 47, 300]


def buckets(rows=32, clamp=15, exact=8):
    """T5's relative position buckets."""
    return f"""g = Greater(d, 0) h = Cast<to=7>(g) side = Mul(h, 16) p = Abs(d)
        near = Less(p, {exact}) f = Cast<to=1>(p) q = Div(f, 8.0) l = Log(q) s = Div(l, 2.7725887)
        t = Mul(s, 8.0) k = Cast<to=7>(t) e = Add(k, 8) dims = Shape(e) top = Expand({clamp}, dims)
        far = Min(e, top) w = Where(near, p, far) i = Add(side, w) z = Gather(W({rows}, 2), i)"""


def nearest(clamp="Min(k, last)", less=1, step="Div(old, new)"):
    """Resize `x` to the length of `y`."""
    return f"""old = Cast<to=1>(a) new = Cast<to=1>(b) step = {step} f = Cast<to=1>(c)
        t = Mul(f, step) k = Cast<to=7>(t) last = Sub(a, {less}) j = {clamp}
        i = Reshape(j, [-1]) z = Gather(x, i)"""


PROVED = {
    "buckets": buckets(),
    "nearest": nearest(),
    "nearest with Clip": nearest("Clip(k, 0, last)", step="Log(new)"),
    "window": "k = Clip(d, -4, 4) i = Add(k, 4) z = Gather(W(9), i)",
    "one-sided Clip": "k = Clip(d, , 4) i = Clip(k, -5) z = Gather(W(5), i)",
    "mask": "g = Less(d, 3) h = Greater(d, -4) k = And(g, h) "
    "i = Where(k, d, 0) z = Gather(W(3), i)",
    "clamped count": "o = Cast<to=7>(x) s = CumSum(o, 0) k = Mul(s, r) e = Min(k, 3) "
    "j = Max(e, 0) i = Add(j, j) z = Gather(W(7), i)",
}
BROKEN = {
    "a row too few": buckets(rows=31),
    "a clamp too high": buckets(clamp=16),
    "the logarithm of 0": buckets(exact=0),
    "a clamp to the size": nearest(less=0, step="Add(old, new)"),
    "Max for Min": nearest("Max(k, last)", step="Add(old, new)"),
    "a clamp to another size": nearest("Min(k, b)", step="Add(old, new)"),
    "no lower clamp": nearest(step="Sub(old, new)"),
    "crossed Clip": "i = Clip(d, 0, -9) z = Gather(W(5), i)",
    "overflow": f"p = Abs(d) k = Mul(p, {2**62}) i = Min(k, 3) z = Gather(W(4), i)",
    "narrowing": "p = Abs(d) k = Cast<to=3>(p) j = Cast<to=7>(k) i = Min(j, 3) z = Gather(W(4), i)",
    "NaN": "f = Cast<to=1>(d) q = Sqrt(f) k = Clip(q, 0.0, 3.0) "
    "i = Cast<to=7>(k) z = Gather(W(4), i)",
    "another element": "p = Abs(r) g = Less(p, 4) v = Unsqueeze(p, [1]) i = Where(g, v, 0) "
    "z = Gather(W(4), i)",
    "division by 0": "q = Div(7, d) i = Clip(q, 0, 3) z = Gather(W(4), i)",
}


@pytest.mark.parametrize("name", PROVED)
def test_indices_that_always_fit_are_proved(name):
    proof = assert_exact(parsed(INPUTS, f"{POSITIONS} {PROVED[name]}"), GRID)
    assert proof.limits == ()


@pytest.mark.parametrize("name", BROKEN)
def test_indices_that_may_not_fit_stay_unchecked(name):
    model = parsed(INPUTS, f"{POSITIONS} {BROKEN[name]}")
    proof, session = prove(model), session_of(model)
    assert ([f.code for f in proof.findings], proof.limits) == (["graph-unchecked"], ())
    if name == "division by 0" and not at_least("onnxruntime", "1.32"):
        return  # It would end the process.
    with pytest.raises(Exception, match=r"out of data bounds|division by zero"):
        session.run(None, {"x": np.ones(47, np.float32), "y": np.ones(300, np.float32)})


def test_a_long_formula_stays_unchecked():
    chain = " ".join(f"d{i + 1} = Abs(d{i})" for i in range(2000))
    body = f"{POSITIONS} d0 = Abs(d) {chain} z = Gather(W(4), d2000)"
    assert [f.code for f in prove(parsed(INPUTS, body)).findings] == ["graph-unchecked"]


def test_a_condition_of_unknown_dtype_may_pick_either_side():
    unknown = Value(None, (2,))
    zero, nine = (Value(DTYPES["int64"], (), (item,)) for item in (0, 9))
    picked = Value(DTYPES["int64"], (2,), formula=Formula("Where", (unknown, zero, nine)))
    facts = Facts((), (), Allowance())
    assert [are_in_range(facts, picked, rows) for rows in (9, 10)] == [False, True]


def random_formula(seed):
    """Nodes from the integers `i0` to the integers `i`."""
    pick, lines = random.Random(seed).choice, ["f0 = Cast<to=1>(i0) b0 = Less(i0, 2)"]
    names = {kind: [f"{kind}0"] for kind in "ifb"}
    for index in range(1, pick([4, 7, 10])):
        i, f, b = (pick(names[kind][-2:]) for kind in "ifb")
        j = pick([*names["i"], pick([-7, -1, 0, 3, 16, 2**24 + 1])])
        g = pick([*names["f"], pick([-2.5, 0.0, 0.1, 0.7, 3.0, 49.0])])
        kind, x, y = pick([("i", i, j), ("f", f, g)])
        kind, node = pick([
            (kind, f"{pick(['Add', 'Sub', 'Mul', 'Min', 'Max'])}({x}, {y})"),
            (kind, f"{pick(['Abs', 'Neg', 'Sign'])}({x})"),
            (kind, f"Where({b}, {x}, {y})"),
            (kind, f"Slice({x}, [-1], [-9999], [0], [-1])"),
            ("i", pick([f"Div({i}, {pick([-3, 2, 7])})", f"Clip({i}, {pick([-5, 9])}, 6)"])),
            ("i", f"Cast<to=7>({pick([f, f, b])})"),
            ("f", pick([f"Div({f}, {g})", f"Cast<to=1>({i})"])),
            ("f", f"{pick(['Log', 'Sqrt', 'Floor', 'Ceil'])}({f})"),
            ("b", f"{pick(COMPARISONS)}({x}, {y})"),
            ("b", pick([f"Not({b})", f"And({b}, b0)", f"Or({b}, b0)", f"Cast<to=9>({x})"])),
        ])  # fmt: skip
        names[kind].append(f"{kind}{index}")
        lines.append(f"{kind}{index} = {node}")
    start, step = pick([(-150, 1), (0, 1), (1, 1), (-40, 7), (2**24 - 9, 1)])
    last = pick([f"Abs({names['i'][-1]})", *(f"Cast<to=7>({names[k][-1]})" for k in "iffb")])
    return f"i0 = Range({start}, {start + 300 * step}, {step}) {' '.join(lines)} i = {last}"


def test_the_bounds_contain_what_the_runtime_computes(sample_size):
    wrong = []
    for seed in range(sample_size(150, 3000)):
        body = random_formula(seed)
        (found,) = session_of(parsed("float[1] x", body)).run(None, {"x": np.ones(1, np.float32)})
        # Each sends one extreme, and nothing milder, to a row that is not there.
        for test in (f"Less(i, {found.max()})", f"Greater(i, {found.min()})"):
            probe = f"{body} ok = {test} k = Where(ok, 0, 1) z = Gather(W(1), k)"
            if prove(parsed("float[1] x", probe)).is_whole:
                wrong.append((seed, probe))
    assert wrong == []
