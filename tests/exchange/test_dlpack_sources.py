"""Arrays of libraries that have no adapter of their own."""

from typing import Annotated

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
import tvm_ffi

import dltypes
from dltypes.errors import DLTypesError, ExchangeError


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


VALUES = np.arange(6, dtype="f4").reshape(2, 3)
MAKERS = {"mlx": mx.array, "tvm-ffi": tvm_ffi.from_dlpack, "other": Foreign}


@pytest.mark.parametrize("to", ["numpy", "torch", "jax", "tensorflow", "onnx"])
@pytest.mark.parametrize("library", MAKERS)
def test_it_converts_and_casts(library, to):
    x = MAKERS[library](VALUES.copy())
    assert str(dltypes.spec(x)) == "float32[2, 3]"
    found = dltypes.convert({"x": x}, to, dtype="float16")["x"]
    np.testing.assert_array_equal(dltypes.convert(found, "numpy"), VALUES.astype("f2"), strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_its_dtype_and_its_strides_are_kept(name):
    source = torch.from_numpy(VALUES).to(getattr(torch, name)).T
    found = dltypes.convert(Foreign(source), "numpy")
    np.testing.assert_array_equal(
        found, VALUES.T.astype(getattr(ml_dtypes, name, name)), strict=True
    )


def test_only_memory_that_may_be_written_to_is_shared_with_torch():
    array = VALUES.copy()
    assert dltypes.convert(Foreign(array), "torch").data_ptr() == array.ctypes.data
    array.flags.writeable = False
    assert dltypes.convert(Foreign(array), "torch").data_ptr() != array.ctypes.data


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
