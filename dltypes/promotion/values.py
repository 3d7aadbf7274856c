"""The values that follow from an outcome, and the values that exact arithmetic gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import from_array_dtype
from dltypes.promotion import rules
from dltypes.promotion.operands import BOOL, INT32, Operand, Outcome
from dltypes.promotion.ops import OPERATORS, OPS
from dltypes.protocols import Array

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: OPERATORS[op][1] for op in OPERATORS if OPS[op] in ("arithmetic", "comparison")},
    **{op: getattr(np, op) for op in "maximum minimum sqrt exp abs negative square".split()},
    **{op: getattr(np, op) for op in "matmul bitwise_and bitwise_or bitwise_xor".split()},
    "where": lambda a, b, condition=(True, False): np.where(condition, a, b),
    "concat": lambda *parts: np.concatenate([part.reshape(-1) for part in parts]),
    "asarray": lambda x: x,
    "sum": np.sum,
    # np.mean would warn the user of an empty array.
    "mean": lambda x, axis=None: x.sum(axis) / np.broadcast_to(1, x.shape).sum(axis),
    "prod": np.prod,
    "cumulative_sum": lambda x, axis=-1, dtype=None: np.cumsum(*_along_one(x, axis), dtype),
}
# What a framework gives here is up to its kernel, or an error.
_INTEGER_DIVISIONS = ("divide", "floor_divide", "remainder")


def exact(op: str, values: Sequence[Array], **options: Any) -> Array | None:
    """In float64, so that nothing wraps. None for an op that is not modelled."""
    if op not in _FUNCTIONS or OPS[op] == "bitwise":
        return None
    return _apply(op, [widened(array) for array in values], options)


def predicted(
    mode: str,
    op: str,
    operands: Sequence[Operand],
    values: Sequence[Array],
    outcome: Outcome,
    **options: Any,
) -> Array | None:
    """What the framework returns, up to the last bit of a function and the order of a sum. None
    where that is up to its kernel."""
    if op not in _FUNCTIONS or (outcome.common.kind == "complex" and op in ("pow", "exp", "sqrt")):
        return None
    reads = outcome.reads or [outcome.common] * len(operands)
    inputs = [_read(mode, *each) for each in zip(operands, values, reads, strict=True)]
    if outcome.common.eps:
        result = _apply(op, list(map(widened, inputs)), options)
        rounded = converted(result, outcome.common)
        if _may_saturate(mode, *inputs, rounded):
            return None
        if outcome.dtype.eps:
            return converted(result, outcome.dtype)
        return converted(rounded, outcome.dtype) if _fits(rounded, outcome.dtype) else None
    if op in _INTEGER_DIVISIONS and not inputs[1].all():
        return None
    if op in ("divide", "mean", "pow") or (mode == "onnx" and op in ("sum", "prod")):
        true = np.trunc(_apply(op, list(map(widened, inputs)), options))
        if (mode, op, outcome.dtype) == ("onnx", "sum", INT32):
            true = true.clip(-(2**31), 2**31 - 1)  # ONNX leaves this open; ONNX Runtime saturates.
        is_sure = _fits(true, outcome.common) and (op != "pow" or _is_small_count(values[1]))
        return converted(true, outcome.dtype) if is_sure and (abs(true) < 2**53).all() else None
    if op in ("sum", "prod", "cumulative_sum"):
        options["dtype"] = inputs[0].dtype
    return converted(_apply(op, inputs, options), outcome.dtype)


def _read(mode: str, operand: Operand, array: Array, dtype: DType) -> Array:
    if operand.form != "python":
        array = converted(array, rules.held(mode, operand.dtype))
    return converted(array, dtype)


def _may_saturate(mode: str, *arrays: Array) -> bool:
    """In torch, what overflows float8_e4m3fn is NaN or 448, by the release."""
    narrow = (array for array in arrays if array.dtype.name == "float8_e4m3fn")
    return mode.startswith("torch") and any(np.isnan(widened(x)).any() for x in narrow)


def _fits(array: Array, dtype: DType) -> bool:
    if dtype is BOOL:
        return True
    wide = widened(array)
    return bool(((wide >= float(dtype.min or 0)) & (wide < float(dtype.max or 0) + 1)).all())


def _is_small_count(exponent: Array) -> bool:
    return exponent.dtype.kind in "biu" and bool(((exponent >= 0) & (exponent < 64)).all())


def _apply(op: str, inputs: Sequence[Array], options: dict[str, Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[op](*inputs, **options))


def _along_one(x: Array, axis: int | tuple[int, ...]) -> tuple[Array, int]:
    """Several axes are the last ones, and are flattened."""
    if isinstance(axis, int):
        return x, axis
    return x.reshape(*x.shape[: x.ndim - len(axis)], -1), -1


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def converted(array: Array, dtype: DType) -> Array:
    """As C converts: an integer wraps, and a float overflows to infinity."""
    if array.dtype.kind == "c" and dtype.kind != "complex" and dtype is not BOOL:
        array = array.real
    with np.errstate(all="ignore"):
        return array.astype(dtype.to("numpy"))


def far_apart(a: Array, b: Array) -> Array:
    """Where rounding does not explain a difference: an infinity, a NaN, another integer."""
    kinds = [from_array_dtype(array.dtype) for array in (a, b)]
    if all(kind.eps is None for kind in kinds):
        return np.asarray(a != b)
    a, b = widened(a), widened(b)
    is_finite = np.isfinite(a) & np.isfinite(b)
    special = ~is_finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
    if all(kind.eps for kind in kinds):
        return np.asarray(special)
    eps = max(kind.eps or 0 for kind in kinds)
    with np.errstate(all="ignore"):
        return np.asarray(
            special | (is_finite & (abs(a - b) > 2 * eps * np.maximum(abs(a), abs(b))))
        )


def shown(value: Any) -> str:
    """A NumPy scalar or a Python number, with the digits that tell it from its neighbours."""
    item = value.item() if hasattr(value, "item") else value
    if not isinstance(item, float):
        return str(item)
    if item.is_integer() and abs(item) < 1e15:
        return str(int(item))
    return repr(item) if np.asarray(value).itemsize == 8 else f"{item:.9g}"
