"""Uses of each TensorFlow op that converts, with the attributes that change its result."""

from tests.sweeps.tensorflow_cases import (  # noqa: F401
    elementwise,
    images,
    keras_layers,
    layers,
    others,
    reductions,
    tensors,
)
from tests.sweeps.tensorflow_cases.lists import SAMPLE
from tests.sweeps.tensorflow_cases.table import CASES
from tests.sweeps.tensorflow_ops import Trial, sweep, traced_ops, trials_of

BY_OP = {op: [case for case in CASES if case.op == op] for op in {case.op for case in CASES}}


def sweep_op(op):
    each = [trials_of(case) for case in BY_OP[op]]
    assert all(each), "TensorFlow runs one of its cases in no dtype"
    assert op.startswith("keras.") or any(op in traced_ops(trials[0]) for trials in each)
    return sweep([trial for trials in each for trial in trials])


def sweep_sample(ops):
    return sweep([Trial(BY_OP[op][SAMPLE[op][0]], SAMPLE[op][1], True) for op in ops])
