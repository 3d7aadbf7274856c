"""CuPy as a source and as a target, under the rules for bits, layouts, copies and streams."""

import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

from dltypes import DLTypesError, convert, spec
from dltypes.protocols import registry
from tests.gpu.cuda import on_cuda
from tests.support.tensors import (
    assert_same_bits,
    device_of,
    make,
    pointer,
    random_bits,
    read,
    torch,
)

pytestmark = pytest.mark.gpu("torch", needs=["cupy"])
OTHERS = [on_cuda(name, needs=["cupy"]) for name in ("torch", "jax", "tensorflow", "onnx")]
NAMES = "bool int8 int16 int32 int64 uint8 uint64 float16 bfloat16 float32 float64".split()
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
SIZE = 1 << 20
CYCLES = 1 << 31  # About a second.
VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1],
    "offset": lambda x: x[1:],
}


@pytest.fixture
def cupy():
    return import_module("cupy")


def named(framework):
    return "jax-x64" if framework == "jax" else framework


@pytest.mark.parametrize("shape", [(4, 6), (), (0, 3), (1, 5, 1)])
@pytest.mark.parametrize("name", [*NAMES, "complex64", "complex128"])
def test_the_bits_reach_the_gpu_and_return(cupy, name, shape):
    array = random_bits(name, shape)
    there = convert(array, "cupy")
    assert isinstance(there, cupy.ndarray) and spec(there) == spec(array)
    assert_same_bits(there.get(), array)
    assert_same_bits(convert(there, "numpy"), array)
    assert_same_bits(convert(there, copy=True).get(), array)


@pytest.mark.parametrize("framework", OTHERS)
def test_the_bits_cross_on_the_gpu_in_both_directions(cupy, framework):
    for name in NAMES:
        array = random_bits(name, (4, 6))
        assert_same_bits(convert(make(framework, array, "cuda"), "cupy").get(), array, name)
        there = convert(cupy.asarray(array), named(framework))
        assert device_of(there) == "cuda", name
        assert_same_bits(there, array, name)


@pytest.mark.parametrize("framework", OTHERS)
def test_memory_is_shared_by_default_only_with_what_may_be_written_to(cupy, framework):
    x, own = make(framework, GRID, "cuda"), cupy.asarray(GRID)
    for copy, is_shared in ((False, True), (True, False), (None, framework in ("torch", "onnx"))):
        assert (convert(x, "cupy", copy=copy).data.ptr == pointer(x)) == is_shared
        assert (pointer(convert(own, framework, copy=copy)) == own.data.ptr) == is_shared


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("framework", OTHERS)
def test_a_view_keeps_its_values(cupy, framework, view):
    x, expected = VIEWS[view](cupy.asarray(GRID)), VIEWS[view](GRID).copy()
    for target in (framework, "numpy"):
        assert_same_bits(convert(x, target), expected)
    assert_same_bits(convert(VIEWS[view](GRID), "cupy").get(), expected)
    with pytest.raises(DLTypesError, match="a copy is needed"):
        convert(x, framework, copy=False)


def test_devices_and_like(cupy):
    x = convert(GRID.astype(">f4"), "cupy", device=cupy.cuda.Device(0))
    assert convert(x, "cupy") is x and convert(x, device="cuda:0") is x
    assert_same_bits(convert(GRID.astype("f8"), like=x).get(), GRID)
    assert device_of(convert(x, "torch", device="cpu")) == "cpu"
    for options, cause in (
        ({"device": "cpu"}, "no arrays on cpu"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"copy": False}, "a copy is needed"),
        ({"dtype": "float8_e5m2"}, "cupy has no float8_e5m2"),
    ):
        with pytest.raises(DLTypesError, match=cause):
            convert(GRID, "cupy", **options)


def test_a_cast_is_checked_with_the_other_side_s_kernels(cupy):
    large = GRID * 1e4
    sources = (
        (large, "cupy"),
        (make("torch", large, "cuda"), "cupy"),
        (cupy.asarray(large), "torch"),
    )
    for x, target in sources:
        with pytest.raises(DLTypesError, match="float16"):
            convert(x, target, dtype="float16")
        assert_same_bits(convert(convert(x, target, dtype="int32"), "numpy"), large.astype("i4"))
    with pytest.raises(DLTypesError, match="no kernels"):
        convert(cupy.asarray(GRID), dtype="float16")
    native = convert(cupy.asarray(GRID), dtype="float16", casting="native")
    assert_same_bits(native.get(), GRID.astype("f2"))


def delay(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(CYCLES)


def read_after_a_late_write(cupy, target):
    """Everything runs once before the delay, since a first compilation waits for the whole GPU."""
    x, options = cupy.zeros(SIZE, "f4"), {} if target == "numpy" else {"copy": False}
    side = cupy.cuda.Stream(non_blocking=True)
    x += 0
    read(convert(x, target, **options))
    cupy.cuda.runtime.deviceSynchronize()
    with side:
        delay(side)
        x += 1
        values = read(convert(x, target, **options))
    cupy.cuda.runtime.deviceSynchronize()
    return values


@pytest.mark.parametrize("target", OTHERS)
def test_the_target_waits_for_a_side_stream_of_cupy(cupy, target, monkeypatch):
    assert read_after_a_late_write(cupy, "numpy").all()
    assert read_after_a_late_write(cupy, target).all()
    # DLPack's -1 asks the producer not to synchronise.
    adapter = registry.adapter("cupy").exchange()
    monkeypatch.setattr(adapter, "capsule", lambda x, _: x.__dlpack__(stream=-1))
    assert not read_after_a_late_write(cupy, target).any(), "something else waits"


def test_cupy_waits_for_a_side_stream_of_torch(cupy):
    x = torch.zeros(SIZE, device="cuda")
    convert(x.add_(0), "cupy").get()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(CYCLES)
        assert convert(x.add_(1), "cupy").get().all()


def test_pinned_memory_has_been_read_when_the_call_returns(cupy):
    x = torch.ones(SIZE).pin_memory()
    with cupy.cuda.Stream(non_blocking=True) as side:
        convert(x, "cupy")
        delay(side)
        result = convert(x, "cupy")
        x.zero_()
        assert result.get().all()


WITHOUT_A_GPU = """
import numpy, pytest, dltypes
with pytest.raises(dltypes.DLTypesError, match="CuPy finds no GPU here"):
    dltypes.convert(numpy.ones(2), "cupy")
"""


def test_without_a_gpu_the_error_says_so():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHOUT_A_GPU], env=hidden, check=True)
