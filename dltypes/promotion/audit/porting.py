"""What the target framework would make of an op that ran in the source."""

from __future__ import annotations

import numpy as np

from dltypes.core.dtype import HALVES, DType
from dltypes.promotion import advice, rules
from dltypes.promotion.audit.hazards import may_not_fit
from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.audit.observations import OpEvent, outcome_of
from dltypes.promotion.operands import (
    BOOL,
    COVERED,
    FLOAT8,
    FLOAT32,
    INT64,
    Operand,
    Outcome,
    Refusal,
)
from dltypes.promotion.rules.mixed import POLICIES
from dltypes.promotion.values import converted, far_apart, predicted
from dltypes.protocols import Array

_WRITE_IN_PLACE = ("numpy", "torch")


def difference(event: OpEvent, target: str) -> Remark | None:
    """From dtypes alone."""
    if event.op == "cast":
        held = rules.held(target, event.dtype)
        there: Outcome | Refusal | None = Outcome(held, held)
    elif event.family == "layer":
        return _layer_difference(event, target)
    else:
        there = _in_target(event, target)
    if there is None:
        return _unchecked(event)
    if isinstance(there, Refusal):
        return Remark("refused-op", f"`{event}`: {target} {there.reason}", _fix(event, target))
    is_kept = event.call.in_place and target in _WRITE_IN_PLACE
    if there.dtype is not event.dtype and not is_kept:
        message = f"`{event}` is {event.dtype} in {_source(event)}, and {there.dtype} in {target}"
        if _is_index_narrowed(event, there.dtype):
            hint = f"nothing, while the values stay within {there.dtype}"
            return Remark("narrower-integer", message, hint)
        return Remark("other-dtype", message, _fix(event, target))
    is_narrower = there.accumulator in HALVES and event.own.accumulator is FLOAT32
    if is_narrower and event.summed * (event.dtype.eps or 0) > 2:
        return Remark(
            "other-accumulator",
            f"`{event}` adds up {event.summed:,} values in float32 in {event.framework}, and "
            f"{target} may keep the partial sums in {there.accumulator}",
            advice.cast_first(target, "float32"),
        )
    return None


def other_value(event: OpEvent, target: str) -> Remark | None:
    """Where these inputs give a result in the target that rounding does not explain."""
    if event.call.options is None or not event.operands or event.call.mixed:
        return None
    if event.op == "cast":
        held = rules.held(target, event.dtype)
        if held is event.dtype:
            return None
        return _compare(event, target, event.actual, converted(event.actual, held))
    outcome = _in_target(event, target)
    if not isinstance(outcome, Outcome) or not _may_differ(event, outcome, target):
        return None
    found = predicted(target, event.op, event.operands, event.values, outcome, **event.options)
    here = event.actual
    if event.op == "concat":
        here = np.concatenate([converted(part, event.dtype).reshape(-1) for part in event.values])
    if found is None or found.size != here.size:
        return None
    if event.call.in_place and target in _WRITE_IN_PLACE:
        found = converted(found, event.dtype)
    return _compare(event, target, here, found.reshape(here.shape))


def _compare(event: OpEvent, target: str, here: Array, there: Array) -> Remark | None:
    wrong = far_apart(here, there)
    if not wrong.any():
        return None
    inputs, ours, theirs = event.example(wrong, here, there)
    return Remark(
        "other-value",
        f"`{event}` gives the {here.dtype} {ours} in {event.framework} for {inputs}, "
        f"and the {there.dtype} {theirs} in {target}",
        _fix(event, target),
    )


def _in_target(event: OpEvent, target: str) -> Outcome | Refusal | None:
    return event.outcome(target, event.call.mixed if target in POLICIES else None)


def _may_differ(event: OpEvent, there: Outcome, target: str) -> bool:
    own = event.own
    if (there.dtype, there.common) != (event.dtype, own.common):
        return True
    is_narrowed = any(
        rules.held(target, o.dtype) is not o.dtype for o in event.operands if o.is_tensor
    )
    scalars = (operand for operand in event.operands if operand.form != "tensor")
    return is_narrowed or any(may_not_fit(scalar, own.common) for scalar in scalars)


