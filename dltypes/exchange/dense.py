"""Convert one dense tensor: within its framework, through the host, or by DLPack."""

from __future__ import annotations

from typing import Any

from dltypes.casting.rules import OBJECT, STRING, is_number
from dltypes.core.device import CPU, Device
from dltypes.core.dtype import DType
from dltypes.errors import ExchangeError, UsageError
from dltypes.exchange import casts
from dltypes.exchange.request import Request
from dltypes.protocols import Array, registry
from dltypes.protocols.tensors import ExchangeAdapter

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}


def convert(
    x: Any, source: ExchangeAdapter, dtype: DType, place: Device | None, request: Request
) -> Any:
    target = request.target
    if target is None or target is source:
        return _within(x, source, dtype, place, request)
    if place is None or place.kind == "meta":
        raise ExchangeError(
            f"a {'meta' if place else 'traced'} tensor has no values to give to {target.NAME}",
            "convert real data, outside the traced function",
        )
    if dtype is OBJECT:  # Each element is checked when it is read.
        dtype = STRING
        casts.require_strings(x)
    wanted = request.dtype or dtype
    target.require(wanted)
    if request.copy is False and wanted is not dtype:
        raise needs_copy(f"{dtype} is cast to {wanted}")
    if request.is_plain and place == CPU:  # The common case, which must cost next to nothing.
        array, reason = source.to_host(x, dtype)
        return _hand_over(array, reason, source, target, dtype, None, request.copy)
    device = None if request.device is None and place == CPU else _device(place, target, request)
    if place.kind == "cuda" and device and device.kind == "cuda":
        result = by_dlpack(x, source, dtype, place, target, device, request)
    else:
        result = _through_host(x, source, dtype, place, target, device, request)
    return result if request.memory_format is None else _formatted(result, target, request)


def needs_copy(reason: str) -> ExchangeError:
    return ExchangeError(f"copy=False, but a copy is needed: {reason}", "leave `copy` out")


def _device(place: Device, target: ExchangeAdapter, request: Request) -> Device | None:
    """Where the result goes. None leaves the choice of a CPU to the target."""
    wanted = request.device
    if wanted is not None and not wanted.includes(place):
        found = target.find(wanted)
    elif place.kind == "cpu" or (target.IS_MUTABLE is None and wanted is None):
        try:  # Every CPU device is the same host, and only some frameworks number them.
            found = target.find(place if place.kind == "cpu" else CPU)
        except UsageError:
            found = target.find(wanted or CPU)
    elif place.kind != "cuda" and wanted is None:
        raise ExchangeError(
            f"frameworks cannot share memory on {place}", "to go through the host, pass `device=`"
        )
    else:
        found = target.find(place)
    if request.copy is False and found != place and not found.kind == place.kind == "cpu":
        raise needs_copy(f"it moves from {place} to {found}")
    return found


def _within(
    x: Any, home: ExchangeAdapter, dtype: DType, place: Device | None, request: Request
) -> Any:
    wanted, device = request.dtype or dtype, request.device
    device = None if device is None or device.includes(place) else home.find(device)
    if request.copy is False and (device or wanted is not dtype):
        raise needs_copy(f"it moves to {device}" if device else f"{dtype} is cast to {wanted}")
    if wanted is not dtype:
        home.require(wanted)
    elif request.dtype:
        x, reason = home.with_plain_dtype(x, dtype)
        if reason and request.copy is False:
            raise needs_copy(reason)
    # Two CPU devices may share the memory of a tensor that moved between them.
    is_moved = device is not None and (device.kind, (place or CPU).kind) != ("cpu", "cpu")
    is_new = is_moved or wanted is not dtype
    result = x
    if device and wanted is not dtype and not _casts_first(home, dtype, place, wanted):
        result, place, device = home.move(result, device, False), device, None
    if wanted is not dtype:
        result = _cast_within(result, home, dtype, place, wanted, request)
    if device:
        # Work on the host does not wait for a move that is under way.
        is_read_here = device.kind == "cpu" and request.memory_format is not None
        result = home.move(result, device, request.non_blocking and not is_read_here)
    if request.memory_format is not None:
        formatted = _formatted(result, home, request)
        result, is_new = formatted, is_new or formatted is not result
    if request.copy and not is_new:
        return kept_on(place, home.copy(result, wanted), home)
    return result


