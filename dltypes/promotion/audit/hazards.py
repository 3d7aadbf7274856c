"""What goes wrong in the source framework itself, on the inputs that it was given."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from dltypes.core.dtype import HALVES, DType
from dltypes.promotion import advice
from dltypes.promotion.audit.lines import Line, Remark
from dltypes.promotion.audit.observations import Seen
from dltypes.promotion.operands import BOOL, FLOAT16, FLOAT32, Operand, kind_rank
from dltypes.promotion.rules.parts import SUMS
from dltypes.promotion.values import converted, exact, far_apart, shown, widened
from dltypes.protocols import Array

# One rounding is off by half an eps. This many show that the errors add up.
_TOLERATED_EPS = 4
# These make an infinity of finite inputs only by overflowing.
_GROWING = (*SUMS, *"prod var std add subtract cast mse_loss cross_entropy".split())
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")


def may_not_fit(operand: Operand, dtype: DType) -> bool:
    if operand.value is not None:
        return not advice.holds(dtype, operand)
    own = operand.dtype
    is_inside = dtype.min <= own.min and own.max <= dtype.max  # type: ignore[operator]
    return kind_rank(own) > kind_rank(dtype) or not is_inside


def narrowing(seen: Seen) -> Remark | None:
    if not seen.operands or seen.family in ("index", "bitwise"):
        return None
    if (seen.op, seen.call.label) == ("cast", "arange"):
        return _outgrown_range(seen)
    if seen.family in ("layer", "other") or seen.op in ("var", "std") or seen.call.options is None:
        return _unexplained_infinity(seen)
    dtype = seen.own.common if seen.family == "comparison" else seen.dtype
    is_integer_sum = seen.family == "reduction" and dtype.kind == "integer"
    is_narrowed = any(may_not_fit(operand, dtype) for operand in seen.operands)
    if not (is_narrowed or is_integer_sum or dtype is FLOAT16) or _is_deliberate(seen):
        return None
    if seen.op == "concat":
        true = np.concatenate([widened(part).reshape(-1) for part in seen.values])
        actual = np.concatenate([converted(part, dtype).reshape(-1) for part in seen.values])
    else:
        found = exact("asarray" if seen.op == "cast" else seen.op, seen.values, **seen.options)
        if found is not None and seen.op == "cast" and found.size == 1:  # It fills the result.
            found = np.broadcast_to(found.reshape(()), seen.actual.shape)
        if found is None or found.size != seen.actual.size:
            return None
        true, actual = found.reshape(seen.actual.shape), seen.actual
    if seen.op == "cast" and dtype.kind == "integer":
        wrong = far_apart(actual, np.trunc(true.real))
    else:
        wrong = far_apart(actual, true) & np.isfinite(true)
    if dtype.bits == 64 and dtype.eps is None and _is_whole(seen) and seen.family != "comparison":
        # `true` is a float64, which rounds a large integer by far less than wrapping moves it.
        wrong &= abs(widened(actual) - true) > 2**32
    if dtype is FLOAT16 and _has_lost_epsilon(seen):
        wrong |= (actual == 0) & (true != 0)
    if seen.family == "comparison":
        # Rounding an operand may decide a near tie, and that is no fault.
        wrong &= np.logical_or(*(far_apart(converted(v, dtype), v) for v in seen.values))
    if not wrong.any():
        return None
    inputs, got, right = seen.example(wrong, actual, true)
    if seen.op == "cast":
        hint = "keep a wider dtype, or clamp the values first"
        return Remark("narrowing", f"`{seen}` gives {got} for {inputs}", hint)
    return Remark(
        "narrowing",
        f"`{seen}` is computed in {dtype}, and gives {got} for {inputs}"
        + ("" if inputs == right else f", not {right}"),
        _wider(seen, true[wrong]),
    )


def _outgrown_range(seen: Seen) -> Remark | None:
    """For `arange` with a stated dtype. A fractional step for integers is up to the framework."""
    is_modelled = seen.dtype.eps is not None or _is_whole(seen)
    if not is_modelled or not any(may_not_fit(end, seen.dtype) for end in seen.operands[:2]):
        return None
    start, _, step = map(widened, seen.values)
    true = start + step * np.arange(seen.actual.size)
    if not (wrong := far_apart(seen.actual, true)).any():
        return None
    got, right = (shown(array[wrong][0]) for array in (seen.actual, true))
    return Remark("narrowing", f"`{seen}` gives {got} in place of {right}", "state a wider dtype")


def _is_deliberate(seen: Seen) -> bool:
    """A cast to bool tests, one from complex takes a part, and one of sign reinterprets."""
    source = seen.operands[0].dtype
    is_of_sign = source.kind == seen.dtype.kind == "integer" and source.bits == seen.dtype.bits
    return seen.op == "cast" and (seen.dtype is BOOL or source.kind == "complex" or is_of_sign)


def _has_lost_epsilon(seen: Seen) -> bool:
    """A number that guards a division, such as Adam's 1e-8, is 0 in float16."""
    sizes = (abs(operand.value) for operand in seen.operands if operand.value)
    return seen.op in ("add", "maximum") and any(size <= 2**-25 for size in sizes)


def _is_whole(seen: Seen) -> bool:
    return all(operand.dtype.eps is None for operand in seen.operands) and seen.op != "mean"


