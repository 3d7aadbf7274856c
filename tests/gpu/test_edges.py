"""The sweep of converted ops on edge values, in a GPU's kernels."""

import pytest

from tests.gpu.cuda import with_twins

SHARDS = 8


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    ("target", "device"), with_twins([("torch",), ("jax",)], ("onnx_ir", "onnxruntime"))
)
def test_an_op_is_right_at_its_edges(target, device, shard):
    from tests.sweeps.lowered_cases import CASES, REFUSED
    from tests.sweeps.lowered_ops import Trial, fault_of

    trials = [Trial(case, dtype) for case in CASES.values() for dtype in case.dtypes]
    trials = [trial for trial in trials[shard::SHARDS] if str(trial) not in REFUSED[target]]
    faults = [f"{trial}: {found}" for trial in trials if (found := fault_of(trial, target, device))]
    assert not faults, "\n".join(faults)
