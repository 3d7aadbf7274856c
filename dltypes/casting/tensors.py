"""Cast a dense tensor within its framework, by the quickest way that gives the right bits."""

from __future__ import annotations

import math
from typing import Any

from dltypes.casting import shortcuts
from dltypes.casting.bitwise import Caster
from dltypes.casting.rules import Casting, is_always_allowed, largest, scalar_of
from dltypes.casting.survey import CastReport, survey
from dltypes.core.dtype import DType
from dltypes.errors import CastError
from dltypes.protocols.tensors import Kernels

_SATURATE = 'casting="saturate"'


class _Refused(Exception):
    """The mode refuses some value. Which one is found afterwards."""


def cast(ops: Kernels, tensor: Any, source: DType, target: DType, casting: Casting) -> Any:
    """For any mode but `native`. The result shares no memory with the tensor."""
    if is_always_allowed(source, target, casting):
        casting = "saturate"  # The same result, with nothing to refuse.
    elif not ops.is_readable(tensor):
        raise CastError(
            f"under tracing the values cannot be read, and casting={casting!r} would refuse some "
            f"of {source} as {target}",
            f'pass {_SATURATE}, or casting="native" for the framework\'s own cast',
        )
    with ops.computing_on(tensor) as x:
        try:
            return _cast_parts(ops, x, source, target, casting)
        except _Refused:
            raise refusal(ops, x, survey(ops, x, source, target), casting) from None


def _cast_parts(ops: Kernels, x: Any, source: DType, target: DType, casting: Casting) -> Any:
    narrow, wide = scalar_of(source), scalar_of(target)
    parts = list(ops.parts(x)) if source.kind == "complex" else [x]
    if source.kind == "complex" and target.kind != "complex":
        imaginary = parts.pop()
        if casting != "saturate" and ops.anywhere(_is_nonzero, narrow, imaginary):
            raise _Refused
        if narrow is wide:
            return ops.copy(parts[0])
    if narrow is not wide:
        parts = [_cast_real(ops, part, narrow, wide, casting) for part in parts]
    return ops.complex_of(*parts) if target.kind == "complex" else parts[0]


def _cast_real(ops: Kernels, x: Any, source: DType, target: DType, casting: Casting) -> Any:
    readable = ops.is_readable(x)
    result = shortcuts.after_looking(ops, x, source, target, casting) if readable else None
    if result is None and casting == "saturate":
        result = shortcuts.without_looking(ops, x, source, target)
    if result is not None:
        return result
    task = source, target, casting
    if readable:
        result = ops.join((_cast_piece(ops, task, p) for p in ops.pieces(ops.detach(x))), x)
    else:
        result = _cast_piece(ops, task, ops.detach(x))
    if source.layout is None or target.layout is None:
        return result
    limit = largest(target) if largest(target) < largest(source) else math.inf
    return ops.with_gradient(x, result, limit if casting == "saturate" else math.inf)


def _cast_piece(ops: Kernels, task: tuple[DType, DType, Casting], x: Any) -> Any:
    result, refused = ops.fuse(_cast_bitwise)(ops, task, x)
    if refused is not None and ops.truth(refused):
        raise _Refused
    return result


def _cast_bitwise(ops: Kernels, task: tuple[DType, DType, Casting], x: Any) -> tuple[Any, Any]:
    source, target, casting = task
    caster = Caster(ops, source, target)
    outcome = caster.cast(x)
    if casting == "saturate":
        return caster.result(outcome), None
    changed = outcome.error.significand != 0 if casting == "exact" else outcome.truncated
    return caster.result(outcome), ops.any_of(outcome.overflowed | outcome.lost_nan | changed)


def _is_nonzero(ops: Kernels, dtype: DType, x: Any) -> Any:
    return Caster(ops, dtype, dtype).read(x).significand != 0


def refusal(ops: Kernels, x: Any, report: CastReport, casting: Casting) -> CastError:
    index = report.first_index if casting == "exact" else report.first_refused
    assert index is not None
    count = report.overflowed + report.lost_nan
    count += report.inexact + report.underflowed if casting == "exact" else report.truncated
    value = ops.element(x, index)
    return explain(value, index, report.target, count, only_rounds=index != report.first_refused)


def explain(
    value: Any, index: tuple[int, ...], target: DType, count: int, only_rounds: bool
) -> CastError:
    """`value` is a NumPy scalar that the cast refuses, and the first of `count`."""
    number, scalar = complex(value), scalar_of(target)
    found = str(value).removesuffix(".0") + (f" at {list(index)}" if index else "")
    others = f" (and {count - 1:,} more)" if count > 1 else ""
    low, high = scalar.min or 0, scalar.max or 0
    if only_rounds:
        cause, hint = f"would be rounded in {target}", 'allow rounding with casting="checked"'
    elif number.imag and target.kind != "complex":
        cause, hint = f"has an imaginary part, which {target} would drop", "take its real part"
    elif number != number and not scalar.has_nan:
        cause, hint = f"is lost: {target} has no NaN", f"replace it, or pass {_SATURATE}"
    elif target.kind == "bool":
        cause, hint = "is neither 0 nor 1", "to test for zero, write `x != 0`"
    elif scalar.layout is None and low - 1 < number.real < high + 1 and _has_fraction(value):
        cause = f"has a fraction, which {target} would drop"
        hint = f"round it first, or truncate with {_SATURATE}"
    else:
        cause = f"is outside {target}, whose range is {_shown(low)} to {_shown(high)}"
        hint = f"choose a wider dtype, or clamp with {_SATURATE}"
    return CastError(f"{found}{others} {cause}", hint)


def _has_fraction(value: Any) -> bool:
    # A refused zero is a subnormal that this thread flushes.
    real = complex(value).real
    return real == 0 or not real.is_integer()


def _shown(limit: Any) -> str:
    return str(limit) if isinstance(limit, int) else f"{limit:.9g}"
