"""Each op of ONNX's node tests is converted to a valid model with the test's outputs, or refused."""

import random

import numpy as np
import onnxruntime
import pytest

from tests.precision.nets import judged, narrowed, ran
from tests.support.node_cases import as_array, node_cases

pytestmark = pytest.mark.full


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


def test_every_op_is_converted_or_refused(tmp_path):
    converted = 0
    for case, feeds, wanted in cases():
        verdict = judged(case.model, feeds, tmp_path, "float16")
        assert "run-failed" not in dict(verdict), case.name
        narrowed(case.model, feeds, tmp_path, "bfloat16")
        result, measured = narrowed(case.model, feeds, tmp_path)
        is_random = case.model.graph.node[0].op_type in (
            "Bernoulli",
            "Dropout",
            "RandomUniformLike",
        )
        if result is None or measured.findings or is_random:
            continue
        converted += 1
        for want, have in zip(wanted, ran(result, feeds), strict=True):
            assert have.dtype == want.dtype, case.name
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
            np.testing.assert_allclose(1.0 * have, 1.0 * want, atol=0.03 * scale, err_msg=case.name)
    assert converted > 100
