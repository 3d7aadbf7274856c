"""Choose where a cast runs: in the tensor's own framework, or else in NumPy if it is on the CPU."""

from __future__ import annotations

import math
from typing import Any

from dltypes.casting import tensors
from dltypes.casting.rules import OBJECT, STRING, Casting, is_number, scalar_of
from dltypes.casting.survey import CastReport, survey
from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.errors import CastError, ExchangeError
from dltypes.protocols import Array, registry
from dltypes.protocols.tensors import ExchangeAdapter


def in_framework(
    x: Any, home: ExchangeAdapter, source: DType, target: DType, casting: Casting
) -> Any:
    """A new tensor, or None if the framework has no kernels for the two dtypes."""
    if not (is_number(source) and is_number(target)):
        return None
    if casting == "native":
        return home.cast_natively(x, target)
    ops = home.KERNELS
    if ops is None or not (ops.has(source) and ops.has(target)):
        return None
    return tensors.cast(ops, x, source, target, casting)


def on_host(array: Array, source: DType, target: DType, casting: Casting) -> Array:
    from dltypes.casting import buffers, extended

    if source is STRING and target is OBJECT:
        return array.astype(object)
    if source is OBJECT and target is STRING:
        return buffers.as_text(array)
    _require_numbers(source, target)
    result: Array | None = in_framework(
        array, registry.adapter("numpy").exchange(), source, target, casting
    )
    return extended.cast(array, source, target, casting) if result is None else result


def report(
    x: Any, home: ExchangeAdapter, source: DType, place: Device | None, target: DType
) -> CastReport:
    _require_numbers(source, target)
    ops = home.KERNELS
    if ops and not ops.is_readable(x):
        raise ExchangeError(
            "a traced or meta tensor has no values to report on", "call this on real data"
        )
    if ops is None or not ops.has(source):
        require_host(home, place, source, target)
        x, ops = home.to_host(x, source)[0], registry.adapter("numpy").exchange().KERNELS
        assert ops is not None
    if target.holds(source):
        return CastReport(source, target, math.prod(x.shape))
    if 128 in (scalar_of(source).bits, scalar_of(target).bits):
        raise CastError(f"cannot report on {source} as {target}", "convert to float64 first")
    with ops.computing_on(x) as plain:
        return survey(ops, ops.detach(plain), source, target)


def require_host(home: ExchangeAdapter, place: Device | None, source: DType, target: DType) -> None:
    _require_numbers(source, target, strings=True)
    if place is None or place.kind != "cpu":
        where = f"on {place}" if place else "for a traced or sharded tensor"
        raise ExchangeError(
            f"{home.NAME} has no kernels to cast {source} to {target} {where}",
            'cast it on the host: convert real values with device="cpu" first',
        )


def require_strings(objects: Array) -> None:
    """By the first alone, so that an array of other objects is not refused as one of strings."""
    from dltypes.casting import buffers

    buffers.as_bytes(objects.flat[:1].reshape([1] * objects.ndim) if objects.size else objects)


def _require_numbers(source: DType, target: DType, strings: bool = False) -> None:
    is_text = strings and {source, target} == {STRING, OBJECT}
    if is_text or (is_number(source) and is_number(target)):
        return
    hint = "give the array a numeric dtype first" if source is OBJECT else "only numbers are cast"
    if "quantized" in (source.kind, target.kind):
        hint = "that takes a scale and a zero point: use dltypes.quantize or dltypes.dequantize"
    raise CastError(f"there is no cast from {source} to {target}", hint)
