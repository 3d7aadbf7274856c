"""ONNX ops in torch, JAX and TVM are right at their edges, and fail where ONNX Runtime does."""

import jax
import numpy as np
import pytest
from onnx import shape_inference

import dltypes
from dltypes.errors import DLTypesError
from tests.lowering.graphs import ints, model_of
from tests.sweeps.lowered_cases import CASES, REFUSED
from tests.sweeps.lowered_ops import TARGETS, Trial, fault_of, in_onnx_runtime, lowered

# The cases that a target's own op gets wrong.
SAMPLE = {
    "torch": [
        ("Mod, of floats", "float32"),
        ("Pow, to an odd integer", "float32"),
        ("LeakyRelu", "float64"),
        ("Gelu", "float32"),
        ("Conv, SAME_UPPER with gaps", "float32"),
        ("AveragePool, SAME_LOWER with gaps", "float32"),
    ],
    "jax": [("TopK", "float32"), ("Pow, of integers", "int64")],
}

X = np.arange(6, dtype=np.float32).reshape(2, 3)
# With values of `i` that are fine, and some that are not.
FAILING = {
    "Gather": ("y = Gather<axis=1>(x, i)", [[2, -3]], [[[0, 3]], [[-4, 0]], [[2**32, 0]]]),
    "GatherElements": ("y = GatherElements<axis=1>(x, i)", [[2, -3]], [[[0, 3]], [[-4, 0]]]),
    "GatherND": ("y = GatherND(x, i)", [[1, -3]], [[[0, 3]], [[1, -4]], [[2, 0]], [[-3, 0]]]),
    "ScatterElements": (
        "u = Cast<to=1>(i) y = ScatterElements<axis=1>(x, i, u)",
        [[2, -3]],
        [[[0, 3]], [[-4, 0]]],
    ),
    "ScatterND": ("y = ScatterND(x, i, one)", [[1, -3]], [[[0, 3]], [[1, -4]], [[-3, 0]]]),
    "an index in a branch in a loop": (
        """y = Loop(two, "", x) <body = step (int64 k, bool on, float[2, 3] old)
          => (bool still, float[2, 3] new) {
          still = Identity(on) first = Less(k, single)
          new = If(first) <then_branch = a () => (float[2, 3] p) {
            rows = Gather(old, i) p = ReduceSum<keepdims=0>(rows, zero)
          }, else_branch = b () => (float[2, 3] q) { q = Sign(old) }>}>""",
        [[1, 0]],
        [[[2, 0]]],
    ),
    "Div": ("y = Div(two, i)", [[1, -2]], [[[1, 0]]]),
    "Mod": ("y = Mod(two, i)", [[1, -2]], [[[1, 0]]]),
}
QUICK = {("GatherElements", "torch"), ("an index in a branch in a loop", "jax"), ("Gather", "tvm")}


def failing_model(nodes):
    stored = {"one": np.ones(1, np.float32), "zero": ints(0), "single": np.int64(1)}
    text = f"g (float[2, 3] x, int64[1, 2] i) => (y) {{{nodes}}}"
    return model_of(text, **stored, two=np.int64(2))


def faults_of(trials, target):
    return {str(trial): fault for trial in trials if (fault := fault_of(trial, target))}


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_an_op_is_right_at_its_edges_or_refused_by_name(name, target):
    trials, refused = [Trial(CASES[name], dtype) for dtype in CASES[name].dtypes], REFUSED[target]
    for trial in (trial for trial in trials if str(trial) in refused):
        with pytest.raises(DLTypesError, match=f"{trial.case.op}.* no .* for {trial.dtype}"):
            fault_of(trial, target)
    assert faults_of((trial for trial in trials if str(trial) not in refused), target) == {}


@pytest.mark.parametrize("target", SAMPLE)
def test_the_ops_that_a_target_gets_wrong_are_right(target):
    assert faults_of((Trial(CASES[name], dtype) for name, dtype in SAMPLE[target]), target) == {}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if (name, target) in QUICK else [pytest.mark.full])
        for name in FAILING
        for target in TARGETS
    ],
)
def test_what_onnx_runtime_refuses_gives_no_answer(name, target):
    nodes, fine, faulty = FAILING[name]
    model = shape_inference.infer_shapes(failing_model(nodes))
    reference, run = in_onnx_runtime(model), lowered(model, target)
    np.testing.assert_array_equal(run([X, np.array(fine)]), reference([X, np.array(fine)]))
    for indices in map(np.array, faulty):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            reference([X, indices])
        if target == "jax":
            (y,) = run([X, indices])
            assert np.isnan(y).all() if y.dtype.kind == "f" else (y == -(2**31)).all()
        else:
            with pytest.raises(Exception, match=r"out of (range|.*bounds)|by 0|ZeroDivision"):
                run([X, indices])


def test_a_jax_model_raises_where_it_can_and_is_poisoned_where_it_is_compiled(tmp_path):
    model = model_of(
        "g (int64[n] ids) => (int64[n] best, float[n, 4] rows) {"
        "rows = Gather(table, ids) best = ArgMax<axis=1, keepdims=0>(rows)}",
        table=(5, 4),
    )
    live = dltypes.convert_model(model, to="jax", verify=False).model
    dltypes.convert_model(model, tmp_path / "m.jaxexp", verify=False)
    stored = jax.export.deserialize(bytearray((tmp_path / "m.jaxexp").read_bytes()))
    ids = np.array([1, -6], np.int32)
    with pytest.raises(DLTypesError, match=r"Gather.* an index is out of range"):
        live(ids)
    for best, rows in (jax.jit(live)(ids), stored.call(ids).values()):
        assert best.tolist() == [-(2**31)] * 2
        assert np.isnan(rows).all()
