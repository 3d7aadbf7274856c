"""Reports `x.at[index].set(value)` and its siblings, each beside the same update in float64."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dltypes.promotion.calls import arguments
from dltypes.promotion.namesakes import EVERY_TIME
from dltypes.protocols.audit import Call, Default, Observer

METHODS = ("set", "add", "subtract", "multiply", "divide", "power", "min", "max")
_BOUNDS = ("mode", "wrap_negative_indices")
_SUMS = ("add", "subtract")


def update(observer: Observer, mode: str, frame: FrameType) -> Callable[[Any], None] | None:
    place, value = arguments(frame)[:2]
    x, index, method = place.array, place.index, frame.f_code.co_name
    bounds = {key: frame.f_locals[key] for key in _BOUNDS if key in frame.f_locals}
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not (is_number and _is_real(x.dtype) and _is_real(jnp.result_type(value))):
        return None

    def in_float64(name: str, start: Any, operand: Any) -> Any:
        with jax.enable_x64(True):
            start, operand = (jnp.asarray(each, jnp.float64) for each in (start, operand))
            return getattr(start.at[index], name)(operand, **bounds)

    def report(result: Any) -> None:
        is_cast = getattr(value, "dtype", None) != result.dtype
        if is_cast and method == "set":
            observer.op(Call(mode, "cast", [value]), jnp.asarray(value).astype(result.dtype), frame)
        options = {}
        if method in _SUMS and any(map(np.ndim, jax.tree.leaves(index))):
            options["counts"] = counts = in_float64("add", np.zeros(x.shape), 1)
            observer.default(Default("jax", "at[].add", EVERY_TIME, [counts]), frame)
            if result.dtype.itemsize == 2:
                options["magnitudes"] = in_float64("add", abs(x), abs(value))
        is_wide = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize >= 4
        if not is_wide and (is_cast or method not in ("set", "min", "max")):
            options["exact"] = in_float64(method, x, value)
            observer.op(
                Call(mode, "update", [x, value], options, label=f"at[].{method}"), result, frame
            )

    def finish(result: Any) -> None:
        if result is not None:
            with suppress(OverflowError), np.errstate(all="ignore"):
                report(result)

    return finish


def _is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating))
