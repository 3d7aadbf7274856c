"""Where verification looks, and what it lets pass. Both sides are NumPy functions here, one of them
with a fault that real exporters have had; the graph only tells how the inputs are used."""

import numpy as np
import onnx.parser
import pytest

from dltypes import signature
from dltypes.errors import RunError
from dltypes.inference.proof import prove_graph
from dltypes.inference.signatures import all_signatures, tracing_from
from dltypes.protocols import Runnable
from dltypes.verify.dataflow import dataflow_of
from dltypes.verify.verification import Result, Verification

RANDOM = np.random.default_rng(0)


class Function(Runnable):
    def __init__(self, function, exact=None):
        self.function, self.exact, self.seen = function, exact, []

    def run(self, feeds):
        self.seen.append(feeds)
        with np.errstate(all="ignore"):
            return [np.asarray(self.function(**feeds))]

    def run_exactly(self, feeds):
        return self.exact and Function(self.exact).run(feeds)


def dataflow(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    return dataflow_of(model, prove_graph(model, all_signatures(model)[0]))


def verify(source, result, inputs, output, graph=None, require=(), max_error=None, data=None):
    source = source if isinstance(source, Function) else Function(source)
    stated = signature(inputs=inputs, outputs={"y": output}, require=require)
    converted = Result(
        Function(result).run, dataflow(graph or "(float q) => (float y) {y = Abs(q)}")
    )
    verification = Verification(source, stated, converted, max_error)
    return verification.run(data, tracing_from(None, require, None).require), verification


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def with_a_coarse_tail(x):
    return np.log((1 + np.tanh(x / 2)) / 2)


@pytest.mark.parametrize("shape", ["[n]", "[5]", "[b, n, 3]"])
def test_wide_values_find_a_wrong_tail(shape):
    spec = f"float32{shape}"
    (error,), _ = verify(log_sigmoid, with_a_coarse_tail, {"x": spec}, spec)
    assert (error.code, "with wide values" in error.message) == ("output-mismatch", True)
    assert "--data" in error.hint


def test_real_data_bounds_how_wide_they_are():
    data = {"x": RANDOM.uniform(-0.7, 0.7, 9).astype("f4")}
    found, run = verify(log_sigmoid, with_a_coarse_tail, {"x": "f32[n]"}, "f32[n]", data=data)
    assert (found, run.trials[-1].values) == ([], "wide values")


def test_data_that_gives_only_nan_is_no_match():
    data = {"x": np.full(5, np.nan, np.float32)}
    (error,), _ = verify(lambda x: x, lambda x: -x, {"x": "f32[n]"}, "f32[n]", data=data)
    assert error.code == "no-reference"
    assert verify(np.nan_to_num, np.nan_to_num, {"x": "f32[n]"}, "f32[n]", data=data)[0] == []


def test_a_stated_error_grows_with_wide_outputs_and_hides_no_infinity():
    options = {"inputs": {"x": "f32[n]"}, "output": "f32[n]", "max_error": 0.01}
    assert verify(lambda x: x, lambda x: x * np.float32(1.001), **options)[0] == []
    assert verify(log_sigmoid, with_a_coarse_tail, **options)[0][0].code == "output-mismatch"


@pytest.mark.parametrize(("dtype", "through"), [("int32", "f4"), ("int64", "f8")])
def test_large_integers_find_a_comparison_in_floats(dtype, through):
    inputs = dict.fromkeys("ab", f"{dtype}[n, 64]")
    (error,), _ = verify(
        lambda a, b: a > b,
        lambda a, b: a.astype(through) > b.astype(through),
        inputs,
        "bool[n, 64]",
    )
    assert "with integers near" in error.message


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("int64", "y = Gather(table, x)"),
        ("int64", "n = ReduceMax<keepdims=0>(x) i = Range(n, n, n) y = Cast<to=1>(i)"),
        ("float", "e = Exp(x) n = Cast<to=7>(e) y = ConstantOfShape(n)"),
    ],
)
def test_values_that_become_indices_or_sizes_stay_small(dtype, nodes):
    table = f"<float[300] table = {{{', '.join('1' * 300)}}}>"
    graph = f"({dtype}[1] x) => (float[?] y) {table} {{{nodes}}}"
    source = Function(lambda x: x.astype("f4"))
    assert (
        verify(
            source,
            source.function,
            {"x": "int64[9]" if dtype == "int64" else "f32[9]"},
            "f32[9]",
            graph,
        )[0]
        == []
    )
    assert max(abs(feeds["x"]).max() for feeds in source.seen) < (300 if dtype == "int64" else 5)


def test_left_padding_finds_a_length_that_is_taken_for_a_position():
    (error,), _ = verify(
        lambda mask: mask.shape[1] - 1 - mask[:, ::-1].argmax(1),
        lambda mask: mask.sum(1) - 1,
        {"mask": "int64[b, n]"},
        "int64[b]",
    )
    assert "with left padding" in error.message


