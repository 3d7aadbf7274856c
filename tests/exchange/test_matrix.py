"""Every dtype and layout in all 20 directions, read back by the target's own means."""

import gc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from dltypes import DLTypesError, convert
from dltypes.core.device import CPU
from dltypes.protocols import registry
from dltypes_onnx import single_ops
from tests.exchange import crossing
from tests.support import matrix
from tests.support.releases import since
from tests.support.tensors import FRAMEWORKS, HELD, assert_same_bits, make, pointer, random_bits


@pytest.mark.parametrize(("source", "target"), matrix.DIRECTIONS)
def test_the_bits_arrive_or_the_target_lacks_the_type(source, target):
    for name in HELD[source]:
        matrix.check_dtype(source, target, name)


@pytest.mark.parametrize(("source", "target"), crossing.PAIRS)
def test_the_route_for_gpus_is_right_on_a_cpu_too(source, target):
    giver, taker = registry.adapter(source).exchange(), registry.adapter(target).exchange()
    send = partial(crossing.send, source, target, "cpu")
    for name in crossing.carried(source, target):
        for label, x, expected in matrix.layouts(source, name, "cpu"):
            for copy in (None, True):
                assert_same_bits(send(x, copy=copy), expected, f"{name}, {label}")
        x = make(source, random_bits(name, (4, 6)))
        assert pointer(send(x, copy=False)) == pointer(x) != pointer(send(x, copy=True)), name
        assert (pointer(send(x)) == pointer(x)) == (giver.IS_MUTABLE == taker.IS_MUTABLE), name
    wide = np.array([1, 70000], np.int64)
    assert_same_bits(send(make(source, wide), "int32"), wide.astype(np.int32))
    with pytest.raises(DLTypesError, match="32767"):
        send(make(source, wide), "int16")
    with pytest.raises(DLTypesError, match='cannot hand int4.*device="cpu"'):
        send(make(source, random_bits("int4", (2,))))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_within_a_framework_it_is_the_same_object_unless_a_copy_is_asked_for(framework):
    for name in HELD[framework]:
        crossing.check_within(framework, name, "cpu")


@pytest.mark.parametrize(("source", "target"), matrix.DIRECTIONS)
def test_shared_memory_outlives_its_source(source, target):
    array = random_bits("float32", (1 << 20,))
    borrowed = convert(array.copy(), source)
    results = [convert(borrowed, target), convert(make(source, array), target, copy=False)]
    del borrowed
    gc.collect()
    litter = [np.full(1 << 20, 7, np.float32) for _ in range(4)]
    for result in results:
        assert_same_bits(result, array, len(litter))


SHARES_FLOAT8 = since("onnxruntime", "1.32", "float8 in DLPack")


@pytest.mark.parametrize(
    "name", ["float32", "bfloat16", pytest.param("float8_e5m2", marks=SHARES_FLOAT8)]
)
@pytest.mark.parametrize("source", FRAMEWORKS[:4])
def test_what_is_taken_from_an_ort_value_outlives_it(source, name):
    array = random_bits(name, (5000,))

    def take(value):
        return value.numpy() if name == "float32" else torch.from_dlpack(value._ortvalue)

    results = [take(convert(make(source, array), "onnx", copy=c)) for c in (None, True, False)]
    gc.collect()
    litter = [np.full(array.nbytes + size % 128, 7, np.uint8) for size in range(256)]
    for result in results:
        assert_same_bits(result, array, len(litter))


def test_an_onnx_runtime_that_cannot_share_float8_says_so():
    array = random_bits("float8_e5m2", (4, 6))
    attempts = (
        lambda: convert(array, "onnx", copy=False),
        lambda: crossing.send("torch", "onnx", "cpu", make("torch", array)),
        lambda: crossing.send("onnx", "torch", "cpu", make("onnx", array)),
    )
    try:
        make("onnx", array)._ortvalue.__dlpack__()
    except Exception:
        for attempt in attempts:
            with pytest.raises(DLTypesError, match="float8_e5m2.*upgrade"):
                attempt()
    else:
        for attempt in attempts:
            assert_same_bits(attempt(), array)


@pytest.mark.parametrize("name", ["bool", "bfloat16", "int64", "float8_e4m3fn"])
def test_the_session_that_moves_a_value_in_an_older_onnx_runtime_makes_a_copy(name):
    x = make("onnx", array := random_bits(name, (4, 6)))
    result = single_ops.copy(x, CPU, CPU)
    assert_same_bits(result, array)
    assert pointer(result) != pointer(x)


@SHARES_FLOAT8
@since("jax", "0.10", "every dtype of the table")
@since("tensorflow", "2.22", "every dtype of the table")
def test_the_matrix_in_the_docs_is_that_of_this_run():
    page = Path(__file__).parents[2] / "docs" / "exchange-matrix.md"
    assert matrix.table() in page.read_text()
