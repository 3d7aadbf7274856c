from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from dltypes.casting import buffers
from dltypes.casting.rules import FLOAT4, named
from dltypes.core.device import CPU, Device, choose, device_named
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import SPELLINGS, spelling
from dltypes.errors import ExchangeError, UsageError
from dltypes.exchange.capsules import FLOAT8_CODES, import_as_unsigned, labelled
from dltypes.protocols import Array
from dltypes.protocols.tensors import Description, Kernels
from dltypes_torch import kernels
from dltypes_torch.tensors import view_of

NAME = "torch"
IS_MUTABLE = True
KERNELS: Kernels = kernels
DLPACK = frozenset(filter(kernels.has, SPELLINGS[NAME]))

_DTYPES = {getattr(torch, d.name): FLOAT4 if d.lanes > 1 else d for d in SPELLINGS[NAME]}
# By name, since the `torch.compile` of 2.8 cannot look up an object of ours.
_NATIVE = {dtype.name: native for native, dtype in _DTYPES.items()}
_IN_NUMPY = named(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 "
    "complex128"
)
# The others cross as integers of the same width.
_CARRIERS = {8: (torch.int8, np.int8), 16: (torch.int16, np.int16), 32: (torch.int32, np.int32)}
_MEMORY_FORMATS = {torch.contiguous_format: None, torch.channels_last: 4, torch.channels_last_3d: 5}
_STRIDED, _Tensor, _from_numpy = torch.strided, torch.Tensor, torch.from_numpy
_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_is_compiling = torch.compiler.is_compiling


def describe(value: Any) -> Description | None:
    if type(value) is not _Tensor:
        if not isinstance(value, _Tensor):
            return None
        if torch.nn.parameter.is_lazy(value):
            raise ExchangeError("a lazy parameter has no values yet", "run its module once")
        if hasattr(value, "full_tensor"):
            return "sharded", _DTYPES[value.dtype], None
    dtype, structure = _DTYPES[value.dtype], "dense"
    if value.is_nested or value.layout is not _STRIDED:
        structure = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
    elif dtype.kind == "quantized":
        structure = "quantized"
    return structure, dtype, CPU if value.is_cpu else read_device(value.device)


def identity(x: torch.Tensor) -> Hashable:
    if _is_compiling():  # The compiler tells tensors apart as keys, and in 2.8 it gives no `id`.
        return x  # type: ignore[no-any-return]
    is_plain = not (x.requires_grad or x.is_nested) and kernels.is_readable(x)
    return view_of(x) if is_plain and not _is_transforming() else id(x)


def require(dtype: DType) -> None:
    if dtype.name not in _NATIVE:
        spelling(dtype, NAME)


def in_mode(mode: str) -> AbstractContextManager[Any]:
    return nullcontext()


def read_device(value: Any) -> Device | None:
    if not isinstance(value, torch.device):
        return None
    return device_named(value.type, 0 if value.type in ("cpu", "meta") else value.index)


def find(wanted: Device) -> Device:
    present = [CPU]
    if wanted.kind == "meta":
        present.append(Device("meta", 0))
    elif wanted not in (CPU, Device("cpu")) and torch.accelerator.is_available():
        kind, current = torch.accelerator.current_accelerator().type, 0
        if torch.accelerator.device_count() > 1:
            current = torch.accelerator.current_device_index()
        numbers = dict.fromkeys([current, *range(torch.accelerator.device_count())])
        present += [device_named(kind, number) for number in numbers]
    return choose(wanted, present, NAME)


def _detached(x: torch.Tensor) -> torch.Tensor:
    may_be_traced = type(x) is not _Tensor or _dispatch_modes() or _is_jit_tracing()
    if _is_transforming() or _is_compiling() or (may_be_traced and not kernels.is_readable(x)):
        raise ExchangeError(
            "a traced tensor has no values to hand over",
            "convert real data, outside the traced function",
        )
    return x.detach() if x.requires_grad else x


def to_host(x: torch.Tensor, dtype: DType) -> tuple[Array, str | None]:
    x, reason = _detached(x), None
    if x.is_conj() or x.is_neg():
        x, reason = x.resolve_conj().resolve_neg(), "it is a lazily conjugated or negated view"
    if dtype in _IN_NUMPY:
        return x.numpy(), reason
    carried = x.view(_CARRIERS[8 * x.element_size()][0]).numpy()
    if dtype is FLOAT4:
        shape = (*x.shape[:-1], 2 * x.shape[-1]) if x.dim() else (2,)
        carried, reason = buffers.unpacked(carried.view(np.uint8), 4, shape), "torch packs float4"
    elif (dtype.bits or 0) < 8:
        carried, reason = _low_bits(carried, dtype), f"the spare bits of {dtype} are cleared"
    return carried.view(buffers.numpy_dtype(dtype)), reason


