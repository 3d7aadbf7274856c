"""CuPy's dtypes are NumPy's objects, so this needs no CuPy."""

from __future__ import annotations

from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import spelling


def to_native(dtype: DType) -> Any:
    spelling(dtype, "cupy")
    return dtype.to("numpy")


def from_native(value: Any) -> DType | None:
    return None
