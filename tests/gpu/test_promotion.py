"""The rules for torch's CUDA autocast, which come from its documentation, against the real ops."""

import pytest

from dltypes.promotion import probing


@pytest.mark.gpu("torch")
def test_the_rules_equal_autocast_on_cuda():
    probed = probing.probe("torch", "cuda")
    assert probed.problem is None
    assert [m for m in probed.mismatches if "mixed" in m.cell and "refused" not in m.rules] == []
