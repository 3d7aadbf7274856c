"""torch's TF32 switches can be set and read without a GPU."""

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from dltypes_torch.tf32 import WithoutTF32

NEWER = (
    [torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul]
    if hasattr(cudnn, "conv")
    else []
)
SETTINGS = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "cuda.matmul.allow_tf32 = True",
    "cudnn.allow_tf32 = False",
    *(f"NEWER[{i}].fp32_precision = '{p}'" for i in range(len(NEWER)) for p in ("tf32", "ieee")),
]


def switches():
    def attempt(read):
        try:
            return read()
        except RuntimeError:
            return "mixed"

    older = attempt(lambda: cudnn.allow_tf32), attempt(torch.get_float32_matmul_precision)
    return older, [switch.fp32_precision for switch in NEWER]


class Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        return switches()


def uses_tf32(older, newer):
    return not {*newer[2:]} <= {"ieee", "none"} if NEWER else older != (False, "highest")


@pytest.fixture(autouse=True)
def restored():
    (allowed, precision), newer = switches()
    # Importing torch's database of ops freezes the flags.
    with torch.backends.__allow_nonbracketed_mutation():
        yield
        cudnn.allow_tf32 = allowed
        torch.set_float32_matmul_precision(precision)
        for switch, value in zip(NEWER, newer, strict=True):
            switch.fp32_precision = value


@pytest.mark.parametrize("setting", SETTINGS)
def test_an_op_runs_without_tf32_and_the_switches_stay_as_they_were(setting):
    exec(setting)
    before, spy = switches(), torch.ones(1).as_subclass(Spy)
    with WithoutTF32(on_gpu=True):
        during = torch.neg(spy)
    assert not uses_tf32(*during)
    assert "mixed" in before[0] or "mixed" not in during[0]
    assert switches() == before


def test_a_model_may_set_cudnn_flags():
    spy = torch.ones(1).as_subclass(Spy)
    with WithoutTF32(on_gpu=True), cudnn.flags(enabled=True):
        assert uses_tf32(*switches())
        assert not uses_tf32(*torch.neg(spy))
