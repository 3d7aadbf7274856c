from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import ensure_initialized
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.framework.weak_tensor import WeakTensor

from dltypes.casting import buffers
from dltypes.casting.rules import STRING
from dltypes.core.device import CPU, Device, choose, device_named, parse_device
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import TENSORFLOW_CODES
from dltypes.errors import ExchangeError
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels
from dltypes_tensorflow import kernels
from dltypes_tensorflow.dtypes import from_native, to_native

NAME = "tensorflow"
IS_MUTABLE = False
KERNELS: Kernels = kernels
DLPACK = frozenset(
    d for d in TENSORFLOW_CODES.values() if kernels.has(d) and not d.name.startswith("float8")
)

_CODES = {dtype: code for code, dtype in TENSORFLOW_CODES.items()}
_STRUCTURES = {tf.SparseTensor: "sparse", tf.RaggedTensor: "ragged", tf.IndexedSlices: "sliced"}
_DEVICE_TYPES = {"cuda": "GPU", "mps": "GPU"}


def describe(value: Any) -> Description | None:
    place: Device | None
    if type(value) is EagerTensor:
        dtype, place = TENSORFLOW_CODES[value._datatype_enum()], _neutral(value.backing_device)
    elif isinstance(value, tf.Tensor | tf.Variable):
        dtype = TENSORFLOW_CODES[value.dtype.base_dtype.as_datatype_enum]
        place = _neutral(value.device) if kernels.is_readable(value) else None
    elif type(value) in _STRUCTURES and (values := describe(value.values)):
        return _STRUCTURES[type(value)], values[1], values[2]
    else:
        return describe(value.tensor) if isinstance(value, WeakTensor) else None
    return "quantized" if dtype.kind == "quantized" else "dense", dtype, place


def identity(x: Any) -> Hashable:
    return id(x)


def require(dtype: DType) -> None:
    if dtype not in DLPACK:
        to_native(dtype)


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    if isinstance(value, tf.config.LogicalDevice | tf.config.PhysicalDevice):
        return parse_device(value.name)
    return parse_device(value.to_string()) if isinstance(value, tf.DeviceSpec) else None


@cache
def _neutral(name: str) -> Device:
    found = tf.DeviceSpec.from_string(name)
    is_metal = found.device_type == "GPU" and sys.platform == "darwin"
    return device_named("mps" if is_metal else found.device_type, found.device_index)


@cache
def _native(device: Device) -> str:
    ensure_initialized()
    kind = _DEVICE_TYPES.get(device.kind, device.kind.upper())
    return f"/job:localhost/replica:0/task:0/device:{kind}:{device.number}"


def find(wanted: Device) -> Device:
    return choose(wanted, (_neutral(d.name) for d in tf.config.list_logical_devices()), NAME)


def to_host(x: Any, dtype: DType) -> tuple[Array, str | None]:
    if dtype.kind == "opaque":
        raise ExchangeError(f"a tensor of {dtype} has no values to hand over")
    if type(x) is not EagerTensor:
        x = tf.convert_to_tensor(x)
    if dtype is STRING:
        return np.array(x._numpy(), object), "TensorFlow stores strings in a form of its own"
    # Unlike `numpy()`, this shares the memory. It makes a scalar of rank 0.
    array = x._numpy()
    if type(array) is not np.ndarray:
        array = (
            tf.reshape(x, [1])._numpy().reshape(()) if tf.executing_eagerly() else np.array(array)
        )
    array.setflags(False)
    return array, None


def obstacle(array: Array, dtype: DType) -> str | None:
    if dtype is STRING:
        return "TensorFlow stores strings in a form of its own"
    return buffers.obstacle(array, buffers.ALIGNMENT)


def from_host(array: Array, dtype: DType, device: Device | None) -> Any:
    if dtype is STRING:
        array = buffers.as_bytes(array)
    # `tf.constant` would look at the values, and follow the caller's `tf.device`.
    return EagerTensor(array, _native(device or CPU), _CODES[dtype])


def compact(x: Any) -> tuple[Any, str | None]:
    _require_same_numbers()
    with kernels.computing_on(x) as plain:
        return plain, None


def capsule(x: Any, stream: int | None) -> Any:
    synchronize(x)  # It cannot make another stream wait.
    return tf.experimental.dlpack.to_dlpack(x)


def from_dlpack(producer: Any, dtype: DType) -> Any:
    _require_same_numbers()
    return tf.experimental.dlpack.from_dlpack(producer.__dlpack__())


def _require_same_numbers() -> None:
    """DLPack counts GPUs as CUDA does, and TensorFlow counts its logical ones."""
    visible = tf.config.get_visible_devices("GPU")
    is_prefix = visible == tf.config.list_physical_devices("GPU")[: len(visible)]
    if not is_prefix or len(visible) != len(tf.config.list_logical_devices("GPU")):
        raise ExchangeError(
            "TensorFlow numbers its GPUs differently from the other frameworks",
            'choose GPUs with CUDA_VISIBLE_DEVICES, or go through the host with device="cpu"',
        )


def synchronize(x: Any) -> None:
    with kernels.computing_on(x):
        tf.raw_ops.SyncDevice()


def move(x: Any, device: Device, non_blocking: bool) -> Any:
    with kernels.computing_on(x) as plain, tf.device(_native(device)):
        result = tf.identity(plain)
        # `identity` leaves on the host int32, and each type that it has no GPU kernel for.
        is_movable = kernels.is_readable(plain) and plain.dtype != tf.string
        if is_movable and _neutral(result.backing_device) != device:
            result = plain._copy(device_name=_native(device))
    if not non_blocking and kernels.is_readable(result):
        synchronize(result)
    return result


def copy(x: Any, dtype: DType) -> Any:
    with kernels.computing_on(x) as plain:
        if dtype in DLPACK or dtype is STRING:
            return kernels.copy(plain)
        if not kernels.is_readable(plain):
            return tf.identity(plain)
        array = buffers.aligned_copy(np.asarray(plain.numpy()))  # No kernel copies these.
    return move(from_host(array, dtype, None), _neutral(plain.backing_device), False)


def cast_natively(x: Any, dtype: DType) -> Any:
    source = from_native(x.dtype)
    if source is None or not (kernels.has(source) and kernels.has(dtype)):
        return None
    with kernels.computing_on(x) as plain:
        if source.name.startswith("float8") and dtype.kind != "floating":
            plain = tf.cast(plain, tf.float32)
        return kernels.cast(plain, dtype)


def with_plain_dtype(x: Any, dtype: DType) -> tuple[Any, str | None]:
    """With NumPy-like promotion, a weak tensor gives way to the dtype of whatever it meets."""
    if not isinstance(x, WeakTensor):
        return x, None
    return cast_natively(x, dtype), "its dtype is weak"
