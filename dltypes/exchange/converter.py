"""Move tensors between frameworks, devices and dtypes."""

from __future__ import annotations

from typing import Any

from dltypes.casting.rules import Casting
from dltypes.casting.survey import CastReport
from dltypes.errors import UsageError
from dltypes.exchange import casts, dense, structured, trees
from dltypes.exchange.failures import raise_as_ours
from dltypes.exchange.request import (
    Request,
    adapter_of,
    plain_request,
    read_dtype,
    read_request,
    source_of,
)


def convert(
    x: Any,
    to: str | None = None,
    *,
    dtype: Any = None,
    device: Any = None,
    like: Any = None,
    copy: bool | None = None,
    casting: Casting = "checked",
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Any:
    """A tensor, or a container of tensors, in the framework `to`: the same values, or an error.

    What is not given stays as it is, or follows the tensor `like`. `copy=True` never shares
    memory, `copy=False` always does, and the default does where that is safe. `casting` is
    `exact`, `checked`, `saturate` or `native`.
    """
    try:
        if dtype is device is like is memory_format is None and type(to) is str:
            request = plain_request(to, copy, casting, non_blocking)
        else:
            request = read_request(
                to, dtype, device, like, copy, casting, non_blocking, memory_format
            )
        if request.mode is None:
            return _convert(x, request)
        assert request.target is not None
        with request.target.in_mode(request.mode):
            return _convert(x, request)
    except Exception as error:
        raise_as_ours(error)


def cast_report(x: Any, dtype: Any) -> CastReport:
    """What casting a tensor to `dtype` would change. For a sparse or ragged one, in its values."""
    source = source_of(x)
    if source is None or (description := source.describe(x)) is None:
        raise UsageError(f"cast_report takes one tensor, not a {type(x).__name__}")
    try:
        if description[0] != "dense":
            x, description = structured.values_of(x, source, description)
        return casts.report(x, source, description[1], description[2], read_dtype(dtype))
    except Exception as error:
        raise_as_ours(error)


# Without this, `tf.function` would rewrite the source of everything that they call.
convert.autograph_info__ = cast_report.autograph_info__ = None  # type: ignore[attr-defined]


def _convert(x: Any, request: Request) -> Any:
    source = adapter_of(type(x)) or source_of(x)  # The first spares the common case a call.
    if source is None or (description := source.describe(x)) is None:
        return trees.convert(x, request)
    if request.casts:
        request = request.for_tensor(description[1])
    if description[0] == "dense":
        return dense.convert(x, source, description[1], description[2], request)
    return structured.convert(x, source, description, request)
