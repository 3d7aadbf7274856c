"""Such an array is only ever a source, since the protocol has no way to make one."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import numpy as np

from dltypes.casting.buffers import numpy_dtype
from dltypes.core.device import Device
from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import ExchangeError
from dltypes.exchange.capsules import export
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels

NAME = "dlpack"
IS_MUTABLE = None
KERNELS: Kernels | None = None
DLPACK = frozenset(DTYPES.values())
_ALIGNMENT = 64
_HOST = (1, 0)


def describe(value: Any) -> Description | None:
    exported = export(value)
    return "dense", exported.dtype, exported.device


def identity(x: Any) -> Hashable:
    return id(x)


def to_host(x: Any, dtype: DType) -> tuple[Array, str | None]:
    exported, native = export(x), numpy_dtype(dtype)
    if 0 in exported.shape:  # It may have no address.
        return np.empty(exported.shape, native), None
    return np.asarray(exported).view(native), None  # The array keeps the capsule alive.


def capsule(x: Any, stream: int | None) -> Any:
    # A producer then makes only the legacy stream wait, and such a consumer does not work on that.
    if stream is None and export(x).device.kind == "cuda":
        raise ExchangeError(
            "the target names no stream, and dltypes cannot wait for this library's work",
            'convert it to torch, JAX or CuPy first, or go through the host with device="cpu"',
        )
    return x.__dlpack__(stream=stream)


def compact(x: Any) -> tuple[Any, str | None]:
    if not export(x).is_compact(_ALIGNMENT):
        raise ExchangeError(
            "it is not contiguous and aligned, and only its own library can copy it on its device",
            'make a contiguous copy first, or go through the host with device="cpu"',
        )
    return x, None


def move(x: Any, device: Device, non_blocking: bool) -> Any:
    return export(x, dl_device=_HOST, copy=True) if device.kind == "cpu" else _no_target()


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    return None


def with_plain_dtype(x: Any, dtype: DType) -> tuple[Any, str | None]:
    return x, None


def cast_natively(x: Any, dtype: DType) -> None:
    return None


def _no_target(*_: Any, **__: Any) -> NoReturn:
    message = "dltypes reads this library's arrays through DLPack, and cannot make one"
    raise ExchangeError(message, 'name a framework for the result, such as to="numpy"')


require = find = obstacle = from_host = from_dlpack = synchronize = copy = _no_target
