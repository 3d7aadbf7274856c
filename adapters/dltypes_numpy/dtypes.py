from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import from_array_dtype, installed, spelling
from dltypes.errors import SpecError

_dtype_of = lru_cache(maxsize=256)(from_array_dtype)
# Before 2.3, NumPy takes one of these for one of its members.
_FAMILIES = """generic number integer signedinteger unsignedinteger inexact floating complexfloating
    flexible character""".split()


def to_native(dtype: DType) -> Any:
    if dtype.name == "string":
        return np.dtypes.StringDType()
    if spelling(dtype, "numpy").startswith("ml_dtypes."):
        import ml_dtypes  # Slow to import, and most dtypes do not need it.

        return np.dtype(installed(ml_dtypes, dtype))
    return np.dtype(installed(np, dtype, "object_" if dtype.name == "object" else None))


def from_native(value: Any) -> DType | None:
    if isinstance(value, type) and issubclass(value, np.generic):
        if value.__name__ in _FAMILIES:
            raise SpecError(f"np.{value.__name__} is a family of dtypes", "choose one")
        value = np.dtype(value)
    return from_array_dtype(value) if isinstance(value, np.dtype) else None


def from_array(array: Any) -> DType:
    return _dtype_of(array.dtype)
