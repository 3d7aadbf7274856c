"""What goes wrong in the source framework itself, on the inputs that it was given."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from dltypes.core.dtype import HALVES, DType
from dltypes.promotion import advice
from dltypes.promotion.audit.lines import Line, Remark
from dltypes.promotion.audit.observations import OpEvent
from dltypes.promotion.operands import BOOL, FLOAT8, FLOAT16, FLOAT32, Operand, kind_rank
from dltypes.promotion.rules.parts import SUMS
from dltypes.promotion.values import converted, exact, far_apart, shown, widened
from dltypes.protocols import Array

# One rounding is off by half an eps. This many show that the errors add up.
_TOLERATED_EPS = 4
# These make an infinity of finite inputs only by overflowing.
_GROWING = (*SUMS, *"prod var std add subtract cast mse_loss cross_entropy".split())
_SHORT_RANGED = (FLOAT16, *FLOAT8)
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")


def may_not_fit(operand: Operand, dtype: DType) -> bool:
    if operand.value is not None:
        return not advice.holds(dtype, operand)
    own = operand.dtype
    is_inside = dtype.min <= own.min and own.max <= dtype.max  # type: ignore[operator]
    return kind_rank(own) > kind_rank(dtype) or not is_inside


def narrowing(event: OpEvent) -> Remark | None:
    if not event.operands or event.family in ("index", "bitwise"):
        return None
    if (event.op, event.call.label) == ("cast", "arange"):
        return _outgrown_range(event)
    if (
        event.family in ("layer", "other")
        or event.op in ("var", "std")
        or event.call.options is None
    ):
        return _unexplained_infinity(event)
    dtype = event.own.common if event.family == "comparison" else event.dtype
    is_integer_sum = event.family == "reduction" and dtype.kind == "integer"
    is_narrowed = any(may_not_fit(operand, dtype) for operand in event.operands)
    if not (is_narrowed or is_integer_sum or dtype in _SHORT_RANGED) or _is_deliberate(event):
        return None
    if event.op == "concat":
        true = np.concatenate([widened(part).reshape(-1) for part in event.values])
        actual = np.concatenate([converted(part, dtype).reshape(-1) for part in event.values])
    else:
        found = exact("asarray" if event.op == "cast" else event.op, event.values, **event.options)
        if found is not None and event.op == "cast" and found.size == 1:  # It fills the result.
            found = np.broadcast_to(found.reshape(()), event.actual.shape)
        if found is None or found.size != event.actual.size:
            return None
        true, actual = found.reshape(event.actual.shape), event.actual
    if event.op == "cast" and dtype.kind == "integer":
        wrong = far_apart(actual, np.trunc(true.real))
    else:
        wrong = far_apart(actual, true) & np.isfinite(true)
    if dtype.bits == 64 and dtype.eps is None and _is_whole(event) and event.family != "comparison":
        # `true` is a float64, which rounds a large integer by far less than wrapping moves it.
        wrong &= abs(widened(actual) - true) > 2**32
    if dtype is FLOAT16 and _has_lost_epsilon(event):
        wrong |= (actual == 0) & (true != 0)
    if event.family == "comparison":
        # Rounding an operand may decide a near tie, and that is no fault.
        wrong &= np.logical_or(*(far_apart(converted(v, dtype), v) for v in event.values))
    if not wrong.any():
        return None
    inputs, got, right = event.example(wrong, actual, true)
    if event.op == "cast":
        hint = "keep a wider dtype, or clamp the values first"
        return Remark("narrowing", f"`{event}` gives {got} for {inputs}", hint)
    return Remark(
        "narrowing",
        f"`{event}` is computed in {dtype}, and gives {got} for {inputs}"
        + ("" if inputs == right else f", not {right}"),
        _wider(event, true[wrong]),
    )


def _outgrown_range(event: OpEvent) -> Remark | None:
    """For `arange` with a stated dtype. A fractional step for integers is up to the framework."""
    is_modelled = event.dtype.eps is not None or _is_whole(event)
    if not is_modelled or not any(may_not_fit(end, event.dtype) for end in event.operands[:2]):
        return None
    start, _, step = map(widened, event.values)
    true = start + step * np.arange(event.actual.size)
    if not (wrong := far_apart(event.actual, true)).any():
        return None
    got, right = (shown(array[wrong][0]) for array in (event.actual, true))
    return Remark("narrowing", f"`{event}` gives {got} in place of {right}", "state a wider dtype")


def _is_deliberate(event: OpEvent) -> bool:
    """A cast to bool tests, one from complex takes a part, and one of sign reinterprets."""
    source = event.operands[0].dtype
    is_of_sign = source.kind == event.dtype.kind == "integer" and source.bits == event.dtype.bits
    return event.op == "cast" and (event.dtype is BOOL or source.kind == "complex" or is_of_sign)


def _has_lost_epsilon(event: OpEvent) -> bool:
    """A number that guards a division, such as Adam's 1e-8, is 0 in float16."""
    sizes = (abs(operand.value) for operand in event.operands if operand.value)
    return event.op in ("add", "maximum") and any(size <= 2**-25 for size in sizes)


def _is_whole(event: OpEvent) -> bool:
    return all(operand.dtype.eps is None for operand in event.operands) and event.op != "mean"


def _wider(event: OpEvent, true: Array) -> str:
    is_whole = _is_whole(event)
    fits = abs(widened(true)).max() < (2**31 if is_whole else 1e38)
    name = ("int32" if fits else "int64") if is_whole else "float32" if fits else "float64"
    return advice.cast_first(event.framework, name)


