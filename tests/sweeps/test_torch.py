"""Each op in torch's own database is right at its edges in ONNX, or is refused."""

import pytest

from tests.support.releases import at_least
from tests.sweeps.torch_ops import OPS, as_script, cases_of, sweep, swept, swept_as_script
from tests.sweeps.torch_refusals import REFUSED, REFUSED_IN_SCRIPTS

# dtype: ops that torch's exporter, or ONNX Runtime, gets wrong in it
SAMPLE = {
    "float32": """nn.functional.logsigmoid log1p expm1 logaddexp log10 atan2 xlogy erfc sigmoid
        remainder div.floor_rounding sign argmax max.reduction_with_dim amax sort topk diagonal
        scatter_reduce.mean logcumsumexp var nn.functional.max_pool2d nn.functional.avg_pool2d
        nn.functional.binary_cross_entropy_with_logits nn.functional.cross_entropy""",
    "float64": "isinf lerp fill nn.functional.softplus log_softmax fft.irfft",
    "int64": "div.trunc_rounding divide.no_rounding_mode sum prod pow einsum",
}


def assert_right(cases):
    assert {(case.op, case.dtype, case.about): case.faults for case in cases if case.faults} == {}


def is_refused(cases):
    return bool(cases) and all(case.refusal for case in cases)


def test_ops_that_the_exporter_gets_wrong_are_right():
    pairs = [(op, dtype) for dtype, ops in SAMPLE.items() for op in ops.split()]
    if not at_least("onnxruntime", "1.32"):  # Its MaxPool errs at -inf, and its DFT lacks a form.
        pairs.remove(("fft.irfft", "float64"))
        pairs.remove(("nn.functional.max_pool2d", "float32"))
    cases = sweep([case for op, dtype in pairs for case in cases_of(op, dtype, 1)])
    assert_right(cases)
    assert {(case.op, case.dtype) for case in cases if not case.refusal} == set(pairs)


def test_they_are_right_from_torchscript_too():
    for ops in ("argmax min.reduction_with_dim", "log1p any"):
        cases = sweep([c for op in ops.split() for c in cases_of(op, "float32", 4)], as_script)
        assert_right(cases)
        assert {case.op for case in cases if not case.refusal} == set(ops.split())


@pytest.mark.full
@pytest.mark.parametrize("op", OPS)
def test_an_op_is_right_at_its_edges(op):
    assert_right(cases := swept(op))
    assert is_refused(cases) == (op in REFUSED)


@pytest.mark.full
@pytest.mark.parametrize("op", OPS)
def test_an_op_in_torchscript_is_right_at_its_edges(op):
    assert_right(cases := swept_as_script(op))
    assert is_refused(cases) == (op in REFUSED_IN_SCRIPTS)
