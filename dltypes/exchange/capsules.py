"""What a DLPack capsule says of its tensor. NumPy alone would refuse bfloat16 and the like."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dltypes.core.device import CPU, Device
from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import ExchangeError

UNSIGNED, BOOL = 1, 6
_FAMILIES = {0: "int", UNSIGNED: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()
FLOAT8_CODES = {DTYPES[f"float8_{name}"]: code for code, name in enumerate(_FLOAT8, BOOL + 1)}
_BYTES = {BOOL: "bool", **{code: dtype.name for dtype, code in FLOAT8_CODES.items()}}
# Pinned memory is the host's too. ROCm is `cuda`, as torch calls it.
_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 8: "mps", 10: "cuda", 11: "cpu", 13: "cuda"}
_VERSION, _VERSIONED, _READ_ONLY = (1, 1), b"dltensor_versioned", 1
# A versioned capsule has its version, its context, its deleter and its flags before the tensor.
_VERSIONED_OFFSET = 16 + 2 * ctypes.sizeof(ctypes.c_void_p)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Exported:
    """`tensor` points into `capsule`. This is a producer too, for one consumer."""

    capsule: Any
    tensor: DLTensor

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.device_type, self.tensor.device_id

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[: self.tensor.ndim]) if self.tensor.ndim else ()

    @property
    def dtype(self) -> DType:
        code, bits = self.tensor.code, self.tensor.bits
        name = f"{_FAMILIES[code]}{bits}" if code in _FAMILIES else _BYTES.get(code)
        found = DTYPES.get(name or "")
        if found is None or self.tensor.lanes != 1 or bits % 8 or bits != found.bits:
            message = f"its DLPack dtype (code {code}, {bits} bits) is not one that dltypes takes"
            raise ExchangeError(message, "cast it in its own library first")
        return found

    @property
    def device(self) -> Device:
        kind = _DEVICES.get(self.tensor.device_type, f"dlpack{self.tensor.device_type}")
        return CPU if kind == "cpu" else Device(kind, self.tensor.device_id)

    @property
    def is_writable(self) -> bool:
        """Only a versioned capsule can say so. Its flags lie just before the tensor."""
        if _name_of(self.capsule) != _VERSIONED:
            return False
        flags = ctypes.c_uint64.from_address(ctypes.addressof(self.tensor) - 8)
        return not flags.value & _READ_ONLY

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Its elements on the host, as raw bytes. NumPy 2.0 would refuse a versioned capsule."""
        tensor, size = self.tensor, self.tensor.bits // 8
        steps = tuple(size * n for n in tensor.strides[: tensor.ndim]) if tensor.strides else None
        data = tensor.data + tensor.byte_offset, not self.is_writable
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": f"|V{size}",
            "data": data,
            "strides": steps,
        }

    def is_compact(self, alignment: int) -> bool:
        step = 1
        for axis in reversed(range(self.tensor.ndim if self.tensor.strides else 0)):
            if self.shape[axis] > 1 and self.tensor.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return bool((self.tensor.data + self.tensor.byte_offset) % alignment == 0)


def export(x: Any, **options: Any) -> Exported:
    """Only a versioned capsule can say that its memory may be written to."""
    try:
        capsule = x.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # The protocol says to ask an older producer again, without a version.
        capsule = x.__dlpack__(**options)
    return Exported(capsule, tensor_in(capsule))


def labelled(capsule: Any, code: int) -> Any:
    """For a new capsule, whose producer cannot export the type that has this code."""
    tensor_in(capsule).code = code
    return capsule


def import_as_unsigned(consume: Callable[[Any], Any], producer: Any) -> Any:
    """For a consumer that does not know the producer's dtype."""
    relabelling = _Unsigned(producer)
    try:
        result = consume(relabelling)  # It keeps the description alive.
    finally:  # A producer may hand out the same description again.
        for exported, code in relabelling.changed:
            exported.tensor.code = code
    return result


class _Unsigned:
    def __init__(self, producer: Any) -> None:
        self.producer, self.__dlpack_device__ = producer, producer.__dlpack_device__
        self.changed: list[tuple[Exported, int]] = []

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        tensor = tensor_in(capsule)
        self.changed.append((Exported(capsule, tensor), tensor.code))
        tensor.code = UNSIGNED
        return capsule


def tensor_in(capsule: Any) -> DLTensor:
    """It points into the capsule, which must outlive it."""
    name = _name_of(capsule)
    offset = _VERSIONED_OFFSET if name == _VERSIONED else 0
    return DLTensor.from_address(_address_in(capsule, name) + offset)