def _unexplained_infinity(event: OpEvent) -> Remark | None:
    """For an op that is not computed again."""
    is_growing = event.op in _GROWING or event.call.label in _NORMS
    if event.dtype not in _SHORT_RANGED or not (is_growing or event.family in ("layer", "joining")):
        return None
    # The mean of nothing, as in a loss whose targets are all ignored, is NaN in any dtype.
    is_only_inf = is_growing and event.dtype.has_inf
    wrong = np.isinf(event.actual) if is_only_inf else ~np.isfinite(event.actual)
    if not wrong.any() or not all(np.isfinite(v).all() for v in event.values):
        return None
    return Remark(
        "narrowing",
        f"`{event}` is computed in {event.dtype}, and gives an infinity or NaN for finite inputs",
        "compute it in bfloat16 or float32",
    )


def merged_integers(event: OpEvent) -> Remark | None:
    """A count may well be rounded. Positions and ids that become equal are lost."""
    dtype = event.dtype
    if dtype not in HALVES or not (event.op == "cast" or event.family == "arithmetic"):
        return None
    if event.call.label == "arange":
        is_whole = all(float(bound).is_integer() for bound in event.values)
        start, _, step = map(widened, event.values)
        given = [start + step * np.arange(event.actual.size)] if is_whole else []
    elif event.call.options is None:
        return None
    else:
        kinds = enumerate(event.operands)
        wide = (
            i for i, x in kinds if x.is_tensor and x.dtype.kind == "integer" and x.dtype.bits != 8
        )
        given = [event.values[place] for place in wide]
    for integers in map(np.unique, given):
        held = widened(converted(integers, dtype))
        if (merged := np.flatnonzero((held[1:] == held[:-1]) & np.isfinite(held[1:]))).size:
            first, second = (int(number) for number in integers[merged[0] :][:2])
            return Remark(
                "merged-integers",
                f"`{event}` puts integers into {dtype}, which cannot tell {first} from {second}",
                "compute with them in float32, and cast only the result",
            )
    return None


def zero_division(event: OpEvent) -> Remark | None:
    if event.op not in ("floor_divide", "remainder") or event.dtype.kind != "integer":
        return None
    if event.values[1].all():
        return None
    inputs, got = event.example(
        np.broadcast_to(event.values[1] == 0, event.actual.shape), event.actual
    )
    return Remark(
        "zero-division",
        f"`{event}` divides by zero, and {event.framework} gives {got} for {inputs}",
        "replace zeros in the divisor first: other frameworks raise here, or give other values",
    )


class Widening:
    """Reports where a wider float first comes in, unless it was asked for."""

    def __init__(self) -> None:
        self._accounted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def check(self, event: OpEvent) -> Remark | None:
        if event.dtype.eps is None or event.dtype in HALVES:
            return None
        is_double = event.dtype.eps < 2**-40
        is_known = event.op == "cast" or any(id(x) in self._accounted for x in event.call.operands)
        tensors = [operand.dtype for operand in event.operands if operand.is_tensor]
        narrower = [d for d in tensors if (d.eps or 0) > event.dtype.eps]
        wide = [
            o
            for o in event.operands
            if o.form != "python" and (o.dtype.eps or 1) <= event.dtype.eps
        ]
        by_scalar = bool(narrower) and {operand.form for operand in wide} == {"numpy"}
        is_new = by_scalar or (is_double and bool(narrower or (tensors and not wide)))
        if is_double and (is_known or is_new):
            self._accounted[id(event.result)] = event.result
        if is_known or not is_new or event.family == "layer":
            return None
        if by_scalar:
            hint = "pass the NumPy scalar as a Python number, with float()"
        else:
            hint = advice.cast_first(event.framework, (*narrower, FLOAT32)[0].name)
        return Remark("widening", f"`{event}` silently widens to {event.dtype}", hint)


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

    def check(self, event: OpEvent, line: Line) -> Remark | None:
        if event.dtype not in HALVES or event.call.options is None:
            return None
        if event.op == "add":
            return self._check_running(event, line)
        if event.op not in SUMS or event.own.accumulator is FLOAT32:
            return None
        true, size = (
            np.reshape(exact(event.op, [array], **event.options), event.actual.shape)  # type: ignore[arg-type]
            for array in (event.values[0], abs(event.values[0]))
        )
        return inaccurate(event, f"`{event}` adds up", event.summed, true, size)

    def _check_running(self, event: OpEvent, line: Line) -> Remark | None:
        running = self._running.get(line)
        sources = [
            event.result if event.call.in_place else event.call.operands[0],
            event.call.operands[1],
        ]
        place = next((i for i, x in enumerate(sources) if running and x is running.last), None)
        if running is None or place is None:
            self._running[line] = _RunningSum(event.result)
            return None
        so_far, term = widened(event.values[place]), widened(event.values[1 - place])
        if running.true is None or running.size is None or running.true.shape != so_far.shape:
            running.true, running.size = so_far, abs(so_far)
        running.true, running.size = running.true + term, running.size + abs(term)
        running.last, running.terms = event.result, running.terms + 1
        return inaccurate(event, "this line adds up", running.terms, running.true, running.size)


def inaccurate(event: OpEvent, what: str, terms: int, true: Array, size: Array) -> Remark | None:
    with np.errstate(all="ignore"):
        excess = abs(widened(event.actual) - true) - _TOLERATED_EPS * (event.dtype.eps or 0) * size
    wrong = np.isfinite(excess) & (excess > (event.dtype.smallest_normal or 0))
    if not wrong.any():
        return None
    index = np.unravel_index(int(np.where(wrong, excess, 0).argmax()), wrong.shape)
    return Remark(
        "narrow-sum",
        f"{what} {terms:,} values in {event.dtype}, and gets {shown(event.actual[index])} "
        f"where the exact result is {true[index]:.6g}",
        advice.cast_first(event.framework, "float32"),
    )
