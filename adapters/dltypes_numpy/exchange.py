from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from dltypes.casting import buffers
from dltypes.casting.rules import STRING
from dltypes.core.device import CPU, Device, choose
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import spelling
from dltypes.errors import ExchangeError
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels
from dltypes_numpy import kernels
from dltypes_numpy.dtypes import from_array

NAME = "numpy"
IS_MUTABLE = None
KERNELS: Kernels = kernels
DLPACK: frozenset[DType] = frozenset()


def describe(value: Any) -> Description | None:
    if type(value) is not np.ndarray:
        if not isinstance(value, np.ndarray | np.generic):
            return None
        if hasattr(value, "mask") and hasattr(value, "filled"):
            raise ExchangeError(
                "a masked array would lose its mask", "convert its `filled(value)` and its `mask`"
            )
    return "dense", from_array(value), CPU


def identity(x: Any) -> Hashable:
    return id(x)


def require(dtype: DType) -> None:
    spelling(dtype, NAME)


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    return None


def find(wanted: Device) -> Device:
    return choose(wanted, [CPU], NAME)


def to_host(x: Any, dtype: DType) -> tuple[Array, str | None]:
    return np.asarray(x), None


def obstacle(array: Array, dtype: DType) -> str | None:
    return "strings are decoded" if dtype is STRING and array.dtype.kind == "O" else None


def from_host(array: Array, dtype: DType, device: Device | None) -> Array:
    return buffers.as_text(array) if dtype is STRING and array.dtype.kind == "O" else array


def copy(x: Any, dtype: DType) -> Any:
    return x.copy(order="K")


def cast_natively(x: Any, dtype: DType) -> Array:
    return kernels.cast(np.asarray(x), dtype)


def with_plain_dtype(x: Any, dtype: DType) -> tuple[Any, str | None]:
    if x.dtype.isnative:
        return x, None
    return buffers.aligned_copy(x), buffers.obstacle(x)


def capsule(x: Any, stream: int | None) -> Any:
    return x.__dlpack__()


def compact(x: Any) -> tuple[Any, str | None]:
    return (x, None) if x.flags.c_contiguous else (x.copy(), "it is not contiguous")


def from_dlpack(producer: Any, dtype: DType) -> Any:
    return np.from_dlpack(producer)


def synchronize(x: Any) -> None:
    """NumPy computes at once."""


def move(x: Any, device: Device, non_blocking: bool) -> Any:
    return x
