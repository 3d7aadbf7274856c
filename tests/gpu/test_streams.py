"""Work is queued behind a delay, so that each case fails if a wait is left out.

Everything runs once before the delay: a first allocation or compilation waits for the whole GPU.
"""

import numpy as np
import pytest

from dltypes import convert
from dltypes.protocols import registry
from tests.exchange.crossing import send
from tests.gpu.cuda import on_both, on_cuda
from tests.support.tensors import jax, make, read, tf, torch

SIZE = 1 << 20
CYCLES = 1 << 31  # About a second.
OTHERS = ("jax", "tensorflow", "onnx")


def read_after_a_late_write(target):
    x = torch.zeros(SIZE, device="cuda")
    read(convert(x.add_(0), target, copy=False))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        values = read(convert(x.add_(1), target, copy=False))
    torch.cuda.synchronize()
    return values


@pytest.mark.parametrize(("source", "target"), [on_cuda("torch", name) for name in OTHERS])
def test_the_target_waits_for_a_side_stream_of_torch(source, target, monkeypatch):
    assert read_after_a_late_write(target).all()
    # DLPack's -1 asks the producer not to synchronise.
    monkeypatch.setattr(
        registry.adapter(source).exchange(), "capsule", lambda x, _: x.__dlpack__(stream=-1)
    )
    assert not read_after_a_late_write(target).any(), "something else waits, so this proves nothing"


def slow_ones(framework, ones):
    """Products whose every value is exact, and whose memory holds other values until they end."""
    multiply = jax.numpy.matmul if framework == "jax" else tf.matmul
    x = ones * 2
    for _ in range(100):
        x = multiply(x, ones) / ones.shape[0]
    return x - 1


@pytest.mark.parametrize(
    ("source", "target"),
    [on_cuda(source, target) for source in OTHERS[:2] for target in ("torch", "onnx")]
    + [on_cuda("jax", "tensorflow"), on_cuda("tensorflow", "jax")],
)
def test_the_target_waits_for_the_work_of_jax_or_tensorflow(source, target):
    ones = make(source, np.ones((4096, 4096), np.float32), "cuda")
    for offset in range(3):  # A value of its own each time, since memory is used again.
        result = convert(slow_ones(source, ones) + 10 * offset, target, copy=False)
        assert (read(result) == 1 + 10 * offset).all()


@pytest.mark.parametrize(("source", "target"), [on_cuda(name, "torch") for name in OTHERS])
def test_a_copy_into_torch_has_ended_before_the_source_can_be_freed(source, target):
    x = make(source, np.ones(SIZE, np.float32), "cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        convert(x, target, copy=True)
        torch.cuda._sleep(CYCLES)
        result = convert(x, target, copy=True)
        assert stream.query() and result.all()


@pytest.mark.parametrize(("source", "target", "device"), on_both([("onnx", "jax")]))
def test_a_cast_in_jax_has_ended_before_the_source_can_be_freed(source, target, device):
    """JAX computes in the background on a CPU too, where the size is the delay."""
    x = make(source, np.ones(SIZE << 2, np.int32), device)
    for _ in range(4):
        if device == "cuda":
            slow_ones(target, make(target, np.ones((4096, 4096), np.float32), device))
        result = send(source, target, device, x, "float32")
        assert result.is_ready() and read(result).all()


@pytest.mark.gpu("torch")
def test_the_host_never_reads_a_move_that_is_under_way():
    x, options = torch.zeros(2, 2, 2, 2, device="cuda"), {"device": "cpu", "non_blocking": True}
    for value in (1, 2):
        torch.cuda._sleep(CYCLES)
        dense = convert(x.add_(1), memory_format=torch.channels_last, **options)
        assert (dense == value).all()
    sparse = x.to_sparse()
    for value in (4, 8):
        torch.cuda._sleep(CYCLES)
        assert (convert(sparse.mul_(2), **options).to_dense() == value).all()
    torch.cuda._sleep(CYCLES)
    assert (convert(x.zero_(), "numpy", non_blocking=True) == 0).all()
