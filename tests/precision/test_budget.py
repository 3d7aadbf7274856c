"""What the budget learns by running a graph: padding, near ties, NaN and branches."""

import json

import numpy as np
import onnx
import pytest

from dltypes import precision, signature
from dltypes.precision.options import GraphFile
from dltypes.verify.generated import generated
from dltypes.verify.samples import hold_out
from tests.precision.nets import evaluated, judged, model_of, narrowed, normal, ran, worst_cosine

X = {"x": normal(64, 48)}


ATTEND = """k = Transpose<perm = [0, 2, 1]>(v)  q = MatMul(v, w)  scores = MatMul(q, k)
    kept = Where(keys, scores, low)  p = Softmax(kept)  mixed = MatMul(p, v)"""


def masked(body, mask="m", hides=0, outputs=""):
    """`mixed` attends from `v` to the positions of `v` that the mask shows."""
    return model_of(
        f"""g (float[n, s, 16] x, bool[n, s] {mask}) => (float[n, s, 16] y{outputs}) {{
            shown = {"Not" if hides else "Identity"}({mask})
            keys = Unsqueeze(shown, second)  rows = Unsqueeze(shown, last)
            {body.format(ATTEND=ATTEND)} }}""",
        w=(16, 16),
        second=[1],
        last=[2],
        low=-np.inf,
        zero=0.0,
    )


ENCODER = "v = Identity(x)  {ATTEND}  y = Add(mixed, x)"
SHOWN = np.arange(6) < np.random.default_rng(0).integers(2, 7, (16, 1))
VALUES = normal(16, 6, 16) / 2


def padding_of(model, data, folder):
    return narrowed(model, data, folder)[1].precision.padding


@pytest.mark.parametrize(("name", "hides", "step"), [("m", 0, 1), ("ignore", 1, 1), ("m", 0, -1)])
def test_padding_is_shown_whatever_its_name_its_sense_and_its_side(name, hides, step, tmp_path):
    shown = SHOWN[:, ::step]
    data = {"x": VALUES * shown[..., None], name: shown != hides}
    assert padding_of(masked(ENCODER, name, hides), data, tmp_path) == (name,)


@pytest.mark.parametrize(
    ("body", "outputs", "is_filled"),
    [
        ("h = MatMul(x, w)  y = Where(rows, x, h)", "", True),
        ("v = Where(rows, x, zero)  {ATTEND}  y = Add(mixed, v)", "", True),
        (ENCODER, "", False),
        (ENCODER + "  mean = ReduceMean(y, second)", ", float[n, 1, 16] mean", True),
    ],
    ids=["selects", "imputes", "answers-queries", "pools-all-rows"],
)
def test_rows_that_are_computed_or_read_are_no_padding(body, outputs, is_filled, tmp_path):
    data = {"x": VALUES * (SHOWN[..., None] | (not is_filled)), "attention_mask": SHOWN}
    assert padding_of(masked(body, "attention_mask", 0, outputs), data, tmp_path) == ()


def test_unstable_padding_costs_nothing_and_hidden_rows_that_are_the_answer_do(tmp_path):
    data = {"x": np.where(SHOWN[..., None], VALUES, np.float32(300.1)), "m": SHOWN}
    model = masked("v = Identity(x)  {ATTEND}  h = Add(mixed, x)  y = Sin(h)")
    assert judged(model, data, tmp_path, "float16") == []
    model = masked("h = MatMul(x, w)  p = Sin(h)  y = Where(rows, x, p)", "observed_mask")
    data = {"x": data["x"], "observed_mask": SHOWN}
    assert [code for code, _ in judged(model, data, tmp_path, "float16")] == ["budget-missed"]
    assert narrowed(model, data, tmp_path, "int8", max_error=0.01)[0] is None


def net(body, outputs="float[n, 48] y", **weights):
    return model_of(f"g (float[n, 48] x) => ({outputs}) {{ {body} }}", w=(48, 48), **weights)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_nan_in_the_data_or_in_the_reference_is_an_error(dtype, tmp_path):
    x = X["x"].copy()
    x[50, 3] = np.nan
    result, ((finding,), _) = narrowed(net("y = MatMul(x, w)"), {"x": x}, tmp_path, dtype)
    assert (result, finding.code) == (None, "no-reference")
    assert "samples 48 to 63" in finding.message
    assert "`x` has NaN in 1 of 768 values, first at [2, 3]" in finding.message
    result, ((finding,), _) = narrowed(net("h = MatMul(x, w)  y = Sqrt(h)"), X, tmp_path, dtype)
    assert (result, "source's own output `y` has NaN" in finding.message) == (None, True)


def test_a_check_blames_nan_on_the_data_or_on_the_node_that_made_it(tmp_path):
    model = net("y = Sqrt(x)")
    assert judged(model, {"x": X["x"] * np.nan}, tmp_path, "float16") == [("no-reference", "x")]
    assert judged(model, X, tmp_path, "float16") == [("no-reference", "Sqrt_y")]
    assert judged(model, X, tmp_path) == [("not-finite", "Sqrt_y")]


