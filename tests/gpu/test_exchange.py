"""The conformance suite of tests/exchange on CUDA, and what only that route can get wrong."""

import numpy as np
import pytest

from dltypes import DLTypesError, convert
from tests.exchange.crossing import PAIRS, carried, check_within, send
from tests.gpu.cuda import PACKAGES, on_both, on_cuda, with_twins
from tests.support import matrix
from tests.support.tensors import (
    assert_same_bits,
    device_of,
    exported_pointer,
    jax,
    make,
    pointer,
    random_bits,
    read,
    tf,
    torch,
)

EACH = [(name,) for name in PACKAGES]
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def pairs(source):
    return on_both(pair for pair in PAIRS if pair[0] == source)


@pytest.mark.parametrize(("source", "target", "device"), with_twins(PAIRS))
def test_the_bits_arrive_on_the_same_device(source, target, device):
    for name in carried(source, target):
        matrix.check_dtype(source, target, name, device)


@pytest.mark.parametrize(("framework", "device"), on_both(EACH))
def test_the_bits_reach_the_device_and_return(framework, device):
    for name in carried(framework, framework):
        array = random_bits(name, (4, 6))
        for x in (array, make(framework, array)):
            there = convert(x, "jax-x64" if framework == "jax" else framework, device=device)
            assert device_of(there) == device, name
            assert_same_bits(there, array, name)
            assert_same_bits(convert(there, "numpy"), array, name)
            assert device_of(convert(there, device="cpu")) == "cpu", name


@pytest.mark.parametrize(("framework", "device"), with_twins(EACH))
def test_within_a_framework_a_copy_stays_on_the_device(framework, device):
    for name in carried(framework, framework):
        check_within(framework, name, device)


@pytest.mark.parametrize(("source", "target", "device"), on_both(PAIRS))
def test_a_cast_between_frameworks_stays_on_the_device(source, target, device):
    for name in ("float16", "int16", "int32"):
        result = send(source, target, device, make(source, GRID, device), name)
        assert device_of(result) == device, name
        assert_same_bits(result, GRID.astype(name), name)
    with pytest.raises(DLTypesError, match="65504"):
        send(source, target, device, make(source, GRID * 7e4, device), "float16")


@pytest.mark.parametrize(("source", "target", "device"), on_both(PAIRS))
def test_shared_memory_outlives_its_source(source, target, device):
    array = random_bits("float32", (1 << 16,))
    x = make(source, array, device)
    result = send(source, target, device, x, copy=False)
    assert exported_pointer(result) == pointer(x)
    del x
    litter = [make(source, np.full(1 << 16, 7, np.float32), device) for _ in range(4)]
    assert_same_bits(result, array, len(litter))


@pytest.mark.parametrize(("source", "target", "device"), pairs("jax"))
def test_a_jax_array_in_another_layout_or_in_pinned_memory_is_copied(source, target, device):
    from jax.experimental.layout import Format, Layout

    x = make(source, GRID, device)
    for place in (Format(Layout((1, 0)), x.sharding), x.sharding.with_memory_kind("pinned_host")):
        result = send(source, target, device, odd := jax.device_put(x, place))
        assert device_of(result) == device
        assert_same_bits(result, GRID)
        with pytest.raises(DLTypesError, match="a copy is needed"):
            send(source, target, device, odd, copy=False)


@pytest.mark.gpu("torch", "jax", "tensorflow")
def test_a_misaligned_jax_array_does_not_abort_tensorflow():
    x = jax.dlpack.from_dlpack(torch.arange(64.0, device="cuda")[4:])
    assert read(convert(x, "tensorflow") + 0).tolist() == list(range(4, 64))


@pytest.mark.parametrize(("source", "target", "device"), on_both([("torch", "jax")]))
def test_the_stride_of_an_axis_of_one_does_not_become_a_jax_layout(source, target, device):
    x = make(source, GRID[:1], device).T
    result = send(source, target, device, x, copy=False)
    assert (pointer(result), result.format.layout.major_to_minor) == (pointer(x), (0, 1))


@pytest.mark.parametrize(("source", "target", "device"), pairs("tensorflow"))
def test_an_eager_tensor_crosses_while_a_function_is_traced(source, target, device):
    x, results = make(source, GRID, device), []
    tf.function(lambda: results.append(send(source, target, device, x)), autograph=False)()
    assert_same_bits(results[0], GRID)


@pytest.mark.gpu("tensorflow")
def test_what_a_tensorflow_gpu_leaves_on_the_host_is_a_cpu_tensor():
    with tf.device("GPU:0"):
        x = tf.identity(make("tensorflow", GRID.astype(np.int32)))
    assert "GPU" in x.device and device_of(x) == "cpu"
    assert device_of(convert(x, dtype="float32", device="cpu")) == "cpu"
    assert device_of(convert(x, device="cuda")) == "cuda"


@pytest.mark.parametrize("target", [on_cuda(name) for name in PACKAGES])
def test_an_absent_gpu_is_an_error(target):
    with pytest.raises(DLTypesError, match="cuda:99"):
        convert(make(target, GRID, "cuda"), device="cuda:99")