def _low_bits(codes: Array, dtype: DType) -> Array:
    """torch gives these types a byte and no arithmetic, so the byte may be anything."""
    size = 1 << (dtype.bits or 0)
    if codes.size and (codes.max() >= size or codes.min() < (dtype.min or 0)):
        raise ExchangeError(f"its bytes are not all values of {dtype}", "view it as int8 or uint8")
    return np.asarray(codes & size - 1)


def obstacle(array: Array, dtype: DType) -> str | None:
    if dtype is FLOAT4:
        return "torch packs float4"
    flags = array.flags
    if not (flags.aligned and array.dtype.isnative):
        return "it is misaligned" if array.dtype.isnative else buffers.obstacle(array)
    size = array.itemsize
    # NumPy calls an array contiguous whatever the strides of its axes of size 0 or 1.
    for stride in array.strides:
        if stride < 0 or stride % size:
            return "torch has no negative strides, and none that split an element"
    return None


def from_host(array: Array, dtype: DType, device: Device | None) -> Any:
    if dtype in _IN_NUMPY:
        if array.dtype.char in "qQ":  # The same as `long` here, but torch knows only that.
            array = array.view(dtype.name)
        return _from_numpy(array if array.flags.writeable else buffers.unlocked(array))
    if dtype is FLOAT4:
        if not array.ndim or array.shape[-1] % 2:
            raise ExchangeError(
                f"torch packs {dtype} in pairs, which the shape {list(array.shape)} does not allow",
                'make the last axis even, or pass dtype="float8_e4m3fn"',
            )
        array = buffers.packed(array, 4).reshape(*array.shape[:-1], array.shape[-1] // 2)
    carried = buffers.unlocked(array.view(_CARRIERS[8 * array.itemsize][1]))
    return _from_numpy(carried).view(_NATIVE[dtype.name])


def compact(x: torch.Tensor) -> tuple[Any, str | None]:
    x = _detached(x)
    if x.is_contiguous() and not (x.is_conj() or x.is_neg() or x.data_ptr() % buffers.ALIGNMENT):
        # torch allows any stride for an axis of size 1, and JAX reads a layout from the strides.
        return x.view(-1).view(x.shape) if 1 in x.shape else x, None
    result = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return result, f"it is not contiguous, aligned to {buffers.ALIGNMENT} bytes and resolved"


def capsule(x: torch.Tensor, stream: int | None) -> Any:
    if stream is None:
        synchronize(x)
    # torch exports only from the current device.
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        if code := FLOAT8_CODES.get(_DTYPES[x.dtype]):  # torch 2.8 has no float8 in DLPack.
            return labelled(x.view(torch.uint8).__dlpack__(stream=stream), code)
        return x.__dlpack__(stream=stream)


def from_dlpack(producer: Any, dtype: DType) -> Any:
    if dtype in FLOAT8_CODES:
        return import_as_unsigned(torch.from_dlpack, producer).view(_NATIVE[dtype.name])
    return torch.from_dlpack(producer)


def synchronize(x: torch.Tensor) -> None:
    if x.is_cuda:
        torch.cuda.current_stream(x.device).synchronize()


def move(x: torch.Tensor, device: Device, non_blocking: bool) -> torch.Tensor:
    kind = "xla" if device.kind == "tpu" else device.kind
    native = torch.device(kind) if kind in ("cpu", "meta") else torch.device(kind, device.number)
    return _bytewise(x, lambda plain: plain.to(native, non_blocking=non_blocking))


def copy(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    return _bytewise(x, torch.clone)


def _bytewise(x: torch.Tensor, operation: Any) -> torch.Tensor:
    """torch cannot copy the dtypes that it cannot compute with."""
    dtype = _DTYPES[x.dtype]
    if kernels.has(dtype) or x.is_quantized:
        return operation(x)
    return operation(x.view(_CARRIERS[8 * x.element_size()][0])).view(x.dtype)


def cast_natively(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    return kernels.cast(x, dtype) if kernels.has(dtype) and kernels.has(_DTYPES[x.dtype]) else None


def in_memory_format(x: torch.Tensor, memory_format: Any, strict: bool) -> torch.Tensor:
    if isinstance(memory_format, str):
        names = (memory_format, f"{memory_format}_format")
        memory_format = next((getattr(torch, n) for n in names if hasattr(torch, n)), None)
    if not isinstance(memory_format, torch.memory_format):
        raise UsageError("unknown memory format", "pass one of torch's, as in torch.channels_last")
    rank = _MEMORY_FORMATS.get(memory_format)
    if rank not in (None, x.dim()) and strict:
        raise UsageError(f"{memory_format} is for rank {rank}, and the tensor has rank {x.dim()}")
    if memory_format == torch.preserve_format or rank not in (None, x.dim()):
        return x
    if x.is_contiguous(memory_format=memory_format):
        return x
    return _bytewise(x, lambda plain: plain.contiguous(memory_format=memory_format))


def with_plain_dtype(x: torch.Tensor, dtype: DType) -> tuple[Any, str | None]:
    return x, None