@pytest.mark.parametrize(
    ("choice", "outputs"),
    [
        ("y = ArgMax<axis = 1, keepdims = 0>(h)", "int64[n] y"),
        ("i = ArgMin<axis = 1>(h)  y = Gather(names, i)", "int64[n, 1] y"),
        ("top, y = TopK(h, three)", "int64[n, 3] y"),
        ("a = Greater(h, edge)  y = Cast<to = 2>(a)", "uint8[n, 48] y"),
    ],
)
def test_a_choice_may_change_at_a_near_tie_and_nowhere_else(choice, outputs, tmp_path):
    def model(offset):
        weights = {"names": np.arange(48) * 7, "three": [3], "edge": 0.25, "k": offset}
        return net(f"up = Add(x, k)  h = Sub(up, k)  {choice}", outputs, **weights)

    x = X["x"].copy()
    x[:8, :5] = 5, 5.0001, -5, -5.0001, 0.25001
    rounded = {"x": x.astype("f2").astype("f4")}
    assert (ran(model(0.0), {"x": x})[0] != ran(model(0.0), rounded)[0]).sum() >= 8
    assert judged(model(0.0), {"x": x}, tmp_path, "float16") == []
    found = judged(model(500.0), {"x": x}, tmp_path, "float16")
    assert [code for code, _ in found] == ["budget-missed"]


def test_the_search_keeps_what_a_shared_offset_would_lose(tmp_path):
    model = net("h = MatMul(x, w)  y = Add(h, k)", k=1000.0)
    assert [code for code, _ in judged(model, X, tmp_path, "float16")] == ["budget-missed"]
    result, _ = narrowed(model, X, tmp_path)
    assert np.abs(evaluated(result, X)[0] - evaluated(model, X)[0]).max() < 0.01


def test_a_missed_budget_fails_a_check_and_the_report_has_the_figures(run, validate, tmp_path):
    model = net("h = MatMul(x, w)  y = Add(h, k)", k=1000.0)
    onnx.save(model, path := tmp_path / "m.onnx")
    np.savez(data := tmp_path / "x.npz", **X)
    result = run("check", path, "--dtype", "float16", "--data", data, "--format", "json")
    report = validate("report", json.loads(result.stdout))
    assert (result.exit_code, [f["code"] for f in report["findings"]]) == (1, ["budget-missed"])
    figures, want = report["models"][0]["precision"], ran(model, X)[0]
    agreement = (want.argmax(1) == want.astype("f2").argmax(1)).mean()
    assert figures["top1_agreement"] == pytest.approx(agreement, abs=0.02)
    assert figures["channel_error"] > figures["budget"]["max_channel_error"] == 0.02


MERGED = model_of(
    """g (int64[n, s] ids, bool[1] cached, bool other) => (float[n, s, 200] logits) {
        logits = If(cached) <
            then_branch = t () => (float[n, s, 200] a) {
                e = Gather(table, ids)  h = Tanh(e)  a = MatMul(h, head) },
            else_branch = f () => (float[n, s, 200] b) {
                g = Gather(table, ids)  m = MatMul(g, own)  b = MatMul(m, head) }> }""",
    table=normal(200, 64),
    head=(64, 200),
    own=(64, 64),
)
IDS = np.random.default_rng(0).integers(0, 200, (16, 5))


@pytest.mark.parametrize("count", [4, 12])
def test_generated_inputs_take_each_value_of_a_flag_in_both_parts(count, tmp_path):
    onnx.save(MERGED, path := tmp_path / "m.onnx")
    source = precision.load(GraphFile(path)).runnable(widen=True)
    for part in hold_out(generated(signature(path), source, count)):
        feeds = [batch.load() for batch in part]
        assert len({(f["cached"].item(), f["other"].item()) for f in feeds}) == 4


@pytest.mark.parametrize(("dtype", "narrow"), [("float16", "FLOAT16"), ("int8", "INT8")])
def test_weights_that_branches_share_become_narrow_though_one_is_not_reached(
    dtype, narrow, tmp_path
):
    data = {"ids": IDS, "cached": np.array([True]), "other": np.array(True)}
    result, _ = narrowed(MERGED, data, tmp_path, dtype)
    large = (t for t in result.graph.initializer if np.prod(t.dims) > 1000)
    stored = {t.name.partition("_")[0]: t.DataType.Name(t.data_type) for t in large}
    assert stored == {"table": narrow, "head": narrow, "own": "FLOAT"}
    for cached in (False, True):
        feeds = data | {"cached": np.array([cached])}
        assert worst_cosine(ran(MERGED, feeds)[0], ran(result, feeds)[0]) > 0.999
