"""Arrays of libraries that have no adapter of their own."""

import gc
from typing import Annotated

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
import tvm_ffi

import dltypes
from dltypes.errors import DLTypesError, ExchangeError
from tests.support.releases import since


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


VALUES = np.arange(6, dtype="f4").reshape(2, 3)
MAKERS = {"mlx": mx.array, "tvm-ffi": tvm_ffi.from_dlpack, "other": Foreign}
FLOAT8 = [
    pytest.param(name, marks=since("torch", "2.9", "float8 in DLPack"))
    for name in ("float8_e4m3fn", "float8_e5m2")
]


@pytest.mark.parametrize("to", ["numpy", "torch", "jax", "tensorflow", "onnx"])
@pytest.mark.parametrize("library", MAKERS)
def test_it_converts_and_casts(library, to):
    x = MAKERS[library](VALUES.copy())
    assert str(dltypes.spec(x)) == "float32[2, 3]"
    found = dltypes.convert({"x": x}, to, dtype="float16")["x"]
    np.testing.assert_array_equal(dltypes.convert(found, "numpy"), VALUES.astype("f2"), strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "bool", "complex64", *FLOAT8])
def test_its_dtype_and_its_strides_are_kept(name):
    source = torch.from_numpy(VALUES).to(getattr(torch, name)).T
    found = dltypes.convert(Foreign(source), "numpy")
    np.testing.assert_array_equal(
        found, VALUES.T.astype(getattr(ml_dtypes, name, name)), strict=True
    )


@since("numpy", "2.1", "versioned capsules")
def test_only_memory_that_may_be_written_to_is_shared_with_torch():
    array = VALUES.copy()
    assert dltypes.convert(Foreign(array), "torch").data_ptr() == array.ctypes.data
    array.flags.writeable = False
    assert dltypes.convert(Foreign(array), "torch").data_ptr() != array.ctypes.data


@pytest.mark.parametrize("library", ["tvm-ffi", "other"])
def test_its_memory_outlives_it_in_any_layout(library):
    def views():
        grid = np.arange(5000, dtype="f4").reshape(50, 100)
        return grid[1:], grid.T, grid[::-1, ::3], grid[:0], grid[2, 3, ...]

    results = [dltypes.convert(MAKERS[library](view), "numpy") for view in views()]
    gc.collect()
    litter = [np.full(5000, 7, "f4") for _ in range(16)]
    for result, view in zip(results, views(), strict=True):
        np.testing.assert_array_equal(result, view, err_msg=str(len(litter)), strict=True)


def test_it_is_checked_as_any_tensor_is():
    @dltypes.typed
    def first(x: Annotated[mx.array, "float32[n, 3]"]):
        return x

    assert first(x := mx.array(VALUES)) is x
    with pytest.raises(DLTypesError):
        first(mx.array(VALUES.T))
    assert dltypes.cast_report(Foreign(VALUES * 1e5), "float16").overflowed == 5


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"copy": True}, {"to": "dlpack"}])
def test_it_is_no_target(options):
    with pytest.raises(ExchangeError, match="cannot make one"):
        dltypes.convert(VALUES if "to" in options else Foreign(VALUES), **options)
