"""Each op of ONNX's node tests is converted to a valid model with the test's outputs, or refused."""

import random

import numpy as np
import onnxruntime
import pytest

from tests.precision.nets import judged, narrowed, ran
from tests.support.node_cases import as_array, node_cases

pytestmark = pytest.mark.full
# No two runs of these agree, so neither their values nor their verdict can be held to anything.
RANDOM = ("Bernoulli", "Dropout", "RandomUniformLike")


def cases():
    """One for each op that ONNX Runtime has, with float32 inputs and plain outputs."""
    shuffled, seen = random.Random(0).sample(node_cases(), len(node_cases())), set()
    for case in (case for case in shuffled if len(case.model.graph.node) == 1 and case.data_sets):
        given, wanted = ([as_array(value) for value in side] for side in case.data_sets[0])
        arrays = [a for a in (*given, *wanted) if isinstance(a, np.ndarray | np.generic)]
        op = case.model.graph.node[0].op_type
        if op in seen or len(arrays) < len(given) + len(wanted):
            continue
        if not any(a.dtype == np.float32 for a in given) or not all(
            a.dtype.kind in "fiub" and a.dtype.isbuiltin == 1 and 0 < a.size < 30_000
            for a in arrays
        ):
            continue
        feeds = {
            port.name: np.asarray(a) for port, a in zip(case.model.graph.input, given, strict=True)
        }
        try:
            ran(case.model, feeds)
        except Exception as error:
            if not type(error).__module__.startswith(onnxruntime.__name__):
                raise
            continue
        seen.add(op)
        yield case, feeds, wanted


@pytest.mark.listed
def test_every_op_is_converted_or_refused(tmp_path, refusals):
    def is_refused(trial):
        case, feeds, wanted = trial
        assert "run-failed" not in dict(judged(case.model, feeds, tmp_path, "float16"))
        narrowed(case.model, feeds, tmp_path, "bfloat16")
        result, measured = narrowed(case.model, feeds, tmp_path)
        if case.model.graph.node[0].op_type in RANDOM:
            return False
        if result is None or measured.findings:
            return True
        for want, have in zip(wanted, ran(result, feeds), strict=True):
            assert have.dtype == want.dtype
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
            np.testing.assert_allclose(1.0 * have, 1.0 * want, atol=0.03 * scale)
        return False

    trials = {trial[0].name: trial for trial in cases()}
    assert len(trials) > 100
    refusals.check("precision", "float16", trials, is_refused)
