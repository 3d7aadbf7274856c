from __future__ import annotations

from typing import Any

import cupy

from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.spec import TensorSpec, tensor_spec


def spec_of(value: Any) -> TensorSpec | None:
    if not isinstance(value, cupy.ndarray):
        return None
    return tensor_spec(from_array_dtype(value.dtype), value.shape)


def devices() -> list[str]:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError:  # There is no driver, or no GPU is visible.
        return []
    return [f"cuda:{number}" for number in range(count)]
