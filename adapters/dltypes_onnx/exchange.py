"""ONNX Runtime's values. It has no operations outside a session, so it has no kernels here."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import onnxruntime
from onnxruntime import OrtValue, SparseTensor

from dltypes.casting import buffers
from dltypes.casting.rules import STRING
from dltypes.core.device import CPU, Device, choose, device_named
from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import ONNX_CODES, parse_dtype, spelling, too_old
from dltypes.errors import ExchangeError, UsageError, failing_as
from dltypes.exchange.capsules import BOOL, FLOAT8_CODES, import_as_unsigned, labelled
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description

NAME = "onnx"
IS_MUTABLE = True
KERNELS = None

_BYTE, _BOOL = DTYPES["uint8"], DTYPES["bool"]
_new = OrtValue.ortvalue_from_shape_and_type
# The wrapper has had DLPack for fewer releases than the class within it.
_take_capsule = onnxruntime.capi.onnxruntime_pybind11_state.OrtValue.from_dlpack


def _works(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except Exception:  # Its errors have no base class of their own.
        return False
    return True


# What the newest release holds, and what the installed one says that it can do.
_KNOWN = {d: code for code, d in ONNX_CODES.items() if d.kind != "complex" and d.bits != 6}
_CODES = {d: code for d, code in _KNOWN.items() if d is STRING or _works(_new, [1], code)}
_PACKED = {dtype: dtype.bits for dtype in _CODES if dtype.bits and dtype.bits < 8}
DLPACK_IF_UPGRADED = frozenset(
    dtype
    for dtype in FLOAT8_CODES.keys() & _CODES.keys()
    if not _works(_new([1], _CODES[dtype])._ortvalue.__dlpack__)
)
DLPACK = frozenset(_CODES) - {STRING, *_PACKED, *DLPACK_IF_UPGRADED}
_TAKES_BOOL = _works(
    _take_capsule, buffers.aligned_empty([1], buffers.numpy_dtype(_BOOL)).__dlpack__()
)
_COPIES_VALUES = _works(_new([1], _CODES[_BYTE]).update_inplace, _new([1], _CODES[_BYTE]))
# DLPack's codes for the types that NumPy does not export.
_DLPACK_CODES = {DTYPES["bfloat16"]: 4, **FLOAT8_CODES}


def describe(value: Any) -> Description | None:
    if type(value) is OrtValue:
        inner = value._ortvalue
        if inner.is_tensor():
            return "dense", ONNX_CODES[inner.element_type()], _device_of(inner)
        if not inner.is_sparse_tensor():
            raise ExchangeError(
                "the OrtValue is a sequence, a map or empty", "take it from `session.run`"
            )
        value = value.as_sparse_tensor()
    if type(value) is SparseTensor:
        dtype = parse_dtype(value.data_type().removeprefix("sparse_"))
        return "sparse", dtype, device_named(value.device_name(), 0)
    if type(value).__name__ in ("TensorProto", "SparseTensorProto"):
        raise ExchangeError(
            "a TensorProto is part of a file, not a tensor", "read it with `onnx.numpy_helper`"
        )
    return None


def _device_of(inner: Any) -> Device:
    name = inner.device_name()
    if name == "Cpu":
        return CPU
    return device_named(name, inner.__dlpack_device__()[1] if name.lower() == "cuda" else 0)


def identity(x: Any) -> Hashable:
    return id(x)


def require(dtype: DType) -> None:
    if dtype not in _CODES:
        spelling(dtype, NAME)
        if dtype in _KNOWN:
            raise too_old("ONNX Runtime", dtype)
        hint = 'pass dtype="float8_e4m3fn"'
        if dtype.element:
            hint = f"keep the real and imaginary parts as two {dtype.element} tensors"
        raise ExchangeError(f"ONNX Runtime has no tensors of {dtype}", hint)


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    if not isinstance(value, onnxruntime.OrtDevice):
        return None
    return Device("cuda" if value.device_type() else "cpu", value.device_id())


def find(wanted: Device) -> Device:
    if wanted.kind == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        device = Device("cuda", wanted.number or 0)
        with failing_as(UsageError, f"ONNX Runtime cannot use {device}"):
            _empty([1], _BYTE, device)  # It has no list of devices to ask.
        return device
    return choose(wanted, [CPU], "ONNX Runtime")


def to_host(x: Any, dtype: DType) -> tuple[Array, str | None]:
    if dtype is STRING:
        return x.numpy(), "ONNX Runtime stores strings in a form of its own"
    inner = x._ortvalue
    if dtype in _PACKED:
        array = buffers.unpacked(_bytes_of(x, dtype), _PACKED[dtype], inner.shape())
        return array.view(buffers.numpy_dtype(dtype)), f"ONNX Runtime packs {dtype}"
    # Its own `numpy()` lacks most narrow floats, and may let go of memory that the value borrows.
    return buffers.view_at(inner.data_ptr(), inner.shape(), dtype, x), None


def _bytes_of(x: Any, dtype: DType) -> Array:
    return buffers.view_at(x.data_ptr(), (dtype.nbytes(x.shape()),), _BYTE, x)


def obstacle(array: Array, dtype: DType) -> str | None:
    if dtype is STRING or dtype in _PACKED:
        return f"ONNX Runtime stores {dtype} in a form of its own"
    if dtype in DLPACK_IF_UPGRADED:
        return f"the installed ONNX Runtime cannot share {dtype}, and an upgrade would"
    return buffers.obstacle(array)


def from_host(array: Array, dtype: DType, device: Device | None) -> Any:
    if dtype is STRING:
        from dltypes_onnx import single_ops

        return single_ops.strings(array)
    if dtype in DLPACK:
        # With `ortvalue_from_numpy`, only the Python wrapper would hold on to the memory, and what
        # its `numpy()` returns would dangle once that is gone.
        return _from_array(array if array.flags.writeable else buffers.unlocked(array), dtype)
    result = _empty(array.shape, dtype, CPU)
    data = buffers.packed(array, _PACKED[dtype]) if dtype in _PACKED else array.view("B").ravel()
    _bytes_of(result, dtype)[:] = data
    return result


def _from_array(array: Array, dtype: DType) -> Any:
    if (code := _DLPACK_CODES.get(dtype)) is None:
        return from_dlpack(array, dtype)
    bits = array.view("H" if array.itemsize == 2 else "B")
    return OrtValue(_take_capsule(labelled(bits.__dlpack__(), code)))


def _empty(shape: Any, dtype: DType, device: Device) -> Any:
    return _new(list(shape), _CODES[dtype], *device)


def compact(x: Any) -> tuple[Any, str | None]:
    if x.data_ptr() % buffers.ALIGNMENT == 0:
        return x, None
    return copy(x, ONNX_CODES[x.element_type()]), f"it is not aligned to {buffers.ALIGNMENT} bytes"


def capsule(x: Any, stream: int | None) -> Any:
    result = x._ortvalue.__dlpack__()  # A run waits for its stream before it returns.
    # An older release labels bool as uint8.
    return labelled(result, BOOL) if x.element_type() == _CODES[_BOOL] else result


def from_dlpack(producer: Any, dtype: DType) -> Any:
    if dtype is _BOOL and not _TAKES_BOOL:  # It takes uint8 then, with a flag.
        return OrtValue(import_as_unsigned(lambda p: _take_capsule(p.__dlpack__(), True), producer))
    return OrtValue(_take_capsule(producer.__dlpack__()))


def synchronize(x: Any) -> None:
    """Its copies have ended when they return."""


def move(x: Any, device: Device, non_blocking: bool) -> Any:
    dtype, place = ONNX_CODES[x.element_type()], _device_of(x._ortvalue)
    if not (_COPIES_VALUES or place == device == CPU or 0 in x.shape()):
        return _move_in_session(x, dtype, place, device)
    result = _empty(x.shape(), dtype, device)
    if place == device == CPU:
        _bytes_of(result, dtype)[:] = _bytes_of(x, dtype)
    elif 0 not in x.shape():
        result.update_inplace(x)
    return result


def _move_in_session(x: Any, dtype: DType, place: Device, device: Device) -> Any:
    from dltypes_onnx import single_ops

    if dtype in _PACKED:
        message = f"the installed ONNX Runtime cannot copy {dtype} from {place} to {device}"
        raise ExchangeError(message, "upgrade it")
    return single_ops.copy(x, place if device == CPU else device, device)


def copy(x: Any, dtype: DType) -> Any:
    if dtype is STRING:
        return from_host(x.numpy(), dtype, None)
    return move(x, _device_of(x._ortvalue), False)


def cast_natively(x: Any, dtype: DType) -> Any:
    from dltypes_onnx import single_ops

    return single_ops.cast(x, dtype, _device_of(x._ortvalue)) if dtype in _CODES else None


def with_plain_dtype(x: Any, dtype: DType) -> tuple[Any, str | None]:
    return x, None