def _wider(seen: Seen, true: Array) -> str:
    is_whole = _is_whole(seen)
    fits = abs(widened(true)).max() < (2**31 if is_whole else 1e38)
    name = ("int32" if fits else "int64") if is_whole else "float32" if fits else "float64"
    return advice.cast_first(seen.framework, name)


def _unexplained_infinity(seen: Seen) -> Remark | None:
    """For an op that is not computed again."""
    is_growing = seen.op in _GROWING or seen.call.label in _NORMS
    if seen.dtype is not FLOAT16 or not (is_growing or seen.family in ("layer", "joining")):
        return None
    # The mean of nothing, as in a loss whose targets are all ignored, is NaN in any dtype.
    wrong = np.isinf(seen.actual) if is_growing else ~np.isfinite(seen.actual)
    if not wrong.any() or not all(np.isfinite(v).all() for v in seen.values):
        return None
    return Remark(
        "narrowing",
        f"`{seen}` is computed in float16, and gives an infinity or NaN for finite inputs",
        "compute it in bfloat16 or float32",
    )


def zero_division(seen: Seen) -> Remark | None:
    if seen.op not in ("floor_divide", "remainder") or seen.dtype.kind != "integer":
        return None
    if seen.values[1].all():
        return None
    inputs, got = seen.example(np.broadcast_to(seen.values[1] == 0, seen.actual.shape), seen.actual)
    return Remark(
        "zero-division",
        f"`{seen}` divides by zero, and {seen.framework} gives {got} for {inputs}",
        "replace zeros in the divisor first: other frameworks raise here, or give other values",
    )


class Widening:
    """Reports where a wider float first comes in, unless it was asked for."""

    def __init__(self) -> None:
        self._accounted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def check(self, seen: Seen) -> Remark | None:
        if seen.dtype.eps is None or seen.dtype in HALVES:
            return None
        is_double = seen.dtype.eps < 2**-40
        is_known = seen.op == "cast" or any(id(x) in self._accounted for x in seen.call.operands)
        tensors = [operand.dtype for operand in seen.operands if operand.is_tensor]
        narrower = [d for d in tensors if (d.eps or 0) > seen.dtype.eps]
        wide = [
            o for o in seen.operands if o.form != "python" and (o.dtype.eps or 1) <= seen.dtype.eps
        ]
        by_scalar = bool(narrower) and {operand.form for operand in wide} == {"numpy"}
        is_new = by_scalar or (is_double and bool(narrower or (tensors and not wide)))
        if is_double and (is_known or is_new):
            self._accounted[id(seen.result)] = seen.result
        if is_known or not is_new or seen.family == "layer":
            return None
        if by_scalar:
            hint = "pass the NumPy scalar as a Python number, with float()"
        else:
            hint = advice.cast_first(seen.framework, (*narrower, FLOAT32)[0].name)
        return Remark("widening", f"`{seen}` silently widens to {seen.dtype}", hint)


@dataclass
class _RunningSum:
    last: Any
    true: Array | None = None
    size: Array | None = None
    terms: int = 1


class Sums:
    """Measures 16-bit sums against exact ones: reductions, and a line that adds to its result."""

    def __init__(self) -> None:
        self._running: dict[Line, _RunningSum] = {}

    def check(self, seen: Seen, line: Line) -> Remark | None:
        if seen.dtype not in HALVES or seen.call.options is None:
            return None
        if seen.op == "add":
            return self._check_running(seen, line)
        if seen.op not in SUMS or seen.own.accumulator is FLOAT32:
            return None
        true, size = (
            np.reshape(exact(seen.op, [array], **seen.options), seen.actual.shape)  # type: ignore[arg-type]
            for array in (seen.values[0], abs(seen.values[0]))
        )
        return _inaccurate(seen, f"`{seen}` adds up", seen.summed, true, size)

    def _check_running(self, seen: Seen, line: Line) -> Remark | None:
        running = self._running.get(line)
        sources = [
            seen.result if seen.call.in_place else seen.call.operands[0],
            seen.call.operands[1],
        ]
        place = next((i for i, x in enumerate(sources) if running and x is running.last), None)
        if running is None or place is None:
            self._running[line] = _RunningSum(seen.result)
            return None
        so_far, term = widened(seen.values[place]), widened(seen.values[1 - place])
        if running.true is None or running.size is None or running.true.shape != so_far.shape:
            running.true, running.size = so_far, abs(so_far)
        running.true, running.size = running.true + term, running.size + abs(term)
        running.last, running.terms = seen.result, running.terms + 1
        return _inaccurate(seen, "this line adds up", running.terms, running.true, running.size)


def _inaccurate(seen: Seen, what: str, terms: int, true: Array, size: Array) -> Remark | None:
    with np.errstate(all="ignore"):
        excess = abs(widened(seen.actual) - true) - _TOLERATED_EPS * (seen.dtype.eps or 0) * size
    wrong = np.isfinite(excess) & (excess > (seen.dtype.smallest_normal or 0))
    if not wrong.any():
        return None
    index = np.unravel_index(int(np.where(wrong, excess, 0).argmax()), wrong.shape)
    return Remark(
        "narrow-sum",
        f"{what} {terms:,} values in {seen.dtype}, and gets {shown(seen.actual[index])} "
        f"where the exact result is {true[index]:.6g}",
        advice.cast_first(seen.framework, "float32"),
    )
