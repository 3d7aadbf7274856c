"""CuPy has no arrays on the host. On its way to or from a GPU, a tensor is a NumPy array.

CuPy's current stream is that of the current device, so each step first makes the array's current.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cupy
import numpy as np

from dltypes.casting import buffers
from dltypes.core.device import Device, choose, parse_device
from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import SPELLINGS, from_array_dtype, spelling
from dltypes.errors import ExchangeError, UsageError
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels
from dltypes_cupy.tensors import devices

NAME = "cupy"
IS_MUTABLE = True
KERNELS: Kernels | None = None
_HAS_BFLOAT16 = (
    int(cupy.__version__.partition(".")[0]) >= 14 and np.lib.NumpyVersion(np.__version__) >= "2.1.2"
)
DLPACK = frozenset(d for d in SPELLINGS[NAME] if _HAS_BFLOAT16 or d is not DTYPES["bfloat16"])


def describe(value: Any) -> Description | None:
    if not isinstance(value, cupy.ndarray):
        return None
    return "dense", from_array_dtype(value.dtype), Device("cuda", value.data.device_id)


def identity(x: Any) -> Hashable:
    return id(x)


def require(dtype: DType) -> None:
    spelling(dtype, NAME)
    if dtype not in DLPACK:
        message = f"CuPy has {dtype} only from release 14, with NumPy 2.1.2 or later"
        raise ExchangeError(message, 'upgrade them, or pass dtype="float32"')


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    return Device("cuda", value.id) if isinstance(value, cupy.cuda.Device) else None


def find(wanted: Device) -> Device:
    if wanted.kind != "cuda":
        raise UsageError(f"CuPy has no arrays on {wanted}", 'for the host, pass to="numpy"')
    if not (present := list(map(parse_device, devices()))):
        raise UsageError("CuPy finds no GPU here", 'check the driver, or pass to="numpy"')
    current = Device("cuda", cupy.cuda.runtime.getDevice())
    return choose(wanted, dict.fromkeys([current, *present]), NAME)


def to_host(x: Array, dtype: DType) -> tuple[Array, str | None]:
    return x, None


def obstacle(array: Array, dtype: DType) -> str | None:
    return buffers.obstacle(array)


def from_host(array: Array, dtype: DType, device: Device | None) -> Array:
    return array


def move(x: Any, device: Device, non_blocking: bool) -> Any:
    """It always waits, since CuPy reads pinned memory and another GPU's after it has returned."""
    if isinstance(x, np.ndarray):
        with cupy.cuda.Device(device.number):
            result = cupy.empty(x.shape, x.dtype)
            result.set(x)
    elif device.kind == "cpu":
        with x.device:
            # Without `out`, a machine with unified memory returns the array's own.
            return compact(x)[0].get(out=np.empty(x.shape, x.dtype))
    else:
        synchronize(x := compact(x)[0])
        with cupy.cuda.Device(device.number):
            result = x.copy()
    synchronize(result)
    return result


def compact(x: Any) -> tuple[Any, str | None]:
    if x.flags.c_contiguous and not x.data.ptr % buffers.ALIGNMENT:
        # CuPy allows any stride for an axis of size 1, and JAX reads a layout from the strides.
        return cupy.ndarray(x.shape, x.dtype, x.data) if 1 in x.shape else x, None
    return _copy(x, "C"), f"it is not contiguous and aligned to {buffers.ALIGNMENT} bytes"


def capsule(x: Any, stream: int | None) -> Any:
    with x.device:
        if stream is None:  # CuPy would make only the legacy stream wait.
            synchronize(x)
        return x.__dlpack__(stream=stream)


def from_dlpack(producer: Any, dtype: DType) -> Any:
    return cupy.from_dlpack(producer)


def synchronize(x: Any) -> None:
    with x.device:
        cupy.cuda.get_current_stream().synchronize()


def copy(x: Any, dtype: DType) -> Any:
    return _copy(x, "K")


def _copy(x: Any, order: str) -> Any:
    """A 16-bit float goes as an integer, so that no kernel can change a NaN's bits."""
    with x.device:
        return (x.view(np.uint16) if x.itemsize == 2 else x).copy(order).view(x.dtype)


def cast_natively(x: Any, dtype: DType) -> Any:
    if dtype not in DLPACK:
        return None
    with x.device:
        return x.astype(dtype.to(NAME))


def with_plain_dtype(x: Any, dtype: DType) -> tuple[Any, str | None]:
    return x, None