def _source(event: OpEvent) -> str:
    is_altered = event.call.mixed and event.op in POLICIES[event.call.mode]
    return event.framework + (" under mixed precision" if is_altered else "")


def _is_index_narrowed(event: OpEvent, dtype: DType) -> bool:
    """A sum is left out, since it is what outgrows 32 bits, unless it only counts."""
    is_integer = event.dtype.kind == dtype.kind == "integer"
    is_halved = is_integer and (event.dtype.bits, dtype.bits) == (64, 32)
    is_sum = event.op in ("sum", "prod", "cumulative_sum") and event.operands[0].dtype is not BOOL
    return is_halved and not is_sum


def _layer_difference(event: OpEvent, target: str) -> Remark | None:
    mixed = event.call.mixed
    if mixed is None:
        return None
    if target in POLICIES:
        there = event.outcome(target, mixed)
        if not isinstance(there, Outcome) or there.dtype is event.dtype:
            return None
        hint = f'give the layer dtype="{event.dtype}"' if target == "keras" else ""
        return Remark(
            "other-dtype",
            f"under mixed {mixed}, `{event}` is {event.dtype} in {event.framework}, "
            f"and {there.dtype} in {target}",
            hint or f"cast the result, with {advice.cast_in(target, event.dtype)}",
        )
    floats = [operand for operand in event.operands if operand.dtype.eps]
    plain = outcome_of("jax-x64", "concat", floats) if floats else None
    if not isinstance(plain, Outcome) or plain.dtype is event.dtype:
        return None
    return Remark(
        "other-dtype",
        f"`{event}` is {event.dtype} in {event.framework} under mixed precision, which {target} "
        "does not have",
        f"cast its inputs and parameters, with {advice.cast_in(target, event.dtype)}",
    )


def _unchecked(event: OpEvent) -> Remark | None:
    found = {
        o.dtype for o in event.operands if o.is_tensor and (event.op != "other" or o.dtype.eps)
    }
    if len(found) < 2 and (event.op == "other" or found <= set(COVERED)):
        return None
    names = " and ".join(sorted(map(str, found)))
    return Remark(
        "audit-unchecked",
        f"there is no rule for {event.call.label or event.op} on {names}",
        "run it in the target framework, or cast the operands to one common dtype",
    )


def _fix(event: OpEvent, target: str) -> str:
    """What makes the target compute as the source does."""
    wanted, there = rules.held(target, event.dtype), _in_target(event, target)
    if wanted is not event.dtype and not isinstance(there, Refusal):
        return f"turn on jax_enable_x64, or use {wanted} in the source too"
    if event.family in ("creation", "filling"):
        return f"pass the dtype {event.dtype}"
    if isinstance(there, Outcome) and (there.dtype, there.common) == (
        event.dtype,
        event.own.common,
    ):
        wider = FLOAT32 if event.dtype in HALVES else INT64 if event.dtype.eps is None else None
        return advice.cast_first(target, wider.name if wider else "float64")
    for dtype in dict.fromkeys((event.own.common, wanted, FLOAT32)):
        found = outcome_of(target, event.op, advice.after_cast(event.operands, dtype))
        if isinstance(found, Outcome) and found.dtype is wanted:
            is_scalar = any(operand.form == "numpy" for operand in event.operands)
            scalar = ", and pass the scalar as a Python number" if is_scalar else ""
            return advice.cast_first(target, rules.held(target, dtype).name) + scalar
    if isinstance(there, Outcome):
        return f"cast the result, with {advice.cast_in(target, wanted)}"
    if any(operand.dtype in FLOAT8 for operand in event.operands):
        return f"{advice.cast_first(target, 'float32')}, and cast the result back"
    as_tensors = [Operand(event.own.common)] * len(event.operands)
    if isinstance(outcome_of(target, event.op, as_tensors), Outcome):
        return f"pass every operand as a tensor of {event.own.common}"
    return (
        f"write it with other ops or dtypes: `dltypes promote --op {event.op}` shows what is taken"
    )
