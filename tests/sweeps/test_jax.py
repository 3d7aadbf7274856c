"""Each StableHLO op that converts to ONNX is right at its edges."""

import jax
import pytest

from dltypes.errors import RunError
from dltypes_stablehlo.rules.control import unchanged
from dltypes_stablehlo.rules.elementwise import FLOAT32_ONLY
from dltypes_stablehlo.walk import COMPLEX_RULES, RULES
from tests.support.releases import at_least
from tests.sweeps.jax_cases import CASES
from tests.sweeps.jax_ops import Trial, fault_of, ops_of, trials_of

# The cases that need a translation of our own, or a workaround, to be right.
SAMPLE = {
    "gelu": "float32",
    "1 / relu": "float32",
    "nan_to_num": "float32",
    "sinh": "float64" if at_least("jax", "0.10") else "float32",
    "complex quotient": "float32",
    "counters as indices": "float32",
    "sums of constants": "bool",
    "max pool": "float32",
    "long reductions": "int64" if at_least("onnxruntime", "1.32") else "int32",
}


def faults_of(trials):
    return {str(trial): fault for trial in trials if (fault := fault_of(trial))}


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_an_op_is_right_at_its_edges(name):
    trials = trials_of(CASES[name])
    reached = ops_of(trials[0]) | ops_of(trials[-1])
    assert set(CASES[name].ops) <= reached
    assert faults_of(trials) == {}
    jax.clear_caches()


def test_the_ops_that_a_plain_translation_gets_wrong_are_right():
    assert faults_of(Trial(CASES[name], dtype, False) for name, dtype in SAMPLE.items()) == {}


def test_the_erf_of_older_files_is_refused_in_float64():
    with pytest.raises(RunError, match=r"`mhlo.erf` of float64"):
        fault_of(Trial(CASES["written @mhlo.erf"], "float64", False))


def test_every_op_that_computes_has_a_case():
    computing = {op for op, rule in RULES.items() if rule is not unchanged}
    swept = {op for case in CASES.values() for op in case.ops}
    assert {*computing, *COMPLEX_RULES, *FLOAT32_ONLY} - swept == set()
