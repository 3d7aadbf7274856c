"""The arguments of `convert`, checked and in neutral terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dltypes.casting.rules import FLOAT4, MODES, Casting
from dltypes.core import dtype_names
from dltypes.core.device import Device, parse_device
from dltypes.core.dtype import DType
from dltypes.errors import UsageError, did_you_mean
from dltypes.exchange import specs
from dltypes.protocols import registry
from dltypes.protocols.tensors import ExchangeAdapter

_KINDS = ("floating", "integer", "complex")
_FRAMEWORKS = ("numpy", "torch", "jax", "jax-x64", "tensorflow", "onnx", "cupy")

# Plain dicts, since `torch.compile` warns of each `functools.cache` that it meets.
_adapters: dict[type, ExchangeAdapter | None] = dict.fromkeys((dict, list, tuple))
_plain_requests: dict[tuple[Any, ...], Request] = {}


@dataclass(frozen=True, slots=True)
class Request:
    """None stands for "as it is". `casts` has the dtype for each source dtype or kind."""

    target: ExchangeAdapter | None = None
    mode: str | None = None
    dtype: DType | None = None
    device: Device | None = None
    copy: bool | None = None
    casting: Casting = "checked"
    non_blocking: bool = False
    memory_format: Any = None
    casts: Mapping[DType | str, DType] = field(default_factory=dict)
    is_nested: bool = False
    is_plain: bool = field(init=False)

    def __post_init__(self) -> None:
        is_plain = self.dtype is None and self.device is None and self.memory_format is None
        object.__setattr__(self, "is_plain", is_plain)

    def for_tensor(self, dtype: DType) -> Request:
        return replace(self, dtype=self.casts.get(dtype) or self.casts.get(dtype.kind), casts={})


def adapter_of(cls: type) -> ExchangeAdapter | None:
    if cls in _adapters:
        return _adapters[cls]
    owner = next(registry.owners(cls, "exchange"), None)
    return _adapters.setdefault(cls, None if owner is None else registry.adapter(owner).exchange())


def source_of(x: Any) -> ExchangeAdapter | None:
    """An object may have `__dlpack__` though its class has not."""
    # torch.compile cannot trace the search for that attribute, and a container has none.
    if (found := adapter_of(type(x))) or isinstance(x, (dict, list, tuple)):
        return found
    return registry.adapter(registry.DLPACK).exchange() if registry.speaks_dlpack(x) else None


def plain_request(to: str, copy: bool | None, casting: Casting, non_blocking: bool) -> Request:
    key = to, copy, casting, non_blocking
    try:
        return _plain_requests[key]
    except (KeyError, TypeError):
        request = read_request(to, None, None, None, copy, casting, non_blocking, None)
    return _plain_requests.setdefault(key, request)


def read_request(
    to: str | None,
    dtype: Any,
    device: Any,
    like: Any,
    copy: bool | None,
    casting: Casting,
    non_blocking: bool,
    memory_format: Any,
) -> Request:
    if casting not in MODES:
        raise UsageError(f"unknown casting `{casting}`", "use " + ", ".join(MODES))
    if not (copy is None or isinstance(copy, bool)):
        raise UsageError(f"copy must be True, False or None, not {copy!r}")
    target = None if to is None else _target(to)
    place = None if device is None else _read_device(device)
    if like is not None:
        target, dtype, place = _follow(like, target, dtype, place)
    if target and place is None and (kind := registry.adapter(target.NAME).default_device):
        place = Device(kind)
    casts = {}
    if isinstance(dtype, Mapping):
        casts = {_read_key(key): read_dtype(value, to) for key, value in dtype.items()}
    return Request(
        target,
        to if to in dtype_names.MODES else None,
        None if dtype is None or isinstance(dtype, Mapping) else read_dtype(dtype, to),
        place,
        copy,
        casting,
        bool(non_blocking),
        memory_format,
        casts,
    )


def read_dtype(value: Any, to: str | None = None) -> DType:
    # ONNX's dtypes are bare numbers. `float` and `int` stay ambiguous whatever the target.
    found = specs.dtype(value, "onnx" if to == "onnx" and type(value) is int else None)
    return FLOAT4 if found.lanes > 1 else found


def _read_key(key: Any) -> DType | str:
    return key if isinstance(key, str) and key in _KINDS else read_dtype(key)


def _target(to: Any) -> ExchangeAdapter:
    choices = "use " + ", ".join(_FRAMEWORKS)
    if not isinstance(to, str):
        raise UsageError(
            f"`to` is a framework's name, not a {type(to).__name__}",
            f"{choices}; a dtype goes in `dtype=`, a device in `device=`, a tensor in `like=`",
        )
    if to == "keras":
        raise UsageError("Keras has no tensors of its own", "name its backend")
    name = dtype_names.MODES.get(to, to)
    if not registry.provides(name, "exchange"):
        otherwise = f"{choices}; a dtype goes in `dtype=`, and a device in `device=`"
        raise UsageError(f"unknown framework `{to}`", did_you_mean(to, _FRAMEWORKS, otherwise))
    return registry.adapter(name).exchange()


def _read_device(value: Any) -> Device:
    if isinstance(value, str):
        return parse_device(value)
    owner = adapter_of(type(value))
    if owner is None or (found := owner.read_device(value)) is None:
        raise UsageError(
            f"a {type(value).__name__} is not one device",
            "pass a framework's device, or a name such as cpu or cuda:1",
        )
    return found


def _follow(
    like: Any, target: ExchangeAdapter | None, dtype: Any, device: Device | None
) -> tuple[ExchangeAdapter, Any, Device | None]:
    owner = adapter_of(type(like))
    if owner is None or (description := owner.describe(like)) is None:
        raise UsageError(f"`like` must be a tensor, not a {type(like).__name__}")
    if target not in (None, owner):
        raise UsageError(f"`like` is a tensor of {owner.NAME}, but `to` is not", "leave one out")
    structure, its_dtype, its_device = description
    if structure == "sharded" and device is None:
        raise UsageError("`like` is sharded, so it names no one device", "add `device=`")
    return owner, its_dtype if dtype is None else dtype, device or its_device
