"""Convert a sparse, ragged, quantized or sharded tensor, by way of its dense parts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dltypes.casting.rules import FLOAT4
from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import CastError, ExchangeError, UsageError
from dltypes.exchange import dense
from dltypes.exchange.request import Request
from dltypes.protocols import registry
from dltypes.protocols.tensors import Description, ExchangeAdapter, Parts

_NAMES = {"coo": "sparse COO", "csr": "sparse CSR"}


def convert(x: Any, source: ExchangeAdapter, description: Description, request: Request) -> Any:
    structure, dtype, place = description
    target = request.target or source
    stays = target is source and request.dtype in (None, dtype)
    if request.memory_format is not None and structure not in ("quantized", "sharded"):
        if not request.is_nested:
            raise UsageError(f"a {structure} tensor has no memory format", "leave it out")
        request = replace(request, memory_format=None)
    moves = request.device is not None and not request.device.includes(place)
    if stays and not (moves or request.copy or request.memory_format is not None):
        return x
    structures = registry.adapter(source.NAME).structures()
    if structure == "quantized":
        if not stays:
            raise ExchangeError(
                f"a {dtype} tensor of {source.NAME} has no counterpart "
                f"{f'of {request.dtype}' if target is source else f'in {target.NAME}'} "
                "that keeps how it is quantized",
                structures.how_to_densify(x),
            )
        return dense.convert(x, source, dtype, place, request)
    if structure == "sharded" and (request.device or target is not source):
        return _gather(x, source, request)
    parts = structures.split(x)
    if not stays:
        _require_room(parts.kind, source, dtype, target, request.dtype or dtype)
    if request.non_blocking and request.device and request.device.kind == "cpu":
        request = replace(request, non_blocking=False)  # The host reads the parts to join them.
    if target is not source:
        return _across(x, parts, source, target, request)
    # Indices follow only to another device, or into a copy.
    indices = [_part(index, source, replace(request, dtype=None)) for index in parts.indices]
    return parts.rebuild(_values(parts, source, request), *indices)


def values_of(x: Any, source: ExchangeAdapter, whole: Description) -> tuple[Any, Description]:
    if whole[0] == "quantized":
        return x, whole
    values = registry.adapter(source.NAME).structures().split(x).values
    return values, source.describe(values) or whole


def _require_room(
    kind: str, source: ExchangeAdapter, dtype: DType, target: ExchangeAdapter, wanted: DType
) -> None:
    if ("torch", FLOAT4) in ((source.NAME, dtype), (target.NAME, wanted)):
        raise ExchangeError(
            f"torch packs {FLOAT4} in pairs, which a {_NAMES.get(kind, kind)} tensor cannot index",
            "use float8_e4m3fn, or a dense tensor",
        )
    if kind in _NAMES and wanted is not dtype and wanted.layout and not wanted.layout.has_zero:
        raise CastError(f"{wanted} has no zero for what a sparse tensor leaves out", "use bfloat16")


def _gather(x: Any, source: ExchangeAdapter, request: Request) -> Any:
    if request.device is None:
        raise ExchangeError(
            "the tensor is sharded over several devices",
            'to gather it, pass `device=`, as in "cpu"',
        )
    if request.copy is False:
        raise dense.needs_copy("its shards are gathered")
    return _part(
        registry.adapter(source.NAME).sharding().gather(x, request.device), source, request
    )


def _across(
    x: Any, parts: Parts, source: ExchangeAdapter, target: ExchangeAdapter, request: Request
) -> Any:
    has_any = registry.provides(target.NAME, "structures")
    index_dtypes = registry.adapter(target.NAME).structures().INDEX_DTYPES if has_any else {}
    if parts.kind not in index_dtypes:
        hint = registry.adapter(source.NAME).structures().how_to_densify(x)
        if parts.kind == "csr" and "coo" in index_dtypes:
            hint += ", or change it to COO"
        kind = _NAMES.get(parts.kind, parts.kind)
        raise ExchangeError(f"{target.NAME} has no counterpart of a {kind} tensor", hint)
    if request.copy is False:
        raise dense.needs_copy("its indices are rebuilt")
    values = _values(parts, source, request)
    is_large = max(parts.shape, default=0) >= 1 << 31
    index_dtype = DTYPES["int64"] if is_large else index_dtypes[parts.kind]
    try:
        target.require(index_dtype)
    except ExchangeError:
        raise ExchangeError("its indices need 64 bits", 'pass to="jax-x64"') from None
    for_indices = replace(request, dtype=index_dtype, casting="checked")
    indices = [_part(index, source, for_indices) for index in parts.indices]
    return (
        registry.adapter(target.NAME).structures().build(parts.kind, parts.shape, values, *indices)
    )


def _values(parts: Parts, source: ExchangeAdapter, request: Request) -> Any:
    try:
        return _part(parts.values, source, request)
    except CastError as error:
        is_whole = parts.kind == "sharded" and tuple(parts.values.shape) == parts.shape
        if is_whole:
            raise
        raise error.at("its shard" if parts.kind == "sharded" else "its stored values") from None


def _part(x: Any, source: ExchangeAdapter, request: Request) -> Any:
    description = source.describe(x)
    assert description is not None
    return dense.convert(x, source, description[1], description[2], request)
