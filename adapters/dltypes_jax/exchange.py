from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental import sparse

from dltypes.casting import buffers
from dltypes.casting.rules import STRING
from dltypes.core.device import CPU, Device, choose, device_named
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import NARROWED_BY_JAX, SPELLINGS, from_array_dtype, spelling
from dltypes.errors import ExchangeError
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels
from dltypes_jax import kernels

NAME = "jax"
IS_MUTABLE = False
KERNELS: Kernels = kernels
DLPACK = frozenset(d for d in SPELLINGS[NAME] if kernels.has(d) and kernels.can_view(d))

_dtype_of = cache(from_array_dtype)


def describe(value: Any) -> Description | None:
    if type(value).__name__ != "ArrayImpl":
        if isinstance(value, sparse.JAXSparse):
            _, dtype, place = describe(value.data) or ("", _dtype_of(value.dtype), None)
            return type(value).__name__, dtype, place
        if not isinstance(value, jax.Array):
            return None
        if kernels.is_traced(value):
            return "dense", _dtype_of(value.dtype), None
    if value.is_deleted():
        raise ExchangeError("the array was deleted", "convert it before it is donated")
    place = _place_of(value.sharding)
    return "dense" if place else "sharded", _dtype_of(value.dtype), place


@lru_cache(maxsize=256)
def _place_of(sharding: Any) -> Device | None:
    first, *others = sharding.device_set
    return None if others else _neutral(first)


def identity(x: jax.Array) -> Hashable:
    return id(x)


def require(dtype: DType) -> None:
    if dtype in NARROWED_BY_JAX and not jax.config.jax_enable_x64:
        narrow = NARROWED_BY_JAX[dtype]
        raise ExchangeError(
            f"JAX is in its 32-bit mode, and would narrow {dtype} without a check",
            f'pass dtype="{narrow}" for a checked cast, or to="jax-x64" to keep 64 bits',
        )
    if not kernels.has(dtype) and dtype is not STRING:
        spelling(dtype, NAME)
        if dtype.bits == 6:
            raise ExchangeError(f"XLA has no arrays of {dtype}", 'pass dtype="float8_e4m3fn"')
        dtype.to(NAME)  # An older release may lack it.


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if mode == "jax-x64" else nullcontext()


def read_device(value: Any) -> Device | None:
    return _neutral(value) if isinstance(value, jax.Device) else None


@cache
def _neutral(device: Any) -> Device:
    number = device.local_hardware_id
    return device_named(device.platform, device.id if number is None else number)


def _present(kind: str) -> dict[Device, Any]:
    try:
        hosts = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        hosts = []
    others = [] if kind == "cpu" and hosts else jax.local_devices()
    if kind == "cuda":
        with suppress(RuntimeError):  # It need not be the default backend.
            others = jax.local_devices(backend="gpu")
    return {_neutral(device): device for device in (*hosts, *others)}


def native(device: Device) -> Any:
    present = _present(device.kind)
    return present[choose(device, present, NAME)]


def find(wanted: Device) -> Device:
    return _neutral(native(wanted))


def to_host(x: jax.Array, dtype: DType) -> tuple[Array, str | None]:
    if dtype.kind == "opaque":
        raise ExchangeError(f"an array of {dtype} has no values to hand over")
    array = np.asarray(x)
    if dtype is STRING or (dtype.bits or 0) < 8:
        return array.copy(), f"JAX stores {dtype} in a form of its own"  # It keeps the first.
    return array, None


def obstacle(array: Array, dtype: DType) -> str | None:
    if dtype is STRING or (dtype.bits or 0) < 8:
        return f"JAX stores {dtype} in a form of its own"
    return buffers.obstacle(array, buffers.ALIGNMENT)


def from_host(array: Array, dtype: DType, device: Device | None) -> Any:
    if dtype is STRING:
        if not array.size:
            raise ExchangeError("JAX cannot make an empty array of strings", "keep it in NumPy")
        array, device = buffers.as_text(array), device or CPU
    host, sharding = _host(device or Device("cpu"))
    # With no device asked for it stays uncommitted, so that JAX moves it to where it is used.
    if dtype is not STRING:
        # What `device_put` comes to, in a sixth of its time. It is private, and a transfer guard
        # allows only the public call.
        with suppress(AttributeError, KeyError, TypeError, jax.errors.JaxRuntimeError):
            shaped = jax.core.ShapedArray(array.shape, array.dtype)
            put = sys.modules["jax._src.interpreters"].pxla.batched_device_put
            return put(shaped, sharding, [array], [host], device is not None)
    with jax.default_device(host), jax.core.eval_context():
        return jax.device_put(array, device and host)


@cache
def _host(device: Device) -> tuple[Any, Any]:
    return native(device), jax.sharding.SingleDeviceSharding(native(device))


def compact(x: jax.Array) -> tuple[Any, str | None]:
    if (resident := kernels.in_device_memory(x)) is not x:
        return resident, "it is kept in host memory"
    # An array may have a layout of its own, and one that came by DLPack has its source's address.
    order = [axis for axis in x.format.layout.major_to_minor if x.shape[axis] > 1]
    if not x.size or (order == sorted(order) and not x.unsafe_buffer_pointer() % buffers.ALIGNMENT):
        return x, None
    reason = f"it is not in C order and aligned to {buffers.ALIGNMENT} bytes"
    return copy(x, _dtype_of(x.dtype)), reason


def capsule(x: jax.Array, stream: int | None) -> Any:
    if stream is None:
        synchronize(x)
    return x.__dlpack__(stream=stream)


def from_dlpack(producer: Any, dtype: DType) -> Any:
    # It may be a 64-bit type that is about to be narrowed, with a check.
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.dlpack.from_dlpack(producer)


def synchronize(x: jax.Array) -> None:
    if not kernels.is_traced(x):
        x.block_until_ready()


def move(x: jax.Array, device: Device, non_blocking: bool) -> jax.Array:
    with kernels.computing_on(x):
        result = jax.device_put(x, native(device))
    if not non_blocking:
        synchronize(result)
    return result


def copy(x: jax.Array, dtype: DType) -> jax.Array:
    if dtype is STRING or dtype.bits == 1:
        return jax.device_put(np.array(x), x.sharding)
    with kernels.computing_on(x):
        return x.copy()


def cast_natively(x: jax.Array, dtype: DType) -> jax.Array:
    if not (kernels.has(dtype) and kernels.has(_dtype_of(x.dtype))):
        return None
    with kernels.computing_on(x):
        return x.astype(dtype.to(NAME))


def with_plain_dtype(x: jax.Array, dtype: DType) -> tuple[Any, str | None]:
    """What JAX makes of a Python number gives way to the dtype of whatever it meets."""
    if not getattr(x, "weak_type", False):
        return x, None
    return cast_natively(x, dtype), "its dtype is weak"