@pytest.mark.parametrize("wrong", [(False, False), (False, True), (True, False)])
def test_every_setting_of_the_bool_inputs_is_run(wrong):
    inputs = {"x": "f32[n]", "a": "bool[1]", "b": "bool[]"}
    (error,), _ = verify(
        lambda x, a, b: x, lambda x, a, b: x + ((a[0], b) == wrong), inputs, "f32[n]"
    )
    assert f"with a = {wrong[0]}, b = {wrong[1]}".lower() in error.message


@pytest.mark.parametrize(
    ("require", "fails", "fix"),
    [
        (["past >= 0"], lambda past, seq: past == 0, "--require 'past >= 1'"),
        (["past + seq <= 3000"], lambda past, seq: past + seq == 3000, "pinned"),
        (["seq <= 4000"], lambda past, seq: seq == 4000, "--require 'seq <= "),
        ([], lambda past, seq: seq > 100, "--require 'seq <= 67'"),
        ([], lambda past, seq: seq != 5, "`seq` pinned: pass --input 'x=float32[b, 5]'"),
    ],
)
def test_sizes_at_the_edges_are_run_and_the_fix_rules_them_out(require, fails, fix):
    def result(cache, x):
        return x + fails(cache.shape[1], x.shape[1])

    inputs = {"cache": "f32[b, past]", "x": "f32[b, seq]"}
    (error,), _ = verify(lambda cache, x: x, result, inputs, "f32[b, seq]", require=require)
    assert fails(error.witness["past"], error.witness["seq"])
    assert fix in error.hint


def test_pictures_are_run_at_a_real_size():
    _, run = verify(
        lambda x: x.sum((1, 2, 3)), lambda x: x.sum((1, 2, 3)), {"x": "f32[b, 3, p, q]"}, "f32[b]"
    )
    assert {"b": 2, "p": 224, "q": 224} in [trial.sizes for trial in run.trials]


def test_an_edge_that_is_too_large_to_run_is_reported():
    (warning,), _ = verify(
        lambda x: x, lambda x: x, {"x": "f32[n, 4096]"}, "f32[n, 4096]", require=["n <= 99999"]
    )
    assert (warning.code, "n = 99999" in warning.message) == ("untested-size", True)


WEIGHTS = RANDOM.standard_normal((64, 300)).astype("f4")


def cancelling(x, order=1):
    """A layer on a large offset, which the next step takes away again."""
    shifted = (x + x.dtype.type(1000))[:, ::order] @ WEIGHTS[::order]
    return shifted - (1000 * WEIGHTS.sum(0, np.float64)).astype(x.dtype)


@pytest.mark.parametrize(
    "exact", [None, lambda x: cancelling(x.astype("f8"))], ids=["nudged", "f64"]
)
def test_the_sources_own_noise_is_allowed_and_a_fault_just_above_it_is_not(exact):
    def summed_backwards(x):
        terms = (x + np.float32(1000))[:, ::-1, None] * WEIGHTS[::-1]
        return terms.cumsum(1)[:, -1] - (1000 * WEIGHTS.sum(0, np.float64)).astype("f4")

    options = {"inputs": {"x": "f32[n, 64]"}, "output": "f32[n, 300]"}
    found, run = verify(Function(cancelling, exact), summed_backwards, **options)
    assert found == []
    assert max(trial.max_error for trial in run.trials) > 3e-3  # The plain tolerance is 2e-3.
    (error,), _ = verify(
        Function(cancelling, exact), lambda x: summed_backwards(x) + 0.2, **options
    )
    assert "pass --max-error 1" in error.hint


def test_a_steep_model_is_no_excuse_for_a_wrong_one():
    found, _ = verify(
        lambda x: np.sin(50 * x), lambda x: np.sin(50 * x) + 2e-3, {"x": "f32[n, 64]"}, "f32[n, 64]"
    )
    assert [finding.code for finding in found] == ["output-mismatch"]


def test_labels_may_flip_only_where_they_nearly_tie():
    def labels(x, by=1.0):
        return np.floor(x * np.float32(3) * np.float32(by)).astype("i8")

    options = {"inputs": {"x": "f32[n, 4096]"}, "output": "i64[n, 4096]"}
    found, _ = verify(labels, lambda x: labels(x, 1 + 4e-6), **options)
    assert [(finding.code, "nearly" in finding.message) for finding in found] == [
        ("inconclusive", True)
    ]
    assert verify(labels, lambda x: labels(x, 1.001), **options)[0][0].code == "output-mismatch"


def test_a_source_need_not_take_values_out_of_the_ordinary():
    def probabilities_only(x):
        if (x < 0).any() or (x > 1).any():
            raise RunError("out of range")
        return x

    assert verify(probabilities_only, lambda x: x.clip(0, 1), {"x": "f32[n]"}, "f32[n]")[0] == []