def kept_on(place: Device | None, x: Any, home: ExchangeAdapter) -> Any:
    """TensorFlow leaves on the host most int32 results, and those of ops with no GPU kernel."""
    if place is None or place.kind == "cpu":
        return x
    description = home.describe(x)
    return home.move(x, place, False) if description and description[2] == CPU else x


def _casts_first(home: ExchangeAdapter, dtype: DType, place: Device | None, wanted: DType) -> bool:
    """Narrowing comes before moving: fewer bytes move, and float64 never reaches `mps`."""
    ops = home.KERNELS
    if ops is None or not (ops.has(dtype) and ops.has(wanted)):
        return place is not None and place.kind == "cpu"  # Only the host can do it.
    return (wanted.bits or 0) <= (dtype.bits or 0)


def _cast_within(
    x: Any, home: ExchangeAdapter, dtype: DType, place: Device | None, to: DType, request: Request
) -> Any:
    is_meta = place is not None and place.kind == "meta"
    result = casts.in_framework(x, home, dtype, to, "native" if is_meta else request.casting)
    if result is not None:
        return kept_on(place, result, home)
    is_traced = home.KERNELS is not None and not home.KERNELS.is_readable(x)
    casts.require_host(home, None if is_traced else place, dtype, to)
    array = casts.on_host(home.to_host(x, dtype)[0], dtype, to, request.casting)
    return _adopt(array, home, to, place)


def _formatted(x: Any, home: ExchangeAdapter, request: Request) -> Any:
    if home.NAME != "torch":
        raise UsageError(f"{home.NAME} has no memory formats", "`memory_format` is for torch")
    formats = registry.adapter("torch").memory_formats()
    result = formats.in_memory_format(x, request.memory_format, not request.is_nested)
    if request.copy is False and result is not x:
        raise needs_copy("its memory format changes")
    return result


def _through_host(
    x: Any,
    source: ExchangeAdapter,
    dtype: DType,
    place: Device,
    target: ExchangeAdapter,
    device: Device | None,
    request: Request,
) -> Any:
    wanted, is_new = request.dtype or dtype, False
    if wanted is not dtype:
        x, dtype, is_new = _cast_if_able(x, source, dtype, wanted, request)
    if place.kind != "cpu":
        x, is_new = source.move(x, CPU, False), True
    array, reason = source.to_host(x, dtype)
    if wanted is not dtype:
        array, is_new = casts.on_host(array, dtype, wanted, request.casting), True
    reason = "it is cast or moved" if is_new else reason
    if device is None or device.kind == "cpu":
        return _hand_over(array, reason, source, target, wanted, device, request.copy)
    # The move makes the copy, so the memory is only borrowed. Then it must have been read when this
    # returns, unless the caller asks for what that means in torch.
    is_borrowed = not (reason or target.obstacle(array, wanted))
    staged = _hand_over(array, reason, source, target, wanted, None, False if is_borrowed else None)
    may_return_early = not is_borrowed or target.NAME == "torch"
    return target.move(staged, device, request.non_blocking and may_return_early)


def _hand_over(
    array: Array,
    reason: str | None,
    source: ExchangeAdapter,
    target: ExchangeAdapter,
    dtype: DType,
    device: Device | None,
    copy: bool | None,
) -> Any:
    """`reason` says why the array is already a copy, if it is."""
    if copy is False:
        if reason := reason or target.obstacle(array, dtype):
            raise needs_copy(reason)
        return target.from_host(array, dtype, device)
    if reason:
        return _adopt(array, target, dtype, device)
    if target.IS_MUTABLE is False:
        # A read-only NumPy array may be a view of memory that still changes.
        is_safe = source.IS_MUTABLE is False
    else:
        is_safe = target.IS_MUTABLE is None or array.flags.writeable
    if copy or not is_safe or target.obstacle(array, dtype):
        return _from_copy(array, target, dtype, device)
    return target.from_host(array, dtype, device)


def _adopt(array: Array, target: ExchangeAdapter, dtype: DType, device: Device | None) -> Any:
    """For an array that nothing else refers to."""
    from dltypes.casting.buffers import unlocked

    if is_number(dtype) and target.obstacle(array, dtype):
        return _from_copy(array, target, dtype, device)
    return target.from_host(unlocked(array), dtype, device)


def _from_copy(array: Array, target: ExchangeAdapter, dtype: DType, device: Device | None) -> Any:
    from dltypes.casting.buffers import aligned_copy

    return target.from_host(aligned_copy(array), dtype, device)


def _cast_if_able(
    x: Any, home: ExchangeAdapter, dtype: DType, wanted: DType, request: Request
) -> tuple[Any, DType, bool]:
    ops = home.KERNELS
    if ops and not ops.is_readable(x):  # It is refused when it is handed over.
        return x, dtype, False
    result = casts.in_framework(ops.detach(x) if ops else x, home, dtype, wanted, request.casting)
    return (x, dtype, False) if result is None else (result, wanted, True)


def by_dlpack(
    x: Any,
    source: ExchangeAdapter,
    dtype: DType,
    place: Device,
    target: ExchangeAdapter,
    device: Device,
    request: Request,
) -> Any:
    wanted, carried = request.dtype or dtype, source.DLPACK & target.DLPACK
    target.find(place)
    is_temporary = False
    if wanted is not dtype and wanted in carried:
        x, dtype, is_temporary = _cast_if_able(x, source, dtype, wanted, request)
        x = kept_on(place, x, source)
    if dtype not in carried:
        raise _not_carried(source, target, dtype, place)
    x, reason = source.compact(x)
    if reason and request.copy is False:
        raise needs_copy(reason)
    shared = result = target.from_dlpack(_Producer(x, source, place), dtype)
    if wanted is not dtype:
        result = _cast_within(result, target, dtype, place, wanted, request)
    if device != place:
        result = target.move(result, device, False)
    is_safe = source.IS_MUTABLE == target.IS_MUTABLE and not (is_temporary or reason)
    if result is shared and (request.copy or (request.copy is None and not is_safe)):
        result = kept_on(place, target.copy(result, wanted), target)
    if result is not shared:
        # The source's allocator does not know of the target's stream, and reuses memory at once.
        target.synchronize(result)
    return result


def _not_carried(
    source: ExchangeAdapter, target: ExchangeAdapter, dtype: DType, place: Device
) -> ExchangeError:
    hint = 'cast it first, or go through the host with device="cpu"'
    for side, other in ((source, target), (target, source)):
        if dtype in getattr(side, "DLPACK_IF_UPGRADED", ()) and dtype in other.DLPACK:
            hint = f"upgrade the runtime of {side.NAME}, {hint}"
    return ExchangeError(f"{source.NAME} cannot hand {dtype} to {target.NAME} on {place}", hint)


class _Producer:
    """Consumers pass their own stream here, where they have one.

    The capsule is unversioned whatever `max_version` says, as the protocol allows: only torch
    writes the other kind. So it has no read-only flag, and `by_dlpack` copies where that matters.
    """

    def __init__(self, x: Any, source: ExchangeAdapter, place: Device) -> None:
        self.x, self.source, self.place = x, source, place

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        return self.source.capsule(self.x, stream)

    def __dlpack_device__(self) -> Any:
        if hasattr(self.x, "__dlpack_device__"):
            return self.x.__dlpack_device__()
        # Older releases of TensorFlow and ONNX Runtime give a capsule, but lack this method.
        return _DLPACK_DEVICES[self.place.kind], self.place.number
